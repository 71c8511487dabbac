//! Joins the connection service to the network, to SCM's sockets and to the workers.

use std::io;
use std::time::Instant;

use mcm_proto::{Action, KeyPolicy, LinkLayer, PortId, PortInfo, Reach, Service, StreamEvent};
use mio::Registry;
use mio::event::Event;
use proxy_io::gateway::{AdapterChannels, Carrier, Hop, Origin, Sizes};
use proxy_io::scm::Sockets;
use proxy_io::{Network, NetworkEvent};

use super::tokens;
use super::workers::Workers;
use crate::config::Config;
use crate::daemon::mail::Order;

/// The rounds of one pass. More than this, and the others of the control thread get a turn first.
const ROUNDS: usize = 8;

/// The connection service and its I/O.
pub struct Connections {
    pub service: Service,
    pub network: Box<dyn Network>,
    /// On verbs. On `tcp` all goes through the gateway.
    adapter: Option<AdapterChannels>,
    allow_unauthenticated: bool,
    ports: Vec<PortInfo>,
    sockets: Sockets,
    network_events: Vec<NetworkEvent>,
    stream_events: Vec<StreamEvent>,
}

impl Connections {
    pub fn new(
        config: &Config,
        mut network: Box<dyn Network>,
        registry: &Registry,
    ) -> io::Result<Self> {
        let seed = getrandom::u64().map_err(io::Error::other)?;
        let mut service = Service::new(config.service_settings(network.listen()), seed);
        let ports = network.ports();
        service.set_ports(ports.clone());
        let gateway = network.gateway();
        let on_verbs = gateway.carrier() == Carrier::Verbs;
        let adapter = on_verbs.then(|| AdapterChannels::new(gateway.keyring().clone()));
        let sockets = Sockets::new(registry, tokens::SCM)?;
        Ok(Self {
            service,
            network,
            adapter,
            allow_unauthenticated: config.allow_unauthenticated,
            ports,
            sockets,
            network_events: Vec::new(),
            stream_events: Vec::new(),
        })
    }

    /// Serves an event of the network or of an SCM socket.
    pub fn ready(&mut self, event: &Event) {
        if self.sockets.owns(event.token()) {
            self.sockets.ready(event);
        } else {
            self.network.ready(event);
        }
    }

    /// Moves events in and actions out until both run dry. Returns when to call it next.
    pub fn poll(&mut self, now: Instant, workers: &mut Workers) -> Option<Instant> {
        self.follow_keys();
        self.act(now, workers);
        for _ in 0..ROUNDS {
            let network_due = self.network.poll(now, &mut self.network_events);
            let sockets_due = self.sockets.poll(now, &mut self.stream_events);
            self.deliver(now, workers);
            // After the events, so that a reply which is already here beats its timer.
            if self.service.poll_deadline().is_some_and(|due| due <= now) {
                self.service.handle_timeout(now);
            }
            let acted = self.act(now, workers);
            let adapter_due = self.adapter.as_mut().and_then(|adapter| adapter.poll(now));
            if !(self.transmit() || acted) {
                let due = [network_due, sockets_due, adapter_due, self.service.poll_deadline()];
                return due.into_iter().flatten().min();
            }
        }
        Some(now)
    }

    /// Moves actions out, and takes nothing in.
    pub fn flush(&mut self, now: Instant, workers: &mut Workers) {
        self.act(now, workers);
        self.transmit();
    }

    /// A reload can add a `key_file` or take it away.
    fn follow_keys(&mut self) {
        let keyed = self.network.gateway().keyring().current().daemon.origin() == Origin::File;
        let allow_unauthenticated = self.allow_unauthenticated;
        self.service.set_key_policy(KeyPolicy { keyed, allow_unauthenticated });
    }

    fn port(&self, id: PortId) -> Option<&PortInfo> {
        self.ports.iter().find(|port| port.id == id)
    }

    fn deliver(&mut self, now: Instant, workers: &mut Workers) {
        for event in std::mem::take(&mut self.network_events) {
            let Some(event) = self.unseal(now, event) else { continue };
            let service = &mut self.service;
            match event {
                NetworkEvent::Datagram { port, dialect, from, bytes } => {
                    service.handle_datagram(now, port, dialect, from, &bytes);
                }
                NetworkEvent::Extended { port, dialect, from, bytes, extension } => {
                    service.handle_extended(now, port, dialect, from, &bytes, &extension);
                }
                NetworkEvent::Resolved { token, result } => {
                    service.handle_resolved(now, token, result);
                }
                NetworkEvent::Unreachable { route, cause } => {
                    service.handle_unreachable(now, route, &cause);
                }
                NetworkEvent::Refused { route, tenant, cause } => {
                    service.handle_refused(now, route, tenant, &cause);
                }
                NetworkEvent::Reset(route) => service.handle_reset(now, route),
                NetworkEvent::PortsChanged => {
                    self.ports = self.network.ports();
                    workers.tell_all(|| Order::Ports(self.ports.clone()));
                    service.set_ports(self.ports.clone());
                }
                NetworkEvent::PortLost(port) => workers.tell_all(|| Order::PortLost(port)),
            }
        }
        for event in self.stream_events.drain(..) {
            self.service.handle_stream(now, event);
        }
    }

    /// Passes a datagram from an adapter through its channel. Other events are left as they are.
    fn unseal(&mut self, now: Instant, event: NetworkEvent) -> Option<NetworkEvent> {
        match event {
            NetworkEvent::Datagram { port, dialect, from, bytes } if self.adapter.is_some() => {
                let local = self.port(port)?.route(dialect);
                self.adapter.as_mut()?.receive(now, port, dialect, local, from, bytes)
            }
            event => Some(event),
        }
    }

    /// Gives the adapter what its channels have to send. Returns whether there was any.
    fn transmit(&mut self) -> bool {
        let mut sent = false;
        while let Some((hop, bytes)) =
            self.adapter.as_mut().and_then(AdapterChannels::poll_transmit)
        {
            self.network.send(hop.port, hop.dialect, hop.remote, &bytes);
            sent = true;
        }
        sent
    }

    /// Carries out the service's actions. Returns whether any touched the network or a socket.
    fn act(&mut self, now: Instant, workers: &mut Workers) -> bool {
        let mut touched = false;
        while let Some(action) = self.service.poll_action() {
            touched |= !matches!(action, Action::Notice { .. });
            match action {
                Action::Notice { owner, notice } => {
                    workers.tell(owner.worker.into(), Order::Notice(owner, notice));
                }
                Action::Send { port, dialect, to, bytes, extension, reach } => {
                    let hop = self.port(port).map(|info| {
                        let infiniband = info.link_layer == LinkLayer::InfiniBand;
                        Hop { port, dialect, local: info.route(dialect), remote: to, infiniband }
                    });
                    match (&mut self.adapter, hop) {
                        (Some(adapter), Some(hop)) => {
                            adapter.send(now, hop, bytes, extension, reach)
                        }
                        // The fabric says that the port is gone, and sends nothing.
                        (Some(_), None) => self.network.send(port, dialect, to, &[]),
                        (None, _) if reach == Reach::Bare => {
                            self.network.gateway().send(dialect, to, &bytes)
                        }
                        (None, _) => {
                            self.network.gateway().send_extended(dialect, to, &bytes, &extension)
                        }
                    }
                }
                // On an adapter a raw address is completed from the port, with no query.
                Action::Resolve { token, port, dialect, target, .. }
                    if self.adapter.is_some() && !target.needs_query() =>
                {
                    self.network.resolve(token, port, dialect, target);
                }
                Action::Resolve { token, port, dialect, target, tenant } => {
                    self.network.gateway().query(
                        token,
                        port,
                        dialect,
                        target,
                        tenant,
                        Sizes::default(),
                    );
                }
                Action::CancelResolve { token } => self.network.cancel(token),
                Action::Stream(action) => self.sockets.apply(action),
            }
        }
        touched
    }
}
