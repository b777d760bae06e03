//! Makes the library's Fortran procedures. Each converts its arguments with the library's
//! `src/fortran` and calls the `MPI_` function, so that a profiler in C sees Fortran's calls too.

use std::fmt::Write;

use super::{Argument, Binding, Procedure, Role, argument::has_narrow_words, procedures};
use crate::{
    Function,
    rust::{owner, rust_type},
};

/// The Rust source of every procedure.
pub fn fortran_entry_source() -> String {
    let mut source = String::new();
    for procedure in procedures() {
        source += &body(&procedure);
        for binding in [Binding::Integers, Binding::F08] {
            if procedure.is_in(binding) {
                source += &entry_point(&procedure, binding);
            }
        }
        if let Some(name) = procedure.bound_to_c() {
            source += &["", "p"].map(|prefix| forwarder(&procedure, prefix, &name)).concat();
        }
    }
    source
}

/// The form with `BIND(C)`. It calls the standard's procedure by its symbol, which a profiler may have.
fn forwarder(procedure: &Procedure, prefix: &str, name: &str) -> String {
    let buffers = procedure.dummies().filter(|it| it.role == Role::Choice).map(variable);
    let convert = |it| {
        format!(
            "let mut space = MaybeUninit::uninit(); let {it} = Descriptor::from_c({it}, &mut space);"
        )
    };
    format!(
        "#[unsafe(no_mangle)] unsafe extern \"C-unwind\" fn {prefix}{}({parameters}) {{
            unsafe extern \"C-unwind\" {{ fn {prefix}{target}_({parameters}); }}
            {} {prefix}{target}_({})
        }}\n",
        name.to_lowercase(),
        buffers.map(convert).collect::<String>(),
        parameters(procedure, "ierror,", false),
        parameters = parameters(procedure, "ierror: *mut i32,", true),
        target = procedure.specific(Binding::F08).to_lowercase(),
    )
}

/// One argument's part in a call of the C function.
#[derive(Default)]
struct Conversion {
    before: String,
    passed: String,
    after: String,
}

impl Conversion {
    fn passing(passed: String) -> Self {
        Self { passed, ..Self::default() }
    }

    /// Through a temporary that is passed by its `as_mut_ptr`.
    fn through(name: &str, temporary: &str) -> Self {
        let before = format!("let mut {name} = {temporary};");
        Self { before, ..Self::passing(format!("{name}.as_mut_ptr().cast()")) }
    }

    /// The same, for a temporary that is then copied back.
    fn through_and_back(name: &str, temporary: &str) -> Self {
        Self { after: format!("{name}.write_back();"), ..Self::through(name, temporary) }
    }
}

/// The argument's name in Rust.
fn variable(argument: &Argument) -> String {
    format!("r#{}", argument.parameter.name())
}

fn convert(procedure: &Procedure, argument: &Argument) -> Conversion {
    let (it, parameter) = (variable(argument), &argument.parameter);
    let length = format!("{}_length", parameter.name());
    let pass = |text: String| Conversion::passing(text);
    let at_root = "is_root(*root.cast(), *comm.cast())";
    match (argument.role, parameter.depth()) {
        (Role::Absent, 0) => pass("0".into()),
        (Role::Absent, _) => pass("std::ptr::null_mut()".into()),
        (Role::Number | Role::Logical | Role::Handle, 0) => pass(format!("*{it}.cast()")),
        (Role::Handle, _) => convert_handles(procedure, argument),
        (Role::Narrow, 0) => pass(format!("(*{it}.cast::<i32>()).into()")),
        (Role::Narrow, _) if parameter.is_array() => {
            Conversion::through(&it, &format!("widened({it}, *count.cast())"))
        }
        (Role::Narrow, _) => Conversion::through_and_back(&it, &format!("Narrow::new({it})")),
        (Role::Index, _) => Conversion {
            before: format!("*{it}.cast() = ABI.UNDEFINED;"),
            after: format!("count_from_one({it}, 1);"),
            passed: format!("{it}.cast()"),
        },
        (Role::Indices, _) => Conversion {
            before: "*outcount.cast() = ABI.UNDEFINED;".into(),
            after: format!("count_from_one({it}, *outcount.cast());"),
            passed: format!("{it}.cast()"),
        },
        (Role::Weights, _) => pass(format!("sentinel::weights({it}).cast()")),
        (Role::ErrorCodes, _) => pass(format!("sentinel::error_codes({it}).cast()")),
        (Role::Status | Role::Statuses, _) => pass(format!("sentinel::status({it}).cast()")),
        (Role::Choice, _) if procedure.function.chapter == "buffered" => {
            pass(format!("sentinel::attached({it})"))
        }
        (Role::Choice, _) => pass(format!("sentinel::buffer({it})")),
        (Role::DetachedBuffer, _) => {
            Conversion::through_and_back(&it, &format!("Detached::new({it})"))
        }
        (Role::Text, _) if argument.is_input() => {
            // Leading blanks count only in an object's name (MPI 4.1 section 7.8).
            let text = if procedure.function.chapter == "names" { "name" } else { "trimmed" };
            Conversion::through(&it, &format!("text::{text}({it}, {length})"))
        }
        (Role::Text, _) => {
            let mut text =
                Conversion::through_and_back(&it, &format!("text::Output::new({it}, {length})"));
            if procedure.has(Role::TextLength) {
                let _ = write!(text.after, "{it}.limit(resultlen);");
            }
            text
        }
        (Role::TextCapacity, _) => {
            Conversion::through_and_back(&it, &format!("text::Capacity::new({it})"))
        }
        (Role::Argv, _) => {
            Conversion::through(&it, &format!("text::argv({it}, {length}, {at_root})"))
        }
        (Role::Commands, _) => Conversion::through(
            &it,
            &format!(
                "text::commands({it}, {length}, if {at_root} {{ *count.cast() }} else {{ 0 }})"
            ),
        ),
        (Role::Argvs, _) => Conversion::through(
            &it,
            &format!("text::argvs({it}, {length}, if {at_root} {{ *count.cast() }} else {{ 0 }})"),
        ),
        _ => pass(format!("{it}.cast()")),
    }
}

/// C's handles may be wider than Fortran's, so those behind a pointer are copied.
fn convert_handles(procedure: &Procedure, argument: &Argument) -> Conversion {
    let (it, name) = (variable(argument), argument.name());
    let Function { chapter, row_name, parameters, .. } = &procedure.function;
    if !argument.parameter.is_array() {
        let ends = ["_free", "_commit", "_disconnect", "_close", "_finalize"];
        let is_read = *chapter == "completion"
            || ["Start", "Cancel"].contains(row_name)
            || (name == "message" && row_name.ends_with("recv"))
            || ends.iter().any(|end| row_name.ends_with(end));
        let constructor = if is_read { "read" } else { "unread" };
        return Conversion::through_and_back(&it, &format!("WideHandle::{constructor}({it})"));
    }
    let len = match (name, *chapter) {
        ("sendtypes", "neighbourhoods") => "degrees(*comm.cast()).1",
        ("recvtypes", "neighbourhoods") => "degrees(*comm.cast()).0",
        ("sendtypes", _) => "if sentinel::is_in_place(sendbuf) { 0 } else { peers(*comm.cast()) }",
        ("recvtypes", _) => "peers(*comm.cast())",
        ("array_of_info", _) => {
            "if is_root(*root.cast(), *comm.cast()) { *count.cast::<i32>() as i64 } else { 0 }"
        }
        ("array_of_datatypes", _) => &count_of(procedure, "max_datatypes"),
        _ => &count_of(procedure, parameters[0].name()),
    };
    let constructor = if name == "array_of_datatypes" { "unread" } else { "read" };
    Conversion::through_and_back(&it, &format!("WideHandles::{constructor}({it}, {len})"))
}

fn count_of(procedure: &Procedure, name: &str) -> String {
    let count = procedure.arguments.iter().find(|argument| argument.name() == name);
    let count = count.expect("an array of handles has a count");
    format!("*{}.cast::<{}>() as i64", variable(count), rust_type(count.parameter.base, 0))
}

/// The procedure's parameters in Rust: its arguments, then `more`, then the hidden lengths.
/// Compilers pass those as 4 or 8 bytes.
fn parameters(procedure: &Procedure, more: &str, typed: bool) -> String {
    let (pointer, length) = if typed { (": *mut c_void", ": u32") } else { ("", "") };
    let arguments = procedure.dummies().map(|it| format!("{}{pointer},", variable(it)));
    let texts = procedure.dummies().filter(|it| it.has_length());
    let lengths = texts.map(|it| format!("{}_length{length},", it.parameter.name()));
    arguments.chain([more.to_owned()]).chain(lengths).collect()
}

/// The handle whose error handler gets an error that arises outside the C function.
fn error_owner(function: &Function) -> String {
    let file = function.parameters.iter().find(|it| (it.base, it.depth()) == ("File", 0));
    let owner = file.map_or_else(|| owner(function), |it| format!("r#{}", it.name()));
    if owner.starts_with("r#") { format!("*{owner}.cast()") } else { owner }
}

/// What both bindings run, with plain addresses for buffers.
fn body(procedure: &Procedure) -> String {
    let function = &procedure.function;
    let (name, returns) = (function.c_name(), rust_type(function.returns.unwrap_or("int"), 0));
    let conversions: Vec<_> = procedure.arguments.iter().map(|it| convert(procedure, it)).collect();
    let all = |part: fn(&Conversion) -> &str, separator| {
        conversions.iter().map(part).collect::<Vec<_>>().join(separator)
    };
    let (before, after) = (all(|it| &it.before, ""), all(|it| &it.after, ""));
    let passed = all(|it| &it.passed, ", ");
    let call = match function.target {
        // An attribute remembers its language, and so does a key.
        target if function.chapter == "attributes" && procedure.has(Role::Word) => {
            let width = if has_narrow_words(function) { "Int" } else { "Count" };
            let owner = error_owner(function);
            format!(
                "guard({name:?}, {owner}, &mut || attributes::{target}(Width::{width}, {passed}))"
            )
        }
        // The callbacks of these take their arguments by reference.
        _ if procedure.has(Role::Word) => {
            format!("callbacks::{}({name}, {passed})", function.row_name.to_lowercase())
        }
        _ => format!("{name}({passed})"),
    };
    let types = function.parameters.iter().map(|it| match (it.depth(), rust_type(it.base, 0)) {
        (0, "Handle") => "_: Handle,".to_owned(),
        (0, number) => format!("_: {number},"),
        _ => "_: *mut c_void,".to_owned(),
    });
    format!(
        "unsafe extern \"C-unwind\" {{ fn {name}({}) -> {returns}; }}
        #[inline({})] unsafe fn {}({}) -> {returns} {{
            {before} let result = {call}; {after} result
        }}\n",
        types.collect::<String>(),
        if function.hot || function.fast { "always" } else { "never" },
        name.to_lowercase(),
        parameters(procedure, "", true),
    )
}

fn entry_point(procedure: &Procedure, binding: Binding) -> String {
    let function = &procedure.function;
    let mut call =
        format!("{}({})", function.c_name().to_lowercase(), parameters(procedure, "", false));
    if binding == Binding::F08 && procedure.has(Role::Choice) {
        call = with_descriptors(procedure, &call);
    } else if binding == Binding::Integers && procedure.has(Role::DetachedBuffer) {
        call = format!("{{ let buffer_addr = std::ptr::null_mut(); {call} }}");
    }
    let (ierror, returns, body) = match function.returns {
        Some(kind) => ("", rust_type(kind, 0), call),
        None if procedure.has_ierror() => {
            ("ierror: *mut i32,", "()", format!("set_ierror(ierror, {call})"))
        }
        None => ("", "()", format!("{call};")),
    };
    format!(
        "#[unsafe(no_mangle)] unsafe extern \"C-unwind\" fn {}({}) -> {returns} {{ {body} }}\n",
        procedure.symbol(binding),
        parameters(procedure, ierror, true),
    )
}

/// Makes `call` with the addresses in the buffers' descriptors, or else out of line with sections.
fn with_descriptors(procedure: &Procedure, call: &str) -> String {
    let function = &procedure.function;
    let (mut contiguous, mut sections) = (Vec::new(), String::new());
    for (index, buffer) in procedure.arguments.iter().enumerate() {
        if buffer.role == Role::Choice {
            contiguous.push(format!(
                "let Some({0}) = Descriptor::new({0}).contiguous()",
                variable(buffer)
            ));
            sections += &section(procedure, buffer, &procedure.arguments[index + 1..]);
        }
    }
    let request = procedure.request().map_or("std::ptr::null_mut()".into(), variable);
    format!(
        "if {} {{ {call} }} else {{
            #[cold] #[inline(never)] unsafe fn with_sections({}) -> i32 {{
                Sections::around({:?}, {}, {request}, &mut |sections| {{ {sections} Ok({call}) }})
            }}
            with_sections({})
        }}",
        contiguous.join(" && "),
        parameters(procedure, "", true),
        function.c_name(),
        error_owner(function),
        parameters(procedure, "", false),
    )
}

/// The statement that turns the descriptor of `buffer` into arguments for the C function.
fn section(procedure: &Procedure, buffer: &Argument, following: &[Argument]) -> String {
    let Function { chapter, row_name, .. } = &procedure.function;
    let (it, name) = (variable(buffer), buffer.name());
    let is_transfer = ["point_to_point", "probes", "buffered", "one_sided"].contains(chapter)
        || row_name.starts_with("File_")
        || *row_name == "Bcast";
    match following {
        [count, datatype, ..]
            if is_transfer
                && datatype.parameter.base == "Datatype"
                && count.role == Role::Number =>
        {
            let items = count_of(procedure, count.name());
            let (count, datatype) = (variable(count), variable(datatype));
            format!(
                "let [{it}, {count}, {datatype}] = sections.describe({it}, {name:?}, {items}, *{datatype}.cast())?;"
            )
        }
        _ if ["collectives", "reductions", "neighbourhoods", "packing"].contains(chapter) => {
            format!("let {it} = sections.stage({it}, {})?;", !buffer.is_input())
        }
        _ if ["buffered", "partitioned", "windows"].contains(chapter) => {
            format!("let {it} = section::contiguous({it}, {name:?})?;")
        }
        // One item, or only an address.
        _ => format!("let {it} = Descriptor::new({it}).base();"),
    }
}
