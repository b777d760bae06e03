//! The matcher against plain models of it. The seed is fixed; `PROPTEST_RNG_SEED` sets another.
#![cfg(not(loom))]

mod directory;
mod ids;
mod memory;
mod queues;
mod threads;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}
