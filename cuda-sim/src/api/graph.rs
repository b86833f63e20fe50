//! Capturing a stream into a graph, and launching that.

use std::sync::Arc;

use cuda_sys::driver::{CUstreamCaptureMode as Mode, CUstreamCaptureStatus as CaptureStatus};

use super::args::Out;
use crate::machine::{Call, Capture, Executable, Graph, Outcome, State, code, require};

fn require_mode(mode: Mode) -> Outcome {
    require(mode.0 <= Mode::CU_STREAM_CAPTURE_MODE_RELAXED.0)
}

fn find_graph(call: &mut Call, handle: usize) -> Outcome<usize> {
    (call.find(|state| &state.graphs, handle)).map_err(|_| code::INVALID_VALUE)
}

fn find_executable(call: &mut Call, handle: usize) -> Outcome<usize> {
    (call.find(|state| &state.executables, handle)).map_err(|_| code::INVALID_VALUE)
}

export!(
    fn cuStreamBeginCapture_v2(call: &mut Call, stream: usize, mode: Mode) -> Outcome {
        let lane = call.lane(stream)?;
        require_mode(mode)?;
        if State::is_legacy_stream(stream) {
            return Err(code::STREAM_CAPTURE_UNSUPPORTED);
        }
        if call.lanes[lane].capture.is_some() {
            return Err(code::ILLEGAL_STATE);
        }
        let (thread, graph) = (call.caller.thread, Graph::new(call.lanes[lane].context));
        call.lanes[lane].capture = Some(Capture {
            mode,
            thread,
            invalidated: false,
            graph,
        });
        call.captures += 1;
        Ok(())
    }

    fn cuStreamEndCapture(call: &mut Call, stream: usize, out: Out<usize>) -> Outcome {
        let (lane, out) = (call.lane(stream)?, out.required()?);
        let capture = call.lanes[lane].capture.take().ok_or(code::ILLEGAL_STATE)?;
        call.captures -= 1;
        out.set(0)?;
        let relaxed = capture.mode == Mode::CU_STREAM_CAPTURE_MODE_RELAXED;
        if !relaxed && capture.thread != call.caller.thread {
            return Err(code::STREAM_CAPTURE_WRONG_THREAD);
        }
        if capture.invalidated {
            return Err(code::STREAM_CAPTURE_INVALIDATED);
        }
        out.set(call.graphs.insert(capture.graph))
    }

    fn cuStreamIsCapturing(call: &mut Call, stream: usize, out: Out<CaptureStatus>) -> Outcome {
        let lane = call.lane(stream)?;
        // Asking spoils nothing.
        if call.is_behind_capture(lane) {
            return Err(code::STREAM_CAPTURE_IMPLICIT);
        }
        out.set(match &call.lanes[lane].capture {
            None => CaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
            Some(it) if it.invalidated => CaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED,
            Some(_) => CaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE,
        })
    }

    fn cuGraphDestroy(call: &mut Call, graph: usize) -> Outcome {
        let index = find_graph(call, graph)?;
        call.graphs.remove(index);
        Ok(())
    }

    fn cuGraphInstantiateWithFlags(
        call: &mut Call,
        out: Out<usize>,
        graph: usize,
        _flags: u64,
    ) -> Outcome {
        let (index, out) = (find_graph(call, graph)?, out.required()?);
        let (graph, context) = (Arc::new(call.graphs[index].clone()), call.context()?);
        call.require_headroom(context)?;
        let launched = None;
        out.set(call.executables.insert(Executable { graph, launched }))
    }

    fn cuGraphLaunch(call: &mut Call, executable: usize, stream: usize) -> Outcome {
        call.forget_waits_meanwhile(stream)?;
        let (lane, index) = (call.work_lane(stream)?, find_executable(call, executable)?);
        call.launch_graph(index, lane)
    }

    /// Its queued launches still run.
    fn cuGraphExecDestroy(call: &mut Call, executable: usize) -> Outcome {
        let index = find_executable(call, executable)?;
        call.executables.remove(index);
        Ok(())
    }

    fn cuThreadExchangeStreamCaptureMode(call: &mut Call, mode: Out<Mode>) -> Outcome {
        let new = mode.input().get()?;
        require_mode(new)?;
        mode.set(std::mem::replace(&mut call.thread().capture_mode, new))
    }
);
