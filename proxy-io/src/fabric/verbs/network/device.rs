//! A device as the control thread holds it.

use std::io;
use std::sync::Arc;

use mcm_proto::{Dialect, LinkLayer, PortId, PortInfo, Route};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::datagrams::{Datagrams, SLOT};
use crate::NetworkEvent;
use crate::fabric::Options;
use crate::fabric::host::{is_selected, memlock_limit};
use crate::fabric::verbs::port::Port;
use crate::fabric::verbs::sys::{AsyncEvent, Channel, Context, Domain};

/// A port and its datagram queue pairs.
pub struct Endpoint {
    pub port: Arc<Port>,
    mcm: Datagrams,
    ucm: Datagrams,
}

impl Endpoint {
    /// The queue pair of a dialect.
    pub fn datagrams(&mut self, dialect: Dialect) -> &mut Datagrams {
        if dialect == Dialect::Mcm { &mut self.mcm } else { &mut self.ucm }
    }

    /// The sends that failed on this port.
    pub fn failed(&self) -> u64 {
        self.mcm.failed + self.ucm.failed
    }
}

/// An open device with the ports that we serve.
pub struct Device {
    pub endpoints: Vec<Endpoint>,
    pub domain: Arc<Domain>,
    channel: Arc<Channel>,
    pub serial: u64,
    depth: u32,
    /// Whether its ports should be queried again.
    pub stale: bool,
    /// Why it can no longer be used.
    pub lost: Option<&'static str>,
}

impl Device {
    /// Opens a device, with its descriptors under `token`. `id_of` names a port by its number.
    pub fn open(
        name: &str,
        serial: u64,
        options: &Options,
        (registry, token): (&Registry, Token),
        mut id_of: impl FnMut(u8) -> PortId,
    ) -> io::Result<Self> {
        let context = Context::open(name)?;
        let (domain, channel) = (Domain::new(&context)?, Channel::new(&context)?);
        // Under a tight limit, nearly all locked memory is left for the clients.
        let affordable = memlock_limit().map_or(u64::MAX, |limit| (limit / 64 / SLOT).max(16));
        let most = affordable.min(context.limits.max_qp_wr.into()) as u32;
        let depth = options.cm_depth.min(most).max(1);
        let mut endpoints = Vec::new();
        for number in 1..=context.limits.port_count {
            if is_selected(options.device.as_deref(), name, Some(number)) {
                let open = |dialect| Datagrams::new(&domain, &channel, number, dialect, depth);
                let (mcm, ucm) = (open(Dialect::Mcm)?, open(Dialect::Ucm)?);
                let (id, mcm_qpn, ucm_qpn) = (id_of(number), mcm.number(), ucm.number());
                let names = PortInfo { id, number, mcm_qpn, ucm_qpn, ..PortInfo::default() };
                let port = Port::new(names, serial, &context, context.port(number)?, options);
                announce(&port.info, options);
                endpoints.push(Endpoint { port: Arc::new(port), mcm, ucm });
            }
        }
        for fd in [context.event_fd(), channel.fd()] {
            registry.register(&mut SourceFd(&fd), token, Interest::READABLE)?;
        }
        Ok(Self { endpoints, domain, channel, serial, depth, stale: false, lost: None })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.domain.context.name
    }

    /// Takes its descriptors out of the event loop. A lookup may keep them open a little longer.
    pub fn deregister(&self, registry: &Registry) {
        for fd in [self.domain.context.event_fd(), self.channel.fd()] {
            let _ = registry.deregister(&mut SourceFd(&fd));
        }
    }

    /// Reads what its descriptors have to say.
    pub fn read_events(&mut self) {
        while self.lost.is_none() {
            match self.domain.context.next_event() {
                Some(AsyncEvent::Fatal(cause)) => self.lost = Some(cause),
                Some(_) => self.stale = true,
                None => break,
            }
        }
        while self.channel.next_wake_up().is_some() {
            for endpoint in &mut self.endpoints {
                endpoint.mcm.disarm();
                endpoint.ucm.disarm();
            }
        }
    }

    /// Appends the datagrams that have arrived, and says whether more may wait.
    pub fn poll(&mut self, options: &Options, events: &mut Vec<NetworkEvent>) -> bool {
        let mut more = false;
        for Endpoint { port, mcm, ucm } in &mut self.endpoints {
            let roce = port.info.link_layer == LinkLayer::Roce;
            for (dialect, datagrams) in [(Dialect::Mcm, mcm), (Dialect::Ucm, ucm)] {
                more |= datagrams.poll(|arrival| {
                    let (qpn, gid) = arrival.from;
                    let route = |gid| {
                        let ours = port.info.gids.contains(&gid);
                        let lid = if ours { port.info.lid } else { options.lids.lid_of(gid.ip()) };
                        Route { gid, lid, qpn }
                    };
                    let (from, bytes) = (gid.filter(|_| roce).map(route), arrival.bytes);
                    events.push(NetworkEvent::Datagram {
                        port: port.info.id,
                        dialect,
                        from,
                        bytes,
                    });
                });
                self.stale |= datagrams.broken;
            }
        }
        more
    }

    /// Queries its ports, replaces broken queue pairs, and says whether anything has changed.
    pub fn refresh(&mut self, options: &Options) -> io::Result<bool> {
        let (context, mut changed) = (&self.domain.context, false);
        self.stale = false;
        for endpoint in &mut self.endpoints {
            let number = endpoint.port.info.number;
            for dialect in [Dialect::Mcm, Dialect::Ucm] {
                let datagrams = endpoint.datagrams(dialect);
                datagrams.forget_handles();
                if datagrams.broken {
                    *datagrams =
                        Datagrams::new(&self.domain, &self.channel, number, dialect, self.depth)?;
                }
            }
            let (mcm_qpn, ucm_qpn) = (endpoint.mcm.number(), endpoint.ucm.number());
            let names = PortInfo { mcm_qpn, ucm_qpn, ..endpoint.port.info.clone() };
            let port = Port::new(names, self.serial, context, context.port(number)?, options);
            if port != *endpoint.port {
                let summary = |info: &PortInfo| (info.active, info.route(Dialect::Mcm));
                if summary(&port.info) != summary(&endpoint.port.info) {
                    announce(&port.info, options);
                }
                (endpoint.port, changed) = (Arc::new(port), true);
            }
        }
        Ok(changed)
    }
}

fn announce(port: &PortInfo, options: &Options) {
    let PortInfo { device, number, lid, link_layer, .. } = port;
    match options.gid_index {
        _ if port.active => {
            let gid = port.gid.ip();
            tracing::info!(
                "{device} port {number} is active: {link_layer:?}, GID {gid}, LID {lid:#x}"
            );
        }
        Some(index) if port.gids.is_empty() => {
            tracing::warn!(
                "{device} port {number} has no GID at `gid_index` {index}; waiting for one"
            );
        }
        _ => tracing::warn!("{device} port {number} is down; waiting for it"),
    }
}
