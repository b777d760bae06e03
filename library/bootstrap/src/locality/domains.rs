//! The exchange of cache and NUMA domains among a node's processes.
//!
//! Each puts its own in the KVS. After a fence the node's first rank gets them all and puts the
//! list, which the others get once the addresses are published. So a node makes two lookups for
//! each rank, and a job in which no node is split makes none and reads no hardware.

use std::collections::HashMap;

use twill_transport::settings::Settings;

use super::Locality;
use crate::{Bootstrap, Error, Job};

/// Beyond this many members, collectives split a node by its domains.
pub const LARGEST_UNSPLIT: usize = 16;

/// As many as fit a value of every launcher.
const DOMAINS_PER_VALUE: usize = 120;

/// A launcher's key-value store (KVS). Every call blocks.
pub trait Store {
    /// Puts a value of at most 480 bytes, which others can get after the next fence.
    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), Error>;

    /// Waits for the whole world.
    fn fence(&mut self) -> Result<(), Error>;

    /// The value that `rank` put under `key`.
    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>, Error>;
}

/// The cache or NUMA domain of each rank on this process's node. All of them have the same map.
#[derive(Clone, Debug, Default)]
pub struct Domains(HashMap<u32, u32>);

impl Domains {
    /// The domain of `rank`. It is 0 where it is unknown, or the rank is not confined to one.
    pub fn domain_of(&self, rank: u32) -> u32 {
        self.0.get(&rank).copied().unwrap_or(0)
    }
}

/// An exchange of domains that is under way. It begins before [`Bootstrap::publish`], and
/// finishes after.
#[derive(Default)]
pub struct Survey {
    /// This process's domain.
    pub own: u32,
    /// The ranks on this node, if it takes part.
    ranks: Vec<u32>,
}

impl Survey {
    /// Every process of a world calls it.
    pub fn begin(bootstrap: &mut dyn Bootstrap, settings: &Settings) -> Result<Self, Error> {
        let Job { identity, size, nodes, .. } = bootstrap.job();
        if nodes.most_on_a_node(*size) <= LARGEST_UNSPLIT {
            return Ok(Self::default());
        }
        let me = identity.name.rank();
        let ranks: Vec<u32> =
            (0..*size).filter(|&rank| nodes.node_of(rank) == nodes.node_of(me)).collect();
        let Some(store) = bootstrap.store() else { return Ok(Self::default()) };
        let own = Locality::find_domain(me, settings);
        store.put(&own_key(me), &own.to_le_bytes())?;
        store.fence()?;
        if ranks[0] == me {
            for chunk in ranks.chunks(DOMAINS_PER_VALUE) {
                let domains = chunk.iter().map(|&rank| store.get(rank, &own_key(rank)));
                let list = domains.collect::<Result<Vec<_>, _>>()?.concat();
                store.put(&list_key(chunk), &list)?;
            }
        }
        Ok(Self { own, ranks })
    }

    /// The domains of this node's ranks.
    pub fn finish(self, bootstrap: &mut dyn Bootstrap) -> Result<Domains, Error> {
        let mut domains = Domains::default();
        let Some(store) = bootstrap.store() else { return Ok(domains) };
        for chunk in self.ranks.chunks(DOMAINS_PER_VALUE) {
            let list = store.get(self.ranks[0], &list_key(chunk))?;
            if list.len() != size_of_val(chunk) {
                return Err(Error("the launcher returned a damaged list of NUMA domains".into()));
            }
            let words = list.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
            domains.0.extend(chunk.iter().copied().zip(words));
        }
        Ok(domains)
    }
}

fn own_key(rank: u32) -> String {
    format!("twill-domain-{rank}")
}

fn list_key(ranks: &[u32]) -> String {
    format!("twill-domains-{}", ranks[0])
}
