//! A profile's files.
//!
//! A world that finalizes merges its parts by messages. In one that does not, each rank appends its
//! part to its host's file in `FILE.parts`, and whoever reads the profile merges them.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use crate::{FORMAT, Part, Profile, timeline};

const EXTENSION: &str = "cbor";

fn parts_directory(file: &Path) -> PathBuf {
    let mut name = file.as_os_str().to_owned();
    name.push(".parts");
    name.into()
}

fn part_files(file: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(parts_directory(file)).into_iter().flatten().flatten();
    entries.map(|it| it.path()).filter(|it| it.extension() == Some(EXTENSION.as_ref())).collect()
}

fn named<T>(file: &Path, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|it| io::Error::new(it.kind(), format!("cannot write {}: {it}", file.display())))
}

/// Fails if `file` holds anything but an earlier result, as when its name was left out before the program's.
pub fn check_replaceable(file: &Path) -> io::Result<()> {
    let mut start = Vec::new();
    if file.is_file() {
        let _ = File::open(file).and_then(|it| it.take(32).read_to_end(&mut start));
    }
    let starts = [&format!("{{\"format\":\"{FORMAT}\""), "{\"traceEvents\""];
    if !start.is_empty() && !starts.iter().any(|it| start.starts_with(it.as_bytes())) {
        return named(file, Err(io::Error::other("it exists, and is no profile or timeline")));
    }
    Ok(())
}

/// Fails now if `file` could not be written when the job ends. What is in it stays.
pub fn check_writable(file: &Path) -> io::Result<()> {
    check_replaceable(file)?;
    let is_new = fs::symlink_metadata(file).is_err();
    named(file, OpenOptions::new().append(true).create(true).open(file))?;
    if is_new { fs::remove_file(file) } else { Ok(()) }
}

/// Removes the parts of the profile `file`.
pub fn remove_parts(file: &Path) {
    // What cannot be removed is merely left, as is anything else in the directory.
    part_files(file).iter().for_each(|it| _ = fs::remove_file(it));
    let _ = fs::remove_dir(parts_directory(file));
}

/// Leaves one rank's `part` of the profile `file`.
pub fn append_part(file: &Path, part: &Part) -> io::Result<()> {
    let directory = parts_directory(file);
    let host = part.profile.hosts.concat().replace('/', "_");
    let path = directory.join(format!("{host}.{EXTENSION}"));
    let open = || OpenOptions::new().append(true).create(true).open(&path);
    // Another rank may have made it, and opening reports any other failure.
    let _ = fs::create_dir(directory);
    named(&path, open().and_then(|mut it| it.write_all(&part.encode())))
}

/// As [`finish`], for the parts that were left of `file`, if any. One that was cut short is missing.
pub fn finish_parts(file: &Path) -> Option<(Profile, io::Result<()>)> {
    let texts: Vec<_> = part_files(file).iter().filter_map(|it| fs::read(it).ok()).collect();
    let each = texts.iter().map(Vec::as_slice);
    let parts: Vec<_> =
        each.flat_map(|mut it| std::iter::from_fn(move || Part::decode(&mut it))).collect();
    // Most ranks know only that they were told to end.
    let reasons = parts.iter().filter_map(|it| it.profile.interrupted.clone());
    let reason = reasons.min_by_key(|it| it.starts_with(crate::interruption::SIGNALLED))?;
    let mut all = Part::merge(parts);
    all.profile.interrupted = Some(reason);
    Some(finish(all, Some(file)))
}

/// Makes the profile of a merged part, and writes it to `file` and its timeline to where that goes.
pub fn finish(mut all: Part, file: Option<&Path>) -> (Profile, io::Result<()>) {
    let (events, timeline) = (std::mem::take(&mut all.events), all.timeline.take());
    let profile = all.into_profile();
    #[cfg(feature = "lines")]
    let profile = crate::lines::with_lines(profile);
    let write = |file: &Path, text: String| {
        check_replaceable(file).and_then(|()| named(file, fs::write(file, text)))
    };
    let written = file.map_or(Ok(()), |it| write(it, profile.to_json()).map(|()| remove_parts(it)));
    (
        profile,
        written.and(timeline.map_or(Ok(()), |it| write(it.as_ref(), timeline::to_json(&events)))),
    )
}
