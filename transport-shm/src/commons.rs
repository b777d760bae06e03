//! Memory for the collectives of several processes. Where they cannot open it, they use the rings.

use std::{os::fd::OwnedFd, ptr};

use rustix::{
    fs::SealFlags,
    mm::{self, MapFlags, ProtFlags},
};
use twill_transport::{Commons, Invitation, Mapping, Region};

use crate::{sync::heavy_barrier, whereabouts::Whereabouts};

const PURPOSE: &str = "board";

pub struct NodeCommons {
    pub takes_barriers: bool,
}

impl Commons for NodeCommons {
    fn create(&self, len: usize) -> Option<(Box<dyn Mapping>, Invitation)> {
        let (file, place) = Whereabouts::create(PURPOSE, len, SealFlags::GROW)?;
        Some((View::map(file, len)?, Invitation(bytemuck::cast(place))))
    }

    fn join(&self, invitation: Invitation, len: usize) -> Option<Box<dyn Mapping>> {
        let place: Whereabouts = bytemuck::cast(invitation.0);
        let (file, _) = place.open(PURPOSE).filter(|&(_, found)| found == len)?;
        View::map(file, len)
    }

    fn can_interrupt(&self) -> bool {
        self.takes_barriers && heavy_barrier()
    }

    fn interrupt(&self) {
        // It worked for `can_interrupt`, and then the kernel never refuses it.
        let _ = heavy_barrier();
    }
}

struct View {
    region: Region,
    file: Option<OwnedFd>,
}

impl View {
    fn map(file: OwnedFd, len: usize) -> Option<Box<dyn Mapping>> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no other mapping is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0) };
        Some(Box::new(Self { region: Region { start: start.ok()?.cast(), len }, file: Some(file) }))
    }
}

// SAFETY: the file cannot shrink, and only dropping the view unmaps it.
unsafe impl Mapping for View {
    fn region(&self) -> Region {
        self.region
    }

    fn stop_inviting(&mut self) {
        self.file = None;
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: this is the whole of our own mapping, and its user has let go of it.
        let _ = unsafe { mm::munmap(self.region.start.cast(), self.region.len) };
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const COMMONS: NodeCommons = NodeCommons { takes_barriers: false };

    #[test]
    fn a_guest_sees_what_the_maker_writes() {
        let (made, invitation) = COMMONS.create(8192).unwrap();
        let joined = COMMONS.join(invitation, 8192).unwrap();
        // SAFETY: both regions have 8,192 bytes.
        unsafe {
            made.region().start.add(5000).write_volatile(7);
            assert_eq!(joined.region().start.add(5000).read_volatile(), 7);
        }
    }

    #[test]
    fn a_guest_cannot_change_its_length() {
        let (_made, invitation) = COMMONS.create(4096).unwrap();
        let (file, _) = bytemuck::cast::<_, Whereabouts>(invitation.0).open(PURPOSE).unwrap();
        assert!([0, 8192].iter().all(|&len| rustix::fs::ftruncate(&file, len).is_err()));
    }

    #[test]
    fn an_invitation_that_is_wrong_or_withdrawn_is_refused() {
        let (mut made, invitation) = COMMONS.create(4096).unwrap();
        let mut foreign = invitation;
        foreign.0[23] ^= 1;
        assert!(COMMONS.join(foreign, 4096).is_none() && COMMONS.join(invitation, 8192).is_none());
        made.stop_inviting();
        assert!(COMMONS.join(invitation, 4096).is_none());
    }
}
