//! A team: the context and group on which collectives run. Every communicator embeds one.

use std::{ops::Deref, ptr, sync::Arc};

use once_cell::race::OnceRef;
use twill_matching::{ContextId, Envelope, Pattern};

use super::{Choice, Kind, Layout, Order, Resources, call::State, operations::Shape, select::Case};
use crate::{
    Buffer, Result,
    group::{Address, Group},
    op::Op,
    pt2pt::{Engine, SendFlags, SharedContext},
    worker::{Origin, Request},
};

/// Whatever embeds a team.
type Owner = Arc<dyn Deref<Target = Team> + Send + Sync>;

pub(crate) struct Team {
    pub engine: Arc<Engine>,
    pub id: ContextId,
    /// This process's rank in `group`.
    pub rank: u32,
    /// The processes that the ranks in sends and receives name: for an intercommunicator the remote
    /// group, and otherwise `group`.
    pub targets: Group,
    pub context: SharedContext,
    pub group: Group,
    /// For an intercommunicator, the team over `group` alone.
    local: Option<Owner>,
    /// Caches [`Self::plain_layout`]. It is really borrowed from `group`.
    plain_layout: OnceRef<'static, Layout>,
    pub(super) state: State,
}

impl Team {
    /// This process is in `group`, and `context` is the active context `id`.
    #[inline]
    pub(crate) fn new(
        engine: &Arc<Engine>,
        (id, context): (ContextId, SharedContext),
        (group, targets): (Group, Group),
        local: Option<Owner>,
    ) -> Self {
        Self {
            engine: Arc::clone(engine),
            id,
            rank: group.rank().expect("a process makes only communicators that it is in"),
            targets,
            context,
            group,
            local,
            plain_layout: OnceRef::new(),
            state: State::default(),
        }
    }

    #[inline(always)]
    pub(super) fn is_inter(&self) -> bool {
        self.local.is_some()
    }

    /// The team over this process's own group.
    pub(super) fn local(&self) -> &Self {
        self.local.as_ref().map_or(self, |local| local)
    }

    #[inline(always)]
    pub(super) fn shape(&self) -> Shape {
        Shape {
            rank: self.rank as usize,
            size: self.group.size() as usize,
            peers: self.targets.size() as usize,
            is_inter: self.is_inter(),
        }
    }

    /// Fails if no collective can run, because of a revoke or a failure that the job outlives.
    #[inline(always)]
    pub(super) fn check_not_halted(&self) -> Result<()> {
        self.context.halt().map_or(Ok(()), |halt| Err(halt.error().clone()))
    }

    /// The layout of an intracommunicator whose calls are not checked. After the
    /// first call, it costs such a team one load.
    #[inline(always)]
    pub(super) fn plain_layout(&self) -> Option<&Layout> {
        self.plain_layout.get().or_else(|| self.cache_plain_layout())
    }

    #[cold]
    fn cache_plain_layout(&self) -> Option<&Layout> {
        if self.is_inter() || self.engine.is_checked() {
            return None;
        }
        let layout = Layout::of_group(&self.group, &self.engine);
        // SAFETY: `group` is never replaced and keeps its layout boxed for as long as it lives, and
        // `plain_layout` lends it for no longer than `self`.
        let _ = self.plain_layout.set(unsafe { &*ptr::from_ref(layout) });
        Some(layout)
    }

    /// The layout of this process's own group.
    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        self.plain_layout().unwrap_or_else(|| Layout::of_group(&self.group, &self.engine))
    }

    /// The algorithm that blocking calls on an intracommunicator use once they have their shared
    /// segment.
    pub(crate) fn choice(&self, kind: Kind, bytes: usize, op: Option<&Op>) -> Choice {
        let subgroup = &self.layout().top;
        let slot = self.state.slot_if_any(Order::Blocking, subgroup.id);
        let may_share = self.engine.chapter::<Resources>().segments.is_some()
            && slot.is_none_or(|slot| !slot.was_refused());
        let commutes = op.is_none_or(Op::commutes);
        subgroup.tuning.choose(kind, Case { subgroup, bytes, commutes, may_share })
    }

    /// Starts a send with any tag, internal ones too, to a rank that is known to exist. `wakes` is
    /// as for [`Request::start`].
    #[inline]
    pub(crate) fn send(&self, buffer: Buffer, to: u32, tag: i32, wakes: bool) -> Request {
        if let Some(error) = self.context.refusal(tag) {
            return Request::ready(error.clone().into());
        }
        let peer = self.targets.address(to).expect("an algorithm names only members");
        self.send_to(peer, buffer, tag, SendFlags { synchronous: false, wakes })
    }

    #[inline(always)]
    pub(crate) fn send_to(
        &self,
        peer: Address,
        buffer: Buffer,
        tag: i32,
        flags: SendFlags,
    ) -> Request {
        self.engine.start_send(
            peer,
            (&self.context, Envelope { source: self.rank, tag }),
            buffer,
            flags,
        )
    }

    /// Starts a receive with any tag, internal ones too.
    #[inline(always)]
    pub(crate) fn receive(&self, pattern: Pattern, buffer: Buffer, wakes: bool) -> Request {
        let (request, completer) =
            Request::start(Origin::Receive { context: self.id, pattern }, wakes);
        self.engine.post_receive(&self.context, pattern, buffer, completer);
        request
    }
}
