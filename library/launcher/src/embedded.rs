//! A launcher on a thread of an MPI process, for spawns where the job's launcher cannot serve them.

use std::{io, os::unix::net::UnixStream, thread::JoinHandle, time::Instant};

use twill_diagnosis::visible_lines;
use twill_transport::{JobKey, settings::Settings};

use crate::{Action, Binding, Coordinator, Host, Output, Plan, Poller, Report, Slots};

/// The [`EmbeddedLauncher`](twill_bootstrap::EmbeddedLauncher), which spawns on this machine.
pub fn start_embedded(
    socket: UnixStream,
    key: JobKey,
    settings: &Settings,
) -> io::Result<JoinHandle<()>> {
    // The parent may run on any core, so none is known to be free.
    let plan = Plan { hosts: vec![Slots::local()], binding: Binding::None, ..Plan::default() };
    let mut coordinator = Coordinator::new(plan, key, settings);
    let mut host = Host::new(Output::Inherited);
    host.add_own_process(coordinator.add_own_process(), socket)?;
    // With its signals blocked, a dead child raises no SIGPIPE.
    twill_transport::threads::spawn("twill-spawn", move || {
        exit_on_failure(serve(coordinator, host))
    })
}

/// A failed spawned process ends the job, which includes this process.
fn exit_on_failure(outcome: io::Result<u8>) {
    let status = outcome.unwrap_or_else(|error| {
        eprintln!("twill: cannot serve spawned processes: {error}");
        1
    });
    if status != 0 {
        // SAFETY: `_exit` runs no handlers, so it cannot race with the program's threads.
        unsafe { libc::_exit(status.into()) }
    }
}

fn serve(mut coordinator: Coordinator, mut host: Host) -> io::Result<u8> {
    loop {
        while let Some(action) = coordinator.next_action() {
            match action {
                Action::Order(_, order) | Action::Broadcast(order) => host.execute(order),
                Action::Connect(id, name) if Slots::is_local(&name) => {
                    coordinator.report(id, Report::ready(), Instant::now());
                }
                Action::Connect(id, _) => {
                    let reason = "only a job started by twill run can spawn on another host";
                    coordinator.host_lost(id, reason, Instant::now());
                }
                Action::Print(message) => eprintln!("twill: {}", visible_lines(&message)),
            }
        }
        if let Some(status) = coordinator.outcome() {
            // A child's failure after it has finalized does not cut this process short.
            return Ok(if coordinator.is_terminating() { status } else { 0 });
        }
        let mut poller = Poller::default();
        poller.wake_at(coordinator.deadline());
        host.watch(&mut poller);
        let ready = poller.wait()?;
        for report in host.advance(&ready) {
            coordinator.report(0, report, Instant::now());
        }
        coordinator.tick(Instant::now());
    }
}
