//! The resources that a VCI's links, its receiving side and the control thread share.

use std::{
    io,
    ops::Deref,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, atomic::AtomicU64},
};

use rustix::event::{EventfdFlags, eventfd};
use twill_transport::{Error, Identity, descriptors};

use crate::{
    Options,
    budget::{Budget, Share},
    control::Commands,
    datagram::Datagrams,
    device::{CompletionChannel, Library, ProtectionDomain},
    rail::Rail,
    registry::Registrations,
    select::Survey,
    sizes::{self, Sizes},
    unusable,
};

/// Each takes half a page of the adapter's doorbell registers, which a node's ranks share.
const MAX_THREAD_DOMAINS: usize = 16;

/// Aligned, so that two VCIs write no cache line in common.
#[repr(align(128))]
pub struct Resources {
    pub datagrams: Datagrams,
    pub sizes: Sizes,
    /// For the completions of connections on each rail. They wake the engine, as `wake` does.
    pub channels: Vec<CompletionChannel>,
    pub wake: Eventfd,
    /// A number for the engine's present sleep, or 0 while it is awake.
    pub sleep: AtomicU64,
    /// For the control thread.
    pub commands: Commands,
    process: Arc<Process>,
    _vci_share: Option<Share>,
}

/// What the VCIs of a process have in common.
pub struct Process {
    pub library: Library,
    pub identity: Identity,
    pub options: Options,
    /// Never empty, and the preferred one first.
    pub rails: Arc<[Rail]>,
    pub registrations: Arc<Registrations>,
    /// The pool of reliable queue pairs.
    pub queue_pairs: Arc<Budget>,
    /// The links that may use atomics, whose connections are never given back.
    pub atomic_links: Arc<Budget>,
    thread_domains: Arc<Budget>,
    vci_sizes: Sizes,
    vci_bytes: Arc<Budget>,
    /// Wakes the control thread.
    control_event: Eventfd,
}

impl Deref for Resources {
    type Target = Process;

    #[inline]
    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Resources {
    /// Those of the first VCI.
    pub fn open(
        library: &Library,
        identity: Identity,
        options: &Options,
    ) -> Result<Arc<Self>, Error> {
        let survey = Survey::take(library, options)?;
        let chosen = survey.choose()?;
        let devices: Vec<_> = chosen.iter().map(|it| it.candidate.device.attributes()).collect();
        let sizes = Sizes::new(options, &devices)?;
        let fork_support = library.protect_from_fork().ok();
        survey.log_choice(&chosen);
        tracing::debug!(?sizes, options.locked_memory, ?fork_support, "queues sized");
        // An adapter's atomics are atomic only with its own, and one in flight cannot be sent again. So
        // they would keep traffic from moving to an equal port.
        let first = chosen[0].candidate;
        let stands_alone = chosen[1..]
            .iter()
            .all(|it| it.is_standby && it.candidate.megabits() < first.megabits());
        let open = || {
            let rails = chosen
                .iter()
                .enumerate()
                .map(|(index, it)| Rail::open(it, index == 0 && stands_alone, options));
            let (rails, control_event) =
                (rails.collect::<io::Result<Arc<[_]>>>()?, Eventfd::new()?);
            let process = Process {
                library: library.clone(),
                identity,
                options: options.clone(),
                registrations: Registrations::new(
                    &rails,
                    &sizes,
                    options,
                    fork_support,
                    control_event.clone(),
                ),
                rails,
                queue_pairs: Budget::new(sizes.queue_pairs),
                atomic_links: Budget::new(sizes.queue_pairs.div_ceil(2)),
                thread_domains: Budget::new(MAX_THREAD_DOMAINS),
                vci_sizes: sizes.for_vci(),
                vci_bytes: Budget::new(sizes.vci_bytes),
                control_event,
            };
            Self::new(Arc::new(process), sizes, None)
        };
        let explain =
            |error| format!("{first} cannot be set up: {}", sizes::shortage(&error, options));
        open().map_err(|error| unusable(explain(error)))
    }

    /// Those of one more VCI.
    pub fn for_vci(&self) -> Result<Arc<Self>, Error> {
        let open = || {
            let share = self.vci_bytes.take(self.vci_sizes.buffer_bytes() * self.rails.len());
            let share = share.ok_or(io::Error::from_raw_os_error(libc::ENOMEM))?;
            Self::new(self.process.clone(), self.vci_sizes, Some(share))
        };
        open().map_err(|error| self.cannot_make("another VCI", &error))
    }

    fn new(process: Arc<Process>, sizes: Sizes, vci_share: Option<Share>) -> io::Result<Arc<Self>> {
        let Process { rails, identity, options, .. } = &*process;
        let commands = Commands::new(process.control_event.clone());
        let channels = rails.iter().map(|rail| CompletionChannel::new(rail.domain.device()));
        Ok(Arc::new(Self {
            datagrams: Datagrams::new(rails, *identity, &sizes, options, commands.clone())?,
            sizes,
            channels: channels.collect::<io::Result<_>>()?,
            wake: Eventfd::new()?,
            sleep: AtomicU64::new(0),
            commands,
            process,
            _vci_share: vci_share,
        }))
    }

    /// A thread domain on `rail` while there are any, and else its ordinary domain.
    ///
    /// # Safety
    /// As for [`ProtectionDomain::single_threaded`].
    pub unsafe fn single_threaded_domain(&self, rail: usize) -> (ProtectionDomain, Option<Share>) {
        let domain = &self.rails[rail].domain;
        // SAFETY: the caller's promise.
        let made = self
            .thread_domains
            .take(1)
            .and_then(|share| Some((unsafe { domain.single_threaded() }?, Some(share))));
        made.unwrap_or_else(|| (domain.clone(), None))
    }

    /// The error for a failure to make `what` on the first rail.
    pub fn cannot_make(&self, what: &str, error: &io::Error) -> Error {
        let why = sizes::shortage(error, &self.options);
        unusable(format!("{} cannot make {what}: {why}", self.rails[0].name))
    }
}

/// Wakes a thread that may be asleep. Its descriptor is readable after a notification.
#[derive(Clone)]
pub struct Eventfd(Arc<OwnedFd>);

impl Eventfd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(descriptors::open(|| {
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
        })?)))
    }

    pub fn notify(&self) {
        // It fails only if the count is full, and then the descriptor is readable.
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Resets the descriptor. Look for work after this, not before.
    pub fn clear(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Eventfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
