//! The uniform kernel's images for older GPUs, which a newer one loads too but would never choose.

use anyhow::{Context, Result, ensure};
use cuda_copy::{ByValue, Complex, LaunchConfig, Module, Queue, bf16, f16};
use cuda_copy_kernels::gemm::{
    Batch, Gpu, IMAGES, Input, Kind, Levels, Scaling, Shape, Spacing, Table,
};
use cuda_copy_tests::real::Value;
use cuda_copy_tests::{Env, register};

use super::Named;

fn multiply<T: Value>(queue: &Queue, input: Input) -> Result<()> {
    let gpu = Gpu {
        major: 5,
        multiprocessors: 2,
        shared_bytes: 48 << 10,
    };
    let image = IMAGES[Kind::Uniform(input)
        .image_for(gpu.major)
        .context("no image")?];
    // SAFETY: the image is PTX text.
    let kernel = unsafe { Module::load(queue.device(), image.ptx) }?.kernel(image.entry)?;
    // Each tile, and each way of staging: as a run, and by wide and narrow units.
    for ([m, n, k], padding) in [
        ([1, 9, 4], 0),
        ([2, 2, 2], 0),
        ([16, 16, 16], 0),
        ([23, 7, 9], 1),
        ([4, 6, 2], 2),
    ] {
        let (count, strides) = (45, [k, n, n].map(|columns| columns + padding));
        let steps = [m * strides[0], k * strides[1], m * strides[2]];
        let value =
            |at: usize| T::nearest(Complex::new((at * at % 31) as f64 - 15.0, (at % 7) as f64));
        let [a, b, mut c] = steps.map(|step| Vec::from_iter((0..count * step).map(value)));
        let (inputs, mut out) = ([queue.upload(&a)?, queue.upload(&b)?], queue.upload(&c)?);
        for (product, row, column) in
            (0..count * m * n).map(|at| (at / (m * n), at / n % m, at % n))
        {
            let at = |operand: usize, row, column| {
                product * steps[operand] + row * strides[operand] + column
            };
            let sum: Complex<f64> = (0..k)
                .map(|i| a[at(0, row, i)].exact() * b[at(1, i, column)].exact().conj())
                .sum();
            c[at(2, row, column)] = T::nearest(sum + 0.5 * value(at(2, row, column)).exact());
        }

        let mut operation = queue.stream().operation();
        let first = [
            operation.read(&inputs[0])?,
            operation.read(&inputs[1])?,
            operation.write(&mut out)?,
        ];
        let batch = Batch {
            input,
            shape: Shape {
                mnk: [m, n, k].map(|it| it as u32),
                strides: strides.map(|it| [it as u32, 1]),
                conjugates: if T::IS_COMPLEX { 2 } else { 0 },
            },
            spacing: Spacing::Even { first },
            levels: Levels::flat(count as u64, steps.map(|it| it as u32)),
            scaling: Scaling::real(1.0, 0.5, input.bytes()),
        };
        let (geometry, table) = (batch.geometry(gpu).context("too large")?, Table::at(0));
        let config = LaunchConfig::new(geometry.blocks, geometry.threads)
            .shared_memory(geometry.shared_bytes);
        let arguments = (
            ByValue(geometry.parameter),
            ByValue(table),
            Named(&inputs, &mut out),
        );
        // SAFETY: these are the kernel's parameters, for matrices that the arguments name.
        unsafe { queue.launch(&kernel, config, arguments) }?;
        ensure!(queue.to_vec(&out)? == c, "{input:?}, {m} × {n} × {k}");
    }
    Ok(())
}

fn the_oldest_images_multiply_every_type(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    multiply::<f16>(&queue, Input::F16)?;
    multiply::<bf16>(&queue, Input::Bf16)?;
    multiply::<f32>(&queue, Input::F32)?;
    multiply::<f64>(&queue, Input::F64)?;
    multiply::<Complex<f32>>(&queue, Input::C64)?;
    multiply::<Complex<f64>>(&queue, Input::C128)
}

register! {
    both: [the_oldest_images_multiply_every_type],
}
