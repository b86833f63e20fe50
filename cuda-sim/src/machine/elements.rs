//! The element types of products, and the two kinds of number that they are summed as.

use std::ops::{Add, Mul};

use cuda_sys::cublas::cudaDataType_t as Type;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use num_complex::Complex64;

#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    F16,
    Bf16,
    F32,
    F64,
    E4M3,
    E5M2,
    I8,
    I32,
    C64,
    C128,
}

impl Element {
    pub fn of(data: Type) -> Option<Self> {
        Some(match data {
            Type::CUDA_R_16F => Self::F16,
            Type::CUDA_R_16BF => Self::Bf16,
            Type::CUDA_R_32F => Self::F32,
            Type::CUDA_R_64F => Self::F64,
            Type::CUDA_R_8F_E4M3 => Self::E4M3,
            Type::CUDA_R_8F_E5M2 => Self::E5M2,
            Type::CUDA_R_8I => Self::I8,
            Type::CUDA_R_32I => Self::I32,
            Type::CUDA_C_32F => Self::C64,
            Type::CUDA_C_64F => Self::C128,
            _ => return None,
        })
    }

    pub fn size(self) -> u64 {
        match self {
            Self::E4M3 | Self::E5M2 | Self::I8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::C64 => 8,
            Self::C128 => 16,
        }
    }

    /// The type of each half, if it is complex.
    pub fn part(self) -> Option<Self> {
        match self {
            Self::C64 => Some(Self::F32),
            Self::C128 => Some(Self::F64),
            _ => None,
        }
    }

    /// The real and the imaginary part of one element's bytes.
    pub fn decode_parts(self, bytes: &[u8]) -> [f64; 2] {
        let (re, im) = bytes.split_at(bytes.len() / 2);
        self.part().map_or_else(
            || [self.decode(bytes), 0.0],
            |part| [part.decode(re), part.decode(im)],
        )
    }

    /// The value of a real element's bytes.
    pub fn decode(self, bytes: &[u8]) -> f64 {
        match self {
            Self::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f64(),
            Self::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f64(),
            Self::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
            Self::F64 => bytemuck::pod_read_unaligned(bytes),
            Self::E4M3 => F8E4M3::from_bits(bytes[0]).to_f64(),
            Self::E5M2 => F8E5M2::from_bits(bytes[0]).to_f64(),
            Self::I8 => bytes[0].cast_signed().into(),
            Self::I32 => bytemuck::pod_read_unaligned::<i32>(bytes).into(),
            Self::C64 | Self::C128 => unreachable!("it has two parts"),
        }
    }

    pub fn encode(self, value: f64, bytes: &mut [u8]) {
        match self {
            Self::F16 => bytes.copy_from_slice(&f16::from_f64(value).to_ne_bytes()),
            Self::Bf16 => bytes.copy_from_slice(&bf16::from_f64(value).to_ne_bytes()),
            Self::F32 => bytes.copy_from_slice(&(value as f32).to_ne_bytes()),
            Self::F64 => bytes.copy_from_slice(&value.to_ne_bytes()),
            Self::I32 => bytes.copy_from_slice(&(value as i64 as i32).to_ne_bytes()),
            Self::E4M3 | Self::E5M2 | Self::I8 => unreachable!("no result is simulated in 8 bits"),
            Self::C64 | Self::C128 => unreachable!("it has two parts"),
        }
    }
}

/// `f64` or `Complex64`. Real numbers are not summed as complex ones, where an infinity would give a NaN.
pub trait Value: Copy + Default + Add<Output = Self> + Mul<Output = Self> {
    /// From its real and its imaginary part.
    fn of(parts: [f64; 2]) -> Self;
    fn parts(self) -> [f64; 2];

    fn decode(element: Element, bytes: &[u8]) -> Self {
        Self::of(element.decode_parts(bytes))
    }

    fn encode(self, element: Element, bytes: &mut [u8]) {
        let ([re, im], half) = (self.parts(), bytes.len() / 2);
        let Some(part) = element.part() else {
            return element.encode(re, bytes);
        };
        part.encode(re, &mut bytes[..half]);
        part.encode(im, &mut bytes[half..]);
    }

    fn conjugate_if(self, is_conjugated: bool) -> Self {
        let [re, im] = self.parts();
        Self::of([re, if is_conjugated { -im } else { im }])
    }

    /// With `change` made to each part.
    fn map(self, change: impl Fn(f64) -> f64) -> Self {
        Self::of(self.parts().map(change))
    }
}

impl Value for f64 {
    fn of([re, _]: [f64; 2]) -> Self {
        re
    }

    fn parts(self) -> [f64; 2] {
        [self, 0.0]
    }
}

impl Value for Complex64 {
    fn of([re, im]: [f64; 2]) -> Self {
        Self { re, im }
    }

    fn parts(self) -> [f64; 2] {
        [self.re, self.im]
    }
}
