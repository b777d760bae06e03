//! Queue pairs and their states.

use std::{ffi::c_int, io};

use super::{
    AccessFlags, CompletionQueue, Gid, Mtu, ProtectionDomain, Raw, SharedReceiveQueue, check,
    context::extended,
};
use crate::sys::{self, Blank};

/// A queue pair's transport type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueuePairType {
    /// Reliable connection (RC). The peer may do what these permissions and a registration's allow.
    Reliable(AccessFlags),
    /// Unreliable datagrams (UD), taken from whoever sends with this queue key.
    Datagram(u32),
}

/// Where a queue pair's receives are posted.
#[derive(Clone)]
pub enum ReceiveQueue {
    /// On a queue of its own, this deep.
    Own(u32),
    /// On a shared queue.
    Shared(SharedReceiveQueue),
}

/// The attributes for ibv_create_qp(3).
#[derive(Clone)]
pub struct QueuePairConfig {
    /// Its kind.
    pub service: QueuePairType,
    /// The number of its port.
    pub port: u8,
    /// The slot of its partition key.
    pub partition: u16,
    /// Where sends complete.
    pub send_completions: CompletionQueue,
    /// Where receives complete.
    pub receive_completions: CompletionQueue,
    /// The slots of the send queue. An unsignalled request keeps one until a later one is polled.
    pub sends: u32,
    /// The receive queue.
    pub receives: ReceiveQueue,
    /// The most segments in a request.
    pub segments: u32,
    /// The bytes that a request can carry inline.
    pub inline: u32,
}

/// The address of another port (`ibv_ah_attr`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    /// The number of the local port.
    pub port: u8,
    /// The other port's LID, on InfiniBand.
    pub lid: u16,
    /// The service level.
    pub service_level: u8,
    /// The global route header, which RoCE always needs.
    pub global: Option<GlobalRoute>,
}

/// The part of a [`Route`] that crosses routers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GlobalRoute {
    /// The other port's GID.
    pub destination: Gid,
    /// The slot of the local GID.
    pub source_index: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// 20 bits from which RoCE v2 makes the UDP source port, or 0 to leave that to the kernel.
    pub flow_label: u32,
}

impl Route {
    fn raw(&self) -> sys::ibv_ah_attr {
        let mut raw = sys::ibv_ah_attr::blank();
        (raw.port_num, raw.dlid, raw.sl) = (self.port, self.lid, self.service_level);
        if let Some(global) = self.global {
            raw.is_global = 1;
            raw.grh.dgid.raw = global.destination.0;
            raw.grh.sgid_index = global.source_index;
            raw.grh.traffic_class = global.traffic_class;
            raw.grh.flow_label = global.flow_label;
            raw.grh.hop_limit = u8::MAX;
        }
        raw
    }
}

/// The attributes that connect a reliable queue pair to another. ibv_modify_qp(3) lists those that
/// each transition requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// The address of the other port.
    pub route: Route,
    /// The smaller of the two ports' MTUs.
    pub mtu: Mtu,
    /// The other queue pair's number.
    pub remote: u32,
    /// The first packet's 24-bit sequence number, in both directions.
    pub initial_psn: u32,
    /// The most reads and atomics in flight, within both devices' limits.
    pub reads_in_flight: u8,
    /// A packet is sent again after 4.096 µs × 2 to this power.
    pub ack_timeout: u8,
    /// How often, at most 7. Soft-RoCE takes 7 for ever.
    pub retries: u8,
    /// How often a send is repeated when no receive is posted. 7 is for ever.
    pub rnr_retries: u8,
}

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueuePairState {
    /// Receives may be posted.
    Init,
    /// It receives.
    ReadyToReceive,
    /// It receives and sends.
    ReadyToSend,
    /// Every request completes as flushed.
    Error,
    /// Any other, by its `ibv_qp_state`.
    Other(u32),
}

/// A send queue and a receive queue. Dropping it discards every request on it.
pub struct QueuePair {
    pub(super) raw: Raw<sys::ibv_qp>,
    /// The same queue pair, if it has the interface of ibv_wr_post(3).
    pub(super) extended: Option<Raw<sys::ibv_qp_ex>>,
    pub(super) post_send: unsafe extern "C" fn(
        *mut sys::ibv_qp,
        *mut sys::ibv_send_wr,
        *mut *mut sys::ibv_send_wr,
    ) -> c_int,
    pub(super) domain: ProtectionDomain,
    config: QueuePairConfig,
    number: u32,
}

impl QueuePair {
    /// Makes a queue pair that takes receives. A datagram one can also send at once.
    pub fn new(domain: &ProtectionDomain, config: QueuePairConfig) -> io::Result<Self> {
        let pair = Self::in_reset(domain, config)?;
        pair.initialise().map(|()| pair)
    }

    /// The first half of [`Self::new`], for a thread that must not be the one to drop it.
    pub fn in_reset(domain: &ProtectionDomain, mut config: QueuePairConfig) -> io::Result<Self> {
        let device = domain.device();
        let is_foreign =
            matches!(&config.receives, ReceiveQueue::Shared(queue) if !queue.device().is(device));
        // A provider would take another's objects for its own.
        let completions = [&config.send_completions, &config.receive_completions];
        if is_foreign || !completions.iter().all(|queue| queue.device().is(device)) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "its queues are of another device",
            ));
        }
        let post_send = device.operations().post_send.ok_or(io::ErrorKind::Unsupported)?;
        let mut wanted = sys::ibv_qp_init_attr::blank();
        (wanted.send_cq, wanted.recv_cq) = (completions[0].raw(), completions[1].raw());
        wanted.qp_type = match config.service {
            QueuePairType::Reliable(_) => sys::IBV_QPT_RC,
            QueuePairType::Datagram(_) => sys::IBV_QPT_UD,
        };
        let sizes = &mut wanted.cap;
        (sizes.max_send_wr, sizes.max_send_sge) = (config.sends, config.segments);
        sizes.max_inline_data = config.inline;
        match &config.receives {
            ReceiveQueue::Own(depth) => {
                (sizes.max_recv_wr, sizes.max_recv_sge) = (*depth, config.segments)
            }
            ReceiveQueue::Shared(queue) => wanted.srq = queue.raw(),
        }
        // SAFETY: the domain and the queues are alive, and the result keeps them so.
        let (raw, extended) = unsafe {
            match create_extended(domain, &mut wanted) {
                Some(made) => made,
                None => (Raw::new((device.api().ibv_create_qp)(domain.raw(), &mut wanted))?, None),
            }
        };
        // SAFETY: it was just made.
        let number = unsafe { (*raw.get()).qp_num };
        config.inline = wanted.cap.max_inline_data;
        Ok(Self { raw, extended, post_send, domain: domain.clone(), config, number })
    }

    /// The number by which peers address it.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The bytes that a request can carry inline, as granted.
    pub fn inline(&self) -> usize {
        self.config.inline as usize
    }

    /// Makes a reliable queue pair ready to receive and to send. On RoCE this waits for the
    /// kernel to find the next hop, for up to a second.
    pub fn connect(&self, path: &Path) -> io::Result<()> {
        self.modify_to_rtr(path)?;
        self.modify_to_rts(path)
    }

    /// The transition from INIT to RTR.
    pub fn modify_to_rtr(&self, path: &Path) -> io::Result<()> {
        /// The code for 0.64 ms.
        const NOT_READY_PAUSE: u8 = 12;
        let mut set = sys::ibv_qp_attr::blank();
        (set.ah_attr, set.path_mtu) = (path.route.raw(), path.mtu.code());
        (set.dest_qp_num, set.rq_psn) = (path.remote, path.initial_psn);
        (set.max_dest_rd_atomic, set.min_rnr_timer) = (path.reads_in_flight, NOT_READY_PAUSE);
        let fields = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        self.enter(sys::IBV_QPS_RTR, set, fields)
    }

    /// The transition from RTR to RTS.
    pub fn modify_to_rts(&self, path: &Path) -> io::Result<()> {
        let mut set = sys::ibv_qp_attr::blank();
        (set.sq_psn, set.max_rd_atomic) = (path.initial_psn, path.reads_in_flight);
        (set.timeout, set.retry_cnt) = (path.ack_timeout, path.retries);
        set.rnr_retry = path.rnr_retries;
        let fields = sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(sys::IBV_QPS_RTS, set, fields)
    }

    /// Queries its state.
    pub fn state(&self) -> io::Result<QueuePairState> {
        let (mut found, mut made) = (sys::ibv_qp_attr::blank(), sys::ibv_qp_init_attr::blank());
        let query = self.domain.device().api().ibv_query_qp;
        // SAFETY: the queue pair is alive.
        check(unsafe { query(self.raw.get(), &mut found, sys::IBV_QP_STATE as c_int, &mut made) })?;
        Ok(match found.qp_state {
            sys::IBV_QPS_INIT => QueuePairState::Init,
            sys::IBV_QPS_RTR => QueuePairState::ReadyToReceive,
            sys::IBV_QPS_RTS => QueuePairState::ReadyToSend,
            sys::IBV_QPS_ERR => QueuePairState::Error,
            other => QueuePairState::Other(other),
        })
    }

    /// Moves it to the error state, in which every request completes as flushed.
    pub fn modify_to_error(&self) -> io::Result<()> {
        self.enter(sys::IBV_QPS_ERR, Blank::blank(), 0)
    }

    /// Drops every request, and brings it back to how it was made. Its number stays.
    pub fn reset(&self) -> io::Result<()> {
        self.enter(sys::IBV_QPS_RESET, Blank::blank(), 0)?;
        self.initialise()
    }

    /// The second half of [`Self::new`].
    pub fn initialise(&self) -> io::Result<()> {
        let mut set = sys::ibv_qp_attr::blank();
        (set.port_num, set.pkey_index) = (self.config.port, self.config.partition);
        let place = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT;
        match self.config.service {
            QueuePairType::Reliable(permissions) => {
                set.qp_access_flags = permissions.0 & !sys::IBV_ACCESS_LOCAL_WRITE;
                self.enter(sys::IBV_QPS_INIT, set, place | sys::IBV_QP_ACCESS_FLAGS)
            }
            QueuePairType::Datagram(key) => {
                set.qkey = key;
                self.enter(sys::IBV_QPS_INIT, set, place | sys::IBV_QP_QKEY)?;
                self.enter(sys::IBV_QPS_RTR, set, 0)?;
                self.enter(sys::IBV_QPS_RTS, set, sys::IBV_QP_SQ_PSN)
            }
        }
    }

    fn enter(&self, state: u32, mut set: sys::ibv_qp_attr, fields: u32) -> io::Result<()> {
        set.qp_state = state;
        let modify = self.domain.device().api().ibv_modify_qp;
        // SAFETY: the queue pair is alive.
        check(unsafe { modify(self.raw.get(), &mut set, (fields | sys::IBV_QP_STATE) as c_int) })
    }
}

/// Makes a queue pair with ibv_create_qp_ex(3), if the provider has all the operations.
///
/// # Safety
/// The queues that `wanted` names are alive.
unsafe fn create_extended(
    domain: &ProtectionDomain,
    wanted: &mut sys::ibv_qp_init_attr,
) -> Option<(Raw<sys::ibv_qp>, Option<Raw<sys::ibv_qp_ex>>)> {
    let device = domain.device();
    let (create, convert) = (extended!(device, create_qp_ex)?, device.api().ibv_qp_to_qp_ex?);
    let mut operations = sys::IBV_QP_EX_WITH_SEND;
    if wanted.qp_type == sys::IBV_QPT_RC {
        operations |= sys::IBV_QP_EX_WITH_SEND_WITH_IMM
            | sys::IBV_QP_EX_WITH_RDMA_WRITE
            | sys::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
            | sys::IBV_QP_EX_WITH_RDMA_READ;
        if device.attributes().atomics {
            operations |=
                sys::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | sys::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP;
        }
    }
    let sys::ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, .. } = *wanted;
    let mut all =
        sys::ibv_qp_init_attr_ex { send_cq, recv_cq, srq, cap, qp_type, ..Blank::blank() };
    all.comp_mask = sys::IBV_QP_INIT_ATTR_PD | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    (all.pd, all.send_ops_flags) = (domain.raw(), operations.into());
    // SAFETY: the domain is alive, and the caller's promise.
    let raw = Raw::new(unsafe { create(device.raw(), &mut all) }).ok()?;
    wanted.cap = all.cap;
    // SAFETY: it was just made.
    let extended = Raw::new(unsafe { convert(raw.get()) }).ok();
    Some((raw, extended))
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the queue pair is alive, and is not used again.
        unsafe { (self.domain.device().api().ibv_destroy_qp)(self.raw.get()) };
    }
}

/// A resolved [`Route`] for datagrams. It must outlive the requests that name it.
pub struct AddressHandle {
    pub(super) raw: Raw<sys::ibv_ah>,
    domain: ProtectionDomain,
}

impl AddressHandle {
    /// Resolves `route`. On RoCE this waits for the kernel to find the next hop.
    pub fn new(domain: &ProtectionDomain, route: &Route) -> io::Result<Self> {
        // SAFETY: the domain is alive.
        let raw = unsafe { (domain.device().api().ibv_create_ah)(domain.raw(), &mut route.raw()) };
        Ok(Self { raw: Raw::new(raw)?, domain: domain.clone() })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is alive, and is not used again.
        unsafe { (self.domain.device().api().ibv_destroy_ah)(self.raw.get()) };
    }
}
