//! What becomes of the ranks' output: a prefix on each line, and files.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsString,
    fs::{self, File},
    io::{self, Write},
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    time::{Instant, SystemTime},
};

use anyhow::{Context, Result};

use super::{
    console::MAX_LINE,
    pattern::{Pattern, Source},
};
use crate::{HostId, ProcessId, Stream};

/// A job may have a file for each of a million ranks.
const MAX_OPEN_FILES: usize = 64;

/// How the ranks' output is labelled, and where it goes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OutputOptions {
    /// What each line starts with.
    pub prefix: Pattern,
    /// The file for standard output.
    pub out_file: Option<Pattern>,
    /// The file for standard error.
    pub err_file: Option<Pattern>,
    /// Whether what goes to a file is printed too.
    pub copies: bool,
    /// Whether standard error counts as standard output.
    pub merges: bool,
}

pub struct Outputs {
    options: OutputOptions,
    start: Instant,
    world_sizes: HashMap<u32, u32>,
    /// The streams whose line has had its prefix and no newline yet.
    in_line: HashSet<(ProcessId, Stream)>,
    /// Unfinished lines for files, which processes may share.
    unfinished: HashMap<(ProcessId, Stream), (PathBuf, Vec<u8>)>,
    open: HashMap<PathBuf, File>,
    /// The files that this job has emptied.
    created: HashSet<PathBuf>,
}

impl Outputs {
    pub fn new(options: OutputOptions) -> Self {
        let (world_sizes, in_line, unfinished, open, created) = Default::default();
        Self { options, start: Instant::now(), world_sizes, in_line, unfinished, open, created }
    }

    /// Makes a new process's files, so that none is left with an earlier job's output.
    pub fn start(&mut self, id: ProcessId, world_size: u32, host: (HostId, &str)) -> Result<()> {
        if self.options.prefix.is_empty()
            && self.file(Stream::Out).or(self.file(Stream::Err)).is_none()
        {
            return Ok(());
        }
        self.world_sizes.insert(id.world, world_size);
        let streams = [Stream::Out, Stream::Err].map(|stream| self.merged(stream));
        let paths = streams.map(|stream| self.path(&self.source(id, host, stream)));
        paths.into_iter().flatten().try_for_each(|path| self.append(&path, &[]))
    }

    /// Takes a process's output, and returns what to print.
    pub fn write(
        &mut self,
        id: ProcessId,
        host: (HostId, &str),
        stream: Stream,
        mut bytes: Vec<u8>,
    ) -> Result<Option<(Stream, Vec<u8>)>> {
        let (key, source) = ((id, stream), self.source(id, host, self.merged(stream)));
        if !self.options.prefix.is_empty() {
            let (prefix, mut labelled) = (self.options.prefix.expand(&source), Vec::new());
            for line in bytes.split_inclusive(|&byte| byte == b'\n') {
                labelled.extend(if self.in_line.remove(&key) { &[][..] } else { &prefix });
                labelled.extend(line);
                self.in_line.extend((!line.ends_with(b"\n")).then_some(key));
            }
            bytes = labelled;
        }
        let Some(path) = self.path(&source) else { return Ok(Some((source.stream, bytes))) };
        let (_, mut lines) = self.unfinished.remove(&key).unwrap_or_default();
        let held = lines.len();
        lines.extend(&bytes);
        let end = bytes.iter().rposition(|&byte| byte == b'\n').map(|newline| held + newline + 1);
        let rest =
            lines.split_off(end.unwrap_or(if lines.len() > MAX_LINE { lines.len() } else { 0 }));
        self.append(&path, &lines)?;
        self.unfinished.extend((!rest.is_empty()).then_some((key, (path, rest))));
        Ok(self.options.copies.then_some((source.stream, bytes)))
    }

    /// Writes a process's unfinished lines.
    pub fn release(&mut self, id: ProcessId) -> Result<()> {
        for key in [(id, Stream::Out), (id, Stream::Err)] {
            self.in_line.remove(&key);
            if let Some((path, rest)) = self.unfinished.remove(&key) {
                self.append(&path, &rest)?;
            }
        }
        Ok(())
    }

    fn merged(&self, stream: Stream) -> Stream {
        if self.options.merges { Stream::Out } else { stream }
    }

    fn source<'a>(
        &self,
        id: ProcessId,
        (host, host_name): (HostId, &'a str),
        stream: Stream,
    ) -> Source<'a> {
        let world_size = self.world_sizes.get(&id.world).copied().unwrap_or(1);
        let (elapsed, time) = (self.start.elapsed(), SystemTime::now());
        Source { id, world_size, host, host_name, stream, elapsed, time }
    }

    fn file(&self, stream: Stream) -> Option<&Pattern> {
        if stream == Stream::Out { &self.options.out_file } else { &self.options.err_file }.as_ref()
    }

    fn path(&self, source: &Source) -> Option<PathBuf> {
        Some(OsString::from_vec(self.file(source.stream)?.expand(source)).into())
    }

    fn append(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let mut write = || -> io::Result<()> {
            if !self.open.contains_key(path) {
                if self.created.insert(path.into()) {
                    path.parent().map_or(Ok(()), fs::create_dir_all)?;
                    File::create(path)?;
                }
                if self.open.len() == MAX_OPEN_FILES {
                    self.open.clear();
                }
                self.open.insert(path.into(), File::options().append(true).open(path)?);
            }
            (&self.open[path]).write_all(bytes)
        };
        write().with_context(|| format!("cannot write the job's output to {path:?}"))
    }
}
