//! What a transport shares with its links.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use rustix::{event::epoll, io::Result, rand};
use twill_transport::{
    Identity,
    settings::{SHM_SINGLE_COPY, Settings},
};

use crate::{
    attach,
    bell::Bell,
    descriptors::with_room,
    segment::Segment,
    sync::register_for_barriers,
    wire::{Address, VERSION},
};

/// Names a descriptor in the epoll set. None is used twice.
pub type Token = u64;

pub struct Local {
    pub identity: Identity,
    pub address: Address,
    pub bell_file: OwnedFd,
    pub epoll: OwnedFd,
    /// The links that still have to say hello.
    dialling: AtomicUsize,
    /// What peers' probes read.
    _id: Box<[u8; 16]>,
}

impl Local {
    pub fn new(identity: Identity, settings: &Settings) -> Result<(Self, Segment<Bell>)> {
        let mut id = Box::new([0; 16]);
        rand::getrandom(&mut *id, rand::GetRandomFlags::empty())?;
        let mut address = Address {
            version: VERSION,
            takes_barriers: register_for_barriers().into(),
            node: boot_id()?,
            id: *id,
            id_address: 0,
        };
        if settings.get(&SHM_SINGLE_COPY).unwrap_or(true) {
            attach::admit_peers();
            address.id_address = id.as_ptr().expose_provenance() as u64;
        }
        let (bell, bell_file) = Segment::create()?;
        let epoll = with_room(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        Ok((Self { identity, address, bell_file, epoll, dialling: 0.into(), _id: id }, bell))
    }

    pub fn watch(&self, source: impl AsFd, token: Token) -> Result<()> {
        epoll::add(&self.epoll, source, epoll::EventData::new_u64(token), epoll::EventFlags::IN)
    }

    /// Closing is not enough while a link or a forked child holds the descriptor.
    pub fn unwatch(&self, source: impl AsFd) {
        let _ = epoll::delete(&self.epoll, source);
    }

    pub fn begin_dialling(&self) {
        self.dialling.fetch_add(1, Relaxed);
    }

    pub fn end_dialling(&self) {
        self.dialling.fetch_sub(1, Relaxed);
    }

    pub fn is_dialling(&self) -> bool {
        self.dialling.load(Relaxed) > 0
    }
}

/// Zeros where `/proc` is missing, so that only an attempt to connect tells.
fn boot_id() -> Result<[u8; 16]> {
    let text = with_room(|| match std::fs::read_to_string("/proc/sys/kernel/random/boot_id") {
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => Err(rustix::io::Errno::MFILE),
        text => Ok(text.unwrap_or_default()),
    })?;
    Ok(u128::from_str_radix(&text.trim().replace('-', ""), 16).unwrap_or(0).to_be_bytes())
}
