//! What the kernel says about the adapter: a ConnectX-6 with one HDR InfiniBand port.

use crate::fields::Fields;
use crate::uar::REGISTER_SIZE;

pub const MTU: usize = 4096;
pub const MAX_MESSAGE: usize = 1 << 30;
const MAX_QPS: u32 = 1 << 18;
const MAX_WRS: u32 = 1 << 15;

fn guid(lid: u16) -> u64 {
    0x0200_0000_0000_0000 | u64::from(lid)
}

pub fn gid(lid: u16) -> [u8; 16] {
    (0xfe80 << 112 | u128::from(guid(lid))).to_be_bytes()
}

/// Fills `struct mlx5_ib_alloc_ucontext_resp`.
///
/// With registers in the response, the provider maps further UARs only for thread domains. That is
/// how these can be counted.
pub fn context(response: &mut [u8], registers: u32) {
    let page = rustix::param::page_size() as u32;
    response.set(0, [MAX_QPS, REGISTER_SIZE as u32, registers.next_multiple_of(page / 2048), 64]);
    response.set(16, [512_u16; 2]); // the largest send and receive WQEs
    response.set(20, [MAX_WRS, MAX_WRS, MAX_WRS - 1]);
    response.set(32, 1_u16); // ports
    response.set(40, response.len() as u32);
    response.set(44, 1_u8); // CQEs name a user index
    response.set(56, [12, page / 4096, 1024]); // log of a UAR's size, UARs in a page, dynamic registers
}

/// Fills `struct ib_uverbs_query_device_resp`, or its extended form.
pub fn device(response: &mut [u8], lid: u16) {
    let firmware = 20 << 32 | 39 << 16 | 1002;
    response.set(0, [firmware, guid(lid).to_be(), guid(lid).to_be(), u64::MAX, !0xfff]);
    let flags = 1 << 10 | 1 << 11 | 1 << 12; // port events, system image GUID, RNR NAKs
    response.set(40, [0x02c9, 4123, 0, MAX_QPS, MAX_WRS, flags]);
    response.set(64, [30_u32; 2]); // segments
    response.set(72, [1_u32 << 24, (1 << 22) - 1, 1 << 24, 1 << 23]); // CQs, CQEs, MRs, PDs
    response.set(88, [16, 0, 16 * MAX_QPS, 16]); // reads in flight
    response.set(108, 1_u32); // IBV_ATOMIC_HCA
    response.set(144, i32::MAX); // address handles
    response.set(156, [1 << 23, MAX_WRS - 1, 31]); // SRQs, their WRs, their segments
    response.set(168, 1_u16); // partition keys
    response.set(170, [16_u8, 1]); // acknowledgement delay, ports
    response.set(180, response.len() as u32);
    response.set(224, u64::from(flags));
}

/// Fills `struct ib_uverbs_query_port_resp`.
pub fn port(response: &mut [u8], lid: u16) {
    response.set(4, MAX_MESSAGE as u32);
    response.set(16, 1_u32); // GIDs
    response.set(20, [1, lid, 1]); // partition keys, LID, subnet manager's LID
    response.set(26, [4_u8, 5, 5, 0, 3, 0, 18]); // active, MTUs, LMC, lanes, SL, subnet timeout
    response.set(34, [2_u8, 64, 5, 1]); // 4X, HDR, link up, InfiniBand
}

/// `struct ib_uverbs_gid_entry` for the only GID.
pub fn gid_entry(lid: u16) -> [u8; 32] {
    let mut entry = [0; 32];
    entry.set(0, gid(lid));
    entry.set(20, 1_u32); // port
    entry
}
