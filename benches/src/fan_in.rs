//! Every other rank streams to rank 0 at once.

use twill::Communicator;

use crate::{
    Error,
    pattern::{self, POISON},
    workload::{self, DATA_TAG, DONE_TAG, Workload, filled},
};

pub struct FanIn<'a> {
    world: &'a Communicator<'a>,
    window: usize,
    bytes: usize,
    /// At rank 0 a window for each sender, and elsewhere the one to send.
    data: Vec<u8>,
}

impl<'a> FanIn<'a> {
    pub fn new(world: &'a Communicator<'a>, bytes: usize, longest: usize) -> Result<Self, Error> {
        let senders = world.size() as usize - 1;
        let window = workload::window(senders * bytes, longest);
        let data = match world.rank() {
            0 => filled(senders * window * bytes, |_| POISON)?,
            rank => filled(window * bytes, |offset| pattern::byte(rank, offset))?,
        };
        Ok(Self { world, window, bytes, data })
    }

    fn step(&mut self) -> twill::Result<()> {
        let Self { world, window, bytes, ref mut data } = *self;
        let mut rest = &mut data[..];
        let mut next = move || rest.split_off_mut(..bytes).expect("it holds every window");
        if world.rank() != 0 {
            world.scope(|scope| {
                (0..window).try_for_each(|_| world.isend(scope, next(), 0, DATA_TAG).map(drop))
            })?;
            return world.recv::<u8>(&mut [], 0, DONE_TAG).map(drop);
        }
        world.scope(|scope| {
            let mut sources = (1..world.size()).flat_map(|rank| std::iter::repeat_n(rank, window));
            sources.try_for_each(|rank| world.irecv(scope, next(), rank, DATA_TAG).map(drop))
        })?;
        (1..world.size()).try_for_each(|rank| world.send::<u8>(&[], rank, DONE_TAG))
    }
}

impl Workload for FanIn<'_> {
    fn run(&mut self, steps: u64) -> Result<(), Error> {
        Ok((0..steps).try_for_each(|_| self.step())?)
    }

    fn operations_per_step(&self) -> u64 {
        self.window as u64 * u64::from(self.world.size() - 1)
    }

    fn poison(&mut self) -> Result<(), Error> {
        if self.world.rank() == 0 {
            self.data.fill(POISON);
        }
        Ok(())
    }

    fn verify(&mut self) -> Result<(), Error> {
        if self.world.rank() != 0 {
            return Ok(());
        }
        (1..).zip(self.data.chunks((self.window * self.bytes).max(1))).try_for_each(|(rank, it)| {
            pattern::verify(it, |offset| pattern::byte(rank, offset)).map_err(|error| match error {
                Error::Corrupt(detail) => Error::Corrupt(format!("from rank {rank}, {detail}")),
                other => other,
            })
        })
    }
}
