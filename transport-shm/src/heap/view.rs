//! A peer's heap, as it is mapped here.

use std::ptr;

use rustix::mm::{self, Advice, MapFlags, MremapFlags};
use twill_transport::Region;

use super::{CAPACITY, PURPOSE, READ_WRITE};
use crate::whereabouts::Whereabouts;

/// What the kernel maps at once when a read faults. A write that faults maps one page.
const FAULT_AROUND: usize = 64 << 10;

/// It is empty at first, and grows with the heap.
#[derive(Default)]
pub struct View(Option<Region>);

impl View {
    pub fn len(&self) -> usize {
        self.0.map_or(0, |region| region.len)
    }

    /// Maps as much as the heap now holds.
    pub fn extend(&mut self, place: Whereabouts) -> Option<()> {
        let (file, len) = place.open(PURPOSE).filter(|&(_, len)| len <= CAPACITY)?;
        let start = match self.0 {
            // SAFETY: the kernel chooses the address, so no other mapping is replaced.
            None => unsafe {
                mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, 0)
            },
            // SAFETY: this is the whole of our own mapping, and no pointer into it is kept.
            Some(old) => unsafe {
                mm::mremap(old.start.cast(), old.len, len, MremapFlags::MAYMOVE)
            },
        };
        let start = start.ok()?;
        // SAFETY: this only keeps another process's memory out of core dumps.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontDump) };
        self.0 = Some(Region { start: start.cast(), len });
        Some(())
    }

    /// Copies between `here` and as many bytes at `offset`, unless those are not all mapped.
    ///
    /// # Safety
    /// `here` can be read, and written if the copy is not `outward`.
    pub unsafe fn copy(&self, here: Region, offset: usize, outward: bool) -> Option<()> {
        let view =
            self.0.filter(|it| offset.checked_add(here.len).is_some_and(|end| end <= it.len))?;
        // SAFETY: the bytes are inside the view, whose file cannot shrink. The rest is the caller's.
        unsafe {
            let there = view.start.add(offset);
            if outward {
                (0..here.len)
                    .step_by(FAULT_AROUND)
                    .for_each(|at| _ = there.add(at).read_volatile());
                ptr::copy_nonoverlapping(here.start, there, here.len);
            } else {
                ptr::copy_nonoverlapping(there, here.start, here.len);
            }
        }
        Some(())
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: this is the whole of our own mapping, and no pointer into it is kept.
        self.0.inspect(|view| _ = unsafe { mm::munmap(view.start.cast(), view.len) });
    }
}
