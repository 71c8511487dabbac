//! Listeners and handshakes, and the contexts by which a client knows them.

use std::collections::BTreeMap;

use mcm_proto::mcm::Message;
use mcm_proto::{ConnectError, Dialect, Kind, Outcome, PrivateData, Target, WireAddr};
use mix_proto::model::{Error, ErrorCode, PeerInfo, Reply, Request};
use mix_proto::v5::{self, Header, Op, Version, event, status};
use zerocopy::IntoBytes;

use super::resources::Ids;
use super::{Pending, Session, Step, Transport};

/// Clients always state 64 and the original has no bound; a job's start brings one per rank.
const BACKLOG: u32 = 4096;
/// Requests that we remember. We are not told when one is withdrawn, so the oldest gives way.
const MAX_REQUESTS: usize = 4 * BACKLOG as usize;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    /// The client counts itself connected as soon as it has the REP.
    Replied,
    Accepting,
    Connected,
}

#[derive(Clone, Copy)]
struct Connection {
    id: u32,
    context: u64,
    phase: Phase,
}

#[derive(Default)]
pub(super) struct Connections {
    ids: Ids,
    /// The core's listener for each service.
    services: BTreeMap<u16, u32>,
    /// The client's pointer for each listener.
    listeners: BTreeMap<u32, u64>,
    /// The core's request for each `cm_id` that awaits an answer.
    requests: BTreeMap<u32, u32>,
    by_qp: BTreeMap<u32, Connection>,
    qp_by_id: BTreeMap<u32, u32>,
    qp_by_context: BTreeMap<u64, u32>,
}

impl Connections {
    /// The accepting side does not keep its `cm_id`, and sends 0.
    fn find(&self, cm: &v5::Cm) -> Option<u32> {
        match cm.cm_id.get() {
            0 => self.qp_by_context.get(&cm.cm_ctx.get()).copied(),
            id => self.qp_by_id.get(&id).copied(),
        }
    }

    fn remove(&mut self, qp: u32) -> Option<Connection> {
        let connection = self.by_qp.remove(&qp)?;
        self.qp_by_id.remove(&connection.id);
        self.qp_by_context.remove(&connection.context);
        Some(connection)
    }

    /// The client hears no more of this queue pair's connection.
    pub fn forget(&mut self, qp: u32) {
        self.remove(qp);
    }
}

/// The peer's message, or what is known of it.
fn message(op: mcm_proto::Op, image: Option<&[u8; 256]>, private: &[u8]) -> Message {
    let mut message = image.map_or_else(|| Message::new(op), |image| zerocopy::transmute!(*image));
    message.op = (op as u16).into();
    message.set_private(private);
    message
}

impl<T: Transport> Session<T> {
    pub(super) fn listen(&mut self, listen: v5::Listen, domain: u32) -> Step<T::Memory> {
        let service = listen.sid.get();
        if service == 0 {
            self.outbox.reply(&v5::Listen { hdr: listen.hdr.reply(status::IN_USE), ..listen });
            return Step::Done;
        }
        let (dialect, domain) = (Dialect::Mcm, Some(domain));
        let request = Request::Listen { dialect, service, backlog: BACKLOG, domain };
        Step::Ask(request, Pending::Listen(listen))
    }

    pub(super) fn listening(&mut self, listen: v5::Listen, reply: Result<Reply, Error>) {
        let status = match reply {
            Ok(Reply::Handle(listener)) => {
                self.connections.services.insert(listen.sid.get(), listener);
                self.connections.listeners.insert(listener, listen.sp_ctx.get());
                status::SUCCESS
            }
            Err(Error { code: ErrorCode::InUse, .. }) => status::IN_USE,
            _ => status::INVALID,
        };
        self.outbox.reply(&v5::Listen { hdr: listen.hdr.reply(status), ..listen });
    }

    pub(super) fn unlisten(&mut self, header: Header) -> Step<T::Memory> {
        let service = u16::try_from(header.req_id.get()).ok();
        let Some(listener) = service.and_then(|sid| self.connections.services.remove(&sid)) else {
            self.outbox.reply(&header.reply(status::INVALID));
            return Step::Done;
        };
        self.connections.listeners.remove(&listener);
        Step::Ask(Request::Unlisten { listener }, Pending::ListenFree(header))
    }

    /// Records a connection, unless the queue pair is unknown or has one.
    fn begin(&mut self, qp: u32, connection: Connection) -> bool {
        if !self.resources.has_qp(qp) || self.connections.by_qp.contains_key(&qp) {
            return false;
        }
        // A client whose own timer fires frees its context without a word, and may get the same
        // address for the next. News of the old connection must not be taken for the new one's.
        if let Some(&stale) = self.connections.qp_by_context.get(&connection.context) {
            self.connections.forget(stale);
            let request = Request::Disconnect { qp: stale, abrupt: false };
            self.errands.push_back((request, Pending::Silent));
        }
        self.connections.by_qp.insert(qp, connection);
        self.connections.qp_by_id.insert(connection.id, qp);
        self.connections.qp_by_context.insert(connection.context, qp);
        true
    }

    pub(super) fn connect(&mut self, mut cm: v5::Cm) -> Step<T::Memory> {
        let (qp, id) = (cm.qp_id.get(), self.connections.ids.take().unwrap_or(0));
        let connection = Connection { id, context: cm.cm_ctx.get(), phase: Phase::Connecting };
        let fits = usize::from(cm.msg.p_size.get()) <= cm.msg.p_data.len();
        if id == 0 || !fits || !self.begin(qp, connection) {
            self.answer_connect(cm, status::INVALID);
            return Step::Done;
        }
        cm.cm_id = id.into();
        let mut target = cm.msg.daddr1.get();
        target.qp.qpn = cm.msg.dqpn.get();
        let request = Request::Connect {
            qp,
            dialect: Dialect::Mcm,
            target: Target::Raw(target),
            service: cm.msg.dport.get(),
            private: cm.msg.private(),
            timeout: None,
        };
        Step::Ask(request, Pending::Connect(Box::new(cm)))
    }

    pub(super) fn connecting(&mut self, cm: v5::Cm, started: bool) {
        if !started {
            self.connections.forget(cm.qp_id.get());
        }
        self.answer_connect(cm, if started { status::SUCCESS } else { status::INVALID });
    }

    fn answer_connect(&mut self, cm: v5::Cm, status: u8) {
        let cm_ctx = u64::from(cm.cm_id.get()).into();
        let reply = v5::Cm { hdr: cm.hdr.reply(status), cm_ctx, ..cm };
        self.outbox.reply(&reply.as_bytes()[..self.version.cm_size()]);
    }

    pub(super) fn replied(&mut self, qp: u32, peer: &PeerInfo) {
        let Some(connection) = self.connections.by_qp.get_mut(&qp) else { return };
        connection.phase = Phase::Replied;
        let connection = *connection;
        let reply = message(mcm_proto::Op::Rep, peer.image.as_deref(), &peer.private);
        self.tell(Op::CmReply, 0, connection.context, connection.id, reply);
    }

    pub(super) fn confirm(&mut self, cm: &v5::Cm) -> Step<T::Memory> {
        match self.connections.find(cm) {
            Some(qp) => Step::Ask(Request::Ready { qp }, Pending::Silent),
            None => Step::Done,
        }
    }

    pub(super) fn requested(&mut self, listener: u32, request: u32, peer: &PeerInfo) {
        let context = self.connections.listeners.get(&listener).copied();
        let (Some(context), Some(id)) = (context, self.connections.ids.take()) else {
            return self.turn_down(request);
        };
        if self.connections.requests.len() == MAX_REQUESTS
            && let Some((_, oldest)) = self.connections.requests.pop_first()
        {
            self.turn_down(oldest);
        }
        self.connections.requests.insert(id, request);
        let request = message(mcm_proto::Op::Req, peer.image.as_deref(), &peer.private);
        let blank = WireAddr::default();
        let turned = Message { saddr1: blank, saddr2: blank, ..request.turned_around() };
        self.tell(Op::CmRequest, context, id.into(), id, turned);
    }

    fn turn_down(&mut self, request: u32) {
        // Past this, the connection service's own timer does it.
        if self.errands.len() < MAX_REQUESTS {
            let reject = Request::Reject { request, user: false, private: PrivateData::new() };
            self.errands.push_back((reject, Pending::Silent));
        }
    }

    pub(super) fn accept(&mut self, cm: &v5::Cm, kind: Kind) -> Step<T::Memory> {
        let (qp, id) = (cm.qp_id.get(), cm.cm_id.get());
        let connection = Connection { id, context: cm.sp_ctx.get(), phase: Phase::Accepting };
        if let Some(request) = self.connections.requests.remove(&id) {
            if usize::from(cm.msg.p_size.get()) <= cm.msg.p_data.len() && self.begin(qp, connection)
            {
                let card_qp = (!kind.uses_rings()).then(|| cm.msg.saddr1.get().qp);
                let accept = Request::Accept { request, qp, private: cm.msg.private(), card_qp };
                return Step::Ask(accept, Pending::Accept { qp });
            }
            self.turn_down(request);
        }
        self.report(0, connection, event::TIMED_OUT);
        Step::Done
    }

    pub(super) fn accept_refused(&mut self, qp: u32) {
        if let Some(connection) = self.connections.remove(qp) {
            self.report(qp, connection, event::TIMED_OUT);
        }
    }

    pub(super) fn reject(&mut self, cm: &v5::Cm) -> Step<T::Memory> {
        let Some(request) = self.connections.requests.remove(&cm.cm_id.get()) else {
            return Step::Done;
        };
        let user = cm.msg.op != mcm_proto::Op::RejCm as u16;
        let private = if user { cm.msg.private() } else { PrivateData::new() };
        Step::Ask(Request::Reject { request, user, private }, Pending::Silent)
    }

    pub(super) fn established(&mut self, qp: u32) {
        let Some(connection) = self.connections.by_qp.get_mut(&qp) else { return };
        if std::mem::replace(&mut connection.phase, Phase::Connected) == Phase::Accepting {
            let Connection { id, context, .. } = *connection;
            self.tell(Op::CmRtu, 0, context, id, Message::new(mcm_proto::Op::Rtu));
        }
    }

    pub(super) fn disconnect(&mut self, cm: &v5::Cm) -> Step<T::Memory> {
        // The message does not say whether the close is graceful, so what was posted is delivered.
        match self.connections.find(cm) {
            Some(qp) => Step::Ask(Request::Disconnect { qp, abrupt: false }, Pending::Silent),
            None => Step::Done,
        }
    }

    /// A client understands rejects, time-outs and disconnects, and ignores DAT's other failures.
    pub(super) fn failed(&mut self, qp: u32, error: &ConnectError, image: Option<&[u8; 256]>) {
        let Some(connection) = self.connections.remove(qp) else { return };
        let (op, reject) = match (connection.phase, error.outcome) {
            (Phase::Replied | Phase::Connected, _) => {
                return self.report(qp, connection, event::DISCONNECTED);
            }
            (Phase::Accepting, _) | (_, Outcome::TimedOut | Outcome::Unreachable) => {
                return self.report(qp, connection, event::TIMED_OUT);
            }
            (_, Outcome::PeerRejected) => (Op::CmRejectUser, mcm_proto::Op::RejUser),
            (_, Outcome::NonPeerRejected | Outcome::Broken) => (Op::CmReject, mcm_proto::Op::RejCm),
        };
        self.tell(op, 0, connection.context, connection.id, message(reject, image, &error.private));
    }

    pub(super) fn disconnected(&mut self, qp: u32) {
        if let Some(connection) = self.connections.remove(qp) {
            self.report(qp, connection, event::DISCONNECTED);
        }
    }

    fn tell(&mut self, op: Op, listener: u64, context: u64, id: u32, mut msg: Message) {
        if self.version == Version::V4 {
            msg = Message { mtu: 0, rsvd: [0; 3], seg_sz: 0, ..msg };
        }
        let event = v5::Cm {
            hdr: Header::request(self.version, op),
            sp_ctx: listener.into(),
            cm_ctx: context.into(),
            cm_id: id.into(),
            qp_id: 0.into(),
            msg,
        };
        self.outbox.event(&event.as_bytes()[..self.version.cm_size()]);
    }

    fn report(&mut self, qp: u32, connection: Connection, event: u32) {
        let event = v5::CmEvent {
            hdr: Header::request(self.version, Op::CmEvent),
            cm_ctx: connection.context.into(),
            qp_ctx: 0.into(),
            cm_id: connection.id.into(),
            qp_id: qp.into(),
            event: event.into(),
        };
        self.outbox.event(event.as_bytes());
    }
}
