//! The rules for queue pairs: their creation, their states, and what may be posted on them.

use super::{
    Defect,
    model::{Outcome, Place, QueuePair, ReceiveQueue, Slot, State},
    wire::gather,
};
use crate::sys::*;

impl State {
    /// Numbers a queue pair on these domain, completion queues and shared queue, if it fits.
    pub fn admit_pair(
        &mut self,
        place: Place,
        sizes: &ibv_qp_cap,
        parents: &[u32],
    ) -> Outcome<u32> {
        let spec = self.adapter(place);
        // No query reports this limit, so trying is no violation.
        if sizes.max_inline_data > spec.inline {
            return Err(libc::EINVAL);
        }
        if self.pairs.values().filter(|pair| pair.place == place).count() >= spec.queue_pairs {
            return Err(libc::ENOMEM);
        }
        let fits = sizes.max_send_wr.max(sizes.max_recv_wr) <= spec.queue_depth
            && sizes.max_send_sge.max(sizes.max_recv_sge) <= 2;
        self.require(fits, "a queue pair is within the device's limits")?;
        let number = self.create(place, parents, 4096 + 256 * sizes.max_send_wr as usize)?;
        self.counters(place).queue_pairs += 1;
        Ok(number)
    }

    pub fn destroy_pair(&mut self, number: u32) {
        self.purge(number);
        self.reveal_writes(number);
        let QueuePair { raw, place, .. } = self.pairs.remove(&number).expect("a live queue pair");
        for events in self.contexts.values_mut() {
            // SAFETY: every event was made with the whole union set.
            events.retain(|event| unsafe { event.element.qp } != raw);
        }
        self.counters(place).queue_pairs -= 1;
        self.destroy(number);
        self.run_all();
    }

    /// Forgets a queue pair's requests and, as some providers do, its completions.
    fn purge(&mut self, number: u32) {
        let pair = self.pair(number);
        (pair.freed, pair.done) = (0, 0);
        pair.slots.clear();
        pair.receives.posted.clear();
        for queue in self.completion_queues.values_mut() {
            queue.entries.retain(|(entry, _)| entry.qp_num != number);
        }
    }

    pub fn modify(&mut self, number: u32, new: &ibv_qp_attr, fields: u32) -> Outcome<()> {
        let QueuePair { place, reliable, set: old, .. } = *self.pair(number);
        let needed = match (old.qp_state, new.qp_state, reliable) {
            (_, IBV_QPS_RESET | IBV_QPS_ERR, _) => 0,
            (IBV_QPS_RESET, IBV_QPS_INIT, true) => {
                IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS
            }
            (IBV_QPS_RESET, IBV_QPS_INIT, false) => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
            (IBV_QPS_INIT, IBV_QPS_RTR, true) => {
                let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
                path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER
            }
            (IBV_QPS_INIT, IBV_QPS_RTR, false) => 0,
            (IBV_QPS_RTR, IBV_QPS_RTS, true) => {
                let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
                retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC
            }
            (IBV_QPS_RTR, IBV_QPS_RTS, false) => IBV_QP_SQ_PSN,
            _ if self.has_defect(Defect::SkipsStates) => return Ok(()),
            _ => return self.require(false, "a queue pair goes through its states in order"),
        };
        self.require(
            fields == needed | IBV_QP_STATE,
            "a change of state sets exactly its attributes",
        )?;
        let (mut set, reads) =
            (ibv_qp_attr { qp_state: new.qp_state, ..old }, self.adapter(place).reads_in_flight);
        match (new.qp_state, reliable) {
            (IBV_QPS_RESET, _) => self.purge(number),
            (IBV_QPS_ERR, _) => self.break_pair(number, None),
            (IBV_QPS_INIT, _) => {
                self.require(
                    new.qkey < 1 << 31,
                    "a queue key with its top bit set needs privileges",
                )?;
                (set.port_num, set.qkey, set.qp_access_flags, set.pkey_index) =
                    (new.port_num, new.qkey, new.qp_access_flags, new.pkey_index);
            }
            (IBV_QPS_RTR, true) => {
                self.check_route(place, &new.ah_attr)?;
                self.require(
                    new.ah_attr.port_num == set.port_num,
                    "a route starts at its own port",
                )?;
                self.require(new.min_rnr_timer != 0, "RNR timer 0 is 655 ms, not none")?;
                self.require(
                    new.max_dest_rd_atomic <= reads,
                    "reads in flight are within the device's limit",
                )?;
                (set.ah_attr, set.path_mtu, set.dest_qp_num) =
                    (new.ah_attr, new.path_mtu, new.dest_qp_num);
                (set.rq_psn, set.max_dest_rd_atomic) = (new.rq_psn, new.max_dest_rd_atomic);
            }
            (IBV_QPS_RTS, true) => {
                self.require((1..32).contains(&new.timeout), "timeout 0 waits for ever")?;
                self.require(new.sq_psn < 1 << 24, "a sequence number has 24 bits")?;
                self.require(
                    new.max_rd_atomic <= reads,
                    "reads in flight are within the device's limit",
                )?;
                (set.sq_psn, set.max_rd_atomic, set.rnr_retry) =
                    (new.sq_psn, new.max_rd_atomic, new.rnr_retry);
            }
            _ => {}
        }
        self.pair(number).set = set;
        self.run_all();
        Ok(())
    }

    /// # Safety
    /// Inline segments are readable, and a datagram's address handle is alive.
    pub unsafe fn post_send(
        &mut self,
        number: u32,
        request: &ibv_send_wr,
        segments: &[ibv_sge],
    ) -> Outcome<()> {
        let pair = self.pair(number);
        let QueuePair { place, domain, reliable, sizes, set, .. } = *pair;
        let has_slot = pair.slots.len() < sizes.max_send_wr as usize;
        self.require(has_slot, "a send queue never overflows").map_err(|_| libc::ENOMEM)?;
        self.require(
            matches!(set.qp_state, IBV_QPS_RTS | IBV_QPS_ERR),
            "only a ready queue pair sends",
        )?;
        let len: u64 = segments.iter().map(|segment| u64::from(segment.length)).sum();
        let port = self.port(place, set.port_num).ok_or(libc::EINVAL)?;
        let longest = if reliable { port.max_message.into() } else { port.mtu.bytes() as u64 };
        self.require(
            len <= longest,
            "a message is within max_msg_sz, and a datagram within the MTU",
        )?;
        self.require(
            segments.len() <= sizes.max_send_sge as usize,
            "segments are within the limit",
        )?;
        self.require(
            segments.iter().all(|segment| segment.length > 0),
            "a segment of 0 bytes means 2 GiB",
        )?;
        let carries = request.opcode <= IBV_WR_SEND_WITH_IMM;
        if request.send_flags & IBV_SEND_INLINE != 0 {
            self.require(carries, "only sends and writes go inline")?;
            self.require(
                len <= sizes.max_inline_data.into(),
                "inline data is within what was granted",
            )?;
        } else {
            let access = if carries { 0 } else { IBV_ACCESS_LOCAL_WRITE };
            self.require(
                self.allows_all(domain, segments, access),
                "local memory is registered for its use",
            )?;
        }
        // SAFETY: the caller's promise, and other segments are registered.
        let (data, route) = unsafe {
            (
                if carries { gather(segments) } else { Vec::new() },
                if reliable { 0 } else { (*request.wr.ud.ah).handle },
            )
        };
        let counters = self.counters(place);
        if reliable {
            counters.requests += 1;
            counters.signalled += u64::from(request.send_flags & IBV_SEND_SIGNALED != 0);
            counters.inline += u64::from(request.send_flags & IBV_SEND_INLINE != 0);
        } else {
            *counters.datagrams.entry(set.port_num).or_default() += 1;
        }
        self.pair(number).slots.push_back(Slot {
            request: *request,
            segments: segments.into(),
            data,
            route,
        });
        self.run(number);
        Ok(())
    }

    /// Posts on a queue pair's own queue, or on a shared one.
    pub fn post_receive(&mut self, number: u32, id: u64, segments: &[ibv_sge]) -> Outcome<()> {
        let state = self.pairs.get(&number).map(|pair| pair.set.qp_state);
        self.require(state != Some(IBV_QPS_RESET), "receives are posted from INIT on")?;
        let queue = self.receive_queue(number);
        let (domain, has_slot) = (queue.domain, queue.posted.len() < queue.depth);
        self.require(has_slot, "a receive queue never overflows").map_err(|_| libc::ENOMEM)?;
        let writable = self.allows_all(domain, segments, IBV_ACCESS_LOCAL_WRITE);
        self.require(writable, "a receive's memory is registered for local write")?;
        self.receive_queue(number).posted.push_back((id, segments.into()));
        if state == Some(IBV_QPS_ERR) {
            self.flush_receives(number);
        }
        Ok(())
    }

    pub fn receive_queue(&mut self, number: u32) -> &mut ReceiveQueue {
        match self.pairs.get_mut(&number) {
            Some(pair) => &mut pair.receives,
            None => self.shared_queues.get_mut(&number).expect("a live shared receive queue"),
        }
    }

    /// Puts a queue pair in the error state, and reports that with `event`.
    pub fn break_pair(&mut self, number: u32, event: Option<ibv_event_type>) {
        let pair = self.pair(number);
        if std::mem::replace(&mut pair.set.qp_state, IBV_QPS_ERR) == IBV_QPS_ERR {
            return;
        }
        let (raw, domain, drained) =
            (pair.raw, pair.domain, pair.shared.map(|_| IBV_EVENT_QP_LAST_WQE_REACHED));
        let context = self.owners[&domain].parents[0];
        for event_type in event.into_iter().chain(drained) {
            let element = ibv_async_event__bindgen_ty_1 { qp: raw };
            self.contexts
                .get_mut(&context)
                .expect("a live context")
                .push(ibv_async_event { element, event_type });
        }
        self.flush_receives(number);
        self.run(number);
    }

    fn flush_receives(&mut self, number: u32) {
        let queue = self.pair(number).receive_completions;
        while let Some((wr_id, _)) = self.pair(number).receives.posted.pop_front() {
            self.complete(
                queue,
                ibv_wc { wr_id, qp_num: number, status: IBV_WC_WR_FLUSH_ERR, ..Blank::blank() },
                0,
            );
        }
    }
}
