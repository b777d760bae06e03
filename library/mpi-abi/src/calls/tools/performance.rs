//! Sessions and handles of performance variables (MPI 4.1 section 15.3.7).
//!
//! The engine's counters only grow. A handle keeps what it needs to show its own part of one, so no
//! session sees another's starts, stops and resets.

use std::{
    ffi::{c_char, c_void},
    time::Duration,
};

use twill::raw::MatchQueues;

use super::{
    Handles, Result, Tools, call, find, item, non_null, put, put_datatype, put_required, put_text,
    variables::{Source, VARIABLES, Variable},
};
use crate::{
    abi::ABI,
    argument::{CHandle, HandleCell},
    objects::Communicator,
};

/// How long a reading waits for a queue that is in use.
const PATIENCE: Duration = Duration::from_millis(250);

/// An `MPI_T_pvar_session`.
pub(super) type Session = Handles<Measurement>;

/// An `MPI_T_pvar_handle`.
pub(super) struct Measurement {
    variable: &'static Variable,
    /// Of the communicator that it is bound to.
    queues: Option<MatchQueues>,
    /// The last reading, or for a counter its value when it was last started, stopped or set.
    values: Vec<u64>,
    /// Takes a reading until that is complete.
    spare: Vec<u64>,
    /// While a counter is started, the engine's count at the time of `values`.
    started_at: Option<u64>,
}

impl Measurement {
    fn count(&self) -> u64 {
        self.variable.count()
    }

    /// Brings `values` up to date. It fails if a queue stays in use, and then leaves them.
    fn refresh(&mut self, patience: Duration) -> Option<()> {
        if self.variable.is_continuous() {
            self.variable.read(self.queues.as_ref(), patience, &mut self.spare)?;
            std::mem::swap(&mut self.values, &mut self.spare);
        } else if let Some(before) = self.started_at {
            let now = self.count();
            self.values[0] = self.values[0].wrapping_add(now.wrapping_sub(before));
            self.started_at = Some(now);
        }
        Some(())
    }

    fn set_started(&mut self, is_started: bool) -> Result {
        if self.variable.is_continuous() {
            return Err(ABI.T_ERR_PVAR_NO_STARTSTOP);
        }
        self.refresh(Duration::ZERO);
        self.started_at = is_started.then(|| self.started_at.unwrap_or_else(|| self.count()));
        Ok(())
    }

    /// Sets a counter, and returns what it was.
    fn replace(&mut self, value: u64) -> Result<u64> {
        if self.variable.is_continuous() {
            return Err(ABI.T_ERR_PVAR_NO_WRITE);
        }
        self.refresh(Duration::ZERO);
        Ok(std::mem::replace(&mut self.values[0], value))
    }
}

impl Tools {
    fn session(&mut self, session: *mut c_void) -> Result<&mut Session> {
        self.sessions.get(session).ok_or(ABI.T_ERR_INVALID_SESSION)
    }

    fn measurement(
        &mut self,
        session: *mut c_void,
        handle: *mut c_void,
    ) -> Result<&mut Measurement> {
        self.session(session)?.get(handle).ok_or(ABI.T_ERR_INVALID_HANDLE)
    }
}

pub unsafe fn get_num(count: *mut i32) -> i32 {
    call(|_| put_required(count, VARIABLES.len() as i32))
}

pub unsafe fn get_index(name: *mut c_char, class: i32, index: *mut i32) -> i32 {
    call(|_| find(&VARIABLES, name, |it, name| it.name == name && it.class() == class, index))
}

pub unsafe fn get_info(
    index: i32,
    name: *mut c_char,
    name_len: *mut i32,
    verbosity: *mut i32,
    class: *mut i32,
    datatype: *mut CHandle,
    enumeration: *mut c_void,
    description: *mut c_char,
    description_len: *mut i32,
    bind: *mut i32,
    is_read_only: *mut i32,
    is_continuous: *mut i32,
    is_atomic: *mut i32,
) -> i32 {
    call(|_| {
        let variable = item(&VARIABLES, index)?;
        put_text(name, name_len, &variable.name);
        put_text(description, description_len, &variable.meaning);
        put(verbosity, ABI.T_VERBOSITY_USER_BASIC);
        put(class, variable.class());
        put_datatype(
            datatype,
            if variable.is_narrow() { ABI.UNSIGNED } else { ABI.UNSIGNED_LONG_LONG },
        );
        put(enumeration.cast(), ABI.T_ENUM_NULL);
        let is_bound = matches!(variable.source, Source::PerRank(_));
        put(bind, if is_bound { ABI.T_BIND_MPI_COMM } else { ABI.T_BIND_NO_OBJECT });
        put(is_read_only, variable.is_continuous().into());
        put(is_continuous, variable.is_continuous().into());
        put(is_atomic, (!variable.is_continuous()).into());
        Ok(())
    })
}

pub unsafe fn session_create(session: *mut c_void) -> i32 {
    call(|tools| tools.sessions.insert(Session::default(), session))
}

pub unsafe fn session_free(session: *mut c_void) -> i32 {
    call(|tools| tools.sessions.free(session, ABI.T_ERR_INVALID_SESSION))
}

/// The queues of the communicator whose handle is at `object`, and how many sources it has.
unsafe fn queues_of(object: *mut c_void) -> Result<(MatchQueues, usize)> {
    let handle = HandleCell::unless_null(object.cast()).ok_or(ABI.T_ERR_INVALID)?.get();
    let found = Communicator::visit(handle, |comm| {
        comm.if_created().map(|it| (MatchQueues::of(it), it.targets().size() as usize))
    });
    found.flatten().ok_or(ABI.T_ERR_INVALID)
}

pub unsafe fn handle_alloc(
    session: *mut c_void,
    index: i32,
    object: *mut c_void,
    handle: *mut c_void,
    count: *mut i32,
) -> i32 {
    call(|tools| {
        let (session, variable) = (tools.session(session)?, item(&VARIABLES, index)?);
        let is_bound = matches!(variable.source, Source::PerRank(_));
        let (queues, len) = is_bound.then(|| queues_of(object)).transpose()?.unzip();
        variable.prepare();
        let values = vec![0; len.unwrap_or(1)];
        put(count, values.len() as i32);
        let spare = values.clone();
        session.insert(Measurement { variable, queues, values, spare, started_at: None }, handle)
    })
}

pub unsafe fn handle_free(session: *mut c_void, handle: *mut c_void) -> i32 {
    call(|tools| tools.session(session)?.free(handle, ABI.T_ERR_INVALID_HANDLE))
}

/// Applies `change` to one handle, or for `MPI_T_PVAR_ALL_HANDLES` to each that takes it.
fn change(
    session: *mut c_void,
    handle: *mut c_void,
    change: fn(&mut Measurement) -> Result,
) -> i32 {
    call(|tools| {
        if handle.addr() != ABI.T_PVAR_ALL_HANDLES as usize {
            return change(tools.measurement(session, handle)?);
        }
        let all = tools.session(session)?.objects();
        all.filter(|it| !it.variable.is_continuous()).try_for_each(change)
    })
}

pub fn start(session: *mut c_void, handle: *mut c_void) -> i32 {
    change(session, handle, |it| it.set_started(true))
}

pub fn stop(session: *mut c_void, handle: *mut c_void) -> i32 {
    change(session, handle, |it| it.set_started(false))
}

pub fn reset(session: *mut c_void, handle: *mut c_void) -> i32 {
    change(session, handle, |it| it.replace(0).map(drop))
}

pub unsafe fn read(session: *mut c_void, handle: *mut c_void, buffer: *mut c_void) -> i32 {
    call(|tools| {
        let patience = if tools.reads_in_handler { Duration::ZERO } else { PATIENCE };
        let (measurement, buffer) = (tools.measurement(session, handle)?, non_null(buffer)?);
        let is_fresh = measurement.refresh(patience).is_some();
        for (at, &value) in measurement.values.iter().enumerate() {
            match measurement.variable.is_narrow() {
                true => put(buffer.cast::<u32>().add(at), value.try_into().unwrap_or(u32::MAX)),
                false => put(buffer.cast::<u64>().add(at), value),
            }
        }
        tools.reads_in_handler |= !is_fresh;
        Ok(())
    })
}

pub unsafe fn readreset(session: *mut c_void, handle: *mut c_void, buffer: *mut c_void) -> i32 {
    call(|tools| {
        let (measurement, buffer) = (tools.measurement(session, handle)?, non_null(buffer)?);
        put_required(buffer.cast(), measurement.replace(0)?)
    })
}

pub unsafe fn write(session: *mut c_void, handle: *mut c_void, buffer: *mut c_void) -> i32 {
    call(|tools| {
        let (measurement, buffer) = (tools.measurement(session, handle)?, non_null(buffer)?);
        // The buffer of a variable that cannot be written may be narrower.
        let is_counter = !measurement.variable.is_continuous();
        let value = if is_counter { buffer.cast::<u64>().read_unaligned() } else { 0 };
        measurement.replace(value).map(drop)
    })
}
