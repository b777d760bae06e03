//! Standard input, where its reader cannot simply inherit it: on another host, from a terminal, or
//! beside other readers.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use rustix::{process::getpgrp, stdio::stdin, termios::tcgetpgrp};

use crate::{HostId, Poller, Ready, pipe::read_some};

/// No signal marks a running job's move to the foreground, so it is polled.
const FOREGROUND_CHECK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct InputRelay {
    /// The hosts that have readers.
    hosts: BTreeSet<HostId>,
    /// Those that have not taken the last bytes yet.
    busy: BTreeSet<HostId>,
}

impl InputRelay {
    /// Records that `host` can take more.
    pub fn wanted_by(&mut self, host: HostId) {
        self.hosts.insert(host);
        self.busy.remove(&host);
    }

    pub fn remove(&mut self, host: HostId) {
        self.hosts.remove(&host);
        self.busy.remove(&host);
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        match self.is_wanted() {
            true if in_background() => poller.wake_at(Some(Instant::now() + FOREGROUND_CHECK)),
            true => poller.readable(const { &stdin() }),
            false => {}
        }
    }

    /// The next bytes and their hosts. No bytes mean the end.
    pub fn advance(&mut self, ready: &Ready) -> Option<(BTreeSet<HostId>, Vec<u8>)> {
        (self.is_wanted() && ready.contains(stdin()) && !in_background()).then_some(())?;
        let bytes = read_some(stdin());
        if bytes.as_ref().is_some_and(Vec::is_empty) {
            return None;
        }
        self.busy = self.hosts.clone();
        Some((self.hosts.clone(), bytes.unwrap_or_default()))
    }

    fn is_wanted(&self) -> bool {
        !self.hosts.is_empty() && self.busy.is_empty()
    }
}

/// Whether the launcher is a background job, which a read would stop with `SIGTTIN`.
fn in_background() -> bool {
    tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != getpgrp())
}
