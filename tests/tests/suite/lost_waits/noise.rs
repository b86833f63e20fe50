//! Threads that keep making the calls under which driver 580 loses waits.

use std::ffi::c_void;
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, ensure};
use cuda_copy::{Buffer, Space, Stream};
use cuda_copy_tests::Env;
use cuda_copy_tests::raw::check;
use cuda_sys::driver::{CU_DEVICE_CPU, CUgraphExec, CUstreamCaptureMode, Driver};

use crate::conformance::rig::*;

#[derive(Clone, Copy, Debug)]
pub enum Noise {
    Replay,
    HostFunction,
    Prefetch,
}

impl Noise {
    pub const ALL: [Self; 3] = [Self::Replay, Self::HostFunction, Self::Prefetch];
}

/// Gives a burst of our own calls on `stream` each time.
fn noisemaker(noise: Noise, stream: Stream) -> Result<impl FnMut() -> Result<()> + Send> {
    let new = |space| Buffer::<u32>::zeros(&stream, space, 1024);
    let (mut device, managed) = (new(Space::Device)?, new(Space::Managed)?);
    let (mut to, from) = (new(Space::Pinned)?, new(Space::Pinned)?);
    let (graph, _) = stream.capture(|s| s.fill(&mut device, 1))?;
    Ok(move || {
        for place in [Space::Device, Space::Pinned] {
            match noise {
                Noise::Replay => stream.replay(&graph)?,
                // That is its route on the legacy stream.
                Noise::HostFunction => stream.copy(&mut to, &from)?,
                Noise::Prefetch => stream.prefetch(&managed, place)?,
            };
            stream.fill(&mut device, 2)?;
        }
        Ok(stream.copy(&mut to, &device)?.wait()?)
    })
}

/// Runs `body` beside our own calls on `shared`. One thread makes them through that `Stream`, and one
/// adopts its handle.
pub fn beside(noise: Noise, shared: &Stream, body: impl FnMut() -> Result<()>) -> Result<()> {
    // SAFETY: `shared` outlives the noise.
    let adopted = unsafe { Stream::from_raw(shared.device(), shared.as_raw()) }?;
    let (first, second) = (
        noisemaker(noise, shared.clone())?,
        noisemaker(noise, adopted)?,
    );
    amid([first, second], body)
}

/// Runs `body` beside a thread that makes raw calls on `shared`, and takes no lock of ours.
pub fn beside_raw(
    env: &Env,
    noise: Noise,
    shared: &Stream,
    body: impl FnMut() -> Result<()>,
) -> Result<()> {
    extern "C" fn nothing(_: *mut c_void) {}

    let rig = Rig::new(env)?;
    let (recorder, word, managed) = (rig.stream(), rig.alloc(4), rig.managed(&[0_u32; 1024]));
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    ok!(rig, cuStreamBeginCapture_v2(recorder, mode));
    ok!(rig, cuMemsetD32Async(word, 1, 1, recorder));
    let mut template = std::ptr::null_mut();
    ok!(rig, cuStreamEndCapture(recorder, &mut template));
    let graph: CUgraphExec = get!(rig, cuGraphInstantiateWithFlags(template, 0));
    ok!(rig, cuGraphDestroy(template));
    rig.on_drop(move |driver| _ = status!(driver, cuGraphExecDestroy(graph)));

    let (graph, end) = (graph as usize, rig.event() as usize);
    // SAFETY: the rig keeps the graph, the event and the memory until the last burst has finished.
    let burst = |driver: &Driver| unsafe {
        let stream = shared.as_raw();
        for place in [0, CU_DEVICE_CPU, 0, CU_DEVICE_CPU] {
            check(match noise {
                Noise::Replay => driver.cuGraphLaunch(graph as _, stream),
                Noise::HostFunction => driver.cuLaunchHostFunc(stream, Some(nothing), 0 as _),
                Noise::Prefetch => driver.cuMemPrefetchAsync(managed, 4096, place, stream),
            })?;
        }
        check(driver.cuEventRecord(end as _, stream))?;
        check(driver.cuEventSynchronize(end as _))
    };
    amid([|| shared.device().with_context(burst)], body)
}

/// Runs `body` while a thread repeats each of `makers`, and again until it has overlapped some bursts.
fn amid<const N: usize>(
    makers: [impl FnMut() -> Result<()> + Send; N],
    mut body: impl FnMut() -> Result<()>,
) -> Result<()> {
    thread::scope(|scope| {
        // Dropping the receiver ends the noise.
        let (sender, bursts) = mpsc::channel();
        let threads = makers.map(|mut burst| {
            let sender = sender.clone();
            scope.spawn(move || while sender.send(burst()).is_ok() {})
        });
        let mut heard = 0;
        while heard < 20 {
            body()?;
            for outcome in bursts.try_iter() {
                outcome?;
                heard += 1;
            }
            ensure!(
                !threads.iter().any(|it| it.is_finished()),
                "the noise has panicked"
            );
        }
        println!("that was beside {heard} bursts of noise");
        Ok(())
    })
}
