//! Element types as values, for tensors whose type is known only at run time.

use std::fmt;

macro_rules! dtypes {
    ($($name:ident = $text:literal, $bits:literal;)*) => {
        /// The type of a tensor's elements. It displays as the safetensors format spells it, which lacks only `C128`. No method
        /// blocks.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Dtype {
            $(#[doc = concat!("`", $text, "`, of ", $bits, " bits.")] $name,)*
        }

        impl Dtype {
            /// The bits in an element.
            pub fn bits(self) -> usize {
                match self {
                    $(Self::$name => $bits,)*
                }
            }
        }

        impl fmt::Display for Dtype {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$name => $text,)*
                })
            }
        }
    };
}

dtypes! {
    Bool = "BOOL", 8;
    U8 = "U8", 8;
    U16 = "U16", 16;
    U32 = "U32", 32;
    U64 = "U64", 64;
    I8 = "I8", 8;
    I16 = "I16", 16;
    I32 = "I32", 32;
    I64 = "I64", 64;
    F4 = "F4", 4;
    F6E2M3 = "F6_E2M3", 6;
    F6E3M2 = "F6_E3M2", 6;
    F8E4M3 = "F8_E4M3", 8;
    F8E4M3Fnuz = "F8_E4M3FNUZ", 8;
    F8E5M2 = "F8_E5M2", 8;
    F8E5M2Fnuz = "F8_E5M2FNUZ", 8;
    F8E8M0 = "F8_E8M0", 8;
    F16 = "F16", 16;
    Bf16 = "BF16", 16;
    F32 = "F32", 32;
    F64 = "F64", 64;
    C64 = "C64", 64;
    C128 = "C128", 128;
}

impl Dtype {
    /// Whether it is `F16`, `Bf16`, `F32` or `F64`, among which transfers convert both ways. The other
    /// [`Convertible`](crate::Convertible) types only convert to these.
    #[cfg(feature = "safetensors")]
    pub(crate) fn is_element(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }
}
