//! The commands that make and destroy objects. Layouts are in `ib_user_verbs.h` and `mlx5-abi.h`.

use std::os::fd::RawFd;

use rustix::io::{Errno, Result};

use crate::adapter::Adapter;
use crate::capabilities;
use crate::counts::Count;
use crate::cq::Cq;
use crate::events::{Channel, Source};
use crate::fields::Fields;
use crate::ioctl::Command;
use crate::memory::{LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_WRITE, Region, Span};
use crate::qp::{Qp, State};
use crate::requester::{BASIC_BLOCK, Sq};
use crate::rq::{Rq, Shared};

const EXTENDED: u32 = 1 << 31;
const QUERY_DEVICE: u32 = 1;
const QUERY_PORT: u32 = 2;
const ALLOC_PD: u32 = 3;
const DEALLOC_PD: u32 = 4;
const REG_MR: u32 = 9;
const DEREG_MR: u32 = 13;
const CREATE_COMP_CHANNEL: u32 = 17;
const CREATE_CQ: u32 = 18;
const DESTROY_CQ: u32 = 20;
const CREATE_QP: u32 = 24;
const QUERY_QP: u32 = 25;
const MODIFY_QP: u32 = 26;
const DESTROY_QP: u32 = 27;
const CREATE_SRQ: u32 = 32;
const MODIFY_SRQ: u32 = 33;
const QUERY_SRQ: u32 = 34;
const DESTROY_SRQ: u32 = 35;

const ACCESS_ON_DEMAND: u32 = 1 << 6;
const ACCESS_RELAXED_ORDERING: u32 = 1 << 20;
const CQ_IGNORE_OVERRUN: u32 = 1 << 1;
const QP_SCATTER_CQE: u32 = 1 << 1;
const QP_OWN_REGISTER: u32 = 1 << 3;
const QP_ALLOW_SCATTER_CQE: u32 = 1 << 8;
const RC: u8 = 2;
const UD: u8 = 4;

/// Of a context's 16 BlueFlame registers, the provider takes no lock for these. As on a real
/// system, the first four queue pairs get them, and later ones share the others.
const DEDICATED_REGISTERS: [u32; 4] = [24, 25, 28, 29];
const SHARED_REGISTERS: [u32; 11] = [1, 4, 5, 8, 9, 12, 13, 16, 17, 20, 21];

fn require(condition: bool, error: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(error) }
}

impl Adapter {
    pub fn execute(&mut self, number: u32, command: &mut Command) -> Result<()> {
        // Without the pointer to the response, the plain form of a command starts as the extended.
        if number & EXTENDED == 0 && !command.output.is_empty() {
            command.input.drain(..8);
        }
        let (handle, lid) = (command.input.at::<u32>(0), self.resources.fabric.lid);
        let output = &mut command.output[..];
        match number & !EXTENDED {
            QUERY_DEVICE => capabilities::device(output, lid),
            QUERY_PORT if command.input.at::<u8>(0) == 1 => capabilities::port(output, lid),
            QUERY_PORT => return Err(Errno::INVAL),
            ALLOC_PD => {
                let pd = self.new_handle()?;
                self.pds.insert(pd);
                output.set(0, pd);
                command.driver_output.set(0, pd);
            }
            DEALLOC_PD => {
                let regions = self.resources.regions.0.values().map(|region| region.pd);
                let queues = self.resources.srqs.values().map(|srq| srq.pd);
                let mut users = regions.chain(queues).chain(self.qps.values().map(|qp| qp.pd));
                require(users.all(|pd| pd != handle), Errno::BUSY)?;
                require(self.pds.remove(&handle), Errno::INVAL)?;
            }
            REG_MR => self.register(command)?,
            DEREG_MR => require(self.resources.regions.0.remove(&handle).is_some(), Errno::INVAL)?,
            CREATE_COMP_CHANNEL => {
                let (channel, fd) = Channel::open()?;
                self.channels.insert(fd, channel);
                output.set(0, fd);
            }
            CREATE_CQ => self.create_cq(command)?,
            DESTROY_CQ => {
                let unused =
                    self.qps.values().all(|qp| qp.send_cq != handle && qp.receive_cq != handle);
                require(unused, Errno::BUSY)?;
                let cq = self.resources.cqs.remove(&handle).ok_or(Errno::INVAL)?;
                output.set(0, [cq.completions.map_or(0, Source::close), cq.events.close()]);
            }
            CREATE_QP => self.create_qp(command)?,
            QUERY_QP => self.qps.get(&handle).ok_or(Errno::INVAL)?.query(output),
            MODIFY_QP => self
                .qps
                .get_mut(&command.input.at(64))
                .ok_or(Errno::INVAL)?
                .modify(&command.input)?,
            DESTROY_QP => {
                let mut qp = self.qps.remove(&handle).ok_or(Errno::INVAL)?;
                qp.abandon_requests(&mut self.resources.fabric);
                output.set(0, qp.events.close());
            }
            CREATE_SRQ => self.create_srq(command)?,
            MODIFY_SRQ => {
                let [_, mask, _, limit]: [u32; 4] = command.input.at(0);
                require(mask == 2, Errno::INVAL)?; // only the limit can change
                let srq = self.resources.srqs.get_mut(&handle).and_then(|srq| srq.shared.as_mut());
                srq.ok_or(Errno::INVAL)?.limit = limit;
            }
            QUERY_SRQ => {
                let srq = self.resources.srqs.get(&handle).ok_or(Errno::INVAL)?;
                output.set(0, srq.capacity());
                output.set(8, srq.shared.as_ref().map_or(0, |shared| shared.limit));
            }
            DESTROY_SRQ => {
                require(self.qps.values().all(|qp| qp.srq != Some(handle)), Errno::BUSY)?;
                let srq = self.resources.srqs.remove(&handle).and_then(|srq| srq.shared);
                output.set(0, srq.ok_or(Errno::INVAL)?.events.close());
            }
            _ => return Err(Errno::OPNOTSUPP),
        }
        Ok(())
    }

    /// For the object that a command creates, whose input starts with the provider's handle.
    fn source(&self, channel: RawFd, command: &Command) -> Result<Source> {
        Ok(Source::new(self.channels.get(&channel).ok_or(Errno::BADF)?, command.input.at(0)))
    }

    fn register(&mut self, command: &mut Command) -> Result<()> {
        let [start, length, iova]: [u64; 3] = command.input.at(0);
        let [pd, access]: [u32; 2] = command.input.at(24);
        let (start, length, page) = (start as usize, length as usize, rustix::param::page_size());
        let writable = access & LOCAL_WRITE != 0;
        require(access & ACCESS_ON_DEMAND == 0, Errno::OPNOTSUPP)?;
        require(writable || access & (REMOTE_WRITE | REMOTE_ATOMIC) == 0, Errno::INVAL)?;
        require(
            self.pds.contains(&pd) && length > 0 && iova as usize % page == start % page,
            Errno::INVAL,
        )?;
        // Pinning faults the pages in, and fails for those that are absent or protected. So does this.
        let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
        let first = (start - start % page) as *mut libc::c_void;
        // SAFETY: this advice changes no contents.
        let populated =
            unsafe { libc::madvise(first, length.saturating_add(start % page), advice) };
        require(populated == 0, Errno::FAULT)?;
        // SAFETY: it is mapped with that access. The program must keep it so while work refers to it.
        let span = unsafe { Span::new(start, length) };
        let key = self.new_handle()? << 8;
        self.resources.regions.0.insert(key, Region { pd, access, iova, span });
        Count::Registrations.add();
        Count::RelaxedRegistrations.add_if(access & ACCESS_RELAXED_ORDERING != 0);
        command.output.set(0, [key; 3]);
        Ok(())
    }

    fn create_cq(&mut self, command: &mut Command) -> Result<()> {
        let (most, channel) = (command.input.at::<u32>(8), command.input.at::<RawFd>(16));
        let entry_size = command.driver_input.at::<u32>(16) as usize;
        let ring = command.driver_memory(0, (most as usize + 1) * entry_size);
        let completions = (channel >= 0).then(|| self.source(channel, command)).transpose()?;
        let events = self.source(command.context, command)?;
        let number = self.new_handle()?;
        let mut cq = Cq::new(ring, command.driver_memory(8, 8), entry_size, completions, events);
        cq.ignores_overrun = command.input.at::<u32>(24) & CQ_IGNORE_OVERRUN != 0;
        self.resources.cqs.insert(number, cq);
        self.uars.discover();
        Count::Cqs.add();
        Count::WideCqs.add_if(entry_size == 128);
        command.output.set(0, [number, most]);
        command.driver_output.set(0, number);
        Ok(())
    }

    fn create_srq(&mut self, command: &mut Command) -> Result<()> {
        let [pd, most, segments]: [u32; 3] = command.input.at(8);
        require(self.pds.contains(&pd) && most < 1 << 15, Errno::INVAL)?;
        let stride = (16 + 16 * segments as usize).next_power_of_two().max(32);
        let ring = command.driver_memory(0, (most as usize + 1) * stride);
        let shared = Shared { head: 0, limit: 0, events: self.source(command.context, command)? };
        let number = self.new_handle()?;
        self.resources
            .srqs
            .insert(number, Rq::new(ring, command.driver_memory(8, 4), stride, pd, Some(shared)));
        command.output.set(0, [number, most, segments, number]);
        command.driver_output.set(0, number);
        Ok(())
    }

    fn create_qp(&mut self, command: &mut Command) -> Result<()> {
        let [pd, send_cq, receive_cq, srq]: [u32; 4] = command.input.at(8);
        let [signal_all, kind, has_srq]: [u8; 3] = command.input.at(44);
        let [blocks, receives, receive_shift, flags, user_index]: [u32; 5] =
            command.driver_input.at(16);
        let srq = (has_srq != 0).then_some(srq);
        require(matches!(kind, RC | UD), Errno::OPNOTSUPP)?;
        let has_cqs = [send_cq, receive_cq].iter().all(|cq| self.resources.cqs.contains_key(cq));
        let has_srq = srq.is_none_or(|srq| self.resources.srqs.contains_key(&srq));
        require(self.pds.contains(&pd) && has_cqs && has_srq, Errno::INVAL)?;

        let (rq_size, sq_size) =
            ((receives as usize) << receive_shift, blocks as usize * BASIC_BLOCK);
        let (rings, record) =
            (command.driver_memory(0, rq_size + sq_size), command.driver_memory(8, 8));
        let register =
            (flags & QP_OWN_REGISTER == 0).then(|| self.choose_register(command.context));
        let scatter = kind == RC && flags & QP_SCATTER_CQE != 0;
        let qp = Qp {
            number: self.new_handle()?,
            user_index,
            context: command.context,
            pd,
            datagram: kind == UD,
            signal_all: signal_all != 0,
            scatter_receives: scatter,
            scatter_responses: scatter && (signal_all != 0 || flags & QP_ALLOW_SCATTER_CQE != 0),
            register,
            send_cq,
            receive_cq,
            srq,
            sq: Sq::new(rings.part(rq_size, sq_size), record),
            rq: Rq::new(rings.part(0, rq_size), record, 1 << receive_shift, pd, None),
            inbox: Default::default(),
            state: State::Reset,
            attributes: [0; 112],
            events: self.source(command.context, command)?,
        };
        self.uars.discover();
        Count::Qps.add();
        Count::ThreadDomainQps.add_if(register.is_none());
        Count::SharedDoorbellQps
            .add_if(register.is_some_and(|index| SHARED_REGISTERS.contains(&index)));
        command.output.set(0, [qp.number; 2]);
        command.output.set(8, command.input.at::<[u32; 5]>(24)); // the capacities that were asked for
        command.driver_output.set(0, register.unwrap_or(0));
        self.qps.insert(qp.number, qp);
        Ok(())
    }

    fn choose_register(&self, context: RawFd) -> u32 {
        let users = |index: &u32| {
            self.qps
                .values()
                .filter(|qp| (qp.context, qp.register) == (context, Some(*index)))
                .count()
        };
        let dedicated = DEDICATED_REGISTERS.into_iter().find(|index| users(index) == 0);
        dedicated.or_else(|| SHARED_REGISTERS.into_iter().min_by_key(users)).unwrap_or(0)
    }
}
