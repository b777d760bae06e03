//! What processes exchange outside the rings.

use bytemuck::{Pod, Zeroable};
use rustix::{io::Result, net::SocketAddrUnix};
use twill_transport::RemoteKey;

/// Changes whenever anything that two processes share does.
pub const VERSION: u32 = 7;

/// All that a peer needs to know of a process.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    pub version: u32,
    /// Nonzero if peers' heavy barriers reach it.
    pub has_membarrier: u32,
    /// The kernel's boot id.
    pub node: [u8; 16],
    /// Random. It names the listening socket.
    pub id: [u8; 16],
    /// Where the process keeps a copy of `id`, or zero if single copy is off.
    pub id_address: u64,
    /// Nonzero if it passes its heap to peers, and maps theirs.
    pub shares_heaps: u64,
}

impl Address {
    /// The name is abstract, so it leaves no file and belongs to one network namespace.
    pub fn socket(&self) -> Result<SocketAddrUnix> {
        let name = format!("twill-{:032x}", u128::from_be_bytes(self.id));
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }
}

/// A decoded [`RemoteKey`].
#[derive(Clone, Copy)]
pub struct RemoteAddress {
    pub address: u64,
    /// Where it is in its owner's heap, if it is there.
    pub offset: Option<u64>,
}

/// A key holds the offset less the address, so that adding to the address moves both.
impl From<RemoteAddress> for RemoteKey {
    fn from(RemoteAddress { address, offset }: RemoteAddress) -> Self {
        let words = offset.map_or([0; 2], |offset| [1, offset.wrapping_sub(address)]);
        Self { address, rkeys: bytemuck::cast(words) }
    }
}

impl From<RemoteKey> for RemoteAddress {
    fn from(RemoteKey { address, rkeys }: RemoteKey) -> Self {
        let [in_heap, shift]: [u64; 2] = bytemuck::cast(rkeys);
        Self { address, offset: (in_heap == 1).then(|| address.wrapping_add(shift)) }
    }
}

/// The first packet of a connection. It carries the ring, and the sender's doorbell and heap.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ConnectRequest {
    pub address: Address,
    /// The sender's name.
    pub name: u64,
    /// The receiver's job key.
    pub key: [u8; 16],
}

/// Every later packet is one of these bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Signal {
    /// The ring is accepted. It carries the receiver's doorbell and heap.
    Accept,
    /// Wakes a sleeping peer.
    Wake,
    /// The hang-up that follows is no failure.
    Disconnect,
    WrongKey,
    OutOfDescriptors,
    CannotMap,
}

impl Signal {
    pub fn parse(packet: &[u8]) -> Option<Self> {
        use Signal::*;
        [Accept, Wake, Disconnect, WrongKey, OutOfDescriptors, CannotMap]
            .into_iter()
            .find(|&signal| packet == [signal as u8])
    }
}

/// The reason for a hang-up without [`Signal::Disconnect`].
pub const DIED: &str = "the process ended without closing it";
