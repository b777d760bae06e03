//! The workload of every collective. Its data is doubles, whose sums are exact.

use twill::{Communicator, collective::Kind, op::Op};

use crate::{
    Algorithm, Error,
    pattern::{self, sum, term},
    workload::{Workload, filled},
};

pub struct Collective<'a> {
    world: &'a Communicator<'a>,
    kind: Kind,
    /// The doubles in one block.
    count: usize,
    sent: Vec<f64>,
    received: Vec<f64>,
}

impl<'a> Collective<'a> {
    pub fn new(world: &'a Communicator<'a>, kind: Kind, bytes: usize) -> Result<Self, Error> {
        let (count, ranks) = (bytes / size_of::<f64>(), world.size() as usize);
        let (blocks_out, blocks_in) = match kind {
            Kind::Gather | Kind::Allgather => (1, ranks),
            Kind::Scatter | Kind::ReduceScatter => (ranks, 1),
            Kind::Alltoall => (ranks, ranks),
            _ => (1, 1),
        };
        let sent = filled(blocks_out * count, |index| term(world.rank(), index))?;
        let received = filled(blocks_in * count, |_| f64::NAN)?;
        Ok(Self { world, kind, count, sent, received })
    }

    /// Every rank is the root once in a step, so that no root can run ahead of the others.
    fn roots(&self) -> u32 {
        let rooted = matches!(self.kind, Kind::Bcast | Kind::Gather | Kind::Scatter | Kind::Reduce);
        if rooted { self.world.size() } else { 1 }
    }

    #[inline]
    fn call(&mut self, root: u32) -> twill::Result<()> {
        let Self { world, sent, received, .. } = self;
        match self.kind {
            Kind::Barrier => world.barrier(),
            Kind::Bcast => world.bcast(if root == world.rank() { sent } else { received }, root),
            Kind::Gather => world.gather(sent, received, root),
            Kind::Scatter => world.scatter(sent, received, root),
            Kind::Allgather => world.allgather(sent, received),
            Kind::Alltoall => world.alltoall(sent, received),
            Kind::Reduce => world.reduce(sent, received, &Op::SUM, root),
            Kind::Allreduce => world.allreduce(sent, received, &Op::SUM),
            Kind::ReduceScatter => world.reduce_scatter_block(sent, received, &Op::SUM),
            Kind::Scan => world.scan(sent, received, &Op::SUM),
        }
    }
}

impl Workload for Collective<'_> {
    fn run(&mut self, steps: u64) -> Result<(), Error> {
        let roots = self.roots();
        Ok((0..steps).try_for_each(|_| (0..roots).try_for_each(|root| self.call(root)))?)
    }

    fn operations_per_step(&self) -> u64 {
        self.roots().into()
    }

    fn algorithm(&self) -> Option<Algorithm> {
        let doubles = match self.kind {
            Kind::Allgather => self.received.len(),
            Kind::ReduceScatter => self.sent.len(),
            _ => self.count,
        };
        let choice = self.world.choice(self.kind, doubles * size_of::<f64>(), None);
        Some(Algorithm { name: choice.algorithm.name().into(), reason: choice.reason.into() })
    }

    fn poison(&mut self) -> Result<(), Error> {
        self.received.fill(f64::NAN);
        Ok(())
    }

    fn verify(&mut self) -> Result<(), Error> {
        let (me, ranks, count) = (self.world.rank(), self.world.size(), self.count);
        let own_block = me as usize * count;
        // A broadcast leaves what its last root other than this rank sent.
        let last_other = (0..ranks).rfind(|&root| root != me);
        if self.kind == Kind::Bcast && last_other.is_none() {
            return Ok(());
        }
        pattern::verify(&self.received, |index| match self.kind {
            Kind::Bcast => term(last_other.unwrap_or(me), index),
            Kind::Gather | Kind::Allgather => term((index / count) as u32, index % count),
            Kind::Scatter => term(ranks - 1, own_block + index),
            Kind::Alltoall => term((index / count) as u32, own_block + index % count),
            Kind::ReduceScatter => sum(ranks, own_block + index),
            Kind::Scan => sum(me + 1, index),
            Kind::Barrier | Kind::Reduce | Kind::Allreduce => sum(ranks, index),
        })
    }
}
