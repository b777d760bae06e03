//! Carrying out requests between two queue pairs.

use std::{
    ptr, slice,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use super::{
    Defect, InFlightSend,
    model::{Place, QueuePair, Slot, State},
};
use crate::{
    device::{Gid, GidKind, LinkLayer, PartitionKey, PortState},
    sys::*,
};

/// Why a request did not succeed.
enum Stop {
    /// It will be tried again.
    Later,
    Failed(ibv_wc_status),
}

/// # Safety
/// The segments are readable.
pub unsafe fn gather(segments: &[ibv_sge]) -> Vec<u8> {
    // SAFETY: the caller's promise.
    let bytes = |part: &ibv_sge| unsafe {
        slice::from_raw_parts(part.addr as *const u8, part.length as usize)
    };
    segments.iter().map(bytes).collect::<Vec<_>>().concat()
}

/// # Safety
/// The segments are writable.
unsafe fn scatter(mut data: &[u8], segments: &[ibv_sge]) {
    for segment in segments {
        let (part, rest) = data.split_at(data.len().min(segment.length as usize));
        // SAFETY: the caller's promise.
        unsafe { ptr::copy(part.as_ptr(), segment.addr as *mut u8, part.len()) };
        data = rest;
    }
}

fn total(segments: &[ibv_sge]) -> usize {
    segments.iter().map(|segment| segment.length as usize).sum()
}

impl State {
    pub fn run_all(&mut self) {
        let waiting =
            self.pairs.iter().filter(|(_, pair)| pair.done < pair.freed + pair.slots.len() as u64);
        for number in waiting.map(|(number, _)| *number).collect::<Vec<_>>() {
            self.run(number);
        }
    }

    /// Runs a queue pair's requests in order, until one has to wait.
    pub fn run(&mut self, number: u32) {
        loop {
            let pair = self.pair(number);
            let Some(mut slot) = pair.slots.get((pair.done - pair.freed) as usize).cloned() else {
                return;
            };
            // Counted now, so that it is not run again if it breaks the queue pair.
            pair.done += 1;
            let (queue, done) = (pair.send_completions, pair.done);
            let (state, reliable) = (pair.set.qp_state, pair.reliable);
            if let Some(tamper) = &mut self.tamper
                && matches!(slot.request.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM)
            {
                // SAFETY: the union is one plain word.
                let immediate = unsafe { &mut slot.request.__bindgen_anon_1.imm_data };
                tamper(InFlightSend { is_datagram: !reliable, data: &mut slot.data, immediate });
            }
            let outcome = match (state, reliable) {
                (IBV_QPS_ERR, _) => Err(Stop::Failed(IBV_WC_WR_FLUSH_ERR)),
                (_, true) => self.run_reliable(number, &self.with_defect(number, &slot)),
                (_, false) => self.run_datagram(number, &slot),
            };
            let entry = ibv_wc { wr_id: slot.request.wr_id, qp_num: number, ..Blank::blank() };
            match outcome {
                Ok(()) if slot.request.send_flags & IBV_SEND_SIGNALED == 0 => {}
                Ok(()) if reliable && self.withholds_acknowledgements => {}
                Ok(()) => self.complete(queue, entry, done),
                Err(Stop::Later) => return self.pair(number).done -= 1,
                Err(Stop::Failed(status)) => {
                    self.complete(queue, ibv_wc { status, ..entry }, done);
                    self.break_pair(number, None);
                }
            }
        }
    }

    /// Whether a packet on `route` gets from one queue pair to the port of another.
    fn arrives(&self, from: &QueuePair, route: &ibv_ah_attr, to: &QueuePair) -> bool {
        let key = |pair: &QueuePair| {
            let keys = &self.port(pair.place, pair.set.port_num)?.partition_keys;
            keys.get(usize::from(pair.set.pkey_index)).copied().map(PartitionKey)
        };
        key(from).zip(key(to)).is_some_and(|(a, b)| a.matches(b))
            && self.reaches(from.place, route, to.place, to.set.port_num)
    }

    /// Whether `route` leads to any port.
    pub fn resolves(&self, from: Place, route: &ibv_ah_attr) -> bool {
        let adapters = self
            .hosts
            .iter()
            .enumerate()
            .flat_map(|(host, it)| (0..it.adapters.len()).map(move |adapter| (host, adapter)));
        let mut ports = adapters.flat_map(|place| {
            (1..=self.adapter(place).ports.len() as u8).map(move |port| (place, port))
        });
        ports.any(|(place, port)| self.reaches(from, route, place, port))
    }

    fn reaches(&self, from: Place, route: &ibv_ah_attr, to: Place, port: u8) -> bool {
        let ports = self.port(from, route.port_num).zip(self.port(to, port));
        let Some((here, there)) = ports else { return false };
        let source = here.gids.iter().find(|entry| entry.index == route.grh.sgid_index);
        let destination = Gid::from(route.grh.dgid);
        let by_gid = route.is_global != 0
            && source.is_some_and(|source| {
                let routable =
                    source.kind == GidKind::RoceV2 && !source.gid.ip().is_unicast_link_local();
                there.gids.iter().any(|entry| (entry.gid, entry.kind) == (destination, source.kind))
                    && (!routable || route.grh.hop_limit > 1)
            });
        let addressed = match there.link_layer {
            LinkLayer::Ethernet => by_gid,
            LinkLayer::InfiniBand => {
                route.dlid == there.lid && (by_gid || !there.needs_global_route)
            }
        };
        addressed
            && (here.network, here.link_layer) == (there.network, there.link_layer)
            && [here.state, there.state] == [PortState::Active; 2]
            && !(self.hosts[from.0].crashed || self.hosts[to.0].crashed)
    }

    fn run_datagram(&mut self, number: u32, slot: &Slot) -> Result<(), Stop> {
        let route = self.routes.get(&slot.route).copied();
        _ = self.require(route.is_some(), "an address handle outlives its requests");
        let route = route.ok_or(Stop::Failed(IBV_WC_LOC_QP_OP_ERR))?;
        // SAFETY: a datagram's request holds this view.
        let to = unsafe { slot.request.wr.ud };
        self.datagrams += 1;
        let luck = self
            .datagrams
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(23)
            .wrapping_mul(0x2545_f491_4f6c_dd1d);
        let luck = (luck >> 32) % 100;
        let copies = usize::from(luck >= self.faulty_datagram_percent)
            + usize::from(99 - luck < self.faulty_datagram_percent);
        let taken = self.pairs.get(&to.remote_qpn).is_some_and(|other| {
            !other.reliable
                && other.set.qp_state == IBV_QPS_RTS
                && (other.set.qkey == to.remote_qkey || self.has_defect(Defect::IgnoresQueueKeys))
                && self.arrives(&self.pairs[&number], &route, other)
        });
        let mut arrivals = vec![(to.remote_qpn, slot.clone()); copies * usize::from(taken)];
        match (luck + 50) % 100 < self.faulty_datagram_percent && self.overtaken.is_none() {
            true => self.overtaken = arrivals.pop(),
            false => {
                arrivals.extend(self.overtaken.take().filter(|it| self.pairs.contains_key(&it.0)))
            }
        }
        for (receiver, slot) in arrivals {
            _ = self.receive(receiver, &slot, &[&[0xee; 40], &slot.data[..]].concat());
        }
        Ok(())
    }

    fn run_reliable(&mut self, number: u32, slot: &Slot) -> Result<(), Stop> {
        let here = &self.pairs[&number];
        let (place, set, remote) = (here.place, here.set, here.set.dest_qp_num);
        let there = self.pairs.get(&remote).filter(|there| self.arrives(here, &set.ah_attr, there));
        let there = there.ok_or(Stop::Failed(IBV_WC_RETRY_EXC_ERR))?;
        if self.paused || there.set.qp_state == IBV_QPS_INIT {
            return Err(Stop::Later);
        }
        if !matches!(there.set.qp_state, IBV_QPS_RTR | IBV_QPS_RTS)
            || (there.set.dest_qp_num, there.set.rq_psn) != (number, set.sq_psn)
            || !self.arrives(there, &there.set.ah_attr, here)
        {
            return Err(Stop::Failed(IBV_WC_RETRY_EXC_ERR));
        }
        let mtu =
            |pair: &QueuePair| self.port(pair.place, pair.set.port_num).map(|port| port.mtu.code());
        let fits =
            Some(set.path_mtu) <= mtu(here).min(mtu(there)) && set.path_mtu == there.set.path_mtu;
        let reads_fit = set.max_rd_atomic <= there.set.max_dest_rd_atomic;
        _ = self.require(fits, "both sides use one MTU, within both ports' active ones");
        _ = self.require(reads_fit, "reads in flight are within the other side's limit");

        let opcode = slot.request.opcode;
        if !matches!(opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM) {
            self.access(remote, slot)?;
            if opcode == IBV_WR_RDMA_READ {
                *self.counters(place).read_bytes.entry(set.port_num).or_default() +=
                    total(&slot.segments);
            }
            if opcode != IBV_WR_RDMA_WRITE_WITH_IMM {
                return Ok(());
            }
        }
        let data = if opcode == IBV_WR_RDMA_WRITE_WITH_IMM { &[] } else { &slot.data[..] };
        let received = self.receive(remote, slot, data);
        let rnr_naks = matches!(received, Err(Stop::Later));
        *self.counters(place).sends.entry(set.port_num).or_default() += u64::from(received.is_ok());
        self.counters(place).rnr_naks += u64::from(rnr_naks);
        if rnr_naks && self.has_defect(Defect::DropsWhenNotReady) {
            Ok(())
        } else if rnr_naks && set.rnr_retry < 7 {
            Err(Stop::Failed(IBV_WC_RNR_RETRY_EXC_ERR))
        } else {
            received
        }
    }

    /// Puts `data` in the next receive of queue pair `number`.
    fn receive(&mut self, number: u32, slot: &Slot, data: &[u8]) -> Result<(), Stop> {
        let QueuePair { shared, domain, receive_completions: queue, .. } = *self.pair(number);
        let next = self.receive_queue(shared.unwrap_or(number)).posted.pop_front();
        let (wr_id, segments) = next.ok_or(Stop::Later)?;
        self.reveal_writes(number);
        let mut entry = ibv_wc { wr_id, qp_num: number, opcode: IBV_WC_RECV, ..Blank::blank() };
        let writable = self.allows_all(domain, &segments, IBV_ACCESS_LOCAL_WRITE);
        _ = self.require(writable, "a registration outlives the receives that name it");
        if shared.is_some() && self.has_defect(Defect::MisnamesReceiver) {
            entry.qp_num = 0;
        }
        let fits = data.len() <= total(&segments) || self.has_defect(Defect::CutsLongMessages);
        if !writable || !fits {
            self.complete(queue, ibv_wc { status: IBV_WC_LOC_LEN_ERR, ..entry }, 0);
            self.break_pair(number, None);
            return Err(Stop::Failed(match self.has_defect(Defect::MisreportsOverrun) {
                true => IBV_WC_REM_OP_ERR,
                false => IBV_WC_REM_INV_REQ_ERR,
            }));
        }
        // SAFETY: the segments are registered, and both unions are one plain word.
        unsafe {
            scatter(data, &segments);
            entry.__bindgen_anon_1.imm_data = slot.request.__bindgen_anon_1.imm_data;
        }
        entry.byte_len = data.len().max(slot.data.len()) as u32;
        entry.wc_flags = if slot.request.opcode == IBV_WR_SEND { 0 } else { IBV_WC_WITH_IMM };
        self.complete_as(queue, entry, 0, slot.request.send_flags & IBV_SEND_SOLICITED != 0);
        Ok(())
    }

    /// Lets memory have the writes that came to queue pair `number`.
    pub fn reveal_writes(&mut self, number: u32) {
        for (addr, data) in std::mem::take(&mut self.pair(number).unseen_writes) {
            // SAFETY: it was registered for this, and deregistering reveals it first.
            unsafe { scatter(&data, &[ibv_sge { addr, length: data.len() as u32, lkey: 0 }]) };
        }
    }

    pub fn reveal_all_writes(&mut self) {
        self.pairs
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|it| self.reveal_writes(it));
    }

    /// Reads, writes or updates memory behind queue pair `number`.
    fn access(&mut self, number: u32, slot: &Slot) -> Result<(), Stop> {
        let (opcode, len) = (slot.request.opcode, total(&slot.segments));
        // SAFETY: both views are plain words, and the opcode says which to use.
        let (copy, atomic) = unsafe { (slot.request.wr.rdma, slot.request.wr.atomic) };
        let (needed, key) = match opcode {
            IBV_WR_RDMA_READ => (IBV_ACCESS_REMOTE_READ, copy.rkey),
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => (IBV_ACCESS_REMOTE_WRITE, copy.rkey),
            _ => (IBV_ACCESS_REMOTE_ATOMIC, atomic.rkey),
        };
        let (address, QueuePair { domain, set, .. }) = (copy.remote_addr, &self.pairs[&number]);
        let allowed = set.qp_access_flags & needed != 0
            && (len == 0 || self.allows(*domain, key, address, len as u64, needed))
            && (needed != IBV_ACCESS_REMOTE_ATOMIC || len == 8 && address.is_multiple_of(8));
        if !allowed {
            self.break_pair(number, Some(IBV_EVENT_QP_ACCESS_ERR));
            return Err(Stop::Failed(IBV_WC_REM_ACCESS_ERR));
        }
        if needed != IBV_ACCESS_REMOTE_WRITE && len > 0 {
            self.reveal_writes(number);
        } else if self.delays_writes && len > 0 {
            self.pair(number).unseen_writes.push((address, slot.data.clone()));
            return Ok(());
        }
        let target = [ibv_sge { addr: address, length: len as u32, lkey: key }];
        // SAFETY: the memory on both sides is registered for this.
        unsafe {
            let word = || AtomicU64::from_ptr(address as *mut u64);
            let fetched = match opcode {
                _ if len == 0 => Vec::new(),
                IBV_WR_RDMA_READ => self.flipped(gather(&target)),
                IBV_WR_ATOMIC_FETCH_AND_ADD => {
                    word().fetch_add(atomic.compare_add, SeqCst).to_ne_bytes().into()
                }
                IBV_WR_ATOMIC_CMP_AND_SWP => {
                    let (Ok(old) | Err(old)) =
                        word().compare_exchange(atomic.compare_add, atomic.swap, SeqCst, SeqCst);
                    old.to_ne_bytes().into()
                }
                _ => {
                    scatter(&slot.data, &target);
                    Vec::new()
                }
            };
            scatter(&fetched, &slot.segments);
        }
        Ok(())
    }
}
