//! Prints warnings on standard error, and `tracing` events when `TWILL_LOG` is set.

use std::{
    fmt, io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    process,
};

use tracing::{Event, Subscriber};
use tracing_subscriber::{
    filter::Targets,
    fmt::{
        FmtContext, FormatEvent, FormatFields, MakeWriter,
        format::{Format, Writer},
    },
    layer::SubscriberExt,
    registry::LookupSpan,
};

use crate::{
    WorldName,
    settings::{LOG, Settings},
};

/// Installs the global subscriber if `TWILL_LOG` is set and the program has not installed one.
pub fn init(settings: &Settings, rank: u32) {
    if let Some(filter) = settings.get(&LOG) {
        _ = tracing::subscriber::set_global_default(subscriber(filter, rank, io::stderr));
    }
}

/// Prints a warning, unless a process of `world` that shares this network namespace has printed one
/// about `topic`.
pub fn warn_once_a_node(world: WorldName, topic: &str, warning: fmt::Arguments<'_>) {
    // An abstract name is taken for as long as its socket is open, and leaves no file.
    let taken = SocketAddr::from_abstract_name(format!("twill-warning-{world}-{topic}"))
        .and_then(|name| UnixDatagram::bind_addr(&name));
    if !matches!(&taken, Err(error) if error.kind() == io::ErrorKind::AddrInUse) {
        eprintln!("twill: warning: {}: {warning}", crate::host_name());
    }
    std::mem::forget(taken);
}

/// The `fmt` layer writes each event with one call, so lines of different ranks do not mix.
fn subscriber(
    filter: Targets,
    rank: u32,
    output: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> impl Subscriber {
    let layer = tracing_subscriber::fmt::layer().with_ansi(false).with_writer(output);
    tracing_subscriber::registry().with(filter).with(layer.event_format(RankPrefix(rank)))
}

/// The default format, after the rank and the process id. Ranks repeat between worlds.
struct RankPrefix(u32);

impl<S, N> FormatEvent<S, N> for RankPrefix
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        write!(line, "[rank {} pid {}] ", self.0, process::id())?;
        Format::default().format_event(context, line, event)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use super::*;

    struct Writes(Sender<String>);

    impl io::Write for Writes {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.send(String::from_utf8_lossy(bytes).into()).unwrap();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_selected_event_is_one_write_that_names_the_process() {
        let filter = Settings::from_vars([("TWILL_LOG", "twill_a=debug")]).unwrap().get(&LOG);
        let (sender, writes) = channel();
        let subscriber = subscriber(filter.unwrap(), 7, move || Writes(sender.clone()));
        tracing::subscriber::with_default(subscriber, || {
            tracing::debug!(target: "twill_a", port = 1, "chosen");
            tracing::trace!(target: "twill_a", "too detailed");
            tracing::debug!(target: "twill_b", "another target");
        });
        let [line] = &writes.try_iter().collect::<Vec<_>>()[..] else { panic!("not one write") };
        assert!(line.starts_with(&format!("[rank 7 pid {}] ", process::id())), "{line}");
        assert!(line.ends_with("DEBUG twill_a: chosen port=1\n"), "{line}");
    }

    #[test]
    fn a_malformed_filter_is_a_setting_error() {
        for value in ["twill=loud", "debgu", "on", "1", "debug,", "a=b=c"] {
            let error = Settings::from_vars([("TWILL_LOG", value)]).unwrap_err().to_string();
            assert!(error.contains("expected a level"), "{error}");
        }
    }
}
