//! Damaged datagrams, control frames and messages.

use std::{
    panic,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use twill_fuzz::{Rng, cases, mutate, mutate_in_place};
use twill_transport::{Access, Operation, Region, Transfer, TransferId};
use twill_transport_verbs::{
    Options,
    strict::{Adapter, Fabric, InFlightSend},
};

use crate::process::{Process, burst, options};

/// A datagram's header is signed, and the frames after it are not.
const DATAGRAM_HEADER: usize = 64;

fn corrupt(rng: &mut Rng, InFlightSend { is_datagram, data, .. }: InFlightSend<'_>) {
    let is_control = is_datagram && data.get(DATAGRAM_HEADER + 30).is_some_and(|kind| *kind != 0);
    match is_control {
        true if rng.u8(..4) == 0 => mutate_in_place(rng, &mut data[DATAGRAM_HEADER..]),
        _ if rng.u8(..60) > 0 => {}
        _ => mutate(rng, data),
    }
}

#[test]
fn a_link_works_or_fails_and_no_thread_panics() {
    static CONTROL_PANICKED: AtomicBool = AtomicBool::new(false);
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        CONTROL_PANICKED.fetch_or(thread::current().name() == Some("twill-verbs"), Relaxed);
        usual(panic);
    }));
    let options =
        Options { timeout: Duration::from_millis(40), receive_memory: 256 << 10, ..options() };
    cases(100, |rng| {
        let (fabric, mut theirs) = (Fabric::default(), rng.fork());
        fabric.tamper(move |sending| corrupt(&mut theirs, sending));
        let adapter = rng.choice([Adapter::small_infiniband, Adapter::routed_roce]).unwrap();
        let [mut a, mut b] = [(); 2].map(|()| Process::with(&fabric, adapter, &options));
        let (mut source, mut target) = (vec![7; 70_000], vec![0; 70_000]);
        let [there, local] =
            [&mut source, &mut target].map(|it| Region { start: it.as_mut_ptr(), len: it.len() });
        // SAFETY: both buffers outlive the registration and the link.
        let registration =
            unsafe { b.transport.registry().unwrap().register(there, Access::Read) }.unwrap();
        let mut link = a.connect(&b).unwrap();
        let (mut left, mut failed, mut getting) = (80, false, false);
        // A link may stall, as when a grant is corrupted, so this waits for no outcome.
        for _ in 0..100 {
            left -= burst(&mut *link, left.min(5), rng.choice([0, 8, 3000]).unwrap());
            if b.inbox.total() > 0 && !std::mem::replace(&mut getting, true) {
                let transfer =
                    Transfer { operation: Operation::Get, local, remote: registration.key };
                // SAFETY: as above.
                _ = unsafe { link.start(transfer, TransferId(0)) };
            }
            failed = link.advance(&mut |_, _| ()).is_err();
            if failed || b.inbox.total() == 80 {
                break;
            }
            if !(a.progress() | b.progress()) {
                thread::sleep(Duration::from_micros(100));
            }
        }
        let noticed = failed || !b.inbox.lost.is_empty();
        drop((link, registration, a, b));
        // One side cannot know that the other has misstated its own limits. The device itself
        // refuses an address that is none.
        let mut violations = fabric.take_violations();
        violations.retain(|rule| {
            !["both sides", "other side", "by LID"].iter().any(|it| rule.contains(it))
        });
        assert_eq!(violations, [""; 0]);
        assert!(!CONTROL_PANICKED.load(Relaxed) && source.iter().all(|byte| *byte == 7));
        noticed
    });
}
