//! Whether a port does what the verbs specification requires.
//!
//! Every check connects queue pairs of its own on one port, so its traffic stays in the adapter.

mod atomics;
mod errors;
mod queues;
mod transfers;

use crate::{CheckError, Result, TestPort, fixture::Fixture};

/// The size of a check's source area, and of its target area.
const CAPACITY: usize = 96 << 10;

/// The one check that needs no reliable connection.
const DATAGRAMS: &str = "datagrams";

/// One thing that a port must do.
#[derive(Clone, Copy)]
pub struct Check {
    /// The name that reports store.
    pub name: &'static str,
    body: fn(&Fixture<'_>) -> Result<String>,
}

/// Every check. Those that provoke errors come last, in case one leaves the adapter in a bad state.
pub const CHECKS: [Check; 19] = [
    Check { name: "queue-pair states", body: queues::states },
    Check { name: "send and receive", body: transfers::send_and_receive },
    Check { name: "immediate data", body: transfers::immediate_data },
    Check { name: "scatter-gather", body: transfers::scatter_gather },
    Check { name: "inline boundary", body: transfers::inline_boundary },
    Check { name: "MTU boundaries", body: transfers::mtu_boundaries },
    Check { name: "unaligned buffers", body: transfers::unaligned_buffers },
    Check { name: "RDMA write", body: transfers::write },
    Check { name: "RDMA read", body: transfers::read },
    Check { name: "atomics under contention", body: atomics::contention },
    Check { name: "shared receive queue", body: queues::shared_receives },
    Check { name: DATAGRAMS, body: queues::datagrams },
    Check { name: "completion events", body: queues::completion_events },
    Check { name: "bad key", body: errors::bad_key },
    Check { name: "region overrun", body: errors::region_overrun },
    Check { name: "receive overrun", body: errors::receive_overrun },
    Check { name: "receive overrun status", body: errors::receive_overrun_status },
    Check { name: "receiver not ready", body: errors::receiver_not_ready },
    Check { name: "completion-queue overrun", body: errors::completion_overrun },
];

impl Check {
    /// Runs it, and returns what was covered.
    pub fn run(&self, test_port: &TestPort) -> Result<String> {
        if let Some(why) = test_port.lacks_connections().filter(|_| self.name != DATAGRAMS) {
            return Err(CheckError::Skipped(why.into()));
        }
        let key = test_port.setup.partition;
        if !key.is_full() {
            return Err(CheckError::Skipped(format!(
                "with key {key} the port cannot reach itself"
            )));
        }
        (self.body)(&Fixture::new(test_port, CAPACITY)?)
    }
}
