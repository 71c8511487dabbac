//! Resources and connections: requests, their replies, and events.

use std::net::SocketAddr;
use std::time::Duration;

use super::Error;
use crate::{Addr, ConnectError, Dialect, Kind, PortInfo, Principal, PrivateData, QpAddr, Target};

bitflags::bitflags! {
    /// What may be done to a region, numbered as in verbs. It can always be read locally.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives and reads may land in it.
        const LOCAL_WRITE = 1;
        /// Peers may write it.
        const REMOTE_WRITE = 2;
        /// Peers may read it.
        const REMOTE_READ = 4;
        /// Peers may apply atomics to it.
        const REMOTE_ATOMIC = 8;
    }
}

/// How a client wants its queue pairs' paths set up. The daemon's config overrides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct PathOptions {
    pub ack_timer: u8,
    pub ack_retry: u8,
    pub rnr_timer: u8,
    pub rnr_retry: u8,
    /// Use a GRH on InfiniBand too.
    pub global: bool,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub service_level: u8,
    pub pkey_index: u8,
    /// A verbs MTU code, or 0 for the port's.
    pub mtu: u8,
    /// Whether `mtu` also applies to a peer that states none, in place of 2048.
    pub mtu_forced: bool,
}

impl Default for PathOptions {
    fn default() -> Self {
        Self {
            ack_timer: 20,
            ack_retry: 7,
            rnr_timer: 12,
            rnr_retry: 7,
            global: false,
            hop_limit: 255,
            traffic_class: 0,
            service_level: 0,
            pkey_index: 0,
            mtu: 0,
            mtu_forced: false,
        }
    }
}

/// What is behind a region.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backing<M> {
    /// Memory that the daemon has mapped. The region starts `offset` bytes into it.
    #[allow(missing_docs)]
    Shared { memory: M, offset: u64 },
    /// Ordinary memory, which starts at this window address and is reached by copies.
    Window(u64),
}

/// The states of a reliable queue pair, as in verbs. It is created in `Init`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    /// It has no peer and no work. What was posted is flushed before the reply.
    Reset,
    /// It takes work, which waits.
    Init,
    /// It names its peer, and serves it once the peer names it too. The reply does not wait for
    /// that; [`Event::Established`] tells of it.
    ReadyToReceive,
    /// Its own requests go out too. They wait for the peer for up to the peer timeout.
    ReadyToSend,
    /// Its work is flushed before the reply, and later work at once.
    Error,
}

/// What [`Request::ModifyQp`] sets, each time in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpAttributes {
    /// The peer's queue pair number, and its daemon: by IP address in the GID (see
    /// [`PortInfo::host`]) or, where that is zero, by LID. Read on entering `ReadyToReceive`.
    pub peer: QpAddr,
    /// What the peer may do through this queue pair, whatever the regions allow.
    pub access: Access,
    /// How often a send looks for a receive again before it fails with status 13; 7 is for ever.
    pub rnr_retry: u8,
    /// The verbs code for how long the peer's sends wait between those tries.
    pub rnr_timer: u8,
}

impl Default for QpAttributes {
    fn default() -> Self {
        Self { peer: QpAddr::default(), access: Access::all(), rnr_retry: 7, rnr_timer: 12 }
    }
}

/// A request. Each gets exactly one [`Reply`] or [`Error`]: `Done` unless another is named.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Request<M> {
    /// Comes first, once. An empty `device` or `port` 0 means the first active one. A `plain`
    /// client gets [`Event::Replied`] and must answer it. → `Opened`
    Open {
        device: String,
        port: u8,
        path: PathOptions,
        plain: bool,
    },
    /// → `Opened`, as things are now.
    Query,
    /// From now on, a send of up to [`MAX_CARRIED`](super::MAX_CARRIED) bytes into ordinary memory
    /// without remote rights may come inside its completion, in place of a copy job.
    TakeDeliveries,
    /// `Kind::Host` is a direct domain, `Kind::FullOffload` a staged one; the other two are for
    /// cards. → `Handle`
    CreateDomain {
        kind: Kind,
    },
    DestroyDomain {
        domain: u32,
    },
    /// Peers name the first byte `addr`. `key` is for plain clients that have their own. In a
    /// direct domain, ordinary memory takes no remote rights and no receives. → `Region`
    Register {
        domain: u32,
        addr: u64,
        len: u64,
        access: Access,
        backing: Backing<M>,
        key: KeyChoice,
    },
    /// Waits for what peers have in flight. Without `force` it is busy while a posted request names
    /// the region. With it, such a receive fails with `LOCAL_PROTECTION` when a message claims it;
    /// a request of a send queue gets 250 ms to finish, then fails likewise and ends its connection.
    Deregister {
        region: u32,
        force: bool,
    },
    /// → `Done`. From now on, data may show in the region in any order until it has completed.
    RelaxOrder {
        region: u32,
    },
    /// → `Handle`
    CreateSrq {
        domain: u32,
        depth: u32,
    },
    /// The same in a staged domain, but as in verbs: a receive whose memory is in no region fails
    /// only when a send claims it. → `Handle`
    CreateVerbsSrq {
        domain: u32,
        depth: u32,
    },
    /// Busy while a queue pair uses it. Its receives are flushed before the reply.
    DestroySrq {
        srq: u32,
    },
    /// `card_qp` is an MSS client's own receive queue pair. → `Numbered`, with a 24-bit number
    /// that no other queue pair of the daemon has.
    CreateQp {
        domain: u32,
        send_depth: u32,
        receive_depth: u32,
        srq: Option<u32>,
        card_qp: Option<QpAddr>,
    },
    /// Makes a queue pair for [`Datagram`](super::Datagram)s. `DestroyQp` ends it. → `Numbered`
    CreateDatagramQp,
    /// Connects a reliable queue pair of a staged domain by number, with no listener.
    ///
    /// A state may follow itself or the one before it, and `Reset` and `Error` may follow any. A
    /// peer that ends the connection on purpose gives `Disconnected` without an error, and, as on
    /// an adapter, the state and the receives stay: the next request fails with status 12. A failed
    /// request, or a peer or its daemon dying, moves to `Error` and gives `Disconnected` with one.
    /// Moving to `Reset` or `Error` gives no event.
    ModifyQp {
        qp: u32,
        state: QpState,
        attributes: QpAttributes,
    },
    /// Makes a bare connection id, which drives no queue pair and only exchanges private data of
    /// up to [`MAX_ID_PRIVATE_DATA`](crate::MAX_ID_PRIVATE_DATA) bytes with another. → `Handle`
    ///
    /// Its handle stands for `qp` in `Connect`, `Ready`, `Accept`, `Disconnect`, `DestroyQp` and the
    /// events. The active side gets `Replied`, and answers with `Ready`. When the peer disconnects
    /// or goes, it gets `Disconnected` at once; the side that asked gets it when the other has
    /// disconnected too, or after 5 s. A peer's daemon that dies is not noticed.
    CreateId,
    /// Listens for bare ids, which have service numbers of their own; 0 picks a free one.
    /// → `Numbered`, with the service number
    ListenForIds {
        service: u16,
        backlog: u32,
    },
    /// Ends its connection at once. Its requests are flushed before the reply, and nothing names
    /// it afterwards.
    DestroyQp {
        qp: u32,
    },
    /// `domain`, if given, is checked against the dialect. → `Handle`
    Listen {
        dialect: Dialect,
        service: u16,
        backlog: u32,
        domain: Option<u32>,
    },
    /// Requests not yet answered stay valid.
    Unlisten {
        listener: u32,
    },
    /// Ends in `Established` or `Failed`. The queue pair must be new, or done with its last
    /// connection.
    Connect {
        qp: u32,
        dialect: Dialect,
        target: Target,
        service: u16,
        private: PrivateData,
        timeout: Option<Duration>,
    },
    /// A plain client's or a bare id's answer to [`Event::Replied`].
    Ready {
        qp: u32,
    },
    /// Ends in `Established` or `Failed`. If it is refused, the request is rejected.
    Accept {
        request: u32,
        qp: u32,
        private: PrivateData,
        card_qp: Option<QpAddr>,
    },
    /// Without `user` it is the provider's refusal, which carries no data.
    Reject {
        request: u32,
        user: bool,
        private: PrivateData,
    },
    /// Drains what was posted unless `abrupt`, flushes the rest, and ends in `Disconnected`. Does
    /// nothing where there is no connection.
    Disconnect {
        qp: u32,
        abrupt: bool,
    },
}

impl<M> Request<M> {
    /// The same request, with its shared memory, if it has any, in another form.
    pub fn map_memory<N, E>(self, map: impl FnOnce(M) -> Result<N, E>) -> Result<Request<N>, E> {
        macro_rules! unchanged {
            ($other:expr, $($variant:ident { $($field:ident),* }),*) => {
                match $other {
                    $(Self::$variant { $($field),* } => Request::$variant { $($field),* },)*
                    Self::Register { domain, addr, len, access, backing, key } => {
                        let backing = match backing {
                            Backing::Window(window) => Backing::Window(window),
                            Backing::Shared { memory, offset } => {
                                Backing::Shared { memory: map(memory)?, offset }
                            }
                        };
                        Request::Register { domain, addr, len, access, backing, key }
                    }
                }
            };
        }
        Ok(unchanged! {
            self,
            Open { device, port, path, plain },
            Query {},
            TakeDeliveries {},
            CreateDomain { kind },
            DestroyDomain { domain },
            Deregister { region, force },
            RelaxOrder { region },
            CreateSrq { domain, depth },
            CreateVerbsSrq { domain, depth },
            DestroySrq { srq },
            CreateQp { domain, send_depth, receive_depth, srq, card_qp },
            CreateDatagramQp {},
            ModifyQp { qp, state, attributes },
            CreateId {},
            ListenForIds { service, backlog },
            DestroyQp { qp },
            Listen { dialect, service, backlog, domain },
            Unlisten { listener },
            Connect { qp, dialect, target, service, private, timeout },
            Ready { qp },
            Accept { request, qp, private, card_qp },
            Reject { request, user, private },
            Disconnect { qp, abrupt }
        })
    }
}

/// Who chooses a region's key in a staged domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyChoice {
    /// The daemon, at random.
    Daemon,
    /// An MXS client, which has registered the memory with verbs itself.
    Client(u32),
}

/// What a client may know about its daemon.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Opened {
    /// The port that it works on.
    pub port: PortInfo,
    /// The daemon's `listen` address.
    pub listen: SocketAddr,
    /// The path options in force, with `mtu` filled in.
    pub path: PathOptions,
    /// The longest message, in bytes.
    pub max_message: u32,
    /// The deepest send queue.
    pub max_send_depth: u32,
    /// The deepest receive queue, shared or not.
    pub max_receive_depth: u32,
    /// The most queue pairs for one client.
    pub max_qps: u32,
    /// The most regions for one client.
    pub max_regions: u32,
    /// The most bytes to send inline.
    pub max_inline: u32,
    /// The most bytes that may travel inside a request; 0 from a daemon that does not say.
    pub max_carried: u32,
    /// This client's own user and tenant.
    pub principal: Option<Principal>,
}

/// The answer to a [`Request`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Reply {
    Done,
    Opened(Box<Opened>),
    Handle(u32),
    Numbered {
        handle: u32,
        number: u32,
    },
    /// `key` is what peers use. It is never 0.
    Region {
        region: u32,
        key: u32,
    },
}

/// The other end of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerInfo {
    /// The protocol.
    pub dialect: Dialect,
    /// Its connection service and kind. For SCM, and on `tcp`, the GID holds its IP address.
    pub addr: Addr,
    /// Its service port.
    pub service: u16,
    /// How logs name it.
    pub name: String,
    /// Whether it serves RDMA reads.
    pub can_read: bool,
    /// Whether it serves atomics.
    pub can_atomic: bool,
    /// Its data from the REQ or REP.
    pub private: PrivateData,
    /// Its user and tenant, if its daemon vouches for them.
    pub principal: Option<Principal>,
    /// The MCM message as received. Plain clients only.
    pub image: Option<Box<[u8; 256]>>,
}

/// What the client is told unasked. Events and completions keep their order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Event {
    /// Answer with `Accept` or `Reject`.
    Request { listener: u32, request: u32, peer: PeerInfo },
    /// Plain clients and bare ids only: the peer accepted.
    Replied { qp: u32, peer: PeerInfo },
    /// Comes before any successful completion of the connection.
    Established { qp: u32, peer: PeerInfo },
    /// The handshake failed. Comes after the queue pair's flushes. `image` is the MCM reject, for
    /// plain clients.
    Failed { qp: u32, error: ConnectError, image: Option<Box<[u8; 256]>> },
    /// The connection is over, in order or with an `error`. Comes after the queue pair's flushes;
    /// what is posted later is flushed at once.
    Disconnected { qp: u32, error: Option<Error> },
    /// The port's link went down or came up.
    Port { active: bool },
    /// The daemon waits for its clients to leave, and listeners get no more requests.
    Draining,
    /// The daemon is about to close the link, for this reason.
    Closing(Error),
}
