use twill_transport::{Identity, Transport, settings::Settings};

pub fn open_on_loopback(identity: Identity) -> Box<dyn Transport> {
    let settings = Settings::from_vars([("TWILL_TCP_INTERFACE", "lo")]).unwrap();
    twill_transport_tcp::open(identity, &settings).unwrap()
}
