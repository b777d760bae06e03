//! Memory for the collectives of several processes: a sealed memfd that they open through `/proc`.
//!
//! The kernel lets only the maker's own user do that. Where it cannot be done, as between
//! containers, collectives use the rings.

use std::{
    os::fd::{AsRawFd, OwnedFd},
    ptr,
};

use bytemuck::{Pod, Zeroable};
use rustix::{
    fs::{self, MemfdFlags, Mode, OFlags, SealFlags},
    mm::{self, MapFlags, ProtFlags},
    rand::{GetRandomFlags, getrandom},
};
use twill_transport::{Commons, Invitation, Mapping, Region};

use crate::{descriptors::with_room, sync::heavy_barrier};

pub struct NodeCommons {
    pub takes_barriers: bool,
}

/// The contents of an invitation.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Whereabouts {
    pid: u32,
    descriptor: i32,
    /// Part of the memfd's name, since the pid may mean another process where it is read.
    nonce: [u8; 16],
}

impl Whereabouts {
    fn name(&self) -> String {
        format!("twill-board-{:032x}", u128::from_ne_bytes(self.nonce))
    }
}

impl Commons for NodeCommons {
    fn create(&self, len: usize) -> Option<(Box<dyn Mapping>, Invitation)> {
        let mut place = Whereabouts { pid: std::process::id(), ..Whereabouts::zeroed() };
        getrandom(&mut place.nonce, GetRandomFlags::empty()).ok()?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = with_room(|| fs::memfd_create(place.name(), flags)).ok()?;
        fs::ftruncate(&file, len as u64).ok()?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).ok()?;
        place.descriptor = file.as_raw_fd();
        Some((View::map(file, len)?, Invitation(bytemuck::cast(place))))
    }

    fn join(&self, invitation: Invitation, len: usize) -> Option<Box<dyn Mapping>> {
        let place: Whereabouts = bytemuck::cast(invitation.0);
        let path = format!("/proc/{}/fd/{}", place.pid, place.descriptor);
        let expected = format!("/memfd:{} (deleted)", place.name());
        if fs::readlink(&path, Vec::new()).ok()?.as_bytes() != expected.as_bytes() {
            return None;
        }
        let file =
            with_room(|| fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())).ok()?;
        let sealed = fs::fcntl_get_seals(&file).ok()?.contains(SealFlags::SHRINK);
        if !sealed || fs::fstat(&file).ok()?.st_size != len as i64 {
            return None;
        }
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
    fn an_invitation_that_is_wrong_or_withdrawn_is_refused() {
        let (mut made, invitation) = COMMONS.create(4096).unwrap();
        let mut foreign = invitation;
        foreign.0[23] ^= 1;
        assert!(COMMONS.join(foreign, 4096).is_none() && COMMONS.join(invitation, 8192).is_none());
        made.stop_inviting();
        assert!(COMMONS.join(invitation, 4096).is_none());
    }
}
