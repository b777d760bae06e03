//! The workloads of a pair that sends and receives.

use twill::Communicator;

use crate::{
    Benchmark, Error,
    pattern::{self, POISON},
    workload::{DATA_TAG, DONE_TAG, Workload, filled},
};

pub fn new<'a>(
    world: &'a Communicator<'a>,
    benchmark: Benchmark,
    leads: bool,
    partner: u32,
    window: usize,
    bytes: usize,
) -> Result<Box<dyn Workload + 'a>, Error> {
    let pair = |origin, sent, received| {
        let sent = filled(sent, |offset| pattern::byte(world.rank(), offset))?;
        let received = filled(received, |_| POISON)?;
        Ok::<_, Error>(Pair { world, partner, leads, origin, sent, received })
    };
    let len = window * bytes;
    Ok(match benchmark {
        Benchmark::Pingpong | Benchmark::ThreadLatency if leads => {
            Box::new(Pingpong(pair(world.rank(), bytes, bytes)?))
        }
        Benchmark::Pingpong | Benchmark::ThreadLatency => {
            Box::new(Pingpong(pair(partner, 0, bytes)?))
        }
        Benchmark::Bidirectional => {
            Box::new(Exchange { pair: pair(partner, len, len)?, window, bytes })
        }
        _ if leads => Box::new(Stream { pair: pair(partner, len, 0)?, window, bytes }),
        _ => Box::new(Stream { pair: pair(partner, 0, len)?, window, bytes }),
    })
}

struct Pair<'a> {
    world: &'a Communicator<'a>,
    partner: u32,
    leads: bool,
    /// The rank whose pattern is received.
    origin: u32,
    sent: Vec<u8>,
    received: Vec<u8>,
}

impl Pair<'_> {
    fn poison(&mut self) -> Result<(), Error> {
        self.received.fill(POISON);
        Ok(())
    }

    fn verify(&self) -> Result<(), Error> {
        pattern::verify(&self.received, |offset| pattern::byte(self.origin, offset))
    }
}

/// The follower returns what it received, so the bytes really move between the two caches.
struct Pingpong<'a>(Pair<'a>);

impl Workload for Pingpong<'_> {
    fn run(&mut self, steps: u64) -> Result<(), Error> {
        let Pair { world, partner, leads, ref sent, ref mut received, .. } = self.0;
        for _ in 0..steps {
            if leads {
                world.send(sent, partner, DATA_TAG)?;
            }
            world.recv(received, partner, DATA_TAG)?;
            if !leads {
                world.send(received, partner, DATA_TAG)?;
            }
        }
        Ok(())
    }

    fn operations_per_step(&self) -> u64 {
        2
    }

    fn poison(&mut self) -> Result<(), Error> {
        self.0.poison()
    }

    fn verify(&mut self) -> Result<(), Error> {
        self.0.verify()
    }
}

/// A window of nonblocking messages, each with its own buffer, and then an acknowledgement.
struct Stream<'a> {
    pair: Pair<'a>,
    window: usize,
    bytes: usize,
}

impl Workload for Stream<'_> {
    fn run(&mut self, steps: u64) -> Result<(), Error> {
        let Pair { world, partner, leads, ref sent, ref mut received, .. } = self.pair;
        let (window, bytes) = (self.window, self.bytes);
        for _ in 0..steps {
            world.scope(|scope| {
                if leads {
                    let mut messages = (0..window).map(|index| &sent[index * bytes..][..bytes]);
                    return messages
                        .try_for_each(|it| world.isend(scope, it, partner, DATA_TAG).map(drop));
                }
                let mut rest = &mut received[..];
                for _ in 0..window {
                    let buffer = rest.split_off_mut(..bytes).expect("it holds a window");
                    world.irecv(scope, buffer, partner, DATA_TAG)?;
                }
                Ok(())
            })?;
            if leads {
                world.recv::<u8>(&mut [], partner, DONE_TAG)?;
            } else {
                world.send::<u8>(&[], partner, DONE_TAG)?;
            }
        }
        Ok(())
    }

    fn operations_per_step(&self) -> u64 {
        self.window as u64
    }

    fn poison(&mut self) -> Result<(), Error> {
        self.pair.poison()
    }

    fn verify(&mut self) -> Result<(), Error> {
        self.pair.verify()
    }
}

/// Both ranks post a window of receives and a window of sends, and wait for all of them.
struct Exchange<'a> {
    pair: Pair<'a>,
    window: usize,
    bytes: usize,
}

impl Workload for Exchange<'_> {
    fn run(&mut self, steps: u64) -> Result<(), Error> {
        let Pair { world, partner, ref sent, ref mut received, .. } = self.pair;
        let (window, bytes) = (self.window, self.bytes);
        for _ in 0..steps {
            world.scope(|scope| {
                let mut rest = &mut received[..];
                for _ in 0..window {
                    let buffer = rest.split_off_mut(..bytes).expect("it holds a window");
                    world.irecv(scope, buffer, partner, DATA_TAG)?;
                }
                let mut messages = (0..window).map(|index| &sent[index * bytes..][..bytes]);
                messages.try_for_each(|it| world.isend(scope, it, partner, DATA_TAG).map(drop))
            })?;
        }
        Ok(())
    }

    fn operations_per_step(&self) -> u64 {
        2 * self.window as u64
    }

    fn poison(&mut self) -> Result<(), Error> {
        self.pair.poison()
    }

    fn verify(&mut self) -> Result<(), Error> {
        self.pair.verify()
    }
}
