//! The uverbs `ioctl` interface, from `rdma_user_ioctl_cmds.h` and `ib_user_ioctl_cmds.h`.
//!
//! Most methods are refused as an older kernel would. libibverbs then falls back to the commands
//! of the `write` interface, which it also sends by `ioctl`.

use std::os::fd::RawFd;

use rustix::io::{Errno, Result};

use crate::adapter::{self, Adapter};
use crate::capabilities;
use crate::events::Channel;
use crate::fields::Fields;
use crate::memory::Span;
use crate::uar;

const HEADER_SIZE: usize = 24;
const ATTRIBUTE_SIZE: usize = 16;
const DRIVER_IN: u16 = 0x1000;
const DRIVER_OUT: u16 = 0x1001;

// An object and its method.
const INVOKE_WRITE: [u16; 2] = [0, 0];
const GET_CONTEXT: [u16; 2] = [0, 3];
const QUERY_GID_TABLE: [u16; 2] = [0, 5];
const QUERY_GID_ENTRY: [u16; 2] = [0, 6];
const ALLOC_ASYNC_EVENT: [u16; 2] = [0x10, 0];

/// A command of the `write` interface. Only `answer` makes one, from what libibverbs passed.
pub struct Command {
    pub context: RawFd,
    pub input: Vec<u8>,
    pub driver_input: Vec<u8>,
    pub output: Vec<u8>,
    pub driver_output: Vec<u8>,
}

impl Command {
    /// A ring or a doorbell record, whose address is at that offset of the driver's input.
    pub fn driver_memory(&self, offset: usize, length: usize) -> Span {
        // SAFETY: the provider keeps these until it has destroyed their object.
        unsafe { Span::new(self.driver_input.at::<u64>(offset) as usize, length) }
    }
}

/// An array of `struct ib_uverbs_attr`, whose pointers are valid during the call.
struct Attributes(Span);

impl Attributes {
    fn find(&self, id: u16) -> Option<Span> {
        let index =
            self.0.read().chunks(ATTRIBUTE_SIZE).position(|found| found.at::<u16>(0) == id)?;
        Some(self.0.part(index * ATTRIBUTE_SIZE, ATTRIBUTE_SIZE))
    }

    fn value(&self, id: u16) -> u64 {
        self.find(id).map_or(0, |attribute| attribute.read().at(8))
    }

    fn buffer(&self, id: u16) -> Option<Span> {
        let attribute = self.find(id)?.read();
        // SAFETY: the attribute describes a buffer of the caller's.
        Some(unsafe { Span::new(attribute.at::<u64>(8) as usize, attribute.at::<u16>(2).into()) })
    }

    /// An input of up to 8 bytes takes the place of its pointer.
    fn input(&self, id: u16) -> Vec<u8> {
        match self.buffer(id) {
            Some(buffer) if buffer.length > 8 => buffer.read(),
            _ => self.value(id).to_ne_bytes().into(),
        }
    }

    fn zeroed_output(&self, id: u16) -> Vec<u8> {
        vec![0; self.buffer(id).map_or(0, |buffer| buffer.length)]
    }

    fn output(&self, id: u16, bytes: &[u8]) {
        if let Some(buffer) = self.buffer(id) {
            buffer.write(0, &bytes[..bytes.len().min(buffer.length)]);
        }
    }
}

/// # Safety
///
/// `header` is the address of a `struct ib_uverbs_ioctl_hdr` that libibverbs has filled.
pub unsafe fn answer(context: RawFd, header: usize) -> Result<()> {
    // SAFETY: the caller says so.
    let fields = unsafe { Span::new(header, HEADER_SIZE) }.read();
    let length = usize::from(fields.at::<u16>(6)) * ATTRIBUTE_SIZE;
    // SAFETY: that many attributes follow the header.
    let attributes = Attributes(unsafe { Span::new(header + HEADER_SIZE, length) });
    adapter::command(|adapter| method(adapter, context, fields.at(2), &attributes))
}

fn method(
    adapter: &mut Adapter,
    context: RawFd,
    method: [u16; 2],
    attributes: &Attributes,
) -> Result<()> {
    let gid_entry = capabilities::gid_entry(adapter.resources.fabric.lid);
    match method {
        INVOKE_WRITE => {
            let mut command = Command {
                context,
                input: attributes.input(0),
                driver_input: attributes.input(DRIVER_IN),
                output: attributes.zeroed_output(1),
                driver_output: attributes.zeroed_output(DRIVER_OUT),
            };
            adapter.execute(attributes.value(2) as u32, &mut command)?;
            attributes.output(1, &command.output);
            attributes.output(DRIVER_OUT, &command.driver_output);
        }
        GET_CONTEXT => {
            let [registers, _, devx]: [u32; 3] = attributes.input(DRIVER_IN).at(0);
            if devx != 0 {
                return Err(Errno::OPNOTSUPP);
            }
            uar::back(context)?;
            let mut response = attributes.zeroed_output(DRIVER_OUT);
            capabilities::context(&mut response, registers);
            attributes.output(DRIVER_OUT, &response);
            attributes.output(0, &8_u32.to_ne_bytes()); // completion vectors
            attributes.output(1, &1_u64.to_ne_bytes()); // optional access flags, such as relaxed ordering
        }
        ALLOC_ASYNC_EVENT => {
            let (channel, fd) = Channel::open()?;
            adapter.channels.insert(context, channel);
            attributes.find(0).ok_or(Errno::INVAL)?.write(8, &i64::from(fd).to_ne_bytes());
        }
        QUERY_GID_ENTRY if [0, 1].map(|id| attributes.value(id)) == [1, 0] => {
            attributes.output(3, &gid_entry)
        }
        QUERY_GID_ENTRY => return Err(Errno::INVAL),
        QUERY_GID_TABLE => {
            attributes.output(2, &gid_entry);
            attributes.output(3, &1_u64.to_ne_bytes());
        }
        _ => return Err(Errno::PROTONOSUPPORT),
    }
    Ok(())
}
