//! Which of cuBLAS's published faults a device has, and which products they would strike.
//!
//! Each product is tested against the triggers of the faults that its device has. One that meets none goes
//! to cuBLAS or cuBLASLt as it is.
//!
//! | Fault | Way round |
//! |---|---|
//! | Algorithm 66 loses the last terms of a split sum | cuBLAS hides its algorithm, so the product goes to cuBLASLt, and the split is changed if it would lose terms. Before cuBLAS 12.9, which has no pointer tables there, a table's call gets no workspace, and so cannot split |
//! | Algorithm 66 spoils Tensor Memory, or has large clusters under MPS | another algorithm, or smaller clusters |
//! | With a beta of 1 from the host, the product is rounded to 16 bits before C is added | alpha and beta are read from device memory. The grouped call cannot do that, so the plan avoids it |
//! | Products of `i8` can be wrong in the usual layouts | none, so they are refused |
//! | An index overflows where lines are many megabytes apart | short lines are copied together. Long ones get an algorithm other than 11, 35 and, from 2 GiB apart, 66 |
//! | Algorithm 11 skips the bias and the activation if a matrix spans 2³⁰ elements or more | another algorithm |
//! | A stride overflows where a batch's matrices are 2 GiB or more apart | a call for each product |
//! | Kernels for vectors go wrong past 2³¹ elements, or with a bias | the vector becomes a matrix of two lines |
//! | k = 0, GELU in place, a shared or overlapping input, a refusal | terms that are zero, a separate result, the other kind of batch, or smaller calls |
//!
//! Copies to and from scratch memory are part of the product's own operation. They need the matrices'
//! addresses, which a table hides, so the plan gives each such product a call of its own.

mod table;

use std::sync::OnceLock;

use cuda_copy_kernels::gemm::Scaling;

use self::table::{Card, PUBLISHED, Published, Version};
use super::product::Product;
use crate::sys::cublas::{cublasComputeType_t as Compute, cudaDataType as Type};
use crate::sys::cublas_lt::cublasLtEpilogue_t as Epilogue;
use crate::sys::driver::CUdevice_attribute;
use crate::{Device, Error, ErrorKind, Result};

/// What an index of 32 bits reaches.
const REACH: u64 = i32::MAX as u64;
/// The least leading dimension that can overflow such an index: a kernel may step over 128 lines.
pub(super) const FAR_STEP: u32 = 1 << 24;
/// NVIDIA says "a few hundred KB".
const SMALL_INPUT_BYTES: u64 = 1 << 20;
/// No kernel of algorithm 66 takes fewer bytes of a sum's terms at a time.
const LEAST_STAGE_BYTES: u64 = 64;

/// A fault that we go round. The first four are of cuBLASLt's algorithm 66, which cuBLAS uses too.
#[derive(Clone, Copy)]
pub(super) enum Fault {
    /// The sum is split into another number of parts.
    SplitSum,
    /// The operand is copied to scratch memory if its lines are short. Otherwise another algorithm is taken.
    FarLines,
    /// Another algorithm is taken. Any stream or library may be running such a kernel, so every product is at risk.
    TensorMemory,
    /// The algorithm gets clusters of at most two blocks.
    LargeCluster,
    /// The scalars are read from device memory.
    EarlyRounding,
    /// The product is refused.
    Integers,
    /// As `FarLines`, for algorithms 11 and 35.
    FarStep,
    /// Another algorithm than 11 is taken.
    LostEpilogue,
    /// In this and the next two, the vectors become matrices of two lines in scratch memory.
    FarVector,
    LongVector,
    VectorBias,
    /// The sums get terms that are zero.
    EmptySum,
    /// The batch goes by strides, or product by product.
    EmptyComplexSum,
    /// The old C and the new are kept apart in scratch memory.
    GeluInPlace,
    /// In this and the next, the batch goes by pointer tables, or product by product.
    SharedInput,
    SlidingInput,
    /// The batch goes product by product.
    FarMatrices,
    /// What cuBLASLt refuses whole, it gets in pieces.
    Refusal,
}

/// The faults of one cuBLAS on one device.
#[derive(Clone, Copy)]
pub(in crate::gemm) struct Faults {
    version: Version,
    card: Card,
    /// A bit for each [`Fault`].
    present: u32,
}

impl Faults {
    /// Loads cuBLAS, the first time.
    #[inline]
    pub(super) fn of(device: &Device) -> Result<Self> {
        let known = device.local_ref::<OnceLock<Self>>();
        match known.get() {
            Some(&faults) => Ok(faults),
            None => Self::find(device).map(|faults| *known.get_or_init(|| faults)),
        }
    }

    #[cold]
    fn find(device: &Device) -> Result<Self> {
        let (major, minor) = device.abilities().compute_capability;
        let mut faults = Self {
            version: cuda_rt::cublas::version(device.platform().libraries())?,
            card: Card {
                major,
                minor,
                is_under_mps: is_under_mps(device)?,
            },
            present: 0,
        };
        let avoided = faults.published().filter_map(|it| it.fault);
        faults.present = avoided.fold(0, |all, fault| all | 1 << fault as u32);
        Ok(faults)
    }

    fn published(self) -> impl Iterator<Item = &'static Published> {
        (PUBLISHED.iter()).filter(move |it| it.strikes(self.version, self.card))
    }

    /// A line for each, for a person to read.
    pub(super) fn describe(self) -> Vec<String> {
        let line = |it: &Published| {
            let state = match it.fault {
                None => "NOT AVOIDED",
                Some(Fault::Integers) => "refused",
                Some(_) => "avoided",
            };
            let fix = match it.fix_for(self.version) {
                Some([major, minor, patch]) => format!("cuBLAS {major}.{minor}.{patch} fixes it"),
                None => "no fix is known".into(),
            };
            format!("{state}: {} ({}); {fix}", it.what, it.id)
        };
        self.published().map(line).collect()
    }

    /// Whether cuBLASLt takes pointer tables.
    pub(super) fn lt_takes_tables(self) -> bool {
        self.version >= [12, 9, 0]
    }

    /// Whether it knows of a scale for each row and column.
    pub(super) fn lt_takes_scale_vectors(self) -> bool {
        self.version >= [12, 9, 0]
    }

    pub(super) fn lack_of_scale_vectors(self) -> Error {
        let ([major, minor, _], card) = (self.version, self.card);
        let message = format!(
            "a scale for each row or column needs cuBLAS 12.9 or later and compute capability 9.0, but this is cuBLAS {major}.{minor} on {}.{}: give each input one scale",
            card.major, card.minor
        );
        Error::new(ErrorKind::Unsupported, message)
    }

    pub(super) fn lack_of_integers(self) -> Error {
        let [major, minor, patch] = self.version;
        let message = format!(
            "cuBLAS {major}.{minor}.{patch} can give wrong values for products of i8: install cuBLAS 13.0.2 or later, or multiply in another type"
        );
        Error::new(ErrorKind::Unsupported, message)
    }

    /// Whether any of `faults` is present, and could strike `product`.
    #[inline(always)]
    pub(super) fn threaten(self, faults: &[Fault], product: &Product) -> bool {
        let wanted = faults.iter().fold(0, |all, &it| all | 1 << it as u32);
        self.present & wanted != 0 && self.any_triggers(faults, product)
    }

    fn any_triggers(self, faults: &[Fault], product: &Product) -> bool {
        (faults.iter()).any(|&it| self.present & 1 << it as u32 != 0 && it.triggers(product))
    }
}

impl Fault {
    pub(super) const OF_ALGORITHM_66: [Self; 4] = [
        Self::SplitSum,
        Self::FarLines,
        Self::TensorMemory,
        Self::LargeCluster,
    ];
    pub(super) const OF_ALGORITHM_11: [Self; 2] = [Self::FarStep, Self::LostEpilogue];
    pub(super) const OF_STRIDES: [Self; 2] = [Self::SharedInput, Self::SlidingInput];
    pub(super) const OF_VECTORS: [Self; 3] = [Self::FarVector, Self::LongVector, Self::VectorBias];

    // Inlined into a loop, the tests of all faults would be worked out before it.
    #[inline(never)]
    fn triggers(self, product: &Product) -> bool {
        let ([m, n, k], size) = (product.mnk(), product.operands[0].size);
        let element = product.operands[0].element;
        let is_vector = m == 1 || n == 1;
        // Algorithm 66 has no kernel for full `f32` or for `f64`.
        let may_be_66 =
            k > 0 && (size < 4 || product.compute == Compute::CUBLAS_COMPUTE_32F_FAST_TF32);
        let epilogue = product.fusion.map_or(0, |it| it.epilogue.0);
        match self {
            // The shortest sum whose parts are whole stages, and outnumber the terms left over.
            Self::SplitSum => {
                let stage = LEAST_STAGE_BYTES / size;
                let left_over = k.saturating_sub(1) % stage + 1;
                may_be_66 && k >= (left_over + 1) * stage + left_over
            }
            Self::FarLines => may_be_66 && (0..3).any(|it| has_far_lines(product, it)),
            Self::TensorMemory | Self::LargeCluster => may_be_66,
            Self::EarlyRounding => {
                product.beta == Scaling::ONE && product.operands[2].size == 2 && k > 0
            }
            Self::Integers => element == Type::CUDA_R_8I,
            Self::FarVector => is_vector && (0..3).any(|it| product.extent(it) > REACH),
            Self::FarStep => (0..3).any(|it| has_far_steps(product, it)),
            Self::LostEpilogue => {
                epilogue > Epilogue::CUBLASLT_EPILOGUE_DEFAULT.0
                    && (0..3).any(|it| product.extent(it) >= 1 << 30)
            }
            Self::LongVector => is_vector && m.max(n) > 3_145_680 && product.reads_c(),
            Self::VectorBias => is_vector && epilogue & Epilogue::CUBLASLT_EPILOGUE_BIAS.0 != 0,
            Self::EmptySum => k == 0,
            Self::EmptyComplexSum => {
                k == 0 && matches!(element, Type::CUDA_C_32F | Type::CUDA_C_64F)
            }
            Self::GeluInPlace => {
                let has_gelu = epilogue & Epilogue::CUBLASLT_EPILOGUE_GELU.0 != 0;
                size == 1 && has_gelu && product.beta == Scaling::ONE
            }
            Self::SharedInput => {
                let is_shared = |it: usize| {
                    let span = product.span(it);
                    product.operands[it].stride < span && span * size < SMALL_INPUT_BYTES
                };
                product.count > 1 && !product.is_listed && (0..2).any(is_shared)
            }
            Self::SlidingInput => {
                let slides =
                    |it: usize| (1..product.stored(it)[0]).contains(&product.operands[it].stride);
                element == Type::CUDA_C_32F && product.count > 1 && (0..2).any(slides)
            }
            Self::FarMatrices => product.count > 1 && (0..3).any(|it| product.step(it) > REACH),
            Self::Refusal => product.count > 1 || n > 65_536,
        }
    }
}

pub(super) fn has_far_lines(product: &Product, operand: usize) -> bool {
    product.pitch(operand) > REACH
}

pub(super) fn has_far_steps(product: &Product, operand: usize) -> bool {
    product.sizes.leading[operand] >= FAR_STEP as i32 && product.extent(operand) > REACH
}

/// The daemon can limit a client's share unseen, so any client counts. A driver before CUDA 12.3 does
/// not say, so there any process may be one.
fn is_under_mps(device: &Device) -> Result<bool> {
    if device.platform().driver_version()? < 12_030 {
        return Ok(true);
    }
    let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED;
    Ok(device.context().attribute(attribute)? != 0)
}
