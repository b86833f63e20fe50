//! Filling a chunk of staging from the files, with few reads.

use std::fs::File;
use std::io;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};

use super::pick::Part;
use super::{Brief, Checkpoint, file};
use crate::{Error, ErrorKind, Result};

/// Bytes that must be converted or spread out pass through this much memory, in the core's own cache.
const SCRATCH: usize = 128 << 10;
/// A system call costs about as much as reading this many bytes that are not wanted.
const WIDEST_GAP: u64 = 4 << 10;
const MOST_PENDING: usize = 1024;

/// Neighbouring bytes of a file, and where they go in the chunk.
#[derive(Clone, Copy)]
struct Piece<'a> {
    /// The first, if it spans several.
    part: &'a Part<'a>,
    position: u64,
    len: usize,
    to: usize,
}

impl Piece<'_> {
    fn end(&self) -> u64 {
        self.position + self.len as u64
    }

    fn is_plain(&self) -> bool {
        self.part.narrowing().is_none()
    }
}

struct Reader<'a> {
    checkpoint: &'a Checkpoint,
    chunk: &'a mut [u8],
    /// What the next read is for: one plain piece of any length, or pieces within [`SCRATCH`] bytes.
    pending: Vec<Piece<'a>>,
    scratch: Vec<u64>,
    /// The shard that was read last, and its file.
    open: Option<(usize, Arc<File>)>,
}

/// Fails if the file of a part that `order` lists has changed since the checkpoint was opened.
pub(super) fn check(checkpoint: &Checkpoint, parts: &[Part<'_>], order: &[usize]) -> Result<()> {
    let files = order.chunk_by(|&a, &b| parts[a].entry.shard == parts[b].entry.shard);
    files.map(|of_one| &parts[of_one[0]]).try_for_each(|part| {
        (checkpoint.shards[part.entry.shard].check()).map_err(|it| unreadable(checkpoint, part, it))
    })
}

fn unreadable(checkpoint: &Checkpoint, part: &Part<'_>, error: io::Error) -> Error {
    let name = Brief(part.entry.name());
    let path = checkpoint.shards[part.entry.shard].path.display();
    let message = format!("cannot read tensor `{name}` from {path}: {error}");
    Error::new(ErrorKind::Io, message)
}

/// Fills `chunk`, which starts at `start` among the bytes that are sent for `parts`. Each of those is
/// paired with its own start, and they are in order. Returns how many stored bytes that took.
pub(super) fn fill(
    checkpoint: &Checkpoint,
    parts: &[(usize, &Part<'_>)],
    start: usize,
    chunk: &mut [u8],
) -> Result<usize> {
    let (end, mut stored) = (start + chunk.len(), 0);
    let mut reader = Reader {
        checkpoint,
        chunk,
        pending: Vec::new(),
        scratch: Vec::new(),
        open: None,
    };
    let first = parts.partition_point(|(at, part)| at + part.sent() <= start);
    for &(at, part) in parts[first..].iter().take_while(|(at, _)| *at < end) {
        let shrinking = part.shrinking();
        let (mut done, last) = (
            (start.max(at) - at) * shrinking,
            part.sent().min(end - at) * shrinking,
        );
        stored += last - done;
        while done < last {
            let (row, column) = (done / part.run, done % part.run);
            let mut piece = Piece {
                part,
                position: part.position_of(row) + column as u64,
                len: (part.run - column).min(last - done),
                to: at + done / shrinking - start,
            };
            if !piece.is_plain() {
                piece.len = piece.len.min(SCRATCH);
            }
            done += piece.len;
            reader.add(piece)?;
        }
    }
    reader.flush().map(|()| stored)
}

impl<'a> Reader<'a> {
    fn add(&mut self, piece: Piece<'a>) -> Result<()> {
        if let (Some(&first), Some(&last)) = (self.pending.first(), self.pending.last()) {
            let gap = piece.position.checked_sub(last.end());
            let gap = gap.filter(|_| piece.part.entry.shard == last.part.entry.shard);
            let fits = gap.is_some_and(|gap| {
                gap <= WIDEST_GAP && piece.end() - first.position <= SCRATCH as u64
            });
            let goes_on = gap == Some(0)
                && piece.to == last.to + last.len
                && piece.is_plain()
                && last.is_plain();
            match &mut self.pending[..] {
                [earlier @ .., last] if goes_on && (fits || earlier.is_empty()) => {
                    last.len += piece.len;
                    return Ok(());
                }
                pending if fits && pending.len() < MOST_PENDING => {}
                _ => self.flush()?,
            }
        }
        self.pending.push(piece);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let (Some(&first), Some(last)) = (self.pending.first(), self.pending.last()) else {
            return Ok(());
        };
        let shard = first.part.entry.shard;
        let fail = |error| unreadable(self.checkpoint, first.part, error);
        let file = match self.open.take().filter(|it| it.0 == shard) {
            Some((_, file)) => file,
            None => self.checkpoint.shards[shard].file().map_err(fail)?,
        };
        let (_, file) = self.open.insert((shard, file));
        let read = |dst: &mut [u8]| file::read_at(file, dst, first.position).map_err(fail);
        if self.pending.len() == 1 && first.is_plain() {
            self.pending.clear();
            return read(&mut self.chunk[first.to..][..first.len]);
        }
        let len = (last.end() - first.position) as usize;
        self.scratch
            .resize(self.scratch.len().max(len.div_ceil(8)), 0);
        read(&mut cast_slice_mut(&mut self.scratch)[..len])?;
        for piece in self.pending.drain(..) {
            let src = &cast_slice(&self.scratch)[(piece.position - first.position) as usize..]
                [..piece.len];
            let dst = &mut self.chunk[piece.to..][..piece.len / piece.part.shrinking()];
            match piece.part.narrowing() {
                Some(conversion) => conversion.apply(dst, src),
                None => dst.copy_from_slice(src),
            }
        }
        Ok(())
    }
}
