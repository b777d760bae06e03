//! The collectives that only move data.

use super::{Root, Schedule, Shape};
use crate::{
    Buffer, Result,
    collective::{
        dispatch, flat,
        inter::InterTeams,
        memory::{Blocks, Direction},
        subteam::Subteam,
        tag::Content,
    },
    error::fail,
    fallible,
};

/// No rank returns before all have entered.
#[derive(Clone, Copy, Debug)]
pub struct Barrier;

impl Schedule for Barrier {
    #[inline(always)]
    fn check(&self, _: Shape) -> Result<()> {
        Ok(())
    }

    #[inline(always)]
    fn run_single_step(&self, team: Subteam<'_>) -> bool {
        dispatch::barrier_blocking(team)
    }

    #[inline(always)]
    fn run_intra<'a>(&'a self, team: Subteam<'a>) -> impl Future<Output = ()> + Send + 'a {
        dispatch::barrier(team)
    }

    async fn run_inter<'a>(&'a self, teams: InterTeams<'a>) {
        teams.barrier().await;
    }
}

/// The root's data goes to all.
#[derive(Clone, Debug)]
pub struct Bcast {
    /// What the root sends, and where the others receive.
    pub buffer: Buffer,
    /// Who sends.
    pub root: Root,
}

impl Schedule for Bcast {
    #[inline(always)]
    fn check(&self, shape: Shape) -> Result<()> {
        shape.is_root(self.root).map(drop)
    }

    #[inline(always)]
    fn run_intra<'a>(&'a self, team: Subteam<'a>) -> impl Future<Output = ()> + Send + 'a {
        dispatch::bcast(team, &self.buffer, self.root.rank())
    }

    async fn run_inter<'a>(&'a self, teams: InterTeams<'a>) {
        match self.root {
            Root::Rank(root) => teams.bcast_from(&self.buffer, root as usize).await,
            Root::Here => teams.remote.send(0, self.buffer.clone()).await,
            Root::Elsewhere => {}
        }
    }
}

/// The root's side of a gather or scatter: one buffer of equal blocks, or a buffer for each rank.
trait BlockList: Sync {
    const IS_EVEN: bool;

    fn check(&self, shape: Shape) -> Result<()>;

    fn blocks(&self, count: usize) -> Blocks<'_>;
}

impl BlockList for Buffer {
    const IS_EVEN: bool = true;

    #[inline(always)]
    fn check(&self, shape: Shape) -> Result<()> {
        if !self.len().is_multiple_of(shape.peers) {
            fail!(Count, "{} bytes do not divide into {} equal blocks", self.len(), shape.peers);
        }
        Ok(())
    }

    fn blocks(&self, count: usize) -> Blocks<'_> {
        Blocks::Even(self, self.len() / count)
    }
}

impl BlockList for Vec<Buffer> {
    const IS_EVEN: bool = false;

    fn check(&self, shape: Shape) -> Result<()> {
        if self.len() != shape.peers {
            fail!(Count, "{} blocks were given for {} ranks", self.len(), shape.peers);
        }
        Ok(())
    }

    fn blocks(&self, _: usize) -> Blocks<'_> {
        Blocks::Listed(self)
    }
}

macro_rules! rooted {
    ($($(#[$doc:meta])* $name:ident { $own:ident, $many:ident: $type:ty } $direction:ident)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            /// This rank's block.
            pub $own: Option<Buffer>,
            /// At the root, every rank's block.
            pub $many: $type,
            /// Who has all the blocks.
            pub root: Root,
        }

        impl Schedule for $name {
            const TAKES_TURN: bool = false;

            fn check(&self, shape: Shape) -> Result<()> {
                if shape.check_rooted(self.root, &self.$own)? { self.$many.check(shape) } else { Ok(()) }
            }

            async fn run_intra<'a>(&'a self, team: Subteam<'a>) {
                let (own, root) = (self.$own.as_ref(), self.root.rank());
                match self.$many.blocks(team.size()) {
                    Blocks::Even(whole, _) => dispatch::gather(team, Direction::$direction, own, whole, root).await,
                    blocks => flat::gather::linear(team, Direction::$direction, own, blocks, root).await,
                }
            }

            async fn run_inter<'a>(&'a self, teams: InterTeams<'a>) {
                match (self.root, &self.$own) {
                    (Root::Here, _) => teams.transfer_blocks(Direction::$direction, self.$many.blocks(teams.remote.size())).await,
                    (Root::Rank(root), Some(own)) => {
                        teams.remote.transfer(Direction::$direction.reversed(), root as usize, own.clone()).await;
                    }
                    _ => {}
                }
            }
        }
    )*};
}

rooted! {
    /// Equal blocks go from all to the root.
    Gather { send, receive: Buffer } In
    /// Blocks of any lengths go from all to the root.
    Gatherv { send, receive: Vec<Buffer> } In
    /// Equal blocks go from the root to all.
    Scatter { receive, send: Buffer } Out
    /// Blocks of any lengths go from the root to all.
    Scatterv { receive, send: Vec<Buffer> } Out
}

macro_rules! allgathers {
    ($($(#[$doc:meta])* $name:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            /// This rank's block.
            pub send: Option<Buffer>,
            /// Every rank's block.
            pub receive: $type,
        }

        impl Schedule for $name {
            fn check(&self, shape: Shape) -> Result<()> {
                shape.check_in_place(&self.send)?;
                self.receive.check(shape)
            }

            async fn run_intra<'a>(&'a self, team: Subteam<'a>) {
                let blocks = self.receive.blocks(team.size());
                if let Some(own) = &self.send {
                    // All of its place is passed on.
                    team.sending(Content::Packed).copy(&blocks.get(team.rank()), own);
                }
                if let Some(lengths) = blocks.listed_lengths() {
                    team.call.fix_lengths(lengths);
                }
                dispatch::allgather(team, blocks).await;
            }

            async fn run_inter<'a>(&'a self, teams: InterTeams<'a>) {
                let own = |_| self.send.clone().unwrap_or(Buffer::EMPTY);
                teams.exchange(own, self.receive.blocks(teams.remote.size())).await;
            }
        }
    )*};
}

allgathers! {
    /// Equal blocks go from all to all, the same one to each.
    Allgather: Buffer;
    /// Blocks of any lengths go from all to all, the same one to each.
    Allgatherv: Vec<Buffer>;
}

macro_rules! alltoalls {
    ($($(#[$doc:meta])* $name:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            /// A block for each rank.
            pub send: Option<$type>,
            /// A block from each rank.
            pub receive: $type,
        }

        impl Schedule for $name {
            const TAKES_TURN: bool = <$type>::IS_EVEN;

            #[inline]
            fn check(&self, shape: Shape) -> Result<()> {
                shape.check_in_place(&self.send)?;
                self.send.iter().chain([&self.receive]).try_for_each(|blocks| blocks.check(shape))
            }

            #[inline(always)]
            fn run_intra<'a>(&'a self, team: Subteam<'a>) -> impl Future<Output = ()> + Send + 'a {
                let send = self.send.as_ref().map(|send| send.blocks(team.size()));
                dispatch::alltoall(team, send, self.receive.blocks(team.size()))
            }

            async fn run_inter<'a>(&'a self, teams: InterTeams<'a>) {
                let [send, receive] = [self.send.as_ref().unwrap_or(&self.receive), &self.receive]
                    .map(|blocks| blocks.blocks(teams.remote.size()));
                teams.exchange(|rank| send.get(rank), receive).await;
            }
        }
    )*};
}

alltoalls! {
    /// Equal blocks go from all to all, another to each.
    Alltoall: Buffer;
    /// Blocks of any lengths and types go from all to all: `MPI_Alltoallv` and `MPI_Alltoallw`.
    Alltoallv: Vec<Buffer>;
}

/// Each rank sends to and receives from the ranks that it lists, as in a neighbourhood collective.
/// Several blocks between the same two ranks match in the order of the lists, empty ones too.
#[derive(Clone, Debug)]
pub struct Exchange {
    /// What goes to which rank.
    pub sends: Vec<(u32, Buffer)>,
    /// What comes from which rank.
    pub receives: Vec<(u32, Buffer)>,
}

impl Schedule for Exchange {
    const TAKES_TURN: bool = false;

    fn check(&self, shape: Shape) -> Result<()> {
        let mut ranks = self.sends.iter().chain(&self.receives).map(|&(rank, _)| rank);
        if let Some(rank) = ranks.find(|&rank| rank as usize >= shape.peers) {
            fail!(Rank, "rank {rank} is not among the {} of the group", shape.peers);
        }
        Ok(())
    }

    async fn run_intra<'a>(&'a self, team: Subteam<'a>) {
        let mut transfers = match fallible::with_capacity(self.receives.len() + self.sends.len()) {
            Ok(transfers) => transfers,
            Err(error) => return team.call.halt(error),
        };
        for (direction, list) in [(Direction::In, &self.receives), (Direction::Out, &self.sends)] {
            for (rank, block) in list {
                transfers.push(team.start_block(direction, *rank as usize, block.clone()));
            }
        }
        for transfer in transfers {
            team.finish(transfer).await;
        }
    }

    async fn run_inter<'a>(&'a self, teams: InterTeams<'a>) {
        self.run_intra(teams.remote).await;
    }
}
