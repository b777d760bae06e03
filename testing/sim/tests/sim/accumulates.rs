//! Where accumulates and swaps use an adapter's atomics, and that they stay atomic and in order.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use futures_util::future::try_join;
use twill::{
    Buffer, Result,
    datatype::{Constructor, Datatype},
    op::Predefined::{self, BitXor, Max, NoOp, Replace, Sum},
    raw::{Access, Lock, Source, Target, Window},
};
use twill_sim::{Layout, Rank, Simulation, seeds};
use twill_transport::Atomics::{self, Adapter, Processor};

/// The rank whose words are accessed, and how many it has.
const TARGET: u32 = 0;
const WORDS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Memory {
    Allocated,
    Lent,
    Unaligned,
    Attached,
}

#[derive(Clone, Copy, Debug)]
enum Epoch {
    Exclusive,
    ExclusiveUnchecked,
    Shared,
    All,
    AllUnchecked,
    Fence,
}

/// What an access does to its first word.
#[derive(Clone, Copy, Debug)]
enum Update {
    Accumulate(Predefined, u64),
    Fetch(Predefined, u64),
    Swap { expected: u64, desired: u64 },
}
use Update::{Accumulate, Fetch, Swap};

/// An access's operands, and then its results.
type Buffers = Rc<[[Cell<u64>; WORDS]; 2]>;

struct Fixture {
    window: Window,
    /// The displacement of the target's first word.
    first: isize,
    buffers: RefCell<Vec<Buffers>>,
    _memory: Vec<u64>,
}

impl Fixture {
    async fn new(rank: &Rank, kind: Memory) -> Result<Self> {
        let (mut memory, size) = (vec![0u64; WORDS + 1], WORDS * 8);
        let base = memory.as_mut_ptr().cast::<u8>();
        let source = match kind {
            Memory::Allocated => Source::Allocated { size, alignment: 8 },
            Memory::Lent => Source::Lent { base, size },
            Memory::Unaligned => Source::Lent { base: base.wrapping_add(4), size },
            Memory::Attached => Source::Dynamic,
        };
        // SAFETY: the fixture keeps the memory until the window is freed.
        let window = unsafe { Window::create(rank.world(), source, 1) }.await?;
        let mut first = 0;
        if kind == Memory::Attached {
            // SAFETY: as above.
            unsafe { window.attach(base, size) }?;
            // All ranks run on one thread.
            thread_local!(static ATTACHED: Cell<isize> = const { Cell::new(0) });
            if rank.world().rank() == TARGET {
                ATTACHED.set(base.addr() as isize);
            }
            rank.world().barrier().await?;
            first = ATTACHED.get();
        }
        Ok(Self { window, first, buffers: RefCell::default(), _memory: memory })
    }

    async fn open(&self, epoch: Epoch) -> Result<()> {
        match epoch {
            Epoch::Exclusive => self.window.lock(TARGET, Lock::Exclusive, false).await,
            Epoch::ExclusiveUnchecked => self.window.lock(TARGET, Lock::Exclusive, true).await,
            Epoch::Shared => self.window.lock(TARGET, Lock::Shared, false).await,
            Epoch::All => self.window.lock_all(false).await,
            Epoch::AllUnchecked => self.window.lock_all(true).await,
            Epoch::Fence => self.window.fence(true).await,
        }
    }

    async fn close(&self, epoch: Epoch) -> Result<()> {
        match epoch {
            Epoch::All | Epoch::AllUnchecked => self.window.unlock_all().await,
            Epoch::Fence => self.window.fence(false).await,
            _ => self.window.unlock(TARGET).await,
        }
    }

    /// Starts `update` on one item of `datatype` at `word`. Further elements get the operand 0.
    async fn start_on(&self, word: usize, datatype: &Datatype, update: Update) -> Result<Buffers> {
        let buffers = Buffers::default();
        self.buffers.borrow_mut().push(buffers.clone());
        let [operands, results] = &*buffers;
        // SAFETY: the fixture keeps the cells, and results are read only after a flush.
        let lend =
            |it: &[Cell<u64>]| unsafe { Buffer::contiguous(it.as_ptr().cast(), datatype.size()) };
        let access = match update {
            Accumulate(op, value) | Fetch(op, value) => {
                operands[0].set(value);
                let data = if op == NoOp { Buffer::EMPTY } else { lend(operands) };
                Access::Accumulate {
                    data,
                    op,
                    old: matches!(update, Fetch(..)).then(|| lend(results)),
                }
            }
            Swap { expected, desired } => {
                operands[0].set(desired);
                operands[1].set(expected);
                let (desired, expected) = (lend(operands), lend(&operands[1..]));
                Access::CompareSwap { desired, expected, old: lend(results) }
            }
        };
        let displacement = self.first + 8 * word as isize;
        self.window
            .access(access, Target { rank: TARGET, displacement, count: 1, datatype })
            .await?;
        Ok(buffers)
    }

    /// Completes `update`, and returns the first value that it fetched.
    async fn run_on(&self, word: usize, datatype: &Datatype, update: Update) -> Result<u64> {
        let buffers = self.start_on(word, datatype, update).await?;
        self.window.flush(Some(TARGET)).await?;
        Ok(buffers[1][0].get())
    }

    async fn run(&self, word: usize, update: Update) -> Result<u64> {
        self.run_on(word, &Datatype::of::<u64>(), update).await
    }
}

/// `count` words, `stride` words apart.
fn vector(count: usize, stride: isize) -> Datatype {
    let item = Datatype::of::<u64>();
    Datatype::new(Constructor::Vector { count, length: 1, stride, item }).unwrap()
}

/// The messages and transfers of `updates` from another node, each to its word, and of one flush.
fn traffic(
    atomics: Atomics,
    memory: Memory,
    epoch: Epoch,
    datatype: &Datatype,
    updates: &[(usize, Update)],
) -> u64 {
    let simulation = Simulation::new(1).ranks(2).layout(Layout::Blocks(1)).ideal();
    let run = simulation.conditions(|it| it.atomics_between_nodes = atomics).run(async |rank| {
        let (it, is_origin) = (Fixture::new(&rank, memory).await?, rank.world().rank() != TARGET);
        let is_fenced = matches!(epoch, Epoch::Fence);
        if is_origin || is_fenced {
            it.open(epoch).await?;
        }
        if is_origin && !is_fenced {
            // This takes the lock that `lock_all` defers.
            it.run(0, Fetch(NoOp, 0)).await?;
        }
        rank.quiesce().await;
        if is_origin {
            for &(word, update) in updates {
                it.start_on(word, datatype, update).await?;
            }
            if !is_fenced {
                it.window.flush(Some(TARGET)).await?;
            }
        }
        let traffic = rank.quiesce().await;
        if is_origin || is_fenced {
            it.close(epoch).await?;
        }
        it.window.free().await?;
        Ok(traffic.total.messages)
    });
    run.results[0]
}

const SWAP: Update = Swap { expected: 0, desired: 1 };

#[test]
fn the_adapter_is_used_only_in_epochs_where_it_is_atomic() {
    use Epoch::*;
    for atomics in [Atomics::None, Adapter, Processor] {
        for epoch in [Exclusive, ExclusiveUnchecked, Shared, All, AllUnchecked, Fence] {
            let is_used = matches!((atomics, epoch), (Processor, _) | (Adapter, Exclusive));
            for update in [Fetch(Sum, 1), Fetch(NoOp, 0), SWAP] {
                let count = traffic(atomics, Memory::Lent, epoch, &vector(1, 1), &[(0, update)]);
                // One transfer, or a request and its reply.
                assert_eq!(count, if is_used { 1 } else { 2 }, "{atomics:?} {epoch:?} {update:?}");
            }
        }
    }
}

#[test]
fn the_adapter_is_used_only_for_one_aligned_integer_word() {
    for atomics in [Adapter, Processor] {
        let count = |memory, datatype: Datatype, update| {
            traffic(atomics, memory, Epoch::Exclusive, &datatype, &[(1, update)])
        };
        let word = Datatype::of::<i64>;
        assert_eq!(count(Memory::Allocated, word(), Fetch(Sum, 1)), 1);
        assert_eq!(count(Memory::Allocated, word(), Accumulate(Sum, 1)), 1);
        assert_eq!(count(Memory::Unaligned, word(), Fetch(Sum, 1)), 2);
        // The directory is read first. As a message, this would be followed by a flush and a reply.
        assert_eq!(count(Memory::Attached, word(), Accumulate(Sum, 1)), 2);
        for op in [Replace, Max] {
            assert_eq!(count(Memory::Allocated, word(), Fetch(op, 1)), 2);
        }
        for datatype in [Datatype::of::<f64>(), Datatype::of::<u32>(), vector(2, 1)] {
            assert_eq!(count(Memory::Allocated, datatype, Fetch(Sum, 1)), 2);
        }
    }
}

#[test]
fn messages_follow_a_message_and_carry_a_burst_of_sums_on_one_word() {
    let count =
        |updates: &[_]| traffic(Adapter, Memory::Lent, Epoch::Exclusive, &vector(1, 1), updates);
    let add = Accumulate(Sum, 1);
    assert_eq!(count(&[(0, add), (1, add), (2, add)]), 3);
    assert_eq!(count(&[(0, add), (0, SWAP), (0, Fetch(Sum, 1))]), 3);
    // A transfer, three messages, and a flush with its reply.
    assert_eq!(count(&[(0, add); 4]), 6);
    assert_eq!(count(&[(0, Fetch(Replace, 1)), (0, SWAP)]), 4);
}

/// A run with the atomics and the memory that `seed` chooses.
fn seeded<'a>(seed: u64) -> (Simulation<'a>, Atomics, Memory) {
    use Memory::*;
    let atomics = [Adapter, Processor][seed as usize % 2];
    let memory = [Allocated, Lent, Attached, Allocated, Unaligned][seed as usize % 5];
    (Simulation::new(seed).conditions(|it| it.atomics_between_nodes = atomics), atomics, memory)
}

#[test]
fn one_origins_accumulates_keep_their_order_without_a_flush() {
    for seed in seeds(0..200) {
        let (simulation, atomics, memory) = seeded(seed);
        simulation.ranks(2).layout(Layout::Blocks(1)).run(async |rank| {
            let it = Fixture::new(&rank, memory).await?;
            // Each of two tasks, like threads, has two words of its own.
            let task = async |first: usize| -> Result<()> {
                let (mut random, mut model) = (rank.random(first as u64), [0u64; 2]);
                let mut fetched = Vec::new();
                for _ in 0..40 {
                    let (index, value) = (random.usize(..2), random.u64(1..1000));
                    let before = model[index];
                    let (update, count, after) = match random.u8(..10) {
                        0 => (Accumulate(Replace, value), 1, value),
                        1 => (Fetch(Replace, value), 1, value),
                        2 => (Accumulate(Sum, value), 2, before + value),
                        3 | 4 => (Accumulate(Sum, value), 1, before + value),
                        5 | 6 => (Fetch(Sum, value), 1, before + value),
                        7 => (Fetch(NoOp, 0), 1, before),
                        8 => (Swap { expected: before, desired: value }, 1, value),
                        _ => (Swap { expected: !before, desired: value }, 1, before),
                    };
                    model[index] = after;
                    let buffers = it.start_on(first + index, &vector(count, 8), update).await?;
                    if !matches!(update, Accumulate(..)) {
                        fetched.push((buffers, before, update));
                    }
                    match random.u8(..8) {
                        0..3 => it.window.flush(Some(TARGET)).await?,
                        3 => it.window.flush_local(Some(TARGET)).await?,
                        _ => {}
                    }
                }
                assert_eq!(
                    [
                        it.run(first, Fetch(NoOp, 0)).await?,
                        it.run(first + 1, Fetch(NoOp, 0)).await?
                    ],
                    model
                );
                for (step, (buffers, before, update)) in fetched.into_iter().enumerate() {
                    assert_eq!(buffers[1][0].get(), before, "fetch {step}, {update:?}");
                }
                Ok(())
            };
            if rank.world().rank() != TARGET {
                let epoch = if atomics == Adapter { Epoch::Exclusive } else { Epoch::All };
                it.open(epoch).await?;
                match seed % 3 {
                    0 => drop(try_join(task(0), task(2)).await?),
                    _ => task(0).await?,
                }
                it.close(epoch).await?;
            }
            it.window.free().await
        });
    }
}

#[test]
fn no_update_is_lost_when_all_paths_meet_at_one_word() {
    const COUNTER: usize = 0;
    /// Like the tail of an MCS lock. Every value that is stored there is fetched exactly once.
    const TAIL: usize = 3;
    for seed in seeds(0..120) {
        let (simulation, _, memory) = seeded(seed);
        // The target has a neighbour, and two origins on another node.
        let run = simulation.ranks(4).layout(Layout::Blocks(2)).run(async |rank| {
            let it = Fixture::new(&rank, memory).await?;
            let random = RefCell::new(rank.random(rank.world().rank().into()));
            let draw = |limit: u64| random.borrow_mut().u64(..limit);
            let (added, stored) = (Cell::new(0), Cell::new(0));
            let task = async || -> Result<()> {
                for _ in 0..4 {
                    let (value, mut adds) = (draw(u64::MAX), true);
                    match draw(7) {
                        0 => drop(it.run(COUNTER, Fetch(Sum, 1)).await?),
                        1 => drop(it.start_on(COUNTER, &vector(1, 1), Accumulate(Sum, 1)).await?),
                        2 => drop(it.run_on(COUNTER, &vector(2, 1), Fetch(Sum, 1)).await?),
                        3 => drop(it.start_on(COUNTER, &vector(2, 2), Accumulate(Sum, 1)).await?),
                        4 => {
                            let expected = it.run(COUNTER, Fetch(NoOp, 0)).await?;
                            let swap = Swap { expected, desired: expected + 1 };
                            adds = it.run(COUNTER, swap).await? == expected;
                        }
                        choice => {
                            let expected = it.run(TAIL, Fetch(NoOp, 0)).await?;
                            let swap = Swap { expected, desired: value };
                            let old = it
                                .run(TAIL, if choice == 5 { swap } else { Fetch(Replace, value) })
                                .await?;
                            if choice != 5 || old == expected {
                                stored.set(stored.get() ^ old ^ value);
                            }
                            adds = false;
                        }
                    }
                    added.set(added.get() + u64::from(adds));
                }
                Ok(())
            };
            // Locks that exclude each other, and then epochs that take no lock.
            use Epoch::*;
            for epochs in
                [[Exclusive, Shared, All], [ExclusiveUnchecked, ExclusiveUnchecked, AllUnchecked]]
            {
                for _ in 0..3 {
                    let epoch = epochs[draw(3) as usize];
                    it.open(epoch).await?;
                    rank.compute(Duration::from_micros(3)).await;
                    try_join(task(), task()).await?;
                    it.close(epoch).await?;
                }
                rank.world().barrier().await?;
            }
            it.open(Shared).await?;
            let last =
                [it.run(COUNTER, Fetch(NoOp, 0)).await?, it.run(TAIL, Fetch(NoOp, 0)).await?];
            it.close(Shared).await?;
            it.window.free().await?;
            Ok((added.get(), stored.get(), last))
        });
        let expected = run.results.iter().fold([0, 0], |sum, it| [sum[0] + it.0, sum[1] ^ it.1]);
        assert!(run.results.iter().all(|it| it.2 == expected), "seed {seed}: {:?}", run.results);
    }
}

/// The target's program stores a flag with no lock, while an origin polls it.
#[test]
fn a_fetch_by_the_adapter_does_not_undo_a_store() {
    let simulation = Simulation::new(1).ranks(2).layout(Layout::Blocks(1)).ideal();
    simulation.run(async |rank| {
        let it = Fixture::new(&rank, Memory::Allocated).await?;
        if rank.world().rank() == TARGET {
            let flag = it.window.own_part().base.cast::<u64>();
            for value in 0..100 {
                // SAFETY: it is the window's first word, and the simulation has one thread.
                assert_eq!(unsafe { flag.replace(value + 1) }, value);
                rank.compute(Duration::from_micros(1)).await;
            }
        } else {
            it.open(Epoch::Exclusive).await?;
            while it.run(0, Fetch(NoOp, 0)).await? < 100 {}
            it.close(Epoch::Exclusive).await?;
        }
        it.window.free().await
    });
}

/// A simulation never interrupts a CPU between its load and its store. So a real thread stands in
/// for the adapter, and flips the lowest bit of a word while the ranks change its high half.
#[test]
fn cpus_use_atomic_instructions_beside_an_adapter_that_is_atomic_with_them() {
    const HIGH: u64 = 1 << 32;
    let bytes = Constructor::Contiguous { count: 8, item: Datatype::of::<u8>() };
    let datatypes =
        [vector(1, 1), vector(WORDS, 1), vector(WORDS / 2, 2), Datatype::new(bytes).unwrap()];
    let simulation = Simulation::new(1).ranks(3).layout(Layout::Blocks(2)).ideal();
    simulation.conditions(|it| it.atomics_between_nodes = Processor).run(async |rank| {
        let it = Fixture::new(&rank, Memory::Allocated).await?;
        let stop = std::sync::Arc::new(AtomicBool::new(false));
        let adapter = (rank.world().rank() == TARGET).then(|| {
            let (stop, word) = (stop.clone(), it.window.own_part().base.expose_provenance());
            std::thread::spawn(move || {
                // SAFETY: it is the window's first word, and the thread is joined before the free.
                let word =
                    unsafe { AtomicU64::from_ptr(std::ptr::with_exposed_provenance_mut(word)) };
                let mut counts = (0..u32::MAX).take_while(|_| !stop.load(SeqCst));
                counts.all(|count| word.fetch_xor(1, SeqCst) as u32 == count % 2)
            })
        });
        it.open(Epoch::AllUnchecked).await?;
        for datatype in datatypes.iter().cycle().take(4000) {
            // None of these suits the simulated adapter, which is not atomic with a real thread.
            let desired = it.run_on(0, datatype, Fetch(BitXor, HIGH)).await?;
            if datatype.size() > 8 {
                it.run_on(0, datatype, Accumulate(Sum, HIGH)).await?;
            } else if *datatype == datatypes[3] {
                it.run_on(0, datatype, Swap { expected: desired ^ HIGH, desired }).await?;
            }
            it.buffers.take();
        }
        it.close(Epoch::AllUnchecked).await?;
        rank.world().barrier().await?;
        stop.store(true, SeqCst);
        assert!(adapter.is_none_or(|it| it.join().unwrap()), "an update was overwritten");
        it.window.free().await
    });
}
