//! The rules for memory, routes and completion queues.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::model::{MemoryRegion, Outcome, Place, State};
use crate::{
    device::LinkLayer,
    sys::{self, Blank},
};

/// Whether `ibv_fork_init` was called, as on a kernel that needs it.
pub static FORK_READY: AtomicBool = AtomicBool::new(false);

impl State {
    pub fn describe_adapter(&self, place: Place) -> sys::ibv_device_attr {
        let spec = self.adapter(place);
        sys::ibv_device_attr {
            phys_port_cnt: spec.ports.len() as u8,
            max_qp_wr: spec.queue_depth as i32,
            max_sge: 2,
            max_cqe: spec.completions as i32,
            max_mr: spec.registrations as i32,
            max_qp: spec.queue_pairs as i32,
            max_srq: (spec.shared_receives > 0).into(),
            max_srq_wr: spec.shared_receives as i32,
            max_qp_rd_atom: spec.reads_in_flight.into(),
            max_qp_init_rd_atom: spec.reads_in_flight.into(),
            atomic_cap: if spec.atomics { sys::IBV_ATOMIC_HCA } else { sys::IBV_ATOMIC_NONE },
            ..Blank::blank()
        }
    }

    pub fn describe_port(&self, place: Place, number: u8) -> Outcome<sys::ibv_port_attr> {
        let spec = self.port(place, number).ok_or(libc::EINVAL)?;
        Ok(sys::ibv_port_attr {
            state: sys::IBV_PORT_DOWN + spec.state as u32,
            max_mtu: sys::IBV_MTU_4096,
            active_mtu: spec.mtu.code(),
            gid_tbl_len: 32,
            pkey_tbl_len: spec.partition_keys.len() as u16,
            max_msg_sz: spec.max_message,
            lid: spec.lid,
            link_layer: sys::IBV_LINK_LAYER_INFINIBAND as u8 + spec.link_layer as u8,
            flags: spec.needs_global_route.into(),
            ..Blank::blank()
        })
    }

    pub fn gid_table(&self, place: Place) -> Vec<sys::ibv_gid_entry> {
        let ports = self.adapter(place).ports.iter().zip(1..);
        let entries =
            ports.flat_map(|(port, number)| port.gids.iter().map(move |entry| (entry, number)));
        entries
            .map(|(entry, port_num)| sys::ibv_gid_entry {
                gid: sys::ibv_gid { raw: entry.gid.0 },
                gid_index: entry.index.into(),
                port_num,
                gid_type: entry.kind as u32,
                ndev_ifindex: 0,
            })
            .collect()
    }

    pub fn register(&mut self, place: Place, region: MemoryRegion) -> Outcome<u32> {
        let is_fork_safe = FORK_READY.load(SeqCst) || !self.adapter(place).needs_fork_init;
        self.require(is_fork_safe, "ibv_fork_init precedes every registration")?;
        self.require(region.len > 0, "a registration is not empty")?;
        let changes =
            region.access & (sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_REMOTE_ATOMIC) != 0;
        let writable = region.access & sys::IBV_ACCESS_LOCAL_WRITE != 0;
        self.require(writable || !changes, "remote write needs local write")?;
        let supported =
            self.adapter(place).atomics || region.access & sys::IBV_ACCESS_REMOTE_ATOMIC == 0;
        self.require(supported, "atomic access is requested only from a device with atomics")?;
        let held = self.regions.keys().filter(|key| self.owners[key].place == place).count();
        if held == self.adapter(place).registrations {
            return Err(libc::ENOMEM);
        }
        let key = self.create(place, &[region.domain], region.len as usize)?;
        let counters = self.counters(place);
        counters.registrations += 1;
        counters.registrations_made += 1;
        counters.relaxed_registrations_made +=
            usize::from(region.access & sys::IBV_ACCESS_RELAXED_ORDERING != 0);
        counters.registered_bytes += region.len as usize;
        self.regions.insert(key, region);
        Ok(key)
    }

    pub fn deregister(&mut self, place: Place, key: u32) {
        let mut slots =
            self.pairs.values().flat_map(|pair| &pair.slots).filter(|slot| !slot.is_inline());
        let in_use = slots.any(|slot| slot.segments.iter().any(|segment| segment.lkey == key));
        _ = self.require(!in_use, "a registration outlives the requests that name it");
        self.reveal_all_writes();
        let len = self.regions.remove(&key).map_or(0, |region| region.len);
        self.counters(place).registrations -= 1;
        self.counters(place).registered_bytes -= len as usize;
        self.destroy(key);
    }

    pub fn check_route(&mut self, place: Place, route: &sys::ibv_ah_attr) -> Outcome<()> {
        let port = self.port(place, route.port_num).ok_or(libc::EINVAL)?;
        let (global, ethernet) = (route.is_global != 0, port.link_layer == LinkLayer::Ethernet);
        let needs_global = ethernet || port.needs_global_route;
        let source = port.gids.iter().any(|entry| entry.index == route.grh.sgid_index);
        self.require(global || !needs_global, "a global route is given where the port needs one")?;
        self.require(!global || source, "the source GID is a filled slot")?;
        self.require(ethernet || route.dlid != 0, "an InfiniBand port is reached by LID")?;
        self.counters(place).classes.push((route.sl, route.grh.traffic_class));
        Ok(())
    }

    /// Takes a completion, which frees the slots of its request and of those before it.
    pub fn poll(&mut self, queue: u32) -> Option<sys::ibv_wc> {
        let (entry, frees) = self.completion_queues.get_mut(&queue)?.entries.pop_front()?;
        while let Some(pair) = self.pairs.get_mut(&entry.qp_num).filter(|pair| pair.freed < frees) {
            pair.freed += 1;
            let (domain, slot) = (pair.domain, pair.slots.pop_front()?);
            if !slot.is_inline()
                && !slot.data.is_empty()
                && self.allows_all(domain, &slot.segments, 0)
            {
                // SAFETY: the segments are registered.
                let unchanged = unsafe { super::wire::gather(&slot.segments) } == slot.data;
                _ = self.require(unchanged, "a buffer is left alone until a completion frees it");
            }
        }
        Some(entry)
    }
}
