//! The suite that every transport passes.

use twill_transport::{Identity, Transport};
use twill_transport_verbs::{
    open_with,
    strict::{Adapter, Fabric},
};

use crate::process::options;

/// Opens each end on a new host. Dropping it checks that no rule was broken.
fn factory(adapter: fn(u16) -> Adapter, spoilt: u64) -> impl Fn(Identity) -> Box<dyn Transport> {
    let fabric = Fabric::default();
    fabric.spoil_datagrams(spoilt);
    move |identity| {
        let host = fabric.host(|number| vec![adapter(number)]);
        open_with(&host.library(), identity, &options()).unwrap()
    }
}

mod on_small_infiniband {
    use twill_transport::{conformance::Supports, conformance_tests};

    conformance_tests!(super::factory(super::Adapter::small_infiniband, 0), Supports::ALL);
}

mod on_routed_roce_that_loses_and_repeats_datagrams {
    use twill_transport::{conformance::Supports, conformance_tests};

    conformance_tests!(super::factory(super::Adapter::routed_roce, 15), Supports::ALL);
}
