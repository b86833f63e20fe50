//! Steps that move windows, arrays and rows, and convert elements.

use std::ops::Range;
use std::sync::Mutex;

use anyhow::Result;
use bytemuck::{cast_slice, pod_collect_to_vec};
use cuda_copy::{Convertible, Element, F8E4M3, bf16, convert, f16};
use cuda_copy_tests::expect::compare;
use fastrand::Rng;
use ndarray::{ArrayView2, ArrayViewMut2, s};

use super::copies::boxes;
use super::turn::{Turn, noise, pick, place, span};
use super::world::Entry;

pub fn write_pitched(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, .. } = turn;
    let Some([(to, dst), (from, src)]) = boxes(rng, [a.len(), turn.lane.longest]) else {
        return Ok(());
    };
    let (target, bytes) = (a.buffer.slice_mut(dst.clone())?, noise(rng, src.len()));
    (turn.lane.queue).write_pitched(
        target,
        to.pitch(),
        &Vec::from(bytes),
        from.pitch(),
        to.extent(),
    )?;
    let copied = to.copied(&a.bytes[dst.clone()], &from, bytes);
    a.bytes[dst].copy_from_slice(&copied);
    Ok(())
}

pub fn read_pitched(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, .. } = turn;
    let Some([(to, dst), (from, src)]) = boxes(rng, [turn.lane.longest, a.len()]) else {
        return Ok(());
    };
    let (before, source) = (noise(rng, dst.len()), a.buffer.slice(src.clone())?);
    let mut found = before.to_vec();
    (turn.lane.queue).read_pitched(&mut found, to.pitch(), source, from.pitch(), to.extent())?;
    compare(&found, &to.copied(before, &from, &a.bytes[src]))
}

/// Rows and columns, with at most so many elements.
fn shape(rng: &mut Rng, most: usize) -> [usize; 2] {
    let rows = rng.usize(1..40);
    [rows, rng.usize(..=most.min(2000) / rows)]
}

pub fn upload_array(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, .. } = turn;
    let [rows, columns] = shape(rng, a.len().min(turn.lane.longest));
    let array = ArrayView2::from_shape([2 * columns, rows], noise(rng, 2 * rows * columns))?;
    let (view, to) = (
        array.slice(s![..;-2, ..]).reversed_axes(),
        place(rng, rows * columns, a.len()),
    );
    let queue = &turn.lane.queue;
    queue.copy(a.buffer.slice_mut(to.clone())?, &queue.upload_array(&view)?)?;
    a.bytes[to].copy_from_slice(&Vec::from_iter(view.iter().copied()));
    Ok(())
}

pub fn read_array(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, .. } = turn;
    let [rows, columns] = shape(rng, a.len().min(turn.lane.longest));
    let (from, mut found) = (place(rng, rows * columns, a.len()), vec![0; rows * columns]);
    let mut view = ArrayViewMut2::from_shape([columns, rows], &mut found)?.reversed_axes();
    (turn.lane.queue).read_array(&mut view, a.buffer.slice(from.clone())?)?;
    compare(&Vec::from_iter(view.iter().copied()), &a.bytes[from])
}

pub fn upload_rows_with(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, .. } = turn;
    let [row, rows] = shape(rng, a.len().min(turn.lane.longest));
    let (to, bytes, queue) = (
        place(rng, row * rows, a.len()),
        noise(rng, row * rows),
        &turn.lane.queue,
    );
    let new = queue.upload_rows_with(bytes.len(), row, |offset, chunk| {
        chunk.copy_from_slice(&bytes[offset..][..chunk.len()]);
        anyhow::Ok(())
    })?;
    queue.copy(a.buffer.slice_mut(to.clone())?, &new)?;
    a.bytes[to].copy_from_slice(bytes);
    Ok(())
}

/// From the host, or from the second buffer.
pub fn scale(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, b, .. } = turn;
    let count = rng.usize(..=(a.len() / 4).min(b.len()).min(turn.lane.longest).min(2000));
    let (to, from) = (place_of::<f32>(rng, count, a), place(rng, count, b.len()));
    let (dst, queue) = (
        a.buffer.slice_mut(to.clone())?.cast::<f32>()?,
        &turn.lane.queue,
    );
    let bytes = if rng.bool() {
        let bytes = noise(rng, count);
        queue.write_scaled(dst, &Vec::from(bytes), 0.5, -3.0)?;
        bytes
    } else {
        queue.copy_scaled(dst, b.buffer.slice(from.clone())?, 0.5, -3.0)?;
        &b.bytes[from]
    };
    let values = Vec::from_iter(bytes.iter().map(|&it| f32::from(it) * 0.5 - 3.0));
    a.bytes[to].copy_from_slice(cast_slice(&values));
    Ok(())
}

pub fn read_rows_with(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, .. } = turn;
    let (mut range, row) = (
        span(rng, turn.lane.longest, a.len()),
        pick(rng, [1, 3, 100]),
    );
    range.end -= range.len() % row;
    let found = Mutex::new(vec![0; range.len()]);
    (turn.lane.queue).read_rows_with(a.buffer.slice(range.clone())?, row, |offset, chunk| {
        found.lock().unwrap()[offset..][..chunk.len()].copy_from_slice(chunk);
        anyhow::Ok(())
    })?;
    compare(&found.into_inner()?, &a.bytes[range])
}

/// The bytes of `count` elements at some place in `entry`, which has room for them.
fn place_of<T>(rng: &mut Rng, count: usize, entry: &Entry) -> Range<usize> {
    let elements = place(rng, count, entry.len() / size_of::<T>());
    elements.start * size_of::<T>()..elements.end * size_of::<T>()
}

fn converted<D: Element, S: Convertible>(bytes: &[u8]) -> Result<Vec<D>> {
    let mut values = vec![D::zeroed(); bytes.len() / size_of::<S>()];
    convert(&mut values, &pod_collect_to_vec::<u8, S>(bytes))?;
    Ok(values)
}

/// Defines a step that calls a generic one with two of the types that a buffer is aligned for.
macro_rules! with_two_types {
    ($($step:ident: $generic:ident;)*) => {$(
        pub fn $step(turn: &mut Turn<'_>) -> Result<()> {
            let steps = [
                $generic::<f32, bf16>, $generic::<f16, f32>, $generic::<bf16, f16>,
                $generic::<bf16, F8E4M3>, $generic::<f32, i16>,
            ];
            pick(&mut turn.rng, steps)(turn)
        }
    )*};
}

with_two_types! {
    write_as: write_converted;
    read_as: read_converted;
    copy_as: copy_converted;
}

fn write_converted<D: Element, S: Convertible>(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, .. } = turn;
    let count = rng.usize(..=a.len().min(turn.lane.longest) / 4);
    let (to, bytes) = (
        place_of::<D>(rng, count, a),
        noise(rng, count * size_of::<S>()),
    );
    let dst = a.buffer.slice_mut(to.clone())?.cast::<D>()?;
    (turn.lane.queue).write_as(dst, &pod_collect_to_vec::<u8, S>(bytes))?;
    a.bytes[to].copy_from_slice(cast_slice(&converted::<D, S>(bytes)?));
    Ok(())
}

fn read_converted<D: Element, S: Convertible>(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, .. } = turn;
    let count = rng.usize(..=a.len().min(turn.lane.longest) / 4);
    let from = place_of::<S>(rng, count, a);
    let found: Vec<D> = (turn.lane.queue).to_vec_as(a.buffer.slice(from.clone())?.cast::<S>()?)?;
    compare::<u8>(
        cast_slice(&found),
        cast_slice(&converted::<D, S>(&a.bytes[from])?),
    )
}

fn copy_converted<D: Element, S: Convertible>(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, b, .. } = turn;
    let count = rng.usize(..=(a.len().min(b.len()) / 4).min(2000));
    let (to, from) = (place_of::<D>(rng, count, a), place_of::<S>(rng, count, b));
    let (dst, src) = (
        a.buffer.slice_mut(to.clone())?,
        b.buffer.slice(from.clone())?,
    );
    (turn.lane.queue).copy_as(dst.cast::<D>()?, src.cast::<S>()?)?;
    a.bytes[to].copy_from_slice(cast_slice(&converted::<D, S>(&b.bytes[from])?));
    Ok(())
}
