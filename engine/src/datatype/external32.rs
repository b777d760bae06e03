//! The standard's portable representation: big-endian, with a fixed size for each primitive (MPI
//! 4.1 section 5.3).

use super::LongDouble;
use super::{Datatype, Primitive, check_capacity};
use crate::{Buffer, Result};

const _: () = assert!(cfg!(target_endian = "little"), "external32 assumes a little-endian host");

impl Datatype {
    /// The bytes that `count` items take in external32.
    pub fn external32_size(&self, count: usize) -> Result<usize> {
        self.packed_size(count)?;
        Ok(count * self.signature().external_size)
    }

    /// As [`Self::pack`], to external32. A `long` or `wchar_t` keeps only its low half there.
    ///
    /// # Safety
    /// As for [`Self::pack`].
    pub unsafe fn pack_external32(
        &self,
        base: *const u8,
        count: usize,
        out: &mut [u8],
    ) -> Result<usize> {
        let len = self.external32_size(count)?;
        check_capacity(len, out.len())?;
        // SAFETY: the caller's promise.
        let buffer = unsafe { self.buffer(base, count)? };
        self.write_external32(&buffer, count, &mut out[..len]);
        Ok(len)
    }

    /// Converts the `count` items in `buffer`, which fill `out`.
    pub(crate) fn write_external32(&self, buffer: &Buffer, count: usize, out: &mut [u8]) {
        if let Some(size) = self.swapped_size() {
            buffer.read(0, out);
            return swap_bytes(out, size);
        }
        self.for_each_scalar(count, |scalar, native_at, external_at| {
            let mut native = [0; 16];
            buffer.read(native_at, &mut native[..scalar.size()]);
            let mut bits = u128::from_le_bytes(native);
            if scalar == Primitive::LongDouble {
                bits = LongDouble(bits).to_binary128();
            }
            let size = scalar.external_size();
            out[external_at..][..size].copy_from_slice(&bits.to_be_bytes()[16 - size..]);
        });
    }

    /// As [`Self::unpack`], from external32.
    ///
    /// # Safety
    /// As for [`Self::unpack`].
    pub unsafe fn unpack_external32(
        &self,
        data: &[u8],
        base: *mut u8,
        count: usize,
    ) -> Result<usize> {
        let len = self.external32_size(count)?;
        check_capacity(len, data.len())?;
        // SAFETY: the caller's promise.
        let buffer = unsafe { self.buffer(base, count)? };
        self.read_external32(&data[..len], &buffer, count);
        Ok(len)
    }

    /// Converts the whole scalars in `data`, which is the start of `count` items, into `buffer`.
    pub(crate) fn read_external32(&self, data: &[u8], buffer: &Buffer, count: usize) {
        if let Some(size) = self.swapped_size() {
            let (mut native, whole) = ([0; 4096], &data[..data.len() / size * size]);
            for (index, external) in whole.chunks(native.len()).enumerate() {
                let at = index * native.len();
                let native = &mut native[..external.len()];
                native.copy_from_slice(external);
                swap_bytes(native, size);
                buffer.write(at, native);
            }
            return;
        }
        self.for_each_scalar(count, |scalar, native_at, external_at| {
            let end = external_at + scalar.external_size();
            let Some(external) = data.get(external_at..end) else { return };
            let bits = external.iter().fold(0, |bits, &byte| bits << 8 | u128::from(byte));
            let bits = match scalar {
                Primitive::Long => bits as i32 as u128,
                Primitive::LongDouble => LongDouble::from_binary128(bits).0,
                _ => bits,
            };
            buffer.write(native_at, &bits.to_le_bytes()[..scalar.size()]);
        });
    }

    /// The size of its scalars, if all are alike and only their bytes' order differs in external32.
    fn swapped_size(&self) -> Option<usize> {
        let primitive = self.uniform_primitive().filter(|it| it.pair().is_none())?;
        let scalar = primitive.complex_part().unwrap_or(primitive);
        Some(scalar.size()).filter(|&size| size <= 8 && size == scalar.external_size())
    }

    /// Visits each real number or character, with its offsets when packed and in external32.
    fn for_each_scalar(&self, count: usize, mut visit: impl FnMut(Primitive, usize, usize)) {
        let (mut native_at, mut external_at) = (0, 0);
        self.for_each_primitive(count, &mut |primitive, count| {
            let scalars: &[Primitive] = match (primitive.pair(), primitive.complex_part()) {
                (Some((value, index)), _) => &[value, index],
                (_, Some(part)) => &[part, part],
                _ => &[primitive],
            };
            for &scalar in scalars.iter().cycle().take(count * scalars.len()) {
                visit(scalar, native_at, external_at);
                native_at += scalar.size();
                external_at += scalar.external_size();
            }
        });
    }
}

fn swap_bytes(scalars: &mut [u8], size: usize) {
    fn swap<const N: usize>(scalars: &mut [u8]) {
        scalars.as_chunks_mut::<N>().0.iter_mut().for_each(|scalar| scalar.reverse());
    }
    match size {
        2 => swap::<2>(scalars),
        4 => swap::<4>(scalars),
        8 => swap::<8>(scalars),
        _ => {}
    }
}
