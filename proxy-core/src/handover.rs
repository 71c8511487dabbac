//! What an upgrade needs from the core and gives to it, and the saved forms of MIX's values.

use std::fmt;

use mcm_proto::{Addr, Damaged, Dialect};
use mix_proto::model::{Atomic, Error, ErrorCode, Op, PathOptions, PeerInfo, QpState, Remote};
use saved_state as saved;

use crate::settings::Identity;

/// Something that keeps a worker from being saved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    /// Whose it is, in words; empty if it is nobody's.
    pub client: String,
    /// What it is.
    pub cause: Cause,
}

/// The kinds of [`Obstacle`]. Those of a connection name its peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Cause {
    PlainClient,
    DirectDomain,
    ClosedMemfd,
    EagerCompletion(String),
    FixedPeer(String),
    SilentPeer(String),
    Copying(String),
    Ending(String),
    Registering,
    Datagrams,
}

impl Cause {
    /// Whether waiting will not remove it.
    pub fn lasts(&self) -> bool {
        use Cause::*;
        matches!(self, PlainClient | DirectDomain | ClosedMemfd | EagerCompletion(_) | FixedPeer(_))
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let client = &self.client;
        match &self.cause {
            Cause::PlainClient => write!(f, "{client} speaks plain MIX, as SCIF clients do"),
            Cause::DirectDomain => write!(f, "{client} has a direct domain on an adapter"),
            Cause::ClosedMemfd => write!(
                f,
                "{client} has shared memory whose descriptor the daemon had no room to keep (`ulimit -n`)"
            ),
            Cause::EagerCompletion(peer) => {
                write!(f, "{client} is connected to {peer} with `mcm_eager_completion 1`")
            }
            Cause::FixedPeer(peer) => write!(
                f,
                "{client} is connected to {peer}, which cannot pause: a stock peer, a plain MIX client, a direct domain on an adapter, or one with eager completion"
            ),
            Cause::SilentPeer(peer) => {
                write!(f, "{client} is connected to {peer}, whose daemon does not answer")
            }
            Cause::Copying(peer) => {
                write!(f, "{client} does not finish its copies for {peer}; is it stopped?")
            }
            Cause::Ending(peer) => write!(f, "{client} is still disconnecting from {peer}"),
            Cause::Registering => {
                write!(f, "{client} is still registering or deregistering memory")
            }
            Cause::Datagrams => write!(f, "datagrams are still on their way"),
        }
    }
}

/// Saves what the core knows only by its traits.
pub trait Export<M, L: ?Sized> {
    /// A client's link.
    fn link(&mut self, link: &L) -> saved::Link;

    /// The shared memory behind a region.
    fn memory(&mut self, memory: &M) -> Vec<saved::Piece>;
}

/// The same, restored for one client.
pub struct Imported<M, L: ?Sized> {
    /// With a budget in the new daemon.
    pub identity: Identity,
    /// Nothing may have been written to it.
    pub link: Box<L>,
    /// That of each shared region, in their saved order.
    pub memories: Vec<M>,
}

pub(crate) fn damaged() -> Error {
    Error::new(ErrorCode::Invalid, Damaged.to_string())
}

/// A value that has a saved twin.
pub(crate) trait Saves: Sized {
    type Saved;

    fn save(&self) -> Self::Saved;

    fn restore(saved: Self::Saved) -> Self;
}

/// For twins whose fields, or whose variants, are the same.
macro_rules! same {
    (struct $name:ident: $($field:ident),*) => {
        impl Saves for $name {
            type Saved = saved::$name;

            fn save(&self) -> Self::Saved {
                saved::$name { $($field: self.$field),* }
            }

            fn restore(saved: Self::Saved) -> Self {
                Self { $($field: saved.$field),* }
            }
        }
    };
    (enum $name:ident: $($variant:ident),*) => {
        impl Saves for $name {
            type Saved = saved::$name;

            fn save(&self) -> Self::Saved {
                match self { $(Self::$variant => saved::$name::$variant),* }
            }

            fn restore(saved: Self::Saved) -> Self {
                match saved { $(saved::$name::$variant => Self::$variant),* }
            }
        }
    };
}

same!(enum QpState: Reset, Init, ReadyToReceive, ReadyToSend, Error);
same!(struct PathOptions: ack_timer, ack_retry, rnr_timer, rnr_retry, global, hop_limit,
    traffic_class, service_level, pkey_index, mtu, mtu_forced);

/// Only the errors with which connections end are ever saved.
impl Saves for Error {
    type Saved = saved::Error;

    fn save(&self) -> saved::Error {
        saved::Error { code: self.code as u8, message: self.message.clone() }
    }

    fn restore(saved: saved::Error) -> Self {
        let codes = [ErrorCode::Aborted, ErrorCode::ShuttingDown];
        let code = codes.into_iter().find(|code| *code as u8 == saved.code);
        Self::new(code.unwrap_or(ErrorCode::Broken), saved.message)
    }
}

impl Saves for Op {
    type Saved = saved::Op;

    fn save(&self) -> saved::Op {
        match *self {
            Self::Send => saved::Op::Send { immediate: None },
            Self::SendImm(data) => saved::Op::Send { immediate: Some(data) },
            Self::Write(Remote { addr, key }) => saved::Op::Write { addr, key, immediate: None },
            Self::WriteImm(Remote { addr, key }, data) => {
                saved::Op::Write { addr, key, immediate: Some(data) }
            }
            Self::Read(Remote { addr, key }) => saved::Op::Read { addr, key },
            Self::Atomic(Remote { addr, key }, Atomic::FetchAdd(add)) => {
                saved::Op::FetchAdd { addr, key, add }
            }
            Self::Atomic(Remote { addr, key }, Atomic::CompareSwap { expected, new }) => {
                saved::Op::CompareSwap { addr, key, expected, new }
            }
        }
    }

    fn restore(saved: saved::Op) -> Self {
        match saved {
            saved::Op::Send { immediate } => immediate.map_or(Self::Send, Self::SendImm),
            saved::Op::Write { addr, key, immediate: None } => Self::Write(Remote { addr, key }),
            saved::Op::Write { addr, key, immediate: Some(data) } => {
                Self::WriteImm(Remote { addr, key }, data)
            }
            saved::Op::Read { addr, key } => Self::Read(Remote { addr, key }),
            saved::Op::FetchAdd { addr, key, add } => {
                Self::Atomic(Remote { addr, key }, Atomic::FetchAdd(add))
            }
            saved::Op::CompareSwap { addr, key, expected, new } => {
                Self::Atomic(Remote { addr, key }, Atomic::CompareSwap { expected, new })
            }
        }
    }
}

impl Saves for Box<PeerInfo> {
    type Saved = saved::PeerInfo;

    fn save(&self) -> saved::PeerInfo {
        saved::PeerInfo {
            addr: self.addr.to_bytes(),
            service: self.service,
            name: self.name.clone(),
            can_read: self.can_read,
            can_atomic: self.can_atomic,
            private: self.private.to_vec(),
            principal: self.principal.clone().map(Into::into),
        }
    }

    fn restore(saved: saved::PeerInfo) -> Self {
        Box::new(PeerInfo {
            dialect: Dialect::Mcm,
            addr: Addr::from_bytes(&saved.addr),
            service: saved.service,
            name: saved.name,
            can_read: saved.can_read,
            can_atomic: saved.can_atomic,
            private: saved.private.into_iter().take(mcm_proto::MAX_ID_PRIVATE_DATA).collect(),
            principal: saved.principal.map(Into::into),
            image: None,
        })
    }
}
