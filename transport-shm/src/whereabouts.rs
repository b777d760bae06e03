//! A memfd that other processes open through `/proc`.
//!
//! The kernel lets only the maker's own user do that, and it does not work between containers.

use std::os::fd::{AsRawFd, OwnedFd};

use bytemuck::{Pod, Zeroable};
use rustix::{
    fs::{self, MemfdFlags, Mode, OFlags, SealFlags},
    rand::{GetRandomFlags, getrandom},
};

use twill_transport::descriptors;

/// All that another process needs to open it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Whereabouts {
    pid: u32,
    descriptor: i32,
    /// Part of the memfd's name, since the pid may mean another process where it is read.
    nonce: [u8; 16],
}

impl Whereabouts {
    /// Makes a file of `len` zeros that never shrinks, and has `seals` besides. It can be opened
    /// while it is held.
    pub fn create(purpose: &str, len: usize, seals: SealFlags) -> Option<(OwnedFd, Self)> {
        let mut place = Self { pid: std::process::id(), ..Self::zeroed() };
        getrandom(&mut place.nonce, GetRandomFlags::empty()).ok()?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = descriptors::open(|| fs::memfd_create(place.name(purpose), flags)).ok()?;
        fs::ftruncate(&file, len as u64).ok()?;
        fs::fcntl_add_seals(&file, seals | SealFlags::SHRINK | SealFlags::SEAL).ok()?;
        place.descriptor = file.as_raw_fd();
        Some((file, place))
    }

    /// Gives the file and its length. One that could shrink is refused: touching it might fault.
    pub fn open(&self, purpose: &str) -> Option<(OwnedFd, usize)> {
        let path = format!("/proc/{}/fd/{}", self.pid, self.descriptor);
        let expected = format!("/memfd:{} (deleted)", self.name(purpose));
        if fs::readlink(&path, Vec::new()).ok()?.as_bytes() != expected.as_bytes() {
            return None;
        }
        let file =
            descriptors::open(|| fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()))
                .ok()?;
        let len = fs::fstat(&file).ok()?.st_size.try_into().ok()?;
        fs::fcntl_get_seals(&file).ok()?.contains(SealFlags::SHRINK).then_some((file, len))
    }

    fn name(&self, purpose: &str) -> String {
        format!("twill-{purpose}-{:032x}", u128::from_ne_bytes(self.nonce))
    }
}
