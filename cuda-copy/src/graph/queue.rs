//! Capturing a queue's calls, and replaying them.

use crate::{Error, Fence, Graph, Queue, Result};

impl Queue {
    /// Calls `record` with a queue that runs nothing, and returns a graph of the calls made on that,
    /// beside what `record` returns. So the function that runs a step is also the one to capture.
    ///
    /// Every call on device memory that does not wait for the GPU can be captured. Host data, such as
    /// that of a [`write`](Self::write) or the tables of a batch, is copied to the device once, now,
    /// and each replay uses those same bytes. A read, a download or an edit fails with
    /// [`Capturing`](crate::ErrorKind::Capturing), and the capture goes on.
    ///
    /// [`Stream::capture`](crate::Stream::capture) says what becomes of buffers, and how this blocks
    /// and fails.
    ///
    /// ```
    /// # let queue = cuda_copy::Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let weights = queue.upload(&[0.5_f32; 16])?;
    /// let mut input = queue.zeros::<f32>(4)?;
    /// let (graph, output) = queue.capture(|q| {
    ///     let mut output = q.alloc::<f32>(4)?;
    ///     q.gemm(1.0, input.matrix(1, 4)?, weights.matrix(4, 4)?, 0.0, output.matrix_mut(1, 4)?)?;
    ///     cuda_copy::Result::<_>::Ok(output)
    /// })?;
    ///
    /// for value in [1.0, 2.0] {
    ///     queue.write(&mut input, &[value; 4])?;
    ///     queue.replay(&graph)?;
    ///     assert_eq!(queue.to_vec(&output)?, [2.0 * value; 4]);
    /// }
    /// # Ok::<(), cuda_copy::Error>(())
    /// ```
    #[doc(alias = "cudaStreamBeginCapture")]
    pub fn capture<R, E: From<Error>>(
        &self,
        record: impl FnOnce(&Queue) -> Result<R, E>,
    ) -> Result<(Graph, R), E> {
        (self.stream()).capture(|stream| record(&self.options().clone().over(stream)))
    }

    /// Enqueues the calls of `graph` again, on the same memory, as one operation. Any queue of the
    /// graph's device will do. Blocks and fails as [`Stream::replay`](crate::Stream::replay) does.
    #[doc(alias = "cudaGraphLaunch")]
    pub fn replay(&self, graph: &Graph) -> Result<Fence> {
        self.stream().replay(graph)
    }
}
