//! Damaged replies to the PMI client.

use std::{io::Write, net::Shutdown, os::unix::net::UnixStream};

use twill_fuzz::{cases, mutate_text};

use super::{Client, mapping};
use crate::{Answer, Bootstrap, Job, NodeMap, Question, WorldIdentity};

const REPLIES: &str = "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0
cmd=my_kvsname rc=0 kvsname=twill-1
cmd=put_result rc=0
cmd=barrier_out rc=0
cmd=get_result rc=0 msg=success value=tw_AQID
cmd=lookup_result rc=0 port=tw_Yg
cmd=publish_result rc=-1 msg=refused reason=tw_Yg
";

#[test]
fn the_client_gives_answers_or_an_error() {
    let identity = WorldIdentity::from_bytes(&[7; 24]).unwrap().identity(0);
    let nodes = NodeMap::single();
    let job = Job { identity, size: 2, program: 0, universe_size: None, nodes, parent_port: None };
    let run_client = |replies: &[u8]| {
        let (socket, mut server) = UnixStream::pair().unwrap();
        server.write_all(&replies[..replies.len().min(32 << 10)]).unwrap();
        server.shutdown(Shutdown::Write).unwrap();
        let mut client = Client::attach(socket, job.clone()).ok()?;
        client.publish(b"address").ok()?;
        client.ask(0, Question::Address(1));
        client.ask(1, Question::LookupName("a".into()));
        client.ask(2, Question::PublishName { service: "a".into(), port: "b".into() });
        let answers = std::iter::from_fn(|| client.poll().ok().flatten());
        Some(answers.map(|(_, answer)| answer).collect::<Vec<_>>())
    };
    let good =
        [Answer::Address(vec![1, 2, 3]), Answer::Port("b".into()), Answer::Refused("b".into())];
    assert_eq!(run_client(REPLIES.as_bytes()).unwrap(), good);
    cases(1000, |rng| run_client(&mutate_text(rng, REPLIES)).is_none_or(|answers| answers != good));
}

#[test]
fn a_mapping_is_refused_or_gives_every_rank_a_node() {
    cases(3000, |rng| {
        let (text, size) = (mutate_text(rng, "(vector,(0,3,2),[(1,2,4),7]x3,5)"), rng.u32(1..40));
        let nodes = mapping::parse(&String::from_utf8_lossy(&text), size);
        nodes.inspect(|nodes| assert!((0..size).all(|rank| nodes.node_of(rank) <= rank))).is_none()
    });
}
