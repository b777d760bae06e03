//! The receiving side of a virtual fabric.

use std::sync::Arc;

use twill_transport::{
    Atomics, Capabilities, Error, Flow, Handoff, Identity, Kind, Link, PeerAddress, ProcessName,
    Registry, SharedSegments, Sink, Transport, WakeSource,
};

use super::{
    Event, Locality, Moment, Network, Packet, Pid, Shared, extra_endpoint::ExtraEndpoint,
    link::VirtualLink,
};

#[derive(Clone)]
pub(crate) struct VirtualTransport {
    pub(crate) network: Shared,
    pub(crate) pid: Pid,
    pub(crate) locality: Locality,
    /// 0 for the first VCI, and otherwise a number that no other has.
    pub(super) vci: u64,
    kind: Kind,
    atomics: Atomics,
}

impl Transport for VirtualTransport {
    fn kind(&self) -> Kind {
        self.kind
    }

    /// Those of the real transport that it stands in for.
    fn capabilities(&self) -> Capabilities {
        let crosses_nodes = self.locality != Locality::Node;
        Capabilities {
            remote_access: self.locality != Locality::Fallback,
            atomics: self.atomics,
            maps_memory: !crosses_nodes,
            crosses_nodes,
            self_only: false,
        }
    }

    fn address(&self) -> Vec<u8> {
        let vci = (self.vci != 0).then_some(self.vci);
        [self.pid as u64].into_iter().chain(vci).flat_map(u64::to_le_bytes).collect()
    }

    fn connect(&mut self, peer: &PeerAddress<'_>) -> Result<Box<dyn Link>, Error> {
        self.connect_from(None, peer)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        self.poll_for(None, sink)
    }

    fn progress_slow(&mut self, _: &mut dyn Sink) -> bool {
        false
    }

    fn arm(&mut self) -> WakeSource {
        self.network.lock().set_woken(self.pid, false);
        WakeSource::default()
    }

    fn disarm(&mut self) {}

    fn forget(&mut self, peer: ProcessName) {
        let mut network = self.network.lock();
        network.cut(self.pid, |sender, wire| {
            let is_here = wire.locality == self.locality && wire.vci == self.vci;
            sender == peer && wire.endpoint().is_none() && is_here
        });
        if let Some(peer) = network.pid_of(peer) {
            network.forget_outages(self, peer);
        }
    }

    fn hand_off(&mut self, peer: ProcessName) -> Option<Handoff> {
        let peer = self.network.lock().pid_of(peer)?;
        self.stop_traffic(peer)
    }

    fn open_separate(&self, identity: Identity) -> Result<Box<dyn Transport>, Error> {
        Ok(Box::new(ExtraEndpoint::open(self.clone(), identity)))
    }

    fn open_vci(&self) -> Result<Box<dyn Transport>, Error> {
        let mut network = self.network.lock();
        let failures = network.conditions.vci_failures;
        if network.happens(failures) {
            return Err(Error::Unusable {
                kind: self.kind,
                reason: "a failure was injected".into(),
            });
        }
        Ok(Box::new(Self { vci: network.next_serial(), ..self.clone() }))
    }

    fn shared_segments(&self) -> Option<Arc<dyn SharedSegments>> {
        self.capabilities().maps_memory.then(|| Arc::new(self.clone()) as _)
    }

    fn registry(&self) -> Option<Arc<dyn Registry>> {
        self.capabilities().remote_access.then(|| Arc::new(self.clone()) as _)
    }
}

impl VirtualTransport {
    pub(crate) fn new(network: Shared, pid: Pid, locality: Locality) -> Self {
        let conditions = network.lock().conditions.clone();
        let (kind, atomics) = match locality {
            Locality::Node => (Kind::Shm, Atomics::None),
            Locality::Cluster => (conditions.kind_between_nodes, conditions.atomics_between_nodes),
            Locality::Fallback => (Kind::Tcp, Atomics::None),
        };
        Self { network, pid, locality, vci: 0, kind, atomics }
    }

    /// Connects this process's main endpoint, or an extra one, to a peer's endpoint of the same
    /// kind.
    pub(super) fn connect_from(
        &self,
        endpoint: Option<ProcessName>,
        peer: &PeerAddress<'_>,
    ) -> Result<Box<dyn Link>, Error> {
        let mut network = self.network.lock();
        let (kind, name) = (self.kind(), peer.identity.name);
        let unreachable =
            |reason: &str| Error::Unreachable { kind, peer: name, reason: reason.into() };
        let to = match peer.address.as_chunks() {
            ([pid], []) if self.vci == 0 => Some((u64::from_le_bytes(*pid) as Pid, 0)),
            ([pid, vci], []) if self.vci != 0 => {
                Some((u64::from_le_bytes(*pid) as Pid, u64::from_le_bytes(*vci)))
            }
            _ => None,
        };
        let (to, vci) = to
            .filter(|&(to, _)| {
                network.hosts.get(to).is_some_and(|it| match endpoint {
                    None => it.identity == peer.identity,
                    Some(_) => it.extra_endpoints.contains(&peer.identity),
                })
            })
            .ok_or_else(|| unreachable("no process with that name and key has its address"))?;
        // An accepting endpoint can always reply over the transport that the connect request came
        // by.
        let mut incoming = network.hosts[self.pid].incoming.iter().map(|&it| &network.wires[it]);
        let answers = endpoint
            .is_some_and(|endpoint| incoming.any(|it| it.endpoints == Some([name, endpoint])));
        let isolation = if answers { 0.0 } else { network.conditions.isolation };
        if self.locality == Locality::Node
            && (network.hosts[to].node != network.hosts[self.pid].node
                || network.happens(isolation))
        {
            return Err(unreachable("the two share no memory"));
        }
        let no_route = network.conditions.no_route;
        if self.locality == Locality::Cluster
            && endpoint.is_none()
            && no_route > 0.0
            && network.happens(no_route)
        {
            return Err(unreachable("there is no route"));
        }
        Ok(Box::new(VirtualLink::new(
            self.clone(),
            &mut network,
            (to, vci),
            endpoint.map(|endpoint| [endpoint, name]),
        )))
    }

    pub(super) fn poll_for(&self, endpoint: Option<ProcessName>, sink: &mut dyn Sink) -> bool {
        let batch = self.network.lock().fabric(self.locality).batch;
        for delivered in 0..batch {
            let mut network = self.network.lock();
            if endpoint.is_none()
                && let Some(peer) = network.next_unreachable(self)
            {
                let (name, error) =
                    (network.hosts[peer].identity.name, self.unreachable(&network, peer));
                drop(network);
                sink.lost(name, error);
                break;
            }
            let Some(moment) = network.next_arrival(self, endpoint) else { return delivered > 0 };
            let lag = network.conditions.first_vci_lag;
            if self.vci == 0 && lag > 0.0 && network.happens(lag) {
                break;
            }
            let (from, packet) = network.take_arrival(self, moment);
            drop(network);
            if packet.lost.is_some() {
                let reason = "the connection broke".into();
                sink.lost(from, Error::Lost { kind: self.kind(), peer: from, reason });
            } else if sink.deliver(from, &packet.header, &packet.payload) == Flow::Pause {
                break;
            }
        }
        true
    }
}

impl Network {
    fn next_arrival(&self, at: &VirtualTransport, endpoint: Option<ProcessName>) -> Option<Moment> {
        let mut due =
            self.hosts[at.pid].inboxes[at.locality as usize].range(..=(self.now, u64::MAX));
        let is_here = |packet: &Packet| {
            let wire = &self.wires[packet.wire];
            // The report of a loss may name a wire that leads away from here.
            wire.endpoint() == endpoint && at.vci == packet.lost.map_or(wire.vci, |_| 0)
        };
        due.find(|(_, packet)| is_here(packet)).map(|(&moment, _)| moment)
    }

    fn take_arrival(&mut self, at: &VirtualTransport, moment: Moment) -> (ProcessName, Packet) {
        let host = &mut self.hosts[at.pid];
        let packet = host.inboxes[at.locality as usize].remove(&moment).expect("it was just found");
        host.depth.merge(packet.depth);
        if let Some(lost) = packet.lost {
            return (self.hosts[lost].identity.name, packet);
        }
        let wire = &mut self.wires[packet.wire];
        let from = wire.from;
        wire.undelivered -= 1;
        if std::mem::take(&mut wire.awaited) {
            self.schedule(self.now, Event::Wake(from));
        }
        self.acknowledge(packet.wire, &packet.header);
        self.deliveries += 1;
        let header = &packet.header;
        for word in [self.now, packet.wire as u64, header.context[1], header.control.into()] {
            self.fingerprint =
                (self.fingerprint.rotate_left(5) ^ word).wrapping_mul(0x0100_0000_01b3);
        }
        (self.wires[packet.wire].sender(&self.hosts), packet)
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use twill_transport::conformance::{CASES, Subject};

    use super::*;
    use crate::{Conditions, Fabric};

    #[test]
    fn the_virtual_transport_keeps_the_contract_of_transports() {
        let fabrics = |locality| [(locality, 1000, 0.0), (locality, 2, 0.5)];
        for (locality, queue, buffering) in
            [Locality::Node, Locality::Cluster].into_iter().flat_map(fabrics)
        {
            // Nothing moves the clock here, so nothing may take time.
            let mut conditions = Conditions::ideal();
            conditions.within_nodes =
                Fabric { latency: 0, queue, buffering, ..conditions.within_nodes };
            conditions.between_nodes = conditions.within_nodes.clone();
            let network = Shared::new(Rng::with_seed(1), conditions);
            let open = move |identity| -> Box<dyn Transport> {
                let pid = network.lock().add_host(identity, 0);
                Box::new(VirtualTransport::new(network.clone(), pid, locality))
            };
            let subject = Subject::new(open);
            // A simulated process sleeps on the scheduler's events, not on a descriptor.
            let sleeps = |name: &str| name.contains("sleep");
            for case in CASES.iter().filter(|case| !sleeps(case.name)) {
                assert_eq!(case.run(&subject), Ok(()), "{}", case.name);
            }
        }
    }
}
