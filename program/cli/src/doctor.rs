//! `twill doctor`: inspects this node, each of several hosts, or a program.

mod loader;
mod program;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use twill_launcher::remote::{NoReply, Query, Stderr, frame::Greeting, reply};
use twill_report::{Destinations, Diagnosis, Format, Node, Stored};

use crate::{hosts::Hosts, report, units};

#[derive(clap::Args)]
pub struct Options {
    /// A program, library or Python extension, to be told whether it will run on Twill
    #[arg(value_name = "PROGRAM", conflicts_with_all = ["hosts", "hostfile", "json", "html"])]
    program: Option<PathBuf>,
    #[command(flatten)]
    hosts: Hosts,
    /// How long to wait for each host
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = units::span("1s", "30d"))]
    timeout: Duration,
    /// Write everything about every node as JSON to FILE, or to standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    json: Option<PathBuf>,
    /// Write the same as one page to FILE
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Reply to another `twill doctor` for this node.
    #[arg(long, hide = true)]
    reply: bool,
}

pub fn main(options: &Options) -> ExitCode {
    inspect(options).unwrap_or_else(report::could_not_run)
}

fn inspect(options: &Options) -> Result<ExitCode> {
    if options.reply {
        reply(&serde_json::to_string(&Node::inspect())?)?;
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(path) = &options.program {
        return program::inspect(path);
    }
    let names = options.hosts.names()?;
    let named = [(Format::Json, &options.json), (Format::Html, &options.html)];
    let files = Destinations::new(&named, options.hosts.hostfile.as_slice())?;
    let nodes = if names.is_empty() { vec![Node::inspect()] } else { query(&names, options)? };
    let diagnosis = Diagnosis::new(nodes);
    let status = if diagnosis.has_no_errors() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    let diagnosis = Stored::Diagnosis(diagnosis);
    report::print(&diagnosis.to_table(), &files)?;
    files.write_with(|format| diagnosis.render(format))?;
    Ok(status)
}

fn query(names: &[String], options: &Options) -> Result<Vec<Node>> {
    let shell = options.hosts.shell()?;
    let commands = names.iter().map(|name| shell.command(name, &["doctor", "--reply"]));
    // The replies are JSON, so that a host with another version of Twill is reported as such.
    let query = Query {
        timeout: options.timeout,
        greeting: Greeting::AnyVersion,
        stderr: Stderr::Captured,
    };
    let replies = query.run(commands.collect::<Result<_>>()?)?;
    let node = |(name, json): (&String, Result<String>)| match json
        .and_then(|json| serde_json::from_str(&json).context("its reply is damaged"))
    {
        Ok(node) => Node { host: name.clone(), ..node },
        Err(error) => {
            let hint = if error.is::<NoReply>() { " (--timeout waits longer)" } else { "" };
            Node::unreachable(name, &format!("{error:#}{hint}"))
        }
    };
    Ok(names.iter().zip(replies).map(node).collect())
}
