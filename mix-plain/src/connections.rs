//! Listeners and handshakes, and the contexts by which a client knows them.

use std::collections::{BTreeMap, VecDeque};

use mcm_proto::mcm::Message;
use mcm_proto::{ConnectError, Dialect, Outcome, PrivateData, Target, WireAddr};
use mix_proto::model::{Error, ErrorCode, PeerInfo, Reply, Request};
use mix_proto::v5::{self, Header, Op, Version, event, status};
use zerocopy::IntoBytes;

use crate::call::{Call, Pending};
use crate::device::Device;
use crate::ids::Ids;
use crate::outbox::Outbox;
use crate::resources::Resources;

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

pub struct Connections<M> {
    version: Version,
    /// Requests that the client did not ask for. They go before its next one, so they cannot
    /// pile up.
    deferred: VecDeque<Request<M>>,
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

impl<M> Connections<M> {
    pub fn new(version: Version) -> Self {
        let (deferred, ids, services, listeners, requests) = Default::default();
        let (by_qp, qp_by_id, qp_by_context) = Default::default();
        Self {
            version,
            deferred,
            ids,
            services,
            listeners,
            requests,
            by_qp,
            qp_by_id,
            qp_by_context,
        }
    }

    pub fn take_deferred(&mut self) -> Option<Call<M>> {
        self.deferred.pop_front().map(Call::silent)
    }

    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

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

    pub fn listen(&mut self, out: &mut Outbox, listen: v5::Listen, domain: u32) -> Option<Call<M>> {
        let service = listen.sid.get();
        if service == 0 {
            out.reply(&v5::Listen { hdr: listen.hdr.reply(status::IN_USE), ..listen });
            return None;
        }
        let (dialect, domain) = (Dialect::Mcm, Some(domain));
        let request = Request::Listen { dialect, service, backlog: BACKLOG, domain };
        Some(Call::new(request, Pending::Listen(listen)))
    }

    pub fn listening(&mut self, out: &mut Outbox, listen: v5::Listen, reply: Result<Reply, Error>) {
        let status = match reply {
            Ok(Reply::Handle(listener)) => {
                self.services.insert(listen.sid.get(), listener);
                self.listeners.insert(listener, listen.sp_ctx.get());
                status::SUCCESS
            }
            Err(Error { code: ErrorCode::InUse, .. }) => status::IN_USE,
            _ => status::INVALID,
        };
        out.reply(&v5::Listen { hdr: listen.hdr.reply(status), ..listen });
    }

    pub fn unlisten(&mut self, out: &mut Outbox, header: Header) -> Option<Call<M>> {
        let service = u16::try_from(header.req_id.get()).ok();
        let Some(listener) = service.and_then(|sid| self.services.remove(&sid)) else {
            out.reply(&header.reply(status::INVALID));
            return None;
        };
        self.listeners.remove(&listener);
        Some(Call::new(Request::Unlisten { listener }, Pending::ListenFree(header)))
    }

    /// Records a connection, unless the queue pair is unknown or has one.
    fn begin(&mut self, resources: &Resources, qp: u32, connection: Connection) -> bool {
        if !resources.has_qp(qp) || self.by_qp.contains_key(&qp) {
            return false;
        }
        // A client whose own timer fires frees its context without a word, and may get the same
        // address for the next. An event of the old connection must not be taken for the new one's.
        if let Some(&stale) = self.qp_by_context.get(&connection.context) {
            self.forget(stale);
            let request = Request::Disconnect { qp: stale, abrupt: false };
            self.deferred.push_back(request);
        }
        self.by_qp.insert(qp, connection);
        self.qp_by_id.insert(connection.id, qp);
        self.qp_by_context.insert(connection.context, qp);
        true
    }

    pub fn connect(
        &mut self,
        out: &mut Outbox,
        resources: &Resources,
        mut cm: v5::Cm,
    ) -> Option<Call<M>> {
        let (qp, id) = (cm.qp_id.get(), self.ids.take().unwrap_or(0));
        let connection = Connection { id, context: cm.cm_ctx.get(), phase: Phase::Connecting };
        let fits = usize::from(cm.msg.p_size.get()) <= cm.msg.p_data.len();
        if id == 0 || !fits || !self.begin(resources, qp, connection) {
            self.answer_connect(out, cm, status::INVALID);
            return None;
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
        Some(Call::new(request, Pending::Connect(Box::new(cm))))
    }

    pub fn connecting(&mut self, out: &mut Outbox, cm: v5::Cm, started: bool) {
        if !started {
            self.forget(cm.qp_id.get());
        }
        self.answer_connect(out, cm, if started { status::SUCCESS } else { status::INVALID });
    }

    fn answer_connect(&self, out: &mut Outbox, cm: v5::Cm, status: u8) {
        let cm_ctx = u64::from(cm.cm_id.get()).into();
        let reply = v5::Cm { hdr: cm.hdr.reply(status), cm_ctx, ..cm };
        out.reply(&reply.as_bytes()[..self.version.cm_size()]);
    }

    pub fn replied(&mut self, out: &mut Outbox, qp: u32, peer: &PeerInfo) {
        let Some(connection) = self.by_qp.get_mut(&qp) else { return };
        connection.phase = Phase::Replied;
        let connection = *connection;
        let reply = message(mcm_proto::Op::Rep, peer.image.as_deref(), &peer.private);
        self.send_cm(out, Op::CmReply, 0, connection.context, connection.id, reply);
    }

    pub fn confirm(&mut self, cm: &v5::Cm) -> Option<Call<M>> {
        Some(Call::silent(Request::Ready { qp: self.find(cm)? }))
    }

    pub fn requested(&mut self, out: &mut Outbox, listener: u32, request: u32, peer: &PeerInfo) {
        let context = self.listeners.get(&listener).copied();
        let (Some(context), Some(id)) = (context, self.ids.take()) else {
            return self.refuse(request);
        };
        if self.requests.len() == MAX_REQUESTS
            && let Some((_, oldest)) = self.requests.pop_first()
        {
            self.refuse(oldest);
        }
        self.requests.insert(id, request);
        let request = message(mcm_proto::Op::Req, peer.image.as_deref(), &peer.private);
        let blank = WireAddr::default();
        let turned = Message { saddr1: blank, saddr2: blank, ..request.turned_around() };
        self.send_cm(out, Op::CmRequest, context, id.into(), id, turned);
    }

    fn refuse(&mut self, request: u32) {
        // Past this, the connection service's own timer does it.
        if self.deferred.len() < MAX_REQUESTS {
            let reject = Request::Reject { request, user: false, private: PrivateData::new() };
            self.deferred.push_back(reject);
        }
    }

    pub fn accept(
        &mut self,
        out: &mut Outbox,
        device: &Device,
        resources: &Resources,
        cm: &v5::Cm,
    ) -> Option<Call<M>> {
        let (qp, id) = (cm.qp_id.get(), cm.cm_id.get());
        let connection = Connection { id, context: cm.sp_ctx.get(), phase: Phase::Accepting };
        if let Some(request) = self.requests.remove(&id) {
            if usize::from(cm.msg.p_size.get()) <= cm.msg.p_data.len()
                && self.begin(resources, qp, connection)
            {
                let card_qp = (!device.kind.uses_rings()).then(|| cm.msg.saddr1.get().qp);
                let accept = Request::Accept { request, qp, private: cm.msg.private(), card_qp };
                return Some(Call::new(accept, Pending::Accept { qp }));
            }
            self.refuse(request);
        }
        self.send_event(out, 0, connection, event::TIMED_OUT);
        None
    }

    pub fn accept_refused(&mut self, out: &mut Outbox, qp: u32) {
        if let Some(connection) = self.remove(qp) {
            self.send_event(out, qp, connection, event::TIMED_OUT);
        }
    }

    pub fn reject(&mut self, cm: &v5::Cm) -> Option<Call<M>> {
        let request = self.requests.remove(&cm.cm_id.get())?;
        let user = cm.msg.op != mcm_proto::Op::RejCm as u16;
        let private = if user { cm.msg.private() } else { PrivateData::new() };
        Some(Call::silent(Request::Reject { request, user, private }))
    }

    pub fn established(&mut self, out: &mut Outbox, qp: u32) {
        let Some(connection) = self.by_qp.get_mut(&qp) else { return };
        if std::mem::replace(&mut connection.phase, Phase::Connected) == Phase::Accepting {
            let Connection { id, context, .. } = *connection;
            self.send_cm(out, Op::CmRtu, 0, context, id, Message::new(mcm_proto::Op::Rtu));
        }
    }

    pub fn disconnect(&mut self, cm: &v5::Cm) -> Option<Call<M>> {
        // The message does not say whether the close is graceful, so what was posted is delivered.
        Some(Call::silent(Request::Disconnect { qp: self.find(cm)?, abrupt: false }))
    }

    /// A client understands rejects, time-outs and disconnects, and ignores DAT's other failures.
    pub fn failed(
        &mut self,
        out: &mut Outbox,
        qp: u32,
        error: &ConnectError,
        image: Option<&[u8; 256]>,
    ) {
        let Some(connection) = self.remove(qp) else { return };
        let (op, reject) = match (connection.phase, error.outcome) {
            (Phase::Replied | Phase::Connected, _) => {
                return self.send_event(out, qp, connection, event::DISCONNECTED);
            }
            (Phase::Accepting, _) | (_, Outcome::TimedOut | Outcome::Unreachable) => {
                return self.send_event(out, qp, connection, event::TIMED_OUT);
            }
            (_, Outcome::PeerRejected) => (Op::CmRejectUser, mcm_proto::Op::RejUser),
            (_, Outcome::NonPeerRejected | Outcome::Broken) => (Op::CmReject, mcm_proto::Op::RejCm),
        };
        self.send_cm(
            out,
            op,
            0,
            connection.context,
            connection.id,
            message(reject, image, &error.private),
        );
    }

    pub fn disconnected(&mut self, out: &mut Outbox, qp: u32) {
        if let Some(connection) = self.remove(qp) {
            self.send_event(out, qp, connection, event::DISCONNECTED);
        }
    }

    fn send_cm(
        &self,
        out: &mut Outbox,
        op: Op,
        listener: u64,
        context: u64,
        id: u32,
        mut msg: Message,
    ) {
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
        out.event(&event.as_bytes()[..self.version.cm_size()]);
    }

    fn send_event(&self, out: &mut Outbox, qp: u32, connection: Connection, event: u32) {
        let event = v5::CmEvent {
            hdr: Header::request(self.version, Op::CmEvent),
            cm_ctx: connection.context.into(),
            qp_ctx: 0.into(),
            cm_id: connection.id.into(),
            qp_id: qp.into(),
            event: event.into(),
        };
        out.event(event.as_bytes());
    }
}

/// The peer's message, or what is known of it.
fn message(op: mcm_proto::Op, image: Option<&[u8; 256]>, private: &[u8]) -> Message {
    let mut message = image.map_or_else(|| Message::new(op), |image| zerocopy::transmute!(*image));
    message.op = (op as u16).into();
    message.set_private(private);
    message
}
