//! Names, for every kind of object that takes one.

use crate::{
    abi::ABI,
    argument::{Out, TextOut},
    fault::Result,
    handle::Handle,
    lock,
    objects::HasName,
};

pub fn set<T: HasName>(object: &T, name: String) -> Result {
    let name = name.trim_end_matches(' ');
    name.clone_into(&mut lock(object.name()));
    object.renamed(name);
    Ok(())
}

pub fn get<T: HasName>(handle: Handle, name: TextOut, len: Out) -> Result {
    if handle == T::null() {
        return name.set_with_len(T::NULL_NAME, ABI.MAX_OBJECT_NAME, len);
    }
    name.set_with_len(&lock(T::get(handle, T::NOUN)?.name()), ABI.MAX_OBJECT_NAME, len)
}
