//! Requests as nonblocking PMIx calls, whose callbacks run on the library's thread.

use std::{
    any::Any,
    collections::VecDeque,
    ffi::{CStr, CString, OsStr, OsString, c_char, c_void},
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::ffi::OsStrExt,
    },
    ptr::{null, null_mut},
    sync::{Mutex, OnceLock, PoisonError},
};

use rustix::event::{EventfdFlags, eventfd};

use super::{
    ffi::{self, App, Datum, Handled, Info, Proc, Published, Status, Value},
    library::Library,
};
use crate::{
    Answer, Command, Error, Program, Question,
    pmi::wire::{decode, encode},
};

pub const ADDRESS_KEY: &CStr = c"twill.address";
/// Carries the parent port to spawned processes.
pub const PARENT_VARIABLE: &str = "PMI_TWILL_PARENT";

/// Global because the library is, and its event handlers get no context.
static REQUESTS: OnceLock<Requests> = OnceLock::new();

pub struct Requests {
    pub library: Library,
    answers: Mutex<VecDeque<Result<(u64, Answer), Error>>>,
    ready_event: OwnedFd,
}

/// An outstanding request. It owns the call's arguments, which the library may read until it calls
/// back.
struct Pending {
    ticket: u64,
    kept: Vec<Box<dyn Any>>,
}

impl Requests {
    pub fn open(library: Library) -> Result<&'static Self, Error> {
        let ready_event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error(format!("cannot make an eventfd: {error}")))?;
        let first = REQUESTS.set(Self { library, answers: Mutex::default(), ready_event }).is_ok();
        REQUESTS.get().filter(|_| first).ok_or_else(|| Error("PMIx cannot be joined twice".into()))
    }

    /// Makes [`Self::take`] return an error when the server is lost.
    pub fn watch_server(&self) {
        static EVENTS: [Status; 3] =
            [ffi::LOST_CONNECTION, ffi::LOST_CONNECTION_TO_SERVER, ffi::UNREACHABLE];
        let (events, count) = (EVENTS.as_ptr(), EVENTS.len());
        // SAFETY: the list is static, and without a callback the call blocks.
        unsafe { (self.library.on_events)(events, count, null(), 0, lost, null(), null_mut()) };
    }

    pub fn descriptor(&self) -> RawFd {
        self.ready_event.as_raw_fd()
    }

    pub fn take(&self) -> Result<Option<(u64, Answer)>, Error> {
        let mut answers = self.answers.lock().unwrap_or_else(PoisonError::into_inner);
        if answers.len() == 1 {
            // The counter is nonzero exactly while replies are queued, so this cannot fail.
            let _ = rustix::io::read(&self.ready_event, &mut [0; 8]);
        }
        answers.pop_front().transpose()
    }

    fn push(&self, answer: Result<(u64, Answer), Error>) {
        let mut answers = self.answers.lock().unwrap_or_else(PoisonError::into_inner);
        answers.push_back(answer);
        // It fails only on overflow.
        let _ = rustix::io::write(&self.ready_event, &1u64.to_ne_bytes());
    }

    pub fn ask(&self, me: Proc, ticket: u64, question: Question) {
        if let Err(reason) = self.start(me, Pending { ticket, kept: Vec::new() }, question) {
            self.push(Ok((ticket, Answer::Refused(reason))));
        }
    }

    fn start(&self, me: Proc, mut pending: Pending, question: Question) -> Result<(), String> {
        let library = &self.library;
        match question {
            Question::Address(rank) => {
                let (owner, key) = (pending.keep(vec![Proc { rank, ..me }]), ADDRESS_KEY.as_ptr());
                // SAFETY: the arguments are static or kept by `pending` until the callback.
                pending.submit(|it| unsafe { (library.start_get)(owner, key, null(), 0, got, it) });
            }
            Question::Fence => {
                // SAFETY: the arguments are static or kept by `pending` until the callback.
                pending
                    .submit(|it| unsafe { (library.start_fence)(null(), 0, null(), 0, done, it) });
            }
            Question::PublishName { service, port } => {
                let port = Value::string(pending.string(encode(port.as_bytes()))?);
                let entry = pending.keep(vec![Info::new(&service_key(&service)?, port)]);
                // SAFETY: the arguments are static or kept by `pending` until the callback.
                pending.submit(|it| unsafe { (library.start_publish)(entry, 1, done, it) });
            }
            Question::UnpublishName(service) => {
                let keys = pending.strings([service_key(&service)?.into()])?;
                // SAFETY: the arguments are static or kept by `pending` until the callback.
                pending
                    .submit(|it| unsafe { (library.start_unpublish)(keys, null(), 0, done, it) });
            }
            Question::LookupName(service) => {
                let keys = pending.strings([service_key(&service)?.into()])?;
                // SAFETY: the arguments are static or kept by `pending` until the callback.
                pending.submit(|it| unsafe { (library.start_lookup)(keys, null(), 0, found, it) });
            }
            Question::Spawn { commands, parent_port } => {
                let (apps, count) = (pending.apps(&commands, &parent_port)?, commands.len());
                // SAFETY: the arguments are static or kept by `pending` until the callback.
                pending.submit(|it| unsafe {
                    (library.start_spawn)(null(), 0, apps, count, spawned, it)
                });
            }
        }
        Ok(())
    }
}

fn service_key(service: &str) -> Result<String, String> {
    let key = encode(service.as_bytes());
    if key.len() <= ffi::MAX_KEY { Ok(key) } else { Err("the service name is too long".into()) }
}

impl Pending {
    fn keep<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        let pointer = items.as_ptr();
        self.kept.push(Box::new(items));
        pointer
    }

    fn string(&mut self, text: impl AsRef<OsStr>) -> Result<*const c_char, String> {
        let text = CString::new(text.as_ref().as_bytes()).map_err(|error| error.to_string())?;
        Ok(self.keep(text.into_bytes_with_nul()).cast())
    }

    fn strings(
        &mut self,
        texts: impl IntoIterator<Item = OsString>,
    ) -> Result<*const *const c_char, String> {
        let list = texts.into_iter().map(|text| self.string(text)).chain([Ok(null())]);
        let list = list.collect::<Result<_, _>>()?;
        Ok(self.keep(list))
    }

    fn apps(&mut self, commands: &[Command], parent_port: &str) -> Result<*const App, String> {
        let parent = (PARENT_VARIABLE.into(), encode(parent_port.as_bytes()).into());
        let mut apps = Vec::new();
        for Program { launch, count, hosts } in Program::checked_here(commands)? {
            let hosts: Vec<_> =
                hosts.iter().map(|it| format!("{}:{}", it.host, it.count)).collect();
            let host = Info::new("pmix.host", Value::string(self.string(hosts.join(","))?));
            let variables = launch.environment.into_iter().chain([parent.clone()]);
            let variables = variables.map(|(name, value)| [name, value].join("=".as_ref()));
            apps.push(App {
                command: self.string(&launch.program)?,
                arguments: self.strings([launch.program].into_iter().chain(launch.arguments))?,
                environment: self.strings(variables)?,
                directory: self.string(launch.directory)?,
                count: count.try_into().map_err(|_| format!("cannot start {count} processes"))?,
                info: if hosts.is_empty() { null() } else { self.keep(vec![host]) },
                info_count: hosts.len().min(1),
            });
        }
        Ok(self.keep(apps))
    }

    /// Makes a call that either calls back with the given pointer, or returns a status that rules
    /// that out.
    fn submit(self, call: impl FnOnce(*mut c_void) -> Status) {
        let pending = Box::into_raw(Box::new(self)).cast();
        match call(pending) {
            ffi::SUCCESS => {}
            // SAFETY: the library has not kept `pending`.
            ffi::ALREADY_DONE => unsafe { done(ffi::SUCCESS, pending) },
            // SAFETY: likewise.
            status => unsafe { done(status, pending) },
        }
    }
}

/// # Safety
/// `pending` came from [`Pending::submit`], and is not used again.
unsafe fn complete(pending: *mut c_void, status: Status, answer: impl FnOnce() -> Option<Answer>) {
    // SAFETY: guaranteed by the caller.
    let pending = unsafe { Box::from_raw(pending.cast::<Pending>()) };
    let Some(requests) = REQUESTS.get() else { return };
    let answer = match status {
        ffi::SUCCESS => {
            answer().unwrap_or_else(|| Answer::Refused("PMIx returned a damaged value".into()))
        }
        _ => Answer::Refused(requests.library.describe(status)),
    };
    requests.push(Ok((pending.ticket, answer)));
}

fn bytes(datum: Datum) -> Option<Vec<u8>> {
    if let Datum::Text(text) = datum { decode(&text) } else { None }
}

unsafe extern "C" fn done(status: Status, pending: *mut c_void) {
    // SAFETY: each request's callback runs once.
    unsafe { complete(pending, status, || Some(Answer::Done)) }
}

unsafe extern "C" fn spawned(status: Status, _: *const c_char, pending: *mut c_void) {
    // SAFETY: each request's callback runs once.
    unsafe { done(status, pending) }
}

unsafe extern "C" fn got(status: Status, value: *const Value, pending: *mut c_void) {
    // SAFETY: each request's callback runs once, and the value is valid during it.
    unsafe { complete(pending, status, || bytes(value.as_ref()?.read()).map(Answer::Address)) }
}

unsafe extern "C" fn found(
    status: Status,
    list: *const Published,
    count: usize,
    pending: *mut c_void,
) {
    let port = |datum| String::from_utf8(bytes(datum)?).ok().map(Answer::Port);
    // SAFETY: each request's callback runs once, and the list is valid during it.
    unsafe { complete(pending, status, || port((count > 0).then(|| (*list).value.read())?)) }
}

unsafe extern "C" fn lost(
    _: usize,
    status: Status,
    _: *const Proc,
    _: *const Info,
    _: usize,
    _: *const Info,
    _: usize,
    handled: Option<Handled>,
    context: *mut c_void,
) {
    if let Some(requests) = REQUESTS.get() {
        requests
            .push(Err(Error(format!("lost the launcher: {}", requests.library.describe(status)))));
    }
    if let Some(handled) = handled {
        // SAFETY: every handler must end by handing the library its context back.
        unsafe { handled(ffi::EVENT_HANDLED, null(), 0, None, null_mut(), context) };
    }
}
