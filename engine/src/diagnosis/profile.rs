//! The profile of `TWILL_PROFILE`, `TWILL_TIMELINE` and `TWILL_STATS`, from its start to its file.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use twill_profile::{Part, counters_table, interruption, record, store, summary};
use twill_transport::settings::{self, PROFILE, STATS, Setting, TIMELINE};

use super::{Counter, Diagnosis};
use crate::{
    Error, ErrorClass, Result,
    error::fail,
    pt2pt::{Engine, Tree},
};

/// Where the results go. The paths are absolute, since the program may change its directory.
#[derive(Clone)]
pub(super) struct Outputs {
    file: Option<PathBuf>,
    timeline: Option<PathBuf>,
    prints_counters: bool,
}

impl Diagnosis {
    /// Starts to record, if a setting asks for that.
    pub(crate) fn start_profile(&self, engine: &Arc<Engine>) -> Result<()> {
        let (job, prints_counters) = (engine.job(), engine.settings().get(&STATS) == Some(true));
        let path = |setting: &Setting<PathBuf>| {
            let mut path = engine.settings().get(setting)?.into_os_string();
            if job.parent_port.is_some() {
                path.push(format!(".world{}", job.identity.name.world()));
            }
            Some(PathBuf::from(path))
        };
        let outputs = Outputs { file: path(&PROFILE), timeline: path(&TIMELINE), prints_counters };
        if outputs.file.is_none() && outputs.timeline.is_none() && !prints_counters {
            return Ok(());
        }
        if outputs.file.is_some() && outputs.file == outputs.timeline {
            fail!(Io, "the profile and the timeline cannot be the same file");
        }
        let failed = |error| Error::new(ErrorClass::Io, format!("no profile can be made: {error}"));
        if engine.me().rank == 0 {
            let mut paths = outputs.file.iter().chain(&outputs.timeline);
            paths.try_for_each(|it| store::check_writable(it)).map_err(failed)?;
            outputs.file.as_deref().inspect(|it| store::remove_parts(it));
        }
        engine.start_counting();
        record::start(
            outputs.timeline.as_ref().map_or(0, |_| twill_profile::most_events(job.size)),
        );
        if let Some(file) = outputs.file.clone() {
            let engine = Arc::clone(engine);
            interruption::on_interruption(move |reason| leave_part(&engine, &file, reason))
                .map_err(failed)?;
        }
        self.outputs.get_or_init(|| outputs);
        Ok(())
    }
}

/// Any thread may call it at any time: it enters no cell.
fn own_part(engine: &Engine) -> Part {
    let mut part = record::snapshot(engine.me().rank);
    let text = |it: &settings::Description| (it.name.into(), engine.settings().text(it).to_owned());
    let is_set = |it: &&settings::Description| std::env::var_os(it.name).is_some();
    part.profile.size = engine.job().size;
    part.profile.hosts = vec![twill_transport::host_name().to_string()];
    part.profile.settings = settings::ALL.iter().filter(is_set).map(text).collect();
    part.timeline = engine
        .chapter::<Diagnosis>()
        .outputs
        .get()
        .and_then(|it| it.timeline.clone().map(Into::into));
    for (to, kind, [messages, bytes]) in engine.traffic_by_peer() {
        part.add_traffic(to, &kind.to_string(), messages, bytes);
    }
    Counter::all().for_each(|it| part.add_counter(it.name(), it.read(engine)));
    part
}

fn leave_part(engine: &Engine, file: &Path, reason: &str) {
    let mut part = own_part(engine);
    part.profile.interrupted = Some(reason.into());
    if let Err(error) = store::append_part(file, &part) {
        eprintln!("twill: rank {}: {error}", engine.me().rank);
    }
}

/// Every rank of the world calls it when it finalizes.
pub(super) async fn report(engine: &Engine) {
    let Some(outputs) = engine.chapter::<Diagnosis>().outputs.get() else { return };
    record::set_paused(true);
    let topic = engine.topic::<Diagnosis>(0, [0; 2]);
    let tree = Tree { engine, group: &engine.world_group(), leader: 0, topic };
    let damaged = || Error::new(ErrorClass::Other, "a rank's part is damaged");
    let decode = |bytes: Vec<u8>| Part::decode(&mut &bytes[..]).ok_or_else(damaged);
    let merge = |a, b| Ok(Part::merge(vec![decode(a)?, decode(b)?]).encode());
    let all = tree.reduce(Ok(Part::merge(vec![own_part(engine)]).encode()), merge).await;
    let written = all.map(|all| {
        let (profile, written) = store::finish(decode(all?)?, outputs.file.as_deref());
        eprint!("{}", summary(&profile));
        if outputs.prints_counters {
            eprint!("\n{}", counters_table(&profile));
        }
        written.map_err(|error| Error::new(ErrorClass::Io, error.to_string()))
    });
    if let Some(Err(error)) = &written {
        eprintln!("twill: the profile is not complete: {error}");
    }
    match tree.broadcast(written).await {
        Ok(()) => interruption::cancel(),
        Err(error) => interruption::interrupt(&error.to_string()),
    }
}
