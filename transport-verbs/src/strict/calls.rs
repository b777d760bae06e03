//! The C entry points, which turn pointers into numbers and back.

// Each body relies on one thing: its pointers are live objects of this device, or the caller's
// arguments as the interface describes them.
#![allow(unsafe_op_in_unsafe_fn)]

use std::{
    ffi::{c_int, c_uint, c_void},
    os::fd::AsRawFd,
    ptr, slice,
    sync::{MutexGuard, atomic::Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use super::{Listed, Shared, model::*, objects::FORK_READY};
use crate::sys::*;

/// That of a current library, and that of one which needs `ibv_fork_init`.
pub(crate) static API: Api = Api {
    ibv_is_fork_initialized: Some(fork_unneeded),
    ibv_reg_mr_iova2: Some(reg_mr_iova2),
    ..OLD
};
pub(crate) static OLD_API: Api = OLD;

const OLD: Api = Api {
    // The provider lists the devices, and the whole GID table comes at once.
    ibv_get_device_list: no_list,
    ibv_free_device_list: free_no_list,
    ibv_query_gid: no_gid,
    ibv_open_device: open_device,
    ibv_close_device: close_device,
    ibv_query_device: query_device,
    ibv_query_port: query_port,
    _ibv_query_gid_table: Some(query_gid_table),
    ibv_get_async_event: get_async_event,
    ibv_ack_async_event: ack_async_event,
    ibv_fork_init: fork_init,
    ibv_is_fork_initialized: None,
    ibv_reg_mr_iova2: None,
    // The stand-in under libmlx5 tests the extended interfaces.
    ibv_qp_to_qp_ex: None,
    ibv_query_pkey: query_pkey,
    ibv_alloc_pd: alloc_pd,
    ibv_dealloc_pd: dealloc_pd,
    ibv_reg_mr: reg_mr,
    ibv_dereg_mr: dereg_mr,
    ibv_create_comp_channel: create_channel,
    ibv_destroy_comp_channel: destroy_channel,
    ibv_create_cq: create_cq,
    ibv_destroy_cq: destroy_cq,
    ibv_get_cq_event: get_cq_event,
    ibv_ack_cq_events: ack_cq_events,
    ibv_create_srq: create_srq,
    ibv_destroy_srq: destroy_srq,
    ibv_create_qp: create_qp,
    ibv_modify_qp: modify_qp,
    ibv_query_qp: query_qp,
    ibv_destroy_qp: destroy_qp,
    ibv_create_ah: create_ah,
    ibv_destroy_ah: destroy_ah,
};

/// What a pointer to an `ibv_context` points to.
#[repr(C)]
struct Context {
    raw: ibv_context,
    fabric: Shared,
    place: Place,
    number: u32,
}

unsafe fn enter<'a>(context: *mut ibv_context) -> (MutexGuard<'a, State>, &'a Context) {
    let context = &*context.cast::<Context>();
    (context.fabric.lock(), context)
}

/// Locks the fabric once an object's events are acknowledged, as destroying it waits for that.
unsafe fn enter_to_destroy<'a>(context: *mut ibv_context, number: u32) -> MutexGuard<'a, State> {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        let (state, _) = enter(context);
        if state.owners[&number].unacknowledged == 0 || Instant::now() > deadline {
            return state;
        }
        drop(state);
        thread::yield_now();
    }
}

unsafe fn pointer<T>(made: Outcome<T>) -> *mut T {
    let failed = |errno| {
        *libc::__errno_location() = errno;
        ptr::null_mut()
    };
    made.map_or_else(failed, |object| Box::into_raw(Box::new(object)))
}

unsafe fn free<T>(object: *mut T) -> c_int {
    drop(Box::from_raw(object));
    0
}

fn code(outcome: Outcome<()>) -> c_int {
    outcome.err().unwrap_or(0)
}

extern "C" fn no_list(_: *mut c_int) -> *mut *mut ibv_device {
    ptr::null_mut()
}

extern "C" fn free_no_list(_: *mut *mut ibv_device) {}

extern "C" fn no_gid(_: *mut ibv_context, _: u8, _: c_int, _: *mut ibv_gid) -> c_int {
    libc::EOPNOTSUPP
}

extern "C" fn fork_init() -> c_int {
    FORK_READY.store(true, SeqCst);
    0
}

extern "C" fn fork_unneeded() -> ibv_fork_status {
    IBV_FORK_UNNEEDED
}

unsafe extern "C" fn open_device(device: *mut ibv_device) -> *mut ibv_context {
    let listed = &*device.cast::<Listed>();
    let (mut state, place) = (listed.fabric.lock(), (listed.host, listed.adapter));
    let made = Events::new().and_then(|events| {
        let mut raw = ibv_context { async_fd: events.descriptor.as_raw_fd(), ..Blank::blank() };
        raw.ops.poll_cq = Some(poll_cq);
        raw.ops.req_notify_cq = Some(req_notify_cq);
        raw.ops.post_send = Some(post_send);
        raw.ops.post_recv = Some(post_recv);
        raw.ops.post_srq_recv = Some(post_srq_recv);
        let number = state.create(place, &[], 0)?;
        state.contexts.insert(number, events);
        Ok(Context { raw, fabric: listed.fabric.clone(), place, number })
    });
    pointer(made).cast()
}

unsafe extern "C" fn close_device(context: *mut ibv_context) -> c_int {
    let Context { fabric, number, .. } = *Box::from_raw(context.cast::<Context>());
    let mut state = fabric.lock();
    state.contexts.remove(&number);
    state.destroy(number);
    0
}

unsafe extern "C" fn query_device(context: *mut ibv_context, out: *mut ibv_device_attr) -> c_int {
    let (state, context) = enter(context);
    *out = state.describe_adapter(context.place);
    0
}

unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut _compat_ibv_port_attr,
) -> c_int {
    let (state, context) = enter(context);
    code(state.describe_port(context.place, port).map(|found| *out.cast() = found))
}

unsafe extern "C" fn query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    out: *mut u16,
) -> c_int {
    let (state, context) = enter(context);
    let key = state.port(context.place, port).and_then(|it| it.partition_keys.get(index as usize));
    code(key.map(|key| *out = key.to_be()).ok_or(libc::EINVAL))
}

unsafe extern "C" fn query_gid_table(
    context: *mut ibv_context,
    out: *mut ibv_gid_entry,
    capacity: usize,
    _: u32,
    _: usize,
) -> isize {
    let (state, context) = enter(context);
    let table = state.gid_table(context.place);
    let out = slice::from_raw_parts_mut(out, capacity).get_mut(..table.len());
    out.map(|out| out.copy_from_slice(&table))
        .map_or(-libc::EINVAL as isize, |()| table.len() as isize)
}

/// The queue pair that an event is about, if any.
unsafe fn subject(event: &ibv_async_event) -> Option<*mut ibv_qp> {
    matches!(event.event_type, IBV_EVENT_QP_ACCESS_ERR | IBV_EVENT_QP_LAST_WQE_REACHED)
        .then(|| event.element.qp)
}

fn count_event(state: &mut State, number: u32, change: i32) {
    let owner = state.owners.get_mut(&number).expect("a live object");
    owner.unacknowledged = owner.unacknowledged.wrapping_add_signed(change);
}

fn take_event<T>(events: &mut Events<T>) -> Result<T, bool> {
    events.pop().ok_or_else(|| events.would_block().unwrap_or(true))
}

fn no_event(state: &mut State, would_block: bool) -> c_int {
    _ = state.require(!would_block, "an empty event queue is read only without blocking");
    -1
}

unsafe extern "C" fn get_async_event(
    context: *mut ibv_context,
    out: *mut ibv_async_event,
) -> c_int {
    let (mut state, context) = enter(context);
    match take_event(state.contexts.get_mut(&context.number).expect("a live context")) {
        Ok(event) => *out = event,
        Err(would_block) => return no_event(&mut state, would_block),
    }
    subject(&*out).inspect(|pair| count_event(&mut state, (**pair).qp_num, 1));
    0
}

unsafe extern "C" fn ack_async_event(event: *mut ibv_async_event) {
    if let Some(pair) = subject(&*event) {
        count_event(&mut enter((*pair).context).0, (*pair).qp_num, -1);
    }
}

unsafe extern "C" fn alloc_pd(raw: *mut ibv_context) -> *mut ibv_pd {
    let (mut state, context) = enter(raw);
    pointer(
        state
            .create(context.place, &[context.number], 0)
            .map(|handle| ibv_pd { context: raw, handle }),
    )
}

unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    enter((*pd).context).0.destroy((*pd).handle);
    free(pd)
}

unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    let (mut state, context) = enter((*pd).context);
    let region = MemoryRegion {
        domain: (*pd).handle,
        start: addr as u64,
        len: length as u64,
        access: access as u32,
    };
    let made = |key| ibv_mr {
        context: (*pd).context,
        pd,
        addr,
        length,
        handle: key,
        lkey: key,
        rkey: key,
    };
    pointer(state.register(context.place, region).map(made))
}

unsafe extern "C" fn reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    _: u64,
    access: c_uint,
) -> *mut ibv_mr {
    reg_mr(pd, addr, length, access as c_int)
}

unsafe extern "C" fn dereg_mr(mr: *mut ibv_mr) -> c_int {
    let (mut state, context) = enter((*mr).context);
    state.deregister(context.place, (*mr).handle);
    free(mr)
}

unsafe extern "C" fn create_channel(raw: *mut ibv_context) -> *mut ibv_comp_channel {
    let (mut state, context) = enter(raw);
    pointer(Events::new().and_then(|events| {
        let (number, fd) =
            (state.create(context.place, &[context.number], 0)?, events.descriptor.as_raw_fd());
        state.channels.insert(fd, (number, events));
        Ok(ibv_comp_channel { context: raw, fd, refcnt: 0 })
    }))
}

unsafe extern "C" fn destroy_channel(channel: *mut ibv_comp_channel) -> c_int {
    let (mut state, _) = enter((*channel).context);
    let (number, _) = state.channels.remove(&(*channel).fd).expect("a live channel");
    state.destroy(number);
    free(channel)
}

unsafe extern "C" fn create_cq(
    raw: *mut ibv_context,
    cqe: c_int,
    _: *mut c_void,
    channel: *mut ibv_comp_channel,
    _: c_int,
) -> *mut ibv_cq {
    let (mut state, context) = enter(raw);
    let (capacity, parent) = (cqe as usize, state.channels[&(*channel).fd].0);
    let fits = (1..=state.adapter(context.place).completions as usize).contains(&capacity);
    let number = state
        .require(fits, "a completion queue is within the device's limit")
        .and_then(|()| state.create(context.place, &[parent], 64 * capacity));
    let cq = pointer(number.map(|handle| ibv_cq { context: raw, handle, cqe, ..Blank::blank() }));
    if let Ok(number) = number {
        let queue = CompletionQueue {
            raw: cq,
            channel: (*channel).fd,
            capacity,
            armed: None,
            entries: [].into(),
        };
        state.completion_queues.insert(number, queue);
    }
    cq
}

unsafe extern "C" fn destroy_cq(cq: *mut ibv_cq) -> c_int {
    let number = (*cq).handle;
    let mut state = enter_to_destroy((*cq).context, number);
    state.completion_queues.remove(&number);
    state.channels.values_mut().for_each(|(_, events)| events.retain(|queue| *queue != number));
    state.destroy(number);
    free(cq)
}

unsafe extern "C" fn get_cq_event(
    channel: *mut ibv_comp_channel,
    out: *mut *mut ibv_cq,
    _: *mut *mut c_void,
) -> c_int {
    let (mut state, _) = enter((*channel).context);
    match take_event(&mut state.channels.get_mut(&(*channel).fd).expect("a live channel").1) {
        Ok(number) => *out = state.completion_queues[&number].raw,
        Err(would_block) => return no_event(&mut state, would_block),
    }
    count_event(&mut state, (**out).handle, 1);
    0
}

unsafe extern "C" fn ack_cq_events(cq: *mut ibv_cq, count: c_uint) {
    count_event(&mut enter((*cq).context).0, (*cq).handle, -(count as i32));
}

unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, capacity: c_int, out: *mut ibv_wc) -> c_int {
    let (mut state, _) = enter((*cq).context);
    let out = slice::from_raw_parts_mut(out, capacity as usize).iter_mut();
    out.map_while(|slot| state.poll((*cq).handle).map(|entry| *slot = entry)).count() as c_int
}

unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, only_solicited: c_int) -> c_int {
    let (mut state, _) = enter((*cq).context);
    code(
        state
            .completion_queues
            .get_mut(&(*cq).handle)
            .map(|queue| queue.armed = Some(only_solicited != 0 && queue.armed != Some(false)))
            .ok_or(libc::EINVAL),
    )
}

unsafe extern "C" fn create_srq(pd: *mut ibv_pd, wanted: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    let (mut state, context) = enter((*pd).context);
    let (domain, depth) = ((*pd).handle, (*wanted).attr.max_wr as usize);
    let fits = (1..=state.adapter(context.place).shared_receives as usize).contains(&depth);
    pointer(state.require(fits, "a shared receive queue is within the device's limit").and_then(
        |()| {
            let handle = state.create(context.place, &[domain], 32 * depth)?;
            state.shared_queues.insert(handle, ReceiveQueue { domain, depth, posted: [].into() });
            Ok(ibv_srq { context: (*pd).context, handle, ..Blank::blank() })
        },
    ))
}

unsafe extern "C" fn destroy_srq(srq: *mut ibv_srq) -> c_int {
    let (mut state, _) = enter((*srq).context);
    state.shared_queues.remove(&(*srq).handle);
    state.destroy((*srq).handle);
    free(srq)
}

unsafe extern "C" fn create_qp(pd: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    let ((mut state, context), wanted) = (enter((*pd).context), &*wanted);
    let (domain, shared) = ((*pd).handle, wanted.srq.as_ref().map(|srq| srq.handle));
    let queues = [(*wanted.send_cq).handle, (*wanted.recv_cq).handle];
    let has_type = wanted.qp_type == IBV_QPT_UD || state.adapter(context.place).reads_in_flight > 0;
    _ = state
        .require(has_type, "a reliable queue pair is requested only from a device that has them");
    let number = state.admit_pair(
        context.place,
        &wanted.cap,
        &[domain, queues[0], queues[1], shared.unwrap_or(0)],
    );
    let raw =
        pointer(number.map(|qp_num| ibv_qp { context: (*pd).context, qp_num, ..Blank::blank() }));
    let Ok(number) = number else { return raw };
    let pair = QueuePair {
        raw,
        place: context.place,
        domain,
        reliable: wanted.qp_type == IBV_QPT_RC,
        sizes: wanted.cap,
        set: Blank::blank(),
        send_completions: queues[0],
        receive_completions: queues[1],
        shared,
        receives: ReceiveQueue {
            domain,
            depth: wanted.cap.max_recv_wr as usize,
            posted: [].into(),
        },
        slots: [].into(),
        freed: 0,
        done: 0,
        unseen_writes: Vec::new(),
    };
    state.pairs.insert(number, pair);
    raw
}

unsafe extern "C" fn modify_qp(qp: *mut ibv_qp, set: *mut ibv_qp_attr, fields: c_int) -> c_int {
    code(enter((*qp).context).0.modify((*qp).qp_num, &*set, fields as u32))
}

unsafe extern "C" fn query_qp(
    qp: *mut ibv_qp,
    out: *mut ibv_qp_attr,
    _: c_int,
    _: *mut ibv_qp_init_attr,
) -> c_int {
    *out = enter((*qp).context).0.pair((*qp).qp_num).set;
    0
}

unsafe extern "C" fn destroy_qp(qp: *mut ibv_qp) -> c_int {
    enter_to_destroy((*qp).context, (*qp).qp_num).destroy_pair((*qp).qp_num);
    free(qp)
}

unsafe extern "C" fn create_ah(pd: *mut ibv_pd, route: *mut ibv_ah_attr) -> *mut ibv_ah {
    let (mut state, context) = enter((*pd).context);
    if state.stalls_addresses && !state.resolves(context.place, &*route) {
        state.stalled_addresses += 1;
        drop(state);
        let deadline = Instant::now() + Duration::from_secs(120);
        while context.fabric.lock().stalls_addresses && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        return pointer(Err(libc::ETIMEDOUT));
    }
    pointer(state.check_route(context.place, &*route).and_then(|()| {
        let handle = state.create(context.place, &[(*pd).handle], 0)?;
        state.routes.insert(handle, *route);
        Ok(ibv_ah { context: (*pd).context, pd, handle })
    }))
}

unsafe extern "C" fn destroy_ah(ah: *mut ibv_ah) -> c_int {
    let (mut state, _) = enter((*ah).context);
    state.routes.remove(&(*ah).handle);
    state.destroy((*ah).handle);
    free(ah)
}

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    _: *mut *mut ibv_send_wr,
) -> c_int {
    let (mut state, context) = enter((*qp).context);
    state.counters(context.place).doorbells += u64::from(state.pairs[&(*qp).qp_num].reliable);
    code(std::iter::successors(first.as_ref(), |request| request.next.as_ref()).try_for_each(
        |request| {
            state.post_send(
                (*qp).qp_num,
                request,
                slice::from_raw_parts(request.sg_list, request.num_sge as usize),
            )
        },
    ))
}

unsafe fn post_receives(context: *mut ibv_context, number: u32, first: *mut ibv_recv_wr) -> c_int {
    let (mut state, _) = enter(context);
    let posted = std::iter::successors(first.as_ref(), |request| request.next.as_ref())
        .try_for_each(|request| {
            state.post_receive(
                number,
                request.wr_id,
                slice::from_raw_parts(request.sg_list, request.num_sge as usize),
            )
        });
    state.run_all();
    code(posted)
}

unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    _: *mut *mut ibv_recv_wr,
) -> c_int {
    post_receives((*qp).context, (*qp).qp_num, first)
}

unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    _: *mut *mut ibv_recv_wr,
) -> c_int {
    post_receives((*srq).context, (*srq).handle, first)
}
