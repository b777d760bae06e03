//! Views (MPI 4.1 section 14.3).

use super::{Representation, tiling::Tiling};
use crate::{
    Result,
    datatype::{Ascent, Datatype, Element},
    error::fail,
};

/// The part of a file that one process sees: `filetype`, repeated from `displacement` on.
#[derive(Clone, Debug)]
pub struct View {
    /// The offset of the first repetition, in bytes.
    pub displacement: u64,
    /// The unit of offsets and file pointers.
    pub etype: Datatype,
    /// Its data is visible, and its holes are skipped.
    pub filetype: Datatype,
    /// The form of the data in the file.
    pub representation: Representation,
}

impl View {
    /// As the displacement of a sequential file's view, the byte at its shared pointer.
    pub const CURRENT: u64 = u64::MAX;

    /// The file from byte `displacement` on, as an array of `E` in native form.
    pub fn of<E: Element>(displacement: u64) -> Self {
        let (etype, filetype) = (Datatype::of::<E>(), Datatype::of::<E>());
        Self { displacement, etype, filetype, representation: Representation::NATIVE }
    }

    /// Only the elements that `filetype` picks.
    pub fn through(self, filetype: Datatype) -> Self {
        Self { filetype, ..self }
    }
}

/// The whole file, as bytes.
impl Default for View {
    fn default() -> Self {
        Self { etype: Datatype::BYTE, filetype: Datatype::BYTE, ..Self::of::<u8>(0) }
    }
}

/// A view, with its types as they lie in the file.
pub(super) struct CheckedView {
    pub view: View,
    pub tiling: Tiling,
    /// The bytes of an etype.
    pub unit: usize,
}

impl CheckedView {
    pub fn new(view: View, is_writable: bool) -> Result<Self> {
        let View { displacement, etype, filetype, representation } = &view;
        let Ok(displacement) = isize::try_from(*displacement) else {
            fail!(Arg, "the displacement {displacement} is past a file's last offset, 2^63");
        };
        if etype.size() == 0 && filetype.size() > 0 {
            fail!(Type, "the etype is empty");
        }
        if !filetype.size().is_multiple_of(etype.size()) {
            fail!(Type, "the filetype, {filetype}, does not consist of the etype, {etype}");
        }
        let unit = representation.stored(etype)?.size().max(1);
        let tiling = Tiling::new(displacement as usize, representation.stored(filetype)?);
        // The standard names no class for these. Programs know ROMIO's.
        match (tiling.tile().true_lower_bound(), tiling.ascent()) {
            (first @ ..0, _) => fail!(Io, "the filetype has the negative displacement {first}"),
            (_, Ascent::Backwards) => fail!(Io, "the filetype's displacements decrease; sort them"),
            (_, Ascent::Overlapping) if is_writable => {
                fail!(Io, "the filetype overlaps itself, which only a read-only file allows")
            }
            _ => Ok(Self { view, tiling, unit }),
        }
    }

    /// The position of the etype at `offset`.
    pub fn position(&self, offset: u64) -> Result<usize> {
        match (offset as usize).checked_mul(self.unit) {
            Some(position) if position <= isize::MAX as usize => Ok(position),
            _ => fail!(Arg, "an offset of {offset} etypes is past a file's last, 2^63 bytes"),
        }
    }

    /// The file offset of `position`.
    pub fn byte_offset(&self, position: usize) -> Result<u64> {
        if self.tiling.tile().size() == 0 {
            return Ok(self.view.displacement);
        }
        self.tiling.extent(position..position + 1)?;
        Ok(self.tiling.offset_of(position) as u64)
    }
}
