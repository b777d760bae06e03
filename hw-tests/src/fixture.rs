//! The protection domain and the memory of one check.

use std::{
    ptr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use twill_transport::Region;
use twill_transport_verbs::device::{
    AccessFlags, Buffers, MemoryRegion, ProtectionDomain, RemoteAddress, Sge,
};

use crate::{
    CheckError, During, Result, TestPort,
    pattern::{Mismatch, Pattern},
};

/// The bytes on each side of a target that must stay as they were.
pub const GUARD: usize = 64;

/// Queue pairs borrow their fixture, so none outlives the memory that its requests refer to.
pub struct Fixture<'o> {
    pub test_port: &'o TestPort,
    pub domain: ProtectionDomain,
    /// The sources, and then the targets.
    memory: Buffers,
    half: usize,
    patterns: AtomicU64,
}

/// A range of a fixture's memory.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    offset: usize,
    pub len: usize,
}

/// A target, and what it and its guards held before a transfer.
pub struct GuardedTarget {
    target: Span,
    before: Vec<u8>,
}

impl Span {
    fn guarded(self) -> Self {
        Self { offset: self.offset - GUARD, len: self.len + 2 * GUARD }
    }
}

impl<'o> Fixture<'o> {
    /// Registers `capacity` bytes for sources, and as many for targets.
    pub fn new(test_port: &'o TestPort, capacity: usize) -> Result<Self> {
        let domain =
            ProtectionDomain::new(&test_port.device).during("making a protection domain")?;
        let half = capacity.next_multiple_of(GUARD) + 2 * GUARD;
        let permissions = match test_port.lacks_connections() {
            Some(_) => AccessFlags::LOCAL_WRITE,
            None => AccessFlags::all(&test_port.device),
        };
        let memory = Buffers::new(&domain, 1, 2 * half, permissions)
            .during(test_port.with_memlock_hint(&format!("registering {} bytes", 2 * half)))?;
        Ok(Self { test_port, domain, memory, half, patterns: AtomicU64::new(0) })
    }

    /// Memory to send from, which is aligned where `offset` is.
    pub fn source(&self, offset: usize, len: usize) -> Span {
        assert!(offset + len + 2 * GUARD <= self.half);
        Span { offset: GUARD + offset, len }
    }

    /// Memory to receive in, apart from every source.
    pub fn target(&self, offset: usize, len: usize) -> Span {
        Span { offset: self.half + self.source(offset, len).offset, len }
    }

    pub fn region(&self, span: Span) -> Region {
        let start = self.memory.region(0, span.offset + span.len).start;
        Region { start: start.wrapping_add(span.offset), len: span.len }
    }

    /// The span as a scatter/gather element.
    pub fn segment(&self, span: Span) -> Sge {
        let address = self.region(span).start as u64;
        Sge { address, len: span.len as u32, ..self.memory.segment(0, 0) }
    }

    /// The span's remote address and rkey.
    pub fn remote(&self, span: Span) -> RemoteAddress {
        RemoteAddress { address: self.region(span).start as u64, ..self.memory.remote(0) }
    }

    /// Registers `span` again, alone. Its key is valid while the registration lives.
    pub fn register(&self, span: Span, permissions: AccessFlags) -> Result<Registration<'_>> {
        // SAFETY: the result borrows the fixture, whose memory is open to the adapter in any case.
        let registration = unsafe { self.domain.register(self.region(span), permissions) };
        let registration =
            registration.during(self.test_port.with_memlock_hint("registering memory"))?;
        let remote = RemoteAddress { key: registration.remote_key(), ..self.remote(span) };
        Ok(Registration { remote, _registration: registration, _fixture: self })
    }

    pub fn read(&self, span: Span) -> Vec<u8> {
        let mut bytes = vec![0; span.len];
        // SAFETY: the region is mapped, and no reference to it exists.
        unsafe { ptr::copy(self.region(span).start, bytes.as_mut_ptr(), span.len) };
        bytes
    }

    pub fn write(&self, span: Span, bytes: &[u8]) {
        // SAFETY: the region is mapped, and no reference to it exists.
        unsafe { ptr::copy(bytes[..span.len].as_ptr(), self.region(span).start, span.len) };
    }

    pub fn word(&self, span: Span) -> u64 {
        bytemuck::pod_read_unaligned(&self.read(span))
    }

    /// Fills `span` with bytes that this fixture has not used before, and returns them.
    pub fn fill(&self, span: Span) -> Vec<u8> {
        let bytes = Pattern(0).child(self.patterns.fetch_add(1, Relaxed)).bytes(span.len);
        self.write(span, &bytes);
        bytes
    }

    /// Fills `target` and its guards, in order to see later what has changed.
    pub fn guard(&self, target: Span) -> GuardedTarget {
        GuardedTarget { target, before: self.fill(target.guarded()) }
    }

    /// Requires that a target begins with `data`, and that nothing else there has changed.
    pub fn expect_data(&self, guarded: &GuardedTarget, data: &[u8]) -> Result {
        self.expect_data_at(guarded, &[(0, data)])
    }

    /// As [`Self::expect_data`], for several parts, each at its offset.
    pub fn expect_data_at(&self, guarded: &GuardedTarget, parts: &[(usize, &[u8])]) -> Result {
        let mut expected = guarded.before.clone();
        for (offset, data) in parts {
            expected[GUARD + offset..][..data.len()].copy_from_slice(data);
        }
        let found = self.read(guarded.target.guarded());
        let inside = GUARD..GUARD + guarded.target.len;
        if let Some(wrong) = Mismatch::find(&expected[inside.clone()], &found[inside]) {
            return Err(CheckError::Corrupt(wrong.to_string()));
        }
        self.expect_guards_intact(guarded)
    }

    /// Requires that nothing beside a target has changed.
    pub fn expect_guards_intact(&self, guarded: &GuardedTarget) -> Result {
        let (found, stop) = (self.read(guarded.target.guarded()), GUARD + guarded.target.len);
        for (side, range) in [("before", 0..GUARD), ("after", stop..stop + GUARD)] {
            if let Some(wrong) = Mismatch::find(&guarded.before[range.clone()], &found[range]) {
                return Err(CheckError::Corrupt(format!(
                    "the {GUARD} bytes {side} the buffer were overwritten: {wrong}"
                )));
            }
        }
        Ok(())
    }
}

/// An additional registration of part of a fixture's memory.
pub struct Registration<'r> {
    pub remote: RemoteAddress,
    _registration: MemoryRegion,
    _fixture: &'r Fixture<'r>,
}
