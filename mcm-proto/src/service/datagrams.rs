//! MCM and UCM: matching datagrams to records, and finding the peer.

use std::time::Instant;

use super::Service;
use super::counters::Count;
use super::fault::Fault;
use super::listeners::Space;
use super::record::{Carrier, Host, Key, Record, State};
use crate::dialect::{Draft, Envelope, Inbound};
use crate::{
    Action, Addr, Dialect, DisconnectReason, Extension, Kind, LinkLayer, Op, Owner, Phase, PortId,
    Purpose, Reach, Route, Tenant,
};

/// Ephemeral ports are this one and all above it.
const FIRST_EPHEMERAL: u16 = 1024;
/// The most requests by number that wait in one tenant: an all-to-all of 512 ranks.
const MAX_NUMBERED: usize = 1 << 18;

impl Service {
    /// Takes a datagram that arrived on `port` with no extension. Off InfiniBand, `from` is where it really came
    /// from: it is matched by that and answered there, whatever it says of itself.
    pub fn handle_datagram(
        &mut self,
        now: Instant,
        port: PortId,
        dialect: Dialect,
        from: Option<Route>,
        bytes: &[u8],
    ) {
        self.take_datagram(now, port, dialect, from, bytes, None);
    }

    /// The same for one from a daemon that has proved the key of the extension's tenant.
    pub fn handle_extended(
        &mut self,
        now: Instant,
        port: PortId,
        dialect: Dialect,
        from: Option<Route>,
        bytes: &[u8],
        extension: &Extension,
    ) {
        self.take_datagram(now, port, dialect, from, bytes, Some(extension));
    }

    fn take_datagram(
        &mut self,
        now: Instant,
        port: PortId,
        dialect: Dialect,
        from: Option<Route>,
        bytes: &[u8],
        extension: Option<&Extension>,
    ) {
        let Some(local) = self.port(port).map(|info| info.route(dialect)) else { return };
        let mut m = match Inbound::parse(dialect, bytes) {
            Ok(message) if dialect != Dialect::Scm => message,
            Ok(_) => return,
            Err(error) => {
                self.counters.add(Count::Malformed);
                return tracing::debug!(target: "cm", "dropped a datagram from {from:?}: {error}");
            }
        };
        if let Some(extension) = extension {
            m.extend(extension);
        }
        let ours = extension.map(Extension::turned_around).unwrap_or_default();
        let reach = if extension.is_some() { Reach::Proven } else { Reach::Bare };
        let infiniband = self.is_infiniband(port);
        let from = match from.filter(|_| !infiniband) {
            Some(from) if from.lid == 0 => Route { lid: m.claimed.lid, ..from },
            from => from.unwrap_or(m.claimed),
        };
        let host = self.host(port, from);
        let (tenant, serial) = (ours.tenant, serial(&ours));
        let key =
            Key { port, dialect, host, local_port: m.dport, peer_port: m.sport, tenant, serial };
        // Elsewhere a port may be mapped on the way, and the datagram's arrival is proof enough.
        let for_us = !infiniband || m.dqpn == local.qpn;
        match self.table.by_key.get(&key).filter(|_| for_us).and_then(|id| self.table.get(*id)) {
            // Anyone could have sent it, so it must not touch what a proven peer is part of.
            Some(record) if record.reach == Reach::Proven && extension.is_none() => {
                return self.unexpected(now, &m, from, "with a peer that has proved the key");
            }
            Some(old) if m.op == Op::Req && !old.active && old.fingerprint != m.fingerprint() => {
                self.update(now, Some(old.id), |this, old| this.supersede(now, old));
            }
            Some(record) if m.our_id.is_none_or(|id| id == record.draft.id()) => {
                let id = Some(record.id);
                return self.update(now, id, |this, record| this.receive(now, record, &m, from));
            }
            Some(_) if m.op == Op::Req => return self.counters.add(Count::Duplicates),
            _ => {}
        }
        let draft = Draft::answering(&m, local, self.rng.u64(..));
        let answer = match m.op {
            Op::Req => self.request(now, key, for_us, &m, from, &draft),
            Op::Dreq => Some(Op::Drep),
            // An original daemon would mistake the reject for an RTU.
            Op::Rep if m.from_sibling => Some(Op::RejCm),
            _ => {
                self.unexpected(now, &m, from, "no connection");
                None
            }
        };
        if let Some(op) = answer {
            let bytes = draft.encode(op);
            self.actions.push_back(Action::Send {
                port,
                dialect,
                to: from,
                bytes,
                extension: ours,
                reach,
            });
        }
    }

    /// Ends an [`Action::Resolve`]. The error is the cause, in words.
    pub fn handle_resolved(&mut self, now: Instant, token: u64, result: Result<Route, String>) {
        self.update(now, Some(token), |this, record| match result {
            _ if record.state != State::Resolving => {}
            Ok(route) => this.start_request(now, record, route),
            Err(cause) => this.fail_quietly(now, record, Fault::Unreachable(cause)),
        });
    }

    /// Says that datagrams to `route` are being refused. Handshakes with it fail for that cause,
    /// and disconnects from it are complete. Established connections are left to the fabric.
    pub fn handle_unreachable(&mut self, now: Instant, route: Route, cause: &str) {
        self.give_up(now, route, cause, |_| true);
    }

    /// Says that the daemon at `route` and ours have no channel for `tenant`. It is as unreachable,
    /// for all of that tenant's that needs one.
    pub fn handle_refused(&mut self, now: Instant, route: Route, tenant: Tenant, cause: &str) {
        let on_tcp = self.ports.iter().all(|port| port.link_layer == LinkLayer::Tcp);
        self.give_up(now, route, cause, |record| {
            record.extension.tenant == tenant && (on_tcp || record.reach == Reach::Proven)
        });
    }

    fn give_up(
        &mut self,
        now: Instant,
        route: Route,
        cause: &str,
        meant: impl Fn(&Record) -> bool,
    ) {
        for host in [Host::Gid(route.gid, route.qpn), Host::Lid(route.lid, route.qpn)] {
            let waiting = self.table.waiting.range((host, 0)..=(host, !0)).map(|(_, id)| *id);
            let ended: Vec<_> =
                waiting.filter(|id| self.table.get(*id).is_some_and(&meant)).collect();
            for id in ended {
                // Not `update`, which would send what is queued.
                let Some(mut record) = self.table.take(id) else { continue };
                match record.state {
                    State::AwaitingDrep => self.finish(now, &mut record),
                    _ => self.fail_quietly(now, &mut record, Fault::Unreachable(cause.to_owned())),
                }
                self.keep(record);
            }
            self.fill_window(now, host);
        }
    }

    /// Sends the first REQ to the connection service at `to`.
    pub(super) fn start_request(&mut self, now: Instant, record: &mut Record, to: Route) {
        let Record { port, dialect, service, .. } = *record;
        let host = self.host(port, to);
        let sqpn = self.port(port).map(|info| info.route(dialect).qpn);
        let (tenant, serial) = (record.extension.tenant, serial(&record.extension));
        let key =
            Key { port, dialect, host, local_port: 0, peer_port: service.into(), tenant, serial };
        let space = Space { port, dialect, purpose: record.extension.purpose, tenant };
        let (phase, cause) = match (sqpn, self.ephemeral(space, key)) {
            _ if matches!(host, Host::Lid(0, _)) => (Phase::Resolving, "the address has no LID"),
            (None, _) => (Phase::QueryingPort, "the local port is gone"),
            (_, None) => (Phase::Connecting, "every local port is in use"),
            (Some(sqpn), Some(key)) => {
                let target = Addr::published(to, Kind::from_wire(record.hint));
                let sport = key.local_port;
                record.draft.address(Envelope { sport, sqpn, dport: service, target });
                record.carrier = Carrier::Datagram { key, to };
                return self.await_answer(now, record, State::AwaitingReply);
            }
        };
        self.report(now, record, phase, Fault::Broken(cause.to_owned()), None);
        self.close(now, record, State::Gone);
    }

    /// The next port down that makes `key` new. Ports go round, so that a peer has long forgotten
    /// a connection when its port comes up again.
    fn ephemeral(&mut self, space: Space, key: Key) -> Option<Key> {
        (FIRST_EPHEMERAL..=u16::MAX).find_map(|_| {
            let last = self.last_port;
            self.last_port = if last > FIRST_EPHEMERAL { last - 1 } else { u16::MAX };
            let key = Key { local_port: self.last_port, ..key };
            let taken = u32::from(key.local_port) == key.peer_port
                || self.listeners.at((space, key.local_port)).is_some()
                || self.table.by_key.contains_key(&key);
            (!taken).then_some(key)
        })
    }

    /// Takes a REQ that is no repeat. Returns the answer, if it is to have one at once.
    fn request(
        &mut self,
        now: Instant,
        key: Key,
        for_us: bool,
        m: &Inbound,
        from: Route,
        draft: &Draft,
    ) -> Option<Op> {
        let Key { port, dialect, local_port: service, tenant, .. } = key;
        let name = format!("{} {} port {}", self.host_name(port, from), dialect.name(), m.sport);
        let ours = m.extension.as_ref().map(Extension::turned_around).unwrap_or_default();
        let purpose = ours.purpose;
        // Who is asked, and whether it has room for one more request.
        let receiver = match purpose.number() {
            Some(number) => {
                let waiting = self.table.numbered.get(&tenant).copied().unwrap_or(0);
                Some((Owner::of_number(number, self.settings.workers), waiting < MAX_NUMBERED))
            }
            None => {
                let listener =
                    self.listeners.at((Space { port, dialect, purpose, tenant }, service));
                listener.map(|listener| (listener.owner, self.has_room(&listener)))
            }
        };
        let why = match (receiver.filter(|_| for_us && !ours.from_requester), &m.offer) {
            (None, _) => "nothing listens on it",
            (_, Err(why)) => why,
            _ if let Some(why) = super::listeners::misfit(dialect, purpose, tenant) => why,
            _ if let Some(why) = self.saturation().filter(|_| purpose.number().is_none()) => why,
            (Some((_, false)), Ok(_)) => {
                self.counters.add(Count::RequestsDeferred);
                return None;
            }
            (Some((owner, true)), Ok(offer)) => {
                let mut record = Record::new(self.next_id(), port, dialect, service, draft.clone());
                record.carrier = Carrier::Datagram { key, to: from };
                (record.listener, record.name) = (Some(owner), name);
                (record.fingerprint, record.sibling) = (m.fingerprint(), m.from_sibling);
                record.reach = if m.extension.is_some() { Reach::Proven } else { Reach::Bare };
                record.extension = ours;
                let peer = Self::peer(&record, m, offer, from);
                self.requested(now, &mut record, peer);
                if record.is_numbered() {
                    self.send_receipt(&record);
                }
                self.keep(record);
                return None;
            }
        };
        self.counters.add(Count::RejectsSent);
        self.note(
            now,
            format_args!("refused {name} its request for service {service}{tenant}: {why}"),
        );
        Some(Op::RejCm)
    }

    /// The peer has forgotten this connection, and its ports now name another.
    fn supersede(&mut self, now: Instant, record: &mut Record) {
        record.carrier = Carrier::None;
        match record.state {
            State::Requested | State::AwaitingRtu => self.fail(now, record, Fault::Superseded),
            State::Connected if record.reach == Reach::Proven => {
                self.peer_leaves(now, record, DisconnectReason::Broken);
            }
            State::Connected => self.peer_leaves(now, record, DisconnectReason::Orderly),
            State::PeerLeaving => {}
            _ => self.finish(now, record),
        }
    }

    pub(super) fn is_infiniband(&self, port: PortId) -> bool {
        self.port(port).is_some_and(|info| info.link_layer == LinkLayer::InfiniBand)
    }

    pub(super) fn is_tcp(&self, port: PortId) -> bool {
        self.port(port).is_some_and(|info| info.link_layer == LinkLayer::Tcp)
    }

    fn host(&self, port: PortId, route: Route) -> Host {
        match self.is_infiniband(port) {
            true => Host::Lid(route.lid, route.qpn),
            false => Host::Gid(route.gid, route.qpn),
        }
    }

    /// How logs name the connection service at `route`.
    pub(super) fn host_name(&self, port: PortId, route: Route) -> String {
        let Route { lid, gid, qpn } = route;
        match (self.port(port).map(|info| info.link_layer), route.socket_addr()) {
            (link, _) if link == Some(LinkLayer::InfiniBand) || gid.is_zero() => {
                format!("lid {lid} qp {qpn:#x}")
            }
            (Some(LinkLayer::Tcp), Some(address)) => address.to_string(),
            _ => format!("gid {} qp {qpn:#x}", gid.ip()),
        }
    }
}

/// The part of a [`Key`] that comes from the extension of our own messages.
fn serial(ours: &Extension) -> Option<(u64, bool)> {
    (ours.purpose != Purpose::Service).then_some((ours.serial, ours.from_requester))
}
