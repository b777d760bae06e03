//! Which contexts exist, and the messages of those that do not exist yet.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::ContextId;

/// Where a context is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContextState {
    /// A creation in flight, or a live ancestor's unissued child number, may yet give this id.
    NotYetCreated,
    /// Its creation is under way.
    Reserved,
    /// Its messages are matched.
    Active,
    /// It can never be active again.
    Retired,
}

/// The contexts of type `C` in one process, and the pending list of messages of type `M`.
///
/// It keeps nothing for a retired context: an id is retired when nothing alive could explain it.
/// Methods that can retire pending messages return them, so that their senders get an answer.
pub struct Directory<C, M> {
    live: FxHashMap<ContextId, Live<C>>,
    /// Each context's early messages, in arrival order.
    pending: BTreeMap<ContextId, Vec<M>>,
    /// Creations in flight that have yet to learn their root.
    minting: usize,
}

struct Live<C> {
    /// `None` while reserved, so that a lookup has nothing to mistake for a communicator.
    context: Option<C>,
    /// Child numbers below this have been given out.
    issued: u64,
}

impl<C, M> Default for Directory<C, M> {
    fn default() -> Self {
        Self { live: FxHashMap::default(), pending: BTreeMap::new(), minting: 0 }
    }
}

impl<C, M> Directory<C, M> {
    /// The context with `id`, if it is active.
    #[inline(always)]
    pub fn get(&self, id: ContextId) -> Option<&C> {
        self.live.get(&id)?.context.as_ref()
    }

    /// Every active context, once.
    pub fn active(&self) -> impl Iterator<Item = &C> {
        self.live.values().filter_map(|live| live.context.as_ref())
    }

    /// The id of every context that is active or reserved.
    pub fn ids(&self) -> impl Iterator<Item = ContextId> {
        self.live.keys().copied()
    }

    /// The number of creations that have yet to learn their root.
    pub fn minting(&self) -> usize {
        self.minting
    }

    /// Every pending message.
    pub fn pending(&self) -> impl Iterator<Item = (ContextId, &M)> {
        self.pending.iter().flat_map(|(&id, messages)| messages.iter().map(move |each| (id, each)))
    }

    /// The state of the context with `id`.
    pub fn state(&self, id: ContextId) -> ContextState {
        let unissued = |(ancestor, number)| {
            self.live.get(&ancestor).is_some_and(|live: &Live<C>| number >= live.issued)
        };
        match self.live.get(&id) {
            Some(Live { context: Some(_), .. }) => ContextState::Active,
            Some(_) => ContextState::Reserved,
            None if self.minting > 0 || id.lineage().any(unissued) => ContextState::NotYetCreated,
            None => ContextState::Retired,
        }
    }

    /// Keeps a message for which [`Self::get`] found no context.
    ///
    /// If the id then looks retired, follow with [`Self::sweep`], but through the inbox: the
    /// creation that explains the message may be waiting there.
    pub fn defer(&mut self, id: ContextId, message: M) {
        self.pending.entry(id).or_default().push(message);
    }

    /// Removes the oldest pending message of `id` that is `chosen`.
    pub fn withdraw(&mut self, id: ContextId, chosen: impl Fn(&M) -> bool) -> Option<M> {
        let messages = self.pending.get_mut(&id)?;
        let message = messages.remove(messages.iter().position(chosen)?);
        if messages.is_empty() {
            self.pending.remove(&id);
        }
        Some(message)
    }

    /// Notes a creation that will learn its root from other processes. Call it before sending
    /// anything of that creation.
    pub fn begin_minting(&mut self) {
        self.minting += 1;
    }

    /// Ends such a creation, after its context was reserved or activated, or it gave none.
    #[must_use]
    pub fn end_minting(&mut self) -> Vec<M> {
        self.minting -= 1;
        if self.minting > 0 || self.pending.is_empty() {
            return Vec::new();
        }
        self.evict(self.pending.keys().copied().collect())
    }

    /// Notes that `id` is being created. Its messages wait, and lookups do not see it.
    pub fn reserve(&mut self, id: ContextId) {
        self.issue(id);
    }

    /// Makes `id` active and gives `replay` its pending messages in arrival order. No arrival can
    /// come between the two, since the directory is borrowed throughout.
    ///
    /// # Panics
    /// If `id` is active already.
    pub fn activate(&mut self, id: ContextId, context: C, mut replay: impl FnMut(&C, M)) {
        let early = self.pending.remove(&id);
        let slot = &mut self.issue(id).context;
        assert!(slot.is_none(), "context {id:?} was created twice");
        let context = slot.insert(context);
        early.into_iter().flatten().for_each(|message| replay(context, message));
    }

    /// Ends `id` for good, whether it was active, reserved, or a child that this process is no
    /// member of.
    #[must_use]
    pub fn retire(&mut self, id: ContextId) -> Vec<M> {
        if self.live.remove(&id).is_none() {
            self.note_issued(id);
        }
        self.sweep(id)
    }

    /// Removes the pending messages of `id` and its descendants that nothing explains.
    #[must_use]
    pub fn sweep(&mut self, id: ContextId) -> Vec<M> {
        if self.pending.is_empty() {
            return Vec::new();
        }
        self.evict(self.pending.range(id.family()).map(|(&id, _)| id).collect())
    }

    fn evict(&mut self, mut suspects: Vec<ContextId>) -> Vec<M> {
        suspects.retain(|&id| self.state(id) == ContextState::Retired);
        suspects.iter().filter_map(|id| self.pending.remove(id)).flatten().collect()
    }

    fn issue(&mut self, id: ContextId) -> &mut Live<C> {
        self.note_issued(id);
        self.live.entry(id).or_insert(Live { context: None, issued: 0 })
    }

    fn note_issued(&mut self, id: ContextId) {
        if let Some((parent, number)) = id.lineage().last()
            && let Some(parent) = self.live.get_mut(&parent)
        {
            parent.issued = parent.issued.max(number + 1);
        }
    }
}
