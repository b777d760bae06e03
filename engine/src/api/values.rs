//! Calls that return what they receive: one value, or a vector whose length they work out.

use super::{
    AsBuffer, Communicator, Data, Operation, Threading,
    buffers::receive_new,
    counts::{blocks, places},
    lend,
};
use crate::{
    Buffer, Result, Status,
    collective::{Allgatherv, Alltoallv, Bcast, Gatherv, Scatterv, Types},
    error::fail,
};

/// These work on intracommunicators. Each that returns a vector first exchanges the counts.
impl<T: Threading> Communicator<'_, T> {
    /// Receives a message of one element.
    pub fn recv_value<E: Data>(&self, source: u32, tag: i32) -> Result<(E, Status)> {
        let mut bytes = smallvec::SmallVec::<[u8; 64]>::from_elem(0, E::SIZE);
        let status = self.recv(&mut bytes[..], source, tag)?;
        if source == crate::NO_PROCESS {
            fail!(
                Rank,
                "no value comes from NO_PROCESS; use `recv`, which leaves its buffer alone"
            );
        }
        match E::unpack(&bytes).filter(|_| status.bytes == E::SIZE) {
            Some(value) => Ok((value, status)),
            None => {
                let (len, name) = (status.bytes, std::any::type_name::<E>());
                fail!(Type, "the message of {len} bytes is not one valid {name}")
            }
        }
    }

    /// The combination of all ranks' `value`.
    #[inline]
    pub fn allreduce_value<E: Data>(&self, value: E, op: &impl Operation<E>) -> Result<E> {
        let mut result = [value];
        self.allreduce(&[value], &mut result, op).map(|()| result[0])
    }

    /// The same, at the root alone.
    pub fn reduce_value<E: Data>(
        &self,
        value: E,
        op: &impl Operation<E>,
        root: u32,
    ) -> Result<Option<E>> {
        let (is_root, mut result) = (self.is_root(root)?, [value]);
        self.reduce(&[value], &mut result, op, root).map(|()| is_root.then_some(result[0]))
    }

    /// The combination of the `value` of the ranks up to this one.
    pub fn scan_value<E: Data>(&self, value: E, op: &impl Operation<E>) -> Result<E> {
        let mut result = [value];
        self.scan_in_place(&mut result, op).map(|()| result[0])
    }

    /// The combination of the `value` of the ranks before this one, if there are any.
    pub fn exscan_value<E: Data>(&self, value: E, op: &impl Operation<E>) -> Result<Option<E>> {
        let mut result = [value];
        self.exscan(&[value], &mut result, op).map(|()| (self.rank() > 0).then_some(result[0]))
    }

    /// Gives every rank's `data` the root's length and elements.
    pub fn bcast_vec<E: Data>(&self, data: &mut Vec<E>, root: u32) -> Result<()> {
        let (is_root, mut len) = (self.is_root(root)?, data.len());
        self.bcast(&mut len, root)?;
        if is_root {
            return self.bcast(data, root);
        }
        *data = self.collect(len, |buffer| Ok(Bcast { buffer, root: root.into() }))?;
        Ok(())
    }

    /// All ranks' `send`, of any lengths, in rank order at the root.
    pub fn gather_vec<E: Data>(
        &self,
        send: &(impl AsBuffer<E> + ?Sized),
        root: u32,
    ) -> Result<Option<Vec<E>>> {
        let (all, _) = self.gather_with_counts(send, Some(root))?;
        Ok((root == self.rank()).then_some(all))
    }

    /// All ranks' `send`, of any lengths, in rank order.
    pub fn allgather_vec<E: Data>(&self, send: &(impl AsBuffer<E> + ?Sized)) -> Result<Vec<E>> {
        Ok(self.gather_with_counts(send, None)?.0)
    }

    /// Gathers at `root`, or with `None` at every rank, and also gives how many came from each.
    pub fn gather_with_counts<E: Data>(
        &self,
        send: &(impl AsBuffer<E> + ?Sized),
        root: Option<u32>,
    ) -> Result<(Vec<E>, Vec<usize>)> {
        let receives = self.is_root(root.unwrap_or(self.rank()))?;
        let mut counts = vec![0; if receives { self.size() as usize } else { 0 }];
        // SAFETY: the collective ends before this function does.
        let (count, send) = (send.selection().len(), Some(unsafe { lend(send) }?));
        let all = match root {
            Some(root) => {
                self.gather(&count, &mut counts, root)?;
                let places = |all| places::<E>(&all, &counts);
                self.collect(total(&counts), |all| {
                    Ok(Gatherv { send, receive: places(all)?, root: root.into() })
                })
            }
            None => {
                self.allgather(&count, &mut counts)?;
                self.collect(total(&counts), |all| {
                    Ok(Allgatherv { send, receive: places::<E>(&all, &counts)? })
                })
            }
        };
        Ok((all?, counts))
    }

    /// This rank's block of the root's `send`. The root alone needs that and the `counts`.
    pub fn scatter_vec<E: Data>(
        &self,
        send: &(impl AsBuffer<E> + ?Sized),
        counts: &[usize],
        root: u32,
    ) -> Result<Vec<E>> {
        let (is_root, mut count) = (self.is_root(root)?, 0);
        // SAFETY: the collective ends before this function does.
        let send = is_root.then(|| self.divide::<E>(unsafe { lend(send) }, counts));
        let send = send.transpose()?.unwrap_or_default();
        self.scatter(if is_root { counts } else { &[] }, &mut count, root)?;
        self.collect(count, |receive| {
            Ok(Scatterv { send, receive: Some(receive), root: root.into() })
        })
    }

    /// Sends each rank its block of `counts` elements. Gives the blocks that came in rank order, and
    /// their counts.
    pub fn alltoall_vec<E: Data>(
        &self,
        send: &(impl AsBuffer<E> + ?Sized),
        counts: &[usize],
    ) -> Result<(Vec<E>, Vec<usize>)> {
        // SAFETY: the collective ends before this function does.
        let send = Some(self.divide::<E>(unsafe { lend(send) }, counts)?);
        let mut theirs = vec![0; self.raw.targets().size() as usize];
        self.alltoall(counts, &mut theirs)?;
        let all = self.collect(total(&theirs), |all| {
            Ok(Alltoallv { send, receive: places::<E>(&all, &theirs)? })
        })?;
        Ok((all, theirs))
    }

    /// A block of `send` for each peer. Without those this rank cannot take part, and the others must not
    /// wait for it.
    fn divide<E: Data>(&self, send: Result<Buffer>, counts: &[usize]) -> Result<Vec<Buffer>> {
        let (given, ranks) = (counts.len(), self.raw.targets().size());
        let blocks = send.and_then(|send| match given == ranks as usize {
            true => blocks::<E>(&send, counts),
            false => fail!(Count, "{given} counts were given for {ranks} ranks"),
        });
        blocks.inspect_err(|error| self.raw.halt_collectives(error))
    }

    /// The `len` elements that a collective receives.
    fn collect<E: Data, C: crate::collective::Collective>(
        &self,
        len: usize,
        collective: impl FnOnce(Buffer) -> Result<C>,
    ) -> Result<Vec<E>> {
        let mut has_begun = false;
        let run = |buffer| {
            has_begun = true;
            self.raw.run_typed(&collective(buffer)?, Types::of::<E>)
        };
        // SAFETY: the collective is complete on return.
        let received = unsafe { receive_new(len, run) };
        // With no memory for the result, this rank cannot take part, and the others must not wait for it.
        received.inspect_err(|error| {
            if !has_begun {
                self.raw.halt_collectives(error);
            }
        })
    }

    pub(super) fn is_root(&self, root: u32) -> Result<bool> {
        if self.raw.remote_group().is_some() {
            fail!(Comm, "this call needs an intracommunicator; use the form that takes buffers");
        }
        Ok(root == self.rank())
    }
}

fn total(counts: &[usize]) -> usize {
    counts.iter().fold(0, |sum, &count| sum.saturating_add(count))
}
