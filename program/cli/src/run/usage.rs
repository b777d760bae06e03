//! The launcher's command line, described for its help, its manual page and shell completion.
//!
//! Nothing is parsed with this: clap has neither `-np` nor programs that `:` separates.

use clap::{Arg, ArgAction, Command, ValueHint};

const NOTES: &str = "\
Every option takes one dash or two, as in -np 4. The options of Open MPI, MPICH and Intel MPI
work too, as launching.md in the manual lists. In a batch job, the hosts are the allocation's.
The exit status is that of the first rank to fail.";

/// Adds the launcher's options to `command`, which the user types as `typed`.
pub fn describe(command: Command, typed: &str) -> Command {
    let program = Arg::new("program")
        .value_name("PROGRAM")
        .help("What each rank runs, and its arguments")
        .num_args(1..)
        .trailing_var_arg(true)
        .value_hint(ValueHint::CommandWithArguments);
    command
        .about("Start a job (as twill run, mpiexec or mpirun)")
        .override_usage(format!(
            "{typed} [OPTION...] PROGRAM [ARG...] [: [OPTION...] PROGRAM [ARG...]]..."
        ))
        .version(env!("CARGO_PKG_VERSION"))
        .after_help(NOTES)
        .arg(program)
        .next_help_heading("For the program that follows")
        .args(for_one_program())
        .next_help_heading("For the whole job")
        .args(for_the_job())
}

fn for_one_program() -> Vec<Arg> {
    vec![
        option(
            "np",
            &["N"],
            "Run N ranks [default: one for each slot of the hosts or allocation, else 1]",
        )
        .short('n'),
        option("env", &["NAME", "VALUE"], "Set a variable"),
        option("wdir", &["DIR"], "The working directory").value_hint(ValueHint::DirPath),
        option("path", &["DIRS"], "Look for the program here before PATH")
            .value_hint(ValueHint::DirPath),
        option("host", &["HOSTS"], "Run on these hosts").value_hint(ValueHint::Hostname),
    ]
}

fn for_the_job() -> Vec<Arg> {
    vec![
        option("x", &["NAME[=VALUE]"], "Set a variable, or pass this one on").long(None).short('x'),
        option("genv", &["NAME", "VALUE"], "Set a variable"),
        option(
            "bind-to",
            &["WHAT"],
            "Bind each rank to this [default: an equal share of its node]",
        )
        .value_parser(["core", "l3cache", "numa", "socket", "none"]),
        option("map-by", &["WHAT"], "Map ranks by this [default: slot]")
            .value_parser(["slot", "core", "l3cache", "numa", "socket", "node"]),
        switch("show-bindings", "Print each rank's host, CPUs and NUMA domain"),
        switch("dry-run", "Print that, and start nothing"),
        option("hosts", &["HOSTS"], "The hosts and their slots, such as a,b:4")
            .value_hint(ValueHint::Hostname),
        option("hostfile", &["FILE"], "The same from a file, with lines such as b:4 or b slots=4")
            .value_hint(ValueHint::FilePath),
        option("ppn", &["N"], "N slots on every host"),
        option(
            "timeout",
            &["TIME"],
            "After this, such as 90 or 10min, report what each rank waits for and exit with 124",
        ),
        switch("check", "Compare the arguments of collectives, and list what is left at the end"),
        option("profile", &["FILE"], "Say where the time went, and write the profile to FILE")
            .value_hint(ValueHint::FilePath),
        option("timeline", &["FILE"], "Write the longest calls to FILE, for Perfetto")
            .value_hint(ValueHint::FilePath),
        switch("stats", "End with the profile's summary and all its counters"),
        switch("prepend-rank", "Start each line of output with its rank").short('l'),
        option(
            "rsh",
            &["COMMAND"],
            "How to reach other hosts [default: the scheduler's way, else ssh]",
        )
        .value_hint(ValueHint::CommandName),
        switch("show-transports", "Print the transport that each pair of nodes uses"),
        switch("fault-tolerant", "Continue when a rank dies, and notify the others"),
    ]
}

fn option(name: &'static str, values: &[&'static str], help: &'static str) -> Arg {
    let option = Arg::new(name).long(name).help(help).action(ArgAction::Append);
    option.value_names(values).value_hint(ValueHint::Other)
}

fn switch(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).help(help).action(ArgAction::SetTrue)
}

/// What `--help` prints.
pub fn help() -> String {
    describe(Command::new("run"), "twill run").render_help().to_string()
}

#[cfg(test)]
mod tests {
    use super::{
        super::{
            flags::{FLAGS, recognise},
            options::parse,
        },
        *,
    };

    fn spellings(option: &Arg) -> impl Iterator<Item = String> {
        let short = option.get_short().map(|letter| format!("-{letter}"));
        option.get_long().map(|name| format!("--{name}")).into_iter().chain(short)
    }

    #[test]
    fn every_option_is_described_here_or_in_the_manual() {
        let mut command = describe(Command::new("run"), "run");
        command.build();
        let described: Vec<_> = command.get_arguments().flat_map(spellings).collect();
        described.iter().for_each(|word| _ = recognise(word.as_ref()).unwrap());
        let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/launching.md");
        let manual = std::fs::read_to_string(manual).unwrap();
        let words = manual.split(['`', ' ']).chain(described.iter().map(String::as_str));
        let known: Vec<_> =
            words.filter_map(|it| it.strip_prefix("--").or(it.strip_prefix('-'))).collect();
        let missing: Vec<_> =
            FLAGS.iter().flat_map(|it| it.2).filter(|it| !known.contains(it)).collect();
        assert!(missing.is_empty(), "{missing:?}");
    }

    #[test]
    fn every_value_that_is_offered_is_accepted() {
        for option in for_the_job() {
            for value in option.get_possible_values() {
                let words = [&spellings(&option).next().unwrap(), value.get_name(), "program"];
                assert!(parse(&words.map(Into::into), Default::default()).is_ok(), "{words:?}");
            }
        }
    }
}
