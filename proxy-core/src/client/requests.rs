//! A client's objects, and the requests that make, change and destroy them.

use std::time::Instant;

use mcm_proto::{
    Command, Dialect, DisconnectReason, LinkLayer, ListenError, PortId, PrivateData, Purpose,
    QpAddr, Refusal,
};
use mix_proto::model::{
    Error, ErrorCode, MAX_CARRIED, Opened, PathOptions, QpState, Reply, Request,
};

use saved_state as saved;

use super::endpoints::{Endpoint, Endpoints};
use super::registration::{
    self, Backed, Deregistering, NOBODY, NewRegion, Registering, Waiting, restore_regions,
};
use crate::budget::Resource;
use crate::cm::{Dial, Listen, Listeners, check_dialect};
use crate::context::Context;
use crate::domain::{Domain, Domains, Landing};
use crate::env::Platform;
use crate::fabric::{Fabric, Registered};
use crate::handover::{Cause, Saves};
use crate::link::Link;
use crate::posted_receive::PostedReceive;
use crate::qp::QpConfig;
use crate::regions::Store;
use crate::srq::Srq;
use crate::table::{Table, unknown_handle};

/// The deepest queue of any kind.
const MAX_DEPTH: u32 = 16384;

/// A request whose reply waits for something.
enum Pending<M> {
    Register(Box<Registering<M>>),
    Deregister(Deregistering),
    /// A queue pair's connection to end. Then it is moved to this state, or else destroyed.
    Close(u32, Option<QpState>),
    Listen(u32),
    Unlisten,
}

pub struct Objects<P: Platform> {
    /// The client's port and path options, once it has opened.
    opened: Option<(PortId, PathOptions)>,
    domains: Domains,
    pub endpoints: Endpoints<P>,
    pub listeners: Listeners,
    pending: Option<Pending<P::Memory>>,
}

fn invalid<T>(text: impl Into<String>) -> Result<T, Error> {
    Err(Error::new(ErrorCode::Invalid, text))
}

fn check_depth(depth: u32, most: u32, what: &str) -> Result<u32, Error> {
    if depth > most {
        return invalid(format!("a {what} queue of {depth} is too deep; the most is {most}"));
    }
    Ok(depth.max(1))
}

fn new_srq<P: Platform>(cx: &mut Context<P>, domain: Domain, depth: u32) -> Result<Srq, Error> {
    let (budget, direct) = (&cx.client.identity.budget, domain.landing == Landing::Direct);
    let memory = budget.take(Resource::Memory, Srq::FOOTPRINT)?;
    let adapter = budget.take(Resource::AdapterQueues, direct.into())?;
    let fabric = direct.then(|| cx.env.fabric.create_srq(domain.fabric, depth)).transpose()?;
    Ok(Srq::new(domain.handle, depth, fabric, memory, adapter))
}

fn restore_srq<P: Platform>(
    cx: &mut Context<P>,
    domains: &Domains,
    saved: saved::Srq,
) -> Result<Srq, Error> {
    let mut srq = new_srq(cx, domains.get(saved.domain)?, saved.depth)?;
    (srq.users, srq.follows_verbs) = (saved.users, saved.follows_verbs);
    for receive in saved.receives.into_iter().rev() {
        let receive = PostedReceive::restore(&mut cx.client.regions, receive);
        if !srq.charge(&receive) || srq.repost(&mut *cx.env.fabric, receive).is_err() {
            return Err(Error::new(
                ErrorCode::NoResources,
                "a shared receive queue has no room for its receives",
            ));
        }
    }
    Ok(srq)
}

impl<P: Platform> Default for Objects<P> {
    fn default() -> Self {
        let (opened, domains, endpoints, listeners, pending) = Default::default();
        Self { opened, domains, endpoints, listeners, pending }
    }
}

impl<P: Platform> Objects<P> {
    #[inline]
    pub fn port(&self) -> Option<PortId> {
        self.opened.map(|(port, _)| port)
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        self.pending.is_some()
    }

    fn opened(&self) -> Result<(PortId, PathOptions), Error> {
        self.opened.ok_or(Error::new(ErrorCode::Invalid, "the client has not opened a port"))
    }

    /// Where it leaves something pending, the reply is not used.
    pub fn carry_out(
        &mut self,
        cx: &mut Context<P>,
        request: Request<P::Memory>,
    ) -> Result<Reply, Error> {
        let limit = cx.client.identity.limits.qps_per_client;
        match request {
            Request::Open { device, port, path, plain } => {
                self.open(cx, &device, port, path)?;
                cx.client.plain = plain;
                return self.query(cx);
            }
            Request::Query => return self.query(cx),
            Request::TakeDeliveries => cx.client.takes_deliveries = true,
            Request::CreateDomain { kind } => {
                let port = self.opened()?.0;
                return self
                    .domains
                    .create(&mut *cx.env.fabric, port, kind, limit)
                    .map(Reply::Handle);
            }
            Request::DestroyDomain { domain } => {
                let domain = self.domains.remove(domain)?;
                cx.client.staging.forget(cx.env, domain);
                cx.env.fabric.destroy_domain(domain);
            }
            Request::Register { domain, addr, len, access, backing, key } => {
                let region =
                    NewRegion::check(cx, self.domains.get(domain)?, (addr, len), access, key)?;
                match region.back(cx, &mut self.domains, backing)? {
                    Backed::Done(reply) => return Ok(reply),
                    Backed::Pending(registering) => {
                        self.pending = Some(Pending::Register(registering))
                    }
                }
            }
            Request::RelaxOrder { region } => registration::relax_order(cx, region)?,
            Request::Deregister { region, force } => {
                self.pending = Some(Pending::Deregister(Deregistering::begin(cx, region, force)?));
            }
            Request::CreateSrq { domain, depth } => {
                return self.create_srq(cx, domain, depth).map(Reply::Handle);
            }
            Request::CreateVerbsSrq { domain, depth } => {
                return self.create_verbs_srq(cx, domain, depth).map(Reply::Handle);
            }
            Request::DestroySrq { srq } => self.destroy_srq(cx, srq)?,
            Request::CreateQp { domain, send_depth, receive_depth, srq, card_qp } => {
                return self.create_qp(cx, domain, (send_depth, receive_depth), srq, card_qp);
            }
            Request::CreateDatagramQp => {
                self.opened()?;
                let (handle, number) = self.endpoints.create_datagram(cx)?;
                return Ok(Reply::Numbered { handle, number });
            }
            Request::CreateId => {
                let port = self.opened()?.0;
                return self.endpoints.create_id(cx, port).map(Reply::Handle);
            }
            Request::ModifyQp { qp, state, attributes } => {
                let reliable = self.endpoints.touch_reliable(qp);
                let reliable = reliable.ok_or_else(|| unknown_handle("reliable queue pair", qp))?;
                if let QpState::Reset | QpState::Error = state {
                    reliable.close(cx);
                    self.pending = Some(Pending::Close(qp, Some(state)));
                } else {
                    reliable.modify(cx, state, attributes)?;
                }
            }
            Request::DestroyQp { qp } => {
                if let Endpoint::Reliable(reliable) = self.endpoints.named(qp)? {
                    reliable.close(cx);
                }
                self.pending = Some(Pending::Close(qp, None));
            }
            Request::Listen { dialect, service, backlog, domain } => {
                if let Some(domain) = domain {
                    check_dialect(dialect, self.domains.get(domain)?.landing)?;
                }
                self.listen(cx, dialect, Purpose::Service, service, backlog)?;
            }
            Request::ListenForIds { service, backlog } => {
                self.listen(cx, Dialect::Mcm, Purpose::Id, service, backlog)?
            }
            Request::Unlisten { listener } => {
                self.listeners.unlisten(cx.env, listener)?;
                self.pending = Some(Pending::Unlisten);
            }
            Request::Connect { qp, dialect, target, service, private, timeout } => {
                let dial =
                    Dial { dialect, target, service, purpose: Purpose::Service, private, timeout };
                match self.endpoints.named(qp)? {
                    Endpoint::Reliable(reliable) => reliable.connect(cx, dial)?,
                    Endpoint::Id { id, .. } => id.connect(cx, dial)?,
                    Endpoint::Datagram { .. } => {
                        return invalid("a datagram queue pair has no connection");
                    }
                }
            }
            Request::Ready { qp } => match self.endpoints.named(qp)? {
                Endpoint::Reliable(reliable) => reliable.ready(cx),
                Endpoint::Id { id, .. } => id.ready(cx),
                Endpoint::Datagram { .. } => {}
            },
            Request::Accept { request, qp, private, card_qp } => {
                self.accept(cx, request, qp, private, card_qp)?
            }
            Request::Reject { request, user, private } => {
                let refusal = if user { Refusal::User(private) } else { Refusal::Provider };
                self.listeners.reject(cx.env, request, refusal)?;
            }
            Request::Disconnect { qp, abrupt } => {
                let reason =
                    if abrupt { DisconnectReason::Abrupt } else { DisconnectReason::Orderly };
                self.endpoints.named(qp)?.disconnect(cx, reason);
            }
        }
        Ok(Reply::Done)
    }

    fn open(
        &mut self,
        cx: &Context<P>,
        device: &str,
        number: u8,
        mut path: PathOptions,
    ) -> Result<(), Error> {
        if self.opened.is_some() {
            return invalid("the client has opened a port already");
        }
        let (ports, settings) = (&cx.env.ports, &cx.env.settings);
        let mut named = ports.iter().filter(|port| {
            port.link_layer == LinkLayer::Tcp
                || ((device.is_empty() || port.device == device)
                    && (number == 0 || port.number == number))
        });
        let Some(port) = named.find(|port| port.active) else {
            let state = |active| if active { "active" } else { "down" };
            let known = ports
                .iter()
                .map(|p| format!("{} port {} ({})", p.device, p.number, state(p.active)));
            let known = known.reduce(|a, b| format!("{a}, {b}")).unwrap_or("none yet".into());
            let wanted =
                if device.is_empty() { String::new() } else { format!(" on device {device:?}") };
            let text = format!("the daemon has no active port{wanted}; its ports: {known}");
            return Err(Error::new(ErrorCode::NoDevice, text));
        };
        path.traffic_class = settings.traffic_class.unwrap_or(path.traffic_class);
        path.service_level = settings.service_level.unwrap_or(path.service_level);
        path.mtu_forced |= settings.mtu.is_some();
        // Only an upper bound: the port's own may change, and is looked up for each connection.
        path.mtu = settings.mtu.or((path.mtu > 0).then_some(path.mtu)).unwrap_or(u8::MAX);
        self.opened = Some((port.id, path));
        Ok(())
    }

    fn query(&self, cx: &Context<P>) -> Result<Reply, Error> {
        let (port, path) = self.opened()?;
        let port = cx
            .env
            .port(port)
            .cloned()
            .ok_or(Error::new(ErrorCode::NoDevice, "the port is gone"))?;
        let (settings, identity) = (&cx.env.settings, &cx.client.identity);
        Ok(Reply::Opened(Box::new(Opened {
            listen: settings.listen,
            path: PathOptions { mtu: path.mtu.min(port.mtu), ..path },
            max_message: settings.max_message,
            max_send_depth: MAX_DEPTH,
            max_receive_depth: self.max_receive_depth(cx),
            max_qps: identity.limits.qps_per_client,
            max_regions: identity.limits.regions_per_client,
            max_inline: settings.inline_threshold,
            max_carried: MAX_CARRIED as u32,
            principal: Some(identity.principal.clone()),
            port,
        })))
    }

    fn max_receive_depth(&self, cx: &Context<P>) -> u32 {
        let port = self.port().and_then(|port| cx.env.port(port));
        port.map_or(0, |port| port.limits.max_qp_wr).min(MAX_DEPTH)
    }

    fn create_srq(&mut self, cx: &mut Context<P>, domain: u32, depth: u32) -> Result<u32, Error> {
        let identity = &cx.client.identity;
        cx.client.srqs.table.check_room(identity.limits.qps_per_client, "shared receive queues")?;
        let depth = check_depth(depth, self.max_receive_depth(cx), "shared receive")?;
        let domain = self.domains.get(domain)?;
        let srq = new_srq(cx, domain, depth)?;
        self.domains.add_user(domain.handle);
        Ok(cx.client.srqs.table.insert(|_| srq))
    }

    fn create_verbs_srq(
        &mut self,
        cx: &mut Context<P>,
        domain: u32,
        depth: u32,
    ) -> Result<u32, Error> {
        if self.domains.get(domain)?.landing != Landing::Staged {
            return Err(Error::new(
                ErrorCode::Unsupported,
                "the rules of verbs need a staged domain",
            ));
        }
        let handle = self.create_srq(cx, domain, depth)?;
        if let Some(srq) = cx.client.srqs.table.get_mut(handle) {
            srq.follows_verbs = true;
        }
        Ok(handle)
    }

    fn destroy_srq(&mut self, cx: &mut Context<P>, handle: u32) -> Result<(), Error> {
        let srqs = &mut cx.client.srqs.table;
        if srqs.get(handle).is_some_and(|srq| srq.users > 0) {
            return Err(Error::new(
                ErrorCode::Busy,
                "queue pairs still use the shared receive queue",
            ));
        }
        let mut srq =
            srqs.remove(handle).ok_or_else(|| unknown_handle("shared receive queue", handle))?;
        if let Some(id) = srq.fabric {
            cx.env.fabric.destroy_srq(id);
        }
        self.domains.remove_user(srq.domain);
        for receive in srq.receives.drain() {
            cx.client.channel.complete(&receive.flushed().finish(&mut cx.client.regions, 0), true);
        }
        Ok(())
    }

    fn create_qp(
        &mut self,
        cx: &mut Context<P>,
        domain: u32,
        (send_depth, receive_depth): (u32, u32),
        srq: Option<u32>,
        external: Option<QpAddr>,
    ) -> Result<Reply, Error> {
        let send_depth = check_depth(send_depth, MAX_DEPTH, "send")?;
        let mut receive_depth = check_depth(receive_depth, self.max_receive_depth(cx), "receive")?;
        let ((port, path), domain) = (self.opened()?, self.domains.get(domain)?);
        if cx.client.plain {
            // The original gives its clients this much, whatever they ask for.
            receive_depth = receive_depth.max(cx.env.settings.ring_slots);
        }
        if let Some(handle) = srq
            && cx.client.srqs.table.get(handle).is_none_or(|srq| srq.domain != domain.handle)
        {
            return Err(unknown_handle("shared receive queue, in this domain,", handle));
        }
        let config = QpConfig { handle: 0, domain, port, path, external };
        let (handle, number) =
            self.endpoints.create_reliable(cx, config, (send_depth, receive_depth), srq)?;
        if let Some(srq) = srq.and_then(|srq| cx.client.srqs.table.get_mut(srq)) {
            srq.users += 1;
        }
        self.domains.add_user(domain.handle);
        Ok(Reply::Numbered { handle, number })
    }

    fn destroy_endpoint(&mut self, cx: &mut Context<P>, handle: u32) {
        let Some(endpoint) = self.endpoints.table.remove(handle) else { return };
        if let Endpoint::Reliable(reliable) = &endpoint {
            self.domains.remove_user(reliable.qp.config.domain.handle);
            if let Some(srq) =
                reliable.qp.queues.receives.srq.and_then(|srq| cx.client.srqs.table.get_mut(srq))
            {
                srq.users -= 1;
            }
        }
        endpoint.destroy(cx, DisconnectReason::Abrupt);
    }

    fn listen(
        &mut self,
        cx: &mut Context<P>,
        dialect: Dialect,
        purpose: Purpose,
        service: u16,
        backlog: u32,
    ) -> Result<(), Error> {
        let what = Listen { port: self.opened()?.0, dialect, purpose, service, backlog };
        self.pending = Some(Pending::Listen(self.listeners.listen(cx, what)?));
        Ok(())
    }

    fn accept(
        &mut self,
        cx: &mut Context<P>,
        request: u32,
        handle: u32,
        private: PrivateData,
        external: Option<QpAddr>,
    ) -> Result<(), Error> {
        let (request, peer) = self.listeners.take_request(request)?;
        let accepted = self.endpoints.named(handle).and_then(|endpoint| {
            match (endpoint, peer.offer.purpose) {
                (Endpoint::Reliable(reliable), Purpose::Service) => {
                    reliable.qp.config.external = external.or(reliable.qp.config.external);
                    reliable.accept(cx, (request, &peer), private)
                }
                (Endpoint::Id { id, .. }, Purpose::Id) => id.accept(cx, (request, &peer), private),
                _ => invalid(
                    "a bare id's request takes a bare id, and any other a reliable queue pair",
                ),
            }
        });
        accepted.inspect_err(|_| {
            cx.env.command(Command::Reject { request, refusal: Refusal::Provider })
        })
    }

    /// Takes the pending request further, if it waits for the engines. Returns when to do so again.
    pub fn resume(&mut self, cx: &mut Context<P>) -> Option<Instant> {
        match self.pending.as_mut()? {
            Pending::Deregister(deregistering) => match deregistering
                .advance(cx, &mut self.endpoints)
            {
                Waiting::Nothing => self.deregistered(cx),
                Waiting::Fabric => {}
                Waiting::Requests(until) => return Some(until).filter(|until| cx.env.now < *until),
            },
            &mut Pending::Close(handle, state) => {
                if self.endpoints.reliable(handle).is_some_and(|reliable| reliable.has_connection())
                {
                    return None;
                }
                match (state, self.endpoints.touch_reliable(handle)) {
                    (Some(state), Some(reliable)) => {
                        reliable.qp.flush(cx);
                        reliable.qp.state = state;
                    }
                    _ => self.destroy_endpoint(cx, handle),
                }
                self.pending = None;
                cx.client.channel.link.reply(Ok(Reply::Done));
            }
            Pending::Register(_) | Pending::Listen(_) | Pending::Unlisten => {}
        }
        None
    }

    /// The fabric has finished a registration. A client that is `closed` gets no region.
    pub fn registered(
        &mut self,
        cx: &mut Context<P>,
        result: Result<Registered, Error>,
        closed: bool,
    ) {
        let registering = self.pending.take_if(|pending| matches!(pending, Pending::Register(_)));
        let Some(Pending::Register(registering)) = registering else { return };
        if !closed {
            let reply = result.map(|fabric| registering.finish(cx, &mut self.domains, fabric));
            cx.client.channel.link.reply(reply);
        } else if let Ok(fabric) = result {
            cx.env.fabric.begin_deregister(NOBODY, fabric.id);
        }
    }

    /// Nothing touches the region that is being deregistered.
    pub fn deregistered(&mut self, cx: &mut Context<P>) {
        let pending = self.pending.take_if(|pending| matches!(pending, Pending::Deregister(_)));
        // A client that has been closed has no regions left, and gets no reply.
        if let Some(Pending::Deregister(deregistering)) = pending
            && deregistering.finish(cx, &mut self.domains)
        {
            cx.client.channel.link.reply(Ok(Reply::Done));
        }
    }

    /// The connection service has answered for `listener`.
    pub fn listening(
        &mut self,
        cx: &mut Context<P>,
        listener: u32,
        result: Result<u16, ListenError>,
    ) {
        if self
            .pending
            .take_if(|pending| matches!(pending, Pending::Listen(l) if *l == listener))
            .is_some()
        {
            cx.client.channel.link.reply(self.listeners.listening(cx.env, listener, result));
        }
    }

    /// The connection service has freed the service of `listener`.
    pub fn unlistened(&mut self, cx: &mut Context<P>, listener: u32) {
        self.listeners.remove(cx.env, listener);
        self.answer_unlisten(cx);
    }

    fn answer_unlisten(&mut self, cx: &mut Context<P>) {
        if self.pending.take_if(|pending| matches!(pending, Pending::Unlisten)).is_some() {
            cx.client.channel.link.reply(Ok(Reply::Done));
        }
    }

    /// What keeps them from being saved, with the handle of the queue pair that it is about, or 0.
    pub fn obstacles(&self, cx: &Context<P>) -> Vec<(u32, Cause)> {
        if self.domains.any_direct() && !cx.env.fabric.can_hand_over() {
            return vec![(0, Cause::DirectDomain)];
        }
        let registering = match &self.pending {
            Some(Pending::Register(_)) => true,
            Some(Pending::Deregister(deregistering)) => deregistering.with_fabric,
            _ => false,
        };
        let requesters =
            self.listeners.stock_requesters().map(|peer| (0, Cause::FixedPeer(peer.into())));
        let connections = self
            .endpoints
            .reliables()
            .filter_map(|reliable| Some((reliable.qp.config.handle, reliable.obstacle(cx)?)));
        requesters
            .chain(connections)
            .chain(registering.then_some((0, Cause::Registering)))
            .collect()
    }

    pub fn save(&self, cx: &Context<P>) -> saved::Objects {
        let pending = self.pending.as_ref().and_then(|pending| match *pending {
            // The first is an obstacle, and the second is answered before the service is saved.
            Pending::Register(_) | Pending::Unlisten => None,
            Pending::Deregister(ref deregistering) => {
                Some(saved::Pending::Deregister { region: deregistering.region() })
            }
            Pending::Close(qp, then) => {
                Some(saved::Pending::Close { qp, then: then.as_ref().map(QpState::save) })
            }
            Pending::Listen(listener) => Some(saved::Pending::Listen { listener }),
        });
        saved::Objects {
            opened: self.opened.map(|(port, path)| (port.0, path.save())),
            domains: self.domains.save(),
            endpoints: self.endpoints.save(cx),
            listeners: self.listeners.save(),
            pending,
        }
    }

    /// Restores them, and into `cx` the regions and shared queues that lie between them.
    pub fn restore(
        cx: &mut Context<P>,
        saved: saved::Objects,
        (regions, memories): (saved::Table<saved::Region>, Vec<P::Memory>),
        srqs: saved::Table<saved::Srq>,
    ) -> Result<Self, Error> {
        let opened = saved.opened.map(|(port, path)| (PortId(port), PathOptions::restore(path)));
        let port = opened.map(|(port, _)| port).unwrap_or_default();
        let domains = Domains::restore(&mut *cx.env.fabric, port, saved.domains)?;
        restore_regions(cx, &domains, regions, memories)?;
        cx.client.srqs.table = Table::restore(srqs, |_, saved| restore_srq(cx, &domains, saved))?;
        let endpoints = Endpoints::restore(cx, &domains, saved.endpoints)?;
        let listeners = Listeners::restore(cx, saved.listeners)?;
        let pending = match saved.pending {
            None => None,
            Some(saved::Pending::Deregister { region }) => {
                Some(Pending::Deregister(Deregistering::begin(cx, region, true)?))
            }
            Some(saved::Pending::Close { qp, then }) => {
                Some(Pending::Close(qp, then.map(QpState::restore)))
            }
            Some(saved::Pending::Listen { listener }) => Some(Pending::Listen(listener)),
        };
        Ok(Self { opened, domains, endpoints, listeners, pending })
    }

    /// Stops listening, and disconnects everything in order.
    pub fn shut_down(&mut self, cx: &mut Context<P>, why: Error) {
        self.listeners.close(cx.env);
        if self.pending.take_if(|pending| matches!(pending, Pending::Listen(_))).is_some() {
            cx.client.channel.link.reply(Err(why));
        }
        self.answer_unlisten(cx);
        for handle in self.endpoints.table.handles() {
            if let Some(endpoint) = self.endpoints.touch(handle) {
                endpoint.disconnect(cx, DisconnectReason::Stopping);
            }
        }
    }

    /// Frees all but the domains. A request stays pending only if the fabric is working on it.
    pub fn close(&mut self, cx: &mut Context<P>, reason: DisconnectReason) {
        self.listeners.close(cx.env);
        for endpoint in self.endpoints.table.take_all() {
            endpoint.destroy(cx, reason);
        }
        for srq in cx.client.srqs.table.take_all().filter_map(|srq| srq.fabric) {
            cx.env.fabric.destroy_srq(srq);
        }
        match &self.pending {
            Some(Pending::Deregister(deregistering)) if deregistering.with_fabric => {
                cx.client.regions.table.remove(deregistering.region());
            }
            Some(Pending::Register(_)) => {}
            _ => self.pending = None,
        }
        for region in cx.client.regions.table.take_all() {
            if let Store::Shared { fabric, .. } = region.store {
                cx.env.fabric.begin_deregister(NOBODY, fabric);
            }
        }
    }

    /// Frees what [`Self::close`] had to leave.
    pub fn destroy_domains(&mut self, cx: &mut Context<P>) {
        for domain in self.domains.take_all() {
            cx.client.staging.forget(cx.env, domain);
            cx.env.fabric.destroy_domain(domain);
        }
    }
}
