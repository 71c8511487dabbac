//! Unreliable datagrams between queue pairs.
//!
//! They have no path of their own: each worker carries those for one destination over a reliable
//! connection, which it opens on demand and closes when idle. So they inherit keys, tenants,
//! encryption and both fabrics, and a destination that does not read holds up no other.
//!
//! An upgrade at either end closes a carrier in order, and what it had not sent goes over the next.

mod carrier;
mod record;

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use mcm_proto::{
    Command, Dialect, DisconnectReason, Notice, Offer, Owner, Peer, PortId, QpAddr, Refusal,
    RequestId, limited,
};
use mix_proto::model::{Datagram, Error, ErrorCode};

use self::carrier::{Carrier, SLOT, SLOTS};
use crate::budget::{Receipt, Resource};
use crate::cm::HostName;
use crate::env::{Alarm, Env, ObjectId, Owned, Platform};
use crate::fabric::{Event, PathError};
use crate::settings::Identity;
use crate::table::Table;

/// What stands for a client's slot in the names of carriers.
pub const SLOT_OF_CARRIERS: usize = (1 << 30) - 1;
/// With this many messages queued, a carrier holds its senders back; with four times that, it drops.
const BACKLOG: usize = 16;
/// A carrier that has not moved for this long holds nobody back.
const STUCK: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(10);
/// How long datagrams are dropped unasked after their destination could not be reached.
const HOLD_OFF: Duration = Duration::from_millis(100);
/// How often a client that is behind in reading is offered its datagrams again.
const RETRY: Duration = Duration::from_millis(2);

/// Names a carrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CarrierId(u32);

/// The queue pair that a datagram comes from.
#[derive(Clone, Copy)]
pub struct Sender<'a> {
    pub identity: &'a Identity,
    pub port: PortId,
    pub number: u32,
}

type Destination = (String, PortId, QpAddr);

enum Direction {
    Outbound {
        destination: Destination,
        /// Who opened it, and pays for the messages that wait.
        sender: Box<Identity>,
        queue: VecDeque<Vec<u8>>,
        memory: Receipt,
    },
    Inbound {
        /// The queue pair that it is for, by number and by name.
        number: u32,
        qp: ObjectId,
        from: HostName,
        /// Messages that have come: slot, bytes, and how many of those have been delivered.
        arrived: VecDeque<(u32, Vec<u8>, usize)>,
        /// The sender has left, so it is closed once those are delivered.
        ended: bool,
    },
}

struct Entry<M> {
    owner: Owner,
    carrier: Carrier<M>,
    direction: Direction,
    established: bool,
    /// It is being closed for an upgrade. The sender sends no more, and ends it when all has arrived.
    leaving: bool,
    moved_at: Instant,
    alarm: Alarm,
}

/// The messages that a carrier had not sent when it was closed for an upgrade.
struct Unsent {
    destination: Destination,
    sender: Box<Identity>,
    queue: VecDeque<Vec<u8>>,
}

/// One worker's carriers.
pub struct Carriers<P: Platform> {
    table: Table<Entry<P::Memory>>,
    outbound: HashMap<Destination, u32>,
    /// Destinations that have just failed, oldest first, and until when they are not tried.
    held_off: VecDeque<(Instant, Destination)>,
    /// Carriers that may have something to do.
    scheduled: Vec<u32>,
    /// What waits for the end of our own upgrade.
    unsent: Vec<Unsent>,
}

impl<P: Platform> Default for Carriers<P> {
    fn default() -> Self {
        let (table, outbound, held_off, scheduled, unsent) = Default::default();
        Self { table, outbound, held_off, scheduled, unsent }
    }
}

fn object(handle: u32) -> ObjectId {
    ObjectId { slot: SLOT_OF_CARRIERS, handle }
}

impl<P: Platform> Carriers<P> {
    /// Queues or drops a datagram. Returns its carrier if the sender should now wait for that.
    pub fn send(
        &mut self,
        env: &mut Env<P>,
        sender: Sender,
        datagram: &Datagram,
    ) -> Option<CarrierId> {
        // With a GID the LID means nothing, and programs put other things there.
        let peer = QpAddr {
            lid: if datagram.peer.gid.is_zero() { datagram.peer.lid } else { 0 },
            ..datagram.peer
        };
        let destination = (sender.identity.principal.tenant.clone(), sender.port, peer);
        let handle = match self.outbound.get(&destination) {
            Some(handle) => *handle,
            None => self.dial(env, sender.identity, destination)?,
        };
        let entry = self.table.get_mut(handle)?;
        let Direction::Outbound { queue, memory, .. } = &mut entry.direction else { return None };
        if queue.is_empty() && entry.carrier.qp.outstanding() == 0 {
            entry.moved_at = env.now;
        }
        if queue.back().is_none_or(|message| message.len() + record::len(datagram) > SLOT) {
            let unpaid = ((queue.len() + 1) * SLOT) as u64 > memory.amount();
            if queue.len() >= 4 * BACKLOG || (unpaid && memory.grow(SLOT as u64).is_err()) {
                return None;
            }
            queue.push_back(Vec::new());
        }
        record::encode(datagram, sender.number, queue.back_mut()?);
        self.schedule(handle);
        Some(CarrierId(handle)).filter(|id| self.is_backlogged(env.now, *id))
    }

    pub fn is_backlogged(&self, now: Instant, CarrierId(handle): CarrierId) -> bool {
        self.table.get(handle).is_some_and(|entry| {
            let full = matches!(&entry.direction, Direction::Outbound { queue, .. } if queue.len() >= BACKLOG);
            full && now < entry.moved_at + STUCK
        })
    }

    /// Has a carrier looked at in this pass.
    pub fn schedule(&mut self, handle: u32) {
        if self.scheduled.last() != Some(&handle) {
            self.scheduled.push(handle);
        }
    }

    fn create(
        &mut self,
        env: &mut Env<P>,
        identity: &Identity,
        port: PortId,
    ) -> Result<(Carrier<P::Memory>, mcm_proto::PortInfo), Error> {
        if !self.table.has_room() {
            return Err(Error::new(ErrorCode::NoResources, "the worker has too many carriers"));
        }
        let port = env.active_port(port)?;
        Ok((Carrier::create(env, identity, &port, object(self.table.next_handle()))?, port))
    }

    fn insert(
        &mut self,
        env: &mut Env<P>,
        carrier: Carrier<P::Memory>,
        direction: Direction,
    ) -> (u32, Owner) {
        let owner = env.new_owner(Owned::Connection(object(self.table.next_handle())));
        let (established, leaving, alarm) = Default::default();
        let entry =
            Entry { owner, carrier, direction, established, leaving, moved_at: env.now, alarm };
        let handle = self.table.insert(|_| entry);
        self.schedule(handle);
        (handle, owner)
    }

    fn dial(
        &mut self,
        env: &mut Env<P>,
        identity: &Identity,
        destination: Destination,
    ) -> Option<u32> {
        while self.held_off.pop_front_if(|(until, _)| *until <= env.now).is_some() {}
        let (_, port, peer) = destination;
        if peer.qpn >= 1 << 24 || self.held_off.iter().any(|(_, held)| *held == destination) {
            return None;
        }
        let (carrier, port) = self
            .create(env, identity, port)
            .inspect_err(|error| {
                limited!(
                    env.log.client,
                    env.now,
                    warn,
                    "dropped a datagram of client {}: {error}",
                    identity.id
                );
            })
            .ok()?;
        let offer = carrier.offer(identity, &port, port.gid, peer.qpn);
        let (queue, memory) = (VecDeque::new(), identity.budget.nothing(Resource::Memory));
        let direction = Direction::Outbound {
            destination: destination.clone(),
            sender: identity.clone().into(),
            queue,
            memory,
        };
        let (handle, owner) = self.insert(env, carrier, direction);
        self.outbound.insert(destination, handle);
        let (target, timeout) = (HostName::target(peer), Some(env.settings.peer_timeout));
        env.command(Command::Connect {
            owner,
            port: port.id,
            dialect: Dialect::Mcm,
            target,
            service: 0,
            offer,
            timeout,
        });
        Some(handle)
    }

    /// Answers a request for the datagram queue pair `number`, which is `qp` of the client `identity`.
    pub fn accept(
        &mut self,
        env: &mut Env<P>,
        (identity, port): (&Identity, PortId),
        (number, qp): (u32, ObjectId),
        request: RequestId,
        peer: &Peer,
    ) {
        let reject = Command::Reject { request, refusal: Refusal::Provider };
        let Some(from) = HostName::stated_by(peer) else { return env.command(reject) };
        let connected = self.create(env, identity, port).and_then(|(mut carrier, port)| {
            let gid = port.gid_towards(peer.offer.tx.gid);
            (0..SLOTS).for_each(|slot| carrier.post_receive(env, slot));
            match carrier.connect(env, (&port, gid), peer, false) {
                Ok(mtu) => {
                    Ok((Offer { mtu, ..carrier.offer(identity, &port, gid, number) }, carrier))
                }
                Err(PathError { cause, .. }) => {
                    carrier.destroy(env);
                    Err(Error::new(ErrorCode::Broken, cause))
                }
            }
        });
        match connected {
            Ok((offer, carrier)) => {
                let direction =
                    Direction::Inbound { number, qp, from, arrived: VecDeque::new(), ended: false };
                let (_, owner) = self.insert(env, carrier, direction);
                env.command(Command::Accept { owner, request, offer });
            }
            Err(error) => {
                limited!(
                    env.log.client,
                    env.now,
                    warn,
                    "refused datagrams for client {}: {error}",
                    identity.id
                );
                env.command(reject);
            }
        }
    }

    pub fn notice(&mut self, env: &mut Env<P>, handle: u32, notice: Notice) {
        let Some(Entry { owner, carrier, direction, established, leaving, moved_at, .. }) =
            self.table.get_mut(handle)
        else {
            return;
        };
        let owner = *owner;
        if matches!(notice, Notice::Failed { .. } | Notice::Disconnected) {
            env.forget(owner);
        }
        match (notice, direction) {
            (Notice::Reply { peer }, Direction::Outbound { destination: (_, port, _), .. }) => {
                let Ok(port) = env.active_port(*port) else { return self.end(env, handle) };
                let command = match carrier.connect(env, (&port, port.gid), &peer, true) {
                    Ok(mtu) => Command::Ready { owner, mtu },
                    Err(PathError { phase, cause }) => Command::Fail { owner, phase, cause },
                };
                env.command(command);
            }
            (Notice::Established { .. }, _) => *established = true,
            (
                Notice::DisconnectRequested(DisconnectReason::Stopping),
                Direction::Outbound { .. },
            ) => (*leaving, *moved_at) = (true, env.now),
            (Notice::Failed { .. }, Direction::Outbound { destination, .. }) => {
                self.held_off.push_back((env.now + HOLD_OFF, destination.clone()));
                self.end(env, handle);
            }
            (Notice::Failed { .. } | Notice::Disconnected | Notice::DisconnectRequested(_), _) => {
                self.end(env, handle)
            }
            _ => {}
        }
        self.schedule(handle);
    }

    pub fn fabric_event(&mut self, env: &mut Env<P>, handle: u32, event: Event) {
        let Some(Entry { carrier, direction, moved_at, .. }) = self.table.get_mut(handle) else {
            return;
        };
        *moved_at = env.now;
        match (event, direction) {
            (Event::Done { count, .. }, _) => carrier.qp.done(count, |_, _| {}),
            (
                Event::Received { id, status, len, immediate: None, .. },
                Direction::Inbound { arrived, .. },
            ) if status.is_ok() => {
                arrived.push_back((id as u32, carrier.read(id as u32, len), 0));
            }
            _ => self.end(env, handle),
        }
        self.schedule(handle);
    }

    /// Closes a carrier, after what has already arrived on it.
    fn end(&mut self, env: &mut Env<P>, handle: u32) {
        match self.table.get_mut(handle).map(|entry| &mut entry.direction) {
            Some(Direction::Inbound { ended, .. }) => *ended = true,
            _ => self.close(env, handle),
        }
    }

    fn close(&mut self, env: &mut Env<P>, handle: u32) {
        let Some(Entry { owner, carrier, direction, leaving, .. }) = self.table.remove(handle)
        else {
            return;
        };
        env.release(owner, DisconnectReason::Orderly);
        carrier.destroy(env);
        if let Direction::Outbound { destination, sender, queue, .. } = direction {
            self.outbound.remove(&destination);
            if leaving && !queue.is_empty() {
                self.unsent.push(Unsent { destination, sender, queue });
                if !env.held {
                    self.resume(env);
                }
            }
        }
    }

    /// Has every carrier notice that an upgrade has begun.
    pub fn schedule_all(&mut self) {
        self.scheduled.extend(self.table.handles());
    }

    /// Opens new carriers for what the old ones had not sent.
    pub fn resume(&mut self, env: &mut Env<P>) {
        for Unsent { destination, sender, queue: unsent } in std::mem::take(&mut self.unsent) {
            let handle = self
                .outbound
                .get(&destination)
                .copied()
                .or_else(|| self.dial(env, &sender, destination));
            if let Some(Entry { direction: Direction::Outbound { queue, memory, .. }, .. }) =
                handle.and_then(|handle| self.table.get_mut(handle))
                && memory.grow((unsent.len() * SLOT) as u64).is_ok()
            {
                queue.extend(unsent);
            }
        }
    }

    /// Whether none is left, so that it can be saved.
    pub fn is_empty(&self) -> bool {
        self.table.len() == 0
    }

    pub fn save(&self) -> Vec<saved_state::UnsentDatagrams> {
        let save = |Unsent { destination: (tenant, port, peer), sender, queue }: &Unsent| {
            saved_state::UnsentDatagrams {
                client: sender.id,
                tenant: tenant.clone(),
                port: port.0,
                destination: (*peer).into(),
                messages: queue.clone().into(),
            }
        };
        self.unsent.iter().map(save).collect()
    }

    pub fn restore(&mut self, sender: &Identity, saved: saved_state::UnsentDatagrams) {
        let destination = (saved.tenant, PortId(saved.port), saved.destination.into());
        self.unsent.push(Unsent {
            destination,
            sender: sender.clone().into(),
            queue: saved.messages.into(),
        });
    }

    /// Closes those that `unwanted` picks by the queue pair that they deliver to, if any.
    pub fn close_where(&mut self, env: &mut Env<P>, unwanted: impl Fn(Option<ObjectId>) -> bool) {
        for handle in self.table.handles() {
            let delivers_to = |entry: &Entry<_>| match entry.direction {
                Direction::Inbound { qp, .. } => Some(qp),
                Direction::Outbound { .. } => None,
            };
            if self.table.get(handle).is_some_and(|entry| unwanted(delivers_to(entry))) {
                self.close(env, handle);
            }
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.scheduled.is_empty()
    }

    /// Sends what is queued, and offers what has arrived to `deliver`, with its client's slot.
    /// What that does not take is offered again later.
    pub fn drive(&mut self, env: &mut Env<P>, mut deliver: impl FnMut(usize, &Datagram) -> bool) {
        while let Some(handle) = self.scheduled.pop() {
            let Some(entry) = self.table.get_mut(handle) else { continue };
            match entry.drive(env, &mut deliver) {
                Some(at) => entry.alarm.set(env, at, object(handle)),
                None => self.close(env, handle),
            }
        }
    }
}

impl<M: crate::memory::Memory> Entry<M> {
    /// Begins to close it for our own upgrade.
    fn leave<P: Platform>(&mut self, env: &mut Env<P>) {
        match self.direction {
            // A DREQ now would fail the handshake, and the sender would drop what it has.
            Direction::Inbound { .. } if !self.established => return,
            Direction::Inbound { .. } => env.command(Command::Disconnect {
                owner: self.owner,
                reason: DisconnectReason::Stopping,
            }),
            Direction::Outbound { .. } => {}
        }
        (self.leaving, self.moved_at) = (true, env.now);
    }

    /// Returns when to look at it again, or `None` if it should be closed.
    fn drive<P: Platform<Memory = M>>(
        &mut self,
        env: &mut Env<P>,
        deliver: &mut impl FnMut(usize, &Datagram) -> bool,
    ) -> Option<Instant> {
        if env.held && !self.leaving {
            self.leave(env);
        }
        match &mut self.direction {
            Direction::Outbound { .. } if self.leaving => {
                let until = self.moved_at + env.settings.drain_timeout;
                Some(until).filter(|until| env.now < *until && self.carrier.qp.outstanding() > 0)
            }
            Direction::Outbound { queue, .. } => {
                while self.established
                    && self.carrier.qp.has_room(1)
                    && let Some(message) = queue.pop_front()
                {
                    self.carrier.send(env, &message);
                }
                let busy = !queue.is_empty() || self.carrier.qp.outstanding() > 0;
                let until =
                    self.moved_at + if busy { IDLE.max(env.settings.peer_timeout) } else { IDLE };
                Some(until).filter(|until| env.now < *until)
            }
            Direction::Inbound { number, qp, from, arrived, ended } => {
                // The number may have passed to another queue pair since.
                env.numbers.holder(*number).filter(|holder| holder == qp)?;
                while let Some((slot, message, done)) = arrived.front_mut() {
                    while *done < message.len() {
                        let datagram = record::decode(&message[*done..], *from, qp.handle)?;
                        if !deliver(qp.slot, &datagram) {
                            return Some(env.now + RETRY);
                        }
                        *done += record::len(&datagram);
                    }
                    self.carrier.post_receive(env, *slot);
                    arrived.pop_front();
                }
                // The sender closes it when idle, so this is only for one that does not.
                Some(self.moved_at + 6 * IDLE).filter(|until| !*ended && env.now < *until)
            }
        }
    }
}
