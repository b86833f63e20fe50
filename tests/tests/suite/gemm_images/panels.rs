//! Each image of the panel kernel, under random cuts. The values are small integers, so every result is exact.
//!
//! `CUDA_TEST_PRODUCTS` sets how many launches are tried for each image and type of result.

use anyhow::{Context, Result, ensure};
use bytemuck::cast_slice;
use cuda_copy::{ByValue, Complex, Kernel, LaunchConfig, Module, Queue, bf16, f16};
use cuda_copy_kernels::gemm::{IMAGES, Input, Kind, Listing, Product, Table, Tile};
use cuda_copy_tests::real::Value;
use cuda_copy_tests::{Env, register, skip};
use fastrand::Rng;

use super::Named;
use super::cuts::{LISTINGS, Order, Sharing, Work};
use crate::model::setting;

/// Lies in the gaps of C. No result is so large.
const GUARD: f64 = -49_152.0;

/// Each element of a matrix: its row, its column, and its place in the operand's buffer.
fn cells(product: &Product, operand: usize) -> impl Iterator<Item = [usize; 3]> + use<> {
    let [[rows, columns], [down, across]] =
        [product.shape.extents(), product.shape.strides].map(|it| it[operand].map(|n| n as usize));
    let start = product.addresses[operand] as usize;
    (0..rows * columns).map(move |at| {
        let (row, column) = (at / columns, at % columns);
        [row, column, start + row * down + column * across]
    })
}

/// What the buffers hold. Whatever must not count is NaN: all that lies around the elements of A and B, and
/// with a beta of zero those of C.
fn draw_values(rng: &mut Rng, work: &Work) -> [Vec<Complex<f64>>; 3] {
    let mut part = |is_used: bool| {
        if is_used {
            [-2.0, -1.0, 1.0, 2.0][rng.usize(..4)]
        } else {
            0.0
        }
    };
    [0, 1, 2].map(|operand| {
        let mut values =
            vec![if operand == 2 { GUARD } else { f64::NAN }.into(); work.lens[operand]];
        let counts = operand < 2 || work.batch.scaling.reads_c != 0;
        for [.., at] in work.products.iter().flat_map(|it| cells(it, operand)) {
            values[at] = match counts {
                true => Complex::new(part(true), part(work.batch.input.is_complex())),
                false => f64::NAN.into(),
            };
        }
        values
    })
}

fn reference(work: &Work, [a, b, c]: &[Vec<Complex<f64>>; 3]) -> Vec<Complex<f64>> {
    let (scaling, mut after) = (work.batch.scaling, c.clone());
    let [alpha, beta] = [scaling.alpha, scaling.beta].map(|[re, im]| Complex::new(re, im));
    let (a, b) = (&a[..], &b[..]);
    for product in &work.products {
        let [[down, along_a], [along_b, across], _] =
            (product.shape.strides).map(|it| it.map(|stride| stride as usize));
        let ([left, right, _], k) = (product.addresses, product.shape.mnk[2] as usize);
        let [of_a, of_b] = [0, 1].map(|it| {
            if product.shape.is_conjugated(it) {
                -1.0
            } else {
                1.0
            }
        });
        for [row, column, at] in cells(product, 2) {
            let (x, y) = (left as usize + row * down, right as usize + column * across);
            let (mut sum, mut i) = (Complex::ZERO, 0);
            while i < k {
                let (p, q) = (a[x + i * along_a], b[y + i * along_b]);
                sum.re += p.re * q.re - of_a * p.im * of_b * q.im;
                sum.im += p.re * of_b * q.im + of_a * p.im * q.re;
                i += 1;
            }
            after[at] = if k == 0 { Complex::ZERO } else { alpha * sum };
            if scaling.reads_c != 0 {
                after[at] += beta * c[at];
            }
        }
    }
    after
}

/// The table for `products`, whose addresses are real.
fn table_words(listing: Listing, products: &[Product]) -> Vec<u64> {
    let addresses = products.iter().map(|it| it.addresses);
    match listing {
        Listing::Even => Vec::new(),
        Listing::Addresses => addresses.flatten().collect(),
        Listing::SwappedAddresses => addresses.flat_map(|[a, b, c]| [b, a, c]).collect(),
        Listing::Products => cast_slice(products).to_vec(),
    }
}

fn check<I: Value, O: Value>(
    queue: &Queue,
    kernel: &Kernel,
    rng: &mut Rng,
    work: &Work,
) -> Result<()> {
    let values = draw_values(rng, work);
    let upload =
        |it: usize| queue.upload(&Vec::from_iter(values[it].iter().map(|&x| I::nearest(x))));
    let inputs = [upload(0)?, upload(1)?];
    let mut out = queue.upload(&Vec::from_iter(values[2].iter().map(|&x| O::nearest(x))))?;

    let mut operation = queue.stream().operation();
    let starts = [
        operation.read(&inputs[0])?,
        operation.read(&inputs[1])?,
        operation.write(&mut out)?,
    ];
    drop(operation);
    let mut batch = work.batch;
    let products = Vec::from_iter(work.products.iter().map(|product| {
        let bytes = |it: usize| product.addresses[it] * u64::from(batch.element_bytes(it));
        Product::new(product.shape, [0, 1, 2].map(|it| starts[it] + bytes(it)))
    }));
    if batch.listing == Listing::Even {
        batch.first = products[0];
    }
    let mut geometry = batch.geometry(work.cut).context("no grid is that large")?;
    // The planner asks for this only in grids that would be too large here.
    if batch.listing == Listing::Even {
        let [a, b, _] = batch.levels.steps[1].map(|step| u16::from(step == 0));
        geometry.parameter.hot = a | b << 1;
    }

    // All ones are NaN in either type of sum.
    let bytes = geometry.partial_sums() as usize * batch.input.sum_bytes() as usize;
    let mut partials = queue.upload(&vec![u8::MAX; bytes])?;
    geometry.parameter.partials = queue.stream().operation().write(&mut partials)?;
    let words = table_words(batch.listing, &products);
    let uploaded = [queue.upload(&words)?];
    let table = match Table::holding(&words) {
        Some(table) if rng.bool() => table,
        _ => Table::at(queue.stream().operation().read(&uploaded[0])?),
    };
    for launch in [geometry].into_iter().chain(geometry.collection()) {
        let config =
            LaunchConfig::new(launch.grid, launch.threads).shared_memory(launch.shared_bytes);
        let arguments = (
            ByValue(launch.parameter),
            ByValue(table),
            Named(&inputs, &mut out),
            Named(&uploaded, &mut partials),
        );
        // SAFETY: these are the kernel's parameters, for matrices, a table and partial sums that the
        // arguments name.
        unsafe { queue.launch(kernel, config, arguments) }?;
    }

    let found = queue.to_vec(&out)?;
    for (at, (found, expected)) in found.into_iter().zip(reference(work, &values)).enumerate() {
        // A zero's sign depends on the order of its sum.
        let is_right = found == O::nearest(expected);
        ensure!(is_right, "element {at} of C is {found:?}, not {expected}");
    }
    Ok(())
}

/// Takes each listing with each way of sharing in turn.
fn sweep<I: Value, O: Value>(env: &Env, input: Input) -> Result<()> {
    let (queue, major) = (
        Queue::new(&env.device())?,
        env.device().abilities().compute_capability.0,
    );
    let (cases, budget) = match env.sim() {
        Some(_) => (20, 60_000),
        None => (200, 1_000_000),
    };
    let cases = setting("CUDA_TEST_PRODUCTS", cases)? as usize;
    for &tile in Tile::of_panels(input) {
        let Some(index) = Kind::Panels(input, tile).image_for(major) else {
            return skip("needs compute capability 8");
        };
        let image = IMAGES[index];
        // SAFETY: the image is PTX text.
        let kernel = unsafe { Module::load(queue.device(), image.ptx) }?.kernel(image.entry)?;
        for case in 0..cases {
            let rng = &mut Rng::with_seed((case << 16 | index << 8 | size_of::<O>()) as u64);
            let order = Order {
                input,
                c_bytes: size_of::<O>() as u32,
                tile,
                listing: LISTINGS[case % LISTINGS.len()],
                sharing: Sharing::ALL[case % Sharing::ALL.len()],
                is_empty: (case + index) % 11 == 0,
                budget,
            };
            let work = order.draw(rng);
            check::<I, O>(&queue, &kernel, rng, &work)
                .with_context(|| format!("{}, case {case}: {work:?}", image.entry))?;
        }
    }
    Ok(())
}

macro_rules! type_pairs {
    ($($test:ident: $input:ident, $in:ty => $out:ty,)*) => {
        $(fn $test(env: &Env) -> Result<()> {
            sweep::<$in, $out>(env, Input::$input)
        })*
        register! { both: [$($test),*] }
    };
}
type_pairs! {
    f16_is_exact_under_any_cut: F16, f16 => f16,
    f16_to_f32_is_exact_under_any_cut: F16, f16 => f32,
    bf16_is_exact_under_any_cut: Bf16, bf16 => bf16,
    bf16_to_f32_is_exact_under_any_cut: Bf16, bf16 => f32,
    f32_is_exact_under_any_cut: F32, f32 => f32,
    f64_is_exact_under_any_cut: F64, f64 => f64,
    c64_is_exact_under_any_cut: C64, Complex<f32> => Complex<f32>,
    c128_is_exact_under_any_cut: C128, Complex<f64> => Complex<f64>,
}
