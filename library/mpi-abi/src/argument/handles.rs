//! Handles in the caller's memory, where their width depends on the ABI.

use std::ops::Range;

use twill::raw::fallible;

use super::{FromC, check_array, not_null};
use crate::{abi::ABI, error::Result, handle::Handle, objects::Object};

/// A handle as C stores it.
#[repr(transparent)]
pub struct CHandle(u32);

impl FromC<Handle> for Handle {
    #[inline]
    unsafe fn from_c(handle: Handle, _: &'static str) -> Result<Self> {
        Ok(handle)
    }
}

impl<T: Object> FromC<Handle> for &T {
    #[inline]
    unsafe fn from_c(handle: Handle, name: &'static str) -> Result<Self> {
        T::get(handle, name)
    }
}

/// The null handle is `None`.
impl<T: Object> FromC<Handle> for Option<&T> {
    unsafe fn from_c(handle: Handle, name: &'static str) -> Result<Self> {
        (handle != T::null()).then(|| T::get(handle, name)).transpose()
    }
}

/// One handle, to read or write.
#[derive(Clone, Copy)]
pub struct HandleCell {
    at: *mut CHandle,
    pub name: &'static str,
}

impl FromC<*mut CHandle> for HandleCell {
    #[inline]
    unsafe fn from_c(raw: *mut CHandle, name: &'static str) -> Result<Self> {
        Ok(Self { at: not_null(raw, name)?.as_ptr(), name })
    }
}

impl HandleCell {
    /// # Safety
    /// As for [`FromC::from_c`].
    #[inline(always)]
    pub unsafe fn unless_null(at: *mut CHandle) -> Option<Self> {
        (!at.is_null()).then_some(Self { at, name: "" })
    }

    #[inline]
    pub fn get(self) -> Handle {
        // SAFETY: the terms of `from_c`. A pointer's low half comes first.
        Handle(unsafe { self.at.read() }.0)
    }

    /// As [`Self::write`], for a call that ends with it.
    #[inline(always)]
    pub fn set(self, handle: Handle) -> Result {
        self.write(handle);
        Ok(())
    }

    #[inline(always)]
    pub fn write(self, handle: Handle) {
        // SAFETY: the terms of `from_c`.
        unsafe {
            if ABI.is_mpich() {
                self.at.write(CHandle(handle.0));
            } else {
                self.at.cast::<usize>().write(handle.widened());
            }
        }
    }

    /// For a file, which is a pointer in both ABIs.
    pub fn set_file(self, handle: Handle) -> Result {
        // SAFETY: the terms of `from_c`.
        unsafe { self.at.cast::<usize>().write(handle.widened()) };
        Ok(())
    }

    /// The object that the handle names.
    #[inline]
    pub unsafe fn object<'a, T: Object>(self) -> Result<&'a T> {
        T::get(self.get(), self.name)
    }
}

/// An array of handles.
#[derive(Clone, Copy)]
pub struct Handles(HandleCell);

impl FromC<*mut CHandle> for Handles {
    #[inline]
    unsafe fn from_c(at: *mut CHandle, name: &'static str) -> Result<Self> {
        Ok(Self(HandleCell { at, name }))
    }
}

impl Handles {
    /// The first `len`.
    ///
    /// # Safety
    /// The array has that many.
    #[inline]
    pub unsafe fn cells(
        self,
        len: usize,
    ) -> Result<impl ExactSizeIterator<Item = HandleCell> + Clone> {
        let HandleCell { at, name } = self.0;
        check_array(at, len, name)?;
        let stride = if ABI.is_mpich() { 1 } else { 2 };
        Ok((0..len).map(move |index| HandleCell { at: at.wrapping_add(index * stride), name }))
    }

    /// The first in `range` that is not `skipped`, with its index.
    ///
    /// # Safety
    /// The array reaches to the range's end.
    #[inline(always)]
    pub unsafe fn next_other_than(
        self,
        skipped: Handle,
        range: Range<usize>,
    ) -> Result<Option<(usize, HandleCell)>> {
        /// A run of so many is compared at once, in vector registers.
        const RUN: usize = 16;
        let HandleCell { at, name } = self.0;
        check_array(at, range.end, name)?;
        let find = |stride: usize| {
            let cell = |index: usize| HandleCell { at: at.wrapping_add(index * stride), name };
            let is_skipped = |first: usize| {
                (first..first + RUN).fold(true, |all, it| all & (cell(it).get() == skipped))
            };
            let mut first = range.start;
            while first + RUN <= range.end && cell(first).get() == skipped && is_skipped(first) {
                first += RUN;
            }
            (first..range.end).map(|it| (it, cell(it))).find(|it| it.1.get() != skipped)
        };
        Ok(if ABI.is_mpich() { find(1) } else { find(2) })
    }

    /// The objects that the first `len` name.
    pub unsafe fn objects<'a, T: Object>(self, len: usize) -> Result<Vec<&'a T>> {
        fallible::try_collect(self.cells(len)?.map(|cell| cell.object()))
    }
}
