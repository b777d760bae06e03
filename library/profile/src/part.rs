//! The profile of some ranks. Parts merge in any order, up a tree or from files.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Cause, Cell, Counter, Peers, Profile, Transport, timeline::Event};

const MOST_SITES: usize = 500;
const MOST_CAUSES: usize = 8;
/// While parts merge, a rank that is not yet among the worst may still become so.
const MOST_CANDIDATES: usize = 64;

/// What some ranks have recorded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Part {
    /// Nothing is cut from it yet, or in order.
    pub profile: Profile,
    /// How long these ranks waited for each rank of the world.
    pub(crate) caused: BTreeMap<u32, f64>,
    /// The bytes of each transport's busiest pair.
    busiest: BTreeMap<String, u64>,
    pub(crate) events: Vec<Event>,
    /// Where they are to go.
    pub timeline: Option<std::ffi::OsString>,
}

impl Part {
    /// Its form in a message or a file.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        ciborium::into_writer(self, &mut bytes).expect("all its types have a form in CBOR");
        bytes
    }

    /// Takes the next part from `bytes`, if a whole one is there.
    pub fn decode(bytes: &mut &[u8]) -> Option<Self> {
        ciborium::from_reader(bytes).ok()
    }

    /// Adds what the only rank of this part has sent `to` another. It is called once for each transport.
    pub fn add_traffic(&mut self, to: u32, transport: &str, messages: u64, bytes: u64) {
        let (bin, [own]) = (Peers::bin_for(self.profile.size), &mut self.profile.ranks[..]) else {
            return;
        };
        let (from, name) = (own.rank, transport.to_owned());
        (own.sent, own.peers) = (own.sent + bytes, own.peers + 1);
        let [row, column] = [from, to].map(|it| it / bin * bin);
        let cell = Cell { from: row, to: column, transport: name.clone(), messages, bytes };
        self.profile.peers.cells.push(cell);
        self.add_transport(
            Transport { name, pairs: 1, messages, bytes, busiest: [from, to] },
            bytes,
        );
    }

    /// Adds a counter of the only rank of this part.
    pub fn add_counter(&mut self, name: String, value: u64) {
        if let ([own], 1..) = (&self.profile.ranks[..], value) {
            self.profile.counters.push(Counter {
                name,
                total: value,
                max: value,
                max_rank: own.rank,
            });
        }
    }

    fn add_transport(&mut self, new: Transport, most: u64) {
        let record = self.busiest.entry(new.name.clone()).or_default();
        let transports = &mut self.profile.peers.transports;
        match transports.iter_mut().find(|it| it.name == new.name) {
            Some(it) => {
                it.pairs = it.pairs.saturating_add(new.pairs);
                it.messages = it.messages.saturating_add(new.messages);
                it.bytes = it.bytes.saturating_add(new.bytes);
                it.busiest = if most > *record { new.busiest } else { it.busiest };
            }
            None => transports.push(new),
        }
        *record = most.max(*record);
    }

    /// The ranks of all `parts` together. The lowest gives the command and the settings.
    pub fn merge(mut parts: Vec<Self>) -> Self {
        parts.sort_by_key(|it| it.profile.ranks.first().map_or(u32::MAX, |it| it.rank));
        let mut parts = parts.into_iter();
        let mut all = parts.next().unwrap_or_default();
        let mut hosts: BTreeMap<_, _> = all.profile.hosts.iter().cloned().zip(0..).collect();
        for Self { profile: mut other, caused, busiest, events, .. } in parts {
            for rank in &mut other.ranks {
                let name = other.hosts.get(rank.host as usize).cloned().unwrap_or_default();
                rank.host = *hosts.entry(name).or_insert_with_key(|name| {
                    all.profile.hosts.push(name.clone());
                    all.profile.hosts.len() as u32 - 1
                });
            }
            for transport in other.peers.transports {
                let most = busiest.get(&transport.name).copied().unwrap_or(0);
                all.add_transport(transport, most);
            }
            caused.into_iter().for_each(|(rank, it)| *all.caused.entry(rank).or_default() += it);
            all.events.extend(events);
            let own = &mut all.profile;
            own.started = own.started.min(other.started);
            own.ranks.extend(other.ranks);
            own.functions.extend(other.functions);
            own.sites.extend(other.sites);
            own.regions.extend(other.regions);
            own.peers.cells.extend(other.peers.cells);
            own.counters.extend(other.counters);
        }
        combine_all(&mut all.profile);
        all
    }

    /// The profile of a part that [`Self::merge`] has made.
    pub fn into_profile(self) -> Profile {
        let mut profile = self.profile;
        profile.peers.bin = Peers::bin_for(profile.size);
        for rank in &mut profile.ranks {
            rank.caused = self.caused.get(&rank.rank).copied().unwrap_or(0.0);
        }
        profile.functions.sort_by(|a, b| b.cost.seconds.total.total_cmp(&a.cost.seconds.total));
        profile.regions.sort_by(|a, b| b.seconds.total.total_cmp(&a.seconds.total));
        profile.sites.sort_by(|a, b| b.cost.seconds.total.total_cmp(&a.cost.seconds.total));
        profile.sites.truncate(MOST_SITES);
        profile.sites.iter_mut().for_each(|it| it.waited_for.truncate(MOST_CAUSES));
        profile
    }
}

fn combine_all(profile: &mut Profile) {
    combine(&mut profile.ranks, |it| it.rank, |_, _| {});
    combine(
        &mut profile.functions,
        |it| it.name.clone(),
        |sum, it| {
            sum.cost.merge(&it.cost);
            sum.sizes.append(&mut it.sizes);
        },
    );
    for function in &mut profile.functions {
        combine(
            &mut function.sizes,
            |it| it.up_to,
            |sum, it| {
                (sum.calls, sum.seconds) =
                    (sum.calls.saturating_add(it.calls), sum.seconds + it.seconds)
            },
        );
    }
    combine(
        &mut profile.sites,
        |it| (it.function.clone(), it.location.clone()),
        |sum, it| {
            sum.cost.merge(&it.cost);
            sum.waited_for.append(&mut it.waited_for);
        },
    );
    for causes in profile.sites.iter_mut().map(|it| &mut it.waited_for) {
        combine(causes, |it: &Cause| it.rank, |sum, it| sum.seconds += it.seconds);
        causes.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        causes.truncate(MOST_CANDIDATES);
    }
    combine(
        &mut profile.regions,
        |it| it.name.clone(),
        |sum, it| {
            sum.entries = sum.entries.saturating_add(it.entries);
            sum.seconds.merge(&it.seconds);
            sum.mpi.merge(&it.mpi);
        },
    );
    combine(
        &mut profile.peers.cells,
        |it| (it.from, it.to, it.transport.clone()),
        |sum, it| {
            sum.messages = sum.messages.saturating_add(it.messages);
            sum.bytes = sum.bytes.saturating_add(it.bytes);
        },
    );
    combine(
        &mut profile.counters,
        |it| it.name.clone(),
        |sum, it| {
            sum.total = sum.total.saturating_add(it.total);
            if it.max > sum.max {
                (sum.max, sum.max_rank) = (it.max, it.max_rank);
            }
        },
    );
}

/// Sorts `list` by `key`, and makes one entry of those with the same.
fn combine<T, K: Ord>(list: &mut Vec<T>, key: impl Fn(&T) -> K, add: impl Fn(&mut T, &mut T)) {
    list.sort_by_cached_key(&key);
    list.dedup_by(|next, sum| (key(next) == key(sum)).then(|| add(sum, next)).is_some());
}
