//! Typed access to files (MPI 4.1, chapter 14).

use std::{io::SeekFrom, marker::PhantomData, path::Path, ptr::NonNull};

use super::{
    AsBuffer, AsBufferMut, Communicator, Data, Funneled, Request, Scope, Threading, Universe,
    buffers::{Check, Lent, Places},
};
use crate::{
    Group, Info, Result, Status,
    datatype::Primitive,
    io::{At, Items, Mode, View},
    raw::{
        self,
        Direction::{Read, Write},
        Transfer,
    },
};

/// A file that the members of a communicator have opened together.
///
/// Each member sees it through a [`View`], at first as plain bytes. Methods that end in `_all`, and
/// those that say so, are collective: all members call them, in the same order. End it with
/// [`Self::close`], which reports the failures that dropping it would not. Elements other than numbers
/// are stored packed, and only in the native representation.
///
/// ```
/// # fn main() -> twill::Result<()> {
/// use twill::io::{Mode, View};
///
/// let universe = twill::init()?;
/// let world = universe.world();
/// let path = std::env::temp_dir().join(format!("squares-{}", std::process::id()));
/// let file = world.open(path, Mode::READ_WRITE | Mode::CREATE | Mode::DELETE_ON_CLOSE)?;
/// file.set_view(View::of::<u32>(0))?;
/// file.write_all(u64::from(world.rank()), &[world.rank().pow(2)])?;
/// file.sync()?;
/// let mut squares = [0u32; 1000];
/// let status = file.read(0, &mut squares)?;
/// assert_eq!(status.count::<u32>(), world.size() as usize);
/// file.close()?;
/// # universe.finalize() }
/// ```
pub struct File<'u, T: Threading = Funneled> {
    raw: raw::File,
    universe: PhantomData<&'u Universe<T>>,
}

impl<'u, T: Threading> Communicator<'u, T> {
    /// Opens a file. Every member calls it, and it fails at all if it does at one.
    #[doc(alias = "MPI_File_open")]
    pub fn open(&self, path: impl AsRef<Path>, mode: Mode) -> Result<File<'u, T>> {
        self.open_with_hints(path, mode, &Info::new())
    }

    /// As [`Self::open`], with hints such as `striping_factor`.
    pub fn open_with_hints(
        &self,
        path: impl AsRef<Path>,
        mode: Mode,
        hints: &Info,
    ) -> Result<File<'u, T>> {
        let raw = raw::File::open(&self.raw, path.as_ref(), mode, hints)?;
        Ok(File { raw, universe: PhantomData })
    }
}

/// Defines the blocking and the nonblocking form of each access.
macro_rules! accesses {
    ($($(#[$doc:meta])* $name:ident, $start:ident $mpi:literal: $direction:ident, $is_collective:literal, $buffer:ident::$select:ident $(, $mut:tt)?;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name<E: Data>(&self, at: impl Into<At>, data: &$($mut)? (impl $buffer<E> + ?Sized)) -> Result<Status> {
            // SAFETY: the access ends before the borrow, which is mutable for a read.
            let (items, (_, check)) = unsafe { describe(data.$select().0) }?;
            let transfer = Transfer { direction: $direction, at: at.into(), is_collective: $is_collective };
            profiled!(File, stringify!($name));
            let outcome = self.raw.transfer(transfer, items);
            twill_profile::record::received(outcome.status.bytes);
            check.after(outcome.to_result())
        }

        #[doc = concat!("Starts a [`Self::", stringify!($name), "`], which goes on while the program computes.")]
        #[doc(alias = $mpi)]
        pub fn $start<'s, E: Data>(
            &self,
            scope: &'s Scope<'s, '_>,
            at: impl Into<At>,
            data: &'s $($mut)? (impl $buffer<E> + ?Sized),
        ) -> Result<Request<'s, E>> {
            scope.operations.check_engine(self.raw.comm())?;
            let transfer = Transfer { direction: $direction, at: at.into(), is_collective: $is_collective };
            // SAFETY: the borrow outlasts the scope, which waits for the access. It is mutable for a read.
            unsafe {
                let (items, lent) = describe(data.$select().0)?;
                let lent = if $direction == Read { lent } else { Request::NO_DATA };
                Ok(Request::started(&scope.operations, self.raw.start(transfer, items), lent))
            }
        }
    )*};
}

impl<T: Threading> File<'_, T> {
    accesses! {
        /// Fills `data` from `at` on. The status shows how much there was before the end of the file.
        #[doc(alias("MPI_File_read", "MPI_File_read_at", "MPI_File_read_shared"))]
        read, iread "MPI_File_iread": Read, false, AsBufferMut::selection_mut, mut;
        /// As [`Self::read`], together with all other members, which makes short runs much faster.
        #[doc(alias("MPI_File_read_all", "MPI_File_read_at_all", "MPI_File_read_ordered"))]
        read_all, iread_all "MPI_File_iread_all": Read, true, AsBufferMut::selection_mut, mut;
        /// Writes all of `data` from `at` on.
        #[doc(alias("MPI_File_write", "MPI_File_write_at", "MPI_File_write_shared"))]
        write, iwrite "MPI_File_iwrite": Write, false, AsBuffer::selection;
        /// As [`Self::write`], together with all other members, which makes short runs much faster.
        #[doc(alias("MPI_File_write_all", "MPI_File_write_at_all", "MPI_File_write_ordered"))]
        write_all, iwrite_all "MPI_File_iwrite_all": Write, true, AsBuffer::selection;
    }

    /// Sets this member's view, and both file pointers to its start. It is collective.
    #[doc(alias = "MPI_File_set_view")]
    pub fn set_view(&self, view: View) -> Result<()> {
        self.raw.set_view(Ok(view), &Info::new())
    }

    /// Closes it. It is collective.
    #[doc(alias = "MPI_File_close")]
    pub fn close(self) -> Result<()> {
        self.raw.close()
    }
}

/// Defines methods that are those of [`raw::File`].
macro_rules! untyped {
    ($($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty)?) -> $result:ty;)*) => {
        impl<T: Threading> File<'_, T> {$(
            $(#[$doc])*
            pub fn $name(&self $(, $argument: $type)?) -> $result {
                self.raw.$name($($argument)?)
            }
        )*}
    };
}

untyped! {
    /// This member's view.
    #[doc(alias = "MPI_File_get_view")]
    view() -> View;
    /// Its members.
    #[doc(alias = "MPI_File_get_group")]
    group() -> &Group;
    /// How it was opened.
    #[doc(alias = "MPI_File_get_amode")]
    mode() -> Mode;
    /// Its length in bytes.
    #[doc(alias = "MPI_File_get_size")]
    size() -> Result<u64>;
    /// Cuts it off at `size` bytes, or extends it with zeros. It is collective.
    #[doc(alias = "MPI_File_set_size")]
    set_size(size: u64) -> Result<()>;
    /// Allocates storage for its first `size` bytes. It is collective.
    #[doc(alias = "MPI_File_preallocate")]
    preallocate(size: u64) -> Result<()>;
    /// Has all members' writes reach the device, and makes them visible to all. It is collective.
    #[doc(alias = "MPI_File_sync")]
    sync() -> Result<()>;
    /// Whether it is in atomic mode.
    #[doc(alias = "MPI_File_get_atomicity")]
    is_atomic() -> bool;
    /// In atomic mode each access happens as a whole, and is then visible to all. It is collective.
    #[doc(alias = "MPI_File_set_atomicity")]
    set_atomic(is_atomic: bool) -> Result<()>;
    /// The hints in effect.
    #[doc(alias = "MPI_File_get_info")]
    hints() -> Result<Info>;
    /// Changes these hints, and keeps the others. It is collective.
    #[doc(alias = "MPI_File_set_info")]
    set_hints(hints: &Info) -> Result<()>;
    /// The byte of the file at which the view's etype number `offset` begins.
    #[doc(alias = "MPI_File_get_byte_offset")]
    byte_offset(offset: u64) -> Result<u64>;
    /// The individual file pointer, in etypes.
    #[doc(alias = "MPI_File_get_position")]
    position() -> Result<u64>;
    /// Moves the individual file pointer, by etypes.
    #[doc(alias = "MPI_File_seek")]
    seek(to: SeekFrom) -> Result<()>;
    /// The shared file pointer, in etypes.
    #[doc(alias = "MPI_File_get_position_shared")]
    shared_position() -> Result<u64>;
    /// Moves the shared file pointer, by etypes. It is collective.
    #[doc(alias = "MPI_File_seek_shared")]
    seek_shared(to: SeekFrom) -> Result<()>;
}

/// # Safety
/// As for [`Items::new`].
#[expect(clippy::type_complexity, reason = "the pair is what a request takes")]
unsafe fn describe<E: Data>(places: Places<E>) -> Result<(Items, (Option<NonNull<[E]>>, Check))> {
    let Some(primitive) = Primitive::of::<E>() else {
        // SAFETY: the caller's promise.
        let Lent { buffer, check, slice } = unsafe { places.lend() }?;
        return Ok((Items::untyped(buffer), (slice, check)));
    };
    let (datatype, count) = places.datatype(primitive.into())?;
    // SAFETY: the caller's promise, and any bytes make a number.
    let items = unsafe { Items::new(places.first.as_ptr().cast(), count, datatype) }?;
    Ok((items, (places.slice(), Check::NONE)))
}
