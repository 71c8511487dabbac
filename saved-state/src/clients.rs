//! A client: its link, its memory and its objects.

use crate::{Connection, Counters, Descriptor, PeerInfo, Principal, QueuePair, Request, Srq};

model! {
    pub struct Client {
        pub id: u64,
        pub principal: Principal,
        pub pid: u32,
        pub name: String,
        pub link: Link,
        pub takes_deliveries: bool,
        pub counters: Counters,
        /// Work requests and receives that have not ended.
        pub outstanding: u32,
        pub regions: Table<Region>,
        pub srqs: Table<Srq>,
        pub objects: Objects,
    }

    pub struct Objects {
        /// Its port, once it has opened one.
        pub opened: Option<(u16, PathOptions)>,
        pub domains: Table<Domain>,
        pub endpoints: Table<Endpoint>,
        pub listeners: Listeners,
        pub pending: Option<Pending>,
    }

    /// Objects behind handles.
    pub struct Table<T> {
        /// How many slots there are, used or not.
        pub slots: u32,
        pub entries: Vec<(u32, T)>,
        /// The handles to give next, last first.
        pub free: Vec<u32>,
    }

    /// The daemon's end of the local link. The rings stay where they are, in the shared area.
    #[derive(Default)]
    pub struct Link {
        pub op: Descriptor,
        pub ev: Descriptor,
        pub tx: Descriptor,
        pub area: Descriptor,
        /// The offset and length of each ring, and of staging.
        pub rings: [(u64, u64); 4],
        pub staging: (u64, u64),
        /// For each ring our index, and the head that the client last showed or was shown.
        pub submissions: (u64, u64),
        pub notices: (u64, u64),
        pub jobs: (u64, u64),
        pub results: (u64, u64),
        /// Notices that wait for room in their ring.
        pub backlog: Vec<u64>,
        /// Copies that the client has been given and has not finished, and those yet to be given.
        pub copies: u32,
        pub waiting_copies: Vec<Vec<u64>>,
        /// The first of them copies nothing, and only has the client read its notices.
        pub prompted: bool,
        /// What has been read of the next request, and the memfds that came with it.
        pub request: Vec<u8>,
        pub memfds: Vec<Descriptor>,
        /// The request before that still awaits its reply.
        pub answering: bool,
    }

    pub struct PathOptions {
        pub ack_timer: u8,
        pub ack_retry: u8,
        pub rnr_timer: u8,
        pub rnr_retry: u8,
        pub global: bool,
        pub hop_limit: u8,
        pub traffic_class: u8,
        pub service_level: u8,
        pub pkey_index: u8,
        pub mtu: u8,
        pub mtu_forced: bool,
    }

    pub struct Domain {
        pub kind: u8,
        pub users: u32,
    }

    pub struct Region {
        pub domain: u32,
        pub addr: u64,
        pub len: u64,
        pub access: u32,
        pub key: u32,
        pub store: Store,
        pub revoked: bool,
    }

    pub enum Store {
        Shared { pieces: Vec<Piece>, offset: u64, #[serde(default)] relaxed: bool },
        Ordinary { window: u64 },
    }

    pub struct Piece {
        pub memfd: Descriptor,
        pub offset: u64,
        pub len: u64,
    }

    pub enum Endpoint {
        Reliable(Box<Reliable>),
        Datagram { number: u32 },
        /// With its owner's id, while it has a connection.
        Id { port: u16, connection: Option<(u64, IdState)> },
    }

    pub struct Reliable {
        pub qp: QueuePair,
        pub connection: Option<Connection>,
        pub rendezvous: Rendezvous,
        pub held_requests: Vec<Request>,
    }

    pub enum Rendezvous {
        Unnamed,
        Named { peer: crate::Address, age_ms: u64 },
        Alone(Error),
    }

    pub enum IdState {
        Connecting,
        Replied(PeerInfo),
        Completing(PeerInfo),
        Established(String),
        Leaving,
        PeerLeft,
    }

    pub struct Listeners {
        pub listeners: Table<Listener>,
        pub requests: Table<Request>,
    }

    pub struct Listener {
        pub owner: u64,
        pub port: u16,
        pub dialect: crate::Dialect,
        pub purpose: crate::Purpose,
        pub service: u16,
        pub backlog: u32,
    }

    /// A request whose reply waits for something.
    pub enum Pending {
        Deregister { region: u32 },
        Close { qp: u32, then: Option<crate::QpState> },
        Listen { listener: u32 },
    }

    pub struct Error {
        pub code: u8,
        pub message: String,
    }
}
