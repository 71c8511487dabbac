//! The `tcp` fabric: datagrams over UDP, and a TCP stream for each queue pair, on one port number.
//!
//! What the streams carry is [`soft_proto`]'s. Here is its I/O: sockets, their handshake and
//! encryption, and the pipes between queue pairs of one daemon.

mod dial;
mod doorbell;
pub mod handshake;
mod kernel;
mod listener;
mod loopback;
mod mailbox;
pub mod records;
mod site;
mod socket;
mod stream;
mod transport;

use std::io;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Instant;

use mcm_proto::{DeviceLimits, Dialect, LinkLayer, PortId, PortInfo, Route, Target};
use mio::{Registry, Token};
use soft_proto::MAX_QPS;

use super::Options;
use crate::gateway::{Carrier, Gateway};
use crate::{FABRIC_TOKENS, FabricDriver, Network, NetworkEvent};
use listener::Listener;
use mailbox::Directory;
use site::Site;

const GATEWAY_TOKEN: Token = Token(FABRIC_TOKENS);
const LISTENER_TOKEN: Token = Token(FABRIC_TOKENS + 1);

/// Binds the `listen` address, for the control thread whose event loop has `registry`.
pub fn open(options: &Options, registry: &Registry) -> io::Result<Box<dyn Network>> {
    let mut gateway = Gateway::open(options, Carrier::Tcp, registry, GATEWAY_TOKEN)?;
    let socket =
        gateway.take_listener().ok_or_else(|| io::Error::other("no TCP port was bound"))?;
    if gateway.listen().ip().to_canonical().is_loopback() {
        kernel::prefer_reno(&socket2::SockRef::from(&socket));
    }
    let site = Site {
        listen: gateway.listen(),
        keys: options.keys.clone(),
        encrypt: options.encrypt,
        peer_timeout: options.peer_timeout,
        directory: Directory::default(),
    };
    let listener =
        Listener::new(socket, site.clone(), options.half_open_limit, registry, LISTENER_TOKEN)?;
    Ok(Box::new(TcpNetwork { gateway, listener, site }))
}

struct TcpNetwork {
    gateway: Gateway,
    listener: Listener,
    site: Site,
}

impl Network for TcpNetwork {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn listen(&self) -> SocketAddr {
        self.site.listen
    }

    fn gateway(&mut self) -> &mut Gateway {
        &mut self.gateway
    }

    fn stream_listener(&self) -> Option<RawFd> {
        Some(self.listener.fd())
    }

    fn ports(&self) -> Vec<PortInfo> {
        let Route { lid, gid, qpn } = self.gateway.route();
        let limits = DeviceLimits {
            firmware: env!("CARGO_PKG_VERSION").into(),
            port_count: 1,
            max_mr_size: 1 << 46,
            max_qp: MAX_QPS,
            max_qp_wr: 1 << 16,
            max_mr: 1 << 24,
            max_pd: 1 << 24,
            max_srq_wr: 1 << 20,
            max_reads_in: 128,
            max_reads_out: 128,
            atomics: true,
            in_order: true,
            ..DeviceLimits::default()
        };
        vec![PortInfo {
            host: gid,
            host_lid: lid,
            id: PortId(0),
            device: self.name().into(),
            number: 1,
            link_layer: LinkLayer::Tcp,
            active: true,
            lid,
            gid,
            stock_gid: gid,
            gids: vec![gid],
            mcm_qpn: qpn,
            ucm_qpn: qpn,
            mtu: 5,
            limits,
        }]
    }

    fn worker(&mut self, index: u16, registry: &Registry) -> io::Result<Box<dyn FabricDriver>> {
        Ok(Box::new(transport::open(index, self.site.clone(), registry)?))
    }

    fn send(&mut self, _port: PortId, dialect: Dialect, to: Route, bytes: &[u8]) {
        self.gateway.send(dialect, to, bytes);
    }

    fn resolve(&mut self, token: u64, port: PortId, dialect: Dialect, target: Target) {
        self.gateway.resolve(token, port, dialect, target);
    }

    fn cancel(&mut self, token: u64) {
        self.gateway.cancel(token);
    }

    fn ready(&mut self, event: &mio::event::Event) {
        match event.token() {
            GATEWAY_TOKEN => self.gateway.ready(),
            token => self.listener.ready(token),
        }
    }

    fn poll(&mut self, now: Instant, events: &mut Vec<NetworkEvent>) -> Option<Instant> {
        self.gateway.poll(now, events).into_iter().chain(self.listener.poll(now)).min()
    }

    fn counters(&self) -> Vec<(&'static str, &'static str, u64)> {
        let mut counters = self.gateway.counters();
        counters.extend(self.listener.counters());
        counters
    }
}
