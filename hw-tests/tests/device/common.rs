//! What the tests share.

use std::{
    thread,
    time::{Duration, Instant},
};

use twill_transport::{
    Identity, JobKey, Link, Operation, ProcessName, Region, RemoteKey, Transfer, TransferId,
    Transport, WorldName, settings::Settings,
};
use twill_transport_verbs::Options;

pub fn open(identity: Identity) -> Box<dyn Transport> {
    twill_transport_verbs::open(identity, &Options::new(&Settings::from_env().unwrap())).unwrap()
}

pub fn identity(rank: u32) -> Identity {
    Identity { name: ProcessName::new(WorldName::from_bits(1), rank), key: JobKey([7; 16]) }
}

pub fn until(what: &str, mut step: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !step() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::yield_now();
    }
}

/// `len` bytes that depend on `seed`, with a prime period.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|index| ((index + seed) % 251) as u8).collect();
    period.repeat(len / 251 + 1)[..len].into()
}

pub fn region(bytes: &mut [u8]) -> Region {
    Region { start: bytes.as_mut_ptr(), len: bytes.len() }
}

/// Does one transfer, which needs nothing of the peer's process.
pub fn transfer(link: &mut dyn Link, operation: Operation, local: &mut [u8], remote: RemoteKey) {
    // SAFETY: this waits for completion.
    unsafe { link.start(Transfer { operation, local: region(local), remote }, TransferId(0)) }
        .unwrap();
    until("a transfer ends", || !link.advance(&mut |_, end| end.unwrap()).unwrap().unfinished);
}
