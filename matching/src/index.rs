//! The deep part of a queue: entries in order of age, and by key.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::envelope::Key;

const NONE: u32 = u32::MAX;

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
    item: T,
}

/// The oldest and the newest of a list of nodes.
#[derive(Clone, Copy)]
struct Ends {
    oldest: u32,
    newest: u32,
}

pub(crate) struct Index<T> {
    nodes: Slab<Node<T>>,
    by_key: FxHashMap<Key, Ends>,
    all: Ends,
    inserted: u64,
    wildcards: usize,
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self {
            nodes: Slab::new(),
            by_key: FxHashMap::default(),
            all: Ends { oldest: NONE, newest: NONE },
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

    pub(crate) fn push(&mut self, key: Key, item: T) {
        assert!(self.nodes.len() < NONE as usize, "a queue holds under 2^32 entries");
        let (older, serial) = (self.all.newest, self.inserted);
        let node = Node { key, serial, older, newer: NONE, next_of_key: NONE, item };
        let slot = self.nodes.insert(node) as u32;
        self.inserted += 1;
        self.wildcards += usize::from(!key.pattern().is_exact());
        match older {
            NONE => self.all.oldest = slot,
            _ => self.nodes[older as usize].newer = slot,
        }
        self.all.newest = slot;
        match self.by_key.entry(key) {
            Entry::Vacant(vacant) => drop(vacant.insert(Ends { oldest: slot, newest: slot })),
            Entry::Occupied(mut ends) => {
                self.nodes[ends.get().newest as usize].next_of_key = slot;
                ends.get_mut().newest = slot;
            }
        }
    }

    /// The oldest entry under any of `keys`.
    #[inline]
    pub(crate) fn oldest_of(&self, keys: &[Key]) -> Option<Slot> {
        let heads = keys.iter().filter_map(|key| Some(self.by_key.get(key)?.oldest));
        heads.min_by_key(|&slot| self.nodes[slot as usize].serial).map(Slot)
    }

    /// Every entry, oldest first.
    pub(crate) fn by_age(&self) -> impl Iterator<Item = Slot> {
        self.follow(self.all.oldest, |node| node.newer)
    }

    /// The entries under `key`, oldest first.
    pub(crate) fn under(&self, key: Key) -> impl Iterator<Item = Slot> {
        self.follow(self.by_key.get(&key).map_or(NONE, |ends| ends.oldest), |node| node.next_of_key)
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
    pub(crate) fn remove(&mut self, Slot(slot): Slot) -> (Key, T) {
        let node = self.nodes.remove(slot as usize);
        self.wildcards -= usize::from(!node.key.pattern().is_exact());
        match node.older {
            NONE => self.all.oldest = node.newer,
            older => self.nodes[older as usize].newer = node.newer,
        }
        match node.newer {
            NONE => self.all.newest = node.older,
            newer => self.nodes[newer as usize].older = node.older,
        }
        let Entry::Occupied(mut ends) = self.by_key.entry(node.key) else {
            unreachable!("every node is filed under its key")
        };
        if ends.get().oldest != slot {
            let mut before = ends.get().oldest;
            while self.nodes[before as usize].next_of_key != slot {
                before = self.nodes[before as usize].next_of_key;
            }
            self.nodes[before as usize].next_of_key = node.next_of_key;
            if node.next_of_key == NONE {
                ends.get_mut().newest = before;
            }
        } else if node.next_of_key == NONE {
            ends.remove();
        } else {
            ends.get_mut().oldest = node.next_of_key;
        }
        (node.key, node.item)
    }
}
