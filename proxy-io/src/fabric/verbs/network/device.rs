//! A device as the control thread holds it.

use std::io;
use std::sync::Arc;

use mcm_proto::{Dialect, LinkLayer, PortId, PortInfo, Route};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::datagrams::{Datagrams, SLOT};
use super::trial;
use crate::NetworkEvent;
use crate::fabric::Options;
use crate::fabric::host::{is_selected, memlock_limit};
use crate::fabric::verbs::port::{Port, PortFacts, PortProblem, mtu_bytes};
use crate::fabric::verbs::sys::{AsyncEvent, Channel, Context, DeviceFault, Domain};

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

    /// Drops the cached address handles.
    pub fn forget_handles(&mut self) {
        self.mcm.forget_handles();
        self.ucm.forget_handles();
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
    pub lost: Option<DeviceFault>,
}

impl Device {
    /// Opens a device. `id_of` names a port by its number.
    pub fn open(
        name: &str,
        serial: u64,
        options: &Options,
        mut id_of: impl FnMut(u8) -> PortId,
    ) -> io::Result<Self> {
        let context = Context::open(name)?;
        let (domain, channel) = (Domain::new(&context)?, Channel::new(&context)?);
        let inline_size = trial::inline_size(&domain, options.inline_size)?;
        // Under a tight limit, nearly all locked memory is left for the clients.
        let affordable = memlock_limit().map_or(u64::MAX, |limit| (limit / 64 / SLOT).max(16));
        let most = affordable.min(context.limits.max_qp_wr.into()) as u32;
        let depth = options.cm_depth.min(most).max(1);
        let mut endpoints = Vec::new();
        for number in 1..=context.limits.port_count {
            if !is_selected(options.device.as_deref(), name, Some(number)) {
                continue;
            }
            let (device, limits) = (name.to_owned(), context.limits.clone());
            let info =
                PortInfo { id: id_of(number), device, number, limits, ..PortInfo::default() };
            let facts = PortFacts::query(&context, number)?;
            let mut port = Port::new(info, (serial, inline_size), &facts, options);
            let open = |dialect| Datagrams::new(&domain, &channel, &port, dialect, depth);
            let (mcm, ucm) = (open(Dialect::Mcm)?, open(Dialect::Ucm)?);
            (port.info.mcm_qpn, port.info.ucm_qpn) = (mcm.number(), ucm.number());
            ask_order(&domain, &mut port);
            endpoints.push(Endpoint { port: Arc::new(port), mcm, ucm });
        }
        Ok(Self { endpoints, domain, channel, serial, depth, stale: false, lost: None })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.domain.context.name
    }

    /// Puts its descriptors in the event loop, and logs its ports.
    pub fn serve(&self, registry: &Registry, token: Token) -> io::Result<()> {
        for fd in [self.domain.context.event_fd(), self.channel.fd()] {
            registry.register(&mut SourceFd(&fd), token, Interest::READABLE)?;
        }
        for endpoint in &self.endpoints {
            announce(&endpoint.port);
        }
        Ok(())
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
                Some(AsyncEvent::Fatal(fault)) => self.lost = Some(fault),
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

    /// Takes a cheap look at its ports, since not every driver announces every change.
    pub fn glance(&mut self) {
        self.stale |= self.endpoints.iter().any(|Endpoint { port, .. }| {
            !port.info.active || self.domain.context.port(port.info.number).ok() != Some(port.state)
        });
    }

    /// Appends the datagrams that have arrived, and says whether more may wait.
    pub fn poll(&mut self, options: &Options, events: &mut Vec<NetworkEvent>) -> bool {
        let mut more = false;
        for Endpoint { port, mcm, ucm } in &mut self.endpoints {
            let roce = port.info.link_layer == LinkLayer::Roce;
            for (dialect, datagrams) in [(Dialect::Mcm, mcm), (Dialect::Ucm, ucm)] {
                more |= datagrams.poll(|arrival| {
                    // Its queue pairs are then in some other partition than the one that was set.
                    if let Some(PortProblem::NotInPartition(_)) = port.problem {
                        return;
                    }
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

    /// Queries its ports, replaces the queue pairs that are broken or in the wrong partition, and
    /// says whether anything has changed.
    pub fn refresh(&mut self, options: &Options) -> io::Result<bool> {
        let mut changed = false;
        self.stale = false;
        for endpoint in &mut self.endpoints {
            let old = endpoint.port.clone();
            let facts = PortFacts::query(&self.domain.context, old.info.number)?;
            let mut port =
                Port::new(old.info.clone(), (self.serial, old.inline_size), &facts, options);
            for dialect in [Dialect::Mcm, Dialect::Ucm] {
                let datagrams = endpoint.datagrams(dialect);
                if datagrams.broken || port.pkey_index != old.pkey_index {
                    *datagrams =
                        Datagrams::new(&self.domain, &self.channel, &port, dialect, self.depth)?;
                }
            }
            (port.info.mcm_qpn, port.info.ucm_qpn) = (endpoint.mcm.number(), endpoint.ucm.number());
            if !old.info.active {
                ask_order(&self.domain, &mut port);
            }
            if port != *old {
                let summary = |port: &Port| {
                    (port.problem, port.info.route(Dialect::Mcm), port.info.mtu, port.pkey)
                };
                if summary(&port) != summary(&old) {
                    announce(&port);
                }
                endpoint.forget_handles();
                (endpoint.port, changed) = (Arc::new(port), true);
            }
        }
        Ok(changed)
    }
}

/// Finds out whether a port that has become active stores data in order. In doubt, it does not.
fn ask_order(domain: &Arc<Domain>, port: &mut Port) {
    if port.info.active {
        port.info.limits.in_order = trial::stores_in_order(domain, port).unwrap_or(false);
    }
}

fn announce(port: &Port) {
    let PortInfo { device, number, lid, link_layer, gid, mtu, .. } = &port.info;
    match port.problem {
        Some(problem) => tracing::warn!("{device} port {number} {problem}; waiting for it"),
        None => tracing::info!(
            "{device} port {number} is active: {link_layer:?}, GID {}, LID {lid:#x}, P_Key \
             {:#06x}, MTU {}, {} bytes inline",
            gid.ip(),
            port.pkey,
            mtu_bytes(*mtu),
            port.inline_size,
        ),
    }
}
