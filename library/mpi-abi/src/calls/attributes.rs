//! Attributes, for every kind of object that takes them (MPI 4.1 section 7.7).

use crate::{
    abi::ABI,
    argument::{Address, Out},
    attribute::{Language, Value},
    error::Result,
    handle::Handle,
    objects::{HasMetadata, Key},
};

pub unsafe fn create_keyval<T: HasMetadata>(
    copy: Address,
    delete: Address,
    keyval: Out,
    state: Address,
) -> Result {
    keyval.set(Key::create(T::KIND, Language::C, copy, delete, state.value())?)
}

pub unsafe fn free_keyval<T: HasMetadata>(keyval: Out) -> Result {
    Key::free(T::KIND, keyval.get() as i32)?;
    keyval.set(ABI.KEYVAL_INVALID)
}

pub unsafe fn set<T: HasMetadata>(owner: Handle, keyval: i32, value: Address) -> Result {
    let attributes = &T::get(owner, T::NOUN)?.metadata().attributes;
    Key::get(T::KIND, keyval)?.set_in(attributes, owner, Value::Pointer(value.value()))
}

pub unsafe fn get<T: HasMetadata>(owner: &T, keyval: i32, value: Address, flag: Out) -> Result {
    let found = match owner.predefined(keyval) {
        Some(found) => found,
        None => Key::get(T::KIND, keyval)?.get_in(&owner.metadata().attributes, Value::in_c),
    };
    found.map(|found| value.set_pointer(found)).transpose()?;
    flag.set(found.is_some())
}

pub unsafe fn delete<T: HasMetadata>(owner: Handle, keyval: i32) -> Result {
    let attributes = &T::get(owner, T::NOUN)?.metadata().attributes;
    Ok(attributes.delete(owner.widened(), Key::get(T::KIND, keyval)?.id())?)
}
