//! Batches of several shapes in one cuBLAS call.

use std::ptr::without_provenance;

use super::element::Sealed;
use super::settings::{Settings, operation};
use super::shape::Sizes;
use super::{Element, GemmBatch, Output};
use crate::stream_lock::enqueue;
use crate::{ErrorKind, Result};

/// cuBLAS sends each call's sizes to the device, and holds the host once a few MB of them wait.
const MOST_SHAPES: usize = 1024;

/// Enqueues batches that [follow](GemmBatch::follows) one another: in grouped calls where cuBLAS has
/// them for these types, and otherwise one by one.
///
/// # Safety
///
/// As for [`GemmBatch::enqueue`], for each.
pub(super) unsafe fn enqueue<I: Element, O: Output<I>>(
    batches: &[GemmBatch<I, O>],
    settings: &Settings<'_, I>,
) -> Result<()> {
    for batches in batches.chunks(MOST_SHAPES) {
        if batches.len() > 1 {
            // SAFETY: the caller's terms.
            match unsafe { together(batches, settings) } {
                // A missing function, or types that it lacks: it has enqueued nothing.
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                outcome => {
                    outcome?;
                    continue;
                }
            }
        }
        for batch in batches {
            // SAFETY: the caller's terms.
            unsafe { batch.enqueue(settings) }?;
        }
    }
    Ok(())
}

/// # Safety
///
/// As for [`enqueue`].
unsafe fn together<I: Element, O: Output<I>>(
    batches: &[GemmBatch<I, O>],
    settings: &Settings<'_, I>,
) -> Result<()> {
    let mut sizes = Vec::with_capacity(batches.len());
    for batch in batches {
        sizes.push(batch.shape.sizes()?);
    }
    let each = |field: fn(&Sizes) -> [i32; 3]| {
        [0, 1, 2].map(|index| Vec::from_iter(sizes.iter().map(|sizes| field(sizes)[index])))
    };
    let ([m, n, k], [lda, ldb, ldc]) = (each(|sizes| sizes.mnk), each(|sizes| sizes.leading));
    let [op_a, op_b] = [0, 1]
        .map(|index| Vec::from_iter(sizes.iter().map(|sizes| operation(sizes.transposed[index]))));
    let [alpha, beta] = [settings.alpha, settings.beta].map(|scalar| vec![scalar; batches.len()]);
    let counts = Vec::from_iter(batches.iter().map(|batch| batch.count as i32));
    let [a, b, c] = (sizes[0].order()).map(|index| batches[0].addresses[index] as usize);
    // SAFETY: the caller's terms. Each array on the host has an entry for each batch, and cuBLAS
    // reads them before it returns. The batches' tables lie end to end.
    let multiply = || unsafe {
        enqueue!(
            settings.stream.core(),
            settings.cublas,
            cublasGemmGroupedBatchedEx(
                settings.handle,
                op_a.as_ptr(),
                op_b.as_ptr(),
                m.as_ptr(),
                n.as_ptr(),
                k.as_ptr(),
                alpha.as_ptr().cast(),
                without_provenance(a),
                I::TYPE,
                lda.as_ptr(),
                without_provenance(b),
                I::TYPE,
                ldb.as_ptr(),
                beta.as_ptr().cast(),
                without_provenance(c),
                <O as Sealed>::TYPE,
                ldc.as_ptr(),
                batches.len() as i32,
                counts.as_ptr(),
                settings.compute,
            )
        )
    };
    settings
        .multiply(multiply)
        .map_err(|error| error.context(format_args!("multiplying {} shapes", batches.len())))
}
