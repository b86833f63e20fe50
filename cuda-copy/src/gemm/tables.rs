//! Where a table goes. Up to 1.5 KB it travels in the launch's parameters. A longer one stays in pinned memory if
//! few blocks read it, and is otherwise uploaded.

use cuda_copy_kernels::gemm::Table;

use crate::transfer::Source;
use crate::{Operation, Queue, Result};

/// A table that is read about once is left in pinned memory up to this size, which saves a copy.
const PINNED_BYTES: usize = 64 << 10;
/// Each read of pinned memory crosses the link. So many take no longer than that copy.
const MOST_READS: u64 = 1500;
/// The microseconds that a table on the device adds.
pub(super) const UPLOAD: f32 = 7.5;

/// Whether a table of so many entries counts as read once, if so many blocks read an entry each.
pub(super) fn is_read_once(entries: u64, blocks: u64) -> bool {
    blocks <= MOST_READS.max(entries)
}

fn stays_pinned(words: usize, is_read_once: bool) -> bool {
    is_read_once && words * size_of::<u64>() <= PINNED_BYTES
}

/// The microseconds that a table of so many words adds to a launch.
pub(super) fn time(words: usize, is_read_once: bool) -> f32 {
    match words {
        ..=Table::WORDS => 0.0,
        _ if stays_pinned(words, is_read_once) => 4.0,
        _ => UPLOAD,
    }
}

/// The same for cuBLAS's tables of so many products, which are sorted by operand and always uploaded.
pub(super) fn time_for_cublas(products: usize) -> f32 {
    UPLOAD + 0.008 * products as f32
}

impl Queue {
    /// Puts `words` where the device can read them, names that in `operation`, and returns the address.
    pub(super) fn place<'q: 'o, 'o>(
        &'q self,
        words: &[u64],
        is_read_once: bool,
        holder: &'o mut Option<Source<'q, u64>>,
        operation: &mut Operation<'o>,
    ) -> Result<u64> {
        let fill = |table: &mut [u64]| table.copy_from_slice(words);
        let staged = match stays_pinned(words.len(), is_read_once) {
            true => self.source_if_room(self.stream(), words.len(), fill)?,
            false => None,
        };
        let held = match staged {
            Some(held) => held,
            // An upload makes do with less staging.
            None => Source::OnDevice(self.constant(words)?),
        };
        operation.read(holder.insert(held).slice()?)
    }
}
