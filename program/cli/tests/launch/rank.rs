//! The program that the tests' ranks run: this binary again.

use std::{collections::HashMap, env, io, os::fd::BorrowedFd, process};

use rustix::event::{PollFd, PollFlags, poll};
use twill_bootstrap::{Answer, Bootstrap, Command, Question, launcher_pid};

use crate::harness::{self, rank_command};

const PORT: &str = "a port; with=anything \u{e9}";

struct Rank {
    bootstrap: Box<dyn Bootstrap>,
    rank: u32,
    answers: HashMap<u64, Answer>,
    tickets: u64,
}

impl Rank {
    fn join() -> Self {
        let mut bootstrap = twill_bootstrap::join(twill_launcher::start_embedded).unwrap();
        let rank = bootstrap.job().identity.name.rank();
        let address = address(&*bootstrap, rank);
        bootstrap.publish(&address).unwrap();
        Self { bootstrap, rank, answers: HashMap::new(), tickets: 0 }
    }

    fn start(&mut self, question: Question) -> u64 {
        self.tickets += 1;
        self.bootstrap.ask(self.tickets, question);
        self.tickets
    }

    fn wait(&mut self, ticket: u64) -> Answer {
        while !self.answers.contains_key(&ticket) {
            match self.bootstrap.poll().unwrap() {
                Some((ticket, answer)) => assert!(self.answers.insert(ticket, answer).is_none()),
                None => self.wait_for_launcher(),
            }
        }
        self.answers[&ticket].clone()
    }

    fn wait_for_launcher(&self) {
        // SAFETY: the bootstrap keeps it open.
        let descriptor = unsafe { BorrowedFd::borrow_raw(self.bootstrap.descriptor().unwrap()) };
        let _ = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], None);
    }

    fn ask(&mut self, question: Question) -> Answer {
        let ticket = self.start(question);
        self.wait(ticket)
    }

    fn fence(&mut self) {
        assert_eq!(self.ask(Question::Fence), Answer::Done);
    }

    /// Gets every address. All but rank 0 are in a fence meanwhile, which must not delay the
    /// lookups.
    fn exchange(&mut self, label: &str) {
        let job = self.bootstrap.job().clone();
        let fence = (self.rank > 0).then(|| self.start(Question::Fence));
        let tickets: Vec<_> =
            (0..job.size).map(|peer| self.start(Question::Address(peer))).collect();
        for (peer, ticket) in (0..).zip(tickets) {
            assert_eq!(self.wait(ticket), Answer::Address(address(&*self.bootstrap, peer)));
        }
        let fence = fence.unwrap_or_else(|| self.start(Question::Fence));
        assert_eq!(self.wait(fence), Answer::Done);
        let (rank, node) = (self.rank, job.nodes.node_of(self.rank));
        println!("{label} {rank}/{} program {} node {node}", job.size, job.program);
    }

    fn spawn(&mut self, commands: Vec<Command>) -> Answer {
        self.ask(Question::Spawn { commands, parent_port: PORT.into() })
    }
}

/// An address of the largest size. Ranks agree on it only if they agree on the world and its key.
fn address(bootstrap: &dyn Bootstrap, rank: u32) -> Vec<u8> {
    let identity = bootstrap.job().identity;
    let world = identity.name.world().bits().to_le_bytes();
    let seed = [&rank.to_le_bytes()[..], &world, &identity.key.0, b"\0\n ;="].concat();
    seed.into_iter().cycle().take(480).collect()
}

fn command(words: Vec<String>, count: u32, hints: &[(&str, &str)]) -> Command {
    let mut words = words.into_iter().map(Into::into);
    let hints = hints.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    Command { program: words.next().unwrap(), arguments: words.collect(), count, hints }
}

/// Has the whole engine pass a large message between every pair of ranks.
fn exchange_messages() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    let (rank, size) = (world.rank(), world.size());
    let message = |from: u32| (0..50_000).map(|index| index ^ from).collect::<Vec<u32>>();
    for step in 0..size {
        let (to, from) = ((rank + step) % size, (rank + size - step) % size);
        let mut received = vec![0; 50_000];
        world.sendrecv(&message(rank), to, &mut received, from, 0)?;
        assert!(received == message(from));
    }
    println!("talked {rank} by {}", world.transport_to((rank + 1) % size)?);
    universe.finalize()
}

fn report_layout() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    world.barrier()?;
    let layout = world.layout();
    let (nodes, levels, ranks) = (layout.nodes(), layout.levels(), layout.ranks_on_my_node());
    println!("layout {nodes} nodes, {levels} levels, with {ranks:?}");
    universe.finalize()
}

#[test]
#[ignore = "not a test: the other tests run it as their ranks"]
fn main() {
    let Some(role) = env::args().find_map(|word| word.strip_prefix("role:").map(String::from))
    else {
        return;
    };
    let (role, detail) = role.split_once(':').unwrap_or((&role, ""));
    if role == "engine" {
        return exchange_messages().unwrap();
    }
    if role == "stuck" {
        // Its process is a fork, in which no harness would take the result.
        eprintln!("{:?}", crate::stuck::main(detail));
        process::exit(1);
    }
    if role == "layout" {
        return report_layout().unwrap();
    }
    let mut me = Rank::join();
    let first = me.rank == 0;
    let name = || detail.to_owned();
    match role {
        "exchange" => me.exchange("rank"),
        "child" => {
            assert_eq!(me.bootstrap.job().parent_port.as_deref(), Some(PORT));
            println!("in {} as {detail}", env::current_dir().unwrap().display());
            me.exchange("child");
        }
        "spawn" if first => {
            let missing = me.spawn(vec![command(vec!["no-such-program".into()], 2, &[])]);
            assert!(matches!(&missing, Answer::Refused(why) if why.contains("no-such-program")));
            let host: &[_] = if detail.is_empty() { &[] } else { &[("host", detail)] };
            let hints = [&[("wdir", "/")], host].concat();
            let both = [("child:a b", 2), ("child:c=d", 1)];
            let both = both.map(|(role, count)| command(rank_command(role), count, &hints));
            assert_eq!(me.spawn(both.into()), Answer::Done);
        }
        "spawn-one" => {
            let words = if detail.contains(':') { rank_command(detail) } else { vec![name()] };
            println!("answer {:?}", me.spawn(vec![command(words, 1, &[])]));
        }
        "spawn-on" => println!(
            "answer {:?}",
            me.spawn(vec![command(rank_command("child"), 1, &[("host", detail)])])
        ),
        "names" => {
            let publish = Question::PublishName { service: name(), port: PORT.into() };
            assert!(!first || me.ask(publish) == Answer::Done);
            me.fence();
            assert_eq!(me.ask(Question::LookupName(name())), Answer::Port(PORT.into()));
            me.fence();
            assert!(!first || me.ask(Question::UnpublishName(name())) == Answer::Done);
            me.fence();
            assert!(matches!(me.ask(Question::LookupName(name())), Answer::Refused(_)));
            println!("named {}", me.rank);
        }
        "publish" => {
            let answer = me.ask(Question::PublishName { service: name(), port: "here".into() });
            println!("published {answer:?} {}", process::id());
            io::stdin().lines().next();
        }
        "lookup" => println!("answer {:?}", me.ask(Question::LookupName(name()))),
        "subprocess" => {
            let wrapper = env::var("WRAPPER").unwrap_or(r#"exec "$0" "$@""#.into());
            let mut child = process::Command::new("bash");
            child.args(["-c", &wrapper]).args(rank_command("exchange"));
            print!("{}", harness::run(&mut child).succeeds().stdout);
        }
        "world-name" => println!("world {}", me.bootstrap.job().identity.name.world()),
        "launcher-pid" => println!("launcher {} {}", launcher_pid(), process::id()),
        "abort" if first => {
            me.bootstrap.abort(detail.parse().unwrap(), "the mesh is torn");
            process::exit(detail.parse().unwrap());
        }
        // Not in a fence: with one open, Open MPI 4's mpirun may deadlock after its ranks have died.
        "abort" => drop(me.wait(u64::MAX)),
        "quit" if first => process::exit(detail.parse().unwrap()),
        "hang" => {
            println!("pid {}", process::id());
            me.wait(u64::MAX);
        }
        "survive" => {
            assert!(me.bootstrap.watch_deaths().unwrap());
            me.fence();
            println!("agent {} {}", me.rank, launcher_pid());
            while me.bootstrap.next_notice().is_none() {
                me.wait_for_launcher();
                assert_eq!(me.bootstrap.poll().unwrap(), None);
            }
            // Its agent has not cached these yet.
            me.exchange("rank");
            println!("survived {}", me.rank);
        }
        "fail-late" => {
            me.bootstrap.finish().unwrap();
            if first {
                process::exit(9);
            }
            std::thread::sleep(std::time::Duration::from_millis(600));
            return println!("survived");
        }
        "spawn" | "quit" => {}
        _ => panic!("unknown role {role}"),
    }
    me.fence();
    me.bootstrap.finish().unwrap();
}
