//! Changing a buffer on the host.

use bytemuck::Pod;

use crate::fence::Mode;
use crate::{Queue, Result, SliceMut, Space};

impl Queue {
    /// Lets `edit` change a buffer of any space on the host, and returns what it returns. Pinned memory
    /// is edited in place; other memory is read out, and written back afterwards unless `edit` panics.
    ///
    /// Blocks until the work on the buffer has finished, and not for the way back. A [replay](Self::replay) that
    /// uses the buffer waits for the whole call, so `edit` must not wait for a thread that makes one.
    ///
    /// Fails as [`to_vec`](Self::to_vec) does before `edit` runs, and as [`write`](Self::write) does afterwards. The
    /// buffer may then have only a part of the change.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let mut buffer = queue.upload(&[3, 1, 2])?;
    /// queue.edit(&mut buffer, |values| values.sort())?;
    /// assert_eq!(queue.to_vec(&buffer)?, [1, 2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn edit<'a, T: Pod, R>(
        &self,
        buffer: impl Into<SliceMut<'a, T>>,
        edit: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        self.refuse_capture("an edit")?;
        let buffer = buffer.into();
        if buffer.space() == Space::Pinned {
            return Ok(edit(buffer.view_mut()?));
        }
        let _step = self.stream().step([(buffer.region(), Mode::Write)])?;
        let mut elements = self.to_vec(&buffer)?;
        let result = edit(&mut elements);
        self.write(buffer, &elements)?;
        Ok(result)
    }
}
