//! The buffers that a capture makes: nothing reads bytes that nobody wrote, or overtakes a recorded call.

use anyhow::Result;
use cuda_copy::safetensors::{View, save};
use cuda_copy::{
    Buffer, Dtype, Error, ErrorKind, Extent, Fusion, MatMut, Matrices, MatricesMut, Pitch, Queue,
    Space,
};
use cuda_copy_tests::expect::refused;
use cuda_copy_tests::{Env, kernels, register};
use fastrand::Rng;

use super::support::*;

const LEN: usize = 64;
const SECRET: u32 = 0x5ec2e7;

/// Leaves secrets in the memory that the next buffers will get.
fn drop_secrets(queue: &Queue) -> Result<()> {
    let all = (0..8).map(|_| queue.upload(&[SECRET; LEN]));
    drop(all.collect::<Result<Vec<_>, _>>()?);
    Ok(queue.synchronize()?)
}

/// Every kind of call that reads `src` on the device. They write only `dst`, or `src` if they read it too.
fn device_reads(
    q: &Queue,
    dst: &mut Buffer<u32>,
    src: &mut Buffer<u32>,
) -> Result<Vec<Result<(), Error>>> {
    let (pitch, ones) = (Pitch::new(4), q.upload(&[1.0_f32; 4])?);
    let launched = |outcome: Result<_>| outcome.map(drop).map_err(|it| it.downcast().unwrap());
    let (one, ones) = (ones.matrix(2, 2)?, ones.matrices(2, 2)?);
    let floats = src.slice(..4)?.cast::<f32>()?;
    let mut all = vec![
        q.copy(&mut *dst, &*src).map(drop),
        q.copy_to(Space::Device, &*src).map(drop),
        q.copy_many([(&mut *dst, &*src)]).map(drop),
        q.copy_blocks(&mut *dst, &*src, 4, [(0, 1), (2, 0)])
            .map(drop),
        q.copy_pitched(&mut *dst, pitch, &*src, pitch, Extent::new(2, 2))
            .map(drop),
        q.copy_as(dst.slice_mut(..8)?.cast::<f64>()?, floats)
            .map(drop),
        launched(add(q, dst, src, 1)),
        stack(q, &[src], LEN)
            .map(drop)
            .map_err(|it| it.downcast().unwrap()),
    ];
    let c = dst.slice_mut(..4)?.cast::<f32>()?.matrix_mut(2, 2)?;
    all.push(q.gemm(1.0, one, floats.matrix(2, 2)?, 0.0, c).map(drop));
    all.push(q.stream().copy_within(&mut *src, 1, 0..8).map(drop));
    all.push(q.stream().copy_within(&mut *src, 8, 0..8).map(drop));
    all.push(q.copy_blocks_within(&mut *src, 4, [(0, 1)]).map(drop));
    let mut c = src.slice_mut(..4)?.cast::<f32>()?;
    all.push(
        q.gemm(1.0, one, one, 1.0, c.reborrow().matrix_mut(2, 2)?)
            .map(drop),
    );
    all.push(
        q.gemm_batched(1.0, ones.clone(), ones, 1.0, c.matrices_mut(2, 2)?)
            .map(drop),
    );
    Ok(all)
}

#[track_caller]
fn all_refused(outcomes: Vec<Result<(), Error>>, kind: ErrorKind, phrase: &str) {
    for (index, outcome) in outcomes.into_iter().enumerate() {
        assert!(outcome.is_err(), "call {index} succeeded");
        refused(outcome, kind, &[phrase]);
    }
}

fn an_output_cannot_be_read_before_the_first_replay(env: &Env) -> Result<()> {
    const FIRST: &str = "replay the graph first";
    let (queue, folder) = (Queue::new(&env.device())?, tempfile::tempdir()?);
    let mut dst = queue.upload(&[1_u32; LEN])?;
    drop_secrets(&queue)?;
    let (graph, mut output) = queue.capture(|q| q.zeros::<u32>(LEN))?;
    let mut reads = device_reads(&queue, &mut dst, &mut output)?;
    let views = [View::new("w", Dtype::U32, &[LEN], &output)];
    reads.extend([
        save(
            &queue,
            folder.path().join("model"),
            views,
            &Default::default(),
        ),
        queue.to_vec(&output).map(drop),
        queue.download(&output).map(drop),
        queue.download_many([&dst, &output]).map(drop),
        queue.stream().read_blocking(&mut [0; LEN], &output),
        queue.edit(&mut output, |_| panic!("the closure ran")),
    ]);
    let rejected = output.into_raw().unwrap_err();
    reads.push(Err(rejected.error().clone()));
    all_refused(reads, ErrorKind::InvalidInput, FIRST);
    assert_eq!(queue.to_vec(&dst)?, [1; LEN]);
    assert_eq!(std::fs::read_dir(&folder)?.count(), 0);
    queue.replay(&graph)?;
    assert_eq!(queue.to_vec(&rejected.into_inner())?, [0; LEN]);

    let (graph, output) = queue.capture(|q| q.zeros::<u32>(LEN))?;
    drop(graph);
    for part in output.into_parts(&[1, LEN - 1])? {
        invalid(queue.to_vec(&part), &[FIRST]);
    }
    Ok(())
}

fn what_nothing_has_written_of_an_output_is_zeros(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    drop_secrets(&queue)?;
    let (graph, [mut written, mut unused]) = queue.capture(|q| {
        drop(q.upload(&[SECRET; 2 * LEN])?);
        anyhow::Ok([q.upload(&[2_u32; LEN])?, q.alloc::<u32>(LEN)?])
    })?;
    invalid(queue.to_vec(&unused), &["write it first"]);
    let mut expected = [0; LEN];
    expected[0] = 1;
    for buffer in [&mut written, &mut unused] {
        queue.write(buffer.slice_mut(..1)?, &[1])?;
        assert_eq!(queue.to_vec(&*buffer)?, expected);
    }
    queue.replay(&graph)?;
    assert_eq!(queue.to_vec(&written)?, [2; LEN]);
    assert_eq!(queue.to_vec(&unused)?, expected);
    Ok(())
}

fn a_replay_leaves_the_rest_of_an_output_alone(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let threes = queue.upload(&[3_u32; 2])?;
    for seed in 0..8 {
        let (mut rng, mut expected) = (Rng::with_seed(seed), [None; 8 * LEN]);
        let (graph, mut output) = queue.capture(|q| {
            drop(q.upload(&[SECRET; 8 * LEN])?);
            let mut output = q.alloc::<u32>(8 * LEN)?;
            for start in (0..6).map(|_| rng.usize(..7 * LEN)) {
                q.fill(output.slice_mut(start..start + 9)?, 2)?;
                expected[start..start + 9].fill(Some(2));
            }
            let every = 2 << seed;
            let pieces = output.as_slice_mut().chunks(2)?.step_by(every);
            q.copy_many(pieces.map(|it| (it, &threes)))?;
            (expected.chunks_mut(2).step_by(every)).for_each(|it| it.fill(Some(3)));
            anyhow::Ok(output)
        })?;
        for rest in [0, 1] {
            queue.replay(&graph)?;
            assert_eq!(
                queue.to_vec(&output)?,
                expected.map(|it| it.unwrap_or(rest))
            );
            queue.fill(&mut output, 1)?;
        }
    }
    Ok(())
}

/// A batch's operation need not look at each of its matrices, but the graph must copy them all.
fn an_output_gets_every_matrix_of_a_batch(env: &Env) -> Result<()> {
    const COUNT: usize = 9;
    let queue = Queue::new(&env.device())?;
    queue.blas().warm_up()?;
    let (ones, ids) = (
        queue.upload(&[1.0_f32; 4 * COUNT])?,
        queue.zeros::<u32>(COUNT)?,
    );
    let mut outside = queue.alloc::<f32>(12)?;
    let (graph, mut outputs) = queue.capture(|q| {
        let [even, fused, indexed, listed, mixed, late] =
            [(); 6].map(|()| q.alloc::<f32>(4 * COUNT));
        let mut outputs = [even?, fused?, indexed?, listed?, mixed?, late?];
        let [even, fused, indexed, listed, mixed, late] = &mut outputs;
        let (all, one) = (ones.matrices(2, 2)?, ones.slice(..4)?.matrix(2, 2)?);
        q.gemm_batched(1.0, all.clone(), [one], 0.0, even.matrices_mut(2, 2)?)?;
        q.gemm_fused(
            1.0,
            all.clone(),
            one,
            0.0,
            fused.matrices_mut(2, 2)?,
            Fusion::new(),
        )?;
        q.gemm_indexed(
            1.0,
            all,
            &ids,
            one,
            &ids,
            None,
            0.0,
            indexed.matrices_mut(2, 2)?,
        )?;

        // These three write every other matrix.
        q.gemm_batched(
            1.0,
            [one],
            [one],
            0.0,
            listed.matrices_mut(2, 2)?.step_by(2),
        )?;
        let (first, rest) = mixed.as_slice_mut().split_at(4)?;
        let rows = first
            .matrices_mut(1, 2)?
            .chain(rest.matrices_mut(2, 2)?.skip(1).step_by(2));
        let factors = std::iter::repeat_n(one.submatrix(..1, ..)?, 2).chain([one; COUNT / 2]);
        q.gemm_batched(1.0, factors, [one], 0.0, rows)?;
        let results = outside
            .matrices_mut(2, 2)?
            .chain(late.matrices_mut(2, 2)?.step_by(2));
        q.gemm_batched(1.0, [one], [one], 0.0, results)?;
        anyhow::Ok(outputs)
    })?;
    for output in &mut outputs {
        queue.fill(output, 7.0)?;
    }
    queue.replay(&graph)?;
    for (index, output) in outputs.iter().enumerate() {
        let value = |at: usize| {
            if index >= 3 && at / 4 % 2 == 1 {
                7.0
            } else {
                2.0
            }
        };
        assert_eq!(
            queue.to_vec(output)?,
            Vec::from_iter((0..4 * COUNT).map(value)),
            "output {index}"
        );
    }
    Ok(())
}

fn a_recorded_call_cannot_read_a_new_buffer_that_none_has_written(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let queue = Queue::new(&env.device())?;
        let mut dst = queue.upload(&[1_u32; LEN])?;
        let (graph, sum) = queue.capture(|q| {
            drop(q.upload(&[SECRET; LEN])?);
            let mut blank = q.alloc::<u32>(LEN)?;
            let reads = device_reads(q, &mut dst, &mut blank)?;
            all_refused(
                reads,
                ErrorKind::InvalidInput,
                "make inputs outside the capture",
            );
            q.fill(&mut blank, 0)?;
            let mut spare = q.zeros::<u32>(LEN)?;
            (device_reads(q, &mut spare, &mut blank)?.into_iter()).collect::<Result<(), _>>()?;
            add(q, &mut spare, &dst, 1).map(|_| spare)
        })?;
        queue.replay(&graph)?;
        assert_eq!(queue.to_vec(&sum)?, [2; LEN]);
        Ok(())
    })
}

fn a_graph_that_reads_anothers_output_needs_that_replayed_first(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (first, mut middle) = queue.capture(|q| q.upload(&[3_u32; LEN]))?;
    let (second, last) = queue.capture(|q| q.copy_to(Space::Device, &middle))?;
    let (writer, again) = queue.capture(|q| {
        q.fill(&mut middle, 4)?;
        q.copy_to(Space::Device, &middle)
    })?;
    invalid(
        queue.replay(&second),
        &["another's output", "replay the graph first"],
    );
    invalid(queue.to_vec(&last), &["replay the graph first"]);
    for (graph, value) in [(&writer, 4), (&first, 3)] {
        queue.replay(graph)?;
        queue.replay(&second)?;
        assert_eq!(queue.to_vec(&last)?, [value; LEN]);
    }
    assert_eq!(queue.to_vec(&again)?, [4; LEN]);
    Ok(())
}

fn another_queue_cannot_overtake_a_recorded_call(env: &Env) -> Result<()> {
    const AHEAD: &str = "ahead of a recorded call";
    let queue = Queue::new(&env.device())?;
    let [mut written, mut read, mut free] =
        [1_u32, 2, 3].map(|it| queue.upload(&[it; LEN]).unwrap());
    let (graph, ()) = queue.capture(|q| {
        add(q, &mut written, &read, 5)?;
        let mut calls = device_reads(&queue, &mut free, &mut written)?;
        calls.extend([
            queue.to_vec(&written).map(drop),
            queue.fill(&mut written, 0).map(drop),
            queue.write(&mut read, &[0; LEN]).map(drop),
            queue.edit(&mut read, |_| panic!("the closure ran")),
        ]);
        all_refused(calls, ErrorKind::Capturing, AHEAD);
        assert_eq!(queue.to_vec(&free)?, [3; LEN]);
        // Two reads have no order, and another thread has none with this one.
        queue.copy(&mut free, &read)?;
        assert_eq!(on_another_thread(|| queue.to_vec(&written))?, [1; LEN]);
        anyhow::Ok(())
    })?;
    queue.replay(&graph)?;
    assert_eq!(queue.to_vec(&written)?, [7; LEN]);
    assert_eq!(queue.to_vec(&free)?, [2; LEN]);
    Ok(())
}

fn views_follow_an_output_to_its_own_memory_and_addresses_are_refused(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let queue = Queue::new(&env.device())?;
        let (mut slot, mut product) = (None, queue.alloc::<f32>(1)?);
        let place = &mut slot;
        let (graph, (slice, matrix, table, operation)) = queue.capture(|q| {
            let output = &*place.insert(q.upload(&[1.0_f32, 2.0, 3.0, 4.0])?);
            let mut operation = queue.stream().operation();
            operation.read(output)?;
            let (slice, table) = (output.slice(2..)?, queue.pointer_array([output])?);
            anyhow::Ok((slice, slice.matrix(1, 2)?, table, operation))
        })?;
        let (other, _) = queue.capture(|q| q.zeros::<f32>(4).map(drop))?;
        queue.replay(&graph)?;
        queue.replay(&other)?;
        assert_eq!(queue.to_vec(slice)?, [3.0, 4.0]);
        queue.gemm(
            1.0,
            matrix,
            matrix.transpose(),
            0.0,
            product.matrix_mut(1, 1)?,
        )?;
        assert_eq!(queue.to_vec(&product)?, [25.0]);

        let dims = queue.upload(&[1_u64, 1])?;
        // SAFETY: the dims describe the table, its target and the destination.
        let launched = unsafe { launch(&queue, kernels::STACK_U32, (&mut product, &table, &dims)) };
        let calls = vec![
            launched.map(drop).map_err(|it| it.downcast().unwrap()),
            operation.submit(|_| panic!("the closure ran")).map(drop),
        ];
        all_refused(calls, ErrorKind::Capturing, "has moved since");
        Ok(())
    })
}

/// Each call that writes with gaps, into 64 elements.
const GAPPED_CALLS: usize = 10;

fn write_with_gaps(q: &Queue, call: usize, out: &mut Buffer<f32>, rng: &mut Rng) -> Result<()> {
    let (values, ids) = (
        Vec::from_iter((0..64).map(|it| it as f32)),
        q.upload(&[1, 0, 1, 0])?,
    );
    let (src, start) = (q.upload(&values)?, rng.usize(..4));
    let (rows, cols, mut dst) = (rng.usize(2..4), rng.usize(1..4), out.slice_mut(start..)?);
    let (pitch, step) = (cols + rng.usize(1..3), rng.usize(16..20));
    let (a, b) = (
        src.slice(..rows * 2)?.matrix(rows, 2)?,
        src.slice(..2 * cols)?.matrix(2, cols)?,
    );
    let (window, ids) = (Extent::new(cols, rows).layers(2), ids.slice(..rows)?);
    let (wide, dense) = (
        Pitch::new(pitch).layer(pitch * (rows + 1)),
        Pitch::new(cols),
    );
    let padded = |dst| MatMut::with_strides(dst, rows, cols, pitch, 1);
    let batch = |dst| MatricesMut::with_strides(dst, [3, rows, cols], [step, pitch, 1]);
    match call {
        0 => q.write_pitched(dst, wide, &values, dense, window),
        1 => q.copy_pitched(dst, wide, &src, dense, window),
        2 => q.write_many(dst, [(0, &values[..cols]), (step, &values[..rows])]),
        3 => q.copy_blocks(
            dst.slice(..cols * 8)?,
            src.slice(..cols * 8)?,
            cols,
            [(rows, 0), (6, 3)],
        ),
        4 => q.gemm(1.0, a, b, 0.0, padded(dst)?),
        5 => q.gemm_batched(1.0, [a], [b], 0.0, batch(dst)?),
        6 => q.gemm_batched(1.0, [a], [b], 0.0, Vec::from_iter(batch(dst)?)),
        7 => q.gemm_fused(1.0, a, b, 0.0, batch(dst)?, Fusion::new()),
        8 => q.gemm_routed(
            1.0,
            a,
            src.slice(..4 * cols)?.matrices(2, cols)?,
            ids,
            0.0,
            padded(dst)?,
        ),
        _ => {
            let levels =
                MatricesMut::with_strides(dst.reborrow(), [2, 2, rows, cols], [30, 1, 8, 2])?;
            q.gemm_batched(1.0, [a], [b], 0.0, levels)
        }
    }?;
    Ok(())
}

fn a_replay_leaves_the_gaps_of_an_output_alone(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    for seed in 0..4 * GAPPED_CALLS {
        let write = |q: &Queue, out: &mut _| {
            write_with_gaps(
                q,
                seed % GAPPED_CALLS,
                out,
                &mut Rng::with_seed(seed as u64),
            )
        };
        let mut expected = queue.upload(&[-9.0; LEN])?;
        write(&queue, &mut expected)?;
        let (graph, mut out) = queue.capture(|q| {
            q.fill(&mut q.alloc::<f32>(LEN)?, 666.0)?;
            let mut out = q.alloc(LEN)?;
            write(q, &mut out).map(|()| out)
        })?;
        queue.fill(&mut out, -9.0)?;
        queue.replay(&graph)?;
        assert_eq!(queue.to_vec(&out)?, queue.to_vec(&expected)?, "seed {seed}");
    }
    Ok(())
}

fn a_recorded_call_reads_only_the_written_parts_of_an_output(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let ones = queue.upload(&[1.0_f32; 4])?;
    // Each reads the first two columns of 4 × 4, or else the two from `from` on.
    let read = |q: &Queue, call: usize, src: &mut Buffer<f32>, from: usize| -> Result<()> {
        let (mut dst, one) = (q.alloc::<f32>(8)?, ones.matrix(2, 2)?);
        let all = src.matrix(4, 4)?;
        let (columns, halves) = (all.submatrix(.., from..from + 2)?, all.row_chunks(2)?);
        let blocks = Matrices::with_strides(src.slice(from..)?, [2, 2, 2], [8, 4, 1])?;
        match call {
            0 => q.copy(dst.slice_mut(..2)?, src.slice(from..from + 2)?),
            1 => q.copy_pitched(
                &mut dst,
                Pitch::new(2),
                src.slice(from..)?,
                Pitch::new(4),
                Extent::new(2, 4),
            ),
            2 => q.copy_blocks(&mut dst, &*src, 2, [(0, 0), (1, 6 + from)]),
            3 => q.gemm(1.0, columns, one, 0.0, dst.matrix_mut(4, 2)?),
            4 => q.gemm_batched(1.0, blocks, [one], 0.0, dst.matrices_mut(2, 2)?),
            5 => {
                let halves = halves.submatrices(.., from..from + 2)?;
                q.gemm_batched(
                    1.0,
                    Vec::from_iter(halves),
                    [one],
                    0.0,
                    dst.matrices_mut(2, 2)?,
                )
            }
            _ => q.gemm(
                1.0,
                one,
                one,
                1.0,
                src.matrix_mut(4, 4)?.submatrix(2.., from..from + 2)?,
            ),
        }?;
        Ok(())
    };
    for (call, from, is_kept) in
        (0..7).flat_map(|it| [(it, 0, true), (it, 1, true), (it, 1, false)])
    {
        let outcome = queue.capture(|q| {
            let mut out = q.alloc::<f32>(16)?;
            q.write_pitched(
                &mut out,
                Pitch::new(4),
                &[2.0; 8],
                Pitch::new(2),
                Extent::new(2, 4),
            )?;
            read(q, call, &mut out, from)?;
            anyhow::Ok(is_kept.then_some(out))
        });
        let outcome = outcome
            .map(drop)
            .map_err(|it| it.downcast::<Error>().unwrap());
        match (from, is_kept) {
            (1, true) => {
                _ = refused(
                    outcome,
                    ErrorKind::InvalidInput,
                    &["reads a part", "make inputs outside"],
                )
            }
            _ => outcome?,
        }
    }
    Ok(())
}

fn products_with_no_rows_do_not_stand_for_the_reads_of_later_ones(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (x, mut y) = (queue.upload(&[1.0_f32])?, queue.alloc::<f32>(1)?);
    for written in [1, 2] {
        let outcome = queue.capture(|q| {
            let mut weights = q.alloc::<f32>(3)?;
            q.fill(weights.slice_mut(written..=written)?, 5.0)?;
            let (none, rest) = y.matrix_mut(1, 1)?.split_rows(0)?;
            let (also_none, row) = rest.split_rows(0)?;
            let (empty, all) = x.matrix(1, 1)?.split_rows(0)?;
            q.gemm_batched(
                1.0,
                [empty, empty, all],
                weights.matrices(1, 1)?,
                0.0,
                [none, also_none, row],
            )?;
            Ok::<_, Error>(weights)
        });
        assert_eq!(outcome.is_ok(), written == 2);
    }
    Ok(())
}

register! {
    both: [
        an_output_cannot_be_read_before_the_first_replay,
        what_nothing_has_written_of_an_output_is_zeros,
        a_replay_leaves_the_rest_of_an_output_alone,
        a_replay_leaves_the_gaps_of_an_output_alone,
        a_recorded_call_reads_only_the_written_parts_of_an_output,
        products_with_no_rows_do_not_stand_for_the_reads_of_later_ones,
        an_output_gets_every_matrix_of_a_batch,
        a_recorded_call_cannot_read_a_new_buffer_that_none_has_written,
        a_graph_that_reads_anothers_output_needs_that_replayed_first,
        another_queue_cannot_overtake_a_recorded_call,
        views_follow_an_output_to_its_own_memory_and_addresses_are_refused,
    ],
}
