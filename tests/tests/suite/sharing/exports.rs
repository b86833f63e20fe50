//! DLPack tensors that go out. They are read as `dlpark`'s structs, which checks our layouts.

use std::sync::Arc;

use anyhow::Result;
use cuda_copy::dlpack::{Abi, Managed};
use cuda_copy::{Buffer, Dtype, Error, Space};
use cuda_copy_tests::{Env, register};
use dlpark::DlpackFlags;
use dlpark::ffi::{DLManagedTensor, DLManagedTensorVersioned, DLTensor};

use super::Library;
use super::imports::{ABIS, CODES, device_of, type_of};
use super::loans::lend;
use crate::stream::support::*;

/// What a consumer sees, and its call of the deleter.
fn consume(managed: Managed, abi: Abi) -> (DLTensor, DlpackFlags, impl FnOnce() + Send) {
    let raw = managed.into_raw().as_ptr() as usize;
    let (legacy, versioned) = (
        move || raw as *mut DLManagedTensor,
        move || raw as *mut DLManagedTensorVersioned,
    );
    // SAFETY: it is a struct of that kind, which is deleted once.
    unsafe {
        let delete = move || match abi {
            Abi::Legacy => (*legacy()).deleter.unwrap()(legacy()),
            _ => (*versioned()).deleter.unwrap()(versioned()),
        };
        if abi == Abi::Legacy {
            return ((*legacy()).dl_tensor, DlpackFlags::empty(), delete);
        }
        assert_eq!((*versioned()).version.major, 1);
        ((*versioned()).dl_tensor, (*versioned()).flags, delete)
    }
}

fn a_consumer_follows_our_work_and_our_reuse_follows_its_deleter(env: &Env) -> Result<()> {
    let [ours, other] = streams(env);
    for (theirs, abi) in Library::of_each_kind(env)?.into_iter().zip(ABIS.repeat(2)) {
        let (mut buffer, copy) = (filled(&ours, Space::Device, 0)?, theirs.alloc()?);
        let hold = env.hold(&other);
        other.fill(&mut buffer, 1)?;
        let managed = Managed::export(lend(&theirs, buffer)?, Dtype::U32, &[WORDS], None, abi);
        let (tensor, _, delete) = consume(managed.map_err(Error::from)?, abi);
        let their_hold = theirs.hold(env);
        theirs.copy(copy, tensor.data as u64)?;
        on_another_thread(delete);
        drop(hold);
        other.synchronize()?;
        let _newcomer = filled(&ours, Space::Device, 2)?;
        drop(their_hold);
        assert!(theirs.read(copy)? == vec![1; WORDS]);
        theirs.recycle(copy)?;
    }
    Ok(())
}

fn every_type_and_space_is_described(env: &Env) -> Result<()> {
    let theirs = Library::new(env)?;
    for (index, (dtype, _)) in CODES.into_iter().enumerate() {
        let (space, abi) = (SPACES[index % 3], ABIS[index % 2]);
        let (given, expected) = [(None, [3, 1]), (Some(&[1, 2][..]), [1, 2])][index / 2 % 2];
        let loan = lend(
            &theirs,
            Buffer::<u8>::new(&theirs.stream, space, 6 * dtype.bits() / 8)?,
        )?;
        let start = loan.address();
        let (tensor, flags, delete) = consume(
            Managed::export(loan, dtype, &[2, 3], given, abi).map_err(Error::from)?,
            abi,
        );
        assert_eq!(
            (tensor.data as u64, tensor.byte_offset, tensor.ndim),
            (start, 0, 2)
        );
        assert_eq!(
            (tensor.dtype, tensor.device, flags),
            (type_of(dtype), device_of(space), DlpackFlags::empty())
        );
        // SAFETY: both lists have two entries until the deleter has run.
        let lists = [tensor.shape, tensor.strides].map(|it| unsafe { *it.cast::<[i64; 2]>() });
        assert_eq!(lists, [[2, 3], expected]);
        delete();
    }
    Ok(())
}

fn a_shared_buffer_is_read_only_and_a_bad_description_hands_the_loan_back(env: &Env) -> Result<()> {
    let theirs = Library::new(env)?;
    let buffer = Arc::new(Buffer::<u8>::new(&theirs.stream, Space::Device, 18)?.split_off(2)?);
    let mut loan = lend(&theirs, buffer.clone())?;
    for (dtype, shape, strides, abi, phrase) in [
        (
            Dtype::U16,
            &[3, 3][..],
            None,
            Abi::Versioned,
            "spans 18 bytes",
        ),
        (
            Dtype::U8,
            &[2],
            Some(&[16][..]),
            Abi::Versioned,
            "spans 17 bytes",
        ),
        (
            Dtype::U8,
            &[2],
            Some(&[1, 1]),
            Abi::Versioned,
            "differ in length",
        ),
        (
            Dtype::U8,
            &[0, usize::MAX],
            None,
            Abi::Versioned,
            "overflow",
        ),
        (Dtype::U32, &[2], None, Abi::Versioned, "alignment"),
        (Dtype::F4, &[2], None, Abi::Versioned, "F4"),
        (Dtype::U8, &[2], None, Abi::Legacy, "read-only"),
    ] {
        let rejected = Managed::export(loan, dtype, shape, strides, abi).unwrap_err();
        invalid(Err::<(), _>(rejected.error().clone()), &[phrase]);
        loan = rejected.into_inner();
    }
    let empty = Managed::export(loan, Dtype::F64, &[0, 5], None, Abi::Versioned);
    let (tensor, flags, delete) = consume(empty.map_err(Error::from)?, Abi::Versioned);
    assert!(tensor.data.is_null() && flags == DlpackFlags::READ_ONLY);
    delete();
    // One that no consumer takes ends its loan too.
    drop(
        Managed::export(
            lend(&theirs, buffer.clone())?,
            Dtype::U8,
            &[],
            None,
            Abi::Versioned,
        )
        .map_err(Error::from)?,
    );
    assert_eq!(Arc::strong_count(&buffer), 1);
    Ok(())
}

register! {
    both: [every_type_and_space_is_described, a_shared_buffer_is_read_only_and_a_bad_description_hands_the_loan_back],
    held: [a_consumer_follows_our_work_and_our_reuse_follows_its_deleter],
}
