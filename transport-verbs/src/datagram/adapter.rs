//! The [`Wire`] of real ports: a queue pair on each rail, and the address handles of peers' ports.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use bytemuck::bytes_of;
use rustc_hash::FxHashMap;

use super::{
    queue_pair::{DatagramQueuePair, Destination},
    resolver::Resolver,
};
use crate::{
    control::Commands,
    device::{AddressHandle, CompletionChannel, LinkLayer, Route},
    rail::Rail,
    stream::{Datagram, Wire},
};

const MAX_HANDLES: usize = 4096;
/// The most datagrams that wait for one address handle.
const MAX_WAITING: usize = 512;

/// How long a route that was unreachable is not tried again.
const RESOLVE_PAUSE: Duration = Duration::from_secs(2);

type Key = (usize, Route);

pub struct AdapterWire {
    pub queues: Vec<DatagramQueuePair>,
    /// Why the last address that could not be resolved could not.
    pub last_error: Option<String>,
    rails: Arc<[Rail]>,
    handles: FxHashMap<Key, Arc<AddressHandle>>,
    resolving: FxHashMap<Key, Vec<(Destination, Vec<u8>)>>,
    /// When each route was last found to be unreachable.
    unreachable: FxHashMap<Key, Instant>,
    resolver: Resolver,
}

impl AdapterWire {
    pub fn new(
        rails: &Arc<[Rail]>,
        channels: &[CompletionChannel],
        receives: u32,
        on_result: Commands,
    ) -> io::Result<Self> {
        let queues = rails.iter().zip(channels).map(|(rail, channel)| {
            let receives =
                if rail.address.is_standby() { (receives / 8).max(16) } else { receives };
            DatagramQueuePair::new(rail, channel, receives)
        });
        Ok(Self {
            queues: queues.collect::<io::Result<_>>()?,
            last_error: None,
            rails: rails.clone(),
            handles: FxHashMap::default(),
            resolving: FxHashMap::default(),
            unreachable: FxHashMap::default(),
            resolver: Resolver::new(on_result),
        })
    }

    /// Sends what has waited for an address handle or a slot, and returns whether none waits for a slot.
    #[inline]
    pub fn flush(&mut self) -> bool {
        if !self.resolving.is_empty() {
            for (rail, route, handle) in self.resolver.take_results() {
                if handle.is_err() {
                    self.unreachable.retain(|_, at| at.elapsed() < RESOLVE_PAUSE);
                    self.unreachable.insert((rail, route), Instant::now());
                }
                let waiting = self.resolving.remove(&(rail, route)).unwrap_or_default();
                if let Some(handle) = self.keep((rail, route), handle) {
                    waiting
                        .iter()
                        .for_each(|(to, bytes)| self.queues[rail].send(&handle, *to, [bytes, &[]]));
                }
            }
        }
        self.queues.iter_mut().fold(true, |is_flushed, queue| is_flushed & queue.flush())
    }

    pub fn is_resolving(&self) -> bool {
        !self.resolving.is_empty()
    }

    fn keep(&mut self, key: Key, handle: io::Result<AddressHandle>) -> Option<Arc<AddressHandle>> {
        let handle =
            Arc::new(handle.map_err(|error| self.last_error = Some(error.to_string())).ok()?);
        if self.handles.len() >= MAX_HANDLES {
            self.handles.retain(|_, _| fastrand::u8(..8) > 0);
        }
        self.handles.insert(key, handle.clone());
        Some(handle)
    }
}

impl Wire for AdapterWire {
    fn send(
        &mut self,
        Datagram { rail: index, to, header, data, is_solicited, confidence }: Datagram<'_>,
    ) {
        let (rail, parts) = (&self.rails[index], [bytes_of(&header), data]);
        let (key, to) =
            ((index, rail.route(&to.port, 0)), Destination { number: to.number, is_solicited });
        if let Some(handle) = self.handles.get(&key) {
            self.queues[index].send(handle, to, parts);
        } else if rail.port.link_layer == LinkLayer::InfiniBand {
            let handle = AddressHandle::new(&rail.domain, &key.1);
            self.keep(key, handle).inspect(|handle| self.queues[index].send(handle, to, parts));
        } else if self.resolving.contains_key(&key)
            || self.unreachable.get(&key).is_none_or(|at| at.elapsed() >= RESOLVE_PAUSE)
                && self.resolver.start(index, &rail.domain, key.1, confidence)
        {
            let waiting = self.resolving.entry(key).or_default();
            waiting.extend((waiting.len() < MAX_WAITING).then(|| (to, parts.concat())));
        }
    }
}
