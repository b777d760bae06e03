//! Contiguous copies of array sections, for collectives and packing.

use std::{ffi::c_void, mem, slice, sync::Mutex};

use twill::raw::{Request, fallible};

use super::section::Section;
use crate::{
    argument::{FromC, HandleCell, StatusOut},
    error::Result,
    handle::Handle,
    lock,
    objects::{CompoundRequest, MpiRequest, Object, Stage},
};

/// A section and its copy.
pub struct Staged {
    section: Section,
    /// In units that align any element.
    copy: Vec<u128>,
    /// What the copy of an output held before the operation. Only what differs from it is copied
    /// out, since the program may meanwhile change the elements that the operation does not cover.
    before: Option<Vec<u8>>,
}

// SAFETY: the program lends the section to the operation, which any thread may complete.
unsafe impl Send for Staged {}

impl Staged {
    pub unsafe fn new(section: Section, is_output: bool) -> Result<Self> {
        let copy = fallible::zeroed(section.len().div_ceil(size_of::<u128>()))?;
        let before = is_output.then(|| fallible::zeroed(section.len())).transpose()?;
        let mut staged = Self { section, copy, before };
        staged.copy_in();
        Ok(staged)
    }

    pub fn start(&mut self) -> *mut c_void {
        self.copy.as_mut_ptr().cast()
    }

    /// No operation is using the copy.
    unsafe fn copy_in(&mut self) {
        let copy = slice::from_raw_parts_mut(self.start().cast::<u8>(), self.section.len());
        for (index, run) in copy.chunks_mut(self.section.run).enumerate() {
            let from = self.section.base.offset(self.section.offset(index * run.len()));
            run.copy_from_slice(slice::from_raw_parts(from, run.len()));
        }
        if let Some(before) = &mut self.before {
            before.copy_from_slice(copy);
        }
    }

    /// The operation has ended. A second call writes nothing.
    pub unsafe fn copy_out(&mut self) {
        let copy = slice::from_raw_parts(self.start().cast::<u8>(), self.section.len());
        let Some(before) = &mut self.before else { return };
        let runs = copy.chunks(self.section.run).zip(before.chunks_mut(self.section.run));
        for (index, (run, before)) in runs.enumerate().filter(|(_, (run, before))| run != before) {
            let to = self.section.base.offset(self.section.offset(index * run.len()));
            for (at, (&byte, before)) in run.iter().zip(before).enumerate() {
                if mem::replace(before, byte) != byte {
                    *to.add(at) = byte;
                }
            }
        }
    }
}

/// A request that owns the request `inner` and the copies that it uses.
pub fn request(owner: Handle, inner: Handle, staged: Vec<Staged>) -> Result<Handle> {
    MpiRequest::compound(owner, StagedRequest { inner, staged: Mutex::new(staged) })
}

/// The program has no handle for `inner`, so only these methods use or free it.
struct StagedRequest {
    inner: Handle,
    staged: Mutex<Vec<Staged>>,
}

impl StagedRequest {
    /// Runs `call` on the inner request, and returns whether that is still there.
    fn with_inner(&self, call: impl FnOnce(HandleCell) -> Result) -> Result<bool> {
        let mut wide = self.inner.widened();
        // SAFETY: it has the size of either ABI's handle, and outlives the cell.
        let cell = unsafe { HandleCell::from_c((&raw mut wide).cast(), "request") }?;
        call(cell).map(|()| cell.get() == self.inner)
    }
}

impl CompoundRequest for StagedRequest {
    fn stage(&self) -> Stage {
        // SAFETY: this owns the request.
        unsafe { MpiRequest::stage(self.inner, "request") }.unwrap_or(Stage::Inactive)
    }

    fn inspect(&self, inspect: &mut dyn FnMut(&Request)) {
        // SAFETY: this owns the request.
        unsafe { MpiRequest::find(self.inner) }.inspect(|it| it.inspect(inspect));
    }

    fn report(&self, status: StatusOut) -> Result {
        // SAFETY: this owns the request, which is complete.
        unsafe {
            lock(&self.staged).iter_mut().for_each(|it| it.copy_out());
            MpiRequest::report(self.inner, status)
        }
    }

    fn finish(&self) -> Result<bool> {
        self.with_inner(|cell| {
            // SAFETY: this owns the request. Its error has been reported.
            let _ = unsafe {
                MpiRequest::wait(cell, StatusOut::new(std::ptr::null_mut()), &mut || false)
            };
            Ok(())
        })
    }

    fn cancel(&self) -> Result {
        // SAFETY: this owns the request.
        self.with_inner(|cell| unsafe { MpiRequest::cancel(cell) }).map(drop)
    }

    fn start(&self) -> Result {
        if self.stage() == Stage::Inactive {
            // SAFETY: no operation is active, and the sections last as long as the request.
            lock(&self.staged).iter_mut().for_each(|it| unsafe { it.copy_in() });
        }
        // SAFETY: this owns the request.
        self.with_inner(|cell| unsafe { MpiRequest::start(cell) }).map(drop)
    }

    fn free(&self) -> Result<bool> {
        if self.stage() == Stage::Running {
            // Freeing an active collective is erroneous, but it runs on, so its copies must stay.
            mem::forget(mem::take(&mut *lock(&self.staged)));
        }
        // SAFETY: this owns the request.
        self.with_inner(|cell| unsafe { MpiRequest::free(cell) }).map(|_| false)
    }
}
