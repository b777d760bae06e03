//! Connecting to a peer on first use.

use std::sync::Arc;

use twill_transport::{Capabilities, Kind, Registry};

use super::{Engine, Evidence, PacketType, Pt2pt, credit, endpoint::Connection};
use crate::{
    Buffer, Result,
    error::fail,
    group::Address,
    worker::{EndpointAddress, EndpointId, VciPoller},
};

/// The memory registry of an open transport.
pub(crate) struct TransportRegistry {
    pub(crate) kind: Kind,
    pub(crate) capabilities: Capabilities,
    pub(crate) registry: Arc<dyn Registry>,
}

impl Engine {
    /// Creates a link for the endpoint of `peer`, or else marks the peer as failed.
    #[cold]
    pub(crate) fn connect(&self, peer: Address) {
        let (engine, world_ref) = (self.shared(), self.processes.world_ref_of(peer));
        self.spawn_detached(async move {
            let _world_ref = world_ref;
            if let Err(error) = engine.link_up(peer).await {
                engine.peer_ended(peer, Evidence::Unreachable(error));
            }
        });
    }

    async fn link_up(&self, peer: Address) -> Result<()> {
        let endpoint_address = self.look_up_endpoint_address(peer).await?;
        let connection = self
            .query(&self.poller, move |engine, poller| {
                connect(engine, poller, peer.into(), &endpoint_address)
            })
            .await?;
        self.with_endpoint(peer, move |engine, it| it.connected(engine, connection));
        Ok(())
    }

    /// As [`Self::connect`], on any VCI, given the peer's `address` there.
    pub(super) fn connect_to(&self, id: EndpointId, address: EndpointAddress) {
        self.with_vci(id.vci(), move |engine, poller| {
            match connect(engine, poller, id, &address) {
                Ok(link) => engine.with_endpoint(id, |engine, it| it.connected(engine, link)),
                Err(error) => engine.peer_ended(id.peer(), Evidence::Unreachable(error)),
            }
        });
    }

    /// Sends an idle `peer` a packet that it ignores, so that the link fails if the peer has gone.
    pub(crate) fn probe_link(&self, peer: Address) {
        if self.acquire(&self.processes.peer(peer).endpoint).is_quiet() {
            self.send_packet(peer, PacketType::Probe.control(0, [0; 2]));
            // A closed link may accept a packet, and report the error only when it is advanced.
            self.with_endpoint(peer, |engine, endpoint| endpoint.schedule(engine));
        }
    }

    /// The transport that carries messages to `peer`. Connects if necessary.
    pub async fn transport_to(&self, peer: Address) -> Result<Kind> {
        self.with_endpoint(peer, |engine, endpoint| endpoint.schedule(engine));
        self.query_until(&self.processes.peer(peer).endpoint, |_, endpoint| endpoint.transport())
            .await
    }

    /// Lets transports cache the registration of `buffer` while the result lives.
    ///
    /// # Safety
    /// The buffer keeps its pages that long.
    pub unsafe fn cache_registration(&self, buffer: &Buffer) -> Vec<Box<dyn Send + Sync>> {
        let Some(region) = buffer.region() else { return Vec::new() };
        let registries = self.block_on(self.registries());
        // SAFETY: the caller's promise.
        registries
            .iter()
            .filter_map(|it| unsafe { it.registry.cache_registrations(region) })
            .collect()
    }

    /// The transports that have remote memory access, in order of preference.
    pub(crate) async fn registries(&self) -> Vec<TransportRegistry> {
        self.query(&self.poller, |_, poller| {
            let registries = poller.transports.iter().filter_map(|open| {
                let (kind, capabilities) = (open.transport.kind(), open.capabilities);
                Some(TransportRegistry { kind, capabilities, registry: open.registry.clone()? })
            });
            registries.collect()
        })
        .await
    }
}

/// Connects by the first transport that reaches the peer of `id`, after any that has handed it off.
fn connect(
    engine: &Engine,
    poller: &mut VciPoller<Pt2pt>,
    id: EndpointId,
    address: &EndpointAddress,
) -> Result<Connection> {
    let (name, mut reasons) = (address.identity.name, Vec::new());
    let (left, cause) = poller.routes.handed_off.get(id.peer()).unzip();
    reasons.extend(cause);
    // Why a network between the two nodes was passed over.
    let mut passed_over = None;
    for open in poller.transports.iter_mut().filter(|it| Some(it.transport.kind()) > left) {
        let kind = open.transport.kind();
        match address.for_transport(kind).map(|address| open.transport.connect(&address)) {
            Some(Ok(link)) => {
                open.is_active = true;
                let (limits, registry) = (link.limits(), open.registry.clone());
                let credit = credit::floor(id, address.credit_per_peer);
                tracing::debug!(peer = %name, transport = %kind, ?limits, credit, skipped = ?reasons, "connecting");
                passed_over.inspect(|cause| engine.warn_of_fallback(cause, kind));
                let connection = Connection::new(link, kind, registry, credit);
                return Ok(match engine.protocols.counters.get() {
                    Some(counters) => counters.watch(id, connection),
                    None => connection,
                });
            }
            // Its error would not help the user.
            Some(Err(_)) if open.capabilities.self_only => {}
            Some(Err(error @ twill_transport::Error::Unreachable { .. })) => {
                reasons.push(error.to_string());
                if open.capabilities.crosses_nodes && engine.is_on_another_node(address) {
                    passed_over = Some(error);
                }
            }
            Some(Err(error)) => {
                return Err(poller.routes.handed_off.explain(id.peer(), error.into()));
            }
            None => reasons.push(format!("it does not have {kind}")),
        }
    }
    reasons.push("see TWILL_TRANSPORTS".into());
    fail!(ProcFailed, "no transport reaches {name}: {}", reasons.join("; "))
}
