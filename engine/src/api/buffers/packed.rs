//! Elements that have padding or invalid bit patterns, as the packed bytes that the engine moves.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use smallvec::{SmallVec, smallvec};

use super::{Places, data::Data};
use crate::{Error, ErrorClass, Result, Scatter, worker::lock};

type Bytes = SmallVec<[u8; 64]>;

/// An element is stored only as a whole, valid value. So it is sound whatever arrives, and in whichever
/// fragments.
pub(super) struct Packed<E> {
    places: Places<E>,
    /// By index, the bytes that are no value: because the rest is yet to come, or for good.
    invalid: Mutex<BTreeMap<usize, Bytes>>,
}

// SAFETY: the elements are lent to the engine, and `Data` may be packed on any thread.
unsafe impl<E: Data> Send for Packed<E> {}
// SAFETY: as for `Send`, and the lock keeps threads from the same element.
unsafe impl<E: Data> Sync for Packed<E> {}

impl<E: Data> Packed<E> {
    pub fn new(places: Places<E>) -> Self {
        Self { places, invalid: Mutex::default() }
    }

    /// For each element in `len` packed bytes from `offset` on: its index, which of its bytes they are,
    /// and where those are among the `len`.
    fn parts(
        offset: usize,
        len: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
        let indices =
            if len == 0 { 0..0 } else { offset / E::SIZE..(offset + len).div_ceil(E::SIZE) };
        indices.map(move |index| {
            let first = index * E::SIZE;
            let (start, end) = (first.max(offset), (first + E::SIZE).min(offset + len));
            (index, start - first..end - first, start - offset..end - offset)
        })
    }

    /// # Safety
    /// The element is readable.
    unsafe fn bytes(&self, index: usize, invalid: &BTreeMap<usize, Bytes>) -> Bytes {
        invalid.get(&index).cloned().unwrap_or_else(|| {
            let mut bytes = smallvec![0; E::SIZE];
            // SAFETY: the caller's promise.
            unsafe { &*self.places.element(index) }.pack(&mut bytes);
            bytes
        })
    }
}

impl<E: Data> Scatter for Packed<E> {
    unsafe fn pack(&self, _: *const u8, offset: usize, out: &mut [u8]) {
        let invalid = lock(&self.invalid);
        for (index, own, at) in Self::parts(offset, out.len()) {
            // SAFETY: the trait's contract.
            unsafe {
                match own.len() == E::SIZE && invalid.is_empty() {
                    true => (*self.places.element(index)).pack(&mut out[at]),
                    false => out[at].copy_from_slice(&self.bytes(index, &invalid)[own]),
                }
            }
        }
    }

    unsafe fn unpack(&self, _: *mut u8, offset: usize, data: &[u8]) {
        let mut invalid = lock(&self.invalid);
        for (index, own, at) in Self::parts(offset, data.len()) {
            let merged = (own.len() < E::SIZE).then(|| {
                // SAFETY: the trait's contract.
                let mut bytes = unsafe { self.bytes(index, &invalid) };
                bytes[own].copy_from_slice(&data[at.clone()]);
                bytes
            });
            let bytes = merged.as_deref().unwrap_or(&data[at]);
            match E::unpack(bytes) {
                Some(value) => {
                    // SAFETY: the trait's contract.
                    unsafe { self.places.element(index).write(value) };
                    if !invalid.is_empty() {
                        invalid.remove(&index);
                    }
                }
                None => drop(invalid.insert(index, bytes.into())),
            }
        }
    }
}

pub(super) fn invalid<E>(index: usize) -> Error {
    let name = std::any::type_name::<E>();
    Error::new(ErrorClass::Type, format_args!("element {index} of the message is no valid {name}"))
}

/// Reports the bytes that an operation could not store.
pub(in crate::api) struct Check(Option<Box<dyn Fn(bool) -> Result<()> + Send>>);

impl Check {
    pub const NONE: Self = Self(None);

    pub(super) fn of<E: Data>(packed: Arc<Packed<E>>) -> Self {
        Self(Some(Box::new(move |forgets| {
            let mut bytes = lock(&packed.invalid);
            let first = bytes.keys().next().copied();
            bytes.retain(|_, _| !forgets);
            first.map_or(Ok(()), |index| Err(invalid::<E>(index)))
        })))
    }

    /// Whether [`Self::after`] would fail a success.
    pub fn fails(&self) -> bool {
        self.0.as_ref().is_some_and(|check| check(false).is_err())
    }

    /// The `result` of an operation that has ended, unless that has received an invalid element.
    #[inline(always)]
    pub fn after<T>(&self, result: Result<T>) -> Result<T> {
        match &self.0 {
            None => result,
            Some(check) => {
                let checked = check(true);
                result.and_then(|value| checked.map(|()| value))
            }
        }
    }
}
