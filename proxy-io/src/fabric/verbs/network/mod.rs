//! The control thread's side: devices that come and go, their ports, and CM datagrams.

mod datagrams;
mod device;
mod trial;
mod watcher;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mcm_proto::{Dialect, LogLimit, PortId, PortInfo, Route, Target, limited};
use mio::event::Event;
use mio::{Registry, Token};
use mix_proto::model::PathOptions;

use self::datagrams::Sent;
use self::device::{Device, Endpoint};
use self::watcher::{DeviceList, InterfaceEvents};
use super::port::{Port, PortTable};
use super::sys::{AddressHandle, Destination, DeviceFault, device_names};
use super::threads::{Mailbox, MailboxSender, ThreadPool};
use super::worker::{Message, VerbsFabric};
use crate::fabric::Options;
use crate::fabric::host::is_selected;
use crate::gateway::{Carrier, Gateway};
use crate::{FABRIC_TOKENS, FabricDriver, Network, NetworkEvent};

const GATEWAY: Token = Token(FABRIC_TOKENS);
const LOOKUPS: Token = Token(FABRIC_TOKENS + 1);
const DEVICES: Token = Token(FABRIC_TOKENS + 2);
const INTERFACES: Token = Token(FABRIC_TOKENS + 3);

/// How often to look for the changes that nothing announces.
const WATCH_EVERY: Duration = Duration::from_secs(1);
/// On RoCE an address handle holds a MAC address, which can move.
const FORGET_HANDLES_EVERY: Duration = Duration::from_secs(30);

/// An address handle from a side thread.
struct Lookup {
    serial: u64,
    port: PortId,
    dialect: Dialect,
    path: Destination,
    result: io::Result<AddressHandle>,
}

/// The verbs fabric's [`Network`].
pub struct VerbsNetwork {
    options: Options,
    registry: Registry,
    gateway: Gateway,
    devices: Vec<Device>,
    last_serial: u64,
    /// Device name and port number, by `PortId`.
    names: Vec<(String, u8)>,
    /// The ports, the default one first.
    ports: Vec<PortInfo>,
    table: PortTable,
    /// Why each of these devices would not open when last tried.
    failures: HashMap<String, String>,
    device_list: DeviceList,
    interface_events: InterfaceEvents,
    next_watch: Instant,
    next_forgetting: Instant,
    workers: Vec<MailboxSender<Message>>,
    pinning: ThreadPool,
    resolving: ThreadPool,
    lookups: Mailbox<Lookup>,
    devices_ready: bool,
    events: Vec<NetworkEvent>,
    log_limit: LogLimit,
    dropped: u64,
    devices_lost: u64,
}

/// Opens a device as the fabric would, to see whether it can, and describes its ports.
pub fn try_device(name: &str, options: &Options) -> io::Result<Vec<Port>> {
    let device = Device::open(name, 0, options, |number| PortId(number.into()))?;
    let ports: Vec<_> = device.endpoints.iter().map(|end| Port::clone(&end.port)).collect();
    if let Some(port) = ports.iter().find(|port| port.info.active) {
        trial::address_datagram(&device.domain, port)?;
    }
    Ok(ports)
}

impl VerbsNetwork {
    /// Opens the devices that are there. Fails only without libibverbs or the `listen` address.
    pub fn open(options: &Options, registry: &Registry) -> io::Result<Self> {
        let (device_list, present, now) = (DeviceList::new(), device_names()?, Instant::now());
        let mut network = Self {
            options: options.clone(),
            registry: registry.try_clone()?,
            gateway: Gateway::open(options, Carrier::Verbs, registry, GATEWAY)?,
            devices: Vec::new(),
            last_serial: 0,
            names: Vec::new(),
            ports: Vec::new(),
            table: PortTable::default(),
            failures: HashMap::new(),
            device_list,
            interface_events: InterfaceEvents::new(registry, INTERFACES)?,
            next_watch: now + WATCH_EVERY,
            next_forgetting: now + FORGET_HANDLES_EVERY,
            workers: Vec::new(),
            pinning: ThreadPool::new("mpxyd-pin", 3)?,
            resolving: ThreadPool::new("mpxyd-path", 2)?,
            lookups: Mailbox::new(registry, LOOKUPS)?,
            devices_ready: true,
            events: Vec::new(),
            log_limit: LogLimit::default(),
            dropped: 0,
            devices_lost: 0,
        };
        network.open_new(&present);
        network.publish();
        if network.ports.is_empty() && network.failures.is_empty() {
            let wanted = options.device.as_deref().unwrap_or("an RDMA device");
            tracing::warn!("waiting for {wanted}; found {present:?}. `mpxyd doctor` says more");
        }
        Ok(network)
    }

    /// Opens those of `present` that are not open yet, and says whether there were any.
    fn open_new(&mut self, present: &[String]) -> bool {
        let before = self.devices.len();
        self.failures.retain(|name, _| present.contains(name));
        for name in present {
            let wanted = is_selected(self.options.device.as_deref(), name, None);
            if !wanted || self.devices.iter().any(|device| device.name() == name) {
                continue;
            }
            self.last_serial += 1;
            let id_of = |number| {
                let port = (name.clone(), number);
                let known = self.names.iter().position(|known| *known == port);
                PortId(known.unwrap_or_else(|| {
                    self.names.push(port);
                    self.names.len() - 1
                }) as u16)
            };
            let opened = Device::open(name, self.last_serial, &self.options, id_of);
            match opened.and_then(|device| device.serve(&self.registry, DEVICES).map(|()| device)) {
                Ok(device) => {
                    self.failures.remove(name);
                    self.devices.push(device);
                }
                Err(error) => {
                    let cause = error.to_string();
                    if self.failures.insert(name.clone(), cause.clone()) != Some(cause) {
                        tracing::error!("{name} cannot be used for now: {error}");
                    }
                }
            }
        }
        self.devices.len() > before
    }

    /// Looks for devices that have come or gone, and says whether any has come.
    fn watch(&mut self) -> bool {
        for device in &mut self.devices {
            device.glance();
        }
        if !self.device_list.is_unsettled() && self.failures.is_empty() {
            return false;
        }
        let Ok(present) = device_names() else { return false };
        for device in &mut self.devices {
            if !present.iter().any(|name| name == device.name()) {
                device.lost = Some(DeviceFault::Removed);
            }
        }
        self.open_new(&present)
    }

    /// Lets go of the devices that are lost, and says whether there were any.
    fn close_lost(&mut self) -> bool {
        let lost: Vec<_> = self.devices.extract_if(.., |device| device.lost.is_some()).collect();
        for device in &lost {
            let Some(cause) = device.lost else { continue };
            tracing::error!("{} is gone, and its connections with it: {cause}", device.name());
            device.deregister(&self.registry);
            for endpoint in &device.endpoints {
                self.table.write().remove(&endpoint.port.info.id);
                self.events.push(NetworkEvent::PortLost(endpoint.port.info.id));
                self.dropped += endpoint.failed();
            }
            for worker in &self.workers {
                worker.send(Message::DeviceLost(device.serial, cause));
            }
            self.device_list.unsettle();
            self.devices_lost += 1;
        }
        !lost.is_empty()
    }

    /// Tells the workers and the gateway about the ports.
    fn publish(&mut self) {
        let ports = self.devices.iter().flat_map(|device| &device.endpoints).map(|end| &end.port);
        *self.table.write() = ports.clone().map(|port| (port.info.id, port.clone())).collect();
        let Route { gid: host, lid: host_lid, .. } = self.gateway.route();
        self.ports = ports.map(|port| PortInfo { host, host_lid, ..port.info.clone() }).collect();
        let listen = self.options.listen.ip().into();
        self.ports.sort_by_key(|port| (!port.gids.contains(&listen), port.id));
        self.gateway.set_ports(self.ports.clone());
        for worker in &self.workers {
            worker.send(Message::PortsChanged);
        }
    }

    fn endpoint(&mut self, port: PortId) -> Option<&mut Endpoint> {
        let mut endpoints = self.devices.iter_mut().flat_map(|device| &mut device.endpoints);
        endpoints.find(|endpoint| endpoint.port.info.id == port)
    }

    /// `to`, complete enough to be reached from `port`.
    fn complete(&self, port: PortId, dialect: Dialect, to: Route) -> Result<Route, String> {
        let port = self.table.read().get(&port).cloned().ok_or("the local device is gone")?;
        if to.gid.is_zero() && to.lid == port.info.lid {
            return Ok(Route { qpn: to.qpn, ..port.info.route(dialect) });
        }
        port.complete(to, &self.options.lids).map_err(|error| error.to_string())
    }

    fn finish_lookup(&mut self, lookup: Lookup, now: Instant) {
        let Lookup { serial, port, dialect, path, result } = lookup;
        let Some(endpoint) = self.endpoint(port).filter(|end| end.port.serial == serial) else {
            return;
        };
        let cause = result
            .as_ref()
            .err()
            .map(|error| format!("{} has no path to {path}: {error}", endpoint.port.info.device));
        let routes = endpoint.datagrams(dialect).looked_up(path, result.ok());
        let Some(cause) = cause else { return };
        limited!(self.log_limit, now, warn, "{cause}");
        let event = |route| NetworkEvent::Unreachable { route, cause: cause.clone() };
        self.events.extend(routes.into_iter().map(event));
    }

    fn tell(&mut self, event: NetworkEvent) {
        self.events.push(event);
        self.gateway.nudge();
    }
}

impl Network for VerbsNetwork {
    fn name(&self) -> &'static str {
        "verbs"
    }

    fn listen(&self) -> SocketAddr {
        self.gateway.listen()
    }

    fn gateway(&mut self) -> &mut Gateway {
        &mut self.gateway
    }

    fn ports(&self) -> Vec<PortInfo> {
        self.ports.clone()
    }

    fn worker(&mut self, _index: u16, registry: &Registry) -> io::Result<Box<dyn FabricDriver>> {
        let fabric = VerbsFabric::new(&self.options, &self.table, &self.pinning, registry)?;
        self.workers.push(fabric.sender());
        Ok(Box::new(fabric))
    }

    fn send(&mut self, port: PortId, dialect: Dialect, to: Route, bytes: &[u8]) {
        let complete = match self.complete(port, dialect, to) {
            Ok(complete) => complete,
            Err(cause) => return self.tell(NetworkEvent::Unreachable { route: to, cause }),
        };
        let Options { service_level, traffic_class, .. } = self.options;
        let options = PathOptions { service_level, traffic_class, ..PathOptions::default() };
        for device in &mut self.devices {
            let mut endpoints = device.endpoints.iter_mut();
            let Some(endpoint) = endpoints.find(|end| end.port.info.id == port) else { continue };
            if !endpoint.port.info.active {
                // The message is lost, and a retry may find the port up again.
                self.dropped += 1;
                return;
            }
            let from = endpoint.port.info.gid_towards(complete.gid);
            let path = match endpoint.port.destination(complete, from, &options) {
                Ok(path) => path,
                Err(error) => {
                    return self
                        .tell(NetworkEvent::Unreachable { route: to, cause: error.to_string() });
                }
            };
            match endpoint.datagrams(dialect).send(path, to, bytes) {
                Sent::Accepted => {}
                Sent::Dropped => self.dropped += 1,
                Sent::NeedsLookup => {
                    let (domain, serial) = (device.domain.clone(), device.serial);
                    self.resolving.run(&self.lookups.sender, move || {
                        let result = AddressHandle::new(&domain, &path);
                        Lookup { serial, port, dialect, path, result }
                    });
                }
            }
        }
    }

    fn resolve(&mut self, token: u64, port: PortId, dialect: Dialect, target: Target) {
        match target {
            Target::Ip(_) => self.gateway.resolve(token, port, dialect, target),
            Target::Raw(address) => {
                let result = self.complete(port, dialect, address.qp);
                self.tell(NetworkEvent::Resolved { token, result });
            }
        }
    }

    fn cancel(&mut self, token: u64) {
        self.gateway.cancel(token);
    }

    fn ready(&mut self, event: &Event) {
        match event.token() {
            GATEWAY => self.gateway.ready(),
            DEVICES => self.devices_ready = true,
            INTERFACES => {
                self.interface_events.drain();
                for device in &mut self.devices {
                    device.stale = true;
                }
            }
            _ => {}
        }
    }

    fn poll(&mut self, now: Instant, events: &mut Vec<NetworkEvent>) -> Option<Instant> {
        if std::mem::take(&mut self.devices_ready) {
            for device in &mut self.devices {
                device.read_events();
            }
        }
        while let Some(lookup) = self.lookups.take() {
            self.finish_lookup(lookup, now);
        }
        let mut changed = false;
        if now >= self.next_watch {
            self.next_watch = now + WATCH_EVERY;
            changed = self.watch();
        }
        let forget = now >= self.next_forgetting;
        if forget {
            self.next_forgetting = now + FORGET_HANDLES_EVERY;
            for endpoint in self.devices.iter_mut().flat_map(|device| &mut device.endpoints) {
                endpoint.forget_handles();
            }
        }
        let mut more = false;
        for device in self.devices.iter_mut().filter(|device| device.lost.is_none()) {
            if device.stale || forget {
                match device.refresh(&self.options) {
                    Ok(differs) => changed |= differs,
                    Err(_) => device.lost = Some(DeviceFault::Silent),
                }
            }
            more |= device.poll(&self.options, &mut self.events) || device.stale;
        }
        events.append(&mut self.events);
        let gateway_due = self.gateway.poll(now, events);
        // With a wildcard `listen`, the gateway follows the host's address.
        changed |= self.ports.iter().any(|port| port.host != self.gateway.route().gid);
        if self.close_lost() || changed {
            self.publish();
            events.append(&mut self.events);
            events.push(NetworkEvent::PortsChanged);
        }
        let due = if more { now } else { self.next_watch };
        Some(gateway_due.map_or(due, |other| other.min(due)))
    }

    fn counters(&self) -> Vec<(&'static str, &'static str, u64)> {
        let endpoints = self.devices.iter().flat_map(|device| &device.endpoints);
        let dropped = self.dropped + endpoints.map(Endpoint::failed).sum::<u64>();
        let mut counters = self.gateway.counters();
        counters.push(("verbs_datagrams_dropped", "CM messages that no adapter sent", dropped));
        counters.push((
            "verbs_devices_lost",
            "Devices that failed or were removed",
            self.devices_lost,
        ));
        counters
    }
}
