//! What a C parameter is in Fortran. The standard names its parameters consistently, so the C type
//! and the name decide.

use super::{DEPRECATED, REMOVED};
use crate::{Function, HANDLES, Parameter};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// Only C has it.
    Absent,
    /// One number or several, which lie as in C.
    Number,
    /// The same: C takes any nonzero value for true, and returns 1.
    Logical,
    /// An `MPI_Aint` in C, and a default integer in Fortran.
    Narrow,
    /// A place in an array of requests, which counts from 1.
    Index,
    Indices,
    Weights,
    ErrorCodes,
    Handle,
    Status,
    Statuses,
    /// A buffer of any type.
    Choice,
    /// Where an address is returned.
    BasePointer,
    /// Where the address of a detached buffer is returned, in `mpi_f08` alone.
    DetachedBuffer,
    Text,
    /// The length of a text that is returned.
    TextLength,
    /// The size of a text's buffer, and then the size that the text needs.
    TextCapacity,
    Commands,
    Argv,
    Argvs,
    Callback,
    /// An attribute, or the extra state of a callback.
    Word,
}

pub(super) struct Argument {
    pub parameter: Parameter,
    pub role: Role,
}

impl Argument {
    pub fn all_of(function: &Function) -> Vec<Self> {
        let argument = |it: &Parameter| Self { parameter: it.clone(), role: role(function, it) };
        function.parameters.iter().map(argument).collect()
    }

    /// The standard's name for it, which a program may use as a keyword.
    pub fn name(&self) -> &'static str {
        // C avoids the name of a function of its library.
        Some(self.parameter.name()).filter(|&name| name != "indx").unwrap_or("index")
    }

    pub fn is_input(&self) -> bool {
        self.parameter.constant || self.parameter.depth() == 0
    }

    /// Whether a hidden length follows the procedure's other arguments.
    pub fn has_length(&self) -> bool {
        matches!(self.role, Role::Text | Role::Commands | Role::Argv | Role::Argvs)
    }
}

/// Whether the function's attributes and extra state are default integers.
pub(super) fn has_narrow_words(function: &Function) -> bool {
    DEPRECATED.contains(&function.row_name)
}

fn role(function: &Function, parameter: &Parameter) -> Role {
    match (parameter.base, parameter.name()) {
        (_, "argc" | "argv") if function.chapter != "dynamic" => Role::Absent,
        ("Aint", _) if REMOVED.contains(&function.row_name) => Role::Narrow,
        ("int", "flag") if function.name.ends_with("agree") => Role::Number,
        ("int", "commute" | "flag" | "high" | "is_set" | "periods") => Role::Logical,
        ("int", "remain_dims" | "reorder" | "weighted") => Role::Logical,
        ("void", "logical_true" | "logical_false") => Role::Logical,
        ("int", "indx") if function.chapter == "completion" => Role::Index,
        ("int", "array_of_indices") => Role::Indices,
        ("int", "array_of_errcodes") => Role::ErrorCodes,
        ("int", "resultlen") => Role::TextLength,
        ("int", "buflen" | "pset_len") => Role::TextCapacity,
        ("int", name) if name.ends_with("weights") => Role::Weights,
        ("int" | "Aint" | "Count" | "Offset", _) => Role::Number,
        ("Status", "array_of_statuses") => Role::Statuses,
        ("Status" | "F08_status" | "Fint", _) => Role::Status,
        ("void", "baseptr") => Role::BasePointer,
        ("void", "buffer_addr") => Role::DetachedBuffer,
        ("void", "attribute_val" | "extra_state") => Role::Word,
        ("void", _) => Role::Choice,
        ("char", "array_of_commands") => Role::Commands,
        ("char", "argv") => Role::Argv,
        ("char", "array_of_argv") => Role::Argvs,
        ("char", _) => Role::Text,
        (kind, _) if HANDLES.contains(&kind) => Role::Handle,
        (kind, _) if kind.contains("_function") => Role::Callback,
        (kind, name) => panic!("functions.txt: {kind} {name} of {} has no Fortran", function.name),
    }
}
