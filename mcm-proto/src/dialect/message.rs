//! What a message says, in terms that all dialects share.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use crate::{Addr, Extension, Offer, Op, PrivateData, Purpose, Reach, Route};

/// `qp_type` of a reliable connection.
pub(super) const RC: u8 = 2;

/// A message's fields in its own dialect.
#[derive(Clone, Debug)]
pub(super) enum Fields {
    Mcm(crate::mcm::Message),
    Dcm(crate::dcm::Header),
}

/// A message that has arrived.
#[derive(Clone, Debug)]
pub(crate) struct Inbound {
    pub op: Op,
    pub sport: u32,
    pub dport: u16,
    pub dqpn: u32,
    /// The sender's connection service, as the message itself has it.
    pub claimed: Route,
    /// The sender's number for the connection.
    pub sender_id: u32,
    /// Our number for the connection, if the sender can be relied on to have echoed it.
    pub our_id: Option<u32>,
    /// Whether the sender is a daemon like this one.
    pub from_sibling: bool,
    /// What a REQ or REP states, or why we cannot serve it.
    pub offer: Result<Offer, &'static str>,
    pub private: PrivateData,
    /// What came with it from a daemon that has proved the key.
    pub extension: Option<Extension>,
    pub(super) fields: Fields,
}

impl Inbound {
    /// Takes in what came beside the message.
    pub fn extend(&mut self, extension: &Extension) {
        if extension.purpose == Purpose::Id {
            self.private.clone_from(&extension.private);
        }
        if let Ok(offer) = &mut self.offer {
            (offer.purpose, offer.principal) = (extension.purpose, Some(extension.principal()));
            offer.private.clone_from(&self.private);
        }
        self.extension = Some(extension.clone());
    }

    /// Who may be sent the answers to it.
    pub fn reach(&self) -> Reach {
        if self.extension.is_some() { Reach::Proven } else { Reach::Bare }
    }

    /// The 256 bytes of an MCM message.
    pub fn image(&self) -> Option<Box<[u8; 256]>> {
        match &self.fields {
            Fields::Mcm(message) => Some(Box::new(message.to_bytes())),
            Fields::Dcm(_) => None,
        }
    }

    /// Equal for copies of one REQ, and different for a new REQ between the same two ports.
    pub fn fingerprint(&self) -> u64 {
        // It outlasts an upgrade, so it takes no hasher, which may change from build to build.
        let qps = self.offer.as_ref().map(|offer| (offer.rx.qpn, offer.tx.qpn));
        let (rx, tx) = qps.unwrap_or_default();
        u64::from(self.sender_id) << 32 ^ u64::from(rx) << 20 ^ u64::from(tx)
    }

    /// Equal for messages with the same private data.
    pub fn data_fingerprint(&self) -> u64 {
        hash(&self.private)
    }
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// Both ends of a REQ that travels as a datagram.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub sport: u16,
    pub sqpn: u32,
    pub dport: u16,
    pub target: Addr,
}
