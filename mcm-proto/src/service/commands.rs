//! The transitions that owners cause.

use std::time::{Duration, Instant};

use super::Service;
use super::counters::Count;
use super::fault::Fault;
use super::listeners::{Listener, Space};
use super::record::{Record, State};
use crate::dialect::Draft;
use crate::{
    Action, Command, Dialect, DisconnectReason, Extension, LinkLayer, ListenError, Notice, Offer,
    Op, Owner, Phase, Purpose, Reach, Refusal, RequestId, Target, Tenant,
};

/// How long an owner waits for a DREP. The DREQ is resent after that too, but to nobody's cost.
const DISCONNECT_PATIENCE: Duration = Duration::from_secs(5);

impl Service {
    /// Takes an owner's order.
    pub fn handle_command(&mut self, now: Instant, command: Command) {
        tracing::debug!(target: "cm", "{}", Summary(&command));
        match command {
            Command::Listen { owner, port, dialect, service, backlog, purpose, principal } => {
                match Tenant::new(&principal.tenant) {
                    Ok(tenant) => {
                        let space = Space { port, dialect, purpose, tenant };
                        let backlog = backlog.max(1) as usize;
                        self.listen(Listener { owner, space, service, backlog, socket: None });
                    }
                    Err(error) => {
                        let error = ListenError::Other(error.to_string());
                        self.tell(Some(owner), Notice::Listening(Err(error)));
                    }
                }
            }
            Command::Connect { owner, port, dialect, target, service, offer, timeout } => {
                let draft = Draft::new(dialect, self.rng.u64(..));
                let mut record = Record::new(self.next_id(), port, dialect, service, draft);
                (record.active, record.owner) = (true, Some(owner));
                record.deadline = timeout.and_then(|wait| Some((now.checked_add(wait)?, wait)));
                self.connect(now, &mut record, target, &offer);
                self.keep(record);
            }
            Command::Ready { owner, mtu } => self.update_owned(now, owner, |this, record| {
                if record.state == State::Replied {
                    record.draft.set_mtu(mtu);
                    this.send(record, Op::Rtu);
                    this.establish(record, None);
                }
            }),
            Command::Accept { owner, request, offer } => match self.pending(request) {
                None => self.accept_too_late(owner, request),
                id => self.update(now, id, |this, record| this.accept(now, record, owner, &offer)),
            },
            Command::Reject { request, refusal } => {
                self.update(now, self.pending(request), |this, record| {
                    this.reject(now, record, &refusal);
                });
            }
            Command::Fail { owner, phase, cause } => {
                self.update_owned(now, owner, |this, record| {
                    if matches!(record.state, State::Replied | State::AwaitingRtu) {
                        record.extension.reason = DisconnectReason::Broken;
                        this.report(now, record, phase, Fault::Broken(cause), None);
                        this.abandon(now, record);
                    }
                })
            }
            Command::Disconnect { owner, reason } => {
                self.update_owned(now, owner, |this, record| this.disconnect(now, record, reason));
            }
            Command::Release { owner, reason } => {
                self.stop_listening(owner);
                self.update_owned(now, owner, |this, record| {
                    record.owner = None;
                    this.disconnect(now, record, reason);
                });
            }
        }
    }

    fn update_owned(&mut self, now: Instant, owner: Owner, f: impl FnOnce(&mut Self, &mut Record)) {
        self.update(now, self.table.by_owner.get(&owner).copied(), f);
    }

    fn pending(&self, RequestId(id): RequestId) -> Option<u64> {
        self.table.get(id).filter(|record| record.state == State::Requested).map(|_| id)
    }

    fn connect(&mut self, now: Instant, record: &mut Record, target: Target, offer: &Offer) {
        let Record { id: token, port, dialect, service, .. } = *record;
        record.name = match target {
            Target::Ip(at) if dialect == Dialect::Scm || at.port() == 0 => at.ip().to_string(),
            Target::Ip(at) => at.to_string(),
            Target::Raw(addr) => self.host_name(port, addr.qp),
        };
        let purpose = offer.purpose;
        record.name += &match purpose {
            Purpose::Service => format!(" {} service {service}", dialect.name()),
            Purpose::Id => format!(" port {service}"),
            Purpose::Pair { to, .. } | Purpose::Datagrams { to } => format!(" queue pair {to:#x}"),
        };
        let tenant = Tenant::new(offer.principal.as_ref().map_or("", |ours| &ours.tenant));
        let tenant = match tenant {
            Ok(tenant) => tenant,
            Err(error) => {
                let fault = Fault::Broken(error.to_string());
                return self.report(now, record, Phase::Connecting, fault, None);
            }
        };
        let serial = if purpose == Purpose::Service { 0 } else { self.rng.u64(..) };
        record.extension =
            Extension { tenant, purpose, serial, from_requester: true, ..Extension::default() };
        // Only our own daemons answer a query, and on an adapter it takes the key.
        let queried = matches!(target, Target::Ip(_)) && !self.is_tcp(port);
        let original = purpose == Purpose::Service && tenant.is_default() && !queried;
        record.reach = if original { Reach::Either } else { Reach::Proven };
        record.state(offer, false);
        let link = match self.port(port) {
            Some(info) if info.active => Ok(info.link_layer),
            Some(info) => Err(format!("port {} of {} is down", info.number, info.device)),
            None => Err("the local port is gone".to_owned()),
        };
        let (phase, cause) = match (link, oversize(record, offer), target) {
            (Err(cause), ..) => (Phase::QueryingPort, cause),
            (_, Some(cause), _) => (Phase::SendingRequest, cause),
            _ if service == 0 && !record.is_numbered() => {
                (Phase::Connecting, ListenError::Reserved.to_string())
            }
            _ if let Some(cause) = super::listeners::misfit(dialect, purpose, tenant) => {
                (Phase::Connecting, cause.to_owned())
            }
            _ if dialect == Dialect::Scm => return self.start_call(now, record, target),
            (Ok(link), None, target) => {
                if let Target::Raw(addr) = target {
                    record.hint = addr.ep_map;
                    if link == LinkLayer::InfiniBand || !addr.qp.gid.is_zero() {
                        return self.start_request(now, record, addr.qp);
                    }
                }
                let timer = record.deadline.is_none().then(|| now + self.settings.step_timeout);
                record.enter(State::Resolving, timer);
                return self.actions.push_back(Action::Resolve {
                    token,
                    port,
                    dialect,
                    target,
                    tenant,
                });
            }
        };
        self.report(now, record, phase, Fault::Broken(cause), None);
    }

    fn accept(&mut self, now: Instant, record: &mut Record, owner: Owner, offer: &Offer) {
        (record.owner, record.listener) = (Some(owner), None);
        if let Some(cause) = oversize(record, offer) {
            self.report(now, record, Phase::SendingReply, Fault::Broken(cause), None);
            return self.abandon(now, record);
        }
        // Off InfiniBand a LID is only a name, and the peer matches on the one that it used.
        record.state(offer, record.key().is_some() && !self.is_infiniband(record.port));
        if let Some(call) = record.call() {
            call.inbox.clear();
            record.enter(State::AwaitingRtu, Some(now + self.settings.step_timeout));
            self.send(record, Op::Rep);
        } else {
            self.await_answer(now, record, State::AwaitingRtu);
        }
    }

    /// The requester's leaving has been logged, so this only answers the owner.
    fn accept_too_late(&mut self, owner: Owner, RequestId(id): RequestId) {
        let peer = self.table.get(id).map_or("the requester", |record| &record.name);
        let error = Fault::Withdrawn.into_error(Phase::Accepting, peer.to_owned());
        self.tell(Some(owner), Notice::Failed { error, image: None });
    }

    pub(super) fn reject(&mut self, now: Instant, record: &mut Record, refusal: &Refusal) {
        let op = match refusal {
            Refusal::User(data) => {
                record.set_private(data);
                Op::RejUser
            }
            Refusal::Provider => Op::RejCm,
        };
        self.counters.add(Count::RejectsSent);
        self.send(record, op);
        self.close(now, record, State::Rejected(op));
    }

    pub(super) fn disconnect(
        &mut self,
        now: Instant,
        record: &mut Record,
        reason: DisconnectReason,
    ) {
        if record.state == State::AwaitingDrep {
            return;
        }
        record.extension.reason = reason;
        match record.state {
            State::Connected if record.key().is_some() => {
                record.deadline = Some((now + DISCONNECT_PATIENCE, DISCONNECT_PATIENCE));
                return self.await_answer(now, record, State::AwaitingDrep);
            }
            // SCM's DISC is both request and answer, and nobody waits for it.
            State::Connected | State::PeerLeaving => self.send(record, Op::Drep),
            _ => {
                self.tell(record.owner.take(), Notice::Disconnected);
                return self.abandon(now, record);
            }
        }
        self.finish(now, record);
    }
}

fn oversize(record: &Record, offer: &Offer) -> Option<String> {
    let (size, most) =
        (offer.private.len(), record.extension.purpose.max_private_data(record.dialect));
    (size > most).then(|| crate::Malformed::PrivateData { size, most }.to_string())
}

/// A command for the log, without its private data.
struct Summary<'a>(&'a Command);

impl std::fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            Command::Connect { owner, dialect, target, service, .. } => {
                write!(f, "Connect {owner:?} {dialect:?} {target:?} service {service}")
            }
            Command::Accept { owner, request, .. } => write!(f, "Accept {owner:?} {request:?}"),
            Command::Reject { request, .. } => write!(f, "Reject {request:?}"),
            other => write!(f, "{other:?}"),
        }
    }
}
