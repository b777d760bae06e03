//! A port's error and retransmission counters, from sysfs.

use std::{collections::BTreeMap, fs, path::Path};

/// What a rise in a counter indicates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterKind {
    /// The port's own link or adapter is faulty.
    Error,
    /// A packet was lost or late, anywhere on the way to a peer.
    Retransmission,
    /// It helps to explain a fault, but is not one by itself.
    Informational,
    /// Packets were sent. A port may count the same ones under several names.
    Sent,
}

/// Each with the value at which it saturates. All but the last are the InfiniBand specification's.
const ERRORS: &[(&str, u64)] = &[
    ("symbol_error", 0xffff),
    ("link_downed", 0xff),
    ("link_error_recovery", 0xff),
    ("local_link_integrity_errors", 0xf),
    ("excessive_buffer_overrun_errors", 0xf),
    ("port_rcv_errors", 0xffff),
    ("rx_icrc_encapsulated", u64::MAX),
];

const RETRANSMISSIONS: &[&str] = &[
    // NVIDIA's mlx5. The first is Soft-RoCE's too.
    "duplicate_request",
    "out_of_sequence",
    "packet_seq_err",
    "implied_nak_seq_err",
    "local_ack_timeout_err",
    "roce_adp_retrans",
    // Broadcom's bnxt_re.
    "to_retransmits",
    "seq_err_naks_rcvd",
    "dup_req",
    // Intel's irdma.
    "RetransSegs",
    // Soft-RoCE.
    "out_of_seq_request",
    "rcvd_seq_err",
    "completer_retry_err",
    "retry_exceeded_err",
];

/// The InfiniBand specification's, which mlx5 has on RoCE too, then bnxt_re's, irdma's and Soft-RoCE's.
const SENT: &[&str] = &["port_xmit_packets", "tx_pkts", "ip4OutPkts", "ip6OutPkts", "sent_pkts"];

const INFORMATIONAL_PARTS: &[&str] =
    &["err", "discard", "drop", "retr", "rnr", "cnp", "ecn", "out_of_buffer", "xmit_wait"];

impl CounterKind {
    /// The kind of the counter with this name, unless it counts other traffic.
    pub fn of(name: &str) -> Option<Self> {
        if ERRORS.iter().any(|(error, _)| *error == name) {
            Some(Self::Error)
        } else if RETRANSMISSIONS.contains(&name) {
            Some(Self::Retransmission)
        } else if SENT.contains(&name) {
            Some(Self::Sent)
        } else {
            let name = name.to_lowercase();
            INFORMATIONAL_PARTS
                .iter()
                .any(|part| name.contains(part))
                .then_some(Self::Informational)
        }
    }
}

/// Whether an error counter has saturated, and so would not show another error.
pub fn is_saturated(name: &str, value: u64) -> bool {
    ERRORS.contains(&(name, value))
}

/// The counters that have a [`CounterKind`], by port and name, of every device in `class`, which is
/// usually `/sys/class/infiniband`. It opens no device.
pub fn read(class: &Path) -> BTreeMap<String, BTreeMap<String, u64>> {
    let list = |directory: &Path| {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
    };
    let mut ports = BTreeMap::new();
    for (device, directory) in list(class) {
        for (number, port) in list(&directory.join("ports")) {
            let files = list(&port.join("counters")).chain(list(&port.join("hw_counters")));
            let values = files.filter(|(name, _)| CounterKind::of(name).is_some()).filter_map(
                |(name, file)| Some((name, fs::read_to_string(file).ok()?.trim().parse().ok()?)),
            );
            ports.insert(format!("{device}:{number}"), values.collect());
        }
    }
    ports
}
