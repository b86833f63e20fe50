//! `cuda-rt` alone, against the raw calls that it wraps.

use anyhow::Result;
use cuda_copy::Space;
use cuda_rt::{CuContext, CuDevice, CuStream};

use crate::bench::Bench;
use crate::rig::Target;

/// Copies a word on the device and waits: inside one scope, and with each call entering the context itself.
pub fn copy(b: &Bench) -> Result<()> {
    let device = b.setup.device();
    let context = CuContext::retain(&CuDevice::get(
        device.platform().libraries(),
        device.ordinal(),
    )?)?;
    let (stream, (_word, src)) = (CuStream::new(&context)?, b.place(Space::Device, &[7_u32])?);
    let mut target = Target::new(b, Space::Device, 1, |found: &[u32], _| found == [7])?;
    for (point, is_entered) in [("in a scope", true), ("alone", false)] {
        let scope = is_entered.then(|| context.enter()).transpose()?;
        let ours = b.time(&mut target, |it, _| {
            // SAFETY: both words are idle, and outlive the wait.
            unsafe { stream.memcpy_async(it.address, src, 4) }?;
            Ok(stream.synchronize()?)
        })?;
        drop(scope);
        let raw = b.raw("raw", |raw| {
            b.time(&mut target, |it, _| {
                // SAFETY: as above.
                unsafe { raw.copy(it.address, src, 4) }?;
                raw.synchronize()
            })
        });
        b.compare_at(point, &vec![("", ours)], raw);
    }
    Ok(())
}
