//! Damaged requests to the PMI server.

use std::{ffi::OsString, time::Instant};

use twill_bootstrap::{
    Command,
    pmi::wire::{Lines, encode},
};
use twill_fuzz::{Rng, cases, mutate, mutate_text};
use twill_transport::{JobKey, settings::Settings};

use crate::{Action, Coordinator, Input, Machine, Order, Plan, ProcessId, Program, Report, Slots};

const REQUESTS: [&str; 14] = [
    "cmd=init pmi_version=1 pmi_subversion=1",
    "cmd=get_maxes",
    "cmd=get_appnum",
    "cmd=get_my_kvsname",
    "cmd=get_universe_size",
    "cmd=put kvsname=a key=address-1 value=tw_AQID",
    "cmd=barrier_in",
    "cmd=get kvsname=a key=address-1",
    "cmd=publish_name service=tw_YQ port=tw_Yg",
    "cmd=lookup_name service=tw_YQ",
    "cmd=unpublish_name service=a",
    "cmd=twill_lost",
    "cmd=abort exitcode=3 reason=tw_Yg",
    "cmd=finalize",
];

fn spawn_request(rng: &mut Rng) -> String {
    let hints = [("host", "c:2,a"), ("wdir", "d"), ("env", "A=1\nB=2")];
    let hints = hints.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
    let command = Command { program: "p".into(), arguments: vec!["x".into()], count: 2, hints };
    let mut request = postcard::to_stdvec(&(OsString::from("/"), vec![command], "port")).unwrap();
    mutate(rng, &mut request);
    format!("cmd=twill_spawn request={}", encode(&request))
}

/// A coordinator does no I/O, so no host is contacted and nothing is started.
#[test]
fn the_server_answers_or_ends_the_job() {
    let names = tempfile::tempdir().unwrap();
    let settings = Settings::from_vars([("TWILL_NAME_DIR", names.path())]).unwrap();
    cases(1000, |rng| {
        let plan = Plan { hosts: Slots::parse_list("a").unwrap(), ..Plan::default() };
        let (mut job, now) = (Coordinator::new(plan, JobKey([0; 16]), &settings), Instant::now());
        let program = Program { launch: Default::default(), count: 2, hosts: Vec::new() };
        job.launch(vec![program], |_| Input::Nothing).unwrap();
        let (mut lines, mut hosts, mut refused) = (Lines::default(), Vec::new(), false);
        for _ in 0..12 {
            while let Some(action) = job.next_action() {
                match action {
                    Action::Connect(host, kernel) => {
                        hosts.push(host);
                        job.report(
                            host,
                            Report::Ready(Machine { kernel, ..Machine::default() }),
                            now,
                        );
                    }
                    Action::Order(_, Order::Reply(_, reply)) => {
                        assert!(reply.starts_with("cmd=") && !reply.contains('\n'), "{reply:?}");
                    }
                    Action::Print(message) => refused |= message.contains("no PMI request"),
                    Action::Order(..) | Action::Broadcast(_) => {}
                }
            }
            let request = rng.choice(REQUESTS).unwrap();
            let request = match rng.u8(..8) {
                0 => spawn_request(rng).into(),
                1 | 2 => mutate_text(rng, request),
                _ => request.into(),
            };
            let id = ProcessId { world: 0, rank: rng.u32(..2) };
            for line in lines.feed(&[&request[..], b"\n"].concat()).unwrap() {
                job.report(0, Report::Request(id, line.0), now);
            }
        }
        while let Some(action) = job.next_action() {
            hosts.extend(if let Action::Connect(host, _) = action { Some(host) } else { None });
        }
        hosts.into_iter().for_each(|host| job.host_lost(host, "gone", now));
        assert!(job.outcome().is_some());
        refused
    });
}
