//! Makes the library's constants and entry points.

use std::fmt::Write;

use crate::{
    Constant, Function, HANDLES, Parameter, constants, constants::MARKERS, functions,
    functions::Form, profile::recorded, unsupported_extensions,
};

/// The type `Abi`, with a field for each constant, its two values, and the error classes' names.
pub fn abi_source() -> String {
    let (mut fields, mut standard, mut mpich, mut classes) =
        <(String, String, String, String)>::default();
    for constant @ Constant { name, kind, meaning, .. } in &constants() {
        let (rust_type, before, after) = match *kind {
            "int" | "error" => ("i32", "", ""),
            kind if HANDLES.contains(&kind) => ("Handle", "Handle(", ")"),
            _ => ("isize", "", ""),
        };
        let name = format!("{}{name}", if name.starts_with(char::is_numeric) { "_" } else { "" });
        let in_mpich = constant.mpich.unwrap_or(constant.standard);
        let _ = writeln!(fields, "pub {name}: {rust_type},");
        let _ = writeln!(standard, "{name}: {before}{}{after},", constant.standard);
        let _ = writeln!(mpich, "{name}: {before}{in_mpich}{after},");
        if *kind == "error" {
            let _ = writeln!(classes, "(self.{name}, {:?}, {meaning:?}),", constant.c_name());
        }
    }
    let count = classes.lines().count();
    let marker = |(name, value)| format!("pub const {name}: Handle = Handle({value});\n");
    let markers = MARKERS.map(marker).concat();
    format!(
        "{markers}/// The values of MPI's constants in one ABI.
        #[allow(non_snake_case, dead_code)]
        #[repr(C)]
        pub struct Abi {{ {fields} }}
        impl Abi {{
            pub const STANDARD: Self = Self {{ {standard} }};
            pub const MPICH: Self = Self {{ {mpich} }};
            /// Each error class, with its name and meaning.
            pub fn error_classes(&self) -> [(i32, &'static str, &'static str); {count}] {{ [{classes}] }}
        }}"
    )
}

/// A `PMPI_` function for every function of the table, and for MPICH's that Twill lacks.
pub fn entry_source() -> String {
    let lacking = |name| {
        let body = format!("unsupported({name:?})");
        format!("#[unsafe(no_mangle)] extern \"C-unwind\" fn P{name}() -> i32 {{ {body} }}\n")
    };
    functions().iter().map(entry_point).chain(unsupported_extensions().map(lacking)).collect()
}

fn entry_point(function: &Function) -> String {
    let name = function.c_name();
    let declare = |p: &Parameter| format!("r#{}: {}", p.name(), rust_type(p.base, p.depth()));
    let mut parameters: Vec<_> = function.parameters.iter().map(declare).collect();
    // A first further argument is in the register of a declared one.
    parameters.extend(function.variadic.then(|| "further: usize".into()));
    let (owner, parameters) = (owner(function), parameters.join(", "));
    let target = function.target;
    let (returns, body) = match (function.returns, given_handler(function)) {
        // A handle is returned as wide as a pointer, which suits a caller of either ABI.
        (Some(kind), _) if HANDLES.contains(&kind) => ("usize", call(function, target)),
        (Some(kind), _) => (rust_type(kind, 0), call(function, target)),
        (None, Some(handler)) => (
            "i32",
            format!("guard_with_handler({name:?}, {handler}, &mut || {})", call(function, target)),
        ),
        (None, None) => {
            let guard = if function.hot { "guard_inline" } else { "guard" };
            let body = format!("{guard}({name:?}, {owner}, &mut || {})", call(function, target));
            ("i32", if function.fast { with_fast_path(function, &parameters, &body) } else { body })
        }
    };
    let body = recorded(function, body);
    format!(
        "#[unsafe(no_mangle)]\nunsafe extern \"C-unwind\" fn P{name}({parameters}) -> {returns} {{\n{body}\n}}\n"
    )
}

/// A body that tries the function's fast path, and then runs `general_path` out of line.
fn with_fast_path(function: &Function, parameters: &str, general_path: &str) -> String {
    let (name, owner) = (function.c_name(), owner(function));
    let arguments: Vec<_> = function.parameters.iter().map(|p| format!("r#{}", p.name())).collect();
    let (fast_path, arguments) = (function.row_name.to_lowercase(), arguments.join(", "));
    format!(
        "#[cold] #[inline(never)] unsafe fn general_path({parameters}) -> i32 {{ {general_path} }}
        fast_path({name:?}, {owner},
            #[inline(always)] move || unsafe {{ calls::fast_paths::{fast_path}({arguments}) }},
            move || unsafe {{ general_path({arguments}) }})"
    )
}

fn call(function: &Function, target: &str) -> String {
    let pass = |p: &Parameter| match function.returns {
        Some(_) => format!("r#{}", p.name()),
        None => format!("unsafe {{ FromC::from_c(r#{0}, {0:?}) }}?", p.name()),
    };
    let mut arguments: Vec<_> = function.parameters.iter().map(pass).collect();
    let form = function.form.map(|form| match form {
        Form::Blocking => ("Form::Blocking", 0),
        Form::Nonblocking => ("Form::Nonblocking", 1),
        Form::Persistent => ("Form::persistent", 2),
    });
    if let Some((form, count)) = form {
        let own = arguments.split_off(arguments.len() - count).join(", ");
        arguments.push(if count == 0 { form.to_owned() } else { format!("{form}({own})") });
    }
    let call = if target.ends_with(')') { target.to_owned() } else { format!("{target}(..)") };
    let width = if function.large { "Width::Count" } else { "Width::Int" };
    let call = call.replace("WIDTH", width).replace("..", &arguments.join(", "));
    format!("calls::{}::{call}", function.chapter)
}

/// The handle of the object whose error handler is called.
pub(crate) fn owner(function: &Function) -> String {
    let owns =
        |p: &&Parameter| p.depth() == 0 && ["File", "Win", "Comm", "Session"].contains(&p.base);
    match function.parameters.iter().find(owns) {
        Some(file) if file.base == "File" => format!("MpiFile::owner(r#{})", file.name()),
        _ if function.name.starts_with("File_") => "ABI.FILE_NULL".to_owned(),
        Some(parameter) => format!("r#{}", parameter.name()),
        None => "Handle::NONE".to_owned(),
    }
}

/// The error handler that a call is given for the object that it makes, with that object's kind.
fn given_handler(function: &Function) -> Option<String> {
    match &function.parameters[..] {
        [.., handler, made]
            if (handler.base, handler.depth(), made.depth()) == ("Errhandler", 0, 1) =>
        {
            Some(format!("(r#{}, Kind::{})", handler.name(), made.base))
        }
        _ => None,
    }
}

pub(crate) fn rust_type(base: &str, depth: usize) -> &'static str {
    match (base, depth) {
        ("int" | "Fint" | "T_cb_safety", 0) => "i32",
        ("Aint" | "Count" | "Offset", 0) => "i64",
        ("double", 0) => "f64",
        ("int" | "Fint", 1) => "*mut i32",
        ("Aint" | "Count" | "Offset", 1) => "*mut i64",
        ("char", 1) => "*mut c_char",
        ("Status", 1) => "*mut CStatus",
        (kind, 0) if HANDLES.contains(&kind) => "Handle",
        (kind, 1) if HANDLES.contains(&kind) => "*mut CHandle",
        _ => "*mut c_void",
    }
}
