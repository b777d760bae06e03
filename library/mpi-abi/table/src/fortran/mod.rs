//! The Fortran bindings, which follow from the C functions (MPI 4.1 chapter 19).
//!
//! [`argument`] says what each C parameter is in Fortran. From that, [`entry`] makes the library's
//! procedures, [`modules`] makes `mpif.h` and the modules' sources, and [`symbols`] names them all.

mod argument;
mod entry;
mod modules;
mod symbols;

use argument::{Argument, Role};
pub use entry::fortran_entry_source;
pub use modules::fortran_files;
pub use symbols::{common_blocks, fortran_aliases, fortran_variables};

use crate::{Function, functions};

/// Removed by MPI 3. Their addresses and extents are default integers.
const REMOVED: [&str; 10] = [
    "Address",
    "Errhandler_create",
    "Errhandler_get",
    "Errhandler_set",
    "Type_extent",
    "Type_hindexed",
    "Type_hvector",
    "Type_lb",
    "Type_struct",
    "Type_ub",
];

/// Deprecated by MPI 2. Their attributes are default integers.
const DEPRECATED: [&str; 5] =
    ["Attr_delete", "Attr_get", "Attr_put", "Keyval_create", "Keyval_free"];

/// The two sets of procedures.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Binding {
    /// That of `mpif.h` and `use mpi`.
    Integers,
    F08,
}

/// A function as Fortran sees it.
struct Procedure {
    function: Function,
    /// One for each C parameter.
    arguments: Vec<Argument>,
}

impl Procedure {
    fn is_large(&self) -> bool {
        self.function.name.ends_with("_c")
    }

    fn is_in(&self, binding: Binding) -> bool {
        let name = self.function.row_name;
        match binding {
            Binding::Integers => !self.is_large(),
            Binding::F08 => !REMOVED.contains(&name) && !DEPRECATED.contains(&name),
        }
    }

    /// The arguments that a Fortran program passes, without `ierror`.
    fn dummies(&self) -> impl Iterator<Item = &Argument> {
        self.arguments.iter().filter(|argument| argument.role != Role::Absent)
    }

    fn has(&self, role: Role) -> bool {
        self.arguments.iter().any(|argument| argument.role == role)
    }

    fn has_ierror(&self) -> bool {
        self.function.returns.is_none() && !self.function.variadic
    }

    /// The argument through which it returns a request for its buffers.
    fn request(&self) -> Option<&Argument> {
        self.arguments.last().filter(|last| last.parameter.base == "Request")
    }

    /// Whether its buffers are still in use when it returns.
    fn is_asynchronous(&self) -> bool {
        let Function { chapter, name, .. } = &self.function;
        self.request().is_some()
            || ["one_sided", "windows"].contains(chapter)
            || ["_begin", "_end", "attach", "_address"].iter().any(|part| name.contains(part))
    }

    /// The name of its form with `BIND(C)`, if it has one. gfortran passes a component of an array,
    /// such as `points(:)%x`, in place only to such a procedure, and else a copy that dies too soon.
    fn bound_to_c(&self) -> Option<String> {
        (self.is_in(Binding::F08) && self.has(Role::Choice) && self.is_asynchronous())
            .then(|| self.function.c_name() + "_cfi")
    }

    /// The specific name, of MPI 4.1 table 19.1.
    fn specific(&self, binding: Binding) -> String {
        let suffix = match binding {
            Binding::Integers => "",
            Binding::F08 if self.has(Role::Choice) => "_f08ts",
            Binding::F08 => "_f08",
        };
        self.function.c_name() + suffix
    }

    /// The symbol that the library defines, of which all others are aliases.
    fn symbol(&self, binding: Binding) -> String {
        format!("p{}_", self.specific(binding).to_lowercase())
    }
}

fn procedures() -> Vec<Procedure> {
    let is_for_c = |function: &Function| {
        ["tools", "conversions"].contains(&function.chapter)
            || function.name.contains("_c2f")
            || function.name.ends_with("2c")
    };
    let procedure = |function| Procedure { arguments: Argument::all_of(&function), function };
    functions().into_iter().filter(|function| !is_for_c(function)).map(procedure).collect()
}
