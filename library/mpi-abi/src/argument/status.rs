//! `MPI_Status`, whose layout differs in the two ABIs.

use twill::{
    datatype::Datatype,
    raw::{ANY_SOURCE, NO_PROCESS, Outcome, Status},
};

use super::{FromC, not_null};
use crate::{
    abi::ABI,
    error::{Result, fail},
};

/// The first `int` of a status.
#[repr(transparent)]
pub struct CStatus(i32);

/// A status that the caller did not ignore.
#[derive(Clone, Copy)]
pub struct StatusCell(*mut i32);

impl<T> FromC<*mut T> for StatusCell {
    unsafe fn from_c(raw: *mut T, name: &'static str) -> Result<Self> {
        if raw.addr() == ABI.STATUS_IGNORE as usize {
            fail!(ERR_ARG, "{name} cannot be MPI_STATUS_IGNORE here");
        }
        Ok(Self(not_null(raw, name)?.as_ptr().cast()))
    }
}

impl StatusCell {
    /// The field at `index`, which is `F_SOURCE`, `F_TAG` or `F_ERROR`.
    ///
    /// # Safety
    /// `index` is below `F_STATUS_SIZE`.
    #[inline]
    pub unsafe fn field(self, index: i32) -> i32 {
        // SAFETY: the caller's terms, and those of `from_c`.
        unsafe { self.0.add(index as usize).read() }
    }

    /// # Safety
    /// As for [`Self::field`].
    #[inline]
    pub unsafe fn set_field(self, index: i32, value: i32) {
        // SAFETY: the caller's terms, and those of `from_c`.
        unsafe { self.0.add(index as usize).write(value) };
    }

    /// Where the hidden fields are: the low half of the length, then its high half above the
    /// mark of a cancellation.
    #[inline]
    fn hidden() -> i32 {
        if ABI.is_mpich() { 0 } else { ABI.F_ERROR + 1 }
    }

    pub fn bytes(self) -> usize {
        // SAFETY: every status has these fields.
        let [low, high] =
            [0, 1].map(|half| unsafe { self.field(Self::hidden() + half) } as u32 as usize);
        high >> 1 << 32 | low
    }

    pub fn cancelled(self) -> bool {
        // SAFETY: every status has these fields.
        (unsafe { self.field(Self::hidden() + 1) }) & 1 == 1
    }

    #[inline]
    pub fn set_hidden(self, bytes: usize, cancelled: bool) {
        // SAFETY: every status has these fields.
        unsafe {
            self.set_field(Self::hidden(), bytes as i32);
            self.set_field(Self::hidden() + 1, (bytes >> 32 << 1) as i32 | i32::from(cancelled));
        }
    }

    /// Fills every field but `MPI_ERROR`.
    #[inline]
    fn set(self, status: &Status) {
        let source = match status.source {
            ANY_SOURCE => ABI.ANY_SOURCE,
            NO_PROCESS => ABI.PROC_NULL,
            source => source as i32,
        };
        // SAFETY: every status has these fields.
        unsafe {
            self.set_field(ABI.F_SOURCE, source);
            self.set_field(ABI.F_TAG, if status.tag < 0 { ABI.ANY_TAG } else { status.tag });
        }
        self.set_hidden(status.bytes, status.cancelled);
    }

    pub fn copy_from(self, other: Self) {
        // SAFETY: every status has these fields.
        (0..ABI.F_STATUS_SIZE)
            .for_each(|index| unsafe { self.set_field(index, other.field(index)) });
    }
}

/// A status that the caller may have ignored.
#[derive(Clone, Copy)]
pub struct StatusOut(Option<StatusCell>);

impl FromC<*mut CStatus> for StatusOut {
    #[inline]
    unsafe fn from_c(raw: *mut CStatus, _: &'static str) -> Result<Self> {
        // SAFETY: the caller's terms.
        Ok(unsafe { Self::new(raw) })
    }
}

impl StatusOut {
    /// # Safety
    /// As for [`FromC::from_c`].
    #[inline(always)]
    pub unsafe fn new(raw: *mut CStatus) -> Self {
        // One ABI ignores with 0 and the other with 1.
        Self((raw.addr() > 1).then_some(StatusCell(raw.cast())))
    }

    /// Fills every field but `MPI_ERROR`.
    #[inline]
    pub fn set(self, status: &Status) {
        self.0.inspect(|cell| cell.set(status));
    }

    /// Fills it from how an operation ended, and gives any error.
    #[inline(always)]
    pub fn report(self, outcome: &Outcome) -> Result {
        self.set_received(&outcome.status);
        outcome.error.as_ref().map_or(Ok(()), |error| Err(error.into()))
    }

    /// Sets it for a message that the call has completed.
    #[inline(always)]
    pub fn set_received(self, status: &Status) {
        self.set(status);
        twill_profile::record::received(status.bytes);
    }

    /// As [`Self::report`], for a receive of `datatype`, which fails if its message ends inside an element.
    #[inline]
    pub fn report_received(self, outcome: &Outcome, datatype: &Datatype) -> Result {
        self.report(outcome)?;
        Ok(datatype.check_whole_elements(outcome.status.bytes)?)
    }

    #[inline]
    pub fn set_error(self, code: i32) {
        // SAFETY: every status has this field.
        self.0.inspect(|cell| unsafe { cell.set_field(ABI.F_ERROR, code) });
    }

    /// Makes it what the standard calls an empty status.
    #[inline]
    pub fn clear(self) {
        self.set(&Status::EMPTY);
        self.set_error(ABI.SUCCESS);
    }

    /// Lets a callback of the program fill the status, or a temporary if it was ignored.
    pub fn lend<T>(self, fill: impl FnOnce(*mut i32) -> T) -> T {
        let mut temporary = [0; 8];
        let cell = self.0.unwrap_or(StatusCell(temporary.as_mut_ptr()));
        cell.set(&Status::EMPTY);
        fill(cell.0)
    }
}

/// An array of statuses, which the caller may have ignored.
#[derive(Clone, Copy)]
pub struct Statuses(StatusOut);

impl FromC<*mut CStatus> for Statuses {
    #[inline]
    unsafe fn from_c(raw: *mut CStatus, name: &'static str) -> Result<Self> {
        // SAFETY: the caller's terms.
        unsafe { StatusOut::from_c(raw, name) }.map(Self)
    }
}

impl From<StatusOut> for Statuses {
    /// An array of one.
    #[inline(always)]
    fn from(status: StatusOut) -> Self {
        Self(status)
    }
}

impl Statuses {
    /// # Safety
    /// The array has a status at `index`.
    #[inline]
    pub unsafe fn at(self, index: usize) -> StatusOut {
        let offset = index * ABI.F_STATUS_SIZE as usize;
        StatusOut(self.0.0.map(|first| StatusCell(first.0.wrapping_add(offset))))
    }
}
