use twill_transport::{conformance::Supports, conformance_tests, settings::Settings};
use twill_transport_shm::open;

conformance_tests!(|identity| open(identity, &Settings::default()).unwrap(), Supports::COPIES);
