//! Typed sends, receives and probes.

use std::{marker::PhantomData, sync::Arc};

use super::{
    AsBuffer, AsBufferMut, Communicator, Data, Request, Scope, Threading,
    buffers::{Lent, receive_new},
    lend, lend_mut,
};
use crate::{
    Buffer, Result,
    error::fail,
    fallible,
    raw::{self, Mode, SendBuffer, Status},
};

/// A message that a matched probe has taken, so that no other thread's receive can.
pub struct Message<'u, T: Threading> {
    raw: raw::Message,
    universe: PhantomData<Communicator<'u, T>>,
}

/// The tags of an exchange. One number stands for both, and a pair for the send's and the receive's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tags(i32, i32);

impl From<i32> for Tags {
    fn from(both: i32) -> Self {
        Self(both, both)
    }
}

impl From<(i32, i32)> for Tags {
    fn from((send, receive): (i32, i32)) -> Self {
        Self(send, receive)
    }
}

impl Status {
    /// The number of whole elements of type `E` in the message.
    #[doc(alias = "MPI_Get_count")]
    pub fn count<E: Data>(&self) -> usize {
        self.bytes.checked_div(E::SIZE).unwrap_or(0)
    }
}

/// Blocking calls. A source may be [`ANY_SOURCE`](crate::ANY_SOURCE), and a receive's tag
/// [`ANY_TAG`](crate::ANY_TAG). A message longer than its buffer is an error.
impl<'u, T: Threading> Communicator<'u, T> {
    /// Sends `data`. A large message waits for its receive.
    #[inline]
    #[doc(alias("MPI_Send", "MPI_Rsend"))]
    #[track_caller]
    pub fn send<E: Data>(
        &self,
        data: &(impl AsBuffer<E> + ?Sized),
        to: u32,
        tag: i32,
    ) -> Result<()> {
        profiled!(PointToPoint, "send", data);
        // SAFETY: the send is complete on return.
        self.raw.send(unsafe { lend(data) }?, to, tag, Mode::Standard)
    }

    /// Sends `data`, and waits until it has matched a receive.
    #[doc(alias = "MPI_Ssend")]
    #[track_caller]
    pub fn ssend<E: Data>(
        &self,
        data: &(impl AsBuffer<E> + ?Sized),
        to: u32,
        tag: i32,
    ) -> Result<()> {
        profiled!(PointToPoint, "ssend", data);
        // SAFETY: the send is complete on return.
        self.raw.send(unsafe { lend(data) }?, to, tag, Mode::Synchronous)
    }

    /// Sends a copy of `data`, charged to `allowance`, and never waits for the receiver.
    #[doc(alias("MPI_Bsend", "MPI_Ibsend", "MPI_Buffer_attach"))]
    #[track_caller]
    pub fn bsend<E: Data>(
        &self,
        allowance: &Arc<SendBuffer>,
        data: &(impl AsBuffer<E> + ?Sized),
        to: u32,
        tag: i32,
    ) -> Result<()> {
        profiled!(PointToPoint, "bsend", data);
        // SAFETY: the data has been copied on return.
        self.raw.bsend(allowance, unsafe { lend(data) }?, to, tag)
    }

    /// Receives into `buffer`.
    #[inline]
    #[doc(alias = "MPI_Recv")]
    #[track_caller]
    pub fn recv<E: Data>(
        &self,
        buffer: &mut (impl AsBufferMut<E> + ?Sized),
        source: u32,
        tag: i32,
    ) -> Result<Status> {
        profiled!(PointToPoint, "recv");
        // SAFETY: the receive is complete on return.
        let Lent { buffer, check, .. } = unsafe { lend_mut(buffer) }?;
        let outcome = self.raw.recv(buffer, source, tag);
        twill_profile::record::received(outcome.status.bytes);
        check.after(outcome.to_result())
    }

    /// Receives a message of any length.
    #[track_caller]
    pub fn recv_vec<E: Data>(&self, source: u32, tag: i32) -> Result<(Vec<E>, Status)> {
        profiled!(PointToPoint, "recv_vec");
        self.mprobe(source, tag)?.recv_vec()
    }

    /// Sends to `to` and receives from `source` at once, so that a ring of such calls cannot deadlock.
    /// `tags` is one for both, or a pair.
    #[doc(alias = "MPI_Sendrecv")]
    #[track_caller]
    pub fn sendrecv<E: Data>(
        &self,
        data: &(impl AsBuffer<E> + ?Sized),
        to: u32,
        buffer: &mut (impl AsBufferMut<E> + ?Sized),
        source: u32,
        tags: impl Into<Tags>,
    ) -> Result<Status> {
        profiled!(PointToPoint, "sendrecv", data);
        // SAFETY: both are complete on return.
        let (data, Lent { buffer, check, .. }) = unsafe { (lend(data)?, lend_mut(buffer)?) };
        let Tags(send, receive) = tags.into();
        check.after(self.raw.sendrecv((data, to, send), (buffer, source, receive)).to_result())
    }

    /// As [`Self::sendrecv`], with one buffer. What is sent is copied first.
    #[doc(alias = "MPI_Sendrecv_replace")]
    pub fn sendrecv_replace<E: Data>(
        &self,
        buffer: &mut (impl AsBufferMut<E> + ?Sized),
        to: u32,
        source: u32,
        tags: impl Into<Tags>,
    ) -> Result<Status> {
        // SAFETY: both are complete on return.
        let Lent { buffer, check, .. } = unsafe { lend_mut(buffer) }?;
        let (mut copy, Tags(send, receive)) = (fallible::zeroed::<u8>(buffer.len())?, tags.into());
        buffer.read(0, &mut copy);
        // SAFETY: as above.
        let data = unsafe { lend(&copy) }?;
        check.after(self.raw.sendrecv((data, to, send), (buffer, source, receive)).to_result())
    }

    /// Waits for a message that a receive would match, and describes it.
    #[doc(alias = "MPI_Probe")]
    #[track_caller]
    pub fn probe(&self, source: u32, tag: i32) -> Result<Status> {
        profiled!(PointToPoint, "probe");
        self.raw.engine().block_on_probe(self.raw.probe(source, tag))
    }

    /// Describes the message that a receive would match, if there is one.
    #[doc(alias = "MPI_Iprobe")]
    #[track_caller]
    pub fn iprobe(&self, source: u32, tag: i32) -> Result<Option<Status>> {
        profiled!(PointToPoint, "iprobe");
        self.raw.iprobe(source, tag)
    }

    /// Waits for a message that a receive would match, and takes it.
    #[doc(alias = "MPI_Mprobe")]
    #[track_caller]
    pub fn mprobe(&self, source: u32, tag: i32) -> Result<Message<'u, T>> {
        profiled!(PointToPoint, "mprobe");
        self.raw.engine().block_on_probe(self.raw.mprobe(source, tag)).map(Message::new)
    }

    /// Takes the message that a receive would match, if there is one.
    #[doc(alias = "MPI_Improbe")]
    #[track_caller]
    pub fn improbe(&self, source: u32, tag: i32) -> Result<Option<Message<'u, T>>> {
        profiled!(PointToPoint, "improbe");
        Ok(self.raw.improbe(source, tag)?.map(Message::new))
    }
}

/// Nonblocking and persistent calls. The buffers stay borrowed until the scope ends.
impl<T: Threading> Communicator<'_, T> {
    /// Starts a send.
    #[inline]
    #[doc(alias("MPI_Isend", "MPI_Irsend"))]
    #[track_caller]
    pub fn isend<'s, E: Data>(
        &self,
        scope: &'s Scope<'s, '_>,
        data: &'s (impl AsBuffer<E> + ?Sized),
        to: u32,
        tag: i32,
    ) -> Result<Request<'s, E>> {
        profiled!(PointToPoint, "isend", data);
        self.start_send(scope, data, to, tag, Mode::Standard)
    }

    /// Starts a send that ends only once it has matched a receive.
    #[doc(alias = "MPI_Issend")]
    pub fn issend<'s, E: Data>(
        &self,
        scope: &'s Scope<'s, '_>,
        data: &'s (impl AsBuffer<E> + ?Sized),
        to: u32,
        tag: i32,
    ) -> Result<Request<'s, E>> {
        self.start_send(scope, data, to, tag, Mode::Synchronous)
    }

    #[inline(always)]
    fn start_send<'s, E: Data>(
        &self,
        scope: &'s Scope<'s, '_>,
        data: &'s (impl AsBuffer<E> + ?Sized),
        to: u32,
        tag: i32,
        mode: Mode,
    ) -> Result<Request<'s, E>> {
        scope.operations.check_engine(&self.raw)?;
        // SAFETY: the borrow outlasts the scope, which waits for the send.
        unsafe {
            let send = self.raw.isend(lend(data)?, to, tag, mode)?;
            Ok(Request::started(&scope.operations, send, Request::NO_DATA))
        }
    }

    /// Starts a receive.
    #[inline]
    #[doc(alias = "MPI_Irecv")]
    #[track_caller]
    pub fn irecv<'s, E: Data>(
        &self,
        scope: &'s Scope<'s, '_>,
        buffer: &'s mut (impl AsBufferMut<E> + ?Sized),
        source: u32,
        tag: i32,
    ) -> Result<Request<'s, E>> {
        profiled!(PointToPoint, "irecv");
        scope.operations.check_engine(&self.raw)?;
        // SAFETY: the borrow outlasts the scope, which waits for the receive.
        unsafe {
            let Lent { buffer, check, slice } = lend_mut(buffer)?;
            let receive = self.raw.irecv(buffer, source, tag)?;
            Ok(Request::started(&scope.operations, receive, (slice, check)))
        }
    }

    /// A send to [start](Request::start) many times. [`Request::data`] refills it in between.
    #[doc(alias("MPI_Send_init", "MPI_Ssend_init"))]
    pub fn send_init<'s, E: Data>(
        &self,
        scope: &'s Scope<'s, '_>,
        data: &'s mut (impl AsBufferMut<E> + ?Sized),
        to: u32,
        tag: i32,
        mode: Mode,
    ) -> Result<Request<'s, E>> {
        // SAFETY: the scope borrows the buffer, and a request lends it back only while inactive.
        self.persistent_request(scope, data, |buffer| unsafe {
            self.raw.send_init(buffer, to, tag, mode)
        })
    }

    /// A receive to [start](Request::start) many times. [`Request::data`] reads it in between.
    #[doc(alias = "MPI_Recv_init")]
    pub fn recv_init<'s, E: Data>(
        &self,
        scope: &'s Scope<'s, '_>,
        buffer: &'s mut (impl AsBufferMut<E> + ?Sized),
        source: u32,
        tag: i32,
    ) -> Result<Request<'s, E>> {
        // SAFETY: as for `send_init`.
        self.persistent_request(scope, buffer, |buffer| unsafe {
            self.raw.recv_init(buffer, source, tag)
        })
    }

    /// The request for what `init` makes of `data`, which stays registered between starts.
    pub(super) fn persistent_request<'s, E: Data>(
        &self,
        scope: &'s Scope<'s, '_>,
        data: &'s mut (impl AsBufferMut<E> + ?Sized),
        init: impl FnOnce(Buffer) -> Result<raw::Persistent>,
    ) -> Result<Request<'s, E>> {
        scope.operations.check_engine(&self.raw)?;
        // SAFETY: the borrow outlasts the scope, which waits for the operation and then drops it.
        unsafe {
            let Lent { buffer, check, slice } = lend_mut(data)?;
            let operation = init(buffer.clone())?.registering(self.raw.engine(), &buffer);
            Ok(Request::persistent(&scope.operations, operation, (slice, check)))
        }
    }
}

impl<T: Threading> Message<'_, T> {
    fn new(raw: raw::Message) -> Self {
        Self { raw, universe: PhantomData }
    }

    /// Its source, tag and length.
    pub fn status(&self) -> Status {
        self.raw.status()
    }

    /// Receives it into `buffer`.
    #[doc(alias = "MPI_Mrecv")]
    pub fn recv<E: Data>(self, buffer: &mut (impl AsBufferMut<E> + ?Sized)) -> Result<Status> {
        // SAFETY: the receive is complete on return.
        let Lent { buffer, check, .. } = unsafe { lend_mut(buffer) }?;
        check.after(self.receive(buffer))
    }

    /// Receives it into a new vector.
    pub fn recv_vec<E: Data>(self) -> Result<(Vec<E>, Status)> {
        let status = self.status();
        if status.count::<E>() * E::SIZE != status.bytes {
            let (bytes, element) = (status.bytes, std::any::type_name::<E>());
            fail!(Type, "a message of {bytes} bytes is not a whole number of {element}");
        }
        // SAFETY: the receive is complete on return.
        let data = unsafe { receive_new(status.count::<E>(), |it| self.receive(it).map(drop)) }?;
        Ok((data, status))
    }

    /// Starts to receive it into `buffer`.
    #[doc(alias = "MPI_Imrecv")]
    pub fn irecv<'s, E: Data>(
        self,
        scope: &'s Scope<'s, '_>,
        buffer: &'s mut (impl AsBufferMut<E> + ?Sized),
    ) -> Result<Request<'s, E>> {
        scope.operations.check_engine(self.raw.comm())?;
        // SAFETY: the borrow outlasts the scope, which waits for the receive.
        unsafe {
            let Lent { buffer, check, slice } = lend_mut(buffer)?;
            Ok(Request::started(&scope.operations, self.raw.irecv(buffer), (slice, check)))
        }
    }

    fn receive(self, buffer: Buffer) -> Result<Status> {
        let engine = Arc::clone(self.raw.comm().engine());
        engine.wait(&self.raw.irecv(buffer)).to_result()
    }
}
