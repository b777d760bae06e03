//! The options for the ranks' standard input and output.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use anyhow::{Context, Result, anyhow, bail};
use twill_launcher::{OutputOptions, Pattern, Ranks};

use super::flags::Io;

#[derive(Default)]
pub struct Streams {
    pub readers: Ranks,
    output: OutputOptions,
    has_timestamps: bool,
}

impl Streams {
    pub fn take(&mut self, io: Io, value: &OsStr) -> Result<()> {
        let pattern = || Pattern::parse(value.as_bytes()).map_err(|reason| anyhow!(reason));
        match io {
            Io::Prefix => self.output.prefix = pattern()?,
            Io::OutFile => self.output.out_file = Some(pattern()?),
            Io::ErrFile => self.output.err_file = Some(pattern()?),
            Io::Directory => self.write_files(value.as_bytes(), "/%J/rank.%R/%S")?,
            Io::Stdin => self.readers = readers(&value.to_string_lossy())?,
            Io::Output => {
                value.as_bytes().split(|&byte| byte == b',').try_for_each(|it| self.direct(it))?
            }
        }
        Ok(())
    }

    /// Takes one directive of Open MPI 5's `--output`.
    fn direct(&mut self, directive: &[u8]) -> Result<()> {
        let mut parts = directive.splitn(2, |&byte| byte == b'=');
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default()).to_lowercase();
        let tag = |text| Pattern::after(b"", text);
        match (&*name, parts.next()) {
            ("tag" | "tag-fullname", None) => self.output.prefix = tag("[%J,%r]<%S>:"),
            ("tag-detailed", None) => self.output.prefix = tag("[%J,%r][%h]<%S>:"),
            ("timestamp", None) => self.has_timestamps = true,
            ("merge" | "merge-stderr-to-stdout", None) => self.output.merges = true,
            ("dir" | "directory", Some(path)) => self.write_files(path, "/%J/rank.%R/%S")?,
            ("file" | "filename", Some(path)) => self.write_files(path, ".%J.%R.%S")?,
            _ => bail!(
                "cannot honour {name:?}; the choices are tag, tag-detailed, timestamp, merge, \
                 dir=PATH and file=PATH"
            ),
        }
        Ok(())
    }

    fn write_files(&mut self, path: &[u8], rest: &'static str) -> Result<()> {
        let end = path.len().saturating_sub(":nocopy".len());
        self.output.copies = !path[end..].eq_ignore_ascii_case(b":nocopy");
        let path = if self.output.copies { path } else { &path[..end] };
        let pattern =
            (!path.is_empty()).then(|| Pattern::after(path, rest)).context("a path is missing")?;
        (self.output.out_file, self.output.err_file) = (Some(pattern.clone()), Some(pattern));
        Ok(())
    }

    pub fn into_output(mut self) -> OutputOptions {
        if self.has_timestamps {
            self.output.prefix = Pattern::after(b"", "[%T] ").then(&self.output.prefix);
        }
        self.output
    }
}

fn readers(text: &str) -> Result<Ranks> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|it| !it.is_empty())
    };
    let ranges = match &*text.to_lowercase() {
        "none" => Some(Vec::new()),
        "all" => Some(vec![0..=u32::MAX]),
        list => list.split(',').map(range).collect(),
    };
    ranges.map(Ranks).with_context(|| format!("{text:?} is not all, none, or ranks such as 1,4-6"))
}
