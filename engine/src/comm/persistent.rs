//! Persistent operations: checked once, started many times.

use super::{Comm, Mode};
use crate::{Buffer, Result, request::Request};

/// An operation that can be started again and again.
pub struct Persistent(Box<dyn FnMut() -> Result<Request> + Send + Sync>);

impl Persistent {
    /// The operation that `start` starts.
    pub fn new(start: impl FnMut() -> Result<Request> + Send + Sync + 'static) -> Self {
        Self(Box::new(start))
    }

    /// Starts it. The previous start must have completed.
    #[inline]
    pub fn start(&mut self) -> Result<Request> {
        (self.0)()
    }
}

impl Comm {
    /// A persistent send.
    ///
    /// # Safety
    /// The buffer keeps its pages as long as the result lives.
    pub unsafe fn send_init(
        &self,
        buffer: Buffer,
        to: u32,
        tag: i32,
        mode: Mode,
    ) -> Result<Persistent> {
        self.check_send(&buffer, to, tag)?;
        // SAFETY: the caller's promise.
        Ok(unsafe {
            self.persistent(buffer, move |comm, buffer| comm.isend(buffer, to, tag, mode))
        })
    }

    /// A persistent receive.
    ///
    /// # Safety
    /// As for [`Self::send_init`].
    pub unsafe fn recv_init(&self, buffer: Buffer, source: u32, tag: i32) -> Result<Persistent> {
        self.check_pattern(source, tag)?;
        // SAFETY: the caller's promise.
        Ok(unsafe { self.persistent(buffer, move |comm, buffer| comm.irecv(buffer, source, tag)) })
    }

    unsafe fn persistent(
        &self,
        buffer: Buffer,
        start: impl Fn(&Self, Buffer) -> Result<Request> + Send + Sync + 'static,
    ) -> Persistent {
        // SAFETY: the callers' promise, and the closure below holds the guards no longer.
        let (comm, registered) = (self.clone(), unsafe { self.engine().vouch(&buffer) });
        Persistent::new(move || {
            let _kept = &registered;
            start(&comm, buffer.clone())
        })
    }
}
