//! A workload of pairs, run by several threads of each rank at once.
//!
//! Each thread has a communicator of its own, and both last for the whole benchmark, as in a
//! program: the engine favours the thread that keeps using a communicator.

use std::{
    sync::mpsc::{Receiver, Sender, channel},
    thread,
};

use twill::{Communicator, Multiple};

use crate::{
    Benchmark, Error,
    sampling::Schedule,
    workload::{self, Role, Workload},
};

#[derive(Clone, Copy)]
enum Order {
    Prepare { bytes: usize },
    Run { steps: u64 },
    Time(Schedule),
    Poison,
    Verify,
}

#[derive(Default)]
struct Answer {
    samples: Vec<f64>,
    operations_per_step: u64,
}

/// Threads that all carry out each order. They end when it is dropped.
pub struct ThreadPool(Vec<Channels>);

type Channels = (Sender<Order>, Receiver<Result<Answer, Error>>);

/// Runs `body` with `count` threads for `benchmark`. Every rank calls it.
pub fn with_pool<R>(
    world: &Communicator<Multiple>,
    benchmark: Benchmark,
    count: u32,
    body: impl FnOnce(&ThreadPool) -> Result<R, Error>,
) -> Result<R, Error> {
    let communicators = (0..count).map(|_| world.dup()).collect::<Result<Vec<_>, _>>()?;
    thread::scope(|scope| {
        let start = |communicator| {
            let ((order, orders), (answers, answer)) = (channel(), channel());
            let serve = move || serve(communicator, benchmark, &orders, &answers);
            let refused = |error| Error::Unsupported(format!("cannot start a thread: {error}"));
            thread::Builder::new().spawn_scoped(scope, serve).map_err(refused)?;
            Ok((order, answer))
        };
        body(&ThreadPool(communicators.iter().map(start).collect::<Result<_, Error>>()?))
    })
}

fn serve(
    communicator: &Communicator<Multiple>,
    benchmark: Benchmark,
    orders: &Receiver<Order>,
    answers: &Sender<Result<Answer, Error>>,
) {
    let world = &communicator.funneled();
    let mut workload: Box<dyn Workload> = Box::new(workload::Idle);
    let mut carry_out = |order| {
        let mut samples = Vec::new();
        match order {
            Order::Prepare { bytes } => {
                let role = Role::of(world, benchmark);
                workload = workload::new(world, benchmark, role, bytes, workload::WINDOW)?;
            }
            Order::Run { steps } => workload.run(steps)?,
            Order::Time(schedule) => samples = workload.time(schedule)?,
            Order::Poison => workload.poison()?,
            Order::Verify => workload.verify()?,
        }
        Ok(Answer { samples, operations_per_step: workload.operations_per_step() })
    };
    // An error means that the pool is gone.
    _ = orders.iter().try_for_each(|order| answers.send(carry_out(order)));
}

impl ThreadPool {
    /// The workload of all threads at one size.
    pub fn workload(&self, bytes: usize) -> Result<impl Workload, Error> {
        let Answer { operations_per_step, .. } = self.order(Order::Prepare { bytes })?;
        Ok(Threads { pool: self, operations_per_step })
    }

    fn order(&self, order: Order) -> Result<Answer, Error> {
        const ALIVE: &str = "a thread ends only with its pool";
        self.0.iter().for_each(|(orders, _)| orders.send(order).expect(ALIVE));
        self.0.iter().try_fold(Answer::default(), |all, (_, answers)| {
            let mut answer = answers.recv().expect(ALIVE)?;
            answer.samples.extend(all.samples);
            Ok(answer)
        })
    }
}

struct Threads<'a> {
    pool: &'a ThreadPool,
    operations_per_step: u64,
}

impl Workload for Threads<'_> {
    fn run(&mut self, steps: u64) -> Result<(), Error> {
        self.pool.order(Order::Run { steps }).map(drop)
    }

    fn time(&mut self, schedule: Schedule) -> Result<Vec<f64>, Error> {
        Ok(self.pool.order(Order::Time(schedule))?.samples)
    }

    fn operations_per_step(&self) -> u64 {
        self.operations_per_step
    }

    fn concurrency(&self) -> u32 {
        self.pool.0.len() as u32
    }

    fn poison(&mut self) -> Result<(), Error> {
        self.pool.order(Order::Poison).map(drop)
    }

    fn verify(&mut self) -> Result<(), Error> {
        self.pool.order(Order::Verify).map(drop)
    }
}
