//! Text with fields for a process, as in Hydra's `-prepend-pattern` and `-outfile-pattern`.

use std::{
    io::Write,
    time::{Duration, SystemTime},
};

use crate::{HostId, ProcessId, Stream};

/// The letters of the fields. The lower-case ones are Hydra's.
const FIELDS: &[u8] = b"rgpthRJST%";

/// A prefix for lines, or the name of a file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pattern(Vec<u8>);

/// The values of a pattern's fields.
pub struct Source<'a> {
    pub id: ProcessId,
    pub world_size: u32,
    pub host: HostId,
    pub host_name: &'a str,
    pub stream: Stream,
    pub elapsed: Duration,
    pub time: SystemTime,
}

impl Pattern {
    /// Checks the fields of `text`.
    pub fn parse(text: &[u8]) -> Result<Self, String> {
        let mut bytes = text.iter();
        while bytes.any(|&byte| byte == b'%') {
            if !bytes.next().is_some_and(|letter| FIELDS.contains(letter)) {
                let text = String::from_utf8_lossy(text);
                return Err(format!(
                    "{text:?} has a % that is none of %r (rank), %g (world), %h (host), %p (host's \
                     number), %t (seconds), %R, %J, %S, %T and %%"
                ));
            }
        }
        Ok(Self(text.into()))
    }

    /// `text` as it is, and then the pattern `rest`.
    pub fn after(text: &[u8], rest: &'static str) -> Self {
        let parts: Vec<_> = text.split(|&byte| byte == b'%').collect();
        Self([&parts.join(&b"%%"[..]), rest.as_bytes()].concat())
    }

    /// This, and then `other`.
    pub fn then(self, other: &Self) -> Self {
        Self([self.0, other.0.clone()].concat())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn expand(&self, source: &Source) -> Vec<u8> {
        let (mut text, mut bytes) = (Vec::new(), self.0.iter());
        let ProcessId { world, rank } = source.id;
        while let Some(&byte) = bytes.next() {
            let width = source.world_size.max(1).ilog10() as usize + 1;
            let written = match (byte == b'%').then(|| bytes.next()).flatten() {
                Some(b'r') => write!(text, "{rank}"),
                Some(b'R') => write!(text, "{rank:0width$}"),
                Some(b'g') => write!(text, "{world}"),
                Some(b'J') => write!(text, "{}", world + 1),
                Some(b'p') => write!(text, "{}", source.host),
                Some(b'h') => write!(text, "{}", source.host_name),
                Some(b't') => write!(text, "{}", source.elapsed.as_secs()),
                Some(b'T') => write!(text, "{}", humantime::format_rfc3339_millis(source.time)),
                Some(b'S') if source.stream == Stream::Out => write!(text, "stdout"),
                Some(b'S') => write!(text, "stderr"),
                _ => text.write_all(&[byte]),
            };
            written.expect("a vector takes any bytes");
        }
        text
    }
}
