//! A service with a clock, whose actions are sorted into heaps for a test to look at.

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Once;
use std::time::{Duration, Instant};

use mcm_proto::*;

pub const PORT: PortId = PortId(0);
pub const SERVICE: u16 = 45248;
pub const LISTENER: Owner = owner(1);
pub const CLIENT: Owner = owner(2);
pub const SERVER: Owner = owner(3);
pub const DATAGRAM_DIALECTS: [Dialect; 2] = [Dialect::Mcm, Dialect::Ucm];

pub const fn owner(id: u64) -> Owner {
    Owner { worker: 0, id }
}

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The daemon's own user.
pub fn local() -> Principal {
    Principal { local: true, ..Principal::default() }
}

pub fn data(bytes: &[u8]) -> PrivateData {
    bytes.try_into().unwrap()
}

/// Port `host` of a fabric: LID `host`, address 192.0.2.`host`.
pub fn port(link_layer: LinkLayer, host: u8) -> PortInfo {
    let gid = IpAddr::from(Ipv4Addr::new(192, 0, 2, host)).into();
    let tcp = link_layer == LinkLayer::Tcp;
    PortInfo {
        device: "dev".into(),
        number: 1,
        link_layer,
        active: true,
        lid: host.into(),
        gid,
        stock_gid: gid,
        mcm_qpn: if tcp { 7468 } else { 0x10 + u32::from(host) },
        ucm_qpn: if tcp { 7468 } else { 0x20 + u32::from(host) },
        mtu: 5,
        ..PortInfo::default()
    }
}

thread_local!(static LOG: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

struct ThreadLog;

impl io::Write for ThreadLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The lines that this thread has logged at the default level since the last call.
pub fn log() -> Vec<String> {
    String::from_utf8(LOG.take()).unwrap().lines().map(String::from).collect()
}

/// The one line logged since the last call, which must hold all of `parts`.
#[track_caller]
pub fn logged_once(parts: &[&str]) {
    let lines = log();
    assert_eq!(lines.len(), 1, "{lines:#?}");
    assert!(parts.iter().all(|part| lines[0].contains(part)), "{parts:?} in {lines:#?}");
}

#[derive(Clone, Debug)]
pub struct Sent {
    pub at: Instant,
    pub dialect: Dialect,
    pub to: Route,
    pub bytes: Vec<u8>,
    /// `None` if it goes alone.
    pub extension: Option<Extension>,
}

impl Sent {
    pub fn op(&self) -> Op {
        Op::from_wire(self.bytes[3].into()).unwrap()
    }

    /// The same message under another op.
    pub fn as_op(&self, op: Op) -> Self {
        Self { bytes: crate::vectors::patched(&self.bytes, 3, &[op as u8]), ..self.clone() }
    }
}

pub struct Node {
    pub service: Service,
    pub port: PortInfo,
    pub now: Instant,
    pub notices: Vec<(Owner, Notice)>,
    pub sent: Vec<Sent>,
    pub streams: Vec<StreamAction>,
    /// `Resolve` and `CancelResolve`.
    pub lookups: Vec<Action>,
}

impl Node {
    /// One that deals with original peers.
    pub fn new(port: PortInfo, settings: ServiceSettings) -> Self {
        static SUBSCRIBER: Once = Once::new();
        SUBSCRIBER.call_once(|| tracing_subscriber::fmt().with_writer(|| ThreadLog).init());
        let mut service = Service::new(settings, port.lid.into());
        service.set_key_policy(KeyPolicy { keyed: false, allow_unauthenticated: true });
        service.set_ports(vec![port.clone()]);
        let (notices, sent, streams, lookups) = Default::default();
        Self { service, port, now: Instant::now(), notices, sent, streams, lookups }
    }

    pub fn on(link_layer: LinkLayer, host: u8) -> Self {
        Self::new(port(link_layer, host), ServiceSettings::default())
    }

    /// Makes a call, and sorts the actions that follow.
    pub fn with(&mut self, call: impl FnOnce(&mut Service, Instant)) {
        call(&mut self.service, self.now);
        while let Some(action) = self.service.poll_action() {
            match action {
                Action::Notice { owner, notice } => self.notices.push((owner, notice)),
                Action::Send { dialect, to, bytes, extension, reach, .. } => {
                    let extension = (reach != Reach::Bare).then_some(extension);
                    self.sent.push(Sent {
                        at: self.now,
                        dialect,
                        to,
                        bytes: bytes.to_vec(),
                        extension,
                    });
                }
                Action::Stream(action) => self.streams.push(action),
                lookup => self.lookups.push(lookup),
            }
        }
    }

    pub fn command(&mut self, command: Command) {
        self.with(|service, now| service.handle_command(now, command));
    }

    pub fn stream(&mut self, event: StreamEvent) {
        self.with(|service, now| service.handle_stream(now, event));
    }

    pub fn datagram(&mut self, dialect: Dialect, from: Option<Route>, bytes: &[u8]) {
        self.with(|service, now| service.handle_datagram(now, PORT, dialect, from, bytes));
    }

    /// Takes a datagram that `sender` sent.
    pub fn take(&mut self, sender: &PortInfo, sent: &Sent) {
        let from = sender.route(sent.dialect);
        let from = (sender.link_layer != LinkLayer::InfiniBand).then_some(from);
        let Some(extension) = &sent.extension else {
            return self.datagram(sent.dialect, from, &sent.bytes);
        };
        self.with(|service, now| {
            service.handle_extended(now, PORT, sent.dialect, from, &sent.bytes, extension)
        });
    }

    /// Lets time pass, with each timer running at its own moment.
    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(due) = self.service.poll_deadline().filter(|due| *due <= end) {
            self.now = self.now.max(due);
            self.with(Service::handle_timeout);
        }
        self.now = end;
    }

    /// Lets time pass until there is a notice, and says how much that was.
    pub fn until_notice(&mut self) -> Duration {
        let start = self.now;
        while self.notices.is_empty() {
            self.pass(self.service.poll_deadline().expect("nothing is due") - self.now);
        }
        self.now - start
    }

    pub fn offer(&self, private: &[u8]) -> Offer {
        let qp = |qpn| QpAddr { lid: self.port.lid, gid: self.port.gid, qpn };
        Offer {
            purpose: Default::default(),
            principal: None,
            kind: Kind::Host,
            rx: qp(0x100),
            tx: qp(0x101),
            mtu: 5,
            reads_in: Some(4),
            segment_log2: 17,
            wr_ring: None,
            wc_ring: None,
            features: Features::ONE_QP,
            private: data(private),
        }
    }

    pub fn target(&self, dialect: Dialect) -> Target {
        Target::Raw(Addr::published(self.port.route(dialect), None))
    }

    pub fn try_listen(&mut self, owner: Owner, dialect: Dialect, service: u16, backlog: u32) {
        self.command(Command::Listen {
            owner,
            port: PORT,
            dialect,
            service,
            backlog,
            purpose: Default::default(),
            principal: local(),
        });
    }

    pub fn listen(&mut self, dialect: Dialect, backlog: u32) {
        self.try_listen(LISTENER, dialect, SERVICE, backlog);
        assert!(matches!(self.notice(LISTENER), Notice::Listening(Ok(_))));
    }

    pub fn connect_with(&mut self, dialect: Dialect, target: Target, service: u16, offer: Offer) {
        let (owner, port, timeout) = (CLIENT, PORT, None);
        let offer = Offer { principal: offer.principal.or(Some(local())), ..offer };
        self.command(Command::Connect { owner, port, dialect, target, service, offer, timeout });
    }

    pub fn connect(
        &mut self,
        owner: Owner,
        dialect: Dialect,
        to: Target,
        timeout: Option<Duration>,
    ) {
        let (port, service, offer, target) = (PORT, SERVICE, self.offer(b"hello"), to);
        let offer = Offer { principal: Some(local()), ..offer };
        self.command(Command::Connect { owner, port, dialect, target, service, offer, timeout });
    }

    pub fn accept(&mut self, request: RequestId) {
        self.command(Command::Accept { owner: SERVER, request, offer: self.offer(b"welcome") });
    }

    /// The only notice, which must be for `owner`.
    #[track_caller]
    pub fn notice(&mut self, owner: Owner) -> Notice {
        assert!(matches!(self.notices[..], [(to, _)] if to == owner), "{:?}", self.notices);
        self.notices.remove(0).1
    }

    #[track_caller]
    pub fn request(&mut self) -> (RequestId, Peer) {
        match self.notice(LISTENER) {
            Notice::Request { request, peer } => (request, peer),
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn reply(&mut self) -> Peer {
        match self.notice(CLIENT) {
            Notice::Reply { peer } => peer,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn established(&mut self, owner: Owner) {
        assert!(matches!(self.notice(owner), Notice::Established { .. }));
    }

    #[track_caller]
    pub fn failure(&mut self, owner: Owner, outcome: Outcome, phase: Phase) -> ConnectError {
        match self.notice(owner) {
            Notice::Failed { error, .. } if (error.outcome, error.phase) == (outcome, phase) => {
                error
            }
            other => panic!("{other:?}"),
        }
    }

    /// The only datagram sent, which must be an `op`.
    #[track_caller]
    pub fn only(&mut self, op: Op) -> Sent {
        assert_eq!(self.sent.iter().map(Sent::op).collect::<Vec<_>>(), [op]);
        self.sent.remove(0)
    }

    /// The ops of the datagrams sent, which are then lost.
    pub fn lose(&mut self) -> Vec<Op> {
        self.sent.drain(..).map(|sent| sent.op()).collect()
    }

    #[track_caller]
    pub fn quiet(&self) {
        assert!(self.notices.is_empty(), "{:?}", self.notices);
        assert!(
            self.sent.is_empty() && self.streams.is_empty(),
            "{:?}",
            (&self.sent, &self.streams)
        );
    }

    /// Nothing is held now, and nothing more happens or is remembered in the end.
    #[track_caller]
    pub fn finished(&mut self) {
        assert_eq!(self.service.connections(), 0);
        self.pass(Duration::from_secs(100_000));
        self.quiet();
        assert_eq!((self.service.lingering(), self.service.poll_deadline()), (0, None));
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.service.counters().into_iter().find(|counter| counter.0 == name).unwrap().2
    }
}

/// Two services, and the steps of a handshake between them.
pub struct Pair {
    pub active: Node,
    pub passive: Node,
    pub dialect: Dialect,
    /// Whether each looks like an original MCM daemon to the other.
    pub original: bool,
    /// The last datagrams that went each way.
    pub forth: Option<Sent>,
    pub back: Option<Sent>,
}

impl Pair {
    pub fn with(link_layer: LinkLayer, dialect: Dialect, settings: &ServiceSettings) -> Self {
        let [active, mut passive] =
            [1, 2].map(|n| Node::new(port(link_layer, n), settings.clone()));
        passive.listen(dialect, 128);
        Self { active, passive, dialect, original: false, forth: None, back: None }
    }

    /// A pair on InfiniBand for each datagram dialect, with MCM between originals.
    pub fn originals() -> [Self; 2] {
        DATAGRAM_DIALECTS.map(|dialect| Self { original: true, ..Self::new(dialect) })
    }

    /// Those, and MCM between two daemons of ours.
    pub fn each() -> impl Iterator<Item = Self> {
        Self::originals().into_iter().chain([Self::new(Dialect::Mcm)])
    }

    pub fn new(dialect: Dialect) -> Self {
        Self::with(LinkLayer::InfiniBand, dialect, &ServiceSettings::default())
    }

    fn disguised(&self, sent: &Sent) -> Sent {
        let mut sent = sent.clone();
        sent.extension.take_if(|_| self.original);
        if self.original && self.dialect == Dialect::Mcm {
            sent.bytes[18..26].fill(0);
            sent.bytes[28..31].fill(0);
        }
        sent
    }

    pub fn give_passive(&mut self, sent: &Sent) {
        self.passive.take(&self.active.port, &self.disguised(sent));
    }

    pub fn give_active(&mut self, sent: &Sent) {
        self.active.take(&self.passive.port, &self.disguised(sent));
    }

    /// Delivers the active side's only datagram, an `op`.
    #[track_caller]
    pub fn forth(&mut self, op: Op) -> Sent {
        let sent = self.active.only(op);
        self.give_passive(&sent);
        self.forth.insert(sent).clone()
    }

    #[track_caller]
    pub fn back(&mut self, op: Op) -> Sent {
        let sent = self.passive.only(op);
        self.give_active(&sent);
        self.back.insert(sent).clone()
    }

    /// Gives the passive side the active side's last message again, under `op`.
    pub fn forge_forth(&mut self, op: Op) {
        self.give_passive(&self.forth.as_ref().unwrap().as_op(op));
    }

    pub fn forge_back(&mut self, op: Op) {
        self.give_active(&self.back.as_ref().unwrap().as_op(op));
    }

    pub fn start(&mut self, timeout: Option<Duration>) {
        self.active.connect(CLIENT, self.dialect, self.passive.target(self.dialect), timeout);
    }

    /// Up to where the listener has the request.
    pub fn requested(&mut self) -> RequestId {
        self.start(None);
        self.forth(Op::Req);
        self.passive.request().0
    }

    /// Up to where the REP waits to be delivered.
    pub fn accepted(&mut self) {
        let request = self.requested();
        self.passive.accept(request);
    }

    pub fn replied(&mut self) {
        self.accepted();
        self.back(Op::Rep);
        self.active.reply();
    }

    /// Up to where the RTU waits to be delivered.
    pub fn ready(&mut self) {
        self.replied();
        self.active.command(Command::Ready { owner: CLIENT, mtu: 5 });
        self.active.established(CLIENT);
    }

    pub fn connected(&mut self) {
        self.ready();
        self.forth(Op::Rtu);
        self.passive.established(SERVER);
    }

    #[track_caller]
    pub fn finished(&mut self) {
        self.active.finished();
        self.passive.finished();
    }
}
