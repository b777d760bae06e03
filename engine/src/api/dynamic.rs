//! Dynamic processes: spawning worlds, and connecting to other jobs.

use std::{os::fd::AsFd, sync::Arc};

use super::{Communicator, Funneled, Intercommunicator, Threading, Universe};
use crate::{
    Info, Result,
    raw::{Comm, Program},
    worker::lock,
};

/// A port at which this process accepts other jobs. Dropping it closes it.
pub struct Port<'u, T: Threading = Funneled> {
    universe: &'u Universe<T>,
    name: String,
}

impl<T: Threading> Port<'_, T> {
    /// What another job needs in order to connect. It is of no use once the port is closed.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl<T: Threading> Drop for Port<'_, T> {
    fn drop(&mut self) {
        let engine = self.universe.engine();
        // Closing fails only for a port that is not open.
        let _ = engine.block_on(engine.close_port(&self.name));
    }
}

impl<T: Threading> Universe<T> {
    /// In a spawned world, the intercommunicator to its parents. It is given once.
    #[doc(alias = "MPI_Comm_get_parent")]
    pub fn take_parent(&self) -> Option<Intercommunicator<'_, T>> {
        lock(&self.parent).take().map(Intercommunicator::new)
    }

    /// Opens a port.
    #[doc(alias("MPI_Open_port", "MPI_Close_port"))]
    pub fn open_port(&self) -> Port<'_, T> {
        Port { universe: self, name: self.engine().block_on(self.engine().open_port()) }
    }

    /// Publishes the name of a `port` under `service`, until it is unpublished or this process ends.
    #[doc(alias = "MPI_Publish_name")]
    pub fn publish_name(&self, service: &str, port: &str) -> Result<()> {
        self.engine().block_on(self.engine().publish_name(service, port))
    }

    /// Removes a published name.
    #[doc(alias = "MPI_Unpublish_name")]
    pub fn unpublish_name(&self, service: &str) -> Result<()> {
        self.engine().block_on(self.engine().unpublish_name(service))
    }

    /// The name of the port that is published under `service`.
    #[doc(alias = "MPI_Lookup_name")]
    pub fn lookup_name(&self, service: &str) -> Result<String> {
        self.engine().block_on(self.engine().lookup_name(service))
    }

    /// An intercommunicator to the process that makes the same call at the other end of `socket`.
    #[doc(alias = "MPI_Comm_join")]
    pub fn join_over(&self, socket: impl AsFd) -> Result<Intercommunicator<'_, T>> {
        let engine = self.engine();
        engine.block_on(Comm::join(engine, socket.as_fd())).map(Intercommunicator::new)
    }
}

impl<'u, T: Threading> Communicator<'u, T> {
    /// Starts a world that runs `programs`, in rank order. Only those of rank `root` count.
    #[doc(alias("MPI_Comm_spawn", "MPI_Comm_spawn_multiple"))]
    pub fn spawn(&self, programs: &[Program], root: u32) -> Result<Intercommunicator<'u, T>> {
        self.block_on(self.raw.spawn(programs, root)).map(Intercommunicator::new)
    }

    /// Waits for a group to connect to the `port` of rank `root`. The others need give none.
    #[doc(alias = "MPI_Comm_accept")]
    pub fn accept(&self, port: Option<&Port<T>>, root: u32) -> Result<Intercommunicator<'u, T>> {
        self.block_on(self.raw.accept(port.map_or("", Port::name), root))
            .map(Intercommunicator::new)
    }

    /// Connects to the group that accepts at the port called `port`. Only the name and hints of
    /// rank `root` count. The hint `timeout` gives the seconds to wait, which are otherwise 180.
    #[doc(alias = "MPI_Comm_connect")]
    pub fn connect(&self, port: &str, hints: &Info, root: u32) -> Result<Intercommunicator<'u, T>> {
        self.block_on(self.raw.connect(port, hints, root)).map(Intercommunicator::new)
    }

    /// Waits for every member to call this and for its messages to end. Members of different
    /// worlds that share no other communicator then release their connections.
    #[doc(alias = "MPI_Comm_disconnect")]
    pub fn disconnect(self) -> Result<()> {
        Arc::clone(self.raw.engine()).block_on(self.raw.disconnect())
    }
}
