//! Work that checks its own result: the main job, and the entry points that the model leaves out.

use anyhow::{Context, Result, ensure};
use cuda_copy::cudart::Cudart;
use cuda_copy::safetensors::{self, Checkpoint, Pick};
use cuda_copy::{
    Buffer, Complex, Dtype, Error, ErrorKind, F8E4M3, Fusion, LaunchConfig, MatRef, Matrices,
    Queue, Space, Stream, bf16,
};
use cuda_copy_tests::kernels;
use cuda_copy_tests::threads::{block_on, on_another_thread};

use crate::checkpoints::{file_of, put, stored};

/// Uploads in chunks, multiplies a listed batch, and reads back in chunks.
pub fn upload_multiply_and_read(queue: &Queue) -> Result<()> {
    const N: usize = 8;
    let ramp: Vec<f32> = (0..3 * N * N).map(|i| i as f32).collect();
    let twice: Vec<f32> = (0..N * N)
        .map(|i| if i / N == i % N { 2.0 } else { 0.0 })
        .collect();
    let (a, b) = (queue.upload(&ramp)?, queue.upload(&twice)?);
    let mut c = queue.zeros::<f32>(ramp.len())?;
    let reversed = a.matrices(N, N)?.rev();
    queue.gemm_batched(1.0, reversed, b.matrices(N, N)?, 0.0, c.matrices_mut(N, N)?)?;
    drop((a, b));
    let expected = ramp.chunks(N * N).rev().flatten().map(|value| 2.0 * value);
    ensure!(queue.to_vec(&c)?.into_iter().eq(expected));
    Ok(())
}

/// One batch for the uniform kernel with a staged table, and one that takes the mixed kernel, the
/// repacking one in both directions, and the grouped call.
pub fn multiply_by_every_route(queue: &Queue) -> Result<()> {
    let (ones, mut c) = (queue.upload(&[1.0_f32; 600])?, queue.zeros::<f32>(70)?);
    let singles = ones.slice(..70)?.matrices(1, 1)?;
    queue.gemm_batched(
        1.0,
        singles.clone().rev(),
        singles,
        0.0,
        c.matrices_mut(1, 1)?,
    )?;
    let sums = [2, 3, 132, 136, 140];
    let a = sums.map(|k| MatRef::with_strides(&ones, 1, k, 0, usize::from(k != 136)));
    let a = a.into_iter().collect::<Result<Vec<_>, _>>()?;
    let b = a.iter().map(|a| a.transpose());
    queue.gemm_batched(
        1.0,
        a.clone(),
        b,
        1.0,
        c.slice_mut(..5)?.matrices_mut(1, 1)?,
    )?;
    ensure!(queue.to_vec(c.slice(..6)?)? == [3.0, 4.0, 133.0, 137.0, 141.0, 1.0]);
    Ok(())
}

/// Dot products for the panel kernel: one that is sliced, a list of one shape, and many shapes. Both tables are too
/// long for a launch's parameters.
pub fn multiply_in_panels(queue: &Queue) -> Result<()> {
    const LONG: usize = 1 << 16;
    let (mut ones, mut c) = (queue.alloc::<f32>(LONG)?, queue.zeros::<f32>(70)?);
    queue.fill(&mut ones, 1.0)?;
    let mut expected = [0.0; 70];
    for sums in [vec![LONG], vec![600; 70], Vec::from_iter(600..630)] {
        let rows = (sums.iter().enumerate())
            .map(|(at, &k)| ones.slice(at * at % 7 * 4..)?.slice(..k)?.matrix(1, k));
        let rows = rows.collect::<Result<Vec<_>, _>>()?;
        let (columns, results) = (
            rows.iter().map(|row| row.transpose()),
            c.slice_mut(..sums.len())?.matrices_mut(1, 1)?,
        );
        queue.gemm_batched(1.0, rows.clone(), columns, 1.0, results)?;
        (expected.iter_mut().zip(sums)).for_each(|(total, k)| *total += k as f32);
    }
    drop(ones);
    ensure!(queue.to_vec(&c)? == expected);
    Ok(())
}

/// Sums that `bf16` cannot hold until C is added, whose scalars go to the device. Before each comes a product whose
/// scalars are on the host, which needs the handle back in that mode.
pub fn multiply_with_device_scalars(queue: &Queue) -> Result<()> {
    let ones = queue.upload(&[bf16::ONE; 2 * 2 * 257])?;
    for count in [2, 1] {
        let (a, mut c) = (
            ones.slice(..count * 2 * 257)?.matrices(2, 257)?,
            queue.alloc::<bf16>(count * 4)?,
        );
        let (b, most) = (a.clone().transpose(), a.clone().submatrices(.., ..256)?);
        queue.gemm_batched(
            -1.0,
            most.clone(),
            most.transpose(),
            0.0,
            c.matrices_mut(2, 2)?,
        )?;
        queue.gemm_batched(1.0, a, b, 1.0, c.matrices_mut(2, 2)?)?;
        ensure!(queue.to_vec(&c)? == vec![bf16::ONE; count * 4]);
    }
    Ok(())
}

/// Routed rows and indexed sums, whose indices take one launch to prepare and then several.
pub fn multiply_by_indices(queue: &Queue) -> Result<()> {
    let numbers = queue.upload(&[2.0_f32, 3.0])?;
    let (three, numbers) = (numbers.slice(1..)?.matrix(1, 1)?, numbers.matrices(1, 1)?);
    for count in [3, 4100] {
        let (mut ones, mut out) = (queue.alloc::<u32>(count)?, queue.alloc::<f32>(count)?);
        queue.fill(&mut ones, 1)?;
        queue.gemm_routed(
            1.0,
            three,
            numbers.clone(),
            &ones,
            0.0,
            out.matrix_mut(count, 1)?,
        )?;
        let (a, b, c) = (numbers.clone(), numbers.clone(), out.matrices_mut(1, 1)?);
        queue.gemm_indexed(1.0, a, &ones, b, &ones, Some(ones.as_slice()), 1.0, c)?;
        drop(ones);
        ensure!(queue.to_vec(out.slice(..3)?)? == [18.0, 9.0, 9.0]);
    }
    Ok(())
}

/// Two levels of complex numbers: with an adjoint, which cuBLAS takes by tables, and then with a conjugate, which it gets a
/// copy of.
pub fn multiply_two_levels(queue: &Queue) -> Result<()> {
    let (numbers, mut c) = (
        queue.upload(&[Complex::new(1.0_f32, 2.0); 12])?,
        queue.zeros::<Complex<f32>>(24)?,
    );
    let a = Matrices::with_strides(&numbers, [2, 3, 2, 2], [4, 0, 1, 2])?;
    let b = Matrices::with_strides(&numbers, [2, 3, 2, 2], [0, 4, 2, 1])?;
    for b in [b.clone().adjoint(), b.conjugate()] {
        queue.gemm_batched(
            Complex::I,
            a.clone(),
            b,
            Complex::ONE,
            c.matrices_mut(2, 2)?,
        )?;
    }
    ensure!(queue.to_vec(&c)? == [Complex::new(0.0, 20.0); 24]);
    Ok(())
}

/// A batch of 8-bit floats, with a bias and a scale that must be copied to be aligned. Then one with a scale for each row.
pub fn multiply_fused(queue: &Queue) -> Result<()> {
    let (ones, scales) = (
        queue.upload(&[F8E4M3::from_f32(1.0); 64])?,
        queue.upload(&[2.0_f32, 3.0])?,
    );
    let (bias, mut c) = (queue.upload(&[bf16::ONE; 5])?, queue.alloc::<f32>(16)?);
    let fusion = Fusion::new()
        .bias(bias.slice(1..)?)
        .scales(scales.slice(..1)?, scales.slice(1..)?);
    let (a, b) = (ones.matrices(2, 16)?, ones.matrix(4, 16)?.transpose());
    queue.gemm_fused(1.0, a, b, 0.0, c.matrices_mut(2, 4)?, fusion)?;
    ensure!(queue.to_vec(&c)? == [97.0; 16]);
    let fusion = Fusion::new().scales(&scales, scales.slice(1..)?);
    queue.gemm_fused(
        1.0,
        ones.matrices(2, 16)?,
        b,
        0.0,
        c.matrices_mut(2, 4)?,
        fusion,
    )?;
    ensure!(queue.to_vec(&c)? == [[96.0; 4], [144.0; 4]].concat().repeat(2));
    Ok(())
}

/// A sum that gets split, a shared input in a table and by strides, an empty sum, and a vector's bias.
pub fn multiply_round_faults(queue: &Queue) -> Result<()> {
    const K: usize = 200;
    let (mut ones, mut c) = (queue.alloc::<bf16>(8 * K)?, queue.alloc::<f32>(5 * 16)?);
    queue.fill(&mut ones, bf16::ONE)?;
    let (a, b) = (ones.slice(..2 * K)?.matrix(2, K)?, ones.matrix(K, 8)?);
    queue.gemm_batched(1.0, [a], [b], 0.0, c.matrices_mut(2, 8)?)?;
    let listed = c
        .matrices_mut(2, 8)?
        .enumerate()
        .filter(|(at, _)| at % 3 != 2);
    queue.gemm_batched(1.0, [a], [b], 1.0, listed.map(|(_, it)| it))?;
    let none = ones.slice(..0)?;
    queue.gemm(
        1.0,
        none.matrix(10, 0)?,
        none.matrix(0, 8)?,
        2.0,
        c.matrix_mut(10, 8)?,
    )?;
    let bias = queue.zeros::<f32>(8)?;
    let (row, first) = (a.submatrix(..1, ..)?, c.slice_mut(..8)?.matrix_mut(1, 8)?);
    queue.gemm_fused(1.0, row, b, 1.0, first, Fusion::new().bias(&bias))?;
    let expected = [5, 4, 4, 4, 2, 2, 4, 4, 4, 4].map(|times| [(times * K) as f32; 8]);
    ensure!(queue.to_vec(&c)? == expected.concat());
    Ok(())
}

/// Small transfers by the kernel, past another queue's that nobody waits for.
pub fn overtake_on_the_link(queue: &Queue) -> Result<()> {
    let (other, small) = (Queue::new(queue.device())?, Queue::new(queue.device())?);
    let (src, mut dst) = (queue.upload(&[4_u8; 16])?, queue.zeros::<u8>(16)?);
    other.copy_blocks(&mut dst, &src, 1, (0..16).rev().zip(0..))?;
    let download = other.download(&dst)?;
    ensure!(small.to_vec(&src)? == [4; 16] && *download.wait()? == [4; 16]);
    Ok(())
}

/// A graph with a constant, temporaries, a buffer from outside and one that outlives the capture. It is
/// dropped in flight.
pub fn capture_and_replay(queue: &Queue) -> Result<()> {
    let mut sum = queue.zeros::<f32>(1)?;
    let (graph, copy) = queue.capture(|q| {
        let row = q.upload(&[1.0_f32, 2.0])?;
        q.gemm(
            1.0,
            row.matrix(1, 2)?,
            row.matrix(2, 1)?,
            1.0,
            sum.matrix_mut(1, 1)?,
        )?;
        drop(row);
        q.copy_to(Space::Device, &sum)
    })?;
    // It shares the first one's temporaries, and needs more.
    let (second, zeros) = queue.capture(|q| q.zeros::<u8>(2000)?.split_off(1999))?;
    queue.replay(&graph)?;
    queue.replay(&second)?;
    Queue::new(queue.device())?.replay(&graph)?;
    drop((graph, second, sum));
    ensure!(queue.to_vec(&copy)? == [10.0] && queue.to_vec(&zeros)? == [0]);
    Ok(())
}

/// A checkpoint with a tensor that is widened, and the transfers of an array.
pub fn load_and_save(queue: &Queue) -> Result<()> {
    let (folder, one) = (tempfile::tempdir()?, [0x80, 0x3f]);
    let tensors = [
        stored("a", "BF16", &[1], &one),
        stored("b", "U8", &[2], &one),
    ];
    let path = put(&folder, "model", file_of(&tensors))?;
    let picks = [Pick::new("a").convert(Dtype::F32), "b".into()];
    let checkpoint = Checkpoint::open(&path)?;
    let mut loaded = checkpoint.load(queue, picks.clone())?;
    checkpoint.load_into(queue, loaded.iter_mut().zip(picks))?;
    safetensors::save(queue, &path, &loaded, &Default::default())?;
    ensure!(std::fs::read(&path)?.ends_with(&[0, 0, 0x80, 0x3f, 0x80, 0x3f]));

    let mut matrix = ndarray::array![[1_u8, 2], [3, 4]];
    let rows = queue.upload_array(&matrix.t())?;
    queue.read_array(&mut matrix.slice_mut(ndarray::s![..;-1, ..]), &rows)?;
    ensure!(matrix == ndarray::array![[2, 4], [1, 3]]);
    Ok(())
}

pub fn ask_about_the_device(queue: &Queue) -> Result<()> {
    let device = queue.device();
    ensure!(device.platform().device_count()? > 0 && !device.name()?.is_empty());
    ensure!(device.free_memory()? <= device.total_memory()?);
    ensure!(queue.stream().priority()? == 0);
    let start = queue.stream().timestamp()?;
    queue.stream().timestamp()?.duration_since(&start)?;
    let pool = device.pool(Space::Device);
    pool.set_cap(Some(1 << 30))?;
    let _buffer = queue.alloc::<u8>(512)?;
    ensure!(pool.usage()?.live == 512);
    Ok(())
}

pub fn warm_up(queue: &Queue) -> Result<()> {
    queue.warm_up()?;
    Ok(queue.blas().warm_up()?)
}

pub fn await_results(queue: &Queue) -> Result<()> {
    let mut buffer = queue.alloc::<u32>(8)?;
    block_on(queue.fill(&mut buffer, 3)?)?;
    ensure!(*block_on(queue.download(&buffer)?)? == [3; 8]);
    queue.fill(&mut buffer, 4)?;
    Ok(block_on(queue)?)
}

pub fn load_launch_and_unload(queue: &Queue) -> Result<()> {
    let mut data = queue.upload(&[1_u32, 2, 3])?;
    // Past 48 KiB, the kernel's limit has to be raised first.
    let config = LaunchConfig::new(1, 32).shared_memory(64 << 10);
    let kernel = kernels::load(queue.device())?.kernel(kernels::REVERSE_SHARED)?;
    // SAFETY: the kernel takes an array and its length.
    unsafe { queue.launch(&kernel, config, (&mut data, 3_u32)) }?;
    // SAFETY: as above; twice more leaves the array reversed.
    unsafe {
        queue.launch(&kernel, config.cooperative(), (&mut data, 3_u32))?;
        let pairs = LaunchConfig::new(2, 32).shared_memory(12).cluster(2);
        queue.launch(&kernel, pairs, (&mut data, 3_u32))?;
    }
    drop(kernel);
    queue.device().pool(Space::Device).trim()?;
    ensure!(queue.to_vec(&data)? == [3, 2, 1]);
    Ok(())
}

/// A stream that is dropped hands its cuBLAS handle to the next.
pub fn multiply_on_passing_streams(queue: &Queue) -> Result<()> {
    let (a, mut c) = (queue.upload(&[2.0_f32, 3.0])?, queue.zeros::<f32>(2)?);
    for _ in 0..2 {
        let (stream, a) = (Stream::new(queue.device())?, a.matrices(1, 1)?);
        stream.wait_for(&queue.fence()?)?;
        let passing = Queue::from_stream(&stream);
        for (a, c) in a.zip(c.matrices_mut(1, 1)?) {
            passing.gemm(1.0, a, a, 1.0, c)?;
        }
    }
    ensure!(queue.to_vec(&c)? == [8.0, 18.0]);
    Ok(())
}

/// Frees through libcudart, with a second try, since one call may fail.
struct Owner(Cudart, u64);

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the allocation is this value's, and the work on it has finished.
        let free = || unsafe { self.0.free(self.1 as *mut _) };
        let _ = free().or_else(|_| free());
    }
}

/// On a thread of its own, since libcudart leaves its context current.
pub fn trade_memory_with_other_code(queue: &Queue) -> Result<()> {
    on_another_thread(|| trade_memory(queue))
}

fn trade_memory(queue: &Queue) -> Result<()> {
    let (cudart, stream) = (Cudart::of(queue.device().platform())?, queue.stream());
    let address = queue.upload(&[5_u32; 4])?.into_raw().map_err(Error::from)?;
    let owner = Owner(cudart.clone(), address);
    // SAFETY: the address is of four elements on this device, which `owner` keeps alive.
    let adopted = unsafe { Buffer::<u32>::from_raw(stream, Space::Device, address, 4, owner) };
    let address = adopted.map_err(Error::from)?.into_raw();
    let owner = Owner(cudart, address.map_err(Error::from)?);
    let mut found = [0_u32; 4];
    // SAFETY: both ends hold 16 bytes.
    unsafe { owner.0.memcpy(found.as_mut_ptr().cast(), owner.1 as _, 16) }?;
    ensure!(found == [5; 4]);
    Ok(())
}

/// One vector comes back, and one is dropped in flight and trimmed.
pub fn pin_vectors(queue: &Queue) -> Result<()> {
    let pin = |value| Buffer::from_vec(queue.stream(), vec![value; 1 << 16]).map_err(Error::from);
    let mut kept = pin(0_u32)?;
    queue.copy(kept.slice_mut(..4)?, pin(1)?.slice(..4)?)?;
    ensure!(kept.into_vec().map_err(Error::from)?[3..5] == [1, 0]);
    Ok(queue.device().pool(Space::Pinned).trim()?)
}

/// The second buffer fits only once the first has been reclaimed, and the third never does.
pub fn run_out_of_memory(queue: &Queue) -> Result<()> {
    const CAP: usize = 1 << 20;
    let other = Stream::new(queue.device())?;
    for space in [Space::Device, Space::Pinned] {
        // A buffer that an earlier failure has lost still counts against the cap.
        let pool = queue.device().pool(space);
        pool.trim()?;
        let cap = pool.usage()?.reserved + CAP;
        pool.set_cap(Some(cap))?;
        for len in [CAP / 2 + 4096, CAP / 2 + 8192] {
            let mut buffer = Buffer::<u8>::new(queue.stream(), space, len)?;
            other.fill(buffer.slice_mut(..16)?, 1)?;
        }
        let error = Buffer::<u8>::new(queue.stream(), space, 2 * cap).err();
        match error.context("the cap was ignored")? {
            error if error.kind() == ErrorKind::OutOfMemory => {}
            error => return Err(error.into()),
        }
    }
    Ok(())
}

pub fn copy_to_a_peer(queue: &Queue) -> Result<()> {
    let peer = queue.device().platform().device(1)?;
    peer.enable_peer_access(queue.device())?;
    let (theirs, ours) = (Queue::new(&peer)?, queue.upload(&[7_u8; 32])?);
    let moved = theirs.copy_to(Space::Device, &ours)?;
    ensure!(theirs.to_vec(&moved)? == [7; 32] && theirs.to_vec(&ours)? == [7; 32]);
    Ok(())
}
