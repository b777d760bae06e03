//! Whether shared memory reaches every rank of a world, so that it needs no network.
//!
//! Ranks on one node may still be in different network namespaces, or lack shared memory. Each
//! that has it binds an abstract socket before the launcher's fence, and looks for the others'
//! afterwards. The first to find them all binds one more, which spares the rest the search.

use std::{fmt::Display, os::fd::OwnedFd};

use rustix::{
    io::Result,
    net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType},
    process::geteuid,
};
use twill_transport::{ProcessName, WorldName};

/// Names that others can find while this lives. Nothing can be sent to them.
pub(super) struct Presence {
    world: WorldName,
    sockets: Vec<OwnedFd>,
}

fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
}

fn address(user: u32, world: WorldName, rank: impl Display) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("twill-rank-{user}-{world}-{rank}").as_bytes())
}

fn bind(address: &SocketAddrUnix) -> Result<OwnedFd> {
    let socket = socket()?;
    net::shutdown(&socket, Shutdown::Read)?;
    net::bind(&socket, address)?;
    Ok(socket)
}

impl Presence {
    pub(super) fn announce(name: ProcessName) -> Result<Self> {
        let socket = bind(&address(geteuid().as_raw(), name.world(), name.rank())?)?;
        Ok(Self { world: name.world(), sockets: vec![socket] })
    }

    /// Whether all `size` ranks of the world have announced themselves here, as this user.
    pub(super) fn finds_all(&mut self, size: u32) -> bool {
        let (world, user) = (self.world, geteuid().as_raw());
        let (Ok(socket), Ok(all)) = (socket(), address(user, world, "all")) else { return false };
        if net::connect(&socket, &all).is_ok() {
            return true;
        }
        let found =
            (0..size).try_for_each(|rank| net::connect(&socket, &address(user, world, rank)?));
        self.sockets.extend(found.and_then(|()| bind(&all)));
        found.is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_found_only_once_all_are_there_and_then_searched_for_no_more() {
        let world = WorldName::random().unwrap();
        let announce = |rank| Presence::announce(ProcessName::new(world, rank)).unwrap();
        let (mut first, mut second) = (announce(0), announce(1));
        assert!(!first.finds_all(3) && !second.finds_all(3));
        let third = announce(2);
        assert!(first.finds_all(3));
        drop(third);
        assert!(second.finds_all(3));
    }
}
