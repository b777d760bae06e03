//! The strict device notices what it claims to.

use twill_transport_verbs::{
    device::*,
    strict::{Adapter, Fabric},
};

/// A queue pair of four slots that is connected to itself, with two buffers.
struct Loop {
    pair: QueuePair,
    completions: CompletionQueue,
    buffers: Buffers,
}

impl Loop {
    fn write(&self, signalled: bool, inline: bool, len: usize) {
        let (opcode, segments) =
            (Opcode::Write(self.buffers.remote(1)), &[self.buffers.segment(0, len)]);
        // SAFETY: the buffers outlive the queue pair.
        _ = unsafe { self.pair.post(SendRequest { id: 0, opcode, segments, signalled, inline }) };
    }
}

#[track_caller]
fn assert_violation(rule: &str, mtu: usize, act: impl FnOnce(&Loop)) {
    let fabric = Fabric::default();
    let library = fabric.host(|host| vec![Adapter::small_infiniband(host)]).library();
    library.protect_from_fork().unwrap();
    let device = library.devices().unwrap().remove(0).1.unwrap();
    let (domain, all) = (ProtectionDomain::new(&device).unwrap(), AccessFlags::all(&device));
    let completions = CompletionQueue::new(&CompletionChannel::new(&device).unwrap(), 2).unwrap();
    let shape = QueuePairConfig {
        service: QueuePairType::Reliable(all),
        port: 1,
        partition: 2,
        send_completions: completions.clone(),
        receive_completions: completions.clone(),
        sends: 4,
        receives: ReceiveQueue::Own(1),
        segments: 1,
        inline: 16,
    };
    let pair = QueuePair::new(&domain, shape).unwrap();
    let path = Path {
        route: Route { port: 1, lid: device.port(1).unwrap().lid, service_level: 0, global: None },
        mtu: Mtu::at_most(mtu),
        remote: pair.number(),
        initial_psn: 0,
        reads_in_flight: 1,
        ack_timeout: 14,
        retries: 6,
        rnr_retries: 0,
    };
    pair.connect(&path).unwrap();
    act(&Loop { pair, completions, buffers: Buffers::new(&domain, 2, 1 << 18, all).unwrap() });
    let violations = fabric.take_violations();
    assert!(matches!(&violations[..], [only] if only.contains(rule)), "{violations:?}");
}

#[test]
fn queues_that_overflow_are_violations() {
    assert_violation("send queue never overflows", 256, |it| {
        (0..5).for_each(|_| it.write(false, true, 8))
    });
    assert_violation("never overruns", 256, |it| (0..3).for_each(|_| it.write(true, true, 8)));
}

#[test]
fn sizes_past_a_limit_are_violations() {
    assert_violation("within what was granted", 256, |it| it.write(true, true, 17));
    assert_violation("max_msg_sz", 256, |it| it.write(true, false, 200_001));
    assert_violation("active ones", 4096, |it| it.write(true, true, 8));
}

#[test]
fn reusing_the_buffer_of_an_unsignalled_request_is_a_violation() {
    assert_violation("left alone", 256, |it| {
        it.write(false, false, 8);
        // SAFETY: the buffer has a first byte.
        unsafe { it.buffers.region(0, 1).start.write(1) };
        it.write(true, true, 8);
        it.completions.poll(&mut [Completion::default()]).unwrap();
    });
}

#[test]
fn a_queue_pair_is_not_made_of_the_queues_of_another_device() {
    let fabric = Fabric::default();
    let library = fabric.host(|number| vec![Adapter::routed_roce(number)]).library();
    let [own, other] = [(); 2].map(|()| library.devices().unwrap().remove(0).1.unwrap());
    let shape = |completing: &Device, receiving: &Device| QueuePairConfig {
        service: QueuePairType::Reliable(AccessFlags::LOCAL_READ),
        port: 1,
        partition: 0,
        send_completions: CompletionQueue::new(&CompletionChannel::new(completing).unwrap(), 4)
            .unwrap(),
        receive_completions: CompletionQueue::new(&CompletionChannel::new(&own).unwrap(), 4)
            .unwrap(),
        sends: 1,
        receives: ReceiveQueue::Shared(
            SharedReceiveQueue::new(&ProtectionDomain::new(receiving).unwrap(), 1).unwrap(),
        ),
        segments: 1,
        inline: 0,
    };
    for shape in [shape(&other, &own), shape(&own, &other)] {
        let error = QueuePair::new(&ProtectionDomain::new(&own).unwrap(), shape).err().unwrap();
        assert!(error.to_string().contains("another device"), "{error}");
    }
}
