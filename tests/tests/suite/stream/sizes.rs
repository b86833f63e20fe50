//! Sizes that are zero, out of bounds, or large enough to wrap.

use std::ops::Bound;

use anyhow::Result;
use cuda_copy::{Buffer, Extent, MatMut, MatRef, Pitch, Pod, Queue, Space, Stream, bytemuck};
use cuda_copy_tests::{Env, register};

use super::support::*;

fn use_a_buffer_of_no_bytes<T: Pod + Send + Sync>(
    stream: &Stream,
    space: Space,
    len: usize,
) -> Result<()> {
    let mut host = vec![T::zeroed(); len];
    let (mut dst, src) = (
        Buffer::<T>::new(stream, space, len)?,
        Buffer::zeros(stream, space, len)?,
    );
    assert_eq!(dst.len(), len);
    assert!(stream.fill(&mut dst, T::zeroed())?.is_ready()?);
    assert!(stream.copy(&mut dst, &src)?.is_ready()?);
    stream.copy_blocking(&mut dst, &src)?;
    stream.copy_within(&mut dst, 0, ..)?;
    Queue::from_stream(stream).copy_pitched(
        &mut dst,
        Pitch::new(len),
        &src,
        Pitch::new(len),
        Extent::new(len, 1),
    )?;
    stream.write_blocking(&mut dst, &host)?;
    stream.read_blocking(&mut host, &src)?;
    assert!(space != Space::Pinned || dst.view_mut()?.len() == len);
    assert_eq!(dst.split_off(len / 2)?.len(), len - len / 2);
    assert_eq!(dst.into_raw()?, 0);
    Ok(())
}

fn no_bytes_means_no_driver_call(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let calls = || env.sim().map(|sim| sim.calls());
    let before = calls();
    for space in SPACES {
        use_a_buffer_of_no_bytes::<f64>(&stream, space, 0)?;
        use_a_buffer_of_no_bytes::<()>(&stream, space, 9)?;
        use_a_buffer_of_no_bytes::<[u64; 0]>(&stream, space, 9)?;
    }
    assert_eq!(calls(), before);
    Ok(())
}

fn a_size_that_overflows_is_an_error(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    // The first wraps to 8 bytes, and the second passes only `isize::MAX`.
    for len in [(1 << 61) + 1, 1 << 60, usize::MAX] {
        for space in SPACES {
            let phrases = [&format!("{len} elements of 8 bytes"), "overflow"];
            invalid(Buffer::<u64>::new(&stream, space, len), &phrases);
            invalid(Buffer::<u64>::zeros(&stream, space, len), &phrases);
        }
    }
    Ok(())
}

fn ranges_and_casts_are_proved(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let mut buffer = Buffer::<u8>::zeros(&stream, Space::Device, 16)?;
    invalid(buffer.slice(4..17), &["4..17", "length of 16"]);
    invalid(buffer.slice_mut(17..), &["17..16"]);
    invalid(buffer.slice(..=usize::MAX), &["length of 16"]);
    invalid(
        buffer.slice((Bound::Excluded(usize::MAX), Bound::Unbounded)),
        &["length of 16"],
    );
    invalid(buffer.slice(8..)?.slice(..9), &["length of 8"]);
    invalid(buffer.as_slice_mut().split_at(17), &["17"]);
    invalid(buffer.as_slice().chunks(0), &["at least one"]);
    invalid(
        stream.copy_within(&mut buffer, usize::MAX, ..2),
        &["length of 16"],
    );
    invalid(buffer.slice(..6)?.cast::<u32>(), &["6 bytes", "u32"]);
    invalid(
        buffer.slice_mut(2..10)?.cast::<u32>(),
        &["4-byte alignment", "2 bytes off"],
    );
    invalid(buffer.as_slice().cast::<()>(), &["16 bytes"]);
    invalid(
        buffer
            .split_off(4)?
            .split_off(0)?
            .split_off(4)?
            .split_off(1)?
            .cast::<u16>(),
        &["7 bytes"],
    );
    Ok(())
}

fn an_element_aligned_past_256_bytes_is_refused(env: &Env) -> Result<()> {
    #[derive(Clone, Copy)]
    #[repr(C, align(512))]
    struct Sector([u8; 512]);
    // SAFETY: it is all bytes, with no padding.
    unsafe impl bytemuck::Zeroable for Sector {}
    // SAFETY: as above.
    unsafe impl Pod for Sector {}

    let [stream] = streams(env);
    invalid(
        Buffer::<Sector>::new(&stream, Space::Pinned, 1),
        &["512-byte alignment", "256"],
    );
    Ok(())
}

fn matrices_prove_extent_and_non_overlap(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let mut buffer = Buffer::<f32>::new(&stream, Space::Device, 24)?;
    invalid(buffer.matrix(5, 5), &["5×5", "needs 25", "has 24"]);
    invalid(buffer.matrices(5, 2), &["24 elements", "5×2"]);
    // Each of these fits if the arithmetic wraps.
    invalid(buffer.matrix((1 << 63) + 12, 2), &["has 24"]);
    invalid(buffer.matrices_mut((1 << 63) + 2, 2), &["24 elements"]);
    invalid(MatRef::with_strides(&buffer, 3, 2, 1 << 63, 1), &["has 24"]);

    for (row_stride, col_stride) in [(3, 1), (1, 2), (0, 1), (1, 1), (6, 2)] {
        invalid(
            MatMut::with_strides(&mut buffer, 3, 4, row_stride, col_stride),
            &["[3, 4]", "cannot have strides"],
        );
    }
    assert_eq!(
        MatRef::with_strides(&buffer, 3, 4, 10, 1)?.strides(),
        (10, 1)
    );
    invalid(
        MatRef::with_strides(&buffer, 3, 5, 10, 1),
        &["spans 25", "has 24"],
    );
    let matrix = buffer.matrix(4, 6)?;
    invalid(matrix.submatrix(..5, ..), &["0..5", "length of 4"]);
    invalid(matrix.split_cols(7), &["length of 6"]);
    invalid(matrix.col_chunks(4), &["6 columns", "chunks of 4"]);
    invalid(matrix.row_chunks(0), &["4 rows", "chunks of 0"]);
    invalid(
        buffer.matrices(2, 6)?.submatrices(..3, ..),
        &["length of 2"],
    );
    Ok(())
}

register! {
    both: [
        no_bytes_means_no_driver_call,
        a_size_that_overflows_is_an_error,
        ranges_and_casts_are_proved,
        an_element_aligned_past_256_bytes_is_refused,
        matrices_prove_extent_and_non_overlap,
    ],
}
