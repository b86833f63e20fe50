//! Capturing a stream's work into a graph, and launching that.

use std::ptr::null_mut;

use cuda_sys::driver::{CUgraph, CUgraphExec, CUstreamCaptureMode};

use crate::context::Handle;
use crate::error::call;
use crate::{CuContext, CuStream, Result};

/// The description of some captured work. Dropping it does not wait, and leaves its executable graphs valid.
#[derive(Debug)]
#[doc(alias = "CUgraph", alias = "cudaGraph_t")]
pub struct CuGraph {
    raw: Handle<CUgraph>,
    context: CuContext,
}

/// A graph that is ready to [launch](CuStream::launch_graph). Dropping it does not wait, and a launch in
/// flight still completes.
#[derive(Debug)]
#[doc(alias = "CUgraphExec", alias = "cudaGraphExec_t")]
pub struct CuGraphExec {
    raw: Handle<CUgraphExec>,
    context: CuContext,
}

impl CuStream {
    /// Makes the stream record its work and not run it, until [`end_capture`](Self::end_capture). The capture is
    /// in relaxed mode, so calls on other streams do not invalidate it, except a synchronize of the context.
    ///
    /// Does not block. Fails on the legacy stream, and on one that is capturing already.
    ///
    /// # Safety
    ///
    /// Until the capture ends, no other thread may use the stream, and no [`CuMemory`](crate::CuMemory) that was
    /// allocated on it may be dropped. The same goes for each stream that waits for one of its events meanwhile.
    #[doc(alias = "cuStreamBeginCapture", alias = "cudaStreamBeginCapture")]
    pub unsafe fn begin_capture(&self) -> Result<()> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is alive.
        self.run(|driver, raw| unsafe { call!(driver, cuStreamBeginCapture_v2(raw, mode)) })
    }

    /// Ends the stream's capture, and returns what it has recorded. Does not block. Fails if there is no
    /// capture, or if it has been invalidated.
    #[doc(alias = "cuStreamEndCapture", alias = "cudaStreamEndCapture")]
    pub fn end_capture(&self) -> Result<CuGraph> {
        let (context, mut raw) = (self.context(), null_mut());
        // SAFETY: the stream is alive, and the pointer is to a live local.
        context.run_checked(|driver| unsafe {
            call!(driver, cuStreamEndCapture(self.as_raw(), &mut raw))
        })?;
        Ok(CuGraph {
            raw: Handle(raw),
            context: context.clone(),
        })
    }

    /// Enqueues a graph's work. Does not block.
    ///
    /// # Safety
    ///
    /// - The terms of each captured call must hold again, at this point of the stream.
    /// - No other thread may launch `graph` meanwhile: the driver's object is not thread-safe.
    /// - No other thread may meanwhile give this stream a wait that memory safety depends on.
    #[doc(alias = "cuGraphLaunch", alias = "cudaGraphLaunch")]
    #[inline]
    pub unsafe fn launch_graph(&self, graph: &CuGraphExec) -> Result<()> {
        (self.context().device()).check_same_driver(graph.context.device())?;
        // SAFETY: the caller's terms.
        self.run(|driver, raw| unsafe { call!(driver, cuGraphLaunch(graph.raw.0, raw)) })
    }
}

impl CuGraph {
    /// Builds a graph to launch, which does not need this one. That takes the host some microseconds for each
    /// node, and does not wait for the GPU.
    #[doc(alias = "cuGraphInstantiate", alias = "cudaGraphInstantiate")]
    pub fn instantiate(&mut self) -> Result<CuGraphExec> {
        let mut raw = null_mut();
        // SAFETY: the graph is ours alone, and the pointer is to a live local.
        self.context.run_checked(|driver| unsafe {
            call!(driver, cuGraphInstantiateWithFlags(&mut raw, self.raw.0, 0))
        })?;
        Ok(CuGraphExec {
            raw: Handle(raw),
            context: self.context.clone(),
        })
    }
}

impl Drop for CuGraph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        (self.context).clean_up(|driver| unsafe { call!(driver, cuGraphDestroy(self.raw.0)) });
    }
}

impl Drop for CuGraphExec {
    fn drop(&mut self) {
        // SAFETY: the graph is ours. If it is in flight, the driver frees it afterwards.
        (self.context).clean_up(|driver| unsafe { call!(driver, cuGraphExecDestroy(self.raw.0)) });
    }
}
