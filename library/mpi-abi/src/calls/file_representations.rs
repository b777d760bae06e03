//! Data representations that the program defines (MPI 4.1 section 14.5.3).

use twill::{
    Error, ErrorClass,
    datatype::Datatype,
    io::{Conversion, Items, ItemsMut, Representation},
};

use crate::{
    abi::ABI,
    argument::{Address, Width},
    error::Result,
    objects::RetainedType,
};

/// The count is an `int` or an `MPI_Count`, which arrive in the same register.
type Convert = unsafe extern "C-unwind" fn(*mut u8, usize, i64, *mut u8, i64, usize) -> i32;
type Extent = unsafe extern "C-unwind" fn(usize, *mut isize, usize) -> i32;

struct Callbacks {
    /// `None` copies the bytes as they are.
    read: Option<Convert>,
    write: Option<Convert>,
    extent: Extent,
    state: usize,
    width: Width,
}

pub unsafe fn register(
    width: Width,
    name: String,
    read: Address,
    write: Address,
    extent: Address,
    state: Address,
) -> Result {
    let registered = || {
        let (read, write) = (read.callback().ok(), write.callback().ok());
        let callbacks =
            Callbacks { read, write, extent: extent.callback()?, state: state.value(), width };
        Ok(Representation::register(&name, callbacks).map(drop)?)
    };
    registered().map_err(|error: crate::error::Error| error.on(ABI.FILE_NULL))
}

fn failure(reason: std::fmt::Arguments<'_>) -> Error {
    Error::new(ErrorClass::Conversion, reason)
}

impl Callbacks {
    fn convert(
        &self,
        function: Convert,
        items: &Items,
        count: usize,
        stored: *mut u8,
    ) -> twill::Result<()> {
        if self.width == Width::Int && i32::try_from(count).is_err() {
            return Err(failure(format_args!("{count} items need MPI_Register_datarep_c")));
        }
        let datatype = items.binding.as_ref().and_then(|it| it.downcast_ref::<RetainedType>());
        let datatype = datatype.map_or(ABI.BYTE, |it| it.handle).widened();
        // SAFETY: the program gave the function for this, and `stored` holds `count` items.
        match unsafe { function(items.base(), datatype, count as i64, stored, 0, self.state) } {
            0 => Ok(()),
            code => Err(failure(format_args!("the conversion function returned {code}"))),
        }
    }
}

/// Without a conversion function, the bytes must be the same in memory and in the file.
fn check_native(items: &Items, stored: usize, count: usize) -> twill::Result<()> {
    let native = items.datatype().uniform_primitive().map(|it| it.size() * count);
    if stored > items.bytes() || native.is_some_and(|it| it > stored) {
        return Err(failure(format_args!(
            "the extents are not native, so a conversion function is needed"
        )));
    }
    Ok(())
}

impl Conversion for Callbacks {
    fn size(&self, predefined: &Datatype) -> twill::Result<usize> {
        let handle = Some(predefined.label()).filter(|&it| it != 0).unwrap_or(ABI.BYTE.widened());
        let mut extent = 0;
        // SAFETY: the program gave the function for this.
        let code = unsafe { (self.extent)(handle, &mut extent, self.state) };
        usize::try_from(extent).ok().filter(|_| code == 0).ok_or_else(|| {
            failure(format_args!(
                "the extent function returned {code}, and {extent} for {predefined}"
            ))
        })
    }

    fn write(&self, items: &Items, count: usize, stored: &mut [u8]) -> twill::Result<()> {
        match self.write {
            Some(function) => self.convert(function, items, count, stored.as_mut_ptr()),
            None => check_native(items, stored.len(), count).map(|()| items.get(0, stored)),
        }
    }

    fn read(&self, stored: &[u8], count: usize, mut items: ItemsMut<'_>) -> twill::Result<()> {
        match self.read {
            Some(function) => self.convert(function, &items, count, stored.as_ptr().cast_mut()),
            None => check_native(&items, stored.len(), count).map(|()| items.set(0, stored)),
        }
    }
}
