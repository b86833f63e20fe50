//! Events.

use std::sync::{Arc, OnceLock};

use cuda_sys::driver::CUevent_flags;

use super::args::Out;
use crate::machine::{Call, Event, Outcome, Recorded, Run, Step, code, require};

/// How far the simulated clock moves for each operation that runs, in milliseconds.
const TICK: f32 = 0.001;

fn event<'a>(call: &'a mut Call, handle: usize) -> Outcome<&'a mut Event> {
    let index = call.find(|state| &state.events, handle)?;
    Ok(&mut call.events[index])
}

/// When a timed event's work ended, or `None` if it has not.
fn time_of(call: &mut Call, handle: usize) -> Outcome<Option<u64>> {
    match &event(call, handle)?.recorded {
        Recorded::At(_, Some(time)) => Ok(time.get().copied()),
        Recorded::InCapture(_) => Err(code::CAPTURED_EVENT),
        _ => Err(code::INVALID_HANDLE),
    }
}

/// The answer to a question about an event that stands for captured work.
fn captured_event(call: &mut Call, lane: usize) -> Outcome {
    call.spoil(lane);
    Err(code::CAPTURED_EVENT)
}

export!(
    fn cuEventCreate(call: &mut Call, out: Out<usize>, flags: u32) -> Outcome {
        let (context, out) = (call.context()?, out.required()?);
        let timed = flags & CUevent_flags::CU_EVENT_DISABLE_TIMING.0 == 0;
        let interprocess = flags & CUevent_flags::CU_EVENT_INTERPROCESS.0 != 0;
        require(flags < 8 && !(interprocess && timed))?;
        call.require_headroom(context)?;
        out.set(call.events.insert(Event {
            context,
            timed,
            recorded: Recorded::Never,
            stalls: 0,
        }))
    }

    fn cuEventDestroy_v2(call: &mut Call, handle: usize) -> Outcome {
        let index = call.find(|state| &state.events, handle)?;
        call.events.remove(index);
        Ok(())
    }

    fn cuEventRecord(call: &mut Call, handle: usize, stream: usize) -> Outcome {
        let (lane, &mut Event { context, timed, .. }) = (call.lane(stream)?, event(call, handle)?);
        let used_in = call.lanes[lane].context;
        call.same_context("an event", context, used_in)?;
        let recorded = if call.admit(lane)? {
            let time = timed.then(|| Arc::new(OnceLock::new()));
            if let Some(time) = time.clone() {
                let work = move |run: &mut Run<'_>| _ = time.set(run.state.time);
                call.push(lane, Step::Note(Box::new(work)));
            }
            Recorded::At(call.tail(lane), time)
        } else {
            Recorded::InCapture(lane)
        };
        let stalls = call.draw_stalls();
        *event(call, handle)? = Event {
            context,
            timed,
            recorded,
            stalls,
        };
        Ok(())
    }

    /// It waits for the event as last recorded: recording it again later changes nothing.
    fn cuStreamWaitEvent(call: &mut Call, stream: usize, handle: usize, flags: u32) -> Outcome {
        let (lane, recorded) = (call.lane(stream)?, event(call, handle)?.recorded.clone());
        require(flags <= 1)?;
        match (recorded, call.admit(lane)?) {
            (Recorded::At(..), true) if call.lanes[lane].forgetting > 0 => {}
            (Recorded::At(stamp, _), true) => call.order_after(lane, &stamp),
            (Recorded::At(..), false) if flags == 0 => {
                call.spoil(lane);
                return Err(code::STREAM_CAPTURE_ISOLATION);
            }
            // A second stream in a capture, and a graph that waits for an event, are not simulated.
            (Recorded::InCapture(_), true) | (Recorded::At(..), false) => {
                return Err(code::NOT_SUPPORTED);
            }
            _ => {}
        }
        Ok(())
    }

    fn cuEventQuery(call: &mut Call, handle: usize) -> Outcome {
        call.refuse_during_capture()?;
        let event = event(call, handle)?;
        let stalls = event.stalls;
        event.stalls = stalls.saturating_sub(1);
        match event.recorded.clone() {
            Recorded::Never => Ok(()),
            Recorded::InCapture(lane) => captured_event(call, lane),
            Recorded::At(stamp, _) => call.query(&stamp, stalls),
        }
    }

    fn cuEventSynchronize(call: &mut Call, handle: usize) -> Outcome {
        call.refuse_during_capture()?;
        match event(call, handle)?.recorded.clone() {
            Recorded::Never => {}
            Recorded::InCapture(lane) => return captured_event(call, lane),
            Recorded::At(stamp, _) => call.synchronize(&stamp)?,
        }
        call.shrink_pools();
        Ok(())
    }

    fn cuEventElapsedTime(call: &mut Call, out: Out<f32>, start: usize, end: usize) -> Outcome {
        let (start, end) = time_of(call, start)?
            .zip(time_of(call, end)?)
            .ok_or(code::NOT_READY)?;
        out.set(end.wrapping_sub(start).cast_signed() as f32 * TICK)
    }

    fn cuEventElapsedTime_v2(call: &mut Call, out: Out<f32>, start: usize, end: usize) -> Outcome {
        cuEventElapsedTime(call, out, start, end)
    }
);
