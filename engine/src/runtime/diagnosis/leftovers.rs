//! What `TWILL_CHECK` lists when a process finalizes: leaked requests and unreceived messages.

use twill_matching::{ContextId, Envelope, Pattern};

use crate::{
    protocol::{Context, Unexpected},
    request::{Origin, Request},
    runtime::{Engine, lock},
};

/// The most of each kind that a process lists.
const MOST: usize = 10;

#[derive(Default)]
pub(super) struct Leftovers {
    messages: List,
    requests: List,
}

#[derive(Default)]
struct List {
    count: usize,
    first: Vec<String>,
}

impl List {
    fn add(&mut self, item: impl FnOnce() -> String) {
        self.count += 1;
        self.first.extend((self.count <= MOST).then(item));
    }

    fn print(&self, rank: u32, kind: &str) {
        let more = (self.count > MOST).then(|| format!("and {} more", self.count - MOST));
        let line = |item: &String| {
            format!("twill: check: rank {rank}: {kind}: {}\n", twill_diagnosis::visible(item))
        };
        eprint!("{}", self.first.iter().chain(&more).map(line).collect::<String>());
    }
}

impl Engine {
    /// Notes a message that will never be received, with its context if that still exists.
    pub(crate) fn note_unreceived(
        &self,
        on: Option<&Context>,
        envelope: Envelope,
        it: &Unexpected,
    ) {
        if self.is_checked() && envelope.tag >= 0 {
            lock(&self.diagnosis.leftovers).messages.add(|| {
                let (len, Envelope { source, tag }) = (it.len(), envelope);
                let comm = on.map(|context| self.name_of_comm(context));
                let comm = comm.as_deref().unwrap_or("a communicator that was freed or never made");
                format!("{len} bytes from rank {source} with tag {tag} on {comm}")
            });
        }
    }

    /// Notes the messages that wait in `context`, which nothing will receive.
    pub(crate) fn note_all_unreceived(&self, context: &Context) {
        if self.is_checked() {
            let messages = context.queues.unexpected();
            messages.for_each(|(envelope, it)| self.note_unreceived(Some(context), envelope, it));
        }
    }

    /// Notes a request that the program has neither completed nor freed, or with `None`, such a
    /// persistent or generalized one. Finalizing lists them.
    pub fn note_leak(&self, request: Option<&Request>) {
        let what = match request.map(|it| it.slot().origin) {
            Some(Origin::Receive { context, pattern }) => self.describe_receive(context, pattern),
            Some(Origin::Send { peer }) => format!("a send to rank {} of its world", peer.rank),
            Some(Origin::Other) => "a send, collective or other nonblocking operation".into(),
            None => "a persistent or generalized request that was not freed".into(),
        };
        let state = match request.map(Request::is_complete) {
            Some(true) => ", which has ended but was not waited for",
            Some(false) => ", which has not ended",
            None => "",
        };
        lock(&self.diagnosis.leftovers).requests.add(|| what + state);
    }

    fn describe_receive(&self, id: ContextId, Pattern { source, tag }: Pattern) -> String {
        let context = self.await_turn(&self.poller).routes.contexts.get(id).cloned();
        let comm = context.map(|context| self.name_of_comm(&self.await_turn(&context)));
        let source = if source == Pattern::ANY_SOURCE {
            "any rank".into()
        } else {
            format!("rank {source}")
        };
        let tag = if tag == Pattern::ANY_TAG { "any tag".into() } else { format!("tag {tag}") };
        let comm = comm.as_deref().unwrap_or("a freed communicator");
        format!("a receive from {source} with {tag} on {comm}")
    }

    pub(super) fn report_leftovers(&self) {
        if !self.is_checked() {
            return;
        }
        let poller = self.await_turn(&self.poller);
        let contexts = &poller.routes.contexts;
        contexts.active().for_each(|context| self.note_all_unreceived(&self.await_turn(context)));
        contexts
            .pending()
            .for_each(|(_, (envelope, it))| self.note_unreceived(None, *envelope, it));
        drop(poller);
        let (rank, leftovers) = (self.job().identity.name.rank(), lock(&self.diagnosis.leftovers));
        leftovers.requests.print(rank, "leaked request");
        leftovers.messages.print(rank, "unreceived message");
    }
}
