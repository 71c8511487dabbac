//! One worker: its clients, taken in turn.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mcm_proto::{
    Command, Notice, Owner, Peer, PortId, PortInfo, Purpose, Refusal, RequestId, restore_request,
    save_request,
};
use mix_proto::model::{Error, ErrorCode, Event};
use saved_state as saved;
use slab::Slab;

use crate::client::Client;
use crate::datagrams::{Carriers, SLOT_OF_CARRIERS};
use crate::env::{Env, Output, Owned, Platform, PlatformOf};
use crate::fabric::{self, Fabric};
use crate::fabric_qp::QpToken;
use crate::handover::{Cause, Export, Imported, Obstacle, damaged};
use crate::link::Link;
use crate::settings::{Identity, Limits, Settings};
use crate::shared::Shared;
use crate::status::{Counters, Snapshot};

/// A client that has been quiet this long is no longer polled, so idle ones cost busy ones nothing.
const DOZE: Duration = Duration::from_millis(2);

/// A worker's clients, and which of them are polled.
struct Clients<P: Platform> {
    all: Slab<Box<Client<P>>>,
    awake: Vec<usize>,
}

impl<P: Platform> Clients<P> {
    /// Gives a client, and has it polled.
    #[inline]
    fn wake(&mut self, slot: usize) -> Option<&mut Client<P>> {
        let client = self.all.get_mut(slot)?;
        if !std::mem::replace(&mut client.awake, true) {
            client.link().resume();
            self.awake.push(slot);
        }
        Some(client)
    }

    /// The same for each that is `picked`.
    fn wake_each(
        &mut self,
        picked: impl Fn(&Client<P>) -> bool,
        mut act: impl FnMut(&mut Client<P>),
    ) {
        let slots: Vec<_> =
            self.all.iter().filter(|(_, client)| picked(client)).map(|(slot, _)| slot).collect();
        for slot in slots {
            if let Some(client) = self.wake(slot) {
                act(client);
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Serving,
    /// Listeners take no new connections.
    Draining,
    Stopping,
}

/// Serves clients over one fabric.
///
/// Feed it with `attach`, `wake` and `handle_notice`, call [`Worker::run`], and pass on what
/// [`Worker::poll_output`] gives. When nothing moves and [`Worker::rest`] agrees, sleep until a
/// descriptor is ready or [`Worker::poll_deadline`] has come.
pub struct Worker<F: Fabric + ?Sized, L: Link<Memory = F::Memory> + ?Sized> {
    env: Env<PlatformOf<F, L>>,
    clients: Clients<PlatformOf<F, L>>,
    carriers: Carriers<PlatformOf<F, L>>,
    events: Vec<fabric::Event>,
    /// Peers' requests for carriers, which wait for the end of an upgrade.
    deferred: Vec<(RequestId, Peer)>,
    /// The totals of clients that are gone.
    departed: Snapshot,
    mode: Mode,
}

impl<F: Fabric + ?Sized, L: Link<Memory = F::Memory> + ?Sized> Worker<F, L> {
    /// `seed` must be secret: the keys of staged domains come from it.
    pub fn new(
        now: Instant,
        index: u16,
        settings: Arc<Settings>,
        shared: Arc<Shared>,
        fabric: Box<F>,
        seed: u64,
    ) -> Self {
        let env = Env::new(now, index, settings, shared, fabric, seed);
        let clients = Clients { all: Slab::new(), awake: Vec::new() };
        let (carriers, events, deferred, departed) = Default::default();
        Self { env, clients, carriers, events, deferred, departed, mode: Mode::Serving }
    }

    /// Takes a client on, and returns its slot: a small number, used again after it has gone.
    pub fn attach(&mut self, now: Instant, identity: Identity, link: Box<L>) -> usize {
        self.env.now = now;
        let slot = self.clients.all.vacant_key();
        self.clients.all.insert(Box::new(Client::new(&self.env, slot, identity, link)));
        if let Some(client) = self.clients.wake(slot).filter(|_| self.mode == Mode::Stopping) {
            client.shut_down(&mut self.env);
        }
        slot
    }

    /// The link of the client in `slot`.
    pub fn link_mut(&mut self, slot: usize) -> Option<&mut L> {
        self.clients.all.get_mut(slot).map(|client| client.link())
    }

    /// The fabric.
    pub fn fabric_mut(&mut self) -> &mut F {
        &mut self.env.fabric
    }

    /// How many clients it has.
    pub fn client_count(&self) -> usize {
        self.clients.all.len()
    }

    /// Has the client in `slot` polled again.
    #[inline]
    pub fn wake(&mut self, slot: usize) {
        self.clients.wake(slot);
    }

    /// Replaces what it knows about the ports, and tells the clients of those that went down or up.
    pub fn set_ports(&mut self, ports: Vec<PortInfo>) {
        for &PortInfo { id, active, .. } in &ports {
            if self.env.port(id).is_some_and(|old| old.active != active) {
                self.clients.wake_each(
                    |client| client.port() == Some(id),
                    |client| client.link().event(Event::Port { active }),
                );
            }
        }
        self.env.ports = ports;
    }

    /// Changes the limits of a tenant's clients. What they hold stays.
    pub fn set_limits(&mut self, tenant: &str, limits: &Limits) {
        for (_, client) in &mut self.clients.all {
            let identity = &mut client.resources.identity;
            if identity.principal.tenant == tenant {
                identity.limits = limits.clone();
            }
        }
    }

    /// Closes the clients of a port whose device is gone.
    pub fn port_lost(&mut self, now: Instant, port: PortId) {
        self.env.now = now;
        let why =
            Error::new(ErrorCode::NoDevice, "the device is gone; attach again once it is back");
        self.clients.wake_each(
            |client| client.port() == Some(port),
            |client| client.dismiss(&mut self.env, why.clone()),
        );
    }

    /// Closes the client in `slot`, and tells it why.
    pub fn dismiss(&mut self, now: Instant, slot: usize, why: Error) {
        self.env.now = now;
        if let Some(client) = self.clients.wake(slot) {
            client.dismiss(&mut self.env, why);
        }
    }

    /// Closes a tenant's clients, and tells them why.
    pub fn dismiss_tenant(&mut self, now: Instant, tenant: &str, why: &Error) {
        self.env.now = now;
        let is_member = |client: &Client<_>| client.resources.identity.principal.tenant == tenant;
        self.clients.wake_each(is_member, |client| client.dismiss(&mut self.env, why.clone()));
    }

    /// Takes a notice of the connection service.
    pub fn handle_notice(&mut self, now: Instant, owner: Owner, notice: Notice) {
        self.env.now = now;
        match (self.env.owners.get(&owner.id).copied(), notice) {
            (None, Notice::Request { request, peer }) => self.requested_by_number(request, peer),
            (None, _) => {}
            (Some(_), Notice::Request { request, .. }) if self.mode != Mode::Serving => {
                self.env.command(Command::Reject { request, refusal: Refusal::Provider });
            }
            (Some(Owned::Connection(object)), notice) if object.slot == SLOT_OF_CARRIERS => {
                self.carriers.notice(&mut self.env, object.handle, notice);
            }
            (Some(owned @ (Owned::Connection(object) | Owned::Listener(object))), notice) => {
                if let Some(client) = self.clients.wake(object.slot) {
                    client.notice(&mut self.env, owned, notice);
                }
            }
        }
    }

    /// A request that is for no listener. To another tenant, a queue pair does not exist.
    fn requested_by_number(&mut self, request: RequestId, peer: Peer) {
        let tenant = peer.offer.principal.as_ref().map(|principal| &principal.tenant);
        let holder = peer.offer.purpose.number().and_then(|number| self.env.numbers.holder(number));
        if let Some(qp) = holder
            && let Some(client) = self.clients.wake(qp.slot)
            && tenant == Some(&client.resources.identity.principal.tenant)
        {
            match (peer.offer.purpose, client.port()) {
                (Purpose::Pair { .. }, _) => {
                    return client.pair_requested(&mut self.env, qp.handle, request, peer);
                }
                (Purpose::Datagrams { .. }, _) if self.env.held => {
                    return self.deferred.push((request, peer));
                }
                (Purpose::Datagrams { to }, Some(port)) if client.is_datagram_qp(qp.handle) => {
                    let receiver = (&client.resources.identity, port);
                    return self.carriers.accept(&mut self.env, receiver, (to, qp), request, &peer);
                }
                _ => {}
            }
        }
        self.env.command(Command::Reject { request, refusal: Refusal::Provider });
    }

    /// Tells its clients that the daemon wants them gone, and refuses new requests to listeners.
    pub fn drain(&mut self) {
        if self.mode == Mode::Serving {
            self.mode = Mode::Draining;
            self.clients.wake_each(|_| true, |client| client.link().event(Event::Draining));
        }
    }

    /// Ends a [`Worker::drain`].
    pub fn resume(&mut self) {
        if self.mode == Mode::Draining {
            self.mode = Mode::Serving;
        }
    }

    /// Drains and disconnects every connection, and then closes its clients.
    pub fn shut_down(&mut self, now: Instant) {
        (self.env.now, self.mode) = (now, Mode::Stopping);
        self.clients.wake_each(|_| true, |client| client.shut_down(&mut self.env));
        self.carriers.close_where(&mut self.env, |_| true);
    }

    /// Begins an upgrade: takes nothing more from its clients, and has each connection give up its
    /// transport. Keep running it until it has no [obstacles](Self::obstacles).
    pub fn hold(&mut self) {
        self.env.held = true;
        self.clients.wake_each(|_| true, Client::touch_all);
        self.carriers.schedule_all();
    }

    /// Ends an upgrade, in the new process or, if that came to nothing, in the old.
    pub fn release(&mut self, now: Instant) {
        (self.env.now, self.env.held) = (now, false);
        self.clients.wake_each(|_| true, Client::touch_all);
        self.carriers.resume(&mut self.env);
        for (request, peer) in std::mem::take(&mut self.deferred) {
            self.requested_by_number(request, peer);
        }
    }

    /// What keeps it from being saved. Unless it is held, only those that last mean anything.
    pub fn obstacles(&mut self, now: Instant) -> Vec<Obstacle> {
        self.env.now = now;
        let clients =
            self.clients.all.iter_mut().flat_map(|(_, client)| client.obstacles(&mut self.env));
        let datagrams = Obstacle { client: String::new(), cause: Cause::Datagrams };
        clients.chain((!self.carriers.is_empty()).then_some(datagrams)).collect()
    }

    /// Ends the connections, or else the clients, that have an obstacle which `must_go`.
    pub fn force(&mut self, now: Instant, must_go: impl Fn(&Cause) -> bool) {
        self.env.now = now;
        self.clients.wake_each(|_| true, |client| client.force(&mut self.env, &must_go));
        if must_go(&Cause::Datagrams) {
            self.carriers.close_where(&mut self.env, |_| true);
        }
    }

    /// Its state. It is held, has no obstacles and no output, and must not run while that is in use.
    pub fn save(&mut self, export: &mut impl Export<F::Memory, L>) -> saved::Worker {
        let clients =
            self.clients.all.iter_mut().map(|(_, client)| client.save(&mut self.env, export));
        let departed =
            self.departed.tenants.iter().map(|(tenant, totals)| (tenant.clone(), totals.save()));
        saved::Worker {
            clients: clients.collect(),
            serial: self.env.serial,
            next_qp_number: self.env.numbers.position(),
            unsent_datagrams: self.carriers.save(),
            datagram_requests: self
                .deferred
                .iter()
                .map(|(request, peer)| save_request(*request, peer))
                .collect(),
            departed: departed.collect(),
        }
    }

    /// Takes that on in a new worker that has its ports, and gives the clients the slots from 0 up.
    /// It is then held, and touches nothing that a client or peer can see before it runs.
    pub fn restore(
        &mut self,
        saved: saved::Worker,
        imported: Vec<Imported<F::Memory, L>>,
    ) -> Result<(), Error> {
        (self.env.held, self.env.serial) = (true, saved.serial);
        self.env.numbers.set_position(saved.next_qp_number);
        for (saved, imported) in saved.clients.into_iter().zip(imported) {
            let (slot, id) = (self.clients.all.vacant_key(), saved.id);
            let client = Client::restore(&mut self.env, slot, saved, imported);
            let client =
                client.map_err(|error| Error::new(error.code, format!("client {id}: {error}")))?;
            self.clients.all.insert(Box::new(client));
        }
        for unsent in saved.unsent_datagrams {
            let identities = self.clients.all.iter().map(|(_, client)| &client.resources.identity);
            let colleagues =
                identities.filter(|identity| identity.principal.tenant == unsent.tenant);
            if let Some(sender) = colleagues.max_by_key(|identity| identity.id == unsent.client) {
                self.carriers.restore(sender, unsent);
            }
        }
        let deferred = saved.datagram_requests.into_iter().map(restore_request);
        self.deferred = deferred.collect::<Option<_>>().ok_or_else(damaged)?;
        for (tenant, totals) in &saved.departed {
            self.departed.count(tenant, Counters::restore(totals));
        }
        Ok(())
    }

    /// One pass over the fabric, the timers and the clients. Returns whether anything moved.
    pub fn run(&mut self, now: Instant) -> bool {
        (self.env.now, self.env.told_client) = (now, false);
        let mut busy = self.env.fabric.poll(&mut self.events);
        if !self.events.is_empty() {
            busy = true;
            let mut events = std::mem::take(&mut self.events);
            events.drain(..).for_each(|event| self.fabric_event(event));
            self.events = events;
        }
        while let Some(&Reverse((_, object))) = self.env.timers.peek().filter(|due| due.0.0 <= now)
        {
            self.env.timers.pop();
            if object.slot == SLOT_OF_CARRIERS {
                self.carriers.schedule(object.handle);
            } else if let Some(client) = self.clients.wake(object.slot) {
                client.alarm(&mut self.env, object.handle);
            }
        }
        // Once for what has arrived, and once for what the clients then send.
        self.drive_carriers();
        busy |= self.serve_clients();
        self.drive_carriers();
        self.env.fabric.flush();
        busy
    }

    /// Whether the last pass gave a client something to do or to answer.
    pub fn told_client(&self) -> bool {
        self.env.told_client
    }

    #[inline]
    fn drive_carriers(&mut self) {
        if !self.carriers.is_idle() {
            let held = self.env.held;
            self.carriers.drive(&mut self.env, |slot, datagram| {
                self.clients.wake(slot).is_none_or(|client| client.take_datagram(datagram, held))
            });
        }
    }

    #[inline]
    fn serve_clients(&mut self) -> bool {
        let (Self { env, clients: Clients { all, awake }, carriers, departed, .. }, mut busy) =
            (self, false);
        awake.retain(|&slot| {
            let client = &mut all[slot];
            if client.serve(env, carriers) {
                (busy, client.last_active) = (true, env.now);
            }
            if client.is_gone() {
                carriers.close_where(env, |qp| qp.is_some_and(|qp| qp.slot == slot));
                let (identity, counters) = all.remove(slot).destroy(env);
                departed.count(&identity.principal.tenant, counters);
                env.outputs.push_back(Output::Detached { client: identity.id });
                return false;
            }
            client.awake = env.now < client.last_active + DOZE || !client.rest(env, carriers);
            client.awake
        });
        busy
    }

    #[inline]
    fn fabric_event(&mut self, event: fabric::Event) {
        use fabric::Event::*;
        match event {
            Done { qp, .. }
            | AtomicDone { qp, .. }
            | Received { qp, .. }
            | Immediate { qp, .. }
            | Opened { qp }
            | Stopped { qp, .. } => {
                let token = QpToken::unpack(qp);
                if token.object.slot == SLOT_OF_CARRIERS {
                    self.carriers.fabric_event(&mut self.env, token.object.handle, event);
                } else if let Some(client) = self.clients.wake(token.object.slot) {
                    client.fabric_event(&mut self.env, token, event);
                }
            }
            Registered { token, result } => {
                if let Some(client) = self.clients.wake(token as usize) {
                    client.registered(&mut self.env, result);
                }
            }
            Deregistered { token } => {
                if let Some(client) = self.clients.wake(token as usize) {
                    client.deregistered(&mut self.env);
                }
            }
        }
    }

    /// Arms the links after a pass in which nothing moved. Returns whether the thread may sleep.
    pub fn rest(&mut self) -> bool {
        let Clients { all, awake } = &mut self.clients;
        awake.retain(|&slot| {
            let client = &mut all[slot];
            client.awake = client.is_gone() || !client.rest(&mut self.env, &self.carriers);
            client.awake
        });
        awake.is_empty() && self.carriers.is_idle()
    }

    /// When [`Worker::run`] is next due, even if nothing happens.
    pub fn poll_deadline(&self) -> Option<Instant> {
        self.env.timers.peek().map(|due| due.0.0)
    }

    /// The next thing for the control thread.
    #[inline]
    pub fn poll_output(&mut self) -> Option<Output> {
        self.env.outputs.pop_front()
    }

    /// Its clients, connections and counters.
    pub fn snapshot(&self, now: Instant) -> Snapshot {
        let mut snapshot = self.departed.clone();
        self.clients
            .all
            .iter()
            .for_each(|(_, client)| client.add_to(&self.env, now, &mut snapshot));
        snapshot
    }
}
