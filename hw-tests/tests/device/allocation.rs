//! The path of a message allocates nothing.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use twill_transport::{Error, Flow, Header, PeerAddress, ProcessName, Sent, Sink};

use crate::common::{identity, open, until};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller upholds `GlobalAlloc`'s contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds `GlobalAlloc`'s contract.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Arrivals(usize);

impl Sink for Arrivals {
    fn deliver(&mut self, _: ProcessName, _: &Header, _: &[u8]) -> Flow {
        self.0 += 1;
        Flow::Continue
    }

    fn lost(&mut self, _: ProcessName, error: Error) {
        panic!("{error}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn messages_and_their_grants_allocate_nothing_once_connected() {
    let [mut sender, mut receiver] = [0, 1].map(|rank| open(identity(rank)));
    let address = PeerAddress { identity: identity(1), address: &receiver.address() };
    let (mut link, mut arrivals, mut sent) = (sender.connect(&address).unwrap(), Arrivals(0), 0);
    let mut stream = |total| {
        until("the messages arrive", || {
            let payload = &[0; 1000][..if sent % 8 == 0 { 1000 } else { 8 }];
            sent +=
                usize::from(sent < total && link.send(&Header::default(), payload) != Sent::Full);
            receiver.poll(&mut arrivals);
            receiver.progress_slow(&mut arrivals);
            arrivals.0 == total
        });
        ALLOCATIONS.get()
    };
    // Datagrams allocate, so wait for a stretch that a connection has carried.
    let (mut total, mut before) = (0, 0);
    until("1,000 messages allocate nothing", || {
        total += 1000;
        assert!(total <= 20_000, "messages keep allocating");
        let now = stream(total);
        std::mem::replace(&mut before, now) == now
    });
}
