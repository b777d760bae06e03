//! Where an agent waits for a parent that did not start it.

use std::{
    env,
    io::{self, Write},
    net::{IpAddr, TcpListener, ToSocketAddrs, UdpSocket},
    os::fd::OwnedFd,
};

use anyhow::{Context, Result};
use twill_bootstrap::pmi::listener::{self as local, Tokens};
use twill_transport::JobKey;

use super::{frame, link::ToParent, socket::Acceptor};
use crate::{Poller, Ready, tree::Endpoint};

pub enum Listener {
    /// For a process on this host that a new parent has started by a remote shell.
    Local(local::Listener, Tokens),
    /// With the agent's token.
    Network(Acceptor, [u8; 16]),
}

impl Listener {
    pub fn local() -> io::Result<Self> {
        Ok(Self::Local(local::Listener::bind()?, Tokens::random()?))
    }

    /// Listens on the network that Slurm itself uses between this node and `srun`.
    pub fn network() -> Result<(Self, Endpoint)> {
        let ip = own_address().context("cannot find this node's address")?;
        let socket =
            TcpListener::bind((ip, 0)).with_context(|| format!("cannot listen on {ip}"))?;
        let (parent_token, agent_token) = (JobKey::random()?.0, JobKey::random()?.0);
        let endpoint = Endpoint { address: socket.local_addr()?, parent_token, agent_token };
        Ok((Self::Network(Acceptor::new(socket, parent_token)?, agent_token), endpoint))
    }

    /// What a parent needs to adopt this agent, besides its contact.
    pub fn address(&self) -> String {
        match self {
            Self::Local(listener, tokens) => listener.address(tokens),
            Self::Network(..) => String::new(),
        }
    }

    pub fn watch<'a>(&'a self, poller: &mut Poller<'a>) {
        match self {
            Self::Local(listener, _) => poller.readable(listener),
            Self::Network(acceptor, _) => acceptor.watch(poller),
        }
    }

    /// The connection of a parent that has shown its token.
    pub fn accept(&mut self, ready: &Ready) -> Option<OwnedFd> {
        match self {
            Self::Local(listener, tokens) if ready.contains(&*listener) => {
                let request = listener.requests().filter(|request| request.has(tokens)).last()?;
                request.accept(tokens).ok().map(Into::into)
            }
            Self::Local(..) => None,
            Self::Network(acceptor, token) => {
                let mut socket = acceptor.accept(ready)?;
                let reply = [frame::greeting(), frame::encode(&ToParent::Token(*token))].concat();
                socket.write_all(&reply).ok().map(|()| socket.into())
            }
        }
    }
}

/// The address from which this node reaches `srun`, or else the one that its name has.
fn own_address() -> Option<IpAddr> {
    let toward_srun = || {
        let srun: IpAddr = env::var("SLURM_LAUNCH_NODE_IPADDR").ok()?.parse().ok()?;
        // This chooses a route, and sends nothing.
        let socket = UdpSocket::bind(if srun.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect((srun, 1)).ok()?;
        Some(socket.local_addr().ok()?.ip())
    };
    let named = || Some((twill_transport::host_name(), 0).to_socket_addrs().ok()?.next()?.ip());
    toward_srun().or_else(named)
}
