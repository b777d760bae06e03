//! The symbols of the Fortran bindings: the procedures' other names, the sentinels, and what
//! programs import from the modules of MPICH 3 to 5 and of Intel MPI.

use std::fmt::Write;

use super::{Binding, Procedure, Role, procedures};
use crate::{Abi, HANDLES, c_name, constants, constants::MARKERS};

/// The common blocks of MPICH's `mpif.h`, which Twill's has too, with their sizes in the latter.
const COMMON_BLOCKS: [(&str, usize); 6] = [
    ("mpipriv1", 40),
    ("mpipriv2", 36),
    ("mpiprivc", 2),
    ("mpifcmb5", 4),
    ("mpifcmb9", 4),
    ("mpifcmba", 4),
];

/// The predefined callbacks, with the procedure of the library that each is.
const CALLBACKS: [(&str, &str); 14] = [
    ("mpi_comm_dup_fn", "twill_fortran_copy"),
    ("mpi_type_dup_fn", "twill_fortran_copy"),
    ("mpi_win_dup_fn", "twill_fortran_copy"),
    ("mpi_dup_fn", "twill_fortran_copy_integer"),
    ("mpi_comm_null_copy_fn", "twill_fortran_omit"),
    ("mpi_type_null_copy_fn", "twill_fortran_omit"),
    ("mpi_win_null_copy_fn", "twill_fortran_omit"),
    ("mpi_null_copy_fn", "twill_fortran_omit"),
    ("mpi_comm_null_delete_fn", "twill_fortran_delete"),
    ("mpi_type_null_delete_fn", "twill_fortran_delete"),
    ("mpi_win_null_delete_fn", "twill_fortran_delete"),
    ("mpi_null_delete_fn", "twill_fortran_delete"),
    ("mpi_conversion_fn_null", "twill_fortran_no_conversion"),
    ("mpi_conversion_fn_null_c", "twill_fortran_no_conversion"),
];

/// The members of MPICH's generic `MPI_SIZEOF`, by the size that they return.
const SIZES: [(usize, &str); 6] = [
    (1, "ch ch1 i1 character xint8"),
    (2, "i2 xint16"),
    (4, "i i4 l l4 r r4 logical xint32 xreal32"),
    (8, "cx cx8 d i8 r8 xint64 xreal64 xcomplex32"),
    (16, "cx16 xreal128 xcomplex64"),
    (32, "xcomplex128"),
];

/// The symbols of an external procedure. The plain name is left out: C programs use such names.
fn external(name: &str) -> [String; 3] {
    [format!("{name}_"), format!("{name}__"), name.to_uppercase()]
}

/// The symbols of a module's entity, under gfortran and under Intel's compilers.
fn in_module(module: &str, name: &str) -> [String; 2] {
    [format!("__{module}_MOD_{name}"), format!("{module}_mp_{name}_")]
}

#[derive(Default)]
struct Aliases(Vec<(String, String)>);

impl Aliases {
    fn add(&mut self, names: impl IntoIterator<Item = String>, target: &str) {
        self.0.extend(names.into_iter().map(|name| (name, target.to_owned())));
    }

    fn add_external(&mut self, name: &str, target: &str) {
        self.add(external(name).into_iter().chain(external(&format!("p{name}"))), target);
    }

    fn add_f08(&mut self, abi: Abi, name: &str, target: &str) {
        self.add([format!("{name}_"), format!("p{name}_")], target);
        if abi == Abi::Mpich {
            self.add([format!("p{}_", name.replacen('_', "r_", 1))], target);
        }
    }

    fn add_mpichs_modules(&mut self) {
        for kind in HANDLES.map(str::to_lowercase) {
            for (words, target) in [(&["eq"][..], "equal"), (&["ne", "neq"], "unequal")] {
                let target = format!("twill_fortran_{target}");
                for word in words {
                    self.add(in_module("mpi_constants", &format!("{kind}{word}")), &target);
                    for name in [word.to_string(), format!("f08_{word}_f"), format!("f_{word}_f08")]
                    {
                        self.add(
                            in_module("mpi_f08_types", &format!("mpi_{kind}_{name}")),
                            &target,
                        );
                    }
                }
            }
        }
        for (size, members) in SIZES {
            let target = format!("twill_fortran_sizeof_{size}");
            for member in members.split(' ') {
                let name = format!("mpi_sizeof_{member}");
                if member.len() > 4 {
                    self.add(in_module("mpi_f08_types", &name), &target);
                } else {
                    self.add(in_module("mpi_sizeofs", &name), &target);
                    self.add(in_module("mpi_sizeofs", &format!("{name}v")), &target);
                }
            }
        }
        for (name, target) in CALLBACKS {
            self.add(in_module("mpi_f08_callbacks", name), target);
        }
        for name in ["mpi_status_f2f08", "mpi_status_f082f"] {
            for prefix in ["", "p"] {
                self.add(
                    in_module("mpi_f08_types", &format!("{prefix}{name}")),
                    &format!("p{name}_"),
                );
            }
        }
        // As MPICH 3 has it.
        self.add_f08(Abi::Mpich, "mpi_free_mem_f08", "pmpi_free_mem_f08ts_");
        // MPICH's needs a call before it knows its sentinels, and some libraries make that call.
        self.add(external("mpirinitf"), "twill_fortran_nothing");
    }
}

/// Each procedure that the library of `abi` exports, with the symbol that defines it.
pub fn fortran_aliases(abi: Abi) -> Vec<(String, String)> {
    let mut aliases = Aliases::default();
    for procedure in procedures() {
        if procedure.is_in(Binding::Integers) {
            let name = procedure.specific(Binding::Integers).to_lowercase();
            let target = procedure.symbol(Binding::Integers);
            aliases.add_external(&name, &target);
            if procedure.has(Role::BasePointer) {
                aliases.add_external(&format!("{name}_cptr"), &target);
            }
        }
        if procedure.is_in(Binding::F08) {
            let name = procedure.specific(Binding::F08).to_lowercase();
            let target = procedure.symbol(Binding::F08);
            aliases.add_f08(abi, &name, &target);
            if abi == Abi::Mpich && procedure.is_large() {
                // As MPICH 4.0 and 4.1 have it.
                aliases.add_f08(abi, &(name.replace("_c_f08", "_f08") + "_large"), &target);
            }
        }
    }
    for name in procedures().iter().filter_map(Procedure::bound_to_c) {
        for name in [name.to_lowercase(), format!("p{}", name.to_lowercase())] {
            aliases.add([name.clone()], &name);
        }
    }
    for (name, target) in CALLBACKS {
        aliases.add_external(name, target);
    }
    // It does nothing, where the compiler cannot see that.
    aliases.add_external("mpi_f_sync_reg", "twill_fortran_nothing");
    aliases.add_f08(abi, "mpi_f_sync_reg_f08ts", "twill_fortran_nothing");
    if abi == Abi::Mpich {
        aliases.add_mpichs_modules();
    }
    aliases.0
}

/// Variables in assembly, which alone gives a symbol any size with any alignment. They are
/// initialized data, so the linker turns a program's common block into a reference to one of these.
#[derive(Default)]
pub struct Variables {
    /// Their definitions.
    pub assembly: String,
    /// The symbols to export.
    pub exported: Vec<String>,
}

impl Variables {
    fn define(&mut self, name: &str, data: &str) {
        let _ = writeln!(
            self.assembly,
            ".data\n.balign 32\n.globl {name}\n.type {name}, %object\n{name}: {data}\n.size {name}, . - {name}"
        );
        self.exported.push(name.to_owned());
    }

    /// The sentinels of MPICH's `mpi_f08`.
    fn add_f08_sentinels(&mut self) {
        for (name, size) in
            [("BOTTOM", 4), ("IN_PLACE", 4), ("STATUS_IGNORE_OBJ", 20), ("STATUSES_IGNORE_OBJ", 20)]
        {
            self.define(&format!("MPIR_F08_MPI_{name}"), &format!(".zero {size}"));
        }
        for name in "argv_null argvs_null buffer_automatic errcodes_ignore unweighted weights_empty"
            .split(' ')
        {
            let data = if name.starts_with("argv") { ".zero 1" } else { ".zero 4" };
            for symbol in in_module("mpi_f08_link_constants", &format!("mpi_{name}")) {
                self.define(&symbol, data);
            }
        }
    }

    /// The constants of MPICH's `mpi_f08`, which compilers pass by the address that it gives them.
    fn add_mpichs_handles(&mut self) {
        let constants = constants();
        let handles = constants.iter().filter(|constant| HANDLES.contains(&constant.kind));
        let handles =
            handles.filter_map(|it| Some((it.c_name().to_lowercase(), it.mpich?.to_owned())));
        let markers = MARKERS.map(|(name, value)| (c_name(name).to_lowercase(), value.to_string()));
        for (name, value) in handles.chain(markers) {
            for symbol in in_module("mpi_f08_compile_constants", &name) {
                self.define(&symbol, &format!(".long {value}"));
            }
        }
    }

    /// gfortran's descriptions of MPICH's derived types, for a program that uses one as `class(*)`.
    fn add_mpichs_types(&mut self) {
        let types = HANDLES.map(|kind| (kind, 4)).into_iter().chain([("Status", 20)]);
        for (kind, size) in types {
            for module in ["mpi_constants", "mpi_f08_types"] {
                let name = format!("{module}_Mpi_{}", kind.to_lowercase());
                let hash = name
                    .bytes()
                    .fold(0u32, |hash, byte| hash.wrapping_mul(65599).wrapping_add(byte.into()));
                let default = format!("__{module}_MOD___def_init_{name}");
                self.define(&default, &format!(".zero {size}"));
                // The hash, size, parent, default value, copy, finalizer and deallocator.
                let fields = format!(
                    "{}, {size}, 0, {default}, twill_fortran_assign_{size}, 0, 0",
                    hash % 100_000_000
                );
                self.define(&format!("__{module}_MOD___vtab_{name}"), &format!(".quad {fields}"));
            }
        }
    }
}

/// The common blocks, which hold the sentinels.
pub fn common_blocks() -> Variables {
    let mut variables = Variables::default();
    for (name, size) in COMMON_BLOCKS {
        for symbol in [format!("{name}_"), name.to_uppercase()] {
            variables.define(&symbol, &format!(".zero {size}"));
        }
    }
    variables
}

/// All the variables of the library of `abi`.
pub fn fortran_variables(abi: Abi) -> Variables {
    let mut variables = common_blocks();
    // What C code compares Fortran's arguments with. They are writable, as MPICH's are.
    let mut pointers =
        vec![("MPI_F_STATUS_IGNORE", "mpipriv1_ + 8"), ("MPI_F_STATUSES_IGNORE", "mpipriv2_")];
    let common = variables.exported.len();
    variables.add_f08_sentinels();
    if abi == Abi::Mpich {
        variables.add_mpichs_handles();
        variables.add_mpichs_types();
        variables.define("MPIR_F_NeedInit", ".long 0");
        pointers.extend([
            ("MPI_F08_STATUS_IGNORE", "MPIR_F08_MPI_STATUS_IGNORE_OBJ"),
            ("MPI_F08_STATUSES_IGNORE", "MPIR_F08_MPI_STATUSES_IGNORE_OBJ"),
            ("MPIR_F_MPI_BOTTOM", "mpipriv1_"),
            ("MPIR_F_MPI_IN_PLACE", "mpipriv1_ + 4"),
            ("MPI_F_ERRCODES_IGNORE", "mpipriv2_ + 20"),
            ("MPI_F_ARGVS_NULL", "mpiprivc_"),
            ("MPI_F_ARGV_NULL", "mpiprivc_ + 1"),
            ("MPIR_F_MPI_UNWEIGHTED", "mpifcmb5_"),
            ("MPIR_F_MPI_WEIGHTS_EMPTY", "mpifcmb9_"),
            ("MPIR_F_MPI_BUFFER_AUTOMATIC", "mpifcmba_"),
        ]);
    } else {
        // The one compiled library refers to them, but no program of this ABI does.
        variables.exported.truncate(common);
    }
    for (name, target) in pointers {
        variables.define(name, &format!(".quad {target}"));
    }
    variables
}
