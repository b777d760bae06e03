//! The collectives that move data without combining it.

use crate::{
    argument::{Form, run},
    fault::Result,
    objects::Communicator,
};

#[inline]
pub fn barrier(comm: &Communicator, form: Form) -> Result {
    run!(form, comm.barrier())
}
