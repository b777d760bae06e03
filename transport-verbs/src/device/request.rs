//! Work requests: posting sends and receives.

use std::{ffi::c_int, io, mem::MaybeUninit, ptr, sync::Arc};

use smallvec::SmallVec;

use super::{AddressHandle, Device, ProtectionDomain, QueuePair, Raw, check};
use crate::sys::{self, Blank};

/// A scatter/gather entry: a range of registered local memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// The first byte.
    pub address: u64,
    /// The number of bytes, which must not be 0: some adapters take that for 2 GiB.
    pub len: u32,
    /// The registration's local key.
    pub key: u32,
}

const _: () = assert!(size_of::<Sge>() == size_of::<sys::ibv_sge>());

impl Sge {
    /// Names unregistered bytes, for an inline request.
    #[inline]
    pub fn inline(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr() as u64, len: bytes.len() as u32, key: 0 }
    }
}

/// An address in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAddress {
    /// The first byte.
    pub address: u64,
    /// The registration's remote key.
    pub key: u32,
}

/// What a request on a send queue does.
#[derive(Clone, Copy)]
pub enum Opcode<'a> {
    /// Sends the segments.
    Send,
    /// Sends the segments and this immediate data.
    SendWithImm(u32),
    /// Sends a datagram.
    SendDatagram {
        /// The address of the port.
        route: &'a AddressHandle,
        /// The number of the queue pair there.
        number: u32,
        /// Its queue key.
        key: u32,
        /// Whether it wakes a receiver that waits only for solicited messages.
        solicited: bool,
    },
    /// Writes the segments. With none it needs no key, and only elicits an acknowledgement.
    Write(RemoteAddress),
    /// Writes the segments, and uses up a receive to deliver this immediate data.
    WriteWithImm(RemoteAddress, u32),
    /// Reads into the segments.
    Read(RemoteAddress),
    /// Adds to a word, and stores the old value in the one segment.
    FetchAdd(RemoteAddress, u64),
    /// Replaces a word that holds the first value by the second, and stores the old value.
    CompareSwap(RemoteAddress, u64, u64),
}

/// A request on a send queue.
#[derive(Clone, Copy)]
pub struct SendRequest<'a> {
    /// Comes back in the completion.
    pub id: u64,
    /// What to do.
    pub opcode: Opcode<'a>,
    /// The local memory.
    pub segments: &'a [Sge],
    /// Whether success gives a completion. Failure always does.
    pub signalled: bool,
    /// Whether the segments of a send or write are copied at once.
    pub inline: bool,
}

impl SendRequest<'_> {
    #[inline(always)]
    fn flags(&self) -> u32 {
        let solicited = matches!(self.opcode, Opcode::SendDatagram { solicited: true, .. });
        (u32::from(self.signalled) * sys::IBV_SEND_SIGNALED)
            | (u32::from(self.inline) * sys::IBV_SEND_INLINE)
            | (u32::from(solicited) * sys::IBV_SEND_SOLICITED)
    }

    /// Adds it to the chain that is open on `pair` (ibv_wr_post(3)).
    ///
    /// # Safety
    /// As for [`QueuePair::post`], and it has at most one segment.
    #[inline(always)]
    unsafe fn build(&self, pair: *mut sys::ibv_qp_ex) {
        macro_rules! call {
            ($function:ident($($argument:expr),*)) => {
                (*pair).$function.unwrap_unchecked()(pair, $($argument),*)
            };
        }
        // SAFETY: the queue pair was made with every operation that its type and device have.
        unsafe {
            ((*pair).wr_id, (*pair).wr_flags) = (self.id, self.flags());
            match self.opcode {
                Opcode::Send => call!(wr_send()),
                Opcode::SendWithImm(word) => call!(wr_send_imm(word.to_be())),
                Opcode::SendDatagram { route, number, key, .. } => {
                    call!(wr_send());
                    call!(wr_set_ud_addr(route.raw.get(), number, key));
                }
                Opcode::Write(at) => call!(wr_rdma_write(at.key, at.address)),
                Opcode::WriteWithImm(at, word) => {
                    call!(wr_rdma_write_imm(at.key, at.address, word.to_be()))
                }
                Opcode::Read(at) => call!(wr_rdma_read(at.key, at.address)),
                Opcode::FetchAdd(at, term) => call!(wr_atomic_fetch_add(at.key, at.address, term)),
                Opcode::CompareSwap(at, expected, desired) => {
                    call!(wr_atomic_cmp_swp(at.key, at.address, expected, desired))
                }
            }
            let Sge { address, len, key } = self.segments.first().copied().unwrap_or_default();
            match self.inline {
                true => call!(wr_set_inline_data(address as *mut _, len as usize)),
                false => call!(wr_set_sge(key, address, len)),
            }
        }
    }

    /// As ibv_post_send(3) takes it.
    #[inline(always)]
    fn raw(&self) -> sys::ibv_send_wr {
        let (request, mut raw) = (self, sys::ibv_send_wr::blank());
        raw.wr_id = request.id;
        raw.sg_list = request.segments.as_ptr().cast_mut().cast();
        raw.num_sge = request.segments.len() as c_int;
        raw.send_flags = request.flags();
        match request.opcode {
            Opcode::SendWithImm(word) | Opcode::WriteWithImm(_, word) => {
                raw.__bindgen_anon_1.imm_data = word.to_be();
            }
            _ => {}
        }
        let copy = |raw: &mut sys::ibv_send_wr, at: RemoteAddress, opcode| {
            (raw.wr.rdma.remote_addr, raw.wr.rdma.rkey) = (at.address, at.key);
            opcode
        };
        let atomic = |raw: &mut sys::ibv_send_wr, at: RemoteAddress, operands, opcode| {
            (raw.wr.atomic.remote_addr, raw.wr.atomic.rkey) = (at.address, at.key);
            (raw.wr.atomic.compare_add, raw.wr.atomic.swap) = operands;
            opcode
        };
        raw.opcode = match request.opcode {
            Opcode::Send => sys::IBV_WR_SEND,
            Opcode::SendWithImm(_) => sys::IBV_WR_SEND_WITH_IMM,
            Opcode::SendDatagram { route, number, key, .. } => {
                (raw.wr.ud.ah, raw.wr.ud.remote_qpn) = (route.raw.get(), number);
                raw.wr.ud.remote_qkey = key;
                sys::IBV_WR_SEND
            }
            Opcode::Write(at) => copy(&mut raw, at, sys::IBV_WR_RDMA_WRITE),
            Opcode::WriteWithImm(at, _) => copy(&mut raw, at, sys::IBV_WR_RDMA_WRITE_WITH_IMM),
            Opcode::Read(at) => copy(&mut raw, at, sys::IBV_WR_RDMA_READ),
            Opcode::FetchAdd(at, term) => {
                atomic(&mut raw, at, (term, 0), sys::IBV_WR_ATOMIC_FETCH_AND_ADD)
            }
            Opcode::CompareSwap(at, expected, desired) => {
                atomic(&mut raw, at, (expected, desired), sys::IBV_WR_ATOMIC_CMP_AND_SWP)
            }
        };
        raw
    }
}

impl QueuePair {
    /// The most requests that [`Self::post_chain`] takes.
    pub const CHAIN: usize = 16;

    /// Posts one request on the send queue.
    ///
    /// # Safety
    /// The queue pair and its device have the opcode. Unless the request is inline, the adapter may
    /// use the segments until this or a later request's completion is polled, or the queue pair is
    /// dropped. The segments of an inline request can be read now. An address handle is of the same
    /// device, and lives until the completion.
    #[inline(always)]
    pub unsafe fn post(&self, request: SendRequest<'_>) -> io::Result<()> {
        // Soft-RoCE's `wr_set_sge_list` and `wr_set_inline_data_list` get the total length wrong.
        match self.extended.as_ref().filter(|_| request.segments.len() <= 1).map(Raw::get) {
            // SAFETY: the queue pair is alive, and the caller's promise.
            Some(pair) => unsafe {
                (*pair).wr_start.unwrap_unchecked()(pair);
                request.build(pair);
                check((*pair).wr_complete.unwrap_unchecked()(pair))
            },
            // SAFETY: as above.
            None => check(unsafe {
                (self.post_send)(self.raw.get(), &mut request.raw(), &mut ptr::null_mut())
            }),
        }
    }

    /// [`Self::post`] of an unsignalled inline send, with the plain call out of line.
    ///
    /// # Safety
    /// The segment can be read now.
    #[inline(always)]
    pub unsafe fn send_inline(&self, id: u64, Sge { address, len, .. }: Sge) -> io::Result<()> {
        #[inline(always)]
        fn post(pair: &QueuePair, id: u64, address: u64, len: u32) -> io::Result<()> {
            let segments = &[Sge { address, len, key: 0 }];
            // SAFETY: the caller's promise.
            unsafe {
                pair.post(SendRequest {
                    id,
                    opcode: Opcode::Send,
                    segments,
                    signalled: false,
                    inline: true,
                })
            }
        }
        #[inline(never)]
        fn post_plain(pair: &QueuePair, id: u64, address: u64, len: u32) -> io::Result<()> {
            post(pair, id, address, len)
        }
        match self.extended {
            Some(_) => post(self, id, address, len),
            None => post_plain(self, id, address, len),
        }
    }

    /// Posts up to [`Self::CHAIN`] requests of at most one segment each, with one doorbell.
    ///
    /// # Safety
    /// As for [`Self::post`].
    pub unsafe fn post_chain<'a>(
        &self,
        requests: impl Iterator<Item = SendRequest<'a>>,
    ) -> io::Result<()> {
        if let Some(pair) = self.extended.as_ref().map(Raw::get) {
            // SAFETY: the queue pair is alive, and the caller's promise.
            return unsafe {
                (*pair).wr_start.unwrap_unchecked()(pair);
                requests.for_each(|request| request.build(pair));
                check((*pair).wr_complete.unwrap_unchecked()(pair))
            };
        }
        let mut chain: SmallVec<[_; Self::CHAIN]> = requests.map(|it| it.raw()).collect();
        let mut next = ptr::null_mut();
        for request in chain.iter_mut().rev() {
            request.next = next;
            next = request;
        }
        // SAFETY: the queue pair and the chain are alive, and the caller's promise.
        check(unsafe { (self.post_send)(self.raw.get(), next, &mut ptr::null_mut()) })
    }

    /// Posts a receive on the queue pair's own queue.
    ///
    /// # Safety
    /// It has one. The adapter may write the segments until the completion is polled or the queue
    /// pair dropped.
    pub unsafe fn post_receive(&self, id: u64, segments: &[Sge]) -> io::Result<()> {
        let post = self.domain.device().operations().post_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue pair is alive, and the caller is responsible for the segments.
        check(unsafe { post(self.raw.get(), &mut receive(id, segments), &mut ptr::null_mut()) })
    }
}

#[inline]
fn receive(id: u64, segments: &[Sge]) -> sys::ibv_recv_wr {
    let (sg_list, num_sge) = (segments.as_ptr().cast_mut().cast(), segments.len() as c_int);
    sys::ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list, num_sge }
}

/// Receives of one segment each, for any number of queue pairs.
#[derive(Clone)]
pub struct SharedReceiveQueue(Arc<OwnedQueue>);

struct OwnedQueue {
    raw: Raw<sys::ibv_srq>,
    domain: ProtectionDomain,
}

impl SharedReceiveQueue {
    /// The receives that go to the adapter in one call.
    pub const BATCH: usize = 16;

    /// Makes a queue for `depth` receives.
    pub fn new(domain: &ProtectionDomain, depth: u32) -> io::Result<Self> {
        let mut wanted = sys::ibv_srq_init_attr::blank();
        (wanted.attr.max_wr, wanted.attr.max_sge) = (depth, 1);
        // SAFETY: the domain is alive.
        let raw = unsafe { (domain.device().api().ibv_create_srq)(domain.raw(), &mut wanted) };
        Ok(Self(Arc::new(OwnedQueue { raw: Raw::new(raw)?, domain: domain.clone() })))
    }

    /// Posts a receive for each id and segment, in any order.
    ///
    /// # Safety
    /// The adapter may write a segment until its completion is polled, or the queue is dropped.
    pub unsafe fn post(&self, mut receives: impl Iterator<Item = (u64, Sge)>) -> io::Result<()> {
        let post = self.0.domain.device().operations().post_srq_recv;
        let post = post.ok_or(io::ErrorKind::Unsupported)?;
        let mut chain = [const { MaybeUninit::uninit() }; Self::BATCH];
        loop {
            // The order of receives does not matter, so each is put in front of the last.
            let mut next = ptr::null_mut();
            for (slot, (wr_id, segment)) in chain.iter_mut().zip(&mut receives) {
                let request =
                    sys::ibv_recv_wr { wr_id, next, sg_list: ptr::null_mut(), num_sge: 1 };
                let (request, segment) = slot.write((request, segment));
                request.sg_list = ptr::from_mut(segment).cast();
                next = request;
            }
            if next.is_null() {
                return Ok(());
            }
            // SAFETY: the queue and the chain are alive, and the caller is responsible for the
            // segments.
            check(unsafe { post(self.raw(), next, &mut ptr::null_mut()) })?;
        }
    }

    pub(super) fn device(&self) -> &Device {
        self.0.domain.device()
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_srq {
        self.0.raw.get()
    }
}

impl Drop for OwnedQueue {
    fn drop(&mut self) {
        // SAFETY: every queue pair on the queue held it, and so is gone.
        unsafe { (self.domain.device().api().ibv_destroy_srq)(self.raw.get()) };
    }
}
