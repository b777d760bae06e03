//! The framing of messages on a process's standard input and output.
//!
//! A frame is a length in four bytes, a postcard body of that length, and a newline, without which
//! `srun` would hold it in its line buffer. Output starts with a [`greeting`]. What precedes that
//! comes from login scripts, and is skipped.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::OwnedFd,
};

use anyhow::{Context, Result, ensure};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Poller, Ready,
    pipe::{WriteQueue, read_some},
};

/// Followed by the version and a newline.
const GREETING: &str = "\0twill agent ";
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The most that login scripts may print.
const MAX_BANNER: usize = 1 << 20;
const MAX_FRAME: usize = 32 << 20;

/// What a process writes before its first frame.
pub fn greeting() -> Vec<u8> {
    format!("{GREETING}{VERSION}\n").into()
}

/// The frame of `message`.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(message).expect("every message can be encoded");
    [&(body.len() as u32).to_le_bytes()[..], &body, b"\n"].concat()
}

/// The greeting that a [`Decoder`] requires.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Greeting {
    /// None, or none any more.
    None,
    /// That of this version of Twill.
    SameVersion,
    /// That of any version, for messages that all versions can read.
    AnyVersion,
}

/// Splits a byte stream into messages.
pub struct Decoder {
    received: Vec<u8>,
    expected: Greeting,
}

impl Decoder {
    /// A decoder at the start of a stream.
    pub fn new(expected: Greeting) -> Self {
        Self { received: Vec::new(), expected }
    }

    /// Whether the greeting has arrived.
    pub fn has_greeting(&self) -> bool {
        self.expected == Greeting::None
    }

    /// The messages that `bytes` completes.
    pub fn feed<T: DeserializeOwned>(&mut self, bytes: &[u8]) -> Result<Vec<T>> {
        self.received.extend(bytes);
        let mut messages = Vec::new();
        if !self.has_greeting() && !self.take_greeting()? {
            return Ok(messages);
        }
        let mut rest = &self.received[..];
        while let Some((length, after)) = rest.split_first_chunk() {
            let length = u32::from_le_bytes(*length) as usize;
            ensure!(length <= MAX_FRAME, "a message claims to have {length} bytes");
            let Some((line, after)) = after.split_at_checked(length + 1) else { break };
            let message = line.strip_suffix(b"\n").and_then(|it| postcard::from_bytes(it).ok());
            messages.push(message.context("a message is damaged")?);
            rest = after;
        }
        self.received.drain(..self.received.len() - rest.len());
        Ok(messages)
    }

    fn take_greeting(&mut self) -> Result<bool> {
        let received = &mut self.received;
        ensure!(received.len() < MAX_BANNER, "the login prints more than {MAX_BANNER} bytes");
        let start = received.windows(GREETING.len()).position(|it| it == GREETING.as_bytes());
        let Some(start) = start.map(|start| start + GREETING.len()) else { return Ok(false) };
        let Some(length) = received[start..].iter().position(|&byte| byte == b'\n') else {
            return Ok(false);
        };
        let version = String::from_utf8_lossy(&received[start..][..length]);
        ensure!(!version.ends_with('\r'), "the remote shell uses a terminal; remove its -t");
        let is_compatible = version == VERSION || self.expected == Greeting::AnyVersion;
        ensure!(is_compatible, "it has Twill {version:?}, and this host {VERSION:?}");
        received.drain(..=start + length);
        self.expected = Greeting::None;
        Ok(true)
    }
}

/// Waits for one frame, and reads no byte past it. `None` is the end of the stream.
pub(crate) fn read_one<T: DeserializeOwned>(source: &OwnedFd) -> Result<Option<T>> {
    rustix::io::ioctl_fionbio(source, false)?;
    let (mut source, mut length) = (File::from(source.try_clone()?), [0; 4]);
    if source.read_exact(&mut length).is_err() {
        return Ok(None);
    }
    let mut frame = length.to_vec();
    let rest = (u32::from_le_bytes(length) as usize).min(MAX_FRAME) + 1;
    source.take(rest as u64).read_to_end(&mut frame)?;
    Ok(Decoder::new(Greeting::None).feed(&frame)?.pop())
}

/// Frames in both directions on nonblocking descriptors.
pub(crate) struct Channel {
    source: OwnedFd,
    pub decoder: Decoder,
    pub queue: WriteQueue,
}

impl Channel {
    pub fn new(source: OwnedFd, sink: OwnedFd, expected: Greeting) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&source, true)?;
        Ok(Self { source, decoder: Decoder::new(expected), queue: WriteQueue::new(sink)? })
    }

    pub fn on_socket(socket: OwnedFd, expected: Greeting) -> io::Result<Self> {
        Self::new(socket.try_clone()?, socket, expected)
    }

    pub fn send(&mut self, message: &impl Serialize) {
        self.queue.push(&encode(message));
    }

    /// Keeps `message` for the next flush, so that one write takes many.
    pub fn enqueue(&mut self, message: &impl Serialize) {
        self.queue.enqueue(&encode(message));
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        poller.readable(&self.source);
        self.queue.watch(poller);
    }

    /// Writes and reads what it can. Returns the new messages, or `None` at the end of the stream.
    pub fn advance<T: DeserializeOwned>(&mut self, ready: &Ready) -> Result<Option<Vec<T>>> {
        self.queue.flush();
        if !ready.contains(&self.source) {
            return Ok(Some(Vec::new()));
        }
        read_some(&self.source).map(|bytes| self.decoder.feed(&bytes)).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_banner_is_skipped_and_another_version_is_read_only_on_request() {
        let stream = [b"Welcome", GREETING.as_bytes(), b"99.0\n", &encode(&"a\nb")].concat();
        let decode = |expected| Decoder::new(expected).feed::<String>(&stream);
        assert_eq!(decode(Greeting::AnyVersion).unwrap(), ["a\nb"]);
        assert!(decode(Greeting::SameVersion).unwrap_err().to_string().contains("\"99.0\""));
    }
}
