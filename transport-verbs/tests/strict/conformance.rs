//! The suite that every transport passes.

use twill_transport::{Atomics, Capabilities, Identity, JobKey, ProcessName, Transport};
use twill_transport_verbs::{
    open_with,
    strict::{Adapter, Fabric},
};

use crate::process::options;

/// Opens each endpoint on a new host. Dropping it checks that no rule was broken.
fn factory(
    adapter: fn(u16) -> Adapter,
    faulty_percent: u64,
) -> impl Fn(Identity) -> Box<dyn Transport> {
    let fabric = Fabric::default();
    fabric.delay_writes();
    fabric.disturb_datagrams(faulty_percent);
    move |identity| {
        let host = fabric.host(|number| vec![adapter(number)]);
        open_with(&host.library(), identity, &options()).unwrap()
    }
}

#[test]
fn it_claims_the_atomics_of_its_device_unless_there_is_an_equal_port() {
    let identity = Identity { name: ProcessName::from_bits(0), key: JobKey::random().unwrap() };
    let without_atomics = |host| Adapter { atomics: false, ..Adapter::routed_roce(host) };
    let adapters: [fn(u16) -> Adapter; 3] =
        [Adapter::routed_roce, without_atomics, Adapter::small_infiniband];
    for (adapter, atomics) in
        adapters.into_iter().zip([Atomics::Adapter, Atomics::None, Atomics::None])
    {
        let open = factory(adapter, 0);
        let expected = Capabilities {
            remote_access: true,
            atomics,
            maps_memory: false,
            crosses_nodes: true,
            self_only: false,
        };
        assert_eq!(open(identity).capabilities(), expected);
    }
}

mod on_small_infiniband {
    use twill_transport::{conformance::Subject, conformance_tests};

    conformance_tests!(Subject::new(super::factory(super::Adapter::small_infiniband, 0)));
}

mod on_routed_roce_that_loses_repeats_and_reorders_datagrams {
    use twill_transport::{conformance::Subject, conformance_tests};

    conformance_tests!(Subject::new(super::factory(super::Adapter::routed_roce, 15)));
}

mod with_no_shared_receive_queue {
    use twill_transport::{conformance::Subject, conformance_tests};

    use super::{Adapter, factory};

    conformance_tests!(Subject::new(factory(
        |host| Adapter { shared_receives: 0, ..Adapter::routed_roce(host) },
        0
    )));
}

mod with_only_datagrams {
    use twill_transport::{conformance::Subject, conformance_tests};

    use super::{Adapter, factory};

    conformance_tests!(Subject::new(factory(
        |host| Adapter { reads_in_flight: 0, ..Adapter::routed_roce(host) },
        2
    )));
}
