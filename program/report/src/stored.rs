//! The `format` and `schema` header of every JSON report, and its check on reading.

use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};

/// The version of the formats that this release writes.
pub const SCHEMA: u32 = 1;

/// Why a file is not a report that this release can read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// It is not JSON, or lacks a field.
    #[error("this is not a whole report written by --json or --profile: {0}")]
    Damaged(#[from] serde_json::Error),
    /// It is another kind of file.
    #[error("this is a {found:?} file, not a {wanted} report")]
    OtherFormat {
        /// What the file declares.
        found: String,
        /// What it should be.
        wanted: &'static str,
    },
    /// A later release wrote it.
    #[error("this report has schema {0}, which this release does not know; upgrade Twill")]
    TooNew(u32),
    /// Its parts contradict each other.
    #[error("this profile is damaged: {0}")]
    Inconsistent(String),
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    schema: u32,
}

/// The format that `text` declares.
pub(crate) fn format(text: &str) -> Result<String, ReadError> {
    Ok(serde_json::from_str::<Header>(text.trim_start_matches('\u{feff}'))?.format)
}

/// Serializes `body` with a header.
pub(crate) fn write(format: &str, body: &impl Serialize) -> String {
    #[derive(Serialize)]
    struct File<T> {
        #[serde(flatten)]
        header: Header,
        #[serde(flatten)]
        body: T,
    }
    let file = File { header: Header { format: format.into(), schema: SCHEMA }, body };
    serde_json::to_string_pretty(&file).expect("every map has string keys") + "\n"
}

/// Reads what [`write`] wrote in this or any earlier release.
pub(crate) fn read<T: DeserializeOwned>(wanted: &'static str, text: &str) -> Result<T, ReadError> {
    read_up_to(SCHEMA, wanted, text)
}

/// Reads a file whose schema is at most `latest`.
pub(crate) fn read_up_to<T: DeserializeOwned>(
    latest: u32,
    wanted: &'static str,
    text: &str,
) -> Result<T, ReadError> {
    let text = text.trim_start_matches('\u{feff}');
    match serde_json::from_str(text)? {
        Header { format, .. } if format != wanted => {
            Err(ReadError::OtherFormat { found: format, wanted })
        }
        Header { schema, .. } if schema > latest => Err(ReadError::TooNew(schema)),
        _ => Ok(serde_json::from_str(text)?),
    }
}

/// JSON has `null` for a number that is not finite, which must not make the file unreadable.
pub(crate) fn number<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or(f64::NAN))
}
