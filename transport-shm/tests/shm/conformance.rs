//! The suite that every transport passes, also in sandboxes.

use twill_transport::{
    Identity, Transport, conformance::Supports, conformance_tests, settings::Settings,
};

use crate::seccomp::{ATTACH, deny};

fn open_without(calls: &[libc::c_long], identity: Identity) -> Box<dyn Transport> {
    if !calls.is_empty() {
        deny(calls);
    }
    twill_transport_shm::open(identity, &Settings::default()).unwrap()
}

conformance_tests!(|identity| open_without(&[], identity), Supports::COPIES);

mod without_cross_memory_attach {
    use super::*;

    conformance_tests!(|identity| open_without(ATTACH, identity), Supports::MESSAGES);
}

mod without_membarrier {
    use super::*;

    conformance_tests!(
        |identity| open_without(&[libc::SYS_membarrier], identity),
        Supports::COPIES
    );
}
