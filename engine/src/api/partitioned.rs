//! Partitioned sends and receives, whose parts are lent out one by one.

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
    ptr::NonNull,
};

use bytemuck::Pod;

use super::{Communicator, Funneled, Multiple, Request, Scope, Threading};
use crate::{
    Buffer, Result, Status,
    error::fail,
    raw::{Partitioned, Persistent},
};

/// What a partitioned send and receive have in common.
struct Common<'s, E> {
    request: Request<'s, E>,
    raw: Partitioned,
}

impl<E> Common<'_, E> {
    /// The elements of a partition that exists.
    fn part(&self, index: usize) -> NonNull<[E]> {
        let data = self.request.data.expect("it was lent as a slice");
        let len = data.len() / self.raw.partitions();
        // SAFETY: the partitions divide the buffer.
        NonNull::slice_from_raw_parts(unsafe { data.cast::<E>().add(index * len) }, len)
    }
}

/// A persistent send whose partitions are sent as each is filled, perhaps by several threads.
///
/// ```
/// # fn main() -> twill::Result<()> {
/// let universe = twill::init()?;
/// let alone = universe.alone();
/// let (mut data, mut buffer) = ([0usize; 6], [0usize; 6]);
/// alone.scope(|scope| {
///     let mut send = alone.psend_init(scope, &mut data, 3, 0, 7)?;
///     let mut receive = alone.precv_init(scope, &mut buffer, 2, 0, 7)?;
///     receive.start()?;
///     for mut partition in send.start()? {
///         let index = partition.index();
///         partition.fill(index);
///         partition.ready()?;
///     }
///     send.wait()?;
///     receive.wait()?;
///     assert_eq!(receive.arrived(1)?, Some(&[1, 2, 2][..]));
///     Ok(())
/// })?;
/// # universe.finalize() }
/// ```
pub struct PartitionedSend<'s, E, T: Threading = Funneled>(Common<'s, E>, PhantomData<T>);

/// A persistent receive whose partitions can be read as each arrives.
pub struct PartitionedReceive<'s, E>(Common<'s, E>);

/// A part of a started send, to fill and then mark [ready](Self::ready).
#[must_use = "the send cannot complete until each partition is marked ready"]
pub struct Partition<'a, E, T: Threading = Funneled> {
    send: &'a Partitioned,
    index: usize,
    data: NonNull<[E]>,
    borrows: PhantomData<(&'a mut [E], T)>,
}

// SAFETY: it alone has its elements, and at this level any thread may communicate.
unsafe impl<E: Send> Send for Partition<'_, E, Multiple> {}

impl<T: Threading> Communicator<'_, T> {
    /// A send of `data` in equal `partitions`. Sends and receives with one peer and tag pair up in
    /// the order in which they are made.
    #[doc(alias = "MPI_Psend_init")]
    pub fn psend_init<'s, E: Pod>(
        &self,
        scope: &'s Scope<'s, '_>,
        data: &'s mut [E],
        partitions: usize,
        to: u32,
        tag: i32,
    ) -> Result<PartitionedSend<'s, E, T>> {
        // SAFETY: the scope borrows the buffer, and a partition that is ready is out of reach.
        let init = |buffer| unsafe { self.raw.psend_init(buffer, partitions, to, tag) };
        Ok(PartitionedSend(self.partitioned_request(scope, data, partitions, init)?, PhantomData))
    }

    /// A receive of as many bytes as its send has, in its own number of `partitions`.
    #[doc(alias = "MPI_Precv_init")]
    pub fn precv_init<'s, E: Pod>(
        &self,
        scope: &'s Scope<'s, '_>,
        buffer: &'s mut [E],
        partitions: usize,
        source: u32,
        tag: i32,
    ) -> Result<PartitionedReceive<'s, E>> {
        // SAFETY: the scope borrows the buffer, and a partition is out of reach until it arrives.
        let init = |buffer| unsafe { self.raw.precv_init(buffer, partitions, source, tag) };
        self.partitioned_request(scope, buffer, partitions, init).map(PartitionedReceive)
    }

    fn partitioned_request<'s, E: Pod>(
        &self,
        scope: &'s Scope<'s, '_>,
        data: &'s mut [E],
        partitions: usize,
        init: impl FnOnce(Buffer) -> Result<Partitioned>,
    ) -> Result<Common<'s, E>> {
        let (len, mut raw) = (data.len(), None);
        let request = self.persistent_request(scope, data, |buffer| {
            if !len.is_multiple_of(partitions) {
                fail!(Count, "{len} elements do not divide into {partitions} partitions");
            }
            let operation = raw.insert(init(buffer)?).clone();
            Ok(Persistent::new(move || Ok(operation.start())))
        })?;
        Ok(Common { request, raw: raw.expect("the request was made from it") })
    }
}

impl<E, T: Threading> PartitionedSend<'_, E, T> {
    /// Starts the send, and lends out its partitions.
    pub fn start(&mut self) -> Result<Vec<Partition<'_, E, T>>> {
        self.0.request.start()?;
        let send = &self.0.raw;
        let lend =
            |index| Partition { send, index, data: self.0.part(index), borrows: PhantomData };
        Ok((0..send.partitions()).map(lend).collect())
    }

    /// Waits until the buffer is free. It is an error if a partition was not marked ready.
    pub fn wait(&mut self) -> Result<()> {
        self.0.raw.fail_unready();
        self.0.request.wait().map(drop)
    }
}

impl<E, T: Threading> Drop for PartitionedSend<'_, E, T> {
    fn drop(&mut self) {
        self.0.raw.fail_unready();
    }
}

impl<E> PartitionedReceive<'_, E> {
    /// Starts the receive.
    pub fn start(&mut self) -> Result<()> {
        self.0.request.start()
    }

    /// Makes progress, and gives a partition's elements if they have arrived.
    #[doc(alias = "MPI_Parrived")]
    pub fn arrived(&self, partition: usize) -> Result<Option<&[E]>> {
        // SAFETY: nothing writes them before the next start, which needs this borrow to end.
        Ok(self.0.raw.has_arrived(partition)?.then(|| unsafe { self.0.part(partition).as_ref() }))
    }

    /// Waits for all partitions.
    pub fn wait(&mut self) -> Result<Status> {
        self.0.request.wait()
    }

    /// The whole buffer, while the receive is inactive.
    pub fn data(&mut self) -> Option<&mut [E]> {
        self.0.request.data()
    }
}

impl<E, T: Threading> Partition<'_, E, T> {
    /// Its number.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Sends it.
    #[doc(alias = "MPI_Pready")]
    pub fn ready(self) -> Result<()> {
        self.send.ready(std::iter::once(self.index))
    }
}

impl<E, T: Threading> Deref for Partition<'_, E, T> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        // SAFETY: the elements are this partition's alone until it is marked ready.
        unsafe { self.data.as_ref() }
    }
}

impl<E, T: Threading> DerefMut for Partition<'_, E, T> {
    fn deref_mut(&mut self) -> &mut [E] {
        // SAFETY: as for `deref`.
        unsafe { self.data.as_mut() }
    }
}
