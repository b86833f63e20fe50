//! Device tables of addresses, for users' own kernels.

use bytemuck::Pod;

use crate::operation::Targets;
use crate::{Argument, Arguments, Buffer, Queue, Result, Slice, SliceMut};

/// A device table of addresses that borrows what they point to, for kernels that take a `T**`: stack,
/// concat, fused optimizers.
///
/// Pass `&array` to a launch on the same device. The kernel gets the table's address, and the launch
/// fences every target: as read if the array came from [`Queue::pointer_array`], and as written if
/// from [`Queue::pointer_array_mut`]. Launches that write through one array must be made one after
/// another, not from two threads at once.
#[derive(Debug)]
pub struct PointerArray<'a> {
    table: Buffer<u64>,
    targets: Targets<'a>,
}

impl Queue {
    /// Enqueues the upload of a table with the address of each target, for kernels that read them.
    /// It is cheap enough to make for each launch. An empty target's address must not be used.
    ///
    /// Does not block. Fails if the queue's device cannot address a target.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let parts = [queue.zeros::<f32>(8)?, queue.zeros::<f32>(8)?];
    /// let table = queue.pointer_array(&parts)?; // as `&table`, a launch's `const float *const *`
    /// assert_eq!(table.len(), 2);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn pointer_array<'a, T: Pod>(
        &'a self,
        targets: impl IntoIterator<Item: Into<Slice<'a, T>>>,
    ) -> Result<PointerArray<'a>> {
        self.table_of(targets, Targets::read)
    }

    /// As [`pointer_array`](Self::pointer_array), for kernels that write the targets.
    pub fn pointer_array_mut<'a, T: Pod>(
        &'a self,
        targets: impl IntoIterator<Item: Into<SliceMut<'a, T>>>,
    ) -> Result<PointerArray<'a>> {
        self.table_of(targets, Targets::write)
    }

    fn table_of<'a, X>(
        &'a self,
        items: impl IntoIterator<Item = X>,
        name: impl Fn(&mut Targets<'a>, X) -> Result<u64>,
    ) -> Result<PointerArray<'a>> {
        let mut targets = Targets::new(self.device());
        let addresses: smallvec::SmallVec<[u64; 32]> = items
            .into_iter()
            .map(|item| name(&mut targets, item))
            .collect::<Result<_>>()?;
        Ok(PointerArray {
            table: self.constant(&addresses)?,
            targets,
        })
    }
}

impl PointerArray<'_> {
    /// The number of addresses.
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Whether there are no addresses.
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }
}

impl<'a, 'b: 'a> Argument<'a> for &'b PointerArray<'_> {
    fn append(self, arguments: &mut Arguments<'a>) -> Result<()> {
        self.targets.append(arguments)?;
        (&self.table).append(arguments)
    }
}
