//! The registered buffers that a rail's connections share, for what does not go inline.

use std::{
    io,
    sync::{Arc, atomic::AtomicBool},
};

use crossbeam_queue::ArrayQueue;
use twill_transport::Region;

use crate::{
    device::{AccessFlags, Buffers, ProtectionDomain, Sge},
    sizes::BUFFER,
};

pub struct SendBuffers {
    /// The last is never handed out. It takes the bytes of reads whose result is not wanted.
    buffers: Buffers,
    free: ArrayQueue<usize>,
    /// A link waits for one, and the control thread has been told.
    pub is_awaited: AtomicBool,
}

/// One buffer, which goes back when this is dropped.
pub struct SendBuffer(Arc<SendBuffers>, usize);

impl SendBuffers {
    pub fn new(domain: &ProtectionDomain, count: usize) -> io::Result<Arc<Self>> {
        let (buffers, free) = (
            Buffers::new(domain, count + 1, BUFFER, AccessFlags::LOCAL_WRITE)?,
            ArrayQueue::new(count),
        );
        (0..count).for_each(|index| _ = free.push(index));
        Ok(Arc::new(Self { buffers, free, is_awaited: false.into() }))
    }

    pub fn take(self: &Arc<Self>) -> Option<SendBuffer> {
        self.free.pop().map(|index| SendBuffer(self.clone(), index))
    }

    pub fn is_empty(&self) -> bool {
        self.free.is_empty()
    }

    pub fn scratch_byte(&self) -> Sge {
        self.buffers.segment(self.free.capacity(), 1)
    }
}

impl SendBuffer {
    /// Its first `len` bytes. Use them only while the adapter does not.
    pub fn region(&self, len: usize) -> Region {
        self.0.buffers.region(self.1, len)
    }

    pub fn segment(&self, len: usize) -> Sge {
        self.0.buffers.segment(self.1, len)
    }
}

impl Drop for SendBuffer {
    fn drop(&mut self) {
        // The queue has space for every buffer.
        _ = self.0.free.push(self.1);
    }
}
