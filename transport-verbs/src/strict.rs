//! A strict test device: a fabric in memory that stands in for libibverbs at its C interface.
//!
//! Soft-RoCE accepts what adapters do not. This device records each violation of the interface's
//! rules, and a [`Fabric`] panics when dropped if there was one, or if anything was leaked. It also
//! has what Soft-RoCE lacks: InfiniBand addressing, sparse GID tables, tiny queues, few
//! registrations and several ports. Requests run at once, in the thread that posts them.

mod calls;
mod defect;
mod model;
mod objects;
mod queue_pairs;
mod spec;
mod wire;

use std::{
    cell::UnsafeCell,
    ffi::c_char,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
};

pub use defect::Defect;
pub use model::Counters;
use model::{HostState, State};
pub use spec::{Adapter, PortSpec};

use crate::{
    device::{Library, PortState, Provider},
    sys::{self, Blank},
};

/// Hosts that reach each other.
#[derive(Default)]
pub struct Fabric(Shared);

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<State>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A send in flight, which a test may change.
pub struct InFlightSend<'a> {
    /// Whether it is on a datagram queue pair.
    pub is_datagram: bool,
    /// Its payload.
    pub data: &'a mut Vec<u8>,
    /// Its immediate data, if it has any.
    pub immediate: &'a mut u32,
}

type Tamper = Box<dyn FnMut(InFlightSend<'_>) + Send>;

/// One process's view of a node.
#[derive(Clone)]
pub struct Host(Arc<Devices>);

struct Devices {
    fabric: Shared,
    index: usize,
    list: Vec<UnsafeCell<Listed>>,
}

// SAFETY: the list is never written, and holds no pointer that is followed.
unsafe impl Send for Devices {}
// SAFETY: as for `Send`.
unsafe impl Sync for Devices {}

/// What a pointer to an `ibv_device` points to.
#[repr(C)]
struct Listed {
    raw: sys::ibv_device,
    fabric: Shared,
    host: usize,
    adapter: usize,
}

impl Provider for Devices {
    fn devices(&self) -> Vec<*mut sys::ibv_device> {
        self.list.iter().map(|listed| listed.get().cast()).collect()
    }
}

impl Fabric {
    /// Adds a host with the adapters that `adapters` makes of the host's number, which counts from
    /// 1.
    pub fn host(&self, adapters: impl FnOnce(u16) -> Vec<Adapter>) -> Host {
        let mut state = self.0.lock();
        let index = state.hosts.len();
        let adapters = adapters(index as u16 + 1);
        let list = adapters.iter().enumerate().map(|(adapter, spec)| {
            let mut raw = sys::ibv_device::blank();
            write_text(&mut raw.name, &spec.name);
            write_text(&mut raw.ibdev_path, &spec.directory);
            UnsafeCell::new(Listed { raw, fabric: self.0.clone(), host: index, adapter })
        });
        let list = list.collect();
        state.hosts.push(HostState { adapters, ..HostState::default() });
        Host(Arc::new(Devices { fabric: self.0.clone(), index, list }))
    }

    /// From now on a write completes before memory has it. It gets there with the next read or
    /// receive of its queue pair.
    pub fn delay_writes(&self) {
        self.0.lock().delays_writes = true;
    }

    /// While this is on, reliable requests are carried out and never complete.
    pub fn withhold_acknowledgements(&self, withholds: bool) {
        self.0.lock().withholds_acknowledgements = withholds;
    }

    /// While this is on, making an address handle for an unreachable address blocks, as it does for a
    /// second on RoCE. It then fails.
    pub fn stall_unreachable_addresses(&self, stalls: bool) {
        self.0.lock().stalls_addresses = stalls;
    }

    /// The calls that have blocked so.
    pub fn stalled_addresses(&self) -> usize {
        self.0.lock().stalled_addresses
    }

    /// Loses this many in a hundred datagrams, repeats as many, and lets as many be overtaken.
    pub fn disturb_datagrams(&self, percent: u64) {
        self.0.lock().faulty_datagram_percent = percent;
    }

    /// Shows every send to `tamper` on its way.
    pub fn tamper(&self, tamper: impl FnMut(InFlightSend<'_>) + Send + 'static) {
        self.0.lock().tamper = Some(Box::new(tamper));
    }

    /// Stops or restarts the reliable connections. While they are stopped, requests stay in flight.
    pub fn pause(&self, paused: bool) {
        let mut state = self.0.lock();
        state.paused = paused;
        state.run_all();
    }

    /// Gives every adapter a defect from now on.
    pub fn inject_defect(&self, defect: Defect) {
        self.0.lock().defect = Some(defect);
    }

    /// Takes the violations so far, which then no longer fail the test.
    pub fn take_violations(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().violations)
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        let state = self.0.lock();
        if !thread::panicking() {
            assert!(
                state.violations.is_empty(),
                "the rules of verbs were broken: {:#?}",
                state.violations
            );
            assert_eq!(state.owners.len(), 0, "objects were leaked");
        }
    }
}

impl Host {
    /// The library that finds this host's adapters.
    pub fn library(&self) -> Library {
        let is_old =
            self.0.fabric.lock().hosts[self.0.index].adapters.iter().any(|it| it.needs_fork_init);
        Library::provided(if is_old { &calls::OLD_API } else { &calls::API }, self.0.clone())
    }

    /// What this host holds and has done.
    pub fn counters(&self) -> Counters {
        self.0.fabric.lock().hosts[self.0.index].counters.clone()
    }

    /// Makes the kernel refuse to lock more than `bytes` for registrations and queues.
    pub fn limit_locked_memory(&self, bytes: usize) {
        self.0.fabric.lock().hosts[self.0.index].locked_limit = Some(bytes);
    }

    /// Cuts the host off silently, as if it had lost power.
    pub fn crash(&self) {
        self.0.fabric.lock().hosts[self.0.index].crashed = true;
    }

    /// Moves a port to another network, with no event, as a switch that fails or is repaired would.
    pub fn recable(&self, adapter: usize, port: u8, network: u8) {
        let mut state = self.0.fabric.lock();
        state.hosts[self.0.index].adapters[adapter].ports[usize::from(port) - 1].network = network;
        state.run_all();
    }

    /// Takes a port down, with its asynchronous event.
    pub fn take_port_down(&self, adapter: usize, port: u8) {
        let mut state = self.0.fabric.lock();
        state.hosts[self.0.index].adapters[adapter].ports[usize::from(port) - 1].state =
            PortState::Down;
        let mut event = sys::ibv_async_event::blank();
        (event.event_type, event.element.port_num) = (sys::IBV_EVENT_PORT_ERR, port.into());
        state.broadcast((self.0.index, adapter), event);
    }

    /// Reports that an adapter has failed.
    pub fn fail_adapter(&self, adapter: usize) {
        let event =
            sys::ibv_async_event { event_type: sys::IBV_EVENT_DEVICE_FATAL, ..Blank::blank() };
        self.0.fabric.lock().broadcast((self.0.index, adapter), event);
    }
}

fn write_text(field: &mut [c_char], text: &str) {
    field[..text.len()].copy_from_slice(bytemuck::cast_slice(text.as_bytes()));
}
