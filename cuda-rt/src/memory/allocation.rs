//! A block with its ledger, and untyped ranges of one.

use std::marker::PhantomData;
use std::{fmt, ptr};

use crate::error::invalid;
use crate::fence::{Mark, Marks};
use crate::heap::{Block, Origin};
use crate::ledger::{Ledger, Mode};
use crate::{Device, Error, ErrorKind, Fence, Result, Space};

pub(crate) struct Allocation {
    pub(crate) ledger: Ledger<Mark>,
    pub(crate) block: Block,
    pub(crate) device: Device,
}

impl Allocation {
    pub(crate) fn new(device: &Device, block: Block, marks: Marks) -> Self {
        Self {
            ledger: Ledger::after(marks),
            block,
            device: device.clone(),
        }
    }

    pub(crate) fn stamp(&self, mark: &Mark, mode: Mode, waited: &[Mark]) {
        // A failure here will be met again by whoever needs that mark.
        self.ledger
            .stamp(mark, mode, waited)
            .iter()
            .for_each(|stale| drop(stale.poll()));
    }

    /// What must pass before an access in `mode`.
    #[inline]
    pub(crate) fn fence(&self, mode: Mode) -> Result<Fence> {
        let mut marks = Marks::new();
        self.ledger.conflicts(mode, &mut marks)?;
        Ok(Fence(marks))
    }

    pub(crate) fn describe<T>(
        &self,
        f: &mut fmt::Formatter<'_>,
        kind: &str,
        len: usize,
    ) -> fmt::Result {
        let (element, space, device) = (
            std::any::type_name::<T>(),
            self.block.space,
            self.device.ordinal(),
        );
        write!(
            f,
            "{kind}<{element}> {{ len: {len}, space: {space:?}, device: {device} }}"
        )
    }

    pub(crate) fn take_block(&mut self) -> Block {
        let empty = Block::empty(self.block.space);
        std::mem::replace(&mut self.block, empty)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let block = self.take_block();
        match self.fence(Mode::Write) {
            Ok(Fence(marks)) => self.device.heap().release(block, marks),
            Err(_) => self.device.heap().abandon(block),
        }
    }
}

/// Tells allocations apart for as long as they are borrowed. Slices with the same id share their
/// fences, and one driver copy may span them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AllocationId<'a>(usize, PhantomData<&'a ()>);

/// Bytes within one allocation.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    pub(crate) allocation: &'a Allocation,
    /// Not to be given to a kernel or to cuBLAS except through [`Region::address_on`].
    pub(crate) address: u64,
    pub(crate) bytes: usize,
}

impl<'a> Region<'a> {
    #[inline]
    pub(crate) fn space(self) -> Space {
        self.allocation.block.space
    }

    #[inline]
    pub(crate) fn device(self) -> &'a Device {
        &self.allocation.device
    }

    #[inline]
    pub(crate) fn id(self) -> AllocationId<'a> {
        AllocationId(ptr::from_ref(self.allocation).addr(), PhantomData)
    }

    /// The caller has checked that the part lies within `self`.
    #[inline]
    pub(crate) fn part(self, offset: usize, bytes: usize) -> Self {
        debug_assert!(offset + bytes <= self.bytes);
        Self {
            address: self.address + offset as u64,
            bytes,
            ..self
        }
    }

    /// Whether work on `device`, which is of the same platform, may use the region's address.
    #[inline]
    pub(crate) fn is_reachable_from(self, device: &Device) -> bool {
        let home = self.device();
        home == device
            || match self.space() {
                Space::Pinned => true,
                Space::Managed => [home, device]
                    .iter()
                    .all(|one| one.abilities().concurrent_managed_access),
                // Our grant covers our own pool, and says nothing of anyone else's.
                Space::Device => {
                    !matches!(self.allocation.block.origin, Origin::Foreign(_))
                        && home.grants(device)
                }
            }
    }

    /// The address that work on `device` may use.
    #[inline]
    pub(crate) fn address_on(self, device: &Device) -> Result<u64> {
        if self.device() != device {
            device.check_platform(self.device())?;
            if self.bytes > 0 && !self.is_reachable_from(device) {
                let (space, home, here) = (self.space(), self.device().ordinal(), device.ordinal());
                return Err(invalid!(
                    "work on device {here} cannot address {space} memory of device {home}: copy it over, or enable peer access"
                ));
            }
        }
        Ok(self.address)
    }

    /// Waits until the host may make an access in `mode`, and returns where.
    pub(crate) fn host_pointer<T>(self, mode: Mode) -> Result<*mut T> {
        match self.space() {
            Space::Device => {
                return Err(invalid!(
                    "the host cannot view device memory: copy it out, or use pinned memory"
                ));
            }
            Space::Managed if !self.device().abilities().concurrent_managed_access => {
                let message = format!(
                    "device {} lacks concurrent managed access, so a host view of managed memory could crash the process: use pinned memory, or copy in and out",
                    self.device().ordinal()
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            Space::Pinned | Space::Managed => {}
        }
        if self.bytes == 0 {
            return Ok(ptr::dangling_mut());
        }
        self.allocation.fence(mode)?.wait()?;
        Ok(ptr::with_exposed_provenance_mut(self.address as usize))
    }

    /// The number of `T` in the region, if it is a whole number of them and aligned for them.
    pub(crate) fn count_of<T>(self) -> Result<usize> {
        let (size, align, name) = (size_of::<T>(), align_of::<T>(), std::any::type_name::<T>());
        if self.bytes == 0 {
            Ok(0)
        } else if !self.bytes.is_multiple_of(size) {
            Err(invalid!(
                "{} bytes are not a whole number of {name}, which takes {size}",
                self.bytes
            ))
        } else if !self.address.is_multiple_of(align as u64) {
            Err(invalid!(
                "{name} needs {align}-byte alignment, but the memory starts {} bytes off",
                self.address % align as u64
            ))
        } else {
            Ok(self.bytes / size)
        }
    }
}
