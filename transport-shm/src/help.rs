//! Copying for a peer's transfer, so that two cores work on it.

use std::{collections::VecDeque, ptr};

use bytemuck::{Pod, Zeroable};
use twill_transport::Region;

use crate::{
    attach::{PeerMemory, Route},
    claim::{Chunks, Claim},
    heap,
    ring::{CLAIMS, INLINE},
};

/// The payload of a request for help, in the helper's terms.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Request {
    pub here: u64,
    pub there: u64,
    pub len: u64,
    pub serial: u32,
    pub claim: u8,
    pub outward: u8,
    pub mapped: u8,
    pub from_front: u8,
}

const _: () = assert!(size_of::<Request>() <= INLINE);

impl Request {
    /// What its header has for a context. A request names memory to be written, so one that a
    /// stray write has changed must not be carried out.
    pub fn seal(&self) -> [u64; 2] {
        let mix = |hash: u64, word: u64| {
            (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let words: [u64; 4] = bytemuck::cast(*self);
        [words.into_iter().fold(1, mix), words.into_iter().rfold(1, mix)]
    }

    /// A helper copies by itself only out of its own heap, which is never unmapped. Its buffer may
    /// have been freed by then, if the link back has failed.
    fn route(&self) -> Option<Route> {
        let (outward, mapped) = (self.outward != 0, self.mapped != 0);
        let start = ptr::without_provenance_mut(self.here as usize);
        let in_heap = || heap::offset_of(Region { start, len: self.len as usize }).is_some();
        let route = Route { here: self.here, there: self.there, outward, mapped };
        (!mapped || outward && in_heap()).then_some(route)
    }
}

struct Chore {
    route: Route,
    chunks: Chunks,
    serial: u32,
    claim: usize,
}

/// The requests of one peer, oldest first.
pub struct Helper {
    /// At most one for each claim.
    chores: VecDeque<Chore>,
    memory: PeerMemory,
}

impl Helper {
    pub fn new(memory: PeerMemory) -> Self {
        Self { chores: VecDeque::new(), memory }
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !self.chores.is_empty()
    }

    /// Notes a request, unless it is malformed.
    ///
    /// # Safety
    /// It comes from the peer's link, and so names memory that was exposed to the peer.
    #[inline(never)]
    pub unsafe fn accept(&mut self, seal: [u64; 2], payload: &[u8]) -> Option<()> {
        let request: Request = bytemuck::try_pod_read_unaligned(payload).ok()?;
        let claim = Some(usize::from(request.claim))
            .filter(|&claim| claim < CLAIMS && seal == request.seal())?;
        self.chores.retain(|chore| chore.claim != claim);
        self.chores.push_back(Chore {
            route: request.route()?,
            chunks: Chunks::new(request.len as usize, request.from_front != 0),
            serial: request.serial,
            claim,
        });
        Some(())
    }

    /// Copies one chunk, if any is left. The owner does whatever cannot be done from here.
    pub fn work(&mut self, claims: &[Claim; CLAIMS]) {
        if self.chores.iter().any(|chore| !chore.route.mapped) && self.memory.probe().is_err() {
            self.chores.retain(|chore| chore.route.mapped);
        }
        while let Some(chore) = self.chores.front_mut() {
            let claim = &claims[chore.claim];
            let Some(part) = chore.chunks.next().filter(|_| claim.begin_help(chore.serial)) else {
                self.chores.pop_front();
                continue;
            };
            // SAFETY: the peer's transfer is under way, and names memory that was exposed to it.
            let copied = unsafe { self.memory.copy(chore.route, part) };
            if !claim.end_help(copied.is_ok()) {
                self.chores.pop_front();
            }
            return;
        }
    }
}
