//! Making communicators from communicators.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};
use twill_matching::ContextId;

use super::Comm;
use crate::{Result, process::Group, runtime::Engine};

/// A creation that learns its root from others. While one exists, any unknown id may be early.
struct Minting<'a>(&'a Arc<Engine>);

impl<'a> Minting<'a> {
    /// Must come before this process's first message of the creation.
    fn begin(engine: &'a Arc<Engine>) -> Self {
        engine.with_routes(|_, routes| routes.contexts.begin_minting());
        Self(engine)
    }
}

impl Drop for Minting<'_> {
    fn drop(&mut self) {
        self.0.with_routes(|engine, routes| engine.discard_all(routes.contexts.end_minting()));
    }
}

/// What each member tells the others in a split.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ballot {
    /// A fresh root. The first member's is the one used: colours have no process in common.
    root: [u64; 2],
    colour: u32,
    key: i32,
}

const NO_COLOUR: u32 = u32::MAX;

impl Comm {
    /// A communicator with the same members and a context of its own. It sends nothing, unless
    /// this one's id has no room for another generation.
    pub async fn dup(&self) -> Result<Self> {
        let (engine, group) = (self.engine(), self.group().clone());
        if let Some(id) = self.id().child(self.0.children.fetch_add(1, Relaxed)) {
            return Ok(Self::intra(engine, id, group));
        }
        let _minting = Minting::begin(engine);
        let roots = self.allgather_values(engine.mint().to_words()).await?;
        Ok(Self::intra(engine, ContextId::from_words(roots[0]), group))
    }

    /// One communicator for each colour, ranked by key and then by rank here.
    pub async fn split(&self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        let engine = self.engine();
        let _minting = Minting::begin(engine);
        let mine =
            Ballot { root: engine.mint().to_words(), colour: colour.unwrap_or(NO_COLOUR), key };
        let ballots = self.allgather_values(mine).await?;
        let Some(colour) = colour else { return Ok(None) };
        let alike =
            ballots.iter().zip(self.group().addresses()).filter(|(it, _)| it.colour == colour);
        let mut members: Vec<_> = alike.map(|(ballot, address)| (ballot.key, address)).collect();
        members.sort_by_key(|(key, _)| *key);
        let addresses: Vec<_> = members.into_iter().map(|(_, address)| address).collect();
        let group = Group::listed(self.group().me(), &addresses);
        Ok(Some(Self::intra(engine, ContextId::from_words(ballots[0].root), group)))
    }
}
