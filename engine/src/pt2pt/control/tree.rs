//! Control messages up and down a binomial tree over a group, which need have no communicator.

use super::{Content, ControlPeer, Topic};
use crate::{
    Result,
    group::{Address, Group},
    pt2pt::Engine,
};

/// A group that has this process, in an exchange about one topic.
#[derive(Clone)]
pub(crate) struct Tree<'a> {
    pub(crate) engine: &'a Engine,
    pub(crate) group: &'a Group,
    pub(crate) leader: u32,
    pub(crate) topic: Topic,
}

impl Tree<'_> {
    /// How many ranks after the leader this process comes.
    fn position(&self) -> u32 {
        let rank = self.group.rank().expect("only members take part");
        (rank + self.group.size() - self.leader) % self.group.size()
    }

    fn at(&self, position: u32) -> Address {
        let rank = (position + self.leader) % self.group.size();
        self.group.address(rank).expect("the rank is below the size")
    }

    pub(crate) fn leads(&self) -> bool {
        self.position() == 0
    }

    fn parent(&self) -> Option<Address> {
        let position = self.position();
        (position > 0).then(|| self.at(position & (position - 1)))
    }

    /// From the nearest, whose subtree is the smallest.
    fn children(&self) -> impl DoubleEndedIterator<Item = Address> {
        let position = self.position();
        let below = (0..position.trailing_zeros().min(31)).map(move |bit| position + (1 << bit));
        below.filter(|&child| child < self.group.size()).map(|child| self.at(child))
    }

    /// The processes that this one exchanges messages with.
    pub(crate) fn neighbours(&self) -> impl Iterator<Item = Address> {
        self.parent().into_iter().chain(self.children())
    }

    /// Fails if the group's communicator has been halted.
    pub(crate) fn check(&self) -> Result<()> {
        self.engine.protocols.control.halt_of(&self.topic).map_or(Ok(()), Err)
    }

    fn with(&self, peer: Address) -> ControlPeer {
        ControlPeer { peer, topic: self.topic.clone() }
    }

    /// Gives the leader every member's items, in rank order from its own, or any member's error.
    /// The others get `None`. A [`Self::broadcast`] must follow.
    pub(crate) async fn gather<T: Content>(&self, mine: Result<Vec<T>>) -> Option<Result<Vec<T>>> {
        // Only the bytes that its items take bound the work of reading a list with a damaged length.
        const { assert!(size_of::<T>() > 0, "for no items, give an empty list of `Nothing`") };
        let append = |mut all: Vec<T>, theirs| {
            all.extend(theirs);
            Ok(all)
        };
        self.reduce(mine, append).await
    }

    /// As [`Self::gather`], with one value that each member makes of its own and its children's.
    pub(crate) async fn reduce<T: Content>(
        &self,
        mine: Result<T>,
        merge: impl Fn(T, T) -> Result<T>,
    ) -> Option<Result<T>> {
        let mut all = self.check().and(mine);
        for child in self.children() {
            let theirs = self.with(child).read::<T>(self.engine).await;
            all = all.and_then(|all| merge(all, theirs?));
        }
        let Some(parent) = self.parent() else { return Some(all) };
        // If the parent is lost, the broadcast fails.
        drop(self.with(parent).write(self.engine, &all));
        None
    }

    /// Gives every member the `result` that the leader alone has.
    pub(crate) async fn broadcast<T: Content>(&self, result: Option<Result<T>>) -> Result<T> {
        let result = match self.parent() {
            Some(parent) => self.with(parent).read(self.engine).await,
            None => result.expect("the leader has the result"),
        };
        let send = |child| self.with(child).write(self.engine, &result);
        for written in self.children().rev().map(send).collect::<Vec<_>>() {
            // The result holds for the others if a child is lost, which its first use then reports.
            let _ = written.await;
        }
        result
    }

    /// Every member's items, for every member. Nobody has them before all have entered.
    pub(crate) async fn share<T: Content>(&self, mine: Result<Vec<T>>) -> Result<Vec<T>> {
        self.broadcast(self.gather(mine).await).await
    }
}
