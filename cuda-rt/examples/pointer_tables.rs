//! Multiplies a batch of separately allocated matrices with `cuda-rt` alone: it allocates on a stream, uploads
//! three pointer tables, and calls `gemm_batched`.

use std::env;
use std::error::Error;

use cuda_rt::cublas::{CublasHandle, Gemm};
use cuda_rt::sys::cublas::cudaDataType;
use cuda_rt::{CuContext, CuMemory, CuStream, ErrorKind};

const BATCH: usize = 16;
const M: usize = 24;
const N: usize = 20;
const K: usize = 32;

/// The first GPU, or the simulator if there is none and `CUDA_TEST_BACKEND` does not insist on one.
fn open() -> cuda_rt::Result<CuContext> {
    let needs_a_gpu = env::var_os("CUDA_TEST_BACKEND").is_some_and(|backend| backend == "gpu");
    match CuContext::open(0) {
        Err(error) if error.kind() == ErrorKind::Unavailable && !needs_a_gpu => {
            println!("No GPU is available, so this runs on the simulator.");
            cuda_sim::Sim::new().context(0)
        }
        outcome => outcome,
    }
}

/// Allocates on `stream`, and returns when `values` have arrived.
fn upload<T: bytemuck::Pod>(stream: &CuStream, values: &[T]) -> cuda_rt::Result<CuMemory> {
    let mut memory = stream.malloc_async(size_of_val(values))?;
    memory.write(0, values)?;
    Ok(memory)
}

/// Small integers, so that every sum is exact.
fn matrix(len: usize, seed: usize) -> Vec<f32> {
    Vec::from_iter((0..len).map(|at| ((at * 7 + seed * 13) % 9) as f32 - 4.0))
}

fn main() -> Result<(), Box<dyn Error>> {
    let context = open()?;
    println!("Running on {}.", context.device().name()?);
    let (stream, cublas) = (CuStream::new(&context)?, CublasHandle::new(&context)?);
    cublas.set_stream(&stream)?;

    let host_a = Vec::from_iter((0..BATCH).map(|index| matrix(M * K, index)));
    let host_b = Vec::from_iter((0..BATCH).map(|index| matrix(K * N, BATCH + index)));
    let (mut a, mut b, mut c) = (Vec::new(), Vec::new(), Vec::new());
    for (left, right) in host_a.iter().zip(&host_b) {
        a.push(upload(&stream, left)?);
        b.push(upload(&stream, right)?);
        c.push(stream.malloc_async(M * N * size_of::<f32>())?);
    }

    let table = |matrices: &[CuMemory]| {
        upload(
            &stream,
            &Vec::from_iter(matrices.iter().map(CuMemory::address)),
        )
    };
    let tables = [table(&a)?, table(&b)?, table(&c)?];

    let gemm = Gemm::new(cudaDataType::CUDA_R_32F, [M, N, K].map(|size| size as u32));
    // SAFETY: each table lists `BATCH` separate matrices of its operand's size, which are aligned as all
    // allocations are. All of that memory is used and freed only in the order of the handle's stream.
    unsafe { cublas.gemm_batched(&gemm, tables.each_ref().map(CuMemory::address), BATCH) }?;
    drop((a, b, tables)); // each is a `cuMemFreeAsync`, behind the GEMM

    for (index, ((left, right), result)) in host_a.iter().zip(&host_b).zip(&c).enumerate() {
        let mut found = vec![0.0_f32; M * N];
        result.read(&mut found, 0)?;
        // cuBLAS's matrices are column-major.
        let element = |at: usize| {
            (0..K)
                .map(|l| left[l * M + at % M] * right[at / M * K + l])
                .sum::<f32>()
        };
        if !(0..M * N).map(element).eq(found) {
            return Err(format!("product {index} is wrong").into());
        }
    }
    println!("All {BATCH} products of {M}×{K} by {K}×{N} are right.");
    Ok(())
}
