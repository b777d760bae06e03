//! The three forms of a collective, from one description of it.

use twill::{Info, raw::Comm};

use super::HandleCell;
use crate::{
    fault::Result,
    objects::{Communicator, Pending},
};

/// Whether a collective runs now, starts now, or is kept for later.
#[derive(Clone, Copy)]
pub enum Form {
    Blocking,
    Nonblocking(HandleCell),
    Persistent(HandleCell),
}

impl Form {
    /// No hint changes a persistent collective.
    pub fn persistent(_: Info, request: HandleCell) -> Self {
        Self::Persistent(request)
    }
}

/// Runs a collective in the given form. The arguments are variables, which each run gets a clone
/// of. It is a macro so that the blocking form borrows the communicator and allocates nothing.
///
/// ```ignore
/// run!(form, comm.bcast(buffer, root))
/// ```
macro_rules! run {
    ($form:expr, $comm:ident.$method:ident($($argument:ident),*)) => {{
        let raw = $comm.raw()?;
        match $form {
            $crate::argument::Form::Blocking => Ok(raw.engine().block_on(raw.$method($($argument),*))?),
            later => later.defer($comm, move |raw| {
                $(let $argument = Clone::clone(&$argument);)*
                Box::pin(async move { raw.$method($($argument),*).await })
            }),
        }
    }};
}
pub(crate) use run;

type Run = std::pin::Pin<Box<dyn Future<Output = twill::Result<()>> + Send>>;

impl Form {
    /// The forms of [`run!`] that give a request.
    #[inline(never)]
    pub fn defer(self, comm: &Communicator, make: impl Fn(Comm) -> Run + Send + 'static) -> Result {
        let raw = comm.raw()?.clone();
        let start = move || raw.engine().spawn(make(raw.clone()));
        match self {
            Self::Persistent(cell) => {
                cell.set(Pending::persistent(comm.handle, move || Ok(start()))?)
            }
            Self::Nonblocking(cell) => cell.set(Pending::quiet(comm.handle, start())?),
            Self::Blocking => unreachable!("a blocking collective is not deferred"),
        }
    }
}
