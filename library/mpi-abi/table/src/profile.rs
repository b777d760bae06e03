//! What each entry point tells the profile.

use crate::{Function, Parameter, functions::Form};

/// `body`, between the beginning and the end of its record.
pub(crate) fn recorded(function: &Function, body: String) -> String {
    let Some(class) = class(function) else { return body };
    let (name, bytes) = (function.c_name(), bytes(function).unwrap_or("None".into()));
    format!(
        "static ROUTINE: Routine = Routine {{ name: {name:?}, class: Class::{class} }};
        if profiling::is_on() {{ profiling::enter(&ROUTINE, (|| unsafe {{ {bytes} }})()) }}
        let code = {{ {body} }};
        profiling::leave();
        code"
    )
}

fn class(function: &Function) -> Option<&'static str> {
    Some(match function.chapter {
        _ if function.returns.is_some() || function.variadic => return None,
        "lifetime" | "sessions" | "conversions" | "tools" => return None,
        "point_to_point" | "probes" | "buffered" | "partitioned" => "PointToPoint",
        "completion" | "requests" => "Completion",
        "collectives" | "reductions" | "neighbourhoods" => "Collective",
        "one_sided" | "windows" => "OneSided",
        "files" | "file_access" => "File",
        _ => "Other",
    })
}

/// An expression for the bytes that the call gives, or for a scatter takes. A receive's buffer says
/// little about its message, which is counted when it completes.
fn bytes(function: &Function) -> Option<String> {
    let name = function.row_name.to_lowercase();
    let has = |it: &str| function.parameters.iter().any(|p| p.name() == it);
    let is_receive = name.contains("recv") && !name.contains("sendrecv");
    let is_persistent = name.ends_with("_init") || matches!(function.form, Some(Form::Persistent));
    if is_receive || is_persistent || class(function) == Some("Other") {
        return None;
    }
    let side = |side: &str| {
        let is_count = |p: &&Parameter| p.name().starts_with(side) && p.name().contains("count");
        let at = function.parameters.iter().position(|p| is_count(&p))?;
        let datatype = function.parameters[at..].iter().find(|p| p.base == "Datatype")?;
        Some(length(&name, &function.parameters[at], datatype))
    };
    let is_in_place = |buffer| format!("r#{buffer} as isize == ABI.IN_PLACE");
    let mut unused = Vec::new();
    let bytes = match (has("recvtype") || has("recvtypes")) && function.form.is_some() {
        true if name.starts_with("scatter") => {
            unused.extend(["r#root < 0".into(), is_in_place("recvbuf")]);
            side("recv")?
        }
        true if name.ends_with("gatherv") => {
            unused.push(is_in_place("sendbuf"));
            side("send")?
        }
        true => format!(
            "if {} {{ {} }} else {{ {} }}",
            is_in_place("sendbuf"),
            side("recv")?,
            side("send")?
        ),
        false if has("result_count") => side("result")?,
        false => side("")?,
    };
    // Where these hold, the buffer's arguments may be anything.
    unused.extend(
        ["dest", "target_rank", "root"]
            .into_iter()
            .filter(|it| has(it))
            .map(|it| format!("r#{it} == ABI.PROC_NULL")),
    );
    unused.extend((has("root") && name != "bcast").then(|| "r#root == ABI.ROOT".into()));
    Some(unused.iter().map(|it| format!("if {it} {{ return None }} ")).collect::<String>() + &bytes)
}

fn length(function: &str, count: &Parameter, datatype: &Parameter) -> String {
    let which = match function {
        _ if function.starts_with("neighbor") => "Neighbours",
        "reduce_scatter" | "reduce_scatter_block" => "Members",
        _ => "Targets",
    };
    let peers = format!("profiling::peers(r#comm, Peers::{which})?");
    let (counts, types) = (count.name(), datatype.name());
    let each = match datatype.is_array() {
        true => format!("|at| profiling::handle_at(r#{types}, at)"),
        false => format!("|_| Some(r#{types})"),
    };
    if count.is_array() {
        format!("profiling::sum({peers}, r#{counts}, {each})")
    } else if function.ends_with("alltoall") || function == "reduce_scatter_block" {
        format!("profiling::bytes(r#{counts}, r#{types})?.checked_mul({peers} as u64)")
    } else {
        format!("profiling::bytes(r#{counts}, r#{types})")
    }
}
