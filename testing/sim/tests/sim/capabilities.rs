//! The engine's decisions follow a transport's capabilities, and not its kind.

use twill::{
    TransportKind,
    raw::{Lock, Source, Window},
};
use twill_sim::{Count, Layout, Simulation};
use twill_transport::Atomics;

/// The traffic of locking and unlocking a window on another node.
fn lock_traffic(kind: TransportKind, atomics: Atomics) -> Count {
    let simulation = Simulation::new(1).ranks(2).layout(Layout::Blocks(1)).ideal();
    let simulation = simulation
        .conditions(|it| (it.kind_between_nodes, it.atomics_between_nodes) = (kind, atomics));
    let run = simulation.run(async |rank| {
        let source = Source::Allocated { size: 8, alignment: 8 };
        // SAFETY: no memory is lent.
        let window = unsafe { Window::create(rank.world(), source, 8) }.await?;
        rank.quiesce().await;
        if rank.world().rank() == 0 {
            window.lock(1, Lock::Exclusive, false).await?;
            window.unlock(1).await?;
        }
        let traffic = rank.quiesce().await;
        window.free().await?;
        Ok(traffic.total)
    });
    run.results[0]
}

#[test]
fn a_window_lock_uses_atomics_on_any_transport_that_has_them() {
    for kind in [TransportKind::Verbs, TransportKind::Tcp] {
        // A compare-and-swap, a read and an add; or else two requests and their replies.
        assert_eq!(lock_traffic(kind, Atomics::Adapter).messages, 3, "{kind}");
        assert_eq!(lock_traffic(kind, Atomics::None).messages, 4, "{kind}");
    }
}
