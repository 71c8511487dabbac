//! One client: its turn in the worker's loop, and its end.

mod connections;
mod resources;
mod work;

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use mcm_proto::{Kind, Owner, Peer, PortId, Refusal, RequestId};
use mix_proto::model::{Error, ErrorCode, Event, PathOptions, Reply, Request};

use crate::context::{Alarm, CopyToken, Cx, Env, Holdings, World, limited};
use crate::fabric::{self, DomainId};
use crate::qp::Qp;
use crate::quotas::Pace;
use crate::regions::{Region, Regions, Store};
use crate::staging::Staging;
use crate::status::{ClientStatus, Snapshot};
use crate::table::Table;
use crate::wire::WireToken;
use crate::{Fabric, Identity, Incoming, Link};

/// What one client may hand in before the next has its turn.
const TURN: u32 = 256;
/// How often to look at a client that is held back, in case its link does not wake us.
const RECHECK: Duration = Duration::from_millis(20);

struct Domain {
    fabric: DomainId,
    kind: Kind,
    /// Its regions, queue pairs and shared queues.
    users: u32,
}

struct Listener {
    owner: Owner,
    service: u16,
}

/// A request whose reply waits for something.
enum Pending<M> {
    /// The region is complete but for its registration.
    Register(Box<resources::NewRegion<M>>),
    /// Waits for peers' pieces, and then for the fabric.
    Deregister {
        region: u32,
        with_fabric: bool,
        until: Instant,
    },
    DestroyQp(u32),
    Listen(u32),
}

/// The queue pairs, and which of them have something to do.
struct Qps<M> {
    table: Table<Box<Qp<M>>>,
    ready: VecDeque<u32>,
}

impl<M> Qps<M> {
    /// Gives a queue pair, and has it driven in this turn.
    #[inline]
    fn touch(&mut self, handle: u32) -> Option<&mut Qp<M>> {
        let qp = self.table.get_mut(handle)?;
        if !std::mem::replace(&mut qp.scheduled, true) {
            self.ready.push_back(handle);
        }
        Some(qp)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Alive,
    /// The daemon is stopping: it is closed once its connections have ended.
    Dismissed,
    /// It waits only for the fabric to finish a registration.
    Closed,
}

pub struct Client<W: World> {
    pub holdings: Holdings<W>,
    /// Its port and path options, once it has opened.
    opened: Option<(PortId, PathOptions)>,
    domains: Table<Domain>,
    qps: Qps<W::Memory>,
    listeners: Table<Listener>,
    requests: Table<(RequestId, Peer)>,
    request_handles: HashMap<RequestId, u32>,
    pending: Option<Pending<W::Memory>>,
    /// A queue pair that is over its depth. Nothing more is read until it is not.
    overfull: Option<u32>,
    paces: [Pace; 2],
    life: Life,
    alarm: Alarm,
    /// It is on the worker's list of those that are polled.
    pub awake: bool,
    pub last_active: Instant,
}

impl<W: World> Client<W> {
    pub fn new(now: Instant, slot: usize, identity: Identity, link: Box<W::Link>) -> Self {
        Self {
            holdings: Holdings {
                slot,
                identity,
                link,
                plain: false,
                regions: Regions::default(),
                srqs: Table::default(),
                staging: Staging::default(),
                counters: Default::default(),
                pending: 0,
                connections: 0,
            },
            opened: None,
            domains: Table::default(),
            qps: Qps { table: Table::default(), ready: VecDeque::new() },
            listeners: Table::default(),
            requests: Table::default(),
            request_handles: HashMap::new(),
            pending: None,
            overfull: None,
            paces: Default::default(),
            life: Life::Alive,
            alarm: Alarm::default(),
            awake: false,
            last_active: now,
        }
    }

    pub fn port(&self) -> Option<PortId> {
        self.opened.map(|(port, _)| port)
    }

    /// Whether nothing of it is left.
    pub fn is_gone(&self) -> bool {
        self.life == Life::Closed && self.pending.is_none()
    }

    /// One turn. Returns whether anything happened.
    pub fn serve(&mut self, env: &mut Env<W>) -> bool {
        if self.life == Life::Closed {
            return false;
        }
        let mut busy = self.collect_copies();
        busy |= self.read(env);
        if self.life == Life::Closed {
            return true;
        }
        busy |= self.drive(env);
        if self.pending.is_some() {
            self.resume_request(env);
        }
        if self.life == Life::Dismissed && self.holdings.connections == 0 {
            self.dismiss(env, Error::new(ErrorCode::ShuttingDown, "the daemon is stopping"));
            return true;
        }
        if let Some(at) = self.holdings.staging.deadline(env.now).filter(|_| busy) {
            self.alarm.set(env, at, self.holdings.slot, 0);
        }
        self.holdings.link.flush();
        busy
    }

    fn collect_copies(&mut self) -> bool {
        let mut any = false;
        while let Some((token, result)) = self.holdings.link.copied() {
            let token = CopyToken::unpack(token);
            self.qps.touch(token.qp).into_iter().for_each(|qp| qp.copied(token, result));
            any = true;
        }
        any
    }

    fn drive(&mut self, env: &mut Env<W>) -> bool {
        let mut any = false;
        loop {
            while let Some(handle) = self.qps.ready.pop_front() {
                if let Some(qp) = self.qps.table.get_mut(handle) {
                    qp.scheduled = false;
                    qp.drive(&mut Cx { env, client: &mut self.holdings });
                }
                any = true;
            }
            match self.holdings.staging.next_to_retry() {
                Some(handle) => drop(self.qps.touch(handle)),
                None => return any,
            }
        }
    }

    /// When to read from the client again, if not now.
    #[inline]
    fn held_back(&mut self, env: &Env<W>) -> Option<Instant> {
        let overfull = |handle: &mut u32| {
            self.qps.table.get(*handle).is_some_and(|qp| work::is_overfull(env, qp))
        };
        self.overfull.take_if(|handle| !overfull(handle));
        let most = env.settings.limits.requests_per_client.saturating_add(TURN);
        if self.overfull.is_some() || self.holdings.pending > most || self.holdings.link.congested()
        {
            return Some(env.now + RECHECK);
        }
        self.paces[0].wait(env.now).max(self.paces[1].wait(env.now))
    }

    fn read(&mut self, env: &mut Env<W>) -> bool {
        for count in 0..TURN {
            if let Some(at) = self.held_back(env) {
                if self.holdings.link.hung_up() {
                    self.close(env);
                } else {
                    self.alarm.set(env, at, self.holdings.slot, 0);
                }
                return count > 0;
            }
            let Holdings { link, regions, srqs, pending, .. } = &mut self.holdings;
            let intake = &mut work::Intake {
                qps: &mut self.qps,
                regions,
                srqs,
                pending,
                overfull: &mut self.overfull,
            };
            let trouble = match link.next() {
                None => return count > 0,
                Some(Incoming::Post(post)) => intake.post(env, &post, &mut self.paces),
                Some(Incoming::Receive(receive)) => intake.receive(env, &receive),
                Some(Incoming::Datagram(_)) => continue,
                Some(Incoming::Request(request)) => {
                    self.request(env, request);
                    continue;
                }
                Some(Incoming::Closed(fault)) => {
                    if let Some(fault) = fault {
                        let Identity { id, name, .. } = &self.holdings.identity;
                        limited!(env, client, warn, "dropped client {id} ({name:?}): {fault:?}");
                        self.holdings.counters.clients_dropped += 1;
                    }
                    self.close(env);
                    return true;
                }
            };
            if let Err(trouble) = trouble {
                self.deal_with(env, *trouble);
            }
        }
        true
    }

    fn request(&mut self, env: &mut Env<W>, request: Request<W::Memory>) {
        if self.pending.is_some() {
            // Links hold requests back. One that does not has a client that is out of step.
            return self.dismiss(
                env,
                Error::new(ErrorCode::Invalid, "a request came before the last reply"),
            );
        }
        // Work that came first is under way before the request can end or flush it.
        self.drive(env);
        let reply = self.carry_out(env, request);
        if let Err(Error { code: ErrorCode::Limit | ErrorCode::NoResources, message }) = &reply {
            self.holdings.counters.refusals += 1;
            let Identity { id, name, .. } = &self.holdings.identity;
            limited!(env, client, warn, "refused client {id} ({name:?}): {message}");
        }
        if self.pending.is_none() {
            self.holdings.link.reply(reply);
        }
    }

    /// Where it leaves something pending, the reply is not used.
    fn carry_out(&mut self, env: &mut Env<W>, request: Request<W::Memory>) -> Result<Reply, Error> {
        let starts = matches!(
            request,
            Request::Listen { .. } | Request::Connect { .. } | Request::Accept { .. }
        );
        if starts && self.life == Life::Dismissed {
            return Err(Error::new(ErrorCode::ShuttingDown, "the daemon is stopping"));
        }
        let done = |()| Reply::Done;
        match request {
            Request::Open { device, port, path, plain } => {
                self.open(env, &device, port, path, plain)
            }
            Request::Query => self.query(env),
            Request::CreateDomain { kind } => self.create_domain(env, kind).map(Reply::Handle),
            Request::DestroyDomain { domain } => self.destroy_domain(env, domain).map(done),
            Request::Register { domain, addr, len, access, backing, key } => {
                self.register(env, domain, (addr, len), access, backing, key)
            }
            Request::Deregister { region } => self.deregister(env, region).map(done),
            Request::CreateSrq { domain, depth } => {
                self.create_srq(env, domain, depth).map(Reply::Handle)
            }
            Request::DestroySrq { srq } => self.destroy_srq(env, srq).map(done),
            Request::CreateQp { domain, send_depth, receive_depth, srq, card_qp } => self
                .create_qp(env, domain, (send_depth, receive_depth), srq, card_qp)
                .map(|handle| Reply::Numbered { handle, number: 0 }),
            Request::CreateDatagramQp
            | Request::ModifyQp { .. }
            | Request::CreateId
            | Request::ListenForIds { .. } => {
                Err(Error::new(ErrorCode::Unsupported, "this daemon cannot do that"))
            }
            Request::DestroyQp { qp } => {
                self.with_qp(env, qp, |qp, cx| qp.close(cx))?;
                self.pending = Some(Pending::DestroyQp(qp));
                Ok(Reply::Done)
            }
            Request::Listen { dialect, service, backlog, domain } => {
                self.listen(env, dialect, service, backlog, domain).map(done)
            }
            Request::Unlisten { listener } => self.unlisten(env, listener).map(done),
            Request::Connect { qp, dialect, target, service, private, timeout } => self
                .with_qp(env, qp, |qp, cx| {
                    qp.connect(cx, dialect, (target, service), private, timeout)
                })?
                .map(done),
            Request::Ready { qp } => self.with_qp(env, qp, |qp, cx| qp.ready(cx)).map(done),
            Request::Accept { request, qp, private, card_qp } => {
                self.accept(env, request, qp, private, card_qp).map(done)
            }
            Request::Reject { request, user, private } => {
                let refusal = if user { Refusal::User(private) } else { Refusal::Provider };
                self.reject(env, request, refusal).map(done)
            }
            Request::Disconnect { qp, abrupt } => {
                self.with_qp(env, qp, |qp, cx| qp.disconnect(cx, abrupt)).map(done)
            }
        }
    }

    #[inline]
    fn with_qp<T>(
        &mut self,
        env: &mut Env<W>,
        handle: u32,
        act: impl FnOnce(&mut Qp<W::Memory>, &mut Cx<W>) -> T,
    ) -> Result<T, Error> {
        let qp = self.qps.touch(handle).ok_or_else(|| unknown("queue pair", handle))?;
        Ok(act(qp, &mut Cx { env, client: &mut self.holdings }))
    }

    fn finish_request(&mut self, reply: Result<Reply, Error>) {
        self.pending = None;
        if self.life != Life::Closed {
            self.holdings.link.reply(reply);
        }
    }

    #[inline]
    pub fn fabric_event(&mut self, env: &mut Env<W>, token: WireToken, event: fabric::Event) {
        if let Some(qp) = self.qps.touch(token.qp) {
            qp.fabric_event(&mut Cx { env, client: &mut self.holdings }, token.role, event);
        }
    }

    /// A timer of a queue pair, or of the client itself for 0, has run out.
    pub fn alarm(&mut self, env: &mut Env<W>, qp: u32) {
        if self.qps.touch(qp).is_none() && self.life != Life::Closed {
            self.holdings.staging.tick(env, self.holdings.link.staging());
            if let Some(at) = self.holdings.staging.deadline(env.now) {
                self.alarm.set(env, at, self.holdings.slot, 0);
            }
        }
    }

    /// Arms its link, and returns whether it can be left alone until it is woken.
    pub fn rest(&mut self, env: &mut Env<W>) -> bool {
        if self.life == Life::Closed {
            return true;
        }
        let quiet = self.holdings.link.rest();
        // What waits in the link of a client that is held back is no reason to spin.
        let until = self.held_back(env);
        until.into_iter().for_each(|at| self.alarm.set(env, at, self.holdings.slot, 0));
        let may = (quiet || (until.is_some() && !self.collect_copies()))
            && self.qps.ready.is_empty()
            && !self.holdings.link.hung_up();
        if !may {
            self.holdings.link.resume();
        }
        may
    }

    /// Disconnects everything in order; `serve` then closes it.
    pub fn shut_down(&mut self, env: &mut Env<W>) {
        if self.life == Life::Alive {
            self.life = Life::Dismissed;
            self.turn_peers_away(env);
            for handle in self.qps.table.values().map(|qp| qp.handle).collect::<Vec<_>>() {
                drop(self.with_qp(env, handle, |qp, cx| qp.disconnect(cx, false)));
            }
        }
    }

    /// Closes it, and tells it why.
    pub fn dismiss(&mut self, env: &mut Env<W>, why: Error) {
        if self.life != Life::Closed {
            self.close(env);
            self.holdings.link.event(Event::Closing(why));
            self.holdings.link.flush();
        }
    }

    fn close(&mut self, env: &mut Env<W>) {
        self.life = Life::Closed;
        self.turn_peers_away(env);
        for qp in self.qps.table.take_all() {
            qp.destroy(&mut Cx { env, client: &mut self.holdings });
        }
        for srq in self.holdings.srqs.take_all().filter_map(|srq| srq.fabric) {
            env.fabric.destroy_srq(srq);
        }
        let with_fabric = match self.pending {
            Some(Pending::Deregister { region, with_fabric: true, .. }) => Some(region),
            _ => None,
        };
        with_fabric.into_iter().for_each(|region| self.forget_region(env, region));
        for Region { store, len, .. } in self.holdings.regions.table.take_all() {
            if let Store::Shared { fabric, .. } = store {
                env.fabric.begin_deregister(resources::NOBODY, fabric.id);
                env.quotas.unpin(self.holdings.identity.principal.uid, len);
            }
        }
        self.pending
            .take_if(|pending| with_fabric.is_none() && !matches!(pending, Pending::Register(_)));
        if env.settings.log_counters {
            let Identity { id, name, .. } = &self.holdings.identity;
            let counted = self.holdings.counters.each().filter(|(.., value)| *value > 0);
            let list: Vec<_> =
                counted.map(|(name, _, value)| format!("{name} = {value}")).collect();
            tracing::info!(target: "counters", "counters of client {id} ({name:?}): {}", list.join(", "));
        }
    }

    /// Frees what `close` had to leave.
    pub fn bury(&mut self, env: &mut Env<W>) {
        for domain in self.domains.take_all() {
            self.holdings.staging.forget(env, self.holdings.link.staging(), domain.fabric);
            env.fabric.destroy_domain(domain.fabric);
        }
    }

    pub fn add_to(&self, env: &Env<W>, snapshot: &mut Snapshot) {
        let Holdings { identity, regions, .. } = &self.holdings;
        let mut counters = self.holdings.counters;
        for qp in self.qps.table.values() {
            let (bytes_in, bytes_out) = qp.unaided_bytes(env);
            counters.bytes_in += bytes_in;
            counters.bytes_out += bytes_out;
            snapshot.connections.extend(qp.status(env, identity.id));
        }
        snapshot.counters += counters;
        let port = self.port().and_then(|port| env.port(port));
        snapshot.clients.push(ClientStatus {
            id: identity.id,
            uid: identity.principal.uid,
            pid: identity.pid,
            name: identity.name.clone(),
            link: identity.link.into(),
            worker: env.index,
            device: port.map(|port| port.device.clone()).unwrap_or_default(),
            regions: regions.table.len(),
            queue_pairs: self.qps.table.len(),
            listening: self.listeners.values().map(|listener| listener.service).collect(),
            shared_bytes: regions.shared_bytes,
            staging_bytes: self.holdings.staging.bytes(),
            pending_requests: self.holdings.pending,
            bytes_in: counters.bytes_in,
            bytes_out: counters.bytes_out,
        });
    }
}

fn unknown(what: &str, handle: u32) -> Error {
    Error::new(ErrorCode::Invalid, format!("this client has no {what} {handle:#x}"))
}

/// Refuses one more of `what` where the client has as many as it may.
fn check_room<T>(table: &Table<T>, limit: u32, what: &str) -> Result<(), Error> {
    if table.len() < limit && table.has_room() {
        return Ok(());
    }
    Err(Error::new(
        ErrorCode::Limit,
        format!("the daemon's limit of {limit} {what} per client is reached"),
    ))
}
