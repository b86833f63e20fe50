//! Loading into slices that exist.

use anyhow::Result;
use bytemuck::cast_slice;
use cuda_copy::safetensors::{Checkpoint, Pick};
use cuda_copy::{Dtype, ErrorKind, Queue, Space, bf16, f16};
use cuda_copy_tests::data::{SPACES, noise};
use cuda_copy_tests::expect::{invalid, refused, same};
use cuda_copy_tests::pieces::carve;
use cuda_copy_tests::{Env, register};
use fastrand::Rng;

use super::loading::open;
use super::{file_of, put, queues, stored};
use crate::queue::support::place;

/// Checks that each pick gives its bytes at any alignment, in any space, and that none between them change.
pub fn loads_into<'a>(
    checkpoint: &Checkpoint,
    queue: &Queue,
    picks: impl IntoIterator<Item = (Pick<'a>, &'a [u8])>,
    rng: &mut Rng,
) -> Result<()> {
    let (mut expected, mut ranges, mut all) = (Vec::new(), Vec::new(), Vec::new());
    for (pick, bytes) in picks {
        expected.resize(expected.len() + rng.usize(..3) * rng.usize(..9), 0xee);
        ranges.push(expected.len()..expected.len() + bytes.len());
        expected.extend_from_slice(bytes);
        all.push(pick);
    }
    expected.push(0xee);
    let mut buffer = place(
        queue,
        SPACES[rng.usize(..3)],
        &vec![0xee_u8; expected.len()],
    )?;
    checkpoint.load_into(
        queue,
        carve(buffer.as_slice_mut(), ranges)?.into_iter().zip(all),
    )?;
    same(&Queue::new(queue.device())?.to_vec(&buffer)?, &expected);
    Ok(())
}

fn a_graph_sees_the_weights_that_are_loaded_into_its_buffers(env: &Env) -> Result<()> {
    let values = [0, 1].map(|seed| noise::<u32>(seed, 3000));
    let all = [0, 1].map(|it| stored(&it.to_string(), "U32", &[3000], cast_slice(&values[it])));
    let (_folder, checkpoint) = open(&all)?;
    for queue in queues(env)? {
        let mut weights = checkpoint.load(&queue, ["0"])?.remove(0);
        let (graph, seen) = queue.capture(|q| q.copy_to(Space::Device, weights.buffer()))?;
        for (name, values) in ["1", "0"].into_iter().zip(values.iter().rev()) {
            checkpoint.load_into(&queue, [(&mut weights, name)])?;
            queue.replay(&graph)?;
            same(&queue.to_vec(&seen)?, cast_slice(values));
        }
    }
    Ok(())
}

fn few_or_many_pieces_load_with_or_without_room_on_the_device(env: &Env) -> Result<()> {
    let values = noise::<u32>(0, 9 * 64);
    let tensor = |(it, part): (usize, _)| stored(&it.to_string(), "U32", &[64], cast_slice(part));
    let (_folder, checkpoint) = open(&Vec::from_iter(values.chunks(64).enumerate().map(tensor)))?;
    let (queue, device) = (Queue::new(&env.device())?, env.device());
    for count in [4, 5, 9] {
        for cap in [Some(0), None] {
            let mut all = queue.zeros::<u32>(count * 64)?;
            device.pool(Space::Device).set_cap(cap)?;
            let pieces = all.as_slice_mut().chunks(64)?;
            checkpoint.load_into(&queue, pieces.zip(checkpoint.entries()))?;
            device.pool(Space::Device).set_cap(None)?;
            same(&queue.to_vec(&all)?, &values[..count * 64]);
        }
    }
    Ok(())
}

fn a_captured_load_is_a_constant(env: &Env) -> Result<()> {
    let (_folder, checkpoint) = open(&[stored("w", "BF16", &[2], cast_slice(&[bf16::ONE; 2]))])?;
    let queue = Queue::new(&env.device())?;
    let mut wide = queue.zeros::<f32>(2)?;
    let pick = Pick::new("w").convert(Dtype::F32);
    let (graph, _) = queue.capture(|q| checkpoint.load_into(q, [(&mut wide, pick)]))?;
    assert_eq!(queue.to_vec(&wide)?, [0.0; 2]);
    queue.replay(&graph)?;
    assert_eq!(queue.to_vec(&wide)?, [1.0; 2]);
    Ok(())
}

fn a_bad_pair_is_refused_before_anything_is_written(env: &Env) -> Result<()> {
    let all = [
        stored("a", "F32", &[2], &[1; 8]),
        stored("ids", "I32", &[2], &[1; 8]),
        stored("long", "F32", &[3], &[1; 12]),
    ];
    let ((folder, checkpoint), queue) = (open(&all)?, Queue::new(&env.device())?);
    let mut buffer = queue.zeros::<f32>(4)?;
    let mut load = |second: Pick<'_>| {
        let pairs = buffer
            .as_slice_mut()
            .chunks(2)?
            .zip([Pick::new("a"), second]);
        checkpoint.load_into(&queue, pairs)
    };
    invalid(load("absent".into()), &["no tensor", "`absent`"]);
    invalid(load("ids".into()), &["`ids`", "I32", "f32"]);
    invalid(load("long".into()), &["`long`", "12 bytes", "has 8"]);
    invalid(
        load(Pick::new("long").range(0, 0..1)),
        &["4 bytes", "has 8"],
    );
    invalid(load(Pick::new("long").range(0, 2..4)), &["2..4"]);
    invalid(load(Pick::new("a").convert(Dtype::F16)), &["F16", "f32"]);
    put(&folder, "model", file_of(&all[..2]))?;
    refused(load("a".into()), ErrorKind::Io, &["model"]);
    assert_eq!(queue.to_vec(&buffer)?, [0.0; 4]);
    Ok(())
}

fn a_tensor_takes_only_a_pick_of_its_own_type_and_shape(env: &Env) -> Result<()> {
    let all = [
        stored("old", "BF16", &[2, 3], cast_slice(&[bf16::ONE; 6])),
        stored("half", "F16", &[2, 3], cast_slice(&[f16::NEG_ONE; 6])),
        stored("turned", "BF16", &[3, 2], &[0; 12]),
        stored("tall", "BF16", &[4, 3], &[0; 24]),
    ];
    let ((_folder, checkpoint), queue) = (open(&all)?, Queue::new(&env.device())?);
    let mut tensor = checkpoint.load(&queue, ["old"])?.remove(0);
    let mut load = |pick: Pick<'_>, expected: bf16| {
        let outcome = checkpoint.load_into(&queue, [(&mut tensor, pick)]);
        same(&queue.to_vec(tensor.buffer())?, cast_slice(&[expected; 6]));
        outcome
    };
    invalid(
        load("half".into(), bf16::ONE),
        &["`half`", "of F16", "`old`", "of BF16"],
    );
    invalid(load("turned".into(), bf16::ONE), &["[3, 2]", "[2, 3]"]);
    load(Pick::new("half").convert(Dtype::Bf16), bf16::NEG_ONE)?;
    load(Pick::new("tall").range(0, 1..3), bf16::ZERO)?;
    Ok(())
}

register! {
    both: [
        a_graph_sees_the_weights_that_are_loaded_into_its_buffers,
        a_captured_load_is_a_constant,
        a_tensor_takes_only_a_pick_of_its_own_type_and_shape,
        a_bad_pair_is_refused_before_anything_is_written,
    ],
    alone: [few_or_many_pieces_load_with_or_without_room_on_the_device],
}
