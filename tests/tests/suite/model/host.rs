//! Steps that move bytes between a buffer and the host.

use std::ops::Range;

use anyhow::{Result, ensure};
use cuda_copy::{Buffer, Download, Error, Space};
use cuda_copy_tests::expect::compare;

use super::turn::{Turn, noise, span};

impl Turn<'_> {
    /// A range of the first buffer that is short enough to stage.
    fn staged_range(&mut self) -> Range<usize> {
        span(&mut self.rng, self.lane.longest, self.a.len())
    }

    /// Has `write` put new bytes in a range of the first buffer.
    fn overwrite<R>(
        &mut self,
        write: impl FnOnce(&cuda_copy::Queue, cuda_copy::SliceMut<'_, u8>, &[u8]) -> Result<R, Error>,
    ) -> Result<()> {
        let range = self.staged_range();
        let bytes = noise(&mut self.rng, range.len());
        let mut source = bytes.to_vec();
        let dst = self.a.buffer.slice_mut(range.clone())?;
        write(&self.lane.queue, dst, &source)?;
        source.fill(0);
        self.a.bytes[range].copy_from_slice(bytes);
        Ok(())
    }

    /// Drops a download, forgets it, or keeps it to be waited for later.
    pub fn settle(&mut self, download: Download<u8>, expected: Vec<u8>) {
        match self.rng.u8(..6) {
            0 | 1 => drop(download),
            2 => self.around.forgotten.push(Box::new(download)),
            _ => self.around.downloads.push((download, expected)),
        }
    }
}

pub fn write(turn: &mut Turn<'_>) -> Result<()> {
    turn.overwrite(|queue, dst, src| queue.write(dst, src))
}

pub fn write_with(turn: &mut Turn<'_>) -> Result<()> {
    turn.overwrite(|queue, dst, src| {
        queue.write_with(dst, |offset, chunk| {
            chunk.copy_from_slice(&src[offset..][..chunk.len()]);
            Ok(())
        })
    })
}

pub fn write_blocking(turn: &mut Turn<'_>) -> Result<()> {
    turn.overwrite(|queue, dst, src| queue.stream().write_blocking(dst, src))
}

pub fn edit(turn: &mut Turn<'_>) -> Result<()> {
    let range = turn.staged_range();
    let by = turn.rng.usize(..=range.len());
    let slice = turn.a.buffer.slice_mut(range.clone())?;
    turn.lane.queue.edit(slice, |bytes| bytes.rotate_left(by))?;
    turn.a.bytes[range].rotate_left(by);
    Ok(())
}

pub fn read(turn: &mut Turn<'_>) -> Result<()> {
    let range = turn.staged_range();
    let (queue, src) = (&turn.lane.queue, turn.a.buffer.slice(range.clone())?);
    let mut found = vec![0xee; range.len()];
    if turn.rng.bool() {
        queue.read(&mut found, src)?;
    } else {
        found = queue.to_vec(src)?;
    }
    compare(&found, &turn.a.bytes[range])
}

fn is_viewable(buffer: &Buffer<u8>) -> bool {
    match buffer.space() {
        Space::Managed => buffer.device().abilities().concurrent_managed_access,
        space => space == Space::Pinned,
    }
}

pub fn view(turn: &mut Turn<'_>) -> Result<()> {
    let view = turn.a.buffer.view();
    if !is_viewable(&turn.a.buffer) {
        ensure!(view.is_err(), "the host could view {:?}", turn.a.buffer);
        return Ok(());
    }
    compare(view?, &turn.a.bytes)
}

pub fn view_mut(turn: &mut Turn<'_>) -> Result<()> {
    if !is_viewable(&turn.a.buffer) {
        ensure!(turn.a.buffer.view_mut().is_err());
        return Ok(());
    }
    turn.overwrite(|_, dst, src| dst.view_mut().map(|view| view.copy_from_slice(src)))
}

pub fn download(turn: &mut Turn<'_>) -> Result<()> {
    let range = span(&mut turn.rng, usize::MAX, turn.a.len());
    let src = turn.a.buffer.slice(range.clone())?;
    let download = turn.lane.queue.download(src)?;
    turn.settle(download, turn.a.bytes[range].to_vec());
    Ok(())
}

/// Waits for the oldest download.
pub fn collect(turn: &mut Turn<'_>) -> Result<()> {
    if turn.around.downloads.is_empty() {
        return Ok(());
    }
    let (download, expected) = turn.around.downloads.remove(0);
    compare(&download.wait()?, &expected)
}
