//! The deep part of a queue: entries in order of age, and by key.

use slab::Slab;

use crate::envelope::Key;

const NONE: u32 = u32::MAX;
const FIRST_BUCKETS: usize = 64;

/// An entry's position in an [`Index`], valid until that entry is removed.
#[derive(Clone, Copy)]
pub(crate) struct Slot(u32);

struct Node<T> {
    key: Key,
    /// Higher is newer.
    serial: u64,
    older: u32,
    newer: u32,
    next_of_key: u32,
    /// These two mean something only in the oldest node of a key.
    newest_of_key: u32,
    next_in_bucket: u32,
    item: T,
}

/// A hash table chained through the nodes themselves. A general one would hold each key a second
/// time and scatter its accesses, which doubles the cost of a match in a deep queue.
pub(crate) struct Index<T> {
    nodes: Slab<Node<T>>,
    /// Each starts a chain of the oldest nodes of its keys. Their number is a power of two.
    buckets: Vec<u32>,
    keys: usize,
    oldest: u32,
    newest: u32,
    inserted: u64,
    wildcards: usize,
}

/// Where a key's oldest node is or would be, and the node before it in its bucket.
#[derive(Clone, Copy)]
struct Chain {
    bucket: usize,
    before: u32,
    head: u32,
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self {
            nodes: Slab::new(),
            buckets: vec![NONE; FIRST_BUCKETS],
            keys: 0,
            oldest: NONE,
            newest: NONE,
            inserted: 0,
            wildcards: 0,
        }
    }
}

impl<T> Index<T> {
    pub(crate) fn capacity(&self) -> usize {
        self.nodes.capacity()
    }

    pub(crate) fn has_wildcards(&self) -> bool {
        self.wildcards > 0
    }

    #[inline(always)]
    fn node(&mut self, slot: u32) -> &mut Node<T> {
        &mut self.nodes[slot as usize]
    }

    #[inline(always)]
    fn chain(&self, key: Key) -> Chain {
        let bucket = key.hash() & (self.buckets.len() - 1);
        let (mut before, mut head) = (NONE, self.buckets[bucket]);
        while let Some(node) = self.nodes.get(head as usize).filter(|node| node.key != key) {
            (before, head) = (head, node.next_in_bucket);
        }
        Chain { bucket, before, head }
    }

    /// Puts `slot` in the place of the chain's head.
    #[inline(always)]
    fn relink(&mut self, chain: Chain, slot: u32) {
        match chain.before {
            NONE => self.buckets[chain.bucket] = slot,
            before => self.node(before).next_in_bucket = slot,
        }
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, key: Key, item: T) {
        assert!(self.nodes.len() < NONE as usize, "a queue holds under 2^32 entries");
        if self.keys * 2 >= self.buckets.len() {
            self.double_buckets();
        }
        let (chain, slot, older) = (self.chain(key), self.nodes.vacant_key() as u32, self.newest);
        self.nodes.insert(Node {
            key,
            serial: self.inserted,
            older,
            newer: NONE,
            next_of_key: NONE,
            newest_of_key: slot,
            next_in_bucket: NONE,
            item,
        });
        self.inserted += 1;
        self.wildcards += usize::from(!key.pattern().is_exact());
        match older {
            NONE => self.oldest = slot,
            _ => self.node(older).newer = slot,
        }
        self.newest = slot;
        if chain.head == NONE {
            self.keys += 1;
            self.relink(chain, slot);
        } else {
            let last = std::mem::replace(&mut self.node(chain.head).newest_of_key, slot);
            self.node(last).next_of_key = slot;
        }
    }

    #[cold]
    fn double_buckets(&mut self) {
        let doubled = vec![NONE; self.buckets.len() * 2];
        for mut head in std::mem::replace(&mut self.buckets, doubled) {
            while let Some(node) = self.nodes.get_mut(head as usize) {
                let bucket = node.key.hash() & (self.buckets.len() - 1);
                let first = std::mem::replace(&mut self.buckets[bucket], head);
                head = std::mem::replace(&mut node.next_in_bucket, first);
            }
        }
    }

    /// The oldest entry under `key`.
    #[inline(always)]
    pub(crate) fn oldest_under(&self, key: Key) -> Option<Slot> {
        Some(self.chain(key).head).filter(|&head| head != NONE).map(Slot)
    }

    /// The oldest entry under any of `keys`.
    pub(crate) fn oldest_of(&self, keys: [Key; 4]) -> Option<Slot> {
        let heads = keys.into_iter().filter_map(|key| self.oldest_under(key));
        heads.min_by_key(|slot| self.nodes[slot.0 as usize].serial)
    }

    /// Every entry, oldest first.
    pub(crate) fn by_age(&self) -> impl Iterator<Item = Slot> {
        self.follow(self.oldest, |node| node.newer)
    }

    /// The entries under `key`, oldest first.
    pub(crate) fn under(&self, key: Key) -> impl Iterator<Item = Slot> {
        self.follow(self.chain(key).head, |node| node.next_of_key)
    }

    fn follow(&self, first: u32, link: fn(&Node<T>) -> u32) -> impl Iterator<Item = Slot> {
        let slot = |at: u32| (at != NONE).then_some(Slot(at));
        std::iter::successors(slot(first), move |at| slot(link(&self.nodes[at.0 as usize])))
    }

    pub(crate) fn get(&self, slot: Slot) -> (Key, &T) {
        let node = &self.nodes[slot.0 as usize];
        (node.key, &node.item)
    }

    /// Takes constant time for the oldest entry of a key, which is all that matching removes.
    #[inline(always)]
    pub(crate) fn remove(&mut self, Slot(slot): Slot) -> (Key, T) {
        let chain = self.chain(self.nodes[slot as usize].key);
        let node = self.nodes.remove(slot as usize);
        self.wildcards -= usize::from(!node.key.pattern().is_exact());
        match node.older {
            NONE => self.oldest = node.newer,
            older => self.node(older).newer = node.newer,
        }
        match node.newer {
            NONE => self.newest = node.older,
            newer => self.node(newer).older = node.older,
        }
        if chain.head != slot {
            self.unlink_later(chain.head, slot, node.next_of_key);
        } else if node.next_of_key == NONE {
            self.keys -= 1;
            self.relink(chain, node.next_in_bucket);
        } else {
            let heir = self.node(node.next_of_key);
            (heir.newest_of_key, heir.next_in_bucket) = (node.newest_of_key, node.next_in_bucket);
            self.relink(chain, node.next_of_key);
        }
        (node.key, node.item)
    }

    /// Takes `slot`, which `next` follows, out of the entries of the key that starts at `head`.
    #[cold]
    fn unlink_later(&mut self, head: u32, slot: u32, next: u32) {
        let mut before = head;
        while self.node(before).next_of_key != slot {
            before = self.node(before).next_of_key;
        }
        self.node(before).next_of_key = next;
        if next == NONE {
            self.node(head).newest_of_key = before;
        }
    }
}
