//! Joins the connection service to the network, to SCM's sockets and to the workers.

use std::io;
use std::time::Instant;

use mcm_proto::{Action, Dialect, Extension, Reach, Service, StreamEvent, mcm};
use mio::Registry;
use mio::event::Event;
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
    sockets: Sockets,
    network_events: Vec<NetworkEvent>,
    stream_events: Vec<StreamEvent>,
}

impl Connections {
    pub fn new(
        config: &Config,
        network: Box<dyn Network>,
        registry: &Registry,
    ) -> io::Result<Self> {
        let seed = getrandom::u64().map_err(io::Error::other)?;
        let mut settings = config.service_settings(network.listen());
        settings.workers = config.worker_count();
        let mut service = Service::new(settings, seed);
        service.set_ports(network.ports());
        let sockets = Sockets::new(registry, tokens::SCM)?;
        Ok(Self {
            service,
            network,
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

    /// Moves news in and actions out until both run dry. Returns when to call it next.
    pub fn poll(&mut self, now: Instant, workers: &mut Workers) -> Option<Instant> {
        self.act(workers);
        for _ in 0..ROUNDS {
            let network_due = self.network.poll(now, &mut self.network_events);
            let sockets_due = self.sockets.poll(now, &mut self.stream_events);
            self.deliver(now, workers);
            // After the news, so that a reply which is already here beats its timer.
            if self.service.poll_deadline().is_some_and(|due| due <= now) {
                self.service.handle_timeout(now);
            }
            if !self.act(workers) {
                let due = [network_due, sockets_due, self.service.poll_deadline()];
                return due.into_iter().flatten().min();
            }
        }
        Some(now)
    }

    fn deliver(&mut self, now: Instant, workers: &mut Workers) {
        let service = &mut self.service;
        for event in self.network_events.drain(..) {
            match event {
                NetworkEvent::Datagram { port, dialect, from, bytes } => {
                    let (message, more) = bytes.split_at(bytes.len().min(mcm::Message::LEN));
                    match Extension::decode(more) {
                        Ok(more) => {
                            service.handle_extended(now, port, dialect, from, message, &more)
                        }
                        Err(_) => service.handle_datagram(now, port, dialect, from, &bytes),
                    }
                }
                NetworkEvent::Resolved { token, result } => {
                    service.handle_resolved(now, token, result);
                }
                NetworkEvent::Unreachable { route, cause } => {
                    service.handle_unreachable(now, route, &cause);
                }
                NetworkEvent::PortsChanged => {
                    let ports = self.network.ports();
                    workers.tell_all(|| Order::Ports(ports.clone()));
                    service.set_ports(ports);
                }
                NetworkEvent::PortLost(port) => workers.tell_all(|| Order::PortLost(port)),
            }
        }
        self.stream_events.drain(..).for_each(|event| service.handle_stream(now, event));
    }

    /// Carries out the service's actions. Returns whether any touched the network or a socket.
    fn act(&mut self, workers: &mut Workers) -> bool {
        let mut touched = false;
        while let Some(action) = self.service.poll_action() {
            touched |= !matches!(action, Action::Notice { .. });
            match action {
                Action::Notice { owner, notice } => {
                    workers.tell(owner.worker.into(), Order::Notice(owner, notice));
                }
                Action::Send { port, dialect, to, bytes, extension, reach } => {
                    let mut bytes = bytes.to_vec();
                    if reach != Reach::Bare
                        && dialect == Dialect::Mcm
                        && self.network.name() == "tcp"
                    {
                        extension.encode(&mut bytes);
                    }
                    self.network.send(port, dialect, to, &bytes);
                }
                Action::Resolve { token, port, dialect, target, .. } => {
                    self.network.resolve(token, port, dialect, target);
                }
                Action::CancelResolve { token } => self.network.cancel(token),
                Action::Stream(action) => self.sockets.apply(action),
            }
        }
        touched
    }
}
