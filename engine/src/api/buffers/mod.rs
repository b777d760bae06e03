//! What a call takes as its buffer, and how that is lent to the engine.

mod containers;
pub mod data;
mod packed;
mod selection;

use std::{ptr::NonNull, sync::Arc};

use data::Data;
pub(super) use packed::Check;
use packed::Packed;
pub(super) use selection::Places;
pub use selection::{Selection, SelectionMut};

use crate::{Buffer, Result, datatype::Datatype, error::fail, fallible};

/// Elements to send: a slice, an array, a vector, one number, a [`Selection`], or an `ndarray`.
pub trait AsBuffer<E> {
    /// Where they are.
    fn selection(&self) -> Selection<'_, E>;
}

/// Elements to receive into. They are of the same kinds as those of [`AsBuffer`].
pub trait AsBufferMut<E> {
    /// Where they are.
    fn selection_mut(&mut self) -> SelectionMut<'_, E>;
}

/// A buffer that an operation may write.
pub(super) struct Lent<E> {
    pub buffer: Buffer,
    /// To be run when the operation has ended.
    pub check: Check,
    /// The elements if they are contiguous.
    pub slice: Option<NonNull<[E]>>,
}

impl<E: Data> Places<E> {
    /// # Safety
    /// As for [`lend_mut`], or for [`lend`] if the operation only sends.
    #[inline(always)]
    pub(super) unsafe fn lend(self) -> Result<Lent<E>> {
        let slice = self.slice();
        if let Some(all) = slice.filter(|_| E::is_plain()) {
            // SAFETY: the caller's promise, and any bytes make a plain value.
            let buffer = unsafe { Buffer::contiguous(all.as_ptr().cast(), all.len() * E::SIZE) };
            return Ok(Lent { buffer, check: Check::NONE, slice });
        }
        // SAFETY: the caller's promise.
        let (buffer, check) = unsafe { self.lend_scattered() }?;
        Ok(Lent { buffer, check, slice })
    }

    /// # Safety
    /// As for [`Self::lend`].
    #[inline(never)]
    unsafe fn lend_scattered(self) -> Result<(Buffer, Check)> {
        let first = self.first.as_ptr().cast();
        if E::is_plain() {
            let bytes =
                crate::datatype::Constructor::Contiguous { count: E::SIZE, item: Datatype::BYTE };
            let (datatype, count) = self.datatype(Datatype::new(bytes)?)?;
            // SAFETY: the caller's promise, and any bytes make a plain value.
            return Ok((unsafe { datatype.buffer(first, count) }?, Check::NONE));
        }
        let Some(len) = self.len.checked_mul(E::SIZE).filter(|&it| it <= isize::MAX as usize)
        else {
            fail!(Count, "{} elements of {} bytes exceed the address space", self.len, E::SIZE);
        };
        let packed = Arc::new(Packed::new(self));
        // SAFETY: the caller's promise, and `Packed` stores only valid values.
        Ok((unsafe { Buffer::scattered(first, len, packed.clone()) }, Check::of(packed)))
    }
}

/// # Safety
/// `data` stays borrowed until the operation given the result is complete, and that one only sends.
#[inline(always)]
pub(super) unsafe fn lend<E: Data>(data: &(impl AsBuffer<E> + ?Sized)) -> Result<Buffer> {
    // SAFETY: the caller's promise.
    unsafe { data.selection().0.lend() }.map(|it| it.buffer)
}

/// # Safety
/// `data` stays borrowed until the operation given the result is complete.
#[inline(always)]
pub(super) unsafe fn lend_mut<E: Data>(
    data: &mut (impl AsBufferMut<E> + ?Sized),
) -> Result<Lent<E>> {
    // SAFETY: the caller's promise.
    unsafe { data.selection_mut().0.lend() }
}

/// A new vector of `len` elements, which `receive` fills.
///
/// # Safety
/// `receive` has finished with its buffer when it returns.
pub(super) unsafe fn receive_new<E: Data>(
    len: usize,
    receive: impl FnOnce(Buffer) -> Result<()>,
) -> Result<Vec<E>> {
    let mut elements = fallible::with_capacity::<E>(len)?;
    if E::is_plain() {
        // SAFETY: there is room, any bytes make a plain value, and the buffer is not kept.
        unsafe {
            elements.as_mut_ptr().write_bytes(0, len);
            elements.set_len(len);
            receive(lend_mut(&mut elements)?.buffer)?;
        }
        return Ok(elements);
    }
    let mut bytes = fallible::zeroed::<u8>(len.saturating_mul(E::SIZE))?;
    // SAFETY: the caller's promise.
    receive(unsafe { lend_mut(&mut bytes) }?.buffer)?;
    for index in 0..len {
        let value = E::unpack(&bytes[index * E::SIZE..][..E::SIZE]);
        elements.push(value.ok_or_else(|| packed::invalid::<E>(index))?);
    }
    Ok(elements)
}
