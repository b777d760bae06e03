//! Typed collectives.

use super::{Communicator, Threading, lend, lend_mut};
use crate::{
    Result,
    collective::{Allreduce, Barrier, Choice, Kind, Layout},
    datatype::{Datatype, Element},
    op::Op,
};

impl<T: Threading> Communicator<'_, T> {
    /// Waits until every member has entered.
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.raw.run(&Barrier)
    }

    /// Gives every member the reduction of all members' `data`, element by element.
    #[inline]
    pub fn allreduce<E: Element>(&self, data: &[E], result: &mut [E], op: &Op) -> Result<()> {
        let reduction = op.bind(&Datatype::of::<E>())?;
        // SAFETY: the collective is complete on return.
        let (send, receive) = unsafe { (Some(lend(data)), lend_mut(result)) };
        self.raw.run(&Allreduce { send, receive, reduction })
    }

    /// How the members lie on nodes.
    pub fn layout(&self) -> &Layout {
        self.raw.layout().expect("this API has only intracommunicators")
    }

    /// The algorithm that a collective of `kind` on `bytes` settles on, and why.
    pub fn choice(&self, kind: Kind, bytes: usize, op: Option<&Op>) -> Choice {
        self.raw.choice(kind, bytes, op).expect("this API has only intracommunicators")
    }
}
