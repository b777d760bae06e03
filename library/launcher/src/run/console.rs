//! The job's output, in whole lines, written without ever waiting for a slow reader.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, IsTerminal},
    mem,
    os::fd::BorrowedFd,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec},
    io::Errno,
    stdio,
};

use crate::{Poller, ProcessId, Stream};

/// The longest line that is kept whole.
pub const MAX_LINE: usize = 1 << 20;
/// How many unwritten bytes stop the reading of the ranks' output.
const MAX_BACKLOG: usize = 1 << 20;
/// How long an unfinished line is held before it is shown as a prompt.
const PROMPT_DELAY: Duration = Duration::from_millis(250);
const FIRST: ProcessId = ProcessId { world: 0, rank: 0 };

/// A process, or with `None` the launcher.
type Writer = Option<ProcessId>;

pub struct Console {
    unfinished: BTreeMap<(ProcessId, Stream), Vec<u8>>,
    /// The writer of each stream's unfinished line.
    open: BTreeMap<Stream, Writer>,
    /// Whether both streams lead to the same file.
    merged: bool,
    /// Whether a user may be waiting for rank 0's unfinished lines.
    prompts: bool,
    prompt_due: Option<Instant>,
    /// One queue for both streams, so that merged ones interleave only between lines.
    queue: VecDeque<(Stream, io::Cursor<Vec<u8>>)>,
    backlog: usize,
}

fn descriptor(stream: Stream) -> &'static BorrowedFd<'static> {
    match stream {
        Stream::Out => const { &stdio::stdout() },
        Stream::Err => const { &stdio::stderr() },
    }
}

impl Console {
    pub fn new(one_rank: bool) -> Self {
        let file = |stream| rustix::fs::fstat(descriptor(stream)).map(|it| (it.st_dev, it.st_ino));
        Self {
            unfinished: BTreeMap::new(),
            open: BTreeMap::new(),
            merged: file(Stream::Out) == file(Stream::Err),
            prompts: one_rank || io::stdout().is_terminal(),
            prompt_due: None,
            queue: VecDeque::new(),
            backlog: 0,
        }
    }

    pub fn output(&mut self, id: ProcessId, stream: Stream, bytes: &[u8]) {
        let held = self.unfinished.entry((id, stream)).or_default();
        let end = bytes.iter().rposition(|&byte| byte == b'\n').map(|newline| newline + 1);
        let end = end.or((held.len() + bytes.len() > MAX_LINE).then_some(bytes.len()));
        let (whole, rest) = bytes.split_at(end.unwrap_or(0));
        held.extend_from_slice(whole);
        let lines = if end.is_some() { mem::take(held) } else { Vec::new() };
        held.extend_from_slice(rest);
        self.enqueue(Some(id), stream, lines);
        if self.prompts && id == FIRST {
            let mut held = self.unfinished.range((id, Stream::Out)..=(id, Stream::Err));
            let unfinished = held.any(|(_, bytes)| !bytes.is_empty());
            let earlier = self.prompt_due.filter(|_| end.is_none());
            self.prompt_due = unfinished.then(|| earlier.unwrap_or(Instant::now() + PROMPT_DELAY));
        }
    }

    /// Flushes a process's unfinished lines.
    pub fn release(&mut self, id: ProcessId) {
        for stream in [Stream::Out, Stream::Err] {
            let held = self.unfinished.remove(&(id, stream));
            self.enqueue(Some(id), stream, held.unwrap_or_default());
        }
    }

    pub fn print(&mut self, message: &str) {
        let message = twill_diagnosis::visible_lines(message);
        self.enqueue(None, Stream::Err, format!("twill: {message}\n").into());
    }

    pub fn is_full(&self) -> bool {
        self.backlog > MAX_BACKLOG
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        poller.wake_at(self.prompt_due);
        if let Some((stream, _)) = self.queue.front() {
            poller.writable(descriptor(*stream));
        }
    }

    /// Writes as much as it can without blocking. What cannot be written is dropped, with an error.
    pub fn advance(&mut self, now: Instant) -> io::Result<()> {
        if self.prompt_due.take_if(|due| *due <= now).is_some() {
            self.release(FIRST);
        }
        while let Some((stream, text)) = self.queue.front_mut() {
            // The descriptor is shared with the user's shell, so it stays blocking. One that polls
            // as writable takes a page at once.
            let sink = descriptor(*stream);
            let mut watched = [PollFd::new(sink, PollFlags::OUT)];
            if rustix::event::poll(&mut watched, Some(&Timespec::default())) != Ok(1) {
                break;
            }
            let rest = &text.get_ref()[text.position() as usize..];
            let (done, result) =
                match rustix::io::write(sink, &rest[..rest.len().min(libc::PIPE_BUF)]) {
                    Ok(count) => (count, Ok(())),
                    Err(Errno::AGAIN | Errno::INTR) => break,
                    Err(error) => (rest.len(), Err(error)),
                };
            self.backlog -= done;
            if done == rest.len() {
                self.queue.pop_front();
            } else {
                text.set_position(text.position() + done as u64);
            }
            result?;
        }
        Ok(())
    }

    fn enqueue(&mut self, writer: Writer, stream: Stream, mut bytes: Vec<u8>) {
        let Some(&last) = bytes.last() else { return };
        let file = if self.merged { Stream::Out } else { stream };
        if self.open.remove(&file).is_some_and(|other| other != writer) {
            bytes.insert(0, b'\n');
        }
        if last != b'\n' {
            self.open.insert(file, writer);
        }
        self.backlog += bytes.len();
        self.queue.push_back((stream, io::Cursor::new(bytes)));
    }
}
