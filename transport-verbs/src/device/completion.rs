//! Completion queues, and sleeping on them.

use std::{
    ffi::c_int,
    fmt, io,
    os::fd::{AsFd, BorrowedFd},
    ptr,
    sync::Arc,
};

use super::{Device, Raw, check, context::extended, never_block};
use crate::sys::{self, Blank};

/// A descriptor that becomes readable when one of its queues, once armed, gets a completion.
#[derive(Clone)]
pub struct CompletionChannel(Arc<OwnedChannel>);

struct OwnedChannel {
    raw: Raw<sys::ibv_comp_channel>,
    device: Device,
}

impl CompletionChannel {
    /// Makes a channel on `device`.
    pub fn new(device: &Device) -> io::Result<Self> {
        // SAFETY: the context is open.
        let raw = Raw::new(unsafe { (device.api().ibv_create_comp_channel)(device.raw()) })?;
        let channel = Self(Arc::new(OwnedChannel { raw, device: device.clone() }));
        never_block(channel.as_fd())?;
        Ok(channel)
    }

    /// Takes and acknowledges the pending events (ibv_get_cq_event(3)), and returns their number.
    pub fn drain(&self) -> usize {
        let (api, mut count) = (self.0.device.api(), 0);
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and a queue lives until its events are acknowledged.
        unsafe {
            while (api.ibv_get_cq_event)(self.0.raw.get(), &mut queue, &mut context) == 0 {
                (api.ibv_ack_cq_events)(queue, 1);
                count += 1;
            }
        }
        count
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.0.raw.get()).fd) }
    }
}

impl Drop for OwnedChannel {
    fn drop(&mut self) {
        // SAFETY: every queue on the channel held it, and so is gone.
        unsafe { (self.device.api().ibv_destroy_comp_channel)(self.raw.get()) };
    }
}

/// A completion queue. After an overrun it cannot be used (ibv_poll_cq(3)).
#[derive(Clone)]
pub struct CompletionQueue {
    owned: Arc<OwnedQueue>,
    /// The same queue, if it has the interface of ibv_create_cq_ex(3).
    extended: Option<Raw<sys::ibv_cq_ex>>,
}

struct OwnedQueue {
    raw: Raw<sys::ibv_cq>,
    poll: unsafe extern "C" fn(*mut sys::ibv_cq, c_int, *mut sys::ibv_wc) -> c_int,
    channel: CompletionChannel,
}

impl CompletionQueue {
    /// Makes a queue of at least `entries` that notifies on `channel`.
    pub fn new(channel: &CompletionChannel, entries: u32) -> io::Result<Self> {
        let OwnedChannel { raw: notify, device } = &*channel.0;
        let create = device.api().ibv_create_cq;
        // SAFETY: the context and the channel are alive.
        let raw =
            unsafe { create(device.raw(), entries as c_int, ptr::null_mut(), notify.get(), 0) };
        Self::own(channel, Raw::new(raw)?, None)
    }

    /// As [`Self::new`], without the provider's lock. If it is `for_messages`, short ones may come
    /// inside their completions.
    ///
    /// # Safety
    /// One thread at a time polls it, arms it, or resets or drops one of its queue pairs.
    pub unsafe fn single_threaded(
        channel: &CompletionChannel,
        entries: u32,
        for_messages: bool,
    ) -> io::Result<Self> {
        let OwnedChannel { raw: notify, device } = &*channel.0;
        let mut wanted = sys::ibv_cq_init_attr_ex {
            cqe: entries,
            channel: notify.get(),
            wc_flags: (sys::IBV_WC_EX_WITH_BYTE_LEN | sys::IBV_WC_EX_WITH_QP_NUM).into(),
            comp_mask: sys::IBV_CQ_INIT_ATTR_MASK_FLAGS,
            flags: sys::IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
            ..Blank::blank()
        };
        // SAFETY: the context and the channel are alive.
        let raw = unsafe {
            let wide = device
                .wide_queues()
                .filter(|_| for_messages)
                .map(|it| it.create(device.raw(), &mut wanted));
            wide.and_then(|raw| Raw::new(raw).ok()).or_else(|| {
                Raw::new(extended!(device, create_cq_ex)?(device.raw(), &mut wanted)).ok()
            })
        };
        match raw {
            Some(raw) => Self::own(channel, Raw(raw.0.cast()), Some(raw)),
            None => Self::new(channel, entries),
        }
    }

    fn own(
        channel: &CompletionChannel,
        raw: Raw<sys::ibv_cq>,
        extended: Option<Raw<sys::ibv_cq_ex>>,
    ) -> io::Result<Self> {
        let poll = channel.0.device.operations().poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        Ok(Self { owned: Arc::new(OwnedQueue { raw, poll, channel: channel.clone() }), extended })
    }

    /// Takes the next completion. A queue that cannot be polled gives an error.
    #[inline(always)]
    pub fn next(&self) -> io::Result<Option<WorkCompletion>> {
        let Some(queue) = self.extended.as_ref().map(Raw::get) else { return self.next_plain() };
        // Not `next_poll`: Soft-RoCE's skips a completion before rdma-core 59.
        // SAFETY: the queue is alive, and has the functions for the fields that it was made with.
        unsafe {
            let mut attributes = sys::ibv_poll_cq_attr { comp_mask: 0 };
            match (*queue).start_poll.unwrap_unchecked()(queue, &mut attributes) {
                0 => {}
                libc::ENOENT => return Ok(None),
                _ => return Err(io::Error::from_raw_os_error(libc::EIO)),
            }
            let (id, status) = ((*queue).wr_id, (*queue).status);
            let queue_pair = (*queue).read_qp_num.unwrap_unchecked()(queue);
            let detail = match status {
                sys::IBV_WC_SUCCESS => (*queue).read_byte_len,
                _ => (*queue).read_vendor_err,
            };
            let detail = detail.unwrap_unchecked()(queue);
            (*queue).end_poll.unwrap_unchecked()(queue);
            Ok(Some(WorkCompletion { id, queue_pair, status, detail }))
        }
    }

    #[inline(never)]
    fn next_plain(&self) -> io::Result<Option<WorkCompletion>> {
        let mut one = [Completion::default()];
        Ok((self.poll(&mut one)? == 1).then(|| {
            let sys::ibv_wc { wr_id: id, qp_num: queue_pair, status, .. } = one[0].0;
            let failed = status != sys::IBV_WC_SUCCESS;
            let detail = if failed { one[0].0.vendor_err } else { one[0].0.byte_len };
            WorkCompletion { id, queue_pair, status, detail }
        }))
    }

    /// The entries that it holds, as granted.
    pub fn capacity(&self) -> u32 {
        // SAFETY: the queue is alive.
        unsafe { (*self.raw()).cqe as u32 }
    }

    /// Moves completions to the front of `into`, and counts them.
    #[inline]
    pub fn poll(&self, into: &mut [Completion]) -> io::Result<usize> {
        let most = into.len().min(c_int::MAX as usize) as c_int;
        // SAFETY: the queue is alive, and a `Completion` is an `ibv_wc`.
        let count = unsafe { (self.owned.poll)(self.raw(), most, into.as_mut_ptr().cast()) };
        usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(libc::EIO))
    }

    /// Requests one event, at the next completion (ibv_req_notify_cq(3)). Poll afterwards for
    /// earlier completions.
    pub fn arm(&self) -> io::Result<()> {
        self.request_event(false)
    }

    /// As [`Self::arm`], for the next receive of a solicited send, or the next failure.
    pub fn arm_for_solicited(&self) -> io::Result<()> {
        self.request_event(true)
    }

    fn request_event(&self, solicited_only: bool) -> io::Result<()> {
        let notify = self.device().operations().req_notify_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue is alive.
        check(unsafe { notify(self.raw(), solicited_only.into()) })
    }

    pub(super) fn device(&self) -> &Device {
        &self.owned.channel.0.device
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.owned.raw.get()
    }
}

impl Drop for OwnedQueue {
    fn drop(&mut self) {
        // SAFETY: every queue pair on the queue held it, and so is gone.
        unsafe { (self.channel.0.device.api().ibv_destroy_cq)(self.raw.get()) };
    }
}

/// The part of a [`Completion`] that the transport needs.
#[derive(Clone, Copy, Debug)]
pub struct WorkCompletion {
    /// The request's id.
    pub id: u64,
    /// The number of the local queue pair.
    pub queue_pair: u32,
    status: sys::ibv_wc_status,
    /// The length, or after a failure the vendor's code.
    detail: u32,
}

impl WorkCompletion {
    /// The bytes that a receive took, or why the request failed.
    #[inline]
    pub fn outcome(&self) -> Result<usize, CompletionError> {
        match self.status {
            sys::IBV_WC_SUCCESS => Ok(self.detail as usize),
            status => Err(CompletionError { status, vendor_code: self.detail }),
        }
    }
}

/// A work completion. It shows only the fields that ibv_poll_cq(3) says are valid for its status.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Completion(sys::ibv_wc);

/// The fields of a successful completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    /// The bytes that a receive took. A datagram's count includes 40 for the route header.
    pub len: usize,
    /// The immediate data that came with them.
    pub immediate: Option<u32>,
}

impl Completion {
    /// The request's id.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// The number of the local queue pair.
    #[inline]
    pub fn queue_pair(&self) -> u32 {
        self.0.qp_num
    }

    /// The request's result.
    #[inline]
    pub fn outcome(&self) -> Result<Received, CompletionError> {
        if self.0.status != sys::IBV_WC_SUCCESS {
            return Err(CompletionError { status: self.0.status, vendor_code: self.0.vendor_err });
        }
        // SAFETY: both views of the union are one plain word.
        let word = u32::from_be(unsafe { self.0.__bindgen_anon_1.imm_data });
        let immediate = (self.0.wc_flags & sys::IBV_WC_WITH_IMM != 0).then_some(word);
        Ok(Received { len: self.0.byte_len as usize, immediate })
    }
}

impl Default for Completion {
    #[inline]
    fn default() -> Self {
        Self(sys::ibv_wc::blank())
    }
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompletionError {
    /// One of the `IBV_WC_*` statuses in [`sys`].
    pub status: sys::ibv_wc_status,
    /// The vendor's own code.
    pub vendor_code: u32,
}

impl fmt::Display for CompletionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.status {
            sys::IBV_WC_LOC_LEN_ERR => "a message was too long (LOC_LEN_ERR",
            sys::IBV_WC_LOC_QP_OP_ERR => "the adapter could not send (LOC_QP_OP_ERR",
            sys::IBV_WC_LOC_PROT_ERR => "local memory was not registered (LOC_PROT_ERR",
            sys::IBV_WC_WR_FLUSH_ERR => "the queue pair is in the error state (WR_FLUSH_ERR",
            sys::IBV_WC_REM_INV_REQ_ERR => "the peer found a request invalid (REM_INV_REQ_ERR",
            sys::IBV_WC_REM_ACCESS_ERR => {
                "the peer's memory is not registered for this access (REM_ACCESS_ERR"
            }
            sys::IBV_WC_REM_OP_ERR => "the peer's adapter failed a request (REM_OP_ERR",
            sys::IBV_WC_RETRY_EXC_ERR => "the peer is gone or the path is down (RETRY_EXC_ERR",
            sys::IBV_WC_RNR_RETRY_EXC_ERR => "the peer has no receive posted (RNR_RETRY_EXC_ERR",
            other => &format!("a request failed (status {other}"),
        };
        write!(f, "{meaning}, vendor code {:#x})", self.vendor_code)
    }
}

impl std::error::Error for CompletionError {}
