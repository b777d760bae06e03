//! The atomics and barriers that processes share, and their stand-ins under `loom`.

pub use implementation::*;

/// Each ordering that correctness rests on. The models weaken one at a time, and must then fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    /// A message is written before its mark. Pairs with `SeeMark`.
    SetMark,
    SeeMark,
    /// A message is read before its room is given back. Pairs with `SeeRoom`.
    GiveRoom,
    SeeRoom,
    /// A tray is read before this process fills it. Pairs with `SeeTray`.
    KeepTray,
    SeeTray,
    /// A ring's parking is ended before the bell says so. Pairs with `HearBell`.
    RingBell,
    HearBell,
    /// A helper's copy is over before its claim ends. Pairs with `SeeChunk`.
    EndChunk,
    SeeChunk,
    /// A busy process stores, then looks whether its peer rests. Pairs with `HeavyBarrier`.
    LightBarrier,
    HeavyBarrier,
}

impl Edge {
    #[inline(always)]
    pub fn release(self) -> Ordering {
        if self.holds() { Ordering::Release } else { Ordering::Relaxed }
    }

    #[inline(always)]
    pub fn acquire(self) -> Ordering {
        if self.holds() { Ordering::Acquire } else { Ordering::Relaxed }
    }
}

/// Costs nothing, and acts as a full fence towards a peer that calls [`heavy_barrier`].
#[inline(always)]
pub fn light_barrier() {
    if Edge::LightBarrier.holds() {
        light_fence();
    }
}

/// Runs a full fence in every registered process. Says whether the kernel did so.
#[must_use]
pub fn heavy_barrier() -> bool {
    !Edge::HeavyBarrier.holds() || heavy_fence()
}

/// Lets peers' heavy barriers reach this process. Says whether the kernel agreed.
pub fn register_for_barriers() -> bool {
    rustix::thread::membarrier(rustix::thread::MembarrierCommand::RegisterGlobalExpedited).is_ok()
}

#[cfg(not(loom))]
mod implementation {
    pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

    use rustix::thread::{MembarrierCommand, membarrier};

    impl super::Edge {
        #[inline(always)]
        pub(super) fn holds(self) -> bool {
            true
        }
    }

    #[inline(always)]
    pub(super) fn light_fence() {
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
    }

    pub(super) fn heavy_fence() -> bool {
        membarrier(MembarrierCommand::GlobalExpedited).is_ok()
    }

    /// Tells the models of plain accesses to the memory beside it. It takes no room.
    pub struct Witness(());

    impl Witness {
        #[inline(always)]
        pub fn read(&self) {}

        #[inline(always)]
        pub fn write(&self) {}
    }
}

#[cfg(loom)]
mod implementation {
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering};

    use super::Edge;

    std::thread_local! {
        /// All of a model's threads run on the test's own.
        pub static WEAKENED: std::cell::Cell<Option<Edge>> = const { std::cell::Cell::new(None) };
    }

    impl Edge {
        pub(super) fn holds(self) -> bool {
            WEAKENED.get() != Some(self)
        }
    }

    pub(super) fn light_fence() {
        loom::sync::atomic::fence(Ordering::SeqCst);
    }

    pub(super) fn heavy_fence() -> bool {
        light_fence();
        true
    }

    #[derive(Default)]
    pub struct Witness(loom::cell::UnsafeCell<()>);

    impl Witness {
        pub fn read(&self) {
            self.0.with(|_| ());
        }

        pub fn write(&self) {
            self.0.with_mut(|_| ());
        }
    }
}
