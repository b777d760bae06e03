//! The control thread's work for one VCI: its timers, its ports' events, and its shutdown.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst, mpsc},
    time::{Duration, Instant},
};

use twill_transport::{ProcessName, log::warn_once_a_node};

use super::{Command, connections::Connections};
use crate::{
    datagram::Locked,
    device::Event,
    resources::Resources,
    stream::{Micros, Status},
};

/// While only a solicited datagram would wake the thread, it looks this often anyway: that datagram
/// is dropped if others have filled the receive queue.
const BACKSTOP: Duration = Duration::from_millis(200);

pub struct Vci {
    /// One of its descriptors is readable.
    pub is_signalled: bool,
    connections: Connections,
    pub resources: Arc<Resources>,
    next_tick: Instant,
    next_look: Instant,
    shutdown: Option<Shutdown>,
    /// Last, so that the receiver hears of its end after all the rest.
    _alive: mpsc::Sender<()>,
}

enum Shutdown {
    /// Those that have not closed by then are aborted.
    ClosingConnections(Instant),
    /// Peers that are only idle are told of it until then.
    Telling(Instant),
    /// The last acknowledgements have until then to leave.
    Flushing(Instant),
    Done,
}

impl Vci {
    pub fn new(resources: Arc<Resources>, alive: mpsc::Sender<()>) -> Self {
        let now = Instant::now();
        Self {
            is_signalled: true,
            connections: Connections::new(resources.clone()),
            next_tick: now + resources.options.probe_interval(),
            next_look: now,
            resources,
            shutdown: None,
            _alive: alive,
        }
    }

    pub fn has_shut_down(&self) -> bool {
        matches!(self.shutdown, Some(Shutdown::Done))
    }

    pub fn deadline(&self) -> Instant {
        self.connections
            .deadline()
            .into_iter()
            .fold(self.next_tick.min(self.next_look), Instant::min)
    }

    /// Does what is due.
    pub fn serve(&mut self, added: &mut Vec<Self>) {
        let (resources, now) = (self.resources.clone(), Instant::now());
        let is_tick = now >= self.next_tick;
        let mut is_news = false;
        if is_tick || now >= self.next_look || self.is_signalled || self.shutdown.is_some() {
            is_news = self.serve_datagrams(now, is_tick);
        }
        while let Some(command) = resources.commands.0.pop() {
            is_news = true;
            match command {
                Command::AddVci(vci) => added.push(*vci),
                Command::Resolved => resources.datagrams.lock().flush_soon(),
                Command::ShutDown => {
                    self.shutdown =
                        Some(Shutdown::ClosingConnections(now + resources.options.timeout));
                    self.connections.shut_down(false);
                    resources.datagrams.lock().streams.begin_shutdown();
                }
                command => self.connections.execute(command),
            }
        }
        if is_tick {
            self.next_tick = now + resources.options.probe_interval();
            self.connections.tick();
        }
        is_news |= self.connections.advance(now);
        self.advance_shutdown(now);
        // The engine arms the queues after this store, under the lock that was just released.
        if is_news && resources.sleep.load(SeqCst) != 0 {
            resources.wake.notify();
        }
    }

    /// Returns whether the engine may have something new to do.
    fn serve_datagrams(&mut self, now: Instant, is_tick: bool) -> bool {
        let resources = &self.resources;
        let mut is_news =
            std::mem::take(&mut self.is_signalled) && resources.datagrams.drain_channels();
        let mut datagrams = resources.datagrams.lock();
        let is_away = !std::mem::take(&mut datagrams.was_polled) || self.shutdown.is_some();
        datagrams.arm(is_away || resources.sleep.load(SeqCst) != 0);
        // A bounded number, so that timers run and others get the lock under a flood.
        let polls = (0..8).take_while(|_| datagrams.poll()).count();
        is_news |= polls > 0;
        self.next_look = match (polls, is_away) {
            (8, _) => now,
            (_, true) => now + resources.options.probe_interval(),
            (_, false) => now + BACKSTOP,
        };
        let micros = datagrams.now();
        if is_tick && self.shutdown.is_none() {
            datagrams.streams.tick(micros);
        }
        if datagrams.take_timer() || micros >= datagrams.streams.deadline {
            for (peer, silence) in datagrams.streams.retransmit(micros) {
                self.report_silence(&mut datagrams, peer, silence);
                is_news = true;
            }
        }
        datagrams.flush_soon();
        is_news
    }

    fn report_silence(&self, datagrams: &mut Locked<'_>, peer: ProcessName, silence: Micros) {
        let reason = self.connections.last_failure(peer).map(str::to_owned).or_else(|| {
            let why = datagrams.streams.wire.last_error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
            let cause = format!(
                "no answer in {:?}{why}: the peer is dead or stopped, or the ports do not reach each \
                 other; see TWILL_VERBS_PORTS and TWILL_PEER_TIMEOUT",
                Duration::from_micros(silence)
            );
            let (node, local) = datagrams.streams.node(peer)?;
            let path = node.best(local)?;
            Some(self.resources.rails[path.here()].describe_failure(&node.ports[path.there()], cause))
        });
        let can_continue =
            self.resources.options.has_fallback && datagrams.streams.can_hand_off(peer);
        datagrams.end(
            peer,
            if can_continue { Status::Silent } else { Status::Failed },
            reason.unwrap_or_default(),
        );
    }

    fn advance_shutdown(&mut self, now: Instant) {
        let Some(shutdown) = &mut self.shutdown else { return };
        if matches!(shutdown, Shutdown::ClosingConnections(until) if now > *until) {
            self.connections.shut_down(true);
        }
        let mut datagrams = self.resources.datagrams.lock();
        datagrams.streams.wire.queues.iter_mut().for_each(|queue| queue.signals_all = true);
        if let (Shutdown::ClosingConnections(_), true) =
            (&shutdown, self.connections.have_all_closed())
        {
            *shutdown = Shutdown::Telling(now + self.resources.options.timeout);
        }
        if let (Shutdown::Telling(until), micros) = (&shutdown, datagrams.now())
            && datagrams.streams.advance_shutdown(now < *until, micros)
        {
            *shutdown = Shutdown::Flushing(now + Duration::from_millis(100));
        }
        if let Shutdown::Flushing(until) = *shutdown {
            let wire = &mut datagrams.streams.wire;
            match now > until
                || !wire.is_resolving() && wire.queues.iter_mut().all(|queue| queue.has_sent_all())
            {
                true => *shutdown = Shutdown::Done,
                false => self.next_look = now + Duration::from_micros(50),
            }
        }
    }

    pub fn handle_event(&mut self, device: &str, event: &Event) {
        let resources = self.resources.clone();
        let rails = resources
            .rails
            .iter()
            .enumerate()
            .filter(|(_, rail)| rail.domain.device().name() == device);
        for (index, rail) in rails {
            let (cause, is_down) = match *event {
                Event::PortChanged(port, what) if port == rail.port.number => {
                    (what, !rail.is_active())
                }
                Event::Fatal(cause) => (cause, true),
                Event::QueuePairFailed(number, cause) => {
                    self.connections.fail_queue_pair(index, number, cause);
                    continue;
                }
                _ => continue,
            };
            _ = rail.first_event.set(cause);
            let mut datagrams = resources.datagrams.lock();
            datagrams.streams.local.is_down[index] = is_down;
            let has_another =
                datagrams.streams.local.is_down[..resources.rails.len()].contains(&false);
            drop(datagrams);
            if is_down && has_another {
                let warning = format_args!(
                    "port {} is lost ({cause}); its traffic moves to the other ports",
                    rail.name
                );
                warn_once_a_node(resources.identity.name.world(), &rail.name, warning);
            }
            // The only port may be back before any retry runs out.
            if is_down && (has_another || matches!(event, Event::Fatal(_))) {
                self.connections.leave_rail(index, cause, has_another);
            }
        }
    }
}
