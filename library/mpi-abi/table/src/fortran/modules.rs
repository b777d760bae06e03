//! Makes `mpif.h` and the sources of the modules, for the standard ABI.

use std::fmt::Write;

use super::{Argument, Binding, Procedure, Role, argument::has_narrow_words, procedures};
use crate::{Constant, HANDLES, c_name, constants, constants::MARKERS};

/// The name and the text of `mpif.h` and of each module's source.
pub fn fortran_files() -> [(&'static str, String); 4] {
    let fill = |template: &str| {
        let mut text = template.to_owned();
        let parts: [(&str, &dyn Fn() -> String); 12] = [
            ("@INTEGERS@", &|| include_str!("../../fortran/integers.in").into()),
            ("@SENTINELS@", &|| include_str!("../../fortran/sentinels.in").into()),
            ("@NUMBERS@", &|| integer_parameters(numbers())),
            ("@CALLBACKS@", &callbacks),
            ("@INTEGER_HANDLES@", &|| integer_parameters(handles().map(|(_, it)| it).collect())),
            ("@TYPED_HANDLES@", &typed_handles),
            ("@HANDLE_TYPES@", &|| for_each_handle(HANDLE_TYPE)),
            ("@COMPARISONS@", &|| for_each_handle(COMPARISONS)),
            ("@SIZES@", &|| (0..8).map(sizeof).collect()),
            ("@INTERFACES@", &|| interfaces(Binding::Integers, false)),
            ("@F08_INTERFACES@", &|| interfaces(Binding::F08, false)),
            ("@GNU_INTERFACES@", &|| interfaces(Binding::F08, true)),
        ];
        for (mark, part) in parts {
            if text.contains(mark) {
                text = text.replace(mark, &part());
            }
        }
        text
    };
    let f08 = include_str!("../../fortran/mpi_f08.f90.in");
    [
        ("mpif.h", fill(include_str!("../../fortran/mpif.h.in"))),
        ("mpi.f90", fill(include_str!("../../fortran/mpi.f90.in"))),
        ("mpi_f08.f90", fill(f08)),
        ("mpi_f08_gnu.f90", fill(&f08.replace("@F08_", "@GNU_"))),
    ]
}

const HANDLE_TYPE: &str = "  type, bind(C) :: MPI_KIND
    integer :: MPI_VAL
  end type
  interface operator(==)
    module procedure KIND_equal
  end interface
  interface operator(/=)
    module procedure KIND_unequal
  end interface
  private :: KIND_equal, KIND_unequal
";

const COMPARISONS: &str = "  elemental logical function KIND_equal(left, right)
    type(MPI_KIND), intent(in) :: left, right
    KIND_equal = left%MPI_VAL == right%MPI_VAL
  end function
  elemental logical function KIND_unequal(left, right)
    type(MPI_KIND), intent(in) :: left, right
    KIND_unequal = left%MPI_VAL /= right%MPI_VAL
  end function
";

/// Not every compiler can compile a procedure with an assumed rank.
fn sizeof(rank: usize) -> String {
    let shape = if rank == 0 { String::new() } else { format!("({})", vec![":"; rank].join(",")) };
    format!(
        "  subroutine sizeof{rank}(x, size, ierror)
    class(*), intent(in) :: x{shape}
    integer, intent(out) :: size
    integer, optional, intent(out) :: ierror
    size = storage_size(x) / 8
    if (present(ierror)) ierror = MPI_SUCCESS
  end subroutine
"
    )
}

fn for_each_handle(text: &str) -> String {
    HANDLES.iter().map(|kind| text.replace("KIND", kind)).collect()
}

const ERROR_HANDLER: &str = "    subroutine MPI_KIND_errhandler_function(handle, error_code)
      import
      type(MPI_KIND) :: handle
      integer :: error_code
    end subroutine
";

const ATTRIBUTE_CALLBACKS: &str =
    "    subroutine MPI_NAME_copy_attr_function(old, keyval, extra_state, value_in, value_out, flag, ierror)
      import
      type(MPI_KIND) :: old
      integer :: keyval, ierror
      integer(MPI_ADDRESS_KIND) :: extra_state, value_in, value_out
      logical :: flag
    end subroutine
    subroutine MPI_NAME_delete_attr_function(handle, keyval, attribute_val, extra_state, ierror)
      import
      type(MPI_KIND) :: handle
      integer :: keyval, ierror
      integer(MPI_ADDRESS_KIND) :: attribute_val, extra_state
    end subroutine
";

const COUNTED_CALLBACKS: &str = "    subroutine MPI_User_function@(invec, inoutvec, len, datatype)
      import
      type(c_ptr), value :: invec, inoutvec
      NUMBER :: len
      type(MPI_Datatype) :: datatype
    end subroutine
    subroutine MPI_Datarep_conversion_function@(userbuf, datatype, count, filebuf, position, extra_state, ierror)
      import
      type(c_ptr), value :: userbuf, filebuf
      type(MPI_Datatype) :: datatype
      NUMBER :: count
      integer(MPI_OFFSET_KIND) :: position
      integer(MPI_ADDRESS_KIND) :: extra_state
      integer :: ierror
    end subroutine
";

/// The abstract interfaces that come in several forms.
fn callbacks() -> String {
    let handlers =
        ["Comm", "File", "Session", "Win"].map(|kind| ERROR_HANDLER.replace("KIND", kind));
    let attributes =
        [("Comm", "Comm"), ("Type", "Datatype"), ("Win", "Win")].map(|(name, kind)| {
            ATTRIBUTE_CALLBACKS
                .replace("NAME", name)
                .replace("(MPI_KIND)", &format!("(MPI_{kind})"))
        });
    let counted = [("", "int"), ("_c", "Count")].map(|(suffix, base)| {
        COUNTED_CALLBACKS.replace('@', suffix).replace("NUMBER", number_type(base))
    });
    [&handlers[..], &attributes, &counted].concat().concat()
}

type Named = (String, i64);

fn value(constant: &Constant) -> i64 {
    let parsed = match constant.standard.strip_prefix("0x") {
        Some(digits) => i64::from_str_radix(digits, 16),
        None => constant.standard.parse(),
    };
    parsed.unwrap_or_else(|_| panic!("constants.txt: {} is no number", constant.name))
}

/// The constants that are integers in every binding.
fn numbers() -> Vec<Named> {
    let in_fortran = |constant: Constant| match (constant.kind, constant.name) {
        ("int", "F_STATUS_SIZE") => Some(("MPI_STATUS_SIZE".into(), value(&constant))),
        ("int", name) if name.starts_with("F_") => Some((c_name(&name[2..]), value(&constant) + 1)),
        ("int", name) if name.starts_with("T_") => None,
        // C's lengths include a terminator.
        ("int", name) if name.starts_with("MAX_") => Some((c_name(name), value(&constant) - 1)),
        ("int" | "error" | "Offset", name) => Some((c_name(name), value(&constant))),
        _ => None,
    };
    let kinds = [("INTEGER", 4), ("ADDRESS", 8), ("COUNT", 8), ("OFFSET", 8)];
    let kinds = kinds.map(|(name, bytes)| (format!("MPI_{name}_KIND"), bytes));
    // Old programs compare with these, which no type has.
    let combiners = [("HVECTOR", 5), ("HINDEXED", 8), ("STRUCT", 11)];
    let combiners = combiners.map(|(name, value)| (format!("MPI_COMBINER_{name}_INTEGER"), value));
    constants().into_iter().filter_map(in_fortran).chain(kinds).chain(combiners).collect()
}

/// Each predefined handle, with its kind.
fn handles() -> impl Iterator<Item = (&'static str, Named)> {
    let handles = constants().into_iter().filter(|constant| HANDLES.contains(&constant.kind));
    let markers = MARKERS.map(|(name, value)| ("Datatype", (c_name(name), value.into())));
    handles.map(|constant| (constant.kind, (constant.c_name(), value(&constant)))).chain(markers)
}

/// In a form that is both fixed and free. The kind is explicit, so that a flag which widens
/// default integers leaves these as the library takes them.
fn integer_parameters(all: Vec<Named>) -> String {
    let declare = |(name, value): Named| {
        let kind = if name == "MPI_DISPLACEMENT_CURRENT" { 8 } else { 4 };
        format!("      INTEGER({kind}), PARAMETER :: {name} = {value}\n")
    };
    all.into_iter().map(declare).collect()
}

fn typed_handles() -> String {
    let declare = |(kind, (name, value))| {
        format!("  type(MPI_{kind}), parameter :: {name} = MPI_{kind}({value})\n")
    };
    handles().map(declare).collect()
}

/// An interface block for each generic name, which leads to the form with `BIND(C)` if `is_gnu`.
fn interfaces(binding: Binding, is_gnu: bool) -> String {
    let mut outside_generics = Vec::new();
    let mut generics: Vec<(String, Vec<Specific>)> = Vec::new();
    for procedure in procedures().iter().filter(|procedure| procedure.is_in(binding)) {
        let mut name = procedure.function.c_name();
        // Procedure arguments do not tell a generic's members apart, so these keep their `_c`.
        if procedure.is_large() && !procedure.has(Role::Callback) {
            name.truncate(name.len() - "_c".len());
        }
        let mut specifics = vec![Specific::new(procedure, binding, binding)];
        if binding == Binding::Integers && procedure.has(Role::BasePointer) {
            let with_pointer = Specific::new(procedure, binding, Binding::F08);
            specifics.push(Specific { name: format!("{name}_cptr"), ..with_pointer });
        }
        if let Some(name) = procedure.bound_to_c().filter(|_| is_gnu) {
            // A profiler's source still names the standard's procedure.
            outside_generics.push(Specific::new(procedure, binding, binding));
            specifics[0] =
                Specific { name, suffix: " bind(C)", ..Specific::new(procedure, binding, binding) };
        }
        match generics.iter_mut().find(|(other, _)| *other == name) {
            // MPI_COUNT_KIND is MPI_ADDRESS_KIND, so some large forms are no different.
            Some((_, members)) if members[0].has_kinds_of(&specifics[0]) => {}
            Some((_, members)) => members.extend(specifics),
            None => generics.push((name, specifics)),
        }
    }
    let mut text = String::new();
    for prefix in ["", "P"] {
        for (name, members) in &generics {
            let is_generic = binding == Binding::F08 || members.len() > 1;
            let name = if is_generic { format!(" {prefix}{name}") } else { String::new() };
            let bodies: String = members.iter().map(|member| member.body(prefix)).collect();
            let _ = write!(text, "  interface{name}\n{bodies}  end interface\n");
        }
        for specific in &outside_generics {
            let _ = write!(text, "  interface\n{}  end interface\n", specific.body(prefix));
        }
    }
    text
}

/// One interface body.
struct Specific {
    name: String,
    /// Its type, if it is a function.
    result: Option<&'static str>,
    dummies: Vec<&'static str>,
    suffix: &'static str,
    declarations: String,
}

impl Specific {
    /// A returned address has the type that it has in the binding `pointers`.
    fn new(procedure: &Procedure, binding: Binding, pointers: Binding) -> Self {
        let (mut dummies, mut declarations) = (Vec::new(), String::new());
        for argument in procedure.dummies() {
            let binding = if argument.role == Role::BasePointer { pointers } else { binding };
            dummies.push(argument.name());
            declarations += &declaration(procedure, argument, binding);
        }
        if procedure.has_ierror() {
            let attributes = if binding == Binding::F08 { ", optional, intent(out)" } else { "" };
            dummies.push("ierror");
            let _ = writeln!(declarations, "      integer{attributes} :: ierror");
        }
        let result = procedure.function.returns.map(number_type);
        Self { name: procedure.specific(binding), result, dummies, suffix: "", declarations }
    }

    fn has_kinds_of(&self, other: &Self) -> bool {
        let kinds = |it: &Self| it.declarations.replace("COUNT_KIND", "ADDRESS_KIND");
        kinds(self) == kinds(other)
    }

    fn body(&self, prefix: &str) -> String {
        let name = format!("{prefix}{}", self.name);
        let unit = if self.result.is_some() { "function" } else { "subroutine" };
        // A line has at most 132 characters.
        let dummies: Vec<_> = self.dummies.chunks(3).map(|line| line.join(", ")).collect();
        let dummies = dummies.join(", &\n        ");
        let result = self.result.map_or(String::new(), |kind| format!("      {kind} :: {name}\n"));
        let Self { declarations, suffix, .. } = self;
        format!(
            "    {unit} {name}({dummies}){suffix}\n      import\n{declarations}{result}    end {unit}\n"
        )
    }
}

fn number_type(base: &str) -> &'static str {
    match base {
        "Aint" => "integer(MPI_ADDRESS_KIND)",
        "Count" => "integer(MPI_COUNT_KIND)",
        "Offset" => "integer(MPI_OFFSET_KIND)",
        "double" => "real(8)",
        _ => "integer",
    }
}

fn declaration(procedure: &Procedure, argument: &Argument, binding: Binding) -> String {
    let (name, parameter, is_f08) = (argument.name(), &argument.parameter, binding == Binding::F08);
    let shape = if parameter.is_array() { "(*)" } else { "" };
    let has_status_type = parameter.base == "F08_status" || is_f08 && parameter.base == "Status";
    let (kind, shape) = match argument.role {
        Role::Callback if is_f08 => {
            return format!("      procedure({}) :: {name}\n", c_name(parameter.base));
        }
        Role::Callback => return format!("      external :: {name}\n"),
        Role::Choice | Role::DetachedBuffer if !is_f08 => {
            // Each compiler takes the others' directives for comments.
            return format!(
                "      type(*) :: {name}(*)\n!GCC$ ATTRIBUTES NO_ARG_CHECK :: {name}\n\
                 !DEC$ ATTRIBUTES NO_ARG_CHECK :: {name}\n!DIR$ IGNORE_TKR {name}\n"
            );
        }
        Role::Choice if procedure.is_asynchronous() => ("type(*), asynchronous, target", "(..)"),
        Role::Choice => ("type(*)", "(..)"),
        Role::BasePointer | Role::DetachedBuffer if is_f08 => ("type(c_ptr)", ""),
        Role::Word if has_narrow_words(&procedure.function) => ("integer", ""),
        Role::BasePointer | Role::Word => (number_type("Aint"), ""),
        Role::Handle if is_f08 => (&*format!("type(MPI_{})", parameter.base), shape),
        Role::Status if has_status_type => ("type(MPI_Status)", ""),
        Role::Statuses if has_status_type => ("type(MPI_Status)", "(*)"),
        Role::Status => ("integer", "(MPI_STATUS_SIZE)"),
        Role::Statuses => ("integer", "(MPI_STATUS_SIZE, *)"),
        Role::Logical => ("logical", shape),
        Role::Number if name == "ranges" => ("integer", "(3, *)"),
        Role::Number => (number_type(parameter.base), shape),
        Role::Weights => ("integer", "(*)"),
        Role::Text => ("character(*)", ""),
        Role::Commands | Role::Argv => ("character(*)", "(*)"),
        Role::Argvs => ("character(*)", "(count, *)"),
        _ => ("integer", shape),
    };
    // The program may change what `location` names, through the address that it gets.
    let is_input = argument.is_input() && name != "location";
    format!("      {kind}{} :: {name}{shape}\n", if is_input { ", intent(in)" } else { "" })
}
