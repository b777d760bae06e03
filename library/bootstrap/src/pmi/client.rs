//! The PMI-1 client.

use std::{
    collections::{BTreeMap, VecDeque},
    env,
    os::{fd::RawFd, unix::net::UnixStream},
};

use twill_transport::ProcessName;

use super::{
    KVS_PREFIX, MAPPING_KEY, PARENT_KEY, WORLD_KEY, address_key,
    connection::Connection,
    mapping,
    request::{self, Request},
    wire::{Line, decode, encode},
};
use crate::{
    Answer, Bootstrap, Error, Job, NodeMap, Notice, Question, abort,
    identity::{WorldIdentity, check_rank},
    join::number,
    locality::{Machine, Store, faked_nodes},
};

/// The lookups in one write. They and their replies fit in a socket's buffers.
const MOST_LOOKUPS: usize = 128;

/// The implementation of the PMI server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Twill,
    Slurm,
    /// Hydra, or any other.
    Hydra,
}

/// A world's key-value store, used with blocking calls.
struct Kvs {
    connection: Connection,
    name: String,
    /// The puts that go with the next fence. Only `twill run` takes several requests in one write,
    /// and it refuses no put.
    held_puts: Option<String>,
}

impl Kvs {
    fn open(socket: UnixStream) -> Result<Self, Error> {
        let mut connection = Connection::new(socket)?;
        connection.call_checked("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let reply = connection.call_checked("cmd=get_my_kvsname", "my_kvsname")?;
        let name = reply.get("kvsname").unwrap_or_default().to_owned();
        Ok(Self { connection, held_puts: name.starts_with(KVS_PREFIX).then(String::new), name })
    }

    fn value(&mut self, key: &str) -> Result<Option<String>, Error> {
        let request = format!("cmd=get kvsname={} key={key}", self.name);
        let reply = self.connection.call(&request, "get_result")?;
        Ok(reply.get("value").filter(|_| reply.refusal().is_none()).map(str::to_owned))
    }

    fn bytes(&mut self, key: &str) -> Result<Vec<u8>, Error> {
        let value = self.value(key)?.as_deref().and_then(decode);
        value.ok_or_else(|| Error(format!("the launcher has no {key}; does every rank use Twill?")))
    }

    fn number(&mut self, name: &str, field: &str) -> Result<Option<u32>, Error> {
        let reply = self.connection.call(&format!("cmd=get_{name}"), name)?;
        Ok(reply.get(field).and_then(|number| number.parse().ok()))
    }

    /// The ranks' nodes. Without a process mapping from the launcher, the ranks exchange them.
    fn nodes(&mut self, rank: u32, size: u32, dialect: Dialect) -> Result<NodeMap, Error> {
        // For `srun -m arbitrary`, Slurm's mapping gives each rank a node of its own.
        let is_wrong = dialect == Dialect::Slurm
            && env::var("SLURM_DISTRIBUTION").is_ok_and(|it| it.starts_with("arbitrary"));
        let text = self.value(MAPPING_KEY)?.filter(|_| !is_wrong);
        if let Some(nodes) = text.and_then(|text| mapping::parse(&text, size)) {
            return Ok(nodes);
        }
        let key = |rank| format!("twill-node-{rank}");
        self.put(&key(rank), Machine::kernel().as_bytes())?;
        self.fence()?;
        let kernels: Result<Vec<_>, _> = (0..size).map(|rank| self.bytes(&key(rank))).collect();
        kernels.map(mapping::number_nodes)
    }
}

impl Store for Kvs {
    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), Error> {
        let request = format!("cmd=put kvsname={} key={key} value={}", self.name, encode(value));
        match &mut self.held_puts {
            Some(held) => held.extend([&request, "\n"]),
            None => drop(self.connection.call_checked(&request, "put_result")?),
        }
        Ok(())
    }

    fn fence(&mut self) -> Result<(), Error> {
        let puts = self.held_puts.as_mut().map(std::mem::take).unwrap_or_default();
        self.connection.call_checked(&(puts + "cmd=barrier_in"), "barrier_out").map(drop)
    }

    fn get(&mut self, _: u32, key: &str) -> Result<Vec<u8>, Error> {
        self.bytes(key)
    }
}

/// A process's connection to a PMI-1 server.
pub struct Client {
    kvs: Kvs,
    dialect: Dialect,
    job: Job,
    /// Outstanding requests, by the command of their reply, which is all that distinguishes
    /// replies. So a fence or a spawn delays no lookup. Those that have been sent come first in their
    /// queue, and have no text left.
    queues: BTreeMap<&'static str, VecDeque<(u64, String)>>,
    refusals: VecDeque<(u64, Answer)>,
    notices: VecDeque<Notice>,
    broken: Option<Error>,
}

impl Client {
    /// Joins the world behind `socket`, as the `rank` of `size` that the launcher gave.
    pub fn join(socket: UnixStream, rank: u32, size: u32) -> Result<Self, Error> {
        check_rank(rank, size)?;
        let mut kvs = Kvs::open(socket)?;
        let dialect = match env::var("PMI_JOBID") {
            _ if kvs.name.starts_with(KVS_PREFIX) => Dialect::Twill,
            Ok(step) if step == kvs.name => Dialect::Slurm,
            _ => Dialect::Hydra,
        };
        if dialect != Dialect::Twill {
            if rank == 0 {
                kvs.put(WORLD_KEY, &WorldIdentity::random()?.to_bytes())?;
            }
            kvs.fence()?;
        }
        let parent = if number("PMI_SPAWNED") == Some(1) { kvs.value(PARENT_KEY)? } else { None };
        let job = Job {
            identity: WorldIdentity::from_bytes(&kvs.bytes(WORLD_KEY)?)?.identity(rank),
            size,
            program: kvs.number("appnum", "appnum")?.unwrap_or(0),
            universe_size: kvs.number("universe_size", "size")?.filter(|&size| size > 0),
            nodes: faked_nodes(kvs.nodes(rank, size, dialect)?, size)?,
            parent_port: parent.and_then(|port| String::from_utf8(decode(&port)?).ok()),
        };
        Ok(Self::new(kvs, dialect, job))
    }

    /// Connects a process that has already joined to an embedded launcher.
    pub(crate) fn attach(socket: UnixStream, job: Job) -> Result<Self, Error> {
        Ok(Self::new(Kvs::open(socket)?, Dialect::Twill, job))
    }

    fn new(kvs: Kvs, dialect: Dialect, job: Job) -> Self {
        Self {
            kvs,
            dialect,
            job,
            queues: BTreeMap::new(),
            refusals: VecDeque::new(),
            notices: VecDeque::new(),
            broken: None,
        }
    }

    pub(crate) fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// The connection, ready for one more request.
    fn connection(&mut self) -> &mut Connection {
        if self.dialect != Dialect::Twill {
            self.kvs.connection.wait_until_read();
        }
        &mut self.kvs.connection
    }

    /// The next line that is not a notice, if one has arrived.
    fn next_reply(&mut self) -> Result<Option<Line>, Error> {
        while let Some(line) = self.kvs.connection.try_receive()? {
            let Some(notice) = Notice::from_line(&line) else { return Ok(Some(line)) };
            self.notices.push_back(notice);
        }
        Ok(None)
    }

    /// Sends the next requests of `queue`, unless one is still unanswered. `twill run` answers lookups
    /// in order, so those that have gathered go together, and cost one round trip.
    fn send_next_of(&mut self, queue: &str) {
        let is_batched = self.dialect == Dialect::Twill && queue == "get_result";
        let waiting = self.queues.get_mut(queue).into_iter().flatten();
        let batch: Vec<_> = waiting
            .take(if is_batched { MOST_LOOKUPS } else { 1 })
            .map(|(_, request)| std::mem::take(request))
            .take_while(|request| !request.is_empty())
            .collect();
        if !batch.is_empty()
            && let Err(error) = self.connection().send(&batch.join("\n"))
        {
            self.broken = Some(error);
        }
    }
}

impl Bootstrap for Client {
    fn job(&self) -> &Job {
        &self.job
    }

    fn publish(&mut self, address: &[u8]) -> Result<(), Error> {
        self.kvs.put(&address_key(self.job.identity.name.rank()), address)?;
        self.kvs.fence()
    }

    fn store(&mut self) -> Option<&mut dyn Store> {
        Some(&mut self.kvs)
    }

    fn ask(&mut self, ticket: u64, question: Question) {
        match Request::new(question, &self.kvs.name, self.dialect) {
            Ok(Request { text, reply }) => {
                let queue = self.queues.entry(reply).or_default();
                queue.push_back((ticket, text));
                if queue.len() == 1 {
                    self.send_next_of(reply);
                }
            }
            Err(reason) => self.refusals.push_back((ticket, Answer::Refused(reason))),
        }
    }

    fn poll(&mut self) -> Result<Option<(u64, Answer)>, Error> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        if let Some(refusal) = self.refusals.pop_front() {
            return Ok(Some(refusal));
        }
        let Some(reply) = self.next_reply()? else { return Ok(None) };
        let request = self.queues.get_mut(reply.command()).and_then(VecDeque::pop_front);
        let unexpected =
            || Error(format!("the launcher sent {:?} with no request open", reply.command()));
        let (ticket, _) = request.ok_or_else(unexpected)?;
        self.send_next_of(reply.command());
        Ok(Some((ticket, request::answer(&reply))))
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.kvs.connection.descriptor())
    }

    fn report_loss(&mut self) {
        if self.dialect == Dialect::Twill {
            // The report does not matter if the launcher is gone.
            let _ = self.connection().send("cmd=twill_lost");
        }
    }

    fn watch_deaths(&mut self) -> Result<bool, Error> {
        if self.dialect != Dialect::Twill {
            return Ok(false);
        }
        Ok(self.connection().call("cmd=twill_watch", "twill_watch_result")?.refusal().is_none())
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    fn report_unreachable(&mut self, peer: ProcessName) {
        // If the launcher is gone, this process ends too.
        let _ = self.connection().send(&format!("cmd=twill_unreachable name={}", peer.bits()));
    }

    fn report_waiting(&mut self, waiting: bool) {
        if self.dialect == Dialect::Twill {
            // The report does not matter if the launcher is gone.
            let _ = self.connection().send(&format!("cmd=twill_waiting long={waiting}"));
        }
    }

    fn finish(&mut self) -> Result<(), Error> {
        self.connection().call_checked("cmd=finalize", "finalize_ack").map(drop)
    }

    fn abort(&mut self, status: i32, reason: &str) {
        let request = format!("cmd=abort exitcode={status}");
        if self.dialect == Dialect::Twill {
            let request = format!("{request} reason={}", encode(reason.as_bytes()));
            if self.connection().send(&request).is_err() {
                abort::print_message(&self.job, status, reason);
            }
        } else {
            abort::print_message(&self.job, status, reason);
            abort::await_output();
            // If the launcher is gone, so is the job.
            let _ = self.connection().send(&request);
            self.kvs.connection.wait_until_read();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    /// The lookups in each round trip, when `count` are asked for at once.
    fn batches(dialect: Dialect, count: u32) -> Vec<usize> {
        let (socket, mut server) = UnixStream::pair().unwrap();
        server.set_nonblocking(true).unwrap();
        let identity = WorldIdentity::from_bytes(&[7; 24]).unwrap().identity(0);
        let (size, nodes) = (count, NodeMap::single());
        let job = Job { identity, size, program: 0, universe_size: None, nodes, parent_port: None };
        let kvs = Kvs {
            connection: Connection::new(socket).unwrap(),
            name: "twill-1".into(),
            held_puts: None,
        };
        let (mut client, mut batches) = (Client::new(kvs, dialect, job), Vec::new());
        (0..count).for_each(|rank| client.ask(rank.into(), Question::Address(rank)));
        let (mut buffer, mut answered) = ([0; 16 << 10], 0);
        while let Ok(len) = server.read(&mut buffer) {
            let requests = str::from_utf8(&buffer[..len]).unwrap().lines();
            batches.push(requests.clone().count());
            for request in requests {
                let key = encode(Line(request.into()).get("key").unwrap().as_bytes());
                writeln!(server, "cmd=get_result rc=0 value={key}").unwrap();
                let address = Answer::Address(address_key(answered).into());
                assert_eq!(client.poll().unwrap(), Some((answered.into(), address)));
                answered += 1;
            }
        }
        batches
    }

    #[test]
    fn lookups_that_have_gathered_share_a_round_trip_with_twill_run_only() {
        assert_eq!(batches(Dialect::Twill, 200), [1, 128, 71]);
        assert_eq!(batches(Dialect::Hydra, 3), [1, 1, 1]);
    }
}
