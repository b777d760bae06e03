//! Data representations (MPI 4.1 section 14.5).

use std::{
    any::Any,
    fmt,
    ops::Deref,
    sync::{Arc, LazyLock, Mutex},
};

use super::access::Direction;
use crate::{Buffer, Result, datatype::Datatype, error::fail, fallible, worker::lock};

/// The form in which a file holds data.
#[derive(Clone)]
pub struct Representation(Form);

#[derive(Clone)]
enum Form {
    Native,
    Internal,
    External32,
    Registered(Arc<(String, Box<dyn Conversion>)>),
}

/// What defines a representation of the program's own. It runs on a thread that is in a call of Twill.
pub trait Conversion: Send + Sync {
    /// The bytes that one item of a predefined type takes in a file.
    fn size(&self, predefined: &Datatype) -> Result<usize>;

    /// Fills `stored` with the first `count` predefined items of `items`.
    fn write(&self, items: &Items, count: usize, stored: &mut [u8]) -> Result<()>;

    /// Sets the first `count` predefined items of `items` from `stored`.
    fn read(&self, stored: &[u8], count: usize, items: ItemsMut<'_>) -> Result<()>;
}

/// The memory that a read fills. It cannot outlive the conversion that gets it:
///
/// ```compile_fail
/// fn keep(items: twill::io::ItemsMut<'_>) -> twill::io::ItemsMut<'static> {
///     items
/// }
/// ```
pub struct ItemsMut<'a>(&'a Items);

impl ItemsMut<'_> {
    /// Sets their packed bytes from `offset` on. It panics if they have too few.
    pub fn set(&mut self, offset: usize, data: &[u8]) {
        self.0.buffer.write(offset, data);
    }
}

impl Deref for ItemsMut<'_> {
    type Target = Items;

    fn deref(&self) -> &Items {
        self.0
    }
}

/// The memory of one access: an array of a datatype.
pub struct Items {
    pub(super) buffer: Buffer,
    base: usize,
    count: usize,
    datatype: Datatype,
    /// What a binding keeps for its conversions until the access ends.
    #[doc(hidden)]
    pub binding: Option<Box<dyn Any + Send + Sync>>,
}

impl Items {
    /// The `count` items at `base`.
    ///
    /// # Safety
    /// As for [`Datatype::buffer`]. If they are read into, any bytes are valid there.
    pub unsafe fn new(base: *const u8, count: usize, datatype: Datatype) -> Result<Self> {
        // SAFETY: the caller's promise.
        let buffer = unsafe { datatype.buffer(base, count) }?;
        Ok(Self { buffer, base: base.expose_provenance(), count, datatype, binding: None })
    }

    /// No items.
    pub fn none() -> Self {
        Self { buffer: Buffer::EMPTY, base: 0, count: 0, datatype: Datatype::BYTE, binding: None }
    }

    /// Bytes whose meaning is not known, so that they cannot be converted.
    pub(crate) fn untyped(buffer: Buffer) -> Self {
        Self { buffer, ..Self::none() }
    }

    /// The address that the type's displacements count from.
    pub fn base(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.base)
    }

    /// Their type.
    pub fn datatype(&self) -> &Datatype {
        &self.datatype
    }

    /// Fills `out` with their packed bytes from `offset` on. It panics if they have too few.
    pub fn get(&self, offset: usize, out: &mut [u8]) {
        self.buffer.read(offset, out);
    }

    /// The number of their packed bytes.
    pub fn bytes(&self) -> usize {
        self.buffer.len()
    }
}

static REGISTERED: LazyLock<Mutex<Vec<Representation>>> = LazyLock::new(Mutex::default);

impl Representation {
    /// The bytes as they are in memory.
    pub const NATIVE: Self = Self(Form::Native);
    /// Twill's own form, which is the native one.
    pub const INTERNAL: Self = Self(Form::Internal);
    /// The standard's portable form: big-endian, with fixed sizes.
    pub const EXTERNAL32: Self = Self(Form::External32);
    /// The longest name, in bytes.
    pub const MAX_NAME: usize = 127;

    /// Defines one for the rest of the process's life.
    #[doc(alias = "MPI_Register_datarep")]
    pub fn register(name: &str, conversion: impl Conversion + 'static) -> Result<Self> {
        if !(1..=Self::MAX_NAME).contains(&name.len()) {
            let (len, most) = (name.len(), Self::MAX_NAME);
            fail!(Arg, "the representation's name has {len} bytes; it must have 1 to {most}");
        }
        let mut registered = lock(&REGISTERED);
        if Self::find(&registered, name).is_some() {
            fail!(DupDatarep, "a data representation called \"{name}\" exists already");
        }
        let new = Self(Form::Registered(Arc::new((name.into(), Box::new(conversion)))));
        registered.push(new.clone());
        Ok(new)
    }

    /// The one called `name`: `native`, `internal` or `external32` in either case, or a registered one.
    pub fn named(name: &str) -> Result<Self> {
        match Self::find(&lock(&REGISTERED), name) {
            Some(found) => Ok(found),
            None => fail!(
                UnsupportedDatarep,
                "no data representation is called \"{name}\"; use native, internal or external32"
            ),
        }
    }

    fn find(registered: &[Self], name: &str) -> Option<Self> {
        let mut standard = [Self::NATIVE, Self::INTERNAL, Self::EXTERNAL32].into_iter();
        let standard = standard.find(|it| it.name().eq_ignore_ascii_case(name));
        standard.or_else(|| registered.iter().find(|it| it.name() == name).cloned())
    }

    /// Its name.
    pub fn name(&self) -> &str {
        match &self.0 {
            Form::Native => "native",
            Form::Internal => "internal",
            Form::External32 => "external32",
            Form::Registered(it) => &it.0,
        }
    }

    /// `datatype` as it lies in a file.
    #[doc(alias = "MPI_File_get_type_extent")]
    pub fn stored(&self, datatype: &Datatype) -> Result<Datatype> {
        match &self.0 {
            Form::Native | Form::Internal => Ok(datatype.clone()),
            Form::External32 => datatype.with_sizes(&|it| it.external32_size(1)),
            Form::Registered(registered) => {
                datatype.with_sizes(&|it| match registered.1.size(it)? {
                    0 => fail!(
                        Conversion,
                        "the representation \"{}\" gives {it} no bytes",
                        self.name()
                    ),
                    size => Ok(size),
                })
            }
        }
    }

    /// Whether it calls into the program.
    pub(super) fn has_callback(&self) -> bool {
        matches!(self.0, Form::Registered(_))
    }

    /// Memory for `items` as the file holds them, unless that is their own. For a write it is filled.
    pub(super) fn stage(&self, direction: Direction, items: &Items) -> Result<Option<Staged>> {
        if matches!(self.0, Form::Native | Form::Internal) || items.bytes() == 0 {
            return Ok(None);
        }
        if items.count == 0 {
            fail!(
                Conversion,
                "only numbers can be converted to {}; use the native form",
                self.name()
            );
        }
        let datatype = self.stored(&items.datatype)?;
        let mut bytes = fallible::zeroed(datatype.packed_size(items.count)?)?;
        match &self.0 {
            _ if direction == Direction::Read => {}
            Form::Registered(it) => {
                it.1.write(items, items.datatype.within(&datatype, bytes.len()).1, &mut bytes)?
            }
            _ => items.datatype.write_external32(&items.buffer, items.count, &mut bytes),
        }
        Ok(Some(Staged { datatype, bytes }))
    }

    /// Ends an access that has moved `len` bytes of `staged`, and gives their length in memory.
    pub(super) fn unstage(
        &self,
        direction: Direction,
        (staged, len): (&Staged, usize),
        items: &Items,
    ) -> Result<usize> {
        let (native, count) = items.datatype.within(&staged.datatype, len);
        match &self.0 {
            _ if direction == Direction::Write || count == 0 => {}
            Form::Registered(it) => it.1.read(&staged.bytes[..len], count, ItemsMut(items))?,
            _ => items.datatype.read_external32(&staged.bytes[..len], &items.buffer, items.count),
        }
        Ok(native)
    }
}

impl fmt::Debug for Representation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Items in the form that the file has.
pub(super) struct Staged {
    datatype: Datatype,
    pub bytes: Vec<u8>,
}
