//! Control variables (MPI 4.1 section 15.3.6): one for each setting, under its variable's name.
//!
//! The engine reads its settings when it starts, so they can be written only until then.

use std::{
    ffi::{c_char, c_void},
    slice,
    sync::OnceLock,
};

use twill::raw::{
    settings::{self, Description, Form, Scope, Settings},
    visible_lines,
};

use super::{
    Result, call, categories::Category, find, item, non_null, put, put_datatype, put_required,
    put_text,
};
use crate::{abi::ABI, argument::CHandle, process};

/// The value of a number that is not set, where Twill then chooses.
const UNSET: i64 = -1;
/// The least capacity of a text, with its terminator. Tools' buffers often have 512 bytes.
const TEXT_CAPACITY: usize = 500;

/// The handle of the one enumeration (section 15.3.5), and its items by value.
const SWITCH: usize = 2;
const SWITCH_ITEMS: [&str; 2] = ["off", "on"];

/// Whether the interface was first initialized too late for any write. A variable's description
/// must not change, so this decides its scope for good.
static IS_LATE: OnceLock<bool> = OnceLock::new();

/// An `MPI_T_cvar_handle`.
pub(super) struct Control {
    setting: &'static Description,
    /// The elements of the caller's buffers.
    count: usize,
}

pub(super) fn note_first_use() {
    IS_LATE.get_or_init(|| process::started_engine().is_some());
}

fn scope(setting: &Description) -> i32 {
    match setting.scope {
        _ if IS_LATE.get() == Some(&true) => ABI.T_SCOPE_READONLY,
        Scope::Launcher => ABI.T_SCOPE_READONLY,
        Scope::World => ABI.T_SCOPE_ALL_EQ,
        Scope::Process => ABI.T_SCOPE_LOCAL,
    }
}

/// A code cannot say what is wrong with a value, and few tools look at the code.
fn invalid(error: impl ToString) -> i32 {
    eprintln!("twill: MPI_T: {}", visible_lines(&error.to_string()));
    ABI.T_ERR_INVALID
}

fn current_text(setting: &Description) -> Result<String> {
    Ok(match process::started_engine() {
        Some(engine) => engine.settings().text(setting).to_owned(),
        None => Settings::from_env().map_err(invalid)?.text(setting).to_owned(),
    })
}

pub unsafe fn get_num(count: *mut i32) -> i32 {
    call(|_| put_required(count, settings::ALL.len() as i32))
}

pub unsafe fn get_index(name: *mut c_char, index: *mut i32) -> i32 {
    call(|_| find(settings::ALL, name, |it, name| it.name == name, index))
}

pub unsafe fn get_info(
    index: i32,
    name: *mut c_char,
    name_len: *mut i32,
    verbosity: *mut i32,
    datatype: *mut CHandle,
    enumeration: *mut c_void,
    description: *mut c_char,
    description_len: *mut i32,
    bind: *mut i32,
    scope_out: *mut i32,
) -> i32 {
    call(|_| {
        let setting = item(settings::ALL, index)?;
        put_text(name, name_len, setting.name);
        put_text(description, description_len, setting.meaning);
        let is_general = Category::of(setting) == Category::Settings;
        put(
            verbosity,
            if is_general { ABI.T_VERBOSITY_USER_BASIC } else { ABI.T_VERBOSITY_TUNER_BASIC },
        );
        let element = match setting.form {
            Form::Switch | Form::Number => ABI.INT,
            Form::Size => ABI.COUNT,
            Form::Text => ABI.CHAR,
        };
        put_datatype(datatype, element);
        put(enumeration.cast(), if setting.form == Form::Switch { SWITCH } else { 0 });
        put(bind, ABI.T_BIND_NO_OBJECT);
        put(scope_out, scope(setting));
        Ok(())
    })
}

pub unsafe fn handle_alloc(
    index: i32,
    _object: *mut c_void,
    handle: *mut c_void,
    count_out: *mut i32,
) -> i32 {
    call(|tools| {
        let setting = item(settings::ALL, index)?;
        let count = match setting.form {
            Form::Text => TEXT_CAPACITY.max(current_text(setting)?.len() + 1),
            _ => 1,
        };
        tools.controls.insert(Control { setting, count }, handle)?;
        put(count_out, count as i32);
        Ok(())
    })
}

pub unsafe fn handle_free(handle: *mut c_void) -> i32 {
    call(|tools| tools.controls.free(handle, ABI.T_ERR_INVALID_HANDLE))
}

pub unsafe fn read(handle: *mut c_void, buffer: *mut c_void) -> i32 {
    call(|tools| {
        let Control { setting, count } =
            *tools.controls.get(handle).ok_or(ABI.T_ERR_INVALID_HANDLE)?;
        let (text, buffer) = (current_text(setting)?, non_null(buffer)?);
        let number = (setting.check)(&text).ok().flatten();
        match setting.form {
            Form::Switch => put(buffer.cast(), number.unwrap_or(0) as i32),
            Form::Number => put(buffer.cast(), number.unwrap_or(UNSET) as i32),
            Form::Size => put(buffer.cast(), number.unwrap_or(UNSET)),
            Form::Text => put_text(buffer.cast(), &mut (count as i32), &text),
        }
        Ok(())
    })
}

impl Control {
    /// The value in `buffer`, as it would be written in the environment.
    unsafe fn text_in(&self, buffer: *mut c_void) -> Result<String> {
        let number = |it: i64| if it == UNSET { String::new() } else { it.to_string() };
        Ok(match self.setting.form {
            Form::Switch | Form::Number => number(buffer.cast::<i32>().read_unaligned().into()),
            Form::Size => number(buffer.cast::<i64>().read_unaligned()),
            Form::Text => {
                let (name, len) = (self.setting.name, libc::strnlen(buffer.cast(), self.count));
                if len == self.count {
                    return Err(invalid(format!("{name} takes at most {} bytes", len - 1)));
                }
                String::from_utf8_lossy(slice::from_raw_parts(buffer.cast(), len)).into()
            }
        })
    }
}

pub unsafe fn write(handle: *mut c_void, buffer: *mut c_void) -> i32 {
    call(|tools| {
        let control = tools.controls.get(handle).ok_or(ABI.T_ERR_INVALID_HANDLE)?;
        if scope(control.setting) == ABI.T_SCOPE_READONLY {
            return Err(ABI.T_ERR_CVAR_SET_NEVER);
        }
        let written = process::before_start(|| {
            let text = control.text_in(non_null(buffer)?)?;
            let alone = Settings::from_vars([(control.setting.name, &text)]).map_err(invalid)?;
            twill::check_settings(&alone).map_err(invalid)?;
            control.setting.set_for_process(&text);
            Ok(())
        });
        written.unwrap_or(Err(ABI.T_ERR_CVAR_SET_NOT_NOW))
    })
}

fn check_enumeration(handle: *mut c_void) -> Result {
    if handle.addr() == SWITCH { Ok(()) } else { Err(ABI.T_ERR_INVALID_HANDLE) }
}

pub unsafe fn enum_get_info(
    enumeration: *mut c_void,
    count: *mut i32,
    name: *mut c_char,
    name_len: *mut i32,
) -> i32 {
    call(|_| {
        check_enumeration(enumeration)?;
        put(count, SWITCH_ITEMS.len() as i32);
        put_text(name, name_len, "switch");
        Ok(())
    })
}

pub unsafe fn enum_get_item(
    enumeration: *mut c_void,
    index: i32,
    value: *mut i32,
    name: *mut c_char,
    name_len: *mut i32,
) -> i32 {
    call(|_| {
        check_enumeration(enumeration)?;
        put_text(name, name_len, item(&SWITCH_ITEMS, index)?);
        put(value, index);
        Ok(())
    })
}
