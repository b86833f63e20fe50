//! What a load gives, and what it costs.

use anyhow::Result;
use bytemuck::{cast_slice, pod_collect_to_vec};
use cuda_copy::safetensors::{Checkpoint, Pick};
use cuda_copy::{
    Buffer, Convertible, Dtype, ErrorKind, F8E4M3, F8E5M2, Queue, QueueOptions, Space, bf16, f16,
};
use cuda_copy_tests::data::{MIB, log_uniform, noise, shuffled};
use cuda_copy_tests::expect::{invalid, pending, refused, same};
use cuda_copy_tests::heap::peak_bytes;
use cuda_copy_tests::real::Real;
use cuda_copy_tests::{Env, register, simulate};
use cuda_sim::{Failure, Sim};

use cuda_sys::driver::CUresult;
use fastrand::Rng;
use ndarray::{ArrayViewD, Axis};
use tempfile::TempDir;

use super::loading_into::loads_into;
use super::{Stored, file_of, of_every_type, put, queues, stored};

pub(super) fn open(tensors: &[Stored]) -> Result<(TempDir, Checkpoint)> {
    let folder = TempDir::new()?;
    let checkpoint = Checkpoint::open(put(&folder, "model", file_of(tensors))?)?;
    Ok((folder, checkpoint))
}

fn every_type_and_shape_loads_from_misaligned_shards(env: &Env) -> Result<()> {
    let (folder, mut all) = (TempDir::new()?, of_every_type());
    for (index, shard) in all.chunks(40).enumerate() {
        put(&folder, &format!("{index}.safetensors"), file_of(shard))?;
    }
    let checkpoint = Checkpoint::open(&folder)?;
    assert_eq!(checkpoint.entries().len(), all.len());
    assert_eq!(checkpoint.metadata()["format"], "pt");
    for queue in queues(env)? {
        let tensors = checkpoint.load(&queue, all.iter().map(|(name, ..)| name))?;
        assert_eq!(tensors.len(), all.len());
        for (tensor, (name, dtype, shape, bytes)) in tensors.iter().zip(&all) {
            let entry = checkpoint.get(name).unwrap();
            assert_eq!(
                (entry.dtype(), entry.shape(), entry.byte_len()),
                (tensor.dtype(), &shape[..], bytes.len())
            );
            assert_eq!((tensor.name(), tensor.shape()), (&name[..], &shape[..]));
            assert_eq!(tensor.dtype().to_string(), *dtype);
            assert_eq!(
                queue
                    .stream()
                    .operation()
                    .read(tensor.buffer().as_slice())?
                    % 256,
                0
            );
            same(&queue.to_vec(tensor.buffer())?, bytes);
        }
        let picks = all
            .iter()
            .map(|(name, .., bytes)| (Pick::from(name), &bytes[..]));
        loads_into(&checkpoint, &queue, picks, &mut Rng::with_seed(2))?;
        // Next, some of them, out of order, and one twice.
        Rng::with_seed(1).shuffle(&mut all);
        all.truncate(50);
        all.push(all[0].clone());
    }
    Ok(())
}

fn an_entry_of_another_checkpoint_stands_for_its_name(env: &Env) -> Result<()> {
    let (a, b) = (stored("a", "U8", &[1], &[1]), stored("b", "U8", &[1], &[2]));
    let (_folder, other) = open(&[b, a.clone()])?;
    let (_folder, checkpoint) = open(&[a, stored("b", "U8", &[2], &[3, 4])])?;
    let queue = Queue::new(&env.device())?;
    let tensors = checkpoint.load(&queue, other.entries())?;
    assert_eq!(queue.to_vec(tensors[0].buffer())?, [3, 4]);
    assert_eq!(queue.to_vec(tensors[1].buffer())?, [1]);
    Ok(())
}

const FLOATS: [(&str, Dtype); 4] = [
    ("F16", Dtype::F16),
    ("BF16", Dtype::Bf16),
    ("F32", Dtype::F32),
    ("F64", Dtype::F64),
];

/// Numbers that every floating type holds exactly, as bytes of `dtype`.
fn encoded(dtype: Dtype, values: &[u8]) -> Vec<u8> {
    fn of<T: Real>(values: &[u8]) -> Vec<u8> {
        cast_slice(&Vec::from_iter(values.iter().map(|&it| T::of(it.into())))).to_vec()
    }
    match dtype {
        Dtype::F16 => of::<f16>(values),
        Dtype::Bf16 => of::<bf16>(values),
        Dtype::F32 => of::<f32>(values),
        _ => of::<f64>(values),
    }
}

fn any_ranges_of_any_dimensions_load_as_any_floating_type(env: &Env) -> Result<()> {
    let shapes = [
        &[5000][..],
        &[3, 1, 2],
        &[2000, 3],
        &[9, 30, 20],
        &[4, 5, 3, 6, 7],
        &[3, 40_000],
        &[4, 0],
    ];
    let (mut all, mut values) = (vec![stored("odd", "U8", &[1], &[1])], Vec::new());
    for (shape, (spelt, dtype)) in shapes
        .into_iter()
        .flat_map(|it| FLOATS.map(|dtype| (it, dtype)))
    {
        values.push(noise::<u8>(all.len(), shape.iter().product()));
        all.push(stored(
            &all.len().to_string(),
            spelt,
            shape,
            &encoded(dtype, &values[values.len() - 1]),
        ));
    }
    let ((_folder, checkpoint), queues) = (open(&all)?, queues(env)?);
    for seed in 0..16 {
        let (mut rng, queue) = (Rng::with_seed(seed), &queues[usize::from(seed > 3)]);
        let (mut picks, mut expected) = (Vec::new(), Vec::new());
        for ((name, _, shape, _), values) in all[1..].iter().zip(&values) {
            let (_, dtype) = FLOATS[rng.usize(..4)];
            let (mut pick, mut cut) = (
                Pick::new(name).convert(dtype),
                ArrayViewD::from_shape(&shape[..], values)?,
            );
            for dimension in shuffled(rng.usize(..), shape.len())
                .into_iter()
                .take(rng.usize(1..6))
            {
                let size = shape[dimension];
                let start = rng.usize(..=size / 2) * rng.usize(..2);
                let range = start..[size, rng.usize(start..=size)][rng.usize(..2)];
                cut.slice_axis_inplace(Axis(dimension), range.clone().into());
                pick = pick.range(dimension, range);
            }
            expected.push((
                dtype,
                cut.shape().to_vec(),
                encoded(dtype, &Vec::from_iter(cut.iter().copied())),
            ));
            picks.push(pick);
        }
        let bytes = expected.iter().map(|(.., bytes)| &bytes[..]);
        loads_into(
            &checkpoint,
            queue,
            picks.iter().cloned().zip(bytes),
            &mut rng,
        )?;
        for (tensor, (dtype, shape, bytes)) in checkpoint.load(queue, picks)?.iter().zip(expected) {
            assert_eq!((tensor.dtype(), tensor.shape()), (dtype, &shape[..]));
            same(&queue.to_vec(tensor.buffer())?, &bytes);
        }
    }
    Ok(())
}

fn narrow_tensors_load_as_any_floating_type(env: &Env) -> Result<()> {
    fn check<S: Convertible + Into<f64>>(queue: &Queue, spelt: &'static str) -> Result<()> {
        let values = Vec::from_iter(
            noise::<S>(1, 5000)
                .into_iter()
                .filter(|&it| !it.into().is_nan())
                .take(4000),
        );
        let all = [
            stored("odd", "U8", &[1], &[1]),
            stored("w", spelt, &[40, 100], cast_slice(&values)),
        ];
        let (_folder, checkpoint) = open(&all)?;
        let kept = || {
            values
                .chunks(100)
                .skip(3)
                .flat_map(|row| &row[1..70])
                .map(|&it| it.into())
        };
        let expected: [Vec<u8>; 4] = [
            cast_slice(&Vec::from_iter(kept().map(f16::from_f64))).to_vec(),
            cast_slice(&Vec::from_iter(kept().map(bf16::from_f64))).to_vec(),
            cast_slice(&Vec::from_iter(kept().map(|it| it as f32))).to_vec(),
            cast_slice(&Vec::from_iter(kept())).to_vec(),
        ];
        let picks = FLOATS.map(|(_, dtype)| {
            Pick::new("w")
                .range(0, 3..40)
                .range(1, 1..70)
                .convert(dtype)
        });
        for (tensor, bytes) in checkpoint.load(queue, picks.clone())?.iter().zip(&expected) {
            same(&queue.to_vec(tensor.buffer())?, bytes);
        }
        let pairs = picks.into_iter().zip(expected.iter().map(Vec::as_slice));
        loads_into(&checkpoint, queue, pairs, &mut Rng::with_seed(0))
    }
    for queue in queues(env)? {
        check::<F8E4M3>(&queue, "F8_E4M3")?;
        check::<F8E5M2>(&queue, "F8_E5M2")?;
        check::<u8>(&queue, "U8")?;
        check::<i8>(&queue, "I8")?;
        check::<u16>(&queue, "U16")?;
        check::<i16>(&queue, "I16")?;
    }
    Ok(())
}

fn a_tensor_keeps_none_alive_that_is_four_times_its_size(env: &Env) -> Result<()> {
    let (queue, pool) = (Queue::new(&env.device())?, env.device().pool(Space::Device));
    let mut rng = Rng::with_seed(1);
    let lens = Vec::from_iter(
        (0..100)
            .map(|_| log_uniform(&mut rng, 1, MIB))
            .chain([1024, 4096]),
    );
    let tensor = |(index, &len): (usize, _)| {
        stored(&index.to_string(), "U8", &[len], &vec![index as u8; len])
    };
    let (_folder, checkpoint) = open(&Vec::from_iter(lens.iter().enumerate().map(tensor)))?;
    let mut tensors = checkpoint.load(&queue, checkpoint.entries())?;
    queue.synchronize()?;
    let room = |len: usize| len.next_multiple_of(256);
    for largest in [300_000, 70_000, 16_384, 5000, 1024, 1] {
        tensors.retain(|it| it.buffer().len() <= largest);
        let akin = lens
            .iter()
            .map(|&it| room(it))
            .filter(|&it| it < 4 * room(largest));
        assert!(pool.usage()?.live <= akin.sum(), "{largest}");
    }
    Ok(())
}

fn a_bad_pick_is_refused_before_anything_is_loaded(env: &Env) -> Result<()> {
    let all = [
        stored("ids", "I32", &[2, 1], &[0; 8]),
        stored("packed", "F4", &[2, 4], b"abcd"),
        stored("one", "F16", &[], &[0; 2]),
    ];
    let ((_folder, checkpoint), queue) = (open(&all)?, Queue::new(&env.device())?);
    let (calls, backwards) = (
        env.expect_sim().calls(),
        std::ops::Range { start: 2, end: 1 },
    );
    for (pick, phrases) in [
        (Pick::new("absent"), ["no tensor", "`absent`"]),
        (
            Pick::new("ids").range(0, 1..3),
            ["[2, 1]", "1..3 along dimension 0"],
        ),
        (Pick::new("ids").range(0, backwards), ["`ids`", "2..1"]),
        (
            Pick::new("ids")
                .range(0, 0..1)
                .range(1, 0..1)
                .range(0, 1..2),
            ["`ids`", "0..1 and 1..2 along dimension 0"],
        ),
        (Pick::new("one").range(0, 0..1), ["`one`", "dimension 0"]),
        (
            Pick::new("ids").convert(Dtype::F32),
            ["I32", "cannot become F32"],
        ),
        (
            Pick::new("one").convert(Dtype::I16),
            ["F16", "cannot become I16"],
        ),
        (Pick::new("packed").range(1, 1..3), ["F4", "cut a byte"]),
        (
            Pick::new("packed").range(0, 1..2).range(1, 0..3),
            ["F4", "cut a byte"],
        ),
        (
            Pick::new("one").convert(Dtype::F8E4M3),
            ["F16", "cannot become F8_E4M3"],
        ),
    ] {
        invalid(checkpoint.load(&queue, ["ids".into(), pick]), &phrases);
    }
    assert_eq!(env.expect_sim().calls(), calls);
    let half = checkpoint.load(
        &queue,
        [Pick::new("packed").range(1, 2..4).convert(Dtype::F4)],
    )?;
    assert_eq!(queue.to_vec(half[0].buffer())?, b"bd");
    Ok(())
}

fn a_load_that_cannot_fit_is_refused_before_any_read(env: &Env) -> Result<()> {
    let tensor = |index: usize| stored(&index.to_string(), "F16", &[10 * MIB], &vec![0; 20 * MIB]);
    let (_folder, checkpoint) = open(&Vec::from_iter((0..4).map(tensor)))?;
    let all = || checkpoint.entries().iter().map(Pick::from);
    let is_refused = |env: &Env, picks: Vec<Pick<'_>>, phrases: &[&str]| {
        let (queue, mut reports) = (Queue::new(&env.device())?, 0);
        let outcome = checkpoint.load_with_progress(&queue, picks, |_, _| reports += 1);
        refused(outcome, ErrorKind::OutOfMemory, phrases);
        assert_eq!(reports, 0);
        anyhow::Ok(())
    };
    let (pool, queue) = (env.device().pool(Space::Device), Queue::new(&env.device())?);
    pool.set_cap(Some(20 * MIB))?;
    is_refused(env, all().collect(), &["80.0 MiB", "cap is 20.0 MiB"])?;
    assert_eq!(pool.usage()?.peak_live, 0);

    // Live buffers count, and dropped ones do not.
    pool.set_cap(Some(40 * MIB))?;
    let live = queue.zeros::<u8>(1)?;
    is_refused(env, all().take(2).collect(), &["40.0 MiB"])?;
    drop(live);
    assert_eq!(checkpoint.load(&queue, all().take(2))?.len(), 2);

    // What counts is the part that is picked, in its new type, and the scratch that widens it.
    let quarters = all().map(|it| it.range(0, 0..5 * MIB / 2));
    assert_eq!(checkpoint.load(&queue, quarters)?.len(), 4);
    let wide = all().map(|it| it.range(0, 0..5 * MIB / 2).convert(Dtype::F32));
    is_refused(env, wide.collect(), &["45.0 MiB"])?;

    simulate(Sim::builder().device_memory(64 * MIB).build(), |env| {
        is_refused(env, all().collect(), &["80.0 MiB", "of 64.0 MiB"])
    })
}

/// As when a tensor of ours comes back from another library, and is dropped with work in flight.
fn a_load_waits_for_memory_that_a_dropped_adoption_holds(env: &Env) -> Result<()> {
    let (_folder, checkpoint) = open(&[stored("w", "U8", &[2 * MIB], &vec![7; 2 * MIB])])?;
    let queue = Queue::new(&env.device())?;
    queue.device().pool(Space::Device).set_cap(Some(3 * MIB))?;
    let owner = queue.alloc::<u8>(2 * MIB)?;
    let address = queue.stream().operation().read(owner.as_slice())?;
    // SAFETY: the memory was allocated on this stream, and nothing else can reach its owner.
    let adopted =
        unsafe { Buffer::<u8>::from_raw(queue.stream(), Space::Device, address, 2 * MIB, owner) };
    let mut adopted = adopted.map_err(cuda_copy::Error::from)?;
    queue.fill(&mut adopted, 1)?;
    drop(adopted);
    let loaded = checkpoint.load(&queue, ["w"])?;
    same(&queue.to_vec(loaded[0].buffer())?, &vec![7; 2 * MIB]);
    Ok(())
}

fn a_file_that_shrinks_is_an_error(env: &Env) -> Result<()> {
    let all = [stored("w", "F32", &[50_000], &[7; 200_000])];
    let (folder, checkpoint) = open(&all)?;
    put(&folder, "model", &file_of(&all)[..150_000])?;
    for (queue, dtype) in queues(env)?.iter().zip([Dtype::F32, Dtype::F16]) {
        let outcome = checkpoint.load(queue, [Pick::new("w").convert(dtype)]);
        refused(outcome, ErrorKind::Io, &["`w`", "model", "truncated"]);
    }
    Ok(())
}

fn progress_rises_to_the_stored_bytes(env: &Env) -> Result<()> {
    let all = of_every_type();
    let ((_folder, checkpoint), [queue, _]) = (open(&all)?, queues(env)?);
    let (total, mut reports) = (all.iter().map(|it| it.3.len() as u64).sum(), Vec::new());
    let picks = checkpoint.entries().iter().map(|entry| {
        match matches!(
            entry.dtype(),
            Dtype::F16 | Dtype::Bf16 | Dtype::F32 | Dtype::F64
        ) {
            true => Pick::from(entry).convert(Dtype::F32),
            false => entry.into(),
        }
    });
    checkpoint.load_with_progress(&queue, picks, |done, total| reports.push((done, total)))?;
    assert!(reports.len() > 20 && reports.is_sorted() && reports.iter().all(|it| it.1 == total));
    assert_eq!(reports.last(), Some(&(total, total)));
    Ok(())
}

fn tensors_have_their_own_fences(env: &Env) -> Result<()> {
    let (_folder, checkpoint) = open(&["a", "b"].map(|name| stored(name, "U8", &[3], b"abc")))?;
    let [held, free] = queues(env)?;
    let tensors = checkpoint.load(&free, checkpoint.entries())?;
    let mut buffers = Vec::from_iter(tensors.into_iter().map(|it| it.into_buffer()));
    let hold = env.hold(held.stream());
    let filled = held.fill(&mut buffers[0], 0)?;
    assert_eq!(free.to_vec(&buffers[1])?, b"abc");
    pending(env, || filled.is_ready());
    drop(hold);
    Ok(())
}

fn many_tensors_take_few_calls_and_bounded_memory(env: &Env) -> Result<()> {
    let tensor = |index: usize| {
        let len = [1000, 24 << 10][index % 2];
        stored(
            &index.to_string(),
            "F16",
            &[len / 2],
            &vec![index as u8 % 64; len],
        )
    };
    let all = Vec::from_iter((0..6000).map(tensor));
    let bytes = all.iter().map(|it| it.3.len()).sum::<usize>();
    let ((_folder, checkpoint), sim) = (open(&all)?, env.expect_sim());
    let queue = QueueOptions::new()
        .staging_cap(8 * MIB)
        .open(&env.device())?;
    let (calls, live) = (sim.calls(), || {
        Ok::<_, anyhow::Error>(env.device().pool(Space::Device).usage()?.live)
    });
    let mut tensors = checkpoint.load(&queue, checkpoint.entries())?;
    assert!(sim.calls() - calls < 1000);
    assert!(sim.usage().peak_bytes(Space::Device) <= bytes + 256 * all.len());
    assert!(env.device().pool(Space::Pinned).usage()?.peak_live <= 8 * MIB);
    same(&queue.to_vec(tensors[5999].buffer())?, &all[5999].3);
    tensors.truncate(1);
    assert!(live()? <= 32 * MIB);
    drop(tensors);
    assert_eq!(live()?, 0);
    Ok(())
}

fn without_the_kernel_the_host_widens(env: &Env) -> Result<()> {
    let missing = CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND.0;
    (env.expect_sim()).inject(Failure::every("cuModuleLoadDataEx").code(missing));
    let (_folder, checkpoint) = open(&[stored("w", "F16", &[3], cast_slice(&[f16::ONE; 3]))])?;
    let queue = Queue::new(&env.device())?;
    let wide = checkpoint.load(&queue, [Pick::new("w").convert(Dtype::F32)])?;
    assert_eq!(
        queue.to_vec(wide[0].buffer().as_slice().cast::<f32>()?)?,
        [1.0; 3]
    );
    let pick = (
        Pick::new("w").convert(Dtype::F32),
        cast_slice(&[1.0_f32; 3]),
    );
    loads_into(&checkpoint, &queue, [pick], &mut Rng::with_seed(0))
}

fn host_memory_is_under_a_kib_for_each_tensor(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    queue.warm_up()?;
    for count in [5_000, 50_000] {
        let tensor = |index| {
            stored(
                &format!("model.layers.{index}.weight"),
                "U8",
                &[2, 2],
                b"1234",
            )
        };
        let (folder, file) = (
            TempDir::new()?,
            file_of(&Vec::from_iter((0..count).map(tensor))),
        );
        let path = put(&folder, "model.safetensors", &file)?;
        let (peak, loaded) = peak_bytes(|| {
            let checkpoint = Checkpoint::open(&path)?;
            checkpoint.load(&queue, checkpoint.entries())
        });
        assert_eq!(loaded?.len(), count);
        assert!(peak < count << 10, "{} bytes for each", peak / count);
    }
    Ok(())
}

fn a_large_tensor_is_widened_a_piece_at_a_time(env: &Env) -> Result<()> {
    let halves = noise::<u16>(1, 1009).repeat(17_000);
    let (_folder, checkpoint) = open(&[stored("w", "BF16", &[halves.len()], cast_slice(&halves))])?;
    let queue = Queue::new(&env.device())?;
    let wide = checkpoint.load(&queue, [Pick::new("w").convert(Dtype::F32)])?;
    let (len, pool) = (4 * halves.len(), env.device().pool(Space::Device));
    assert!(pool.usage()?.peak_live <= len + 32 * MIB + 256);
    let tail: Vec<f32> =
        pod_collect_to_vec(&queue.to_vec(wide[0].buffer().slice(len - 2 * MIB..)?)?);
    same(
        &tail,
        &Vec::from_iter(
            halves[halves.len() - MIB / 2..]
                .iter()
                .map(|&it| bf16::from_bits(it).to_f32()),
        ),
    );
    Ok(())
}

register! {
    both: [
        every_type_and_shape_loads_from_misaligned_shards,
        an_entry_of_another_checkpoint_stands_for_its_name,
        any_ranges_of_any_dimensions_load_as_any_floating_type,
        narrow_tensors_load_as_any_floating_type,
        a_file_that_shrinks_is_an_error,
        progress_rises_to_the_stored_bytes,
    ],
    alone: [a_large_tensor_is_widened_a_piece_at_a_time],
    held: [tensors_have_their_own_fences],
    sim: [
        without_the_kernel_the_host_widens,
        a_tensor_keeps_none_alive_that_is_four_times_its_size,
        host_memory_is_under_a_kib_for_each_tensor,
        a_bad_pick_is_refused_before_anything_is_loaded,
        a_load_that_cannot_fit_is_refused_before_any_read,
        a_load_waits_for_memory_that_a_dropped_adoption_holds,
        many_tensors_take_few_calls_and_bounded_memory,
    ],
}
