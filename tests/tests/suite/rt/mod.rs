//! `cuda-rt` alone.

mod contexts;
mod copies;
mod gemm;
mod launches;
mod mapped;
mod memory;
mod streams;

use anyhow::Result;
use cuda_copy::Pod;
use cuda_copy_tests::Env;
use cuda_rt::{CuContext, CuDevice, CuMemory, CuStream, Space};

pub use self::gemm::multiply_through_tables;

const KINDS: [Space; 3] = [Space::Device, Space::Pinned, Space::Managed];
/// The `u32`s in one MiB: too many for a race to pass by luck.
const WORDS: usize = 1 << 18;
const BYTES: usize = 4 * WORDS;

pub fn context(env: &Env, ordinal: usize) -> Result<CuContext> {
    Ok(CuContext::retain(&CuDevice::get(
        &env.libraries(),
        ordinal,
    )?)?)
}

fn stream(env: &Env) -> Result<CuStream> {
    Ok(CuStream::new(&context(env, 0)?)?)
}

fn upload<T: Pod>(stream: &CuStream, values: &[T]) -> Result<CuMemory> {
    let mut memory = stream.malloc_async(size_of_val(values))?;
    memory.write(0, values)?;
    Ok(memory)
}

fn download<T: Pod>(memory: &CuMemory) -> Result<Vec<T>> {
    let mut values = vec![T::zeroed(); memory.len() / size_of::<T>()];
    memory.read(&mut values, 0)?;
    Ok(values)
}
