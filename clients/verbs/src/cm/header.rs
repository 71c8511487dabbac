//! What our libraries say to each other in front of a program's private data.

use std::net::{Ipv6Addr, SocketAddr};

use verbs_sys::{RDMA_PS_UDP, ibv_gid, rdma_conn_param};
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const VERSION: u8 = 1;

/// How much private data each message carries. Events report this length, padded with zeros.
pub struct Room {
    pub request: usize,
    pub reply: usize,
    pub reject: usize,
}

impl Room {
    pub const MOST: usize = 196;

    pub fn of(port_space: u32) -> Self {
        match port_space {
            RDMA_PS_UDP => Self { request: 180, reply: 136, reject: 136 },
            _ => Self { request: 56, reply: Self::MOST, reject: 148 },
        }
    }
}

/// One side's terms. It starts a request and a reply.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Header {
    version: u8,
    /// The low byte.
    port_space: u8,
    responder_resources: u8,
    initiator_depth: u8,
    /// Flow control in bit 0, a shared receive queue in bit 1.
    flags: u8,
    /// `retry_count` in the low half, `rnr_retry_count` in the high.
    retries: u8,
    qp_number: U32,
    daemon: [u8; 16],
}

/// Follows the header of a request.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Addressing {
    pub source_port: U16,
    destination: [u8; 16],
}

const _: () = {
    assert!(size_of::<Header>() + Room::MOST <= mix_proto::MAX_ID_PRIVATE_DATA);
    assert!(size_of::<Header>() + size_of::<Addressing>() + 180 <= mix_proto::MAX_ID_PRIVATE_DATA);
};

impl Header {
    pub fn new(port_space: u32, terms: &rdma_conn_param, daemon: ibv_gid) -> Self {
        Self {
            version: VERSION,
            port_space: port_space as u8,
            responder_resources: terms.responder_resources,
            initiator_depth: terms.initiator_depth,
            flags: u8::from(terms.flow_control != 0) | u8::from(terms.srq != 0) << 1,
            retries: terms.retry_count.min(7) | terms.rnr_retry_count.min(7) << 4,
            qp_number: terms.qp_num.into(),
            daemon: daemon.raw,
        }
    }

    /// The header, and what follows it. `None` if the peer is no library like this one.
    pub fn split(message: &[u8]) -> Option<(Self, &[u8])> {
        Self::read_from_prefix(message).ok().filter(|(header, _)| header.version == VERSION)
    }

    pub fn is_for(&self, port_space: u32) -> bool {
        self.port_space == port_space as u8
    }

    pub fn daemon(&self) -> ibv_gid {
        ibv_gid { raw: self.daemon }
    }

    /// As the other side sees them: what one side initiates, the other responds to.
    pub fn terms(&self) -> rdma_conn_param {
        rdma_conn_param {
            responder_resources: self.initiator_depth,
            initiator_depth: self.responder_resources,
            flow_control: self.flags & 1,
            srq: self.flags >> 1 & 1,
            retry_count: self.retries & 7,
            rnr_retry_count: self.retries >> 4 & 7,
            qp_num: self.qp_number.get(),
            ..Default::default()
        }
    }
}

impl Addressing {
    pub fn new(source: SocketAddr, destination: SocketAddr) -> Self {
        let destination = mix_proto::Gid::from(destination.ip()).0;
        Self { source_port: source.port().into(), destination }
    }

    pub fn destination(&self) -> std::net::IpAddr {
        Ipv6Addr::from(self.destination).to_canonical()
    }
}

/// A peer's request.
#[derive(Clone)]
pub struct Request {
    /// The daemon's name for it.
    pub handle: u32,
    pub header: Header,
    pub addressing: Addressing,
    pub private: Vec<u8>,
    /// Whether it comes from this host.
    pub local: bool,
}

impl Request {
    pub fn parse(handle: u32, message: &[u8], local: bool) -> Option<Self> {
        let (header, rest) = Header::split(message)?;
        let (addressing, private) = Addressing::read_from_prefix(rest).ok()?;
        Some(Self { handle, header, addressing, private: private.into(), local })
    }
}
