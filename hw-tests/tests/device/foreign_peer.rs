//! Twill's device layer against a peer that is written on the `ibverbs` crate.

use std::slice;

use twill_transport::settings::Settings;
use twill_transport_verbs::{Options, device::*, select};

use crate::common::{pattern, until};

const LEN: usize = 10_000;

#[test]
#[ignore = "needs an RDMA device"]
fn a_peer_on_the_ibverbs_crate_echoes_a_message_and_is_read_from() {
    let options = Options::new(&Settings::from_env().unwrap());
    let survey = select::Survey::take(&select::library().unwrap(), &options).unwrap();
    let select::Chosen { candidate: chosen, setup, .. } = survey.choose().unwrap()[0];
    let gid = setup.entry;

    let devices = ibverbs::devices().unwrap();
    let named = |it: &ibverbs::Device<'_>| it.name().unwrap().to_str() == Ok(chosen.device.name());
    let context = devices.iter().find(named).unwrap().open().unwrap();
    let (their_queue, their_domain) =
        (context.create_cq(4, 0).unwrap(), context.alloc_pd().unwrap());
    let mut their_memory = their_domain.allocate::<u8>(LEN).unwrap();
    let mut builder =
        their_domain.create_qp(&their_queue, &their_queue, ibverbs::ibv_qp_type::IBV_QPT_RC);
    let theirs =
        builder.set_gid_index(gid.index.into()).allow_remote_rw().set_timeout(18).build().unwrap();
    let endpoint = theirs.endpoint();

    let domain = ProtectionDomain::new(&chosen.device).unwrap();
    let buffers = Buffers::new(&domain, 3, LEN, AccessFlags::LOCAL_WRITE).unwrap();
    let completions =
        CompletionQueue::new(&CompletionChannel::new(&chosen.device).unwrap(), 4).unwrap();
    let config = QueuePairConfig {
        service: QueuePairType::Reliable(AccessFlags::LOCAL_READ),
        port: chosen.port.number,
        partition: 0,
        send_completions: completions.clone(),
        receive_completions: completions.clone(),
        sends: 2,
        receives: ReceiveQueue::Own(1),
        segments: 1,
        inline: 0,
    };
    let ours = QueuePair::new(&domain, config).unwrap();
    let global = GlobalRoute {
        destination: gid.gid,
        source_index: gid.index,
        traffic_class: 0,
        flow_label: 0,
    };
    let path = Path {
        route: Route {
            port: chosen.port.number,
            lid: endpoint.lid,
            service_level: 0,
            global: Some(global),
        },
        mtu: chosen.port.mtu,
        remote: endpoint.num,
        initial_psn: 0,
        reads_in_flight: 1,
        ack_timeout: 18,
        retries: 6,
        rnr_retries: 0,
    };
    ours.connect(&path).unwrap();
    let mut theirs =
        theirs.handshake(ibverbs::QueuePairEndpoint { num: ours.number(), ..endpoint }).unwrap();

    let our_next = || {
        let mut one = [Completion::default()];
        until("a request completes", || completions.poll(&mut one).unwrap() == 1);
        one[0].outcome().unwrap()
    };
    let their_next = || {
        let mut one = [ibverbs::ibv_wc::default()];
        until("the peer's request completes", || their_queue.poll(&mut one).unwrap().len() == 1);
        assert_eq!(one[0].error(), None);
    };
    let message = pattern(3, LEN);
    // SAFETY: the memory outlives the queue pairs, and is touched only between completions.
    unsafe {
        let bytes = |index| slice::from_raw_parts_mut(buffers.region(index, LEN).start, LEN);
        let post = |opcode, index| {
            let segments = &[buffers.segment(index, LEN)];
            ours.post(SendRequest { id: 0, opcode, segments, signalled: true, inline: false })
                .unwrap();
            our_next();
        };
        bytes(0).copy_from_slice(&message);
        theirs.post_receive(&mut their_memory, .., 0).unwrap();
        post(Opcode::Send, 0);
        their_next();

        ours.post_receive(0, &[buffers.segment(1, LEN)]).unwrap();
        theirs.post_send(&mut their_memory, .., 0).unwrap();
        their_next();
        assert_eq!(our_next(), Received { len: LEN, immediate: None });

        let at =
            RemoteAddress { address: their_memory.as_ptr() as u64, key: their_memory.rkey().key };
        post(Opcode::Read(at), 2);
        assert!(bytes(1) == message && bytes(2) == message);
    }
}
