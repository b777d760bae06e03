//! The types that messages consist of.

use std::any::TypeId;

use bytemuck::{CheckedBitPattern, NoUninit};

/// A type whose values can be sent: a number, `bool`, `char`, any `bytemuck::Pod` type, or one that
/// derives this trait.
///
/// A struct is sent as its fields in order with no padding, so a C peer can describe it with
/// `MPI_Type_create_struct`. An enum without fields is sent as an `int`. A `Pod` type needs no derive.
///
/// ```
/// #[derive(Clone, Copy, twill::Data)]
/// struct Particle {
///     is_alive: bool,
///     position: [f64; 3],
/// }
/// assert_eq!(<Particle as twill::Data>::SIZE, 25);
/// ```
///
/// Bytes that are no value of the type, such as 2 for a `bool`, are never stored. The receive gives
/// [`ErrorClass::Type`](crate::ErrorClass::Type) instead, and that element has some valid value. A reference cannot be received,
///
/// ```compile_fail,E0277
/// #[derive(Clone, Copy, twill::Data)]
/// struct Named(&'static str);
/// ```
///
/// and nor can a type that owns memory, for which there is `send_object`:
///
/// ```compile_fail,E0277
/// fn receive(world: &twill::Communicator, names: &mut [String]) {
///     world.recv(names, 0, 0);
/// }
/// ```
///
/// # Safety
/// `pack` and `unpack` may be called on any thread, and do not panic. Packing what was unpacked gives the
/// same bytes.
#[doc(alias("Equivalence", "MPI_Type_create_struct"))]
pub unsafe trait Data: Copy + 'static {
    /// The bytes of a value in a message.
    const SIZE: usize;

    /// Fills `out`, which has [`Self::SIZE`] bytes.
    fn pack(&self, out: &mut [u8]);

    /// The value of so many `bytes`, if they are one.
    fn unpack(bytes: &[u8]) -> Option<Self>;

    /// Whether a value's bytes are its packed form, and any bytes are a value.
    #[doc(hidden)]
    #[inline(always)]
    fn is_plain() -> bool {
        false
    }
}

// SAFETY: it only copies bytes. A type that is its own `Bits` takes any.
unsafe impl<T: CheckedBitPattern + NoUninit> Data for T {
    const SIZE: usize = size_of::<T>();

    #[inline(always)]
    fn pack(&self, out: &mut [u8]) {
        out.copy_from_slice(bytemuck::bytes_of(self));
    }

    #[inline(always)]
    fn unpack(bytes: &[u8]) -> Option<Self> {
        bytemuck::checked::try_pod_read_unaligned(bytes).ok()
    }

    #[inline(always)]
    fn is_plain() -> bool {
        TypeId::of::<T::Bits>() == TypeId::of::<T>()
    }
}

/// Packs fields one after another, for the derive macro.
#[derive(Debug)]
pub struct Packer<'a>(pub &'a mut [u8]);

impl Packer<'_> {
    /// Appends `value`.
    #[inline(always)]
    pub fn put<T: Data>(&mut self, value: &T) {
        value.pack(self.0.split_off_mut(..T::SIZE).expect("the size covers every field"));
    }
}

/// Unpacks fields one after another, for the derive macro.
#[derive(Debug)]
pub struct Unpacker<'a>(pub &'a [u8]);

impl Unpacker<'_> {
    /// The next value, if it is one.
    #[inline(always)]
    pub fn take<T: Data>(&mut self) -> Option<T> {
        T::unpack(self.0.split_off(..T::SIZE)?)
    }
}

/// An array of what `next` gives, if that never fails.
#[inline(always)]
pub fn array<T: Copy, const N: usize>(mut next: impl FnMut() -> Option<T>) -> Option<[T; N]> {
    let items = std::array::from_fn::<_, N, _>(|_| next());
    items.iter().all(Option::is_some).then(|| items.map(|it| it.expect("none is missing")))
}
