//! Finding the launcher.

use std::{env, io};

use twill_transport::{Identity, JobKey, ProcessName, WorldName};

use crate::{
    Bootstrap, Error,
    pmi::{self, Dialect},
    pmix,
    solo::Solo,
    supplement::{Spawner, Supplement},
};

/// Connects to the launcher that the environment names. With none, the process is a world of one.
///
/// A launcher can be joined once in a process's life.
pub fn join() -> Result<Box<dyn Bootstrap>, Error> {
    if let Some(socket) = pmi::inherited_socket() {
        let client = pmi::Client::join(socket)?;
        return match client.dialect() {
            Dialect::Twill => Ok(Box::new(client)),
            Dialect::Hydra => Supplement::around(client, Spawner::Launcher),
            Dialect::Slurm => Supplement::around(client, Spawner::Library),
        };
    }
    if pmix::is_rank() {
        let client = pmix::Client::join()?;
        let spawner = if client.is_slurms() { Spawner::Library } else { Spawner::Launcher };
        return Supplement::around(client, spawner);
    }
    if env::var_os("PMI_FD").is_none() && env::var_os("PMIX_RANK").is_none() {
        check_that_none_is_meant()?;
    }
    Supplement::around(Solo::new()?, Spawner::Library)
}

/// Catches launches that would otherwise run as many worlds of one, without a word.
fn check_that_none_is_meant() -> Result<(), Error> {
    if env::var_os("PMI_PORT").is_some() {
        return Err(Error("the launcher offers PMI on a port; run it without -pmi-port".into()));
    }
    let tasks = number("SLURM_STEP_NUM_TASKS").unwrap_or(1);
    if tasks > 1 && number("SLURM_PROCID") == Some(0) {
        eprintln!(
            "twill: srun started {tasks} tasks without PMI, so each is a world of one; \
             for one world use srun --mpi=pmi2 or --mpi=pmix"
        );
    }
    Ok(())
}

/// The environment variable `name`, if it holds a number.
pub(crate) fn number(name: &str) -> Option<u32> {
    env::var(name).ok()?.parse().ok()
}

/// What the processes of a world have in common.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Charter {
    pub world: WorldName,
    pub key: JobKey,
}

impl Charter {
    pub fn mint() -> Result<Self, Error> {
        let mint = || io::Result::Ok(Self { world: WorldName::random()?, key: JobKey::random()? });
        mint().map_err(|error| Error(format!("cannot draw a random job key: {error}")))
    }

    pub fn to_bytes(self) -> Vec<u8> {
        [&self.world.bits().to_le_bytes()[..], &self.key.0].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let read = || {
            let (world, key) = bytes.split_first_chunk()?;
            let world = WorldName::from_bits(u64::from_le_bytes(*world));
            Some(Self { world, key: JobKey(key.try_into().ok()?) })
        };
        read().ok_or_else(|| Error("the launcher returned a damaged job key".into()))
    }

    /// The identity of a rank that has passed [`check_place`].
    pub fn identity(self, rank: u32) -> Identity {
        Identity { name: ProcessName::new(self.world, rank), key: self.key }
    }
}

/// Checks the rank and size that a launcher gave.
pub(crate) fn check_place(rank: u32, size: u32) -> Result<(), Error> {
    let most = ProcessName::MAX_WORLD_SIZE;
    if rank < size && size <= most {
        return Ok(());
    }
    Err(Error(format!("the launcher gave rank {rank} of {size}; a world has 1 to {most} ranks")))
}
