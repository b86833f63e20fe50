//! What the tests of bare streams share.

use std::fmt::Debug;
use std::ptr::null_mut;

use anyhow::{Context, Result};
use cuda_copy::{Buffer, Device, Kernel, Pod, Slice, Space, Stream};
pub use cuda_copy_tests::data::{MIB, SPACES, pairs_of_spaces};
use cuda_copy_tests::expect::compare;
pub use cuda_copy_tests::expect::{invalid, pending, refused};
use cuda_copy_tests::raw::{Primary, check};
pub use cuda_copy_tests::threads::{block_on, on_another_thread};
use cuda_copy_tests::{Env, kernels, simulate};
use cuda_sim::{Profile, Schedule, Sim};
use cuda_sys::driver::{CUstream, CUstream_flags};

/// The `u32`s in one MiB: too many for a race to pass by luck, or for the block to be kept as a spare.
pub const WORDS: usize = MIB / 4;

/// `N` new streams of device 0.
pub fn streams<const N: usize>(env: &Env) -> [Stream; N] {
    std::array::from_fn(|_| Stream::new(&env.device()).expect("a stream can be made"))
}

/// Runs `body` on `profile`, under the late and the random schedule.
pub fn on_profile(profile: Profile, body: impl Fn(&Env) -> Result<()>) -> Result<()> {
    [Schedule::Late, Schedule::Random]
        .into_iter()
        .try_for_each(|schedule| {
            println!("on {profile:?}, schedule {schedule:?}");
            simulate(
                Sim::builder().profile(profile).schedule(schedule).build(),
                &body,
            )
        })
}

pub fn on_every_profile(body: impl Fn(&Env) -> Result<()>) -> Result<()> {
    Profile::ALL
        .iter()
        .try_for_each(|&profile| on_profile(profile, &body))
}

/// Words that differ from their neighbours, and from those of another seed.
pub fn words(len: usize, seed: u32) -> Vec<u32> {
    let first = seed.wrapping_mul(0x9e37_79b9);
    (0..len as u32)
        .map(|index| first.wrapping_add(index))
        .collect()
}

pub fn upload<T: Pod>(stream: &Stream, space: Space, values: &[T]) -> Result<Buffer<T>> {
    let mut buffer = Buffer::new(stream, space, values.len())?;
    stream.write_blocking(&mut buffer, values)?;
    Ok(buffer)
}

/// A buffer of [`WORDS`] copies of `value`, with no work left on it.
pub fn filled(stream: &Stream, space: Space, value: u32) -> Result<Buffer<u32>> {
    let mut buffer = Buffer::new(stream, space, WORDS)?;
    stream.fill(&mut buffer, value)?.wait()?;
    Ok(buffer)
}

pub fn download<'a, T: Pod>(stream: &Stream, src: impl Into<Slice<'a, T>>) -> Result<Vec<T>> {
    let src = src.into();
    let mut values = vec![T::zeroed(); src.len()];
    stream.read_blocking(&mut values, src)?;
    Ok(values)
}

/// Fails at the first element of `src` that is not, bit for bit, the expected one.
#[track_caller]
pub fn holds<'a, T: Pod + Debug>(
    stream: &Stream,
    src: impl Into<Slice<'a, T>>,
    expected: &[T],
) -> Result<()> {
    let (src, caller) = (src.into(), std::panic::Location::caller());
    let found = download(stream, src).with_context(|| format!("reading at {caller}"))?;
    if let Err(difference) = compare(&found, expected) {
        panic!("{difference}, in {src:?}");
    }
    Ok(())
}

#[track_caller]
pub fn holds_only<'a, T: Pod + Debug>(
    stream: &Stream,
    src: impl Into<Slice<'a, T>>,
    value: T,
) -> Result<()> {
    let src = src.into();
    holds(stream, src, &vec![value; src.len()])
}

/// Grows the pinned and managed pools, which must not happen while a stream is held.
pub fn reserve_slabs(stream: &Stream) -> Result<()> {
    for space in [Space::Pinned, Space::Managed] {
        Buffer::<u8>::new(stream, space, 16 * MIB)?;
    }
    Ok(())
}

pub fn address<'a, T: Pod>(stream: &'a Stream, src: impl Into<Slice<'a, T>>) -> Result<u64> {
    Ok(stream.operation().read(src)?)
}

pub fn suite_kernel(device: &Device, name: &str) -> Result<Kernel> {
    Ok(kernels::load(device)?.kernel(name)?)
}

/// Enqueues `dst = src + addend` with the kernel [`kernels::ADD_U32`].
pub fn add(
    stream: &Stream,
    kernel: &Kernel,
    dst: &mut Buffer<u32>,
    src: &Buffer<u32>,
    addend: u32,
) -> cuda_copy::Result<cuda_copy::Fence> {
    let len = dst.len().min(src.len()) as u64;
    // SAFETY: the arguments are the kernel's, and both buffers have `len` elements.
    unsafe {
        stream.launch(
            kernel,
            cuda_copy::LaunchConfig::new(32, 128),
            (dst, src, addend, len),
        )
    }
}

/// Another library's stream on device 0.
pub struct ForeignStream {
    pub context: Primary,
    pub raw: CUstream,
}

impl ForeignStream {
    pub fn new(env: &Env) -> Result<Self> {
        let (context, mut raw) = (Primary::retain(env.libraries())?, null_mut());
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING.0;
        // SAFETY: the pointer is to a local.
        context.with(|driver| check(unsafe { driver.cuStreamCreate(&mut raw, flags) }))?;
        Ok(Self { context, raw })
    }

    /// # Safety
    ///
    /// The result must not be used once `self` is dropped.
    pub unsafe fn adopt(&self, env: &Env) -> Result<Stream> {
        // SAFETY: the caller's terms.
        Ok(unsafe { Stream::from_raw(&env.device(), self.raw) }?)
    }
}

impl Drop for ForeignStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours.
        let _ = self
            .context
            .with(|driver| check(unsafe { driver.cuStreamDestroy_v2(self.raw) }));
    }
}

pub fn stream_of_each_device(env: &Env) -> Result<[Stream; 2]> {
    Ok([
        Stream::new(&env.device())?,
        Stream::new(&env.platform().device(1)?)?,
    ])
}
