//! DLPack tensors that come in. They are built from `dlpark`'s structs, which checks our layouts.

use std::fmt::Debug;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bytemuck::cast_slice;
use cuda_copy::dlpack::{Abi, Managed, Scalar, Tensor};
use cuda_copy::{Buffer, Complex, Dtype, Error, Pod, Queue, Space, Stream, bf16, f16};
use cuda_copy_tests::{Env, register};
use dlpark::DlpackFlags;
use dlpark::ffi::{
    DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType, DLManagedTensor,
    DLManagedTensorVersioned, DLPackVersion, DLTensor,
};

use super::{Library, warm_queue};
use crate::stream::support::*;

pub const ABIS: [Abi; 2] = [Abi::Versioned, Abi::Legacy];

pub const CODES: [(Dtype, Code); 20] = [
    (Dtype::Bool, Code::BOOL),
    (Dtype::U8, Code::UINT),
    (Dtype::U16, Code::UINT),
    (Dtype::U32, Code::UINT),
    (Dtype::U64, Code::UINT),
    (Dtype::I8, Code::INT),
    (Dtype::I16, Code::INT),
    (Dtype::I32, Code::INT),
    (Dtype::I64, Code::INT),
    (Dtype::F8E4M3, Code::FLOAT8_E4M3FN),
    (Dtype::F8E4M3Fnuz, Code::FLOAT8_E4M3FNUZ),
    (Dtype::F8E5M2, Code::FLOAT8_E5M2),
    (Dtype::F8E5M2Fnuz, Code::FLOAT8_E5M2FNUZ),
    (Dtype::F8E8M0, Code::FLOAT8_E8M0FNU),
    (Dtype::F16, Code::FLOAT),
    (Dtype::Bf16, Code::BFLOAT),
    (Dtype::F32, Code::FLOAT),
    (Dtype::F64, Code::FLOAT),
    (Dtype::C64, Code::COMPLEX),
    (Dtype::C128, Code::COMPLEX),
];

pub fn type_of(dtype: Dtype) -> DLDataType {
    let code = CODES.iter().find(|it| it.0 == dtype).unwrap().1;
    DLDataType {
        code,
        bits: dtype.bits() as u8,
        lanes: 1,
    }
}

pub fn device_of(space: Space) -> DLDevice {
    let device_type = match space {
        Space::Device => DLDeviceType::CUDA,
        Space::Pinned => DLDeviceType::CUDAHOST,
        _ => DLDeviceType::CUDAMANAGED,
    };
    DLDevice {
        device_type,
        device_id: 0,
    }
}

/// One tensor in both structs. Its deleters only count.
struct Offer {
    versioned: DLManagedTensorVersioned,
    legacy: DLManagedTensor,
    deletions: Box<AtomicUsize>,
    _numbers: [Vec<i64>; 2],
}

impl Offer {
    /// Empty strides stand for null.
    fn new(address: u64, dtype: Dtype, shape: &[i64], strides: &[i64]) -> Self {
        unsafe extern "C" fn versioned(it: *mut DLManagedTensorVersioned) {
            // SAFETY: the offer outlives its tensor, and its context is the counter.
            unsafe { &*(*it).manager_ctx.cast::<AtomicUsize>() }.fetch_add(1, Relaxed);
        }
        unsafe extern "C" fn legacy(it: *mut DLManagedTensor) {
            // SAFETY: as above.
            unsafe { &*(*it).manager_ctx.cast::<AtomicUsize>() }.fetch_add(1, Relaxed);
        }

        let (mut numbers, deletions) = (
            [shape.to_vec(), strides.to_vec()],
            Box::<AtomicUsize>::default(),
        );
        let [sizes, strides] = numbers.each_mut().map(|it| {
            if it.is_empty() {
                null_mut()
            } else {
                it.as_mut_ptr()
            }
        });
        let dl_tensor = DLTensor {
            data: address as _,
            device: device_of(Space::Device),
            ndim: shape.len() as i32,
            dtype: type_of(dtype),
            shape: sizes,
            strides,
            byte_offset: 0,
        };
        let manager_ctx = deletions.as_ptr().cast();
        Self {
            versioned: DLManagedTensorVersioned {
                version: DLPackVersion { major: 1, minor: 3 },
                manager_ctx,
                deleter: Some(versioned),
                flags: DlpackFlags::empty(),
                dl_tensor,
            },
            legacy: DLManagedTensor {
                dl_tensor,
                manager_ctx,
                deleter: Some(legacy),
            },
            deletions,
            _numbers: numbers,
        }
    }

    fn with(mut self, change: impl Fn(&mut DLTensor)) -> Self {
        change(&mut self.versioned.dl_tensor);
        change(&mut self.legacy.dl_tensor);
        self
    }

    fn take(&self, abi: Abi) -> Result<Managed, Error> {
        let raw = match abi {
            Abi::Legacy => NonNull::from(&self.legacy).cast(),
            _ => NonNull::from(&self.versioned).cast(),
        };
        // SAFETY: it is such a struct, and the tests keep it until its deleter has run.
        unsafe { Managed::from_raw(raw, abi) }
    }

    fn adopt<T: Scalar>(&self, stream: &Stream, abi: Abi) -> Result<Tensor<'static, T>, Error> {
        // SAFETY: the tests describe memory that they keep, with its work on that stream.
        unsafe { self.take(abi)?.adopt(stream) }
    }

    fn deletions(&self) -> usize {
        self.deletions.load(Relaxed)
    }
}

fn an_adopted_tensor_is_deleted_once_our_work_has_passed(env: &Env) -> Result<()> {
    let [ours] = streams(env);
    for (theirs, abi) in Library::of_each_kind(env)?.into_iter().zip(ABIS.repeat(2)) {
        let (address, mut copy) = (theirs.alloc()?, filled(&ours, Space::Device, 0)?);
        let (hold, offer) = (
            theirs.hold(env),
            Offer::new(address, Dtype::U32, &[512, 512], &[]),
        );
        theirs.fill(address, 1)?;
        let buffer = offer.adopt::<u32>(&theirs.stream, abi)?.into_buffer();
        ours.copy(&mut copy, &buffer.map_err(Error::from)?)?;
        assert!(!env.is_holding() || offer.deletions() == 0);
        drop(hold);
        ours.synchronize()?;
        assert_eq!(offer.deletions(), 1);
        theirs.recycle(address)?;
        holds_only(&ours, &copy, 1)?;
    }
    Ok(())
}

fn a_borrowed_tensor_is_deleted_once_their_stream_waits(env: &Env) -> Result<()> {
    let queue = warm_queue(env)?;
    for (theirs, abi) in Library::of_each_kind(env)?.into_iter().zip(ABIS.repeat(2)) {
        let (address, mut copy) = (theirs.alloc()?, queue.zeros::<u32>(WORDS)?);
        let (hold, offer) = (
            env.hold(queue.stream()),
            Offer::new(address, Dtype::U32, &[WORDS as i64], &[1]),
        );
        theirs.fill(address, 1)?;
        theirs.stream.borrowing(|lender| {
            // SAFETY: they use the memory in the order of their stream.
            let tensor = unsafe { offer.take(abi)?.borrow::<u32>(lender) }?;
            queue.copy(&mut copy, tensor.as_slice()?)?;
            drop(tensor);
            assert_eq!(offer.deletions(), 0);
            anyhow::Ok(())
        })?;
        assert_eq!(offer.deletions(), 1);
        theirs.recycle(address)?;
        drop(hold);
        holds_only(queue.stream(), &copy, 1)?;
    }
    Ok(())
}

fn every_type_and_space_comes_in_at_its_byte_offset(env: &Env) -> Result<()> {
    fn check<T: Scalar>(stream: &Stream, dtype: Dtype) -> Result<()> {
        let bytes = Vec::from_iter(0..96_u8);
        for (space, abi) in SPACES.into_iter().zip(ABIS.repeat(2)) {
            let memory = upload(stream, space, &bytes)?;
            let offer = Offer::new(address(stream, &memory)?, dtype, &[2, 1, 2], &[2, -7, 1])
                .with(|it| (it.device, it.byte_offset) = (device_of(space), 16));
            let managed = offer.take(abi)?;
            assert_eq!(
                (managed.dtype(), managed.space(), managed.shape()),
                (dtype, space, &[2, 1, 2][..])
            );
            // SAFETY: the memory outlives the tensor and its one read.
            let tensor = unsafe { managed.adopt::<T>(stream) }?;
            holds(
                stream,
                tensor.as_slice()?.into_bytes(),
                &bytes[16..][..4 * size_of::<T>()],
            )?;
            drop(tensor);
            assert_eq!(offer.deletions(), 1);
        }
        Ok(())
    }

    let [stream] = streams(env);
    CODES.into_iter().try_for_each(|(dtype, _)| match dtype {
        Dtype::U16 => check::<u16>(&stream, dtype),
        Dtype::U32 => check::<u32>(&stream, dtype),
        Dtype::U64 => check::<u64>(&stream, dtype),
        Dtype::I8 => check::<i8>(&stream, dtype),
        Dtype::I16 => check::<i16>(&stream, dtype),
        Dtype::I32 => check::<i32>(&stream, dtype),
        Dtype::I64 => check::<i64>(&stream, dtype),
        Dtype::F8E4M3 => check::<cuda_copy::F8E4M3>(&stream, dtype),
        Dtype::F8E5M2 => check::<cuda_copy::F8E5M2>(&stream, dtype),
        Dtype::F16 => check::<f16>(&stream, dtype),
        Dtype::Bf16 => check::<bf16>(&stream, dtype),
        Dtype::F32 => check::<f32>(&stream, dtype),
        Dtype::F64 => check::<f64>(&stream, dtype),
        Dtype::C64 => check::<[f32; 2]>(&stream, dtype).and(check::<Complex<f32>>(&stream, dtype)),
        Dtype::C128 => check::<[f64; 2]>(&stream, dtype).and(check::<Complex<f64>>(&stream, dtype)),
        _ => check::<u8>(&stream, dtype),
    })
}

fn an_8_bit_tensor_casts_to_the_float8_crates_types(env: &Env) -> Result<()> {
    fn check<Ours: Scalar, Theirs: Pod + Debug>(stream: &Stream, dtype: Dtype) -> Result<()> {
        let bytes = Vec::from_iter(0..=u8::MAX);
        let (memory, theirs) = (upload(stream, Space::Device, &bytes)?, cast_slice(&bytes));
        let offer = Offer::new(address(stream, &memory)?, dtype, &[256], &[]);
        let tensor = offer.adopt::<Ours>(stream, Abi::Versioned)?;
        holds(stream, tensor.as_slice()?.cast::<Theirs>()?, theirs)?;
        let buffer = tensor.into_buffer().map_err(Error::from)?;
        holds(stream, &buffer.cast().map_err(Error::from)?, theirs)?;
        assert_eq!(offer.deletions(), 1);
        Ok(())
    }

    let [stream] = streams(env);
    check::<cuda_copy::F8E4M3, float8::F8E4M3>(&stream, Dtype::F8E4M3)?;
    check::<cuda_copy::F8E5M2, float8::F8E5M2>(&stream, Dtype::F8E5M2)
}

fn strided_tensors_are_matrices(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (stream, values) = (queue.stream(), Vec::from_iter((0..40_u8).map(f32::from)));
    let input = upload(stream, Space::Device, &values)?;
    // Two matrices of 2 × 3 times one of 3 × 2, or two: dense, transposed, repeated and interleaved.
    for (a, b, c) in [
        (&[][..], (&[3, 2][..], &[][..]), &[][..]),
        (&[9, 1, 2], (&[3, 2], &[1, 3]), &[2, 4, 1]),
        (&[0, 3, 1], (&[2, 3, 2], &[1, 4, 2]), &[7, 1, 3]),
        (&[1, 6, 2], (&[3, 2], &[4, 2]), &[1, 4, 2]),
    ] {
        let output = upload(stream, Space::Device, &[-1.0_f32; 12])?;
        let [from, to] = [address(stream, &input)?, address(stream, &output)?];
        let offers = [
            (from, &[2, 2, 3][..], a),
            (from, b.0, b.1),
            (to, &[2, 2, 2], c),
        ]
        .map(|(start, shape, strides)| Offer::new(start, Dtype::F32, shape, strides));
        let [a, b, c] = offers
            .each_ref()
            .map(|it| it.adopt::<f32>(stream, Abi::Versioned));
        let (a, b, mut c) = (a?, b?, c?);
        queue
            .gemm_batched(1.0, a.matrices()?, b.matrices()?, 0.0, c.matrices_mut()?)?
            .wait()?;

        let place = |it: &Tensor<f32>, index: [usize; 3]| -> usize {
            (index.iter().rev().zip(it.strides().iter().rev()))
                .map(|(i, stride)| i * stride)
                .sum()
        };
        let mut expected = [-1.0; 12];
        for [n, i, j] in (0..8).map(|it| [it / 4, it / 2 % 2, it % 2]) {
            let term = |k| values[place(&a, [n, i, k])] * values[place(&b, [n, k, j])];
            expected[place(&c, [n, i, j])] = (0..3).map(term).sum();
        }
        holds(stream, &output, &expected)?;
    }
    Ok(())
}

fn tensors_of_four_dimensions_and_strided_vectors_are_matrices(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (stream, values) = (
        queue.stream(),
        Vec::from_iter((0..24_u8).map(|it| Complex::new(f64::from(it), 1.0))),
    );
    let (input, output) = (
        upload(stream, Space::Device, &values)?,
        upload(stream, Space::Device, &[Complex::<f64>::I; 12])?,
    );
    let [from, to] = [address(stream, &input)?, address(stream, &output)?];
    // Both are views of [batch, rows, heads, columns], and the vector is elements 0 and 5.
    let offers = [
        Offer::new(from, Dtype::C128, &[2, 3, 2, 2], &[12, 2, 6, 1]),
        Offer::new(from, Dtype::C128, &[2], &[5]),
        Offer::new(to, Dtype::C128, &[2, 3, 2, 1], &[6, 1, 3, 1]),
    ];
    let [a, b, c] = offers
        .each_ref()
        .map(|it| it.adopt::<Complex<f64>>(stream, Abi::Versioned));
    let (a, b, mut c) = (a?, b?, c?);
    queue
        .gemm_batched(
            Complex::ONE,
            a.matrices()?,
            b.matrices()?,
            Complex::ZERO,
            c.matrices_mut()?,
        )?
        .wait()?;
    holds(
        stream,
        &output,
        &Vec::from_iter(
            values
                .chunks(2)
                .map(|row| row[0] * values[0] + row[1] * values[5]),
        ),
    )
}

fn views_that_a_tensor_cannot_give_are_refused(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let memory = Buffer::<f32>::zeros(&stream, Space::Device, 64)?;
    let start = address(&stream, &memory)?;
    let offers = [[0, 2, 1], [3, 2, 1], [4, 1, 1], [1, 3, 2]]
        .map(|it| Offer::new(start, Dtype::F32, &[2, 2, 2], &it));
    for offer in &offers {
        let mut tensor = offer.adopt::<f32>(&stream, Abi::Legacy)?;
        assert_eq!(tensor.matrices()?.len(), 2);
        invalid(tensor.matrices_mut(), &["could overlap"]);
        invalid(tensor.as_slice(), &["contiguous"]);
        invalid(tensor.into_buffer(), &["contiguous"]);
    }
    let mut fixed = Offer::new(start, Dtype::F32, &[], &[]);
    (fixed.versioned.flags, fixed.versioned.deleter) = (DlpackFlags::READ_ONLY, None);
    let mut scalar = fixed.adopt::<f32>(&stream, Abi::Versioned)?;
    assert!(scalar.is_read_only() && scalar.as_slice()?.len() == 1);
    invalid(scalar.as_slice_mut(), &["read-only"]);
    invalid(scalar.matrices_mut(), &["read-only"]);
    invalid(scalar.matrices(), &["give it an axis"]);
    invalid(scalar.into_buffer(), &["read-only"]);
    Ok(stream.synchronize()?)
}

fn empty_tensors_need_no_address(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    for shape in [[0, 2, 2], [3, 0, 0], [0, i64::MAX, i64::MAX]] {
        let offer = Offer::new(0, Dtype::F32, &shape, &[]);
        let [input, output] = ABIS.map(|abi| offer.adopt::<f32>(queue.stream(), abi));
        let (input, mut output) = (input?, output?);
        queue.gemm_batched(
            1.0,
            input.matrices()?,
            input.matrices()?,
            0.0,
            output.matrices_mut()?,
        )?;
        assert!(input.as_slice()?.is_empty());
        drop((input, output));
        assert_eq!(offer.deletions(), 2);
    }
    Ok(())
}

fn a_bad_tensor_is_refused_and_deleted_once(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let shaped = |shape, strides| Offer::new(0x1000, Dtype::F32, shape, strides);
    let with = |change: fn(&mut DLTensor)| shaped(&[2, 2], &[]).with(change);
    for (offer, phrase) in [
        (
            with(|it| it.device.device_type = DLDeviceType::CPU),
            "type 1",
        ),
        (with(|it| it.device.device_id = 1), "on device 1"),
        (with(|it| it.device.device_id = -1), "device -1"),
        (with(|it| it.dtype.bits = 64), "F64, not f32"),
        (with(|it| it.dtype.bits = 128), "128 bits"),
        (with(|it| it.dtype.lanes = 4), "4 lanes"),
        (with(|it| it.dtype.code = Code::OPAQUEHANDLE), "code 3"),
        (with(|it| it.byte_offset = 2), "aligned to 4"),
        (with(|it| it.byte_offset = u64::MAX), "overflow"),
        (with(|it| it.data = null_mut()), "0x0"),
        (with(|it| it.ndim = -1), "-1 dimensions"),
        (with(|it| it.shape = null_mut()), "no shape"),
        (shaped(&[2, -2], &[]), "negative size"),
        (shaped(&[2, 2], &[-2, 1]), "negative strides"),
        (shaped(&[1 << 31, 1 << 31], &[]), "overflow"),
        (shaped(&[2, 1 << 40, 1 << 40], &[]), "overflow"),
        (shaped(&[3, 3], &[i64::MAX, 1]), "overflow"),
    ] {
        for abi in ABIS {
            invalid(offer.adopt::<f32>(&stream, abi), &[phrase]);
            // SAFETY: the call is documented to refuse the tensor.
            let borrowed =
                stream.borrowing(|it| unsafe { offer.take(abi)?.borrow::<f32>(it) }.map(drop));
            invalid(borrowed, &[phrase]);
        }
        assert_eq!(offer.deletions(), 4);
    }
    let mut newer = shaped(&[2], &[]);
    newer.versioned.version.major = 2;
    invalid(newer.take(Abi::Versioned), &["DLPack 2.3"]);
    assert_eq!(newer.deletions(), 1);
    Ok(())
}

register! {
    both: [
        every_type_and_space_comes_in_at_its_byte_offset,
        an_8_bit_tensor_casts_to_the_float8_crates_types,
        strided_tensors_are_matrices,
        tensors_of_four_dimensions_and_strided_vectors_are_matrices,
        views_that_a_tensor_cannot_give_are_refused,
        empty_tensors_need_no_address,
        a_bad_tensor_is_refused_and_deleted_once,
    ],
    held: [an_adopted_tensor_is_deleted_once_our_work_has_passed, a_borrowed_tensor_is_deleted_once_their_stream_waits],
}
