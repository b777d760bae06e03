//! What a process publishes so that others can reach it.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use twill_bootstrap::{Answer, Question};
use twill_transport::{Identity, JobKey, Kind, PeerAddress, ProcessName};

use super::{Protocols, Worker, lock, until};
use crate::{Result, error::fail, group::Address};

/// Raised whenever the endpoint address or the wire format changes, since versions do not interoperate.
const WIRE_VERSION: u64 = 7;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EndpointAddress {
    pub(crate) identity: Identity,
    /// The credit that each sender of the same world starts with.
    pub(crate) credit_per_peer: usize,
    /// Identifies the running kernel, and so the node, across worlds.
    pub(crate) kernel: u64,
    /// Its cache or NUMA domain there, or 0.
    pub(crate) domain: u32,
    pub(crate) addresses: Vec<(Kind, Vec<u8>)>,
}

/// The start of an encoded endpoint address. A kind, a length and an address follow for each transport.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Front {
    version: u64,
    name: u64,
    key: [u8; 16],
    credit_per_peer: u64,
    kernel: u64,
    domain: u64,
}

impl EndpointAddress {
    pub(crate) fn for_transport(&self, kind: Kind) -> Option<PeerAddress<'_>> {
        let (_, address) = self.addresses.iter().find(|(offered, _)| *offered == kind)?;
        Some(PeerAddress { identity: self.identity, address })
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let Identity { name, key } = self.identity;
        let (credit_per_peer, kernel, domain) =
            (self.credit_per_peer as u64, self.kernel, self.domain.into());
        let front = Front {
            version: WIRE_VERSION,
            name: name.bits(),
            key: key.0,
            credit_per_peer,
            kernel,
            domain,
        };
        let mut bytes = bytemuck::bytes_of(&front).to_vec();
        for (kind, address) in &self.addresses {
            let len = u8::try_from(address.len()).expect("an address has at most 128 bytes");
            bytes.extend([*kind as u8, len]);
            bytes.extend(address);
        }
        bytes
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        match Self::parse(bytes) {
            Some(endpoint_address) => Ok(endpoint_address),
            None => fail!(
                Intern,
                "a peer's address is damaged, or comes from another version of Twill; \
                 use the same version on every node"
            ),
        }
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (front, mut rest) = bytes.split_at_checked(size_of::<Front>())?;
        let front: Front = bytemuck::pod_read_unaligned(front);
        let mut addresses = Vec::new();
        while let [kind, len, tail @ ..] = rest {
            let (address, tail) = tail.split_at_checked(usize::from(*len))?;
            addresses.push((*Kind::ALL.get(usize::from(*kind))?, address.to_vec()));
            rest = tail;
        }
        let identity =
            Identity { name: ProcessName::from_bits(front.name), key: JobKey(front.key) };
        let endpoint_address = Self {
            identity,
            credit_per_peer: front.credit_per_peer as usize,
            kernel: front.kernel,
            domain: front.domain as u32,
            addresses,
        };
        (front.version == WIRE_VERSION && rest.is_empty()).then_some(endpoint_address)
    }
}

impl<P: Protocols> Worker<P> {
    /// The endpoint address of `peer`. One of another world comes with the wireup that connects to it.
    pub(crate) async fn endpoint_address_of(&self, peer: Address) -> Result<Arc<EndpointAddress>> {
        let address = self.look_up_endpoint_address(peer).await?;
        if peer.world == 0 && peer != self.me() {
            lock(&self.processes.peer(peer).endpoint_address).get_or_insert(Arc::clone(&address));
        }
        Ok(address)
    }

    /// The same, but it is not kept: it is as large as all else that is kept for a peer.
    pub(crate) async fn look_up_endpoint_address(
        &self,
        peer: Address,
    ) -> Result<Arc<EndpointAddress>> {
        if peer == self.me() {
            return Ok(Arc::new(self.query(&self.poller, |_, it| it.endpoint_address()).await));
        }
        let known = &self.processes.peer(peer).endpoint_address;
        if peer.world == 0 && lock(known).is_none() {
            let endpoint_address = match self.ask(Question::Address(peer.rank)).await? {
                Answer::Address(bytes) => EndpointAddress::decode(&bytes)?,
                Answer::Refused(reason) => {
                    fail!(Other, "rank {} has no address: {reason}", peer.rank)
                }
                other => fail!(Intern, "the launcher answered {other:?} when asked for an address"),
            };
            return Ok(Arc::new(endpoint_address));
        }
        Ok(until(|| lock(known).clone()).await)
    }
}
