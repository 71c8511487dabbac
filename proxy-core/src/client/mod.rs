//! One client: its turn in the worker's loop, and its end.

mod endpoints;
mod intake;
mod registration;
mod reliable;
mod requests;

use std::time::{Duration, Instant};

use mcm_proto::{Command, DisconnectReason, Notice, Peer, PortId, Refusal, RequestId, limited};
use mix_proto::model::{Datagram, Error, ErrorCode, Event, QpState, Request, Status};
use saved_state as saved;

use self::endpoints::Endpoint;
use self::intake::Intake;
use self::registration::save_region;
use self::requests::Objects;
use crate::channel::Channel;
use crate::context::{ClientResources, Context, CopyToken};
use crate::datagrams::{CarrierId, Carriers, Sender};
use crate::env::{Alarm, Env, ObjectId, Owned, Platform};
use crate::fabric::{self, Registered};
use crate::fabric_qp::QpToken;
use crate::handover::{Cause, Export, Imported, Obstacle};
use crate::link::{Incoming, Link};
use crate::memory::Memory;
use crate::regions::Store;
use crate::settings::Identity;
use crate::srq::Srq;
use crate::staging::Staging;
use crate::status::{ClientStatus, Counters, Snapshot};
use crate::traffic::{Fault, Stage};

/// What one client may hand in before the next has its turn.
const TURN: u32 = 256;
/// How often to look at a client that is held back, in case its link does not wake us.
const RECHECK: Duration = Duration::from_millis(20);
/// How soon a change of rates is noticed. Asking the budgets costs a third of an idle turn.
const RATES_PERIOD: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Alive,
    /// The daemon is stopping: it is closed once its connections have ended.
    Dismissed,
    /// It waits only for the fabric to finish a registration.
    Closed,
}

pub struct Client<P: Platform> {
    pub resources: ClientResources<P>,
    objects: Objects<P>,
    /// A queue pair that is over its depth. Nothing more is read until it is not.
    overfull: Option<u32>,
    /// Likewise a carrier that its datagrams have filled, or a rate that they have used up.
    backlogged: Option<CarrierId>,
    paused_until: Option<Instant>,
    has_rates: bool,
    rates_stale_at: Instant,
    life: Life,
    alarm: Alarm,
    /// It is on the worker's list of those that are polled.
    pub awake: bool,
    pub last_active: Instant,
}

fn stopping() -> Error {
    Error::new(ErrorCode::ShuttingDown, "the daemon is stopping")
}

impl<P: Platform> Client<P> {
    pub fn new(env: &Env<P>, slot: usize, identity: Identity, link: Box<P::Link>) -> Self {
        let resources = ClientResources {
            slot,
            plain: false,
            takes_deliveries: false,
            tenant: env.shared.fair_share.join(&identity.principal.tenant),
            paced: false,
            regions: Default::default(),
            srqs: Default::default(),
            long_buffer: Default::default(),
            staging: Staging::new(&env.settings, link.staging().clone(), identity.budget.clone()),
            settling: false,
            connections: 0,
            channel: Channel::new(&identity, link),
            identity,
        };
        let (objects, overfull, backlogged, paused_until, alarm) = Default::default();
        let (life, awake, last_active) = (Life::Alive, false, env.now);
        Self {
            resources,
            objects,
            overfull,
            backlogged,
            paused_until,
            has_rates: false,
            rates_stale_at: env.now,
            life,
            alarm,
            awake,
            last_active,
        }
    }

    #[inline]
    fn split<'a>(&'a mut self, env: &'a mut Env<P>) -> (&'a mut Objects<P>, Context<'a, P>) {
        (&mut self.objects, Context { env, client: &mut self.resources })
    }

    #[inline]
    pub fn link(&mut self) -> &mut P::Link {
        &mut self.resources.channel.link
    }

    pub fn port(&self) -> Option<PortId> {
        self.objects.port()
    }

    /// Whether nothing of it is left but its domains.
    #[inline]
    pub fn is_gone(&self) -> bool {
        self.life == Life::Closed && !self.objects.has_pending()
    }

    fn set_alarm(&mut self, env: &mut Env<P>, at: Option<Instant>) {
        if let Some(at) = at {
            self.alarm.set(env, at, ObjectId { slot: self.resources.slot, handle: 0 });
        }
    }

    /// One turn. Returns whether anything happened.
    pub fn serve(&mut self, env: &mut Env<P>, carriers: &mut Carriers<P>) -> bool {
        if self.life == Life::Closed {
            return false;
        }
        if env.now >= self.rates_stale_at {
            self.has_rates = self.resources.identity.budget.has_rates();
            self.rates_stale_at = env.now + RATES_PERIOD;
        }
        self.resources.paced = self.has_rates || env.shared.fair_share.is_shared();
        let mut busy = self.collect_copies();
        if self.resources.settling {
            busy |= self.settle(env);
        }
        busy |= self.read(env, carriers);
        if self.life == Life::Closed {
            return true;
        }
        let (objects, mut cx) = self.split(env);
        busy |= objects.endpoints.drive(&mut cx);
        if objects.has_pending() {
            let again = objects.resume(&mut cx);
            self.set_alarm(env, again);
        }
        if self.life == Life::Dismissed && self.resources.connections == 0 {
            self.dismiss(env, stopping());
            return true;
        }
        if busy {
            self.set_alarm(env, self.resources.staging.deadline());
        }
        env.told_client |= self.resources.channel.flush();
        busy
    }

    #[inline]
    fn collect_copies(&mut self) -> bool {
        let (ClientResources { staging, channel, .. }, mut any) = (&mut self.resources, false);
        while let Some((token, result)) = staging.copied(&mut *channel.link) {
            let token = CopyToken::unpack(token);
            if let Some(reliable) = self.objects.endpoints.touch_reliable(token.qp)
                && let Some(path) = &mut reliable.qp.path
            {
                path.copied(&mut reliable.qp.queues.sends, token, result);
            }
            any = true;
        }
        any
    }

    /// Goes on once it has finished the copies that an earlier process gave it.
    #[cold]
    fn settle(&mut self, env: &mut Env<P>) -> bool {
        if self.link().has_inherited_copies() || self.link().hung_up() {
            return false;
        }
        self.resources.settling = false;
        // No new transport is open before these turns have read what the copies left in staging.
        let held = std::mem::replace(&mut env.held, true);
        let (objects, mut cx) = self.split(env);
        objects.endpoints.touch_all();
        objects.endpoints.drive(&mut cx);
        objects.endpoints.touch_all();
        env.held = held;
        let staging = self.link().staging();
        staging.discard(0, staging.size());
        true
    }

    /// When to read from the client again, if not now.
    #[inline(always)]
    fn held_back(&mut self, env: &Env<P>, carriers: &Carriers<P>) -> Option<Instant> {
        let endpoints = &self.objects.endpoints;
        self.overfull.take_if(|qp| {
            !endpoints.reliable(*qp).is_some_and(|reliable| reliable.qp.is_overfull(env))
        });
        self.backlogged.take_if(|carrier| !carriers.is_backlogged(env.now, *carrier));
        self.paused_until.take_if(|until| *until <= env.now);
        let ClientResources { channel, identity, .. } = &self.resources;
        let most = identity.limits.requests_per_client.saturating_add(TURN);
        if self.backlogged.is_some() {
            return Some(env.now + Duration::from_millis(1));
        }
        if env.held
            || self.resources.settling
            || self.overfull.is_some()
            || channel.outstanding > most
            || channel.is_congested()
        {
            return Some(env.now + RECHECK);
        }
        self.paused_until
    }

    fn read(&mut self, env: &mut Env<P>, carriers: &mut Carriers<P>) -> bool {
        for count in 0..TURN {
            if let Some(at) = self.held_back(env, carriers) {
                if self.link().hung_up() {
                    self.close(env, DisconnectReason::Died);
                } else {
                    self.set_alarm(env, Some(at));
                }
                return count > 0;
            }
            let ClientResources { channel, regions, srqs, long_buffer, identity, paced, .. } =
                &mut self.resources;
            let port = self.objects.port();
            let mut intake = Intake {
                endpoints: &mut self.objects.endpoints,
                regions,
                srqs,
                long_buffer,
                outstanding: &mut channel.outstanding,
                limit: identity.limits.requests_per_client,
                overfull: &mut self.overfull,
            };
            let taken = match channel.link.next() {
                None => return count > 0,
                Some(Incoming::Post(post)) => intake.post(env, &post),
                Some(Incoming::Receive(receive)) => intake.receive(env, &receive),
                Some(Incoming::Datagram(datagram)) => {
                    if let (Some(number), Some(port)) =
                        (intake.endpoints.datagram_number(datagram.qp), port)
                    {
                        let len = datagram.bytes.len() as u64;
                        self.backlogged =
                            carriers.send(env, Sender { identity, port, number }, &datagram);
                        self.paused_until =
                            paced.then(|| identity.budget.spend(env.now, len, 1)).flatten();
                        channel.counters.bytes_out += len;
                        channel.counters.ud_messages_out += 1;
                    }
                    continue;
                }
                Some(Incoming::Request(request)) => {
                    self.request(env, request);
                    if self.life == Life::Closed {
                        return true;
                    }
                    continue;
                }
                Some(Incoming::Closed(fault)) => {
                    if let Some(fault) = fault {
                        let Identity { id, name, .. } = identity;
                        limited!(
                            env.log.client,
                            env.now,
                            warn,
                            "dropped client {id} ({name:?}): {fault:?}"
                        );
                        channel.counters.clients_dropped += 1;
                    }
                    self.close(env, DisconnectReason::Died);
                    return true;
                }
            };
            if let Err(rejected) = taken {
                let (objects, mut cx) = self.split(env);
                rejected.apply(&mut cx, &mut objects.endpoints);
            }
        }
        true
    }

    fn request(&mut self, env: &mut Env<P>, request: Request<P::Memory>) {
        if self.objects.has_pending() {
            // Links hold requests back. One that does not has a client that is out of step.
            let why = Error::new(ErrorCode::Invalid, "a request came before the last reply");
            return self.dismiss(env, why);
        }
        let starts = matches!(
            request,
            Request::Listen { .. }
                | Request::ListenForIds { .. }
                | Request::Connect { .. }
                | Request::Accept { .. }
                | Request::ModifyQp { state: QpState::ReadyToReceive, .. }
        );
        let refused = starts && self.life == Life::Dismissed;
        self.collect_copies();
        let (objects, mut cx) = self.split(env);
        // Work that came first is under way before the request can end or flush it.
        objects.endpoints.drive(&mut cx);
        let reply = if refused { Err(stopping()) } else { objects.carry_out(&mut cx, request) };
        if let Err(Error { code: ErrorCode::Limit | ErrorCode::NoResources, message }) = &reply {
            self.resources.channel.counters.refusals += 1;
            let Identity { id, name, .. } = &self.resources.identity;
            limited!(env.log.client, env.now, warn, "refused client {id} ({name:?}): {message}");
        }
        if !self.objects.has_pending() {
            self.link().reply(reply);
        }
    }

    #[inline]
    pub fn fabric_event(&mut self, env: &mut Env<P>, token: QpToken, event: fabric::Event) {
        let (objects, mut cx) = self.split(env);
        if let Some(reliable) = objects.endpoints.touch_reliable(token.object.handle)
            && let Some(path) = &mut reliable.qp.path
        {
            path.fabric_event(&mut cx, &mut reliable.qp.queues, token.role, event);
        }
    }

    pub fn registered(&mut self, env: &mut Env<P>, result: Result<Registered, Error>) {
        let closed = self.life == Life::Closed;
        let (objects, mut cx) = self.split(env);
        objects.registered(&mut cx, result, closed);
    }

    pub fn deregistered(&mut self, env: &mut Env<P>) {
        let (objects, mut cx) = self.split(env);
        objects.deregistered(&mut cx);
    }

    /// Takes a notice of the connection service for one of its objects.
    pub fn notice(&mut self, env: &mut Env<P>, owned: Owned, notice: Notice) {
        let (objects, mut cx) = self.split(env);
        match (owned, notice) {
            (Owned::Connection(object), notice) => match objects.endpoints.touch(object.handle) {
                Some(Endpoint::Reliable(reliable)) => reliable.notice(&mut cx, notice),
                Some(Endpoint::Id { id, .. }) => id.notice(&mut cx, notice),
                Some(Endpoint::Datagram { .. }) | None => {}
            },
            (Owned::Listener(object), Notice::Listening(result)) => {
                objects.listening(&mut cx, object.handle, result)
            }
            (Owned::Listener(object), Notice::Unlistened) => {
                objects.unlistened(&mut cx, object.handle)
            }
            (Owned::Listener(object), Notice::Request { request, peer }) => {
                objects.listeners.requested(&mut cx, object.handle, request, peer);
            }
            (Owned::Listener(_), Notice::Withdrawn { request }) => {
                objects.listeners.withdrawn(request)
            }
            (Owned::Listener(_), _) => {}
        }
    }

    /// Takes a request to join the reliable queue pair `handle` by number.
    pub fn pair_requested(
        &mut self,
        env: &mut Env<P>,
        handle: u32,
        request: RequestId,
        peer: Peer,
    ) {
        match self.objects.endpoints.touch_reliable(handle) {
            Some(reliable) if self.life == Life::Alive => {
                reliable.rendezvous.hold(env, request, peer)
            }
            _ => env.command(Command::Reject { request, refusal: Refusal::Provider }),
        }
    }

    pub fn is_datagram_qp(&self, handle: u32) -> bool {
        self.objects.endpoints.datagram_number(handle).is_some()
    }

    /// Hands it a datagram, unless it is too far behind in reading and we do not `insist`.
    pub fn take_datagram(&mut self, datagram: &Datagram, insist: bool) -> bool {
        let channel = &mut self.resources.channel;
        if channel.is_congested() && !insist {
            return false;
        }
        channel.counters.bytes_in += datagram.bytes.len() as u64;
        channel.counters.ud_messages_in += 1;
        channel.link.datagram(datagram);
        true
    }

    /// A timer of an endpoint, or of the client itself for 0, has run out.
    pub fn alarm(&mut self, env: &mut Env<P>, handle: u32) {
        if self.objects.endpoints.touch(handle).is_none() && self.life != Life::Closed {
            self.resources.staging.tick(env);
            self.set_alarm(env, self.resources.staging.deadline());
        }
    }

    /// Arms its link, and returns whether it can be left alone until it is woken.
    pub fn rest(&mut self, env: &mut Env<P>, carriers: &Carriers<P>) -> bool {
        if self.life == Life::Closed {
            return true;
        }
        let quiet = self.resources.channel.rest();
        // What waits in the link of a client that is held back is no reason to spin.
        let until = self.held_back(env, carriers);
        self.set_alarm(env, until);
        let may = (quiet || (until.is_some() && !self.collect_copies()))
            && self.objects.endpoints.is_idle()
            && self.resources.srqs.due.is_empty()
            && !self.link().hung_up();
        if !may {
            self.link().resume();
        }
        may
    }

    /// Disconnects everything in order; `serve` then closes it.
    pub fn shut_down(&mut self, env: &mut Env<P>) {
        if self.life == Life::Alive {
            self.life = Life::Dismissed;
            let (objects, mut cx) = self.split(env);
            objects.shut_down(&mut cx, stopping());
        }
    }

    /// Closes it, and tells it why.
    pub fn dismiss(&mut self, env: &mut Env<P>, why: Error) {
        if self.life != Life::Closed {
            let stopping = why.code == ErrorCode::ShuttingDown;
            self.close(
                env,
                if stopping { DisconnectReason::Stopping } else { DisconnectReason::Broken },
            );
            self.link().event(Event::Closing(why));
            self.link().flush();
        }
    }

    fn close(&mut self, env: &mut Env<P>, reason: DisconnectReason) {
        self.life = Life::Closed;
        let (objects, mut cx) = self.split(env);
        objects.close(&mut cx, reason);
        if env.settings.log_counters {
            let Identity { id, name, .. } = &self.resources.identity;
            let counted = self.resources.channel.counters.each().filter(|(.., value)| *value > 0);
            let list: Vec<_> =
                counted.map(|(name, _, value)| format!("{name} = {value}")).collect();
            tracing::info!(target: "counters", "counters of client {id} ({name:?}): {}", list.join(", "));
        }
    }

    /// Frees the rest of a client that is gone, and returns who it was and what it moved.
    pub fn destroy(mut self, env: &mut Env<P>) -> (Identity, Counters) {
        let (objects, mut cx) = self.split(env);
        objects.destroy_domains(&mut cx);
        let (Identity { id, name, pid, principal, .. }, moved) =
            (&self.resources.identity, self.resources.channel.counters);
        if moved.bytes_in + moved.bytes_out > 0 {
            let (uid, Counters { bytes_in, bytes_out, .. }) = (principal.uid, moved);
            tracing::info!(target: "life", "client {id} ({name:?}, user {uid}, process {pid}) has left: {bytes_in} bytes in, {bytes_out} bytes out");
        }
        env.shared.fair_share.leave(self.resources.tenant);
        (self.resources.identity, self.resources.channel.counters)
    }

    /// Has each of its connections notice that an upgrade has begun, or is over.
    pub fn touch_all(&mut self) {
        self.objects.endpoints.touch_all();
    }

    /// What keeps it from being saved, with the handle of the queue pair that it is about, or 0.
    fn causes(&mut self, env: &mut Env<P>) -> Vec<(u32, Cause)> {
        let is_lost = |store: &Store<P::Memory>| matches!(store, Store::Shared { memory, .. } if !memory.can_hand_over());
        let cause = match self.life {
            Life::Closed | Life::Dismissed => Cause::Registering,
            Life::Alive if self.resources.identity.principal.plain || self.resources.plain => {
                Cause::PlainClient
            }
            Life::Alive
                if self.resources.regions.table.values().any(|region| is_lost(&region.store)) =>
            {
                Cause::ClosedMemfd
            }
            Life::Alive => {
                let (objects, cx) = self.split(env);
                return objects.obstacles(&cx);
            }
        };
        vec![(0, cause)]
    }

    pub fn obstacles(&mut self, env: &mut Env<P>) -> impl Iterator<Item = Obstacle> + use<P> {
        let Identity { id, name, pid, .. } = &self.resources.identity;
        let client = format!("client {id} ({name:?}, process {pid})");
        self.causes(env)
            .into_iter()
            .map(move |(_, cause)| Obstacle { client: client.clone(), cause })
    }

    /// Removes the obstacles that `must_go`, by ending as little as will do.
    pub fn force(&mut self, env: &mut Env<P>, must_go: impl Fn(&Cause) -> bool) {
        const WHY: &str = "it could not be carried over a forced upgrade of the daemon";
        for (handle, cause) in self.causes(env).into_iter().filter(|(_, cause)| must_go(cause)) {
            let (objects, mut cx) = self.split(env);
            match (cause, objects.endpoints.touch_reliable(handle)) {
                (Cause::SilentPeer(_), Some(reliable)) => reliable.insist(),
                (Cause::EagerCompletion(_) | Cause::FixedPeer(_), Some(reliable)) => {
                    reliable.fail(&mut cx, &Fault::new(Stage::Relinking, Status::FLUSHED, WHY))
                }
                (Cause::FixedPeer(_), None) => objects.listeners.reject_stock_requesters(cx.env),
                _ => {
                    return self.dismiss(
                        env,
                        Error::new(
                            ErrorCode::ShuttingDown,
                            format!("this client was closed: {WHY}"),
                        ),
                    );
                }
            }
        }
    }

    /// It has no obstacles.
    pub fn save(
        &mut self,
        env: &mut Env<P>,
        export: &mut impl Export<P::Memory, P::Link>,
    ) -> saved::Client {
        let (objects, cx) = self.split(env);
        let ClientResources { identity, channel, takes_deliveries, regions, srqs, .. } =
            &*cx.client;
        saved::Client {
            id: identity.id,
            principal: identity.principal.clone().into(),
            pid: identity.pid,
            name: identity.name.clone(),
            link: export.link(&channel.link),
            takes_deliveries: *takes_deliveries,
            counters: channel.counters.save(),
            outstanding: channel.outstanding,
            regions: regions
                .table
                .save(|region| save_region(region, |memory| export.memory(memory))),
            srqs: srqs.table.save(Srq::save),
            objects: objects.save(&cx),
        }
    }

    /// Makes one that touches nothing of its client's until it is served.
    pub fn restore(
        env: &mut Env<P>,
        slot: usize,
        saved: saved::Client,
        Imported { identity, link, memories }: Imported<P::Memory, P::Link>,
    ) -> Result<Self, Error> {
        let mut client = Self::new(env, slot, identity, link);
        let resources = &mut client.resources;
        (resources.takes_deliveries, resources.settling) = (saved.takes_deliveries, true);
        resources.channel.counters = Counters::restore(&saved.counters);
        resources.channel.outstanding = saved.outstanding;
        let cx = &mut Context { env, client: resources };
        client.objects =
            Objects::restore(cx, saved.objects, (saved.regions, memories), saved.srqs)?;
        Ok(client)
    }

    pub fn add_to(&self, env: &Env<P>, now: Instant, snapshot: &mut Snapshot) {
        let ClientResources { identity, regions, channel, staging, .. } = &self.resources;
        let (mut counters, endpoints) = (channel.counters, &self.objects.endpoints.table);
        for endpoint in endpoints.values() {
            let Endpoint::Reliable(reliable) = endpoint else { continue };
            let Some(path) = &reliable.qp.path else { continue };
            let (bytes_in, bytes_out) = path.unaided_bytes(env, &reliable.qp.config);
            counters.bytes_in += bytes_in;
            counters.bytes_out += bytes_out;
            snapshot.connections.extend(reliable.status(env, now, identity.id));
        }
        snapshot.count(&identity.principal.tenant, counters);
        let port = self.port().and_then(|port| env.port(port));
        snapshot.clients.push(ClientStatus {
            id: identity.id,
            uid: identity.principal.uid,
            user: identity.principal.user.clone(),
            tenant: identity.principal.tenant.clone(),
            pid: identity.pid,
            name: identity.name.clone(),
            link: identity.link.into(),
            worker: env.index,
            device: port.map(|port| port.device.clone()).unwrap_or_default(),
            regions: regions.table.len(),
            queue_pairs: endpoints.len(),
            listening: self.objects.listeners.services(),
            shared_bytes: regions.shared_bytes(),
            staging_bytes: staging.bytes(),
            pending_requests: channel.outstanding,
            bytes_in: counters.bytes_in,
            bytes_out: counters.bytes_out,
        });
    }
}
