//! Connections and handshakes, as a worker and as the connection service know them.

use std::net::{Ipv6Addr, SocketAddr};

use crate::Error;

model! {
    /// A queue pair or a connection service.
    #[derive(Copy)]
    pub struct Address {
        pub lid: u16,
        pub gid: Ipv6Addr,
        pub qpn: u32,
    }

    #[derive(Copy)]
    pub enum Dialect {
        Mcm,
        Scm,
        Ucm,
    }

    #[derive(Copy)]
    pub enum Purpose {
        Service,
        Id,
        Pair { from: u32, to: u32 },
        Datagrams { to: u32 },
    }

    pub struct Principal {
        pub uid: u32,
        pub user: String,
        pub tenant: String,
        pub local: bool,
    }

    /// A peer's MCM request that awaits an answer.
    pub struct Request {
        pub id: u64,
        pub route: Address,
        pub service: u16,
        pub name: String,
        pub kind: u8,
        pub rx: Address,
        pub tx: Address,
        pub mtu: u8,
        pub reads_in: Option<u8>,
        pub segment_log2: u8,
        pub wr_ring: Option<Ring>,
        pub wc_ring: Option<Ring>,
        pub features: u8,
        pub private: Vec<u8>,
        pub purpose: Purpose,
        pub principal: Option<Principal>,
    }

    #[derive(Copy)]
    pub struct Ring {
        pub addr: u64,
        pub key: u32,
        pub stride: u16,
        pub end: u16,
    }

    /// What a client is told of its peer.
    pub struct PeerInfo {
        pub addr: [u8; 28],
        pub service: u16,
        pub name: String,
        pub can_read: bool,
        pub can_atomic: bool,
        pub private: Vec<u8>,
        pub principal: Option<Principal>,
    }

    /// A queue pair's connection, between two transports.
    pub struct Connection {
        /// Its owner's id.
        pub owner: u64,
        pub active: bool,
        pub by_number: bool,
        pub to_itself: bool,
        pub peer: String,
        pub peer_principal: Option<Principal>,
        pub state: ConnectionState,
        pub ending: Option<Ending>,
        pub relink: Relink,
        pub bytes_in: u64,
        pub bytes_out: u64,
    }

    pub enum ConnectionState {
        Connecting,
        Completing { peer: PeerInfo, leave: Option<u8> },
        Established,
        Draining { reason: u8 },
        Leaving,
        PeerLeaving,
        Closing,
    }

    pub enum Ending {
        Asked,
        PeerLeft(Option<Error>),
        Broken(Error),
    }

    pub struct Relink {
        pub epoch: u32,
        pub linked: u32,
        /// How far we got with the peer's fragments.
        pub executed: u32,
        pub atomics: Vec<u64>,
        pub refusal: Option<u8>,
        /// The number of our first fragment on the last transport.
        pub base: u32,
        /// Until the peer has said how far it got: where in that count our requests end.
        pub in_doubt: Option<Vec<u32>>,
        pub placing: Option<Placing>,
    }

    /// What counts as executed once the client has finished its copies.
    #[derive(Default)]
    pub struct Placing {
        pub fragments: u32,
        /// How many of the claimed receives then complete.
        pub receives: u32,
        /// Where in staging the atomics among them leave what they found.
        pub atomics: Vec<u64>,
    }

    /// The connection service.
    pub struct Service {
        pub last_id: u64,
        pub last_port: u16,
        pub listeners: Vec<ServiceListener>,
        pub records: Vec<Record>,
    }

    /// A worker, and its id for a listener or a connection.
    pub struct Owner(pub u16, pub u64);

    pub struct ServiceListener {
        pub owner: Owner,
        pub port: u16,
        pub dialect: Dialect,
        pub purpose: Purpose,
        pub tenant: String,
        pub service: u16,
        pub backlog: u32,
    }

    /// An MCM handshake or connection.
    pub struct Record {
        pub id: u64,
        pub port: u16,
        pub state: RecordState,
        pub owner: Option<Owner>,
        pub listener: Option<Owner>,
        pub service: u16,
        pub name: String,
        pub silence: Option<String>,
        pub carrier: Carrier,
        /// Our message and its extension, as on the wire.
        pub message: Vec<u8>,
        pub extension: Vec<u8>,
        /// What is left of the state's wait, and of the owner's patience, with its whole length.
        pub timer_ms: Option<u64>,
        pub deadline_ms: Option<(u64, u64)>,
    }

    #[derive(Copy)]
    pub enum RecordState {
        Resolving,
        AwaitingReply,
        Replied,
        Requested,
        AwaitingRtu,
        Connected,
        PeerLeaving,
        AwaitingDrep,
        Rejected { by_user: bool },
        TimeWait,
    }

    pub enum Carrier {
        None,
        Unresolved { target: Target, reach: Reach },
        Datagram(Exchange),
    }

    pub enum Target {
        Ip(SocketAddr),
        Raw([u8; 28]),
    }

    #[derive(Copy)]
    pub enum Reach {
        Proven,
        Either,
        Bare,
    }

    pub struct Exchange {
        pub to: Address,
        /// The queue pair number that the peer's service had at first.
        pub first_qpn: u32,
        pub peer_daemon: Option<Target>,
        pub local_port: u16,
        pub peer_port: u32,
        pub reach: Reach,
        pub sibling: bool,
        pub fingerprint: u64,
    }
}
