//! `twill run`: the launcher's command line.

mod access;
mod flags;
pub(crate) mod hostfile;
mod options;
mod pinning;
mod placement;
mod rankfile;
mod streams;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
pub(crate) mod usage;
mod variables;

use std::{env, ffi::OsString, io::Write, path::Path, process::ExitCode};

use options::Invocation;
use twill_launcher::OnBrokenPipe;
use twill_profile::store;
use twill_transport::settings::PROFILE;

/// The status for a command line or setting that cannot be used.
const USAGE: u8 = 2;

/// Runs the job that `words`, the arguments of `twill run`, describe, and returns its status.
///
/// It takes over the process's signals and standard streams, so call it before starting threads.
pub fn main(words: &[OsString]) -> ExitCode {
    launch(words, OnBrokenPipe::EndJob)
}

pub(crate) fn launch(words: &[OsString], on_broken_pipe: OnBrokenPipe) -> ExitCode {
    let fail = |status, error: anyhow::Error| {
        crate::print_error(&error);
        status
    };
    ExitCode::from(match options::parse(words, env::vars_os().collect()) {
        Ok(Invocation::Run(job, ignored)) => {
            if !ignored.is_empty() {
                let list = twill_diagnosis::visible(&ignored.join(", "));
                eprintln!("twill: ignoring what is for another MPI library: {list}");
            }
            let profile = job.settings.get(&PROFILE);
            if let Some(file) = &profile {
                match store::check_replaceable(file) {
                    Ok(()) => store::remove_parts(file),
                    Err(error) => return fail(USAGE, error.into()).into(),
                }
            }
            let status =
                twill_launcher::run(*job, on_broken_pipe).unwrap_or_else(|error| fail(1, error));
            profile.as_deref().inspect(|it| finish_profile(it));
            status
        }
        Ok(Invocation::Print(text)) => std::io::stdout().write_all(text.as_bytes()).is_err().into(),
        Err(error) => fail(USAGE, error),
    })
}

/// Makes the profile of a job that did not finalize, from what its ranks have left.
fn finish_profile(file: &Path) {
    let Some((profile, written)) = store::finish_parts(file) else { return };
    eprint!("{}", twill_profile::summary(&profile));
    written.unwrap_or_else(|error| crate::print_error(&error.into()));
}
