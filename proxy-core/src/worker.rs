//! One worker: its clients, taken in turn.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mcm_proto::{Command, Notice, Owner, PortId, PortInfo, Refusal};
use mix_proto::model::{Error, ErrorCode, Event};
use slab::Slab;

use crate::client::Client;
use crate::context::{Env, Parts};
use crate::status::{Counters, Snapshot};
use crate::wire::WireToken;
use crate::{Fabric, Identity, Link, Quotas, Settings, fabric};

/// A client that has been quiet this long is no longer polled, so idle ones cost busy ones nothing.
const DOZE: Duration = Duration::from_millis(2);

type Turn<'a, W> = (&'a mut Client<W>, &'a mut Env<W>);

/// What a worker has for the control thread.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant)]
pub enum Output {
    /// For the connection service.
    Cm(Command),
    /// A client is gone, with all that it held.
    Detached {
        /// Its [`Identity::id`].
        client: u64,
    },
}

/// Serves clients over one fabric.
///
/// Feed it with `attach`, `wake` and `handle_notice`, call [`Worker::run`], and pass on what
/// [`Worker::poll_output`] gives. When nothing moves and [`Worker::rest`] agrees, sleep until a
/// descriptor is ready or [`Worker::poll_deadline`] has come.
pub struct Worker<F: Fabric + ?Sized, L: Link<Memory = F::Memory> + ?Sized> {
    env: Env<Parts<F, L>>,
    clients: Slab<Box<Client<Parts<F, L>>>>,
    /// The slots of the clients that are polled.
    awake: Vec<usize>,
    events: Vec<fabric::Event>,
    /// The totals of clients that are gone.
    departed: Counters,
    stopping: bool,
}

impl<F: Fabric + ?Sized, L: Link<Memory = F::Memory> + ?Sized> Worker<F, L> {
    /// `seed` must be secret: the keys of staged domains come from it.
    pub fn new(
        now: Instant,
        index: u16,
        settings: Arc<Settings>,
        quotas: Arc<Quotas>,
        fabric: Box<F>,
        seed: u64,
    ) -> Self {
        let (ports, outputs, owners, timers, log) = Default::default();
        let env = Env {
            index,
            now,
            settings,
            quotas,
            fabric,
            ports,
            outputs,
            owners,
            timers,
            log,
            seed,
            serial: 0,
        };
        let (clients, awake, events, departed) = Default::default();
        Self { env, clients, awake, events, departed, stopping: false }
    }

    /// Takes a client on, and returns its slot: a small number, used again after it has gone.
    pub fn attach(&mut self, now: Instant, identity: Identity, link: Box<L>) -> usize {
        self.env.now = now;
        let slot = self.clients.vacant_key();
        self.clients.insert(Box::new(Client::new(now, slot, identity, link)));
        self.wake(slot);
        if self.stopping {
            self.clients[slot].shut_down(&mut self.env);
        }
        slot
    }

    /// The link of the client in `slot`.
    pub fn link_mut(&mut self, slot: usize) -> Option<&mut L> {
        self.clients.get_mut(slot).map(|client| &mut *client.holdings.link)
    }

    /// The fabric.
    pub fn fabric_mut(&mut self) -> &mut F {
        &mut self.env.fabric
    }

    /// How many clients it has.
    pub fn client_count(&self) -> usize {
        self.clients.len()
    }

    /// Has the client in `slot` polled again.
    #[inline]
    pub fn wake(&mut self, slot: usize) {
        self.woken(slot);
    }

    #[inline]
    fn woken(&mut self, slot: usize) -> Option<Turn<'_, Parts<F, L>>> {
        let client = self.clients.get_mut(slot)?;
        if !std::mem::replace(&mut client.awake, true) {
            client.holdings.link.resume();
            self.awake.push(slot);
        }
        Some((client, &mut self.env))
    }

    fn clients_of(&self, port: PortId) -> Vec<usize> {
        let on_port = self.clients.iter().filter(|(_, client)| client.port() == Some(port));
        on_port.map(|(slot, _)| slot).collect()
    }

    /// Replaces what it knows about the ports, and tells the clients of those that went down or up.
    pub fn set_ports(&mut self, ports: Vec<PortInfo>) {
        for port in &ports {
            if self.env.port(port.id).is_some_and(|old| old.active != port.active) {
                for slot in self.clients_of(port.id) {
                    self.wake(slot);
                    self.clients[slot].holdings.link.event(Event::Port { active: port.active });
                }
            }
        }
        self.env.ports = ports;
    }

    /// Closes the clients of a port whose device is gone.
    pub fn port_lost(&mut self, now: Instant, port: PortId) {
        for slot in self.clients_of(port) {
            let why =
                Error::new(ErrorCode::NoDevice, "the device is gone; attach again once it is back");
            self.dismiss(now, slot, why);
        }
    }

    /// Closes the client in `slot`, and tells it why.
    pub fn dismiss(&mut self, now: Instant, slot: usize, why: Error) {
        self.env.now = now;
        self.woken(slot).into_iter().for_each(|(client, env)| client.dismiss(env, why.clone()));
    }

    /// Takes news from the connection service.
    pub fn handle_notice(&mut self, now: Instant, owner: Owner, notice: Notice) {
        self.env.now = now;
        let held = self.env.owners.get(&owner.id).copied();
        match (held.and_then(|(slot, holder)| Some((self.woken(slot)?, holder))), notice) {
            (Some(((client, env), holder)), notice) => client.notice(env, holder, notice),
            (None, Notice::Request { request, .. }) => {
                self.env.command(Command::Reject { request, refusal: Refusal::Provider });
            }
            (None, _) => {}
        }
    }

    /// Drains and disconnects every connection, and then closes its clients.
    pub fn shut_down(&mut self, now: Instant) {
        (self.env.now, self.stopping) = (now, true);
        for slot in self.clients.iter().map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.wake(slot);
            self.clients[slot].shut_down(&mut self.env);
        }
    }

    /// One pass over the fabric, the timers and the clients. Returns whether anything moved.
    pub fn run(&mut self, now: Instant) -> bool {
        self.env.now = now;
        let mut busy = self.env.fabric.poll(&mut self.events);
        if !self.events.is_empty() {
            busy = true;
            let mut events = std::mem::take(&mut self.events);
            events.drain(..).for_each(|event| self.fabric_event(event));
            self.events = events;
        }
        while let Some(&Reverse((_, slot, qp))) =
            self.env.timers.peek().filter(|due| due.0.0 <= now)
        {
            self.env.timers.pop();
            self.woken(slot).into_iter().for_each(|(client, env)| client.alarm(env, qp));
        }
        self.awake.retain(|&slot| {
            let client = &mut self.clients[slot];
            if client.serve(&mut self.env) {
                (busy, client.last_active) = (true, now);
            }
            if client.is_gone() {
                let mut client = self.clients.remove(slot);
                client.bury(&mut self.env);
                self.departed += client.holdings.counters;
                self.env
                    .outputs
                    .push_back(Output::Detached { client: client.holdings.identity.id });
                return false;
            }
            client.awake = now < client.last_active + DOZE || !client.rest(&mut self.env);
            client.awake
        });
        self.env.fabric.flush();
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
            | Stopped { qp, .. } => {
                let token = WireToken::unpack(qp);
                if let Some((client, env)) = self.woken(token.slot) {
                    client.fabric_event(env, token, event);
                }
            }
            Registered { token, result } => {
                if let Some((client, env)) = self.woken(token as usize) {
                    client.registered(env, result);
                }
            }
            Deregistered { token } => {
                if let Some((client, env)) = self.woken(token as usize) {
                    client.deregistered(env);
                }
            }
        }
    }

    /// Arms the links after a pass in which nothing moved. Returns whether the thread may sleep.
    pub fn rest(&mut self) -> bool {
        self.awake.retain(|&slot| {
            let client = &mut self.clients[slot];
            client.awake = client.is_gone() || !client.rest(&mut self.env);
            client.awake
        });
        self.awake.is_empty()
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
    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot { counters: self.departed, ..Snapshot::default() };
        self.clients.iter().for_each(|(_, client)| client.add_to(&self.env, &mut snapshot));
        snapshot
    }
}
