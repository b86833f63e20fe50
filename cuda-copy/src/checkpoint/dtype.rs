//! The format's element types, and ours.

use safetensors::Dtype as Stored;

use crate::Dtype;

macro_rules! dtypes {
    ($($ours:ident = $stored:ident,)*) => {
        const DTYPES: &[(Dtype, Stored)] = &[$((Dtype::$ours, Stored::$stored)),*];

        /// The type that a header spells in this way.
        pub(super) fn parse(spelt: &str) -> Option<Dtype> {
            match spelt {
                $(stringify!($stored) => Some(Dtype::$ours),)*
                _ => None,
            }
        }
    };
}

dtypes! {
    Bool = BOOL,
    U8 = U8,
    U16 = U16,
    U32 = U32,
    U64 = U64,
    I8 = I8,
    I16 = I16,
    I32 = I32,
    I64 = I64,
    F4 = F4,
    F6E2M3 = F6_E2M3,
    F6E3M2 = F6_E3M2,
    F8E4M3 = F8_E4M3,
    F8E4M3Fnuz = F8_E4M3FNUZ,
    F8E5M2 = F8_E5M2,
    F8E5M2Fnuz = F8_E5M2FNUZ,
    F8E8M0 = F8_E8M0,
    F16 = F16,
    Bf16 = BF16,
    F32 = F32,
    F64 = F64,
    C64 = C64,
}

pub(super) fn to_stored(dtype: Dtype) -> Option<Stored> {
    DTYPES.iter().find(|it| it.0 == dtype).map(|it| it.1)
}

/// The bytes of a tensor of this shape, if they are a whole number that fits.
pub(super) fn bytes_of(dtype: Dtype, shape: &[usize]) -> Option<usize> {
    let count = (shape.iter()).try_fold(1_usize, |all, &size| all.checked_mul(size))?;
    let bits = count.checked_mul(dtype.bits())?;
    bits.is_multiple_of(8).then_some(bits / 8)
}
