//! The card's limit for a draw, from the speeds of a device copy and of a large product.

use std::sync::OnceLock;

use anyhow::Result;
use cuda_copy::{Complex, bf16, f16};
use cuda_copy_tests::draws::{Draw, Type};

use crate::MIB;
use crate::bench::Bench;
use crate::cases::gemm::operands::{Inputs, Number, scalars};
use crate::explorer::{LATENCY, seconds};
use crate::row::Row;
use crate::worker::Message;

pub struct Rates {
    /// The bytes that a device copy reads and writes in a second.
    bytes: f64,
    /// The multiplications in a second, for each of [`Type::ALL`].
    multiplications: [f64; 6],
}

impl Rates {
    /// The first use measures them, and reports them as rows.
    pub fn of_this_process(b: &Bench) -> Result<&'static Self> {
        static RATES: OnceLock<Rates> = OnceLock::new();
        if let Some(rates) = RATES.get() {
            return Ok(rates);
        }
        let rates = Self {
            bytes: copy_rate(b)?,
            multiplications: [
                product::<f16>(b)?,
                product::<bf16>(b)?,
                product::<f32>(b)?,
                product::<f64>(b)?,
                product::<Complex<f32>>(b)?,
                product::<Complex<f64>>(b)?,
            ],
        };
        report(
            "copy",
            rates.bytes,
            format!("{:.0} GB/s", rates.bytes / 1e9),
        );
        for (element, rate) in Type::ALL.into_iter().zip(rates.multiplications) {
            report(
                &element.to_string(),
                rate,
                format!(
                    "{:.1} TFLOP/s",
                    if element.is_complex() { 8.0 } else { 2.0 } * rate / 1e12
                ),
            );
        }
        Ok(RATES.get_or_init(|| rates))
    }

    /// The least time for `draw`, in seconds.
    pub fn limit(&self, draw: &Draw) -> f64 {
        let [bytes, multiplications] = draw.work().map(|it| it as f64);
        let computing = multiplications / self.multiplications[draw.element as usize];
        LATENCY + computing.max(bytes / self.bytes)
    }
}

fn report(what: &str, value: f64, text: String) {
    let row = Row::plain(format!("explore-limit {what}"), value, text);
    Message::Row(Box::new(row)).send();
}

/// The bytes that a device copy reads and writes in a second.
pub fn copy_rate(b: &Bench) -> Result<f64> {
    let (bytes, raw) = (b.scale(512 * MIB, 4096), b.raw_calls());
    let inputs = Inputs::<f64>::new(b, [bytes / 8; 2])?;
    let [from, to] = inputs.addresses;
    let step = || {
        // SAFETY: both buffers are this long, and idle.
        unsafe { raw.copy(to, from, bytes) }?;
        raw.synchronize()
    };
    Ok(2.0 * bytes as f64 / raw.with_context(|| seconds(step))?)
}

fn product<T: Number>(b: &Bench) -> Result<f64> {
    let (side, [alpha, beta]) = (b.scale(4096, 16), scalars::<T>());
    let (inputs, mut out) = (
        Inputs::<T>::new(b, [side * side; 2])?,
        b.setup.alloc::<T>(side * side)?,
    );
    let [left, right] = inputs.buffers.each_ref().map(|it| it.matrix(side, side));
    let (left, right) = (left?, right?);
    let step = || {
        Ok((b
            .setup
            .gemm(alpha, left, right, beta, out.matrix_mut(side, side)?)?)
        .wait()?)
    };
    Ok(side.pow(3) as f64 / seconds(step)?)
}
