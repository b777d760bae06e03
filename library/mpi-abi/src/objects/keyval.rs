//! Attribute keys, with the program's callbacks.

use std::{
    mem::transmute,
    sync::{Arc, OnceLock},
};

use twill::raw::{AttributeKey, Attributes, Cached, CallbackError};

use super::counted::{Counted, Reference};
use crate::{
    abi::ABI,
    argument::{Address, Width},
    attribute::{Language, Value},
    error::{Result, check_callback, error},
    handle::{Handle, Kind, Table},
    mpich::{CopyProxy, DeleteProxy},
};

static KEYS: Table<Counted<Callbacks>> = Table::new();

type CopyFunction = unsafe extern "C" fn(usize, i32, usize, usize, &mut usize, &mut i32) -> i32;
type DeleteFunction = unsafe extern "C" fn(usize, i32, usize, usize) -> i32;
type FortranCopy =
    unsafe extern "C" fn(&mut usize, &mut i32, &mut usize, &mut i64, &mut i64, &mut i32, &mut i32);
type FortranDelete = unsafe extern "C" fn(&mut usize, &mut i32, &mut i64, &mut usize, &mut i32);

struct Callbacks {
    kind: Kind,
    language: Language,
    /// The addresses of the functions, or constants.
    copy: usize,
    delete: usize,
    state: usize,
    proxies: OnceLock<(CopyProxy, DeleteProxy)>,
}

/// A key that the program made. It lasts as long as any attribute uses it.
#[derive(Clone)]
pub struct Key(Reference<Callbacks>);

impl Key {
    pub unsafe fn create(
        kind: Kind,
        language: Language,
        copy: Address,
        delete: Address,
        state: usize,
    ) -> Result<i32> {
        let (copy, delete, proxies) = (copy.value(), delete.value(), OnceLock::new());
        let callbacks = Callbacks { kind, language, copy, delete, state, proxies };
        Ok(Counted::insert(&KEYS, Kind::Keyval, |_| callbacks)?.0 as i32)
    }

    pub unsafe fn set_proxies(keyval: i32, copy: CopyProxy, delete: DeleteProxy) {
        KEYS.get(Handle(keyval as u32)).map(|key| key.proxies.set((copy, delete)));
    }

    /// The key numbered `keyval`, which must be for objects of `kind`.
    pub unsafe fn get(kind: Kind, keyval: i32) -> Result<Self> {
        Self::find(kind, keyval).map(|key| Self(key.reference()))
    }

    /// Ends the program's use of a key. Doing so again is harmless while an attribute keeps it.
    pub unsafe fn free(kind: Kind, keyval: i32) -> Result {
        drop(Self::find(kind, keyval)?.release());
        Ok(())
    }

    unsafe fn find(kind: Kind, keyval: i32) -> Result<&'static Counted<Callbacks>> {
        KEYS.get(Handle(keyval as u32)).filter(|key| key.kind == kind).ok_or_else(|| {
            error!(ERR_KEYVAL, "{keyval} is no key that the program holds for MPI_{kind:?}")
        })
    }

    /// The value as a language `sees` it.
    pub fn get_in<T>(&self, attributes: &Attributes, sees: fn(&Value) -> T) -> Option<T> {
        attributes.get::<Attribute>(self.id()).map(|attribute| sees(&attribute.value))
    }

    pub fn set_in(self, attributes: &Attributes, owner: Handle, value: Value) -> Result {
        Ok(attributes.set(owner.widened(), Attribute { key: self, value })?)
    }

    pub fn id(&self) -> AttributeKey {
        AttributeKey::Keyval(self.number())
    }

    fn number(&self) -> i32 {
        self.0.handle().0 as i32
    }
}

struct Attribute {
    key: Key,
    value: Value,
}

impl Attribute {
    /// Calls the copy callback. It gives the code, and the copy unless that is the same value.
    unsafe fn call_copy(&self, mut owner: usize, keep: &mut i32) -> (i32, Option<Value>) {
        let Callbacks { language, copy, mut state, ref proxies, .. } = **self.key.0;
        let mut keyval = self.key.number();
        if let Language::Fortran(width) = language {
            let (old, mut new, mut code) = (self.value.in_fortran(), 0, ABI.SUCCESS);
            let function = transmute::<usize, FortranCopy>(copy);
            function(&mut owner, &mut keyval, &mut state, &mut { old }, &mut new, keep, &mut code);
            let new = if width == Width::Int { (new as i32).into() } else { new };
            return (code, (new != old).then_some(Value::Integer(new)));
        }
        let (old, mut new) = (self.value.in_c(), 0);
        let code = match proxies.get() {
            Some((proxy, _)) => proxy(copy, owner, keyval, state, 0, old, &mut new, keep),
            None => {
                transmute::<usize, CopyFunction>(copy)(owner, keyval, state, old, &mut new, keep)
            }
        };
        (code, (new != old).then_some(Value::Pointer(new)))
    }

    unsafe fn call_delete(&self, mut owner: usize) -> i32 {
        let Callbacks { language, delete, mut state, ref proxies, .. } = **self.key.0;
        let (mut keyval, value) = (self.key.number(), self.value.in_c());
        match (language, proxies.get()) {
            (Language::Fortran(_), _) => {
                let (function, mut code) = (transmute::<usize, FortranDelete>(delete), ABI.SUCCESS);
                function(
                    &mut owner,
                    &mut keyval,
                    &mut self.value.in_fortran(),
                    &mut state,
                    &mut code,
                );
                code
            }
            (_, Some((_, proxy))) => proxy(delete, owner, keyval, 0, value, state),
            (_, None) => transmute::<usize, DeleteFunction>(delete)(owner, keyval, value, state),
        }
    }
}

impl Cached for Attribute {
    fn key(&self) -> AttributeKey {
        self.key.id()
    }

    fn copy(self: Arc<Self>, owner: usize) -> Result<Option<Arc<dyn Cached>>, CallbackError> {
        let copy = self.key.0.copy as isize;
        let mut keep = i32::from(copy == ABI.DUP_FN);
        let (code, value) = match copy == ABI.DUP_FN || copy == ABI.NULL_COPY_FN {
            true => (ABI.SUCCESS, None),
            // SAFETY: the program gave the function for this, in the key's language.
            false => unsafe { self.call_copy(owner, &mut keep) },
        };
        check_callback(code, "attribute copy")?;
        let copy =
            value.map_or(self.clone(), |value| Arc::new(Self { key: self.key.clone(), value }));
        Ok((keep != 0).then_some(copy))
    }

    fn delete(&self, owner: usize) -> Result<(), CallbackError> {
        if self.key.0.delete as isize == ABI.NULL_DELETE_FN {
            return Ok(());
        }
        // SAFETY: the program gave the function for this, in the key's language.
        check_callback(unsafe { self.call_delete(owner) }, "attribute delete")
    }
}
