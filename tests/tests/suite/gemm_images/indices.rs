//! Each image of the routed and of the indexed kernel that this GPU loads, whatever the estimates would choose.

use std::any::TypeId;

use anyhow::{Context, Result};
use cuda_copy::{ByValue, Kernel, LaunchConfig, Module, Output, Pod, Queue, f16};
use cuda_copy_kernels::gemm::{
    Ends, Geometry, IMAGES, Image, IndexedBatch, Input, Kind, Operands, RoutedBatch, Scaling, Shape,
};
use cuda_copy_tests::expect::compare;
use cuda_copy_tests::real::Real;
use cuda_copy_tests::{Env, register};
use fastrand::Rng;

use super::Named;
use crate::gemm_indices::bits::rough;
use crate::gemm_indices::case::{Case, Uploaded};
use crate::gemm_indices::draw;
use crate::model::setting;
use crate::queue::products::for_every_type;

fn input_of<I: Real>() -> Input {
    match size_of::<I>() {
        2 if TypeId::of::<I>() == TypeId::of::<f16>() => Input::F16,
        2 => Input::Bf16,
        4 => Input::F32,
        _ => Input::F64,
    }
}

fn load(queue: &Queue, is_wanted: impl Fn(&Image) -> bool) -> Result<Vec<(Image, Kernel)>> {
    let major = queue.device().abilities().compute_capability.0;
    let images = IMAGES
        .iter()
        .filter(|it| (it.majors.0..=it.majors.1).contains(&major) && is_wanted(it));
    let load = |image: &Image| {
        // SAFETY: the image is PTX text.
        let module = unsafe { Module::load(queue.device(), image.ptx) }?;
        Ok((*image, module.kernel(image.entry)?))
    };
    images.map(load).collect()
}

fn operands<I: Real, O: Real + Output<I>>(
    queue: &Queue,
    uploaded: &Uploaded<I, O>,
) -> Result<Operands> {
    let Case {
        stores,
        alpha,
        beta,
        ..
    } = uploaded.case;
    let (mut operation, sizes) = (
        queue.stream().operation(),
        [size_of::<I>(), size_of::<I>(), size_of::<O>()],
    );
    let (mut addresses, buffers) = (
        [0; 3],
        [&uploaded.inputs[0], &uploaded.inputs[1], &uploaded.output],
    );
    for (at, address) in addresses.iter_mut().enumerate() {
        *address = operation.read(buffers[at])? + (stores[at].offset * sizes[at]) as u64;
    }
    let k = if alpha == 0.0 { 0 } else { stores[0].shape[1] };
    Ok(Operands {
        input: input_of::<I>(),
        shape: Shape {
            mnk: [stores[2].shape[0], stores[2].shape[1], k].map(|it| it as u32),
            strides: stores.map(|it| it.strides().1.map(|it| it as u32)),
            conjugates: 0,
        },
        addresses,
        steps: stores.map(|it| {
            if it.count > 1 {
                it.strides().0 as u64
            } else {
                0
            }
        }),
        counts: stores.map(|it| it.count as u32),
        scaling: Scaling::real(if k == 0 { 0.0 } else { alpha }, beta, sizes[2] as u32),
    })
}

/// Makes the call of `uploaded` with this image, after `first` has prepared its indices.
fn multiply<I: Real, O: Real + Output<I>>(
    queue: &Queue,
    first: &Kernel,
    (image, kernel): &(Image, Kernel),
    uploaded: &mut Uploaded<I, O>,
) -> Result<()> {
    fn erased<P: Pod>(it: Geometry<P>) -> (LaunchConfig, ByValue<P>) {
        (
            LaunchConfig::new(it.blocks, it.threads).shared_memory(it.shared_bytes),
            ByValue(it.parameter),
        )
    }
    let (operands, mut operation) = (operands(queue, uploaded)?, queue.stream().operation());
    let lists = uploaded
        .lists
        .iter()
        .map(|it| operation.read(it))
        .collect::<Result<Vec<_>, _>>()?;
    let scratch = |bytes: u64| -> Result<_> {
        let scratch = queue.upload(&vec![0xff_u8; bytes as usize])?;
        Ok((queue.stream().operation().read(&scratch)?, scratch))
    };
    macro_rules! launch {
        ($kernel:expr, $geometry:expr, $scratch:expr) => {{
            let (config, parameter) = erased($geometry);
            let named = (
                Named(&uploaded.inputs, &mut uploaded.output),
                Named(&uploaded.lists, &mut $scratch),
            );
            // SAFETY: this is the kernel's parameter, for memory that the arguments name.
            unsafe { queue.launch($kernel, config, (parameter, named.0, named.1)) }?;
        }};
    }
    match image.kind {
        Kind::Routed(_, sheet) => {
            let fan_out = operands.shape.mnk[0] / uploaded.case.stores[0].shape[0] as u32;
            let batch = RoutedBatch {
                operands,
                ids: lists[0],
                fan_out,
            };
            let (address, mut scratch) = scratch(batch.sort(sheet, 0).1)?;
            let (sort, _) = batch.sort(sheet, address);
            for geometry in sort.launches() {
                launch!(first, geometry, scratch);
            }
            launch!(
                kernel,
                batch.geometry(sheet, &sort).context("too large")?,
                scratch
            );
        }
        Kind::Indexed(_, tile) => {
            let terms = uploaded.lists[0].len() as u32;
            let batch = IndexedBatch {
                operands,
                lists: [lists[0], lists[1]],
                terms,
            };
            let ends_at = |scratch| {
                lists
                    .get(2)
                    .map(|&given| Ends::new(given, operands.counts[2], terms, scratch))
            };
            let (address, mut scratch) = scratch(ends_at(0).map_or(0, |it| it.1))?;
            let ends = ends_at(address).map(|it| it.0);
            for geometry in ends.into_iter().flat_map(Ends::launches) {
                launch!(first, geometry, scratch);
            }
            launch!(
                kernel,
                batch
                    .geometry(tile, ends.map_or(0, |it| it.raised))
                    .context("too large")?,
                scratch
            );
        }
        other => panic!("{other:?} takes no indices"),
    }
    Ok(())
}

fn cases(
    env: &Env,
    draw: fn(&mut Rng, usize) -> Case,
    salt: usize,
) -> Result<impl Iterator<Item = Case>> {
    let (cases, budget) = if env.sim().is_some() {
        (6, 5000)
    } else {
        (60, 4_000_000)
    };
    let seeds = 0..u64::from(setting("CUDA_TEST_PRODUCTS", cases)?);
    Ok(seeds.map(move |seed| draw(&mut Rng::with_seed(seed << 16 | salt as u64), budget)))
}

fn sweep<I: Real, O: Real + Output<I>>(
    env: &Env,
    first: Kind,
    draw: fn(&mut Rng, usize) -> Case,
) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let images = load(&queue, |image| match (image.kind, first) {
        (Kind::Routed(input, _), Kind::Sort) | (Kind::Indexed(input, _), Kind::Ends) => {
            input == input_of::<I>()
        }
        _ => false,
    })?;
    let (_, first) = load(&queue, |it| it.kind == first)?.remove(0);
    for (index, image) in images.iter().enumerate() {
        for case in cases(env, draw, index << 8 | size_of::<O>())? {
            let mut uploaded = case.upload::<I, O>(&queue)?;
            multiply(&queue, &first, image, &mut uploaded)?;
            let (entry, majors) = (image.0.entry, image.0.majors);
            uploaded
                .verify(&queue)
                .with_context(|| format!("{entry} for {majors:?}: {}", case.summary()))?;
        }
    }
    Ok(())
}

fn every_routed_image_is_exact(env: &Env) -> Result<()> {
    for_every_type!(sweep(env, Kind::Sort, draw::routed));
    Ok(())
}

fn every_indexed_image_is_exact(env: &Env) -> Result<()> {
    for_every_type!(sweep(env, Kind::Ends, draw::indexed));
    Ok(())
}

fn every_sheet_of_a_gpu_gives_the_same_bits(env: &Env) -> Result<()> {
    fn check<I: Real, O: Real + Output<I>>(env: &Env) -> Result<()> {
        let (queue, major) = (
            Queue::new(&env.device())?,
            env.device().abilities().compute_capability.0,
        );
        let is_ours = |kind| matches!(kind, Kind::Routed(input, _) if input == input_of::<I>());
        let images = load(&queue, |it| is_ours(it.kind) && it.kind.is_used_on(major))?;
        let (_, sort) = load(&queue, |it| it.kind == Kind::Sort)?.remove(0);
        for (case, scale) in
            cases(env, draw::routed, 0)?.zip([1.0, 1.0, 1e-4, 1e-21].into_iter().cycle())
        {
            let mut first = None;
            for image in &images {
                // The small scales give denormal inputs, denormal sums, and zeros of either sign.
                let rng = &mut Rng::with_seed(0);
                let mut uploaded = case.upload_values::<I, O>(&queue, |_| scale * rough(rng))?;
                multiply(&queue, &sort, image, &mut uploaded)?;
                let result = uploaded.result(&queue)?;
                compare(&result, first.get_or_insert(result.clone()))
                    .with_context(|| format!("{} at {scale}: {}", image.0.entry, case.summary()))?;
            }
        }
        Ok(())
    }
    for_every_type!(check(env));
    Ok(())
}

register! {
    both: [
        every_routed_image_is_exact,
        every_indexed_image_is_exact,
        every_sheet_of_a_gpu_gives_the_same_bits,
    ],
}
