//! Typed collectives. Each is described once, and comes blocking, nonblocking and persistent.

use std::ptr::NonNull;

use super::{
    AsBuffer, AsBufferMut, Communicator, Counts, Data, Futures, Operation, Pending, Request, Scope,
    Threading,
    buffers::{Check, Lent},
    counts::{among, blocks, even, places},
    future::Owned,
    lend, lend_mut,
};
use crate::{
    Buffer, Result,
    collective::{self as raw, Choice, Collective, Kind, Layout, Root, Types},
    op::Op,
    raw::Comm,
    topology::Shares::{Even, Listed, Same},
};

/// The collectives of a communicator as requests of a scope, which borrows their buffers.
///
/// ```
/// # fn main() -> twill::Result<()> {
/// use twill::op::Op;
///
/// let universe = twill::init()?;
/// let world = universe.world();
/// let (mut total, mut largest) = ([0], [0.0]);
/// world.scope(|scope| {
///     world.nonblocking(scope).allreduce(&[1], &mut total, &Op::SUM)?;
///     let mut step = world.persistent(scope).allreduce_in_place(&mut largest, &Op::MAX)?;
///     for error in [0.5, 0.25] {
///         step.data().unwrap()[0] = error;
///         step.start()?;
///         step.wait()?;
///     }
///     Ok(())
/// })?;
/// assert_eq!((total, largest), ([world.size()], [0.25]));
/// # universe.finalize() }
/// ```
#[derive(Clone, Copy)]
pub struct Collectives<'c, 's, 'env> {
    comm: &'c Comm,
    scope: &'s Scope<'s, 'env>,
    persistent: bool,
}

impl<T: Threading> Communicator<'_, T> {
    /// Collectives that start at once, and end when their request or `scope` is waited for.
    #[doc(alias(
        "MPI_Ibarrier",
        "MPI_Ibcast",
        "MPI_Igather",
        "MPI_Igatherv",
        "MPI_Iscatter",
        "MPI_Iscatterv",
        "MPI_Iallgather",
        "MPI_Iallgatherv",
        "MPI_Ialltoall",
        "MPI_Ialltoallv",
        "MPI_Ireduce",
        "MPI_Iallreduce",
        "MPI_Ireduce_scatter",
        "MPI_Ireduce_scatter_block",
        "MPI_Iscan",
        "MPI_Iexscan",
        "MPI_Ineighbor_allgather",
        "MPI_Ineighbor_alltoall"
    ))]
    pub fn nonblocking<'s, 'env>(&self, scope: &'s Scope<'s, 'env>) -> Collectives<'_, 's, 'env> {
        Collectives { comm: &self.raw, scope, persistent: false }
    }

    /// Collectives to [start](Request::start) many times. With the forms that work in place,
    /// [`Request::data`] changes the input in between.
    #[doc(alias(
        "MPI_Barrier_init",
        "MPI_Bcast_init",
        "MPI_Gather_init",
        "MPI_Scatter_init",
        "MPI_Allgather_init",
        "MPI_Alltoall_init",
        "MPI_Alltoallv_init",
        "MPI_Reduce_init",
        "MPI_Allreduce_init"
    ))]
    pub fn persistent<'s, 'env>(&self, scope: &'s Scope<'s, 'env>) -> Collectives<'_, 's, 'env> {
        Collectives { comm: &self.raw, scope, persistent: true }
    }

    /// Waits until every member has entered.
    #[inline]
    #[doc(alias = "MPI_Barrier")]
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        profiled!(Collective, "barrier");
        self.raw.run(&raw::Barrier)
    }

    /// How the members lie on nodes. An intercommunicator gives that of its local group.
    pub fn layout(&self) -> &Layout {
        self.raw.team().layout()
    }

    /// The algorithm that a collective of `kind` and `bytes` runs, and why. See [`Comm::choice`].
    pub fn choice(&self, kind: Kind, bytes: usize, op: Option<&Op>) -> Choice {
        self.raw.local().unwrap_or(&self.raw).team().choice(kind, bytes, op)
    }
}

impl<'s> Collectives<'_, 's, '_> {
    /// Ends once every member has entered.
    pub fn barrier(self) -> Result<Request<'s, ()>> {
        // SAFETY: a barrier has no buffers.
        unsafe { self.request(raw::Barrier, Request::NO_DATA) }
    }

    /// # Safety
    /// The collective's buffers are borrowed for `'s`, and `data` is the one borrowed mutably.
    unsafe fn request<E: 'static>(
        self,
        collective: impl Collective,
        data: (Option<NonNull<[E]>>, Check),
    ) -> Result<Request<'s, E>> {
        let operations = &self.scope.operations;
        operations.check_engine(self.comm)?;
        if self.persistent {
            let persistent = self.comm.collective_init_typed(collective, Types::of::<E>)?;
            // SAFETY: the caller's promise, and the scope waits for the request.
            return Ok(unsafe { Request::persistent(operations, persistent, data) });
        }
        let request = self.comm.start_typed(collective, Types::of::<E>)?;
        // SAFETY: as above.
        Ok(unsafe { Request::started(operations, request, data) })
    }
}

/// Each row gives a method's name in MPI, its buffer to read, its buffer to write and its other arguments,
/// and then the raw collective, in which the two buffers have been lent.
macro_rules! collectives {
    (|$comm:ident| $($(#[$doc:meta])*
       $mpi:literal fn $name:ident($($input:ident)?; $output:ident $(, $argument:ident: $type:ty)*) $raw:expr;
    )*) => {
        /// Blocking collectives. A buffer that only the root uses may be empty elsewhere. Blocks
        /// lie one after another in the order of the ranks or [neighbours](Self::neighbours), and are
        /// equal unless [`Counts`] are given.
        impl<T: Threading> Communicator<'_, T> {$(
            $(#[$doc])*
            #[doc(alias = $mpi)]
            #[inline]
            #[track_caller]
            pub fn $name<E: Data>(&self, $($input: &(impl AsBuffer<E> + ?Sized),)? $output: &mut (impl AsBufferMut<E> + ?Sized) $(, $argument: $type)*) -> Result<()> {
                // SAFETY: the collective is complete on return.
                let ($($input,)? Lent { buffer: $output, check, .. },) = unsafe { ($(lend($input)?,)? lend_mut($output)?,) };
                let $comm = &self.raw;
                profiled!(Collective, stringify!($name); Some([$($input.len(),)? $output.len()][0]));
                check.after($comm.run_typed(&$raw, Types::of::<E>))
            }
        )*}

        impl<'s> Collectives<'_, 's, '_> {$(
            $(#[$doc])*
            pub fn $name<E: Data>(self, $($input: &'s (impl AsBuffer<E> + ?Sized),)? $output: &'s mut (impl AsBufferMut<E> + ?Sized) $(, $argument: $type)*) -> Result<Request<'s, E>> {
                // SAFETY: both borrows outlast the scope.
                let ($($input,)? Lent { buffer: $output, check, slice },) = unsafe { ($(lend($input)?,)? lend_mut($output)?,) };
                #[allow(unused_variables)]
                let $comm = self.comm;
                let collective = $raw;
                // SAFETY: as above.
                unsafe { self.request(collective, (slice, check)) }
            }
        )*}

        /// They match other members' nonblocking collectives.
        impl<'u, T: Threading> Futures<'_, 'u, T> {$(
            $(#[$doc])*
            pub fn $name<E: Data, B: AsBufferMut<E> + Send + 'static>(&self, $($input: impl AsBuffer<E> + Send + 'static,)? $output: B $(, $argument: $type)*) -> Pending<'u, B, T> {
                let ($(mut $input,)? mut filled,) = ($(Owned::new($input),)? Owned::new($output),);
                let start = || {
                    // SAFETY: the future keeps both buffers until the collective is complete.
                    let ($($input,)? Lent { buffer: $output, check, .. },) = unsafe { ($(lend($input.get())?,)? lend_mut(filled.get())?,) };
                    let $comm = self.comm;
                    let collective = $raw;
                    let has_callback = $comm.team().has_callback(&collective);
                    Ok(($comm.start_typed(collective, Types::of::<E>)?, check, has_callback))
                };
                self.pending({ start }(), move |_| {
                    $(drop($input);)?
                    filled.into_inner()
                })
            }
        )*}
    };
}

/// The buffer that has a block for each rank is looked at only by the root.
macro_rules! rooted {
    ($name:ident, $own:ident, $many:ident: $at_root:expr, $elsewhere:expr, $root:ident, $comm:ident) => {{
        let root = $root.into();
        let $many = if is_root(root, $comm) { $at_root } else { $elsewhere };
        raw::$name { $own: Some($own), $many, root }
    }};
}

fn is_root(root: Root, comm: &Comm) -> bool {
    root == if comm.remote_group().is_some() { Root::Here } else { Root::Rank(comm.rank()) }
}

macro_rules! reducing {
    ($name:ident, $send:expr, $receive:expr, $op:ident $(, $field:ident: $value:expr)?) => {
        raw::$name { send: $send, receive: $receive, reduction: $op.reduction()? $(, $field: $value)? }
    };
}

collectives! {
    |comm|
    /// Copies the root's `buffer` to all.
    "MPI_Bcast" fn bcast(; buffer, root: impl Into<Root>) raw::Bcast { buffer, root: root.into() };
    /// Collects each rank's `send` at the root.
    "MPI_Gather" fn gather(send; receive, root: impl Into<Root>)
        rooted!(Gather, send, receive: even::<E>(receive, comm)?, Buffer::EMPTY, root, comm);
    /// Collects each rank's `send` at the root, which alone needs the `counts`.
    "MPI_Gatherv" fn gatherv(send; receive, counts: &(impl Counts + ?Sized), root: impl Into<Root>)
        rooted!(Gatherv, send, receive: places::<E>(&receive, counts)?, Vec::new(), root, comm);
    /// Distributes the root's `send`.
    "MPI_Scatter" fn scatter(send; receive, root: impl Into<Root>)
        rooted!(Scatter, receive, send: even::<E>(send, comm)?, Buffer::EMPTY, root, comm);
    /// Distributes the root's `send`. The root alone needs the `counts`.
    "MPI_Scatterv" fn scatterv(send; receive, counts: &(impl Counts + ?Sized), root: impl Into<Root>)
        rooted!(Scatterv, receive, send: blocks::<E>(&send, counts)?, Vec::new(), root, comm);
    /// Collects each rank's `send` at every rank.
    "MPI_Allgather" fn allgather(send; receive)
        raw::Allgather { send: Some(send), receive: even::<E>(receive, comm)? };
    /// Fills in the other ranks' blocks around this rank's own.
    "MPI_Allgather" fn allgather_in_place(; receive)
        raw::Allgather { send: None, receive: even::<E>(receive, comm)? };
    /// Collects each rank's `send`, of `counts[rank]` elements, at every rank.
    "MPI_Allgatherv" fn allgatherv(send; receive, counts: &(impl Counts + ?Sized))
        raw::Allgatherv { send: Some(send), receive: places::<E>(&receive, counts)? };
    /// Fills in the other ranks' blocks of `counts` around this rank's own.
    "MPI_Allgatherv" fn allgatherv_in_place(; receive, counts: &(impl Counts + ?Sized))
        raw::Allgatherv { send: None, receive: places::<E>(&receive, counts)? };
    /// Sends a block to each rank, and receives one from each.
    "MPI_Alltoall" fn alltoall(send; receive)
        raw::Alltoall { send: Some(even::<E>(send, comm)?), receive: even::<E>(receive, comm)? };
    /// Swaps a block with each rank.
    "MPI_Alltoall" fn alltoall_in_place(; receive)
        raw::Alltoall { send: None, receive: even::<E>(receive, comm)? };
    /// Sends a block to each rank, and receives one from each, of the given counts.
    "MPI_Alltoallv" fn alltoallv(send; receive, send_counts: &(impl Counts + ?Sized), receive_counts: &(impl Counts + ?Sized))
        raw::Alltoallv { send: Some(blocks::<E>(&send, send_counts)?), receive: places::<E>(&receive, receive_counts)? };
    /// Combines all ranks' `send`, element by element, at the root.
    "MPI_Reduce" fn reduce(send; receive, op: &impl Operation<E>, root: impl Into<Root>)
        reducing!(Reduce, Some(send), receive, op, root: root.into());
    /// Replaces the root's `data` with the combination of all ranks' `data`.
    "MPI_Reduce" fn reduce_in_place(; data, op: &impl Operation<E>, root: u32) match root == comm.rank() {
        true => reducing!(Reduce, None, data, op, root: root.into()),
        false => reducing!(Reduce, Some(data), Buffer::EMPTY, op, root: root.into()),
    };
    /// Combines all ranks' `send`, element by element. Every rank gets the same bits.
    "MPI_Allreduce" fn allreduce(send; receive, op: &impl Operation<E>) reducing!(Allreduce, Some(send), receive, op);
    /// Replaces `data` with the combination of all ranks' `data`.
    "MPI_Allreduce" fn allreduce_in_place(; data, op: &impl Operation<E>) reducing!(Allreduce, None, data, op);
    /// Combines all ranks' `send`, and scatters the result in equal blocks.
    "MPI_Reduce_scatter_block" fn reduce_scatter_block(send; receive, op: &impl Operation<E>)
        reducing!(ReduceScatterBlock, Some(send), receive, op);
    /// Combines all ranks' `send`, and scatters the result in blocks of `counts`.
    "MPI_Reduce_scatter" fn reduce_scatter(send; receive, counts: &[usize], op: &impl Operation<E>)
        reducing!(ReduceScatter, Some(send), receive, op, lengths: counts.iter().map(|n| n.saturating_mul(E::SIZE)).collect());
    /// Combines the `send` of the ranks up to this one.
    "MPI_Scan" fn scan(send; receive, op: &impl Operation<E>) reducing!(Scan, Some(send), receive, op);
    /// Replaces `data` with the combination of the `data` of the ranks up to this one.
    "MPI_Scan" fn scan_in_place(; data, op: &impl Operation<E>) reducing!(Scan, None, data, op);
    /// Combines the `send` of the ranks before this one. Rank 0's `receive` stays as it is.
    "MPI_Exscan" fn exscan(send; receive, op: &impl Operation<E>) reducing!(Exscan, Some(send), receive, op);
    /// Replaces `data` with the combination of the `data` of the ranks before this one, but at rank 0.
    "MPI_Exscan" fn exscan_in_place(; data, op: &impl Operation<E>) reducing!(Exscan, None, data, op);
    /// Sends `send` to each destination, and receives an equal block from each source.
    "MPI_Neighbor_allgather" fn neighbour_allgather(send; receive) comm.neighbour_exchange(Same(send), Even(among::<E>(receive, comm.neighbours()?.0.len())?))?;
    /// Sends `send` to each destination, and receives blocks of `counts` from the sources.
    "MPI_Neighbor_allgatherv" fn neighbour_allgatherv(send; receive, counts: &(impl Counts + ?Sized))
        comm.neighbour_exchange(Same(send), Listed(places::<E>(&receive, counts)?))?;
    /// Sends an equal block to each destination, and receives one from each source.
    "MPI_Neighbor_alltoall" fn neighbour_alltoall(send; receive) {
        let (sources, destinations) = comm.neighbours()?;
        comm.neighbour_exchange(Even(among::<E>(send, destinations.len())?), Even(among::<E>(receive, sources.len())?))?
    };
    /// Sends a block to each destination, and receives one from each source, of the given counts.
    "MPI_Neighbor_alltoallv" fn neighbour_alltoallv(send; receive, send_counts: &(impl Counts + ?Sized), receive_counts: &(impl Counts + ?Sized))
        comm.neighbour_exchange(Listed(blocks::<E>(&send, send_counts)?), Listed(places::<E>(&receive, receive_counts)?))?;
}
