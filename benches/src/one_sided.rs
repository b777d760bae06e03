//! Puts, gets and atomics on an allocated window, under a shared lock and completed by flushes.
//!
//! The target takes no part, and waits in the barrier that follows. The lock is taken outside the
//! timed steps.

use twill::{Communicator, Epoch, Lock, Window, datatype::Element, op::Op};

use crate::{
    Access, Error,
    pattern::{self, POISON},
    sampling::Schedule,
    workload::{Role, Workload, filled},
};

/// Does a number of steps.
type Steps<'a> = &'a mut dyn FnMut(u64) -> Result<(), Error>;

/// What a leader does in one step, and how both sides check it.
pub trait Operation {
    type Element: Element;

    fn step(&mut self, epoch: &Epoch<Self::Element>, target: u32) -> Result<(), Error>;

    fn operations_per_step(&self) -> u64;

    /// What a follower's window holds before the timed steps.
    fn initial(&self) -> Result<Vec<Self::Element>, Error>;

    /// Forgets what a leader has received.
    fn poison(&mut self);

    /// Checks a leader's buffers, given what its target's window holds in the end.
    fn verify(&self, window: &[Self::Element]) -> Result<(), Error>;
}

pub struct OneSided<'a, O: Operation> {
    window: Window<'a, O::Element>,
    /// At a leader, the rank that it accesses.
    target: Option<u32>,
    len: usize,
    operation: O,
}

impl<'a, O: Operation> OneSided<'a, O> {
    /// Every rank calls it. A follower's window has `len` elements.
    fn new(world: &Communicator<'a>, role: Role, len: usize, operation: O) -> Result<Self, Error> {
        let window = world.window(if matches!(role, Role::Follower(_)) { len } else { 0 })?;
        let target = if let Role::Leader(target) = role { Some(target) } else { None };
        Ok(Self { window, target, len, operation })
    }

    fn locked<R: Default>(
        &mut self,
        body: impl FnOnce(Steps<'_>) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let Self { window, target: Some(target), operation, .. } = self else {
            return Ok(R::default());
        };
        window.locked(*target, Lock::Shared, |epoch| {
            Ok(body(&mut |steps| (0..steps).try_for_each(|_| operation.step(epoch, *target))))
        })?
    }
}

impl<O: Operation> Workload for OneSided<'_, O> {
    fn run(&mut self, steps: u64) -> Result<(), Error> {
        self.locked(|run| run(steps))
    }

    fn time(&mut self, schedule: Schedule) -> Result<Vec<f64>, Error> {
        self.locked(|run| schedule.take(run))
    }

    fn operations_per_step(&self) -> u64 {
        self.operation.operations_per_step()
    }

    fn poison(&mut self) -> Result<(), Error> {
        let Some(target) = self.target else { return Ok(()) };
        self.operation.poison();
        let initial = self.operation.initial()?;
        Ok(self
            .window
            .locked(target, Lock::Exclusive, |epoch| epoch.put(&initial[..], target, 0))?)
    }

    fn verify(&mut self) -> Result<(), Error> {
        let Some(target) = self.target else { return Ok(()) };
        let mut found = filled(self.len, |_| bytemuck::Zeroable::zeroed())?;
        self.window.locked(target, Lock::Shared, |epoch| epoch.get(&mut found[..], target, 0))?;
        self.operation.verify(&found)
    }

    fn close(self: Box<Self>) -> Result<(), Error> {
        Ok(self.window.free()?)
    }
}

/// `count` puts or gets, each with its own buffer and its own place in the window, and a flush.
pub struct Transfers {
    access: Access,
    leader: u32,
    count: usize,
    bytes: usize,
    buffers: Vec<u8>,
}

pub fn transfers<'a>(
    world: &Communicator<'a>,
    role: Role,
    access: Access,
    count: usize,
    bytes: usize,
) -> Result<OneSided<'a, Transfers>, Error> {
    let (leader, len) = (world.rank(), count * bytes);
    let own = if matches!(role, Role::Leader(_)) { len } else { 0 };
    let buffers = filled(own, |offset| pattern::byte(leader, offset))?;
    OneSided::new(world, role, len, Transfers { access, leader, count, bytes, buffers })
}

impl Operation for Transfers {
    type Element = u8;

    fn step(&mut self, epoch: &Epoch<u8>, target: u32) -> Result<(), Error> {
        let Self { access, count, bytes, ref mut buffers, .. } = *self;
        let mut rest = &mut buffers[..];
        Ok(epoch.flushed(move |epoch| {
            (0..count).try_for_each(|index| {
                let buffer = rest.split_off_mut(..bytes).expect("it holds every transfer");
                match access {
                    Access::Put => epoch.put(buffer, target, index * bytes),
                    Access::Get => epoch.get(buffer, target, index * bytes),
                }
            })
        })?)
    }

    fn operations_per_step(&self) -> u64 {
        self.count as u64
    }

    fn initial(&self) -> Result<Vec<u8>, Error> {
        filled(self.buffers.len(), |offset| match self.access {
            Access::Put => POISON,
            Access::Get => pattern::byte(self.leader, offset),
        })
    }

    fn poison(&mut self) {
        if self.access == Access::Get {
            self.buffers.fill(POISON);
        }
    }

    fn verify(&self, window: &[u8]) -> Result<(), Error> {
        let expected = |offset| pattern::byte(self.leader, offset);
        pattern::verify(window, expected).and(pattern::verify(&self.buffers, expected))
    }
}

/// Adds 1 to a counter that nobody else touches, so every fetched value is known.
pub struct FetchAdd {
    added: u64,
    /// The first value that was not the count so far, and that count.
    mismatch: Option<(u64, u64)>,
}

pub fn fetch_add<'a>(
    world: &Communicator<'a>,
    role: Role,
) -> Result<OneSided<'a, FetchAdd>, Error> {
    OneSided::new(world, role, 1, FetchAdd { added: 0, mismatch: None })
}

impl Operation for FetchAdd {
    type Element = u64;

    fn step(&mut self, epoch: &Epoch<u64>, target: u32) -> Result<(), Error> {
        let fetched = epoch.fetch_and_op(1, target, 0, &Op::SUM)?;
        epoch.flush()?;
        if fetched != self.added {
            self.mismatch.get_or_insert((fetched, self.added));
        }
        self.added += 1;
        Ok(())
    }

    fn operations_per_step(&self) -> u64 {
        1
    }

    fn initial(&self) -> Result<Vec<u64>, Error> {
        Ok(vec![self.added])
    }

    fn poison(&mut self) {}

    fn verify(&self, window: &[u64]) -> Result<(), Error> {
        let (found, expected) = self.mismatch.unwrap_or((window[0], self.added));
        pattern::verify(&[found], |_| expected)
    }
}
