//! The files that users write for the launcher.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};

/// Enough for a line for each of a million ranks.
const MAX_BYTES: u64 = 64 << 20;

/// The text of a file in UTF-8, or in UTF-16 with a byte-order mark.
pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    let length = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(length as u64 <= MAX_BYTES, "{} is larger than 64 MiB", path.display());
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Each line, with any line ending, and its number.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().flat_map(|line| line.split('\r')))
}

/// Gives `read` each line that has more than a comment, with no space around `=` and `:`. An error
/// names the line.
pub fn for_each_entry(text: &str, mut read: impl FnMut(&str) -> Result<()>) -> Result<()> {
    for (number, line) in lines(text) {
        let entry = line.split('#').next().unwrap_or_default().trim();
        let tighten =
            |text: &str, mark| text.split(mark).map(str::trim).collect::<Vec<_>>().join(mark);
        let mut take = || {
            ensure!(entry.len() <= 1024, "a line has at most 1024 bytes");
            if entry.is_empty() { Ok(()) } else { read(&tighten(&tighten(entry, "="), ":")) }
        };
        let shown = || line.trim().chars().take(80).collect::<String>();
        take().with_context(|| format!("line {number} ({:?})", shown()))?;
    }
    Ok(())
}
