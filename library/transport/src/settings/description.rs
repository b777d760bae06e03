//! What a tool may know of a setting without knowing its type, and how it changes one.

use std::{
    ffi::OsString,
    path::PathBuf,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use super::{FakeLayout, Targets};

/// In place of the environment, which no threaded program can change safely.
static OVERRIDES: Mutex<Vec<(OsString, OsString)>> = Mutex::new(Vec::new());

/// One row of the table of settings.
#[derive(Clone, Copy)]
pub struct Description {
    /// Its variable.
    pub name: &'static str,
    /// A sentence or two for users.
    pub meaning: &'static str,
    /// Its value unless it is set. It is empty where Twill chooses, and for a switch that is off.
    pub default: &'static str,
    /// Who reads it.
    pub scope: Scope,
    /// What kind of value it has.
    pub form: Form,
    /// Says what is wrong with a value. If nothing is, it gives the number that the value stands
    /// for, unless the form is text.
    pub check: fn(&str) -> Result<Option<i64>, String>,
}

/// Who reads a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Each process, for itself.
    Process,
    /// Each process, and all of a world need the same value.
    World,
    /// The launcher, before any process starts.
    Launcher,
}

/// The kinds of value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// 0 or 1.
    Switch,
    /// A whole number of under 31 bits.
    Number,
    /// A number of bytes.
    Size,
    /// Anything else.
    Text,
}

impl Description {
    /// What a row has unless it says otherwise.
    pub(super) const USUAL: Self = Self {
        name: "",
        meaning: "",
        default: "",
        scope: Scope::Process,
        form: Form::Text,
        check: |_| Ok(None),
    };

    /// From now on [`Settings::from_env`](super::Settings::from_env) reads `value`, whatever the
    /// environment has. The caller has checked it. An empty one unsets the setting.
    pub fn set_for_process(&self, value: &str) {
        let mut overrides = OVERRIDES.lock().unwrap_or_else(PoisonError::into_inner);
        overrides.retain(|(name, _)| name != self.name);
        overrides.push((self.name.into(), value.into()));
    }
}

pub(super) fn overrides() -> Vec<(OsString, OsString)> {
    OVERRIDES.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

/// The type of a setting.
pub(super) trait Value {
    const FORM: Form = Form::Text;

    fn number(&self) -> Option<i64> {
        None
    }
}

impl<T> Value for Vec<T> {}
impl Value for String {}
impl Value for PathBuf {}
impl Value for Targets {}
impl Value for FakeLayout {}
/// A partition key, which is written in hexadecimal.
impl Value for u16 {}

macro_rules! numbers {
    ($($type:ty: $form:ident),*) => {$(
        impl Value for $type {
            const FORM: Form = Form::$form;

            fn number(&self) -> Option<i64> {
                Some(*self as i64)
            }
        }
    )*};
}

numbers!(bool: Switch, u8: Number, u32: Number, u64: Size);

impl Value for Duration {
    const FORM: Form = Form::Number;

    fn number(&self) -> Option<i64> {
        self.as_secs().number()
    }
}
