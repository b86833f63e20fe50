//! The device memory that graphs hold.

use anyhow::{Result, ensure};
use cuda_copy::{Buffer, Graph, Queue, Space, bf16};

use crate::bench::{Bench, Peer};
use crate::row::Figure;
use crate::{GIB, KIB, MIB};

/// The bytes that the pool has given out for what `make` returns.
fn held<T>(queue: &Queue, make: impl FnOnce() -> Result<T>) -> Result<Figure> {
    let live = || anyhow::Ok(queue.device().pool(Space::Device).usage()?.live);
    let (before, kept) = (live()?, make()?);
    let figure = Figure::memory(live()?.saturating_sub(before));
    drop(kept);
    Ok(figure)
}

/// A graph for each of 67 batch sizes up to 512, of four feed-forward layers that write their result to one buffer.
pub fn batch_sizes(b: &Bench) -> Result<()> {
    let (width, inner, most) = (b.scale(4096, 4), b.scale(16_384, 16), b.scale(512, 32));
    let rising = Vec::from_iter([1, 2, 4].into_iter().chain((8..=most).step_by(8)));
    let filled = |len, value| {
        let mut buffer = b.setup.alloc(len)?;
        b.setup.fill(&mut buffer, bf16::from_f32(value))?;
        anyhow::Ok(buffer)
    };
    // Each layer doubles its input, exactly.
    let (up, down) = (
        filled(width * inner, 1.0 / width as f32)?,
        filled(width * inner, 2.0 / inner as f32)?,
    );
    let (input, mut result) = (filled(most * width, 1.0)?, filled(most * width, 0.0)?);
    let step = |q: &Queue, rows: usize, result: &mut Buffer<bf16>| {
        let mut x = q.copy_to(Space::Device, input.slice(..rows * width)?)?;
        for _ in 0..4 {
            let (mut wide, mut next) = (
                q.alloc::<bf16>(rows * inner)?,
                q.alloc::<bf16>(rows * width)?,
            );
            q.gemm(
                1.0,
                x.matrix(rows, width)?,
                up.matrix(width, inner)?,
                0.0,
                wide.matrix_mut(rows, inner)?,
            )?;
            q.gemm(
                1.0,
                wide.matrix(rows, inner)?,
                down.matrix(inner, width)?,
                0.0,
                next.matrix_mut(rows, width)?,
            )?;
            x = next;
        }
        q.copy(result.slice_mut(..rows * width)?, &x)
    };
    let mut graphs = |queue: &Queue, sizes: &[usize]| {
        held(queue, || {
            let capture = |&rows: &usize| Ok(queue.capture(|q| step(q, rows, &mut result))?.0);
            let graphs = sizes.iter().map(capture).collect::<Result<Vec<Graph>>>()?;
            for (graph, rows) in graphs.iter().zip(sizes) {
                queue.fill(&mut result, bf16::ZERO)?;
                queue.replay(graph)?;
                let is_right =
                    |all: &[bf16]| all[..rows * width].iter().all(|it| it.to_f32() == 16.0);
                ensure!(b.inspect(&result, is_right)?, "wrong result");
            }
            Ok(graphs)
        })
    };
    let falling = Vec::from_iter(rising.iter().copied().rev());
    let alone = graphs(&Queue::new(b.setup.device())?, &[most])?;
    for (point, sizes) in [("largest first", &falling), ("smallest first", &rising)] {
        let (ours, peer) = (b.ours(|queue| graphs(queue, sizes))?, Ok(alone.clone()));
        b.compare_at(point, &ours, Peer::new("the largest alone", peer));
    }
    Ok(())
}

/// One graph of six stages. Each has half as many buffers as the one before, of twice the size.
pub fn doubling(b: &Bench) -> Result<()> {
    let peak = b.scale(GIB, 64 * KIB);
    let mut last = b.setup.zeros::<u8>(1)?;
    let ours = b.ours(|queue| {
        held(queue, || {
            let (graph, ()) = queue.capture(|q| {
                for count in [32, 16, 8, 4, 2, 1] {
                    let stage = (0..count).map(|_| q.alloc::<u8>(peak / count));
                    for buffer in &mut stage.collect::<Result<Vec<_>, _>>()? {
                        q.fill(&mut *buffer, count as u8)?;
                        q.copy(&mut last, buffer.slice(peak / count - 1..)?)?;
                    }
                }
                anyhow::Ok(())
            })?;
            queue.replay(&graph)?;
            ensure!(b.inspect(&last, |it| it == [1])?, "wrong result");
            Ok(graph)
        })
    })?;
    b.compare(
        &ours,
        Peer::new("its buffers' peak", Ok(Figure::memory(peak))),
    );
    Ok(())
}

/// An output of 1 MiB that was placed where a temporary of 1 GiB had been, after its graph is dropped.
pub fn kept_output(b: &Bench) -> Result<()> {
    let ours = b.ours(|queue| {
        held(queue, || {
            let (graph, output) = queue.capture(|q| {
                drop(q.zeros::<u8>(b.scale(GIB, 4 * MIB))?);
                let mut output = q.alloc::<u8>(MIB)?;
                q.fill(&mut output, 7).map(|_| output)
            })?;
            queue.replay(&graph)?;
            ensure!(b.inspect(&output, |it| it == [7; MIB])?, "wrong result");
            Ok(output)
        })
    })?;
    b.compare(&ours, Peer::new("its size", Ok(Figure::memory(MIB))));
    Ok(())
}
