//! What our daemons add to a connection message.
//!
//! It travels beside the message, and only inside the channel that two of our daemons share, so no
//! original peer ever sees it. Numbers are big-endian.

use std::fmt;
use std::net::SocketAddr;

use arrayvec::ArrayString;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{DisconnectReason, Gid, Malformed, Principal, PrivateData, Purpose, Statement};

const FROM_REQUESTER: u8 = 1;
const RECEIPT: u8 = 2;
const HAS_DAEMON: u8 = 4;
const HAS_STATEMENT: u8 = 8;
const STATEMENT_ONLY: u8 = 16;

/// A tenant's name. The default tenant's is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tenant(ArrayString<{ Self::MAX_LEN }>);

/// A name does not fit a [`Tenant`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a tenant's name may have at most {} bytes", Tenant::MAX_LEN)]
pub struct LongTenant;

impl Tenant {
    /// The most bytes in a name.
    pub const MAX_LEN: usize = 32;

    /// The tenant with this name.
    pub fn new(name: &str) -> Result<Self, LongTenant> {
        ArrayString::from(name).map(Self).map_err(|_| LongTenant)
    }

    /// The tenant whose name a peer sent, if it is one.
    pub fn from_bytes(name: &[u8]) -> Option<Self> {
        Self::new(str::from_utf8(name).ok()?).ok()
    }

    /// Its name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it is the tenant of the main socket.
    pub fn is_default(&self) -> bool {
        self.0.is_empty()
    }
}

/// Reads ` of tenant "red"`, and nothing for the default tenant. A peer may have chosen the name.
impl fmt::Display for Tenant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_default() { Ok(()) } else { write!(f, " of tenant {:?}", self.as_str()) }
    }
}

/// Who may be sent a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Only one of our daemons that has proved the tenant's key. It gets the extension too.
    Proven,
    /// Such a daemon if the peer turns out to be one; otherwise as `Bare`.
    Either,
    /// A peer that has proved nothing. It gets the message alone.
    Bare,
}

/// What MCM and UCM have no room for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extension {
    /// The tenant at both ends.
    pub tenant: Tenant,
    /// What the connection is for.
    pub purpose: Purpose,
    /// The requester's name for a connection that is not for a service, where ports do not tell
    /// one from another.
    pub serial: u64,
    /// Whether the sender is the side that sent the REQ.
    pub from_requester: bool,
    /// In a REP: this is not the reply yet, but says that the request has arrived and waits.
    pub receipt: bool,
    /// In a DREQ: why.
    pub reason: DisconnectReason,
    /// In a REQ or REP: the user at the sender's end.
    pub uid: u32,
    /// That user's name, or nothing.
    pub user: String,
    /// All the private data of a connection between bare ids.
    pub private: PrivateData,
    /// On an adapter: the sender's `listen` address, where to ask once it has been upgraded.
    pub daemon: Option<SocketAddr>,
    /// The sender's latest, if the connection's transport has ever been replaced.
    pub statement: Option<Box<Statement>>,
    /// In a REP: this is no reply, and only carries the statement and its offer.
    pub statement_only: bool,
}

/// The fixed part. The tenant, the user and the private data follow it, and then what its flags name.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    purpose: u8,
    flags: u8,
    reason: u8,
    lengths: [u8; 3],
    from: U32,
    to: U32,
    uid: U32,
    serial: U64,
}

impl Extension {
    /// Whom the sender vouches for.
    pub fn principal(&self) -> Principal {
        let (user, tenant) = (self.user.clone(), self.tenant.as_str().to_owned());
        Principal { uid: self.uid, user, tenant, ..Principal::default() }
    }

    /// The extension of an answer to the message that this one came with.
    #[must_use]
    pub fn turned_around(&self) -> Self {
        let Self { tenant, purpose, serial, from_requester, .. } = *self;
        Self { tenant, purpose, serial, from_requester: !from_requester, ..Self::default() }
    }

    /// Appends the wire form to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let (purpose, from, to) = match self.purpose {
            Purpose::Service => (0, 0, 0),
            Purpose::Id => (1, 0, 0),
            Purpose::Pair { from, to } => (2, from, to),
            Purpose::Datagrams { to } => (3, 0, to),
        };
        // A name that was cut short might be taken for another user's.
        let user = if self.user.len() <= usize::from(u8::MAX) { &self.user[..] } else { "" };
        let parts = [self.tenant.as_str().as_bytes(), user.as_bytes(), &self.private];
        let flag = |set, bit| if set { bit } else { 0 };
        let header = Header {
            purpose,
            flags: flag(self.from_requester, FROM_REQUESTER)
                | flag(self.receipt, RECEIPT)
                | flag(self.daemon.is_some(), HAS_DAEMON)
                | flag(self.statement.is_some(), HAS_STATEMENT)
                | flag(self.statement_only, STATEMENT_ONLY),
            reason: self.reason.to_wire(),
            lengths: parts.map(|part| part.len() as u8),
            from: from.into(),
            to: to.into(),
            uid: self.uid.into(),
            serial: self.serial.into(),
        };
        out.extend_from_slice(header.as_bytes());
        out.extend(parts.into_iter().flatten());
        if let Some(daemon) = self.daemon {
            out.extend(Gid::from(daemon.ip()).0.into_iter().chain(daemon.port().to_be_bytes()));
        }
        if let Some(statement) = &self.statement {
            statement.encode(out);
        }
    }

    /// Reads the wire form. What follows it is left to later releases.
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        Self::read(bytes).ok_or(Malformed::Extension)
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        let (header, mut rest) = Header::ref_from_prefix(bytes).ok()?;
        let [tenant, user, private] = header.lengths.map(|len| rest.split_off(..usize::from(len)));
        let (from, to) = (header.from.get(), header.to.get());
        let has = |flag| header.flags & flag != 0;
        let mut daemon = None;
        if has(HAS_DAEMON) {
            let &[ip @ .., high, low] = rest.split_off(..18)?.first_chunk::<18>()?;
            daemon = Some(SocketAddr::new(Gid(ip).ip(), u16::from_be_bytes([high, low])));
        }
        Some(Self {
            tenant: Tenant::from_bytes(tenant?)?,
            purpose: match header.purpose {
                0 => Purpose::Service,
                1 => Purpose::Id,
                2 => Purpose::Pair { from, to },
                3 => Purpose::Datagrams { to },
                _ => return None,
            },
            serial: header.serial.get(),
            from_requester: has(FROM_REQUESTER),
            receipt: has(RECEIPT),
            reason: DisconnectReason::from_wire(header.reason),
            uid: header.uid.get(),
            user: str::from_utf8(user?).ok()?.to_owned(),
            private: private?.try_into().ok()?,
            daemon,
            statement: if has(HAS_STATEMENT) { Some(Statement::read(rest)?.into()) } else { None },
            statement_only: has(STATEMENT_ONLY),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_back_and_no_part_of_it_does() {
        let extension = Extension {
            tenant: Tenant::new("red").unwrap(),
            purpose: Purpose::Pair { from: 0xab_cdef, to: 7 },
            serial: u64::MAX - 1,
            from_requester: true,
            receipt: true,
            reason: DisconnectReason::Stopping,
            uid: 1000,
            user: "zoë".into(),
            private: [9; 224].into(),
            daemon: Some(([10, 0, 0, 7], 7468).into()),
            statement: Some(Box::new(Statement {
                epoch: 3,
                step: crate::RelinkStep::Paired,
                executed: u32::MAX,
                atomics: vec![1, u64::MAX],
                refusal: Some(10),
            })),
            statement_only: true,
        };
        let mut bytes = Vec::new();
        extension.encode(&mut bytes);
        assert!((0..bytes.len()).all(|len| Extension::decode(&bytes[..len]).is_err()));
        bytes.push(0xff);
        assert_eq!(Extension::decode(&bytes), Ok(extension));
    }
}
