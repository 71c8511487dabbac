//! What differs between MCM, SCM and UCM: how messages are read and written, and a few rules.
//!
//! The state machine sees only [`Inbound`] and [`Draft`].

mod dcm;
mod mcm;
mod message;
pub(crate) mod scm;
mod ucm;

pub(crate) use self::message::{Envelope, Inbound};
use self::message::{Fields, RC};
use crate::{Addr, Dialect, Malformed, Offer, Op, Packet, QpAddr, Route};

/// See [`mark_request`].
const MARK: [u8; 3] = *b"mx2";

/// Reads a datagram.
pub(crate) fn parse(dialect: Dialect, bytes: &[u8]) -> Result<Inbound, Malformed> {
    match dialect {
        Dialect::Mcm => mcm::parse(bytes),
        Dialect::Scm | Dialect::Ucm => ucm::parse(bytes),
    }
}

/// A connection's one outgoing message, which is sent again and again under different ops.
#[derive(Clone, Debug)]
pub(crate) enum Draft {
    Mcm(mcm::Draft),
    Dcm(dcm::Draft),
}

macro_rules! either {
    ($draft:expr, $inner:ident => $body:expr) => {
        match $draft {
            Draft::Mcm($inner) => $body,
            Draft::Dcm($inner) => $body,
        }
    };
}

impl Draft {
    /// An empty message. `random` gives the connection its number.
    pub fn new(dialect: Dialect, random: u64) -> Self {
        match dialect {
            Dialect::Mcm => Self::Mcm(mcm::Draft::new(random)),
            Dialect::Scm | Dialect::Ucm => Self::Dcm(dcm::Draft::default()),
        }
    }

    /// The MCM draft that was [encoded](Self::encode) as this REQ.
    pub fn of_request(bytes: &[u8]) -> Result<Self, Malformed> {
        Ok(Self::Mcm(mcm::Draft::of_request(crate::mcm::Message::from_bytes(bytes)?)))
    }

    /// The answer to a datagram that came to the service at `local`.
    pub fn answering(message: &Inbound, local: Route, random: u64) -> Self {
        match &message.fields {
            Fields::Mcm(fields) => Self::Mcm(mcm::Draft::answering(fields, local, random)),
            Fields::Dcm(fields) => Self::Dcm(ucm::answering(fields, local, random)),
        }
    }

    /// Addresses a REQ.
    pub fn address(&mut self, envelope: Envelope) {
        match self {
            Self::Mcm(draft) => draft.address(envelope),
            Self::Dcm(draft) => ucm::address(draft, envelope),
        }
    }

    /// Puts our offer in. With `keep_lid`, we go on answering to the LID that the peer addressed.
    pub fn state(&mut self, offer: &Offer, keep_lid: bool) {
        let lid = keep_lid.then(|| either!(&*self, draft => draft.lid()));
        let addr = |qp: QpAddr| Addr {
            qp: QpAddr { lid: lid.unwrap_or(qp.lid), ..qp },
            qp_type: RC,
            ..Addr::default()
        };
        either!(self, draft => draft.state(offer, addr));
    }

    /// Takes in what a REP says of the peer.
    pub fn learn(&mut self, reply: &Inbound) {
        match (self, &reply.fields) {
            (Self::Mcm(draft), Fields::Mcm(reply)) => draft.learn(reply),
            (Self::Dcm(draft), Fields::Dcm(reply)) => ucm::learn(draft, reply),
            _ => {}
        }
    }

    /// Our number for the connection.
    pub fn id(&self) -> u32 {
        either!(self, draft => draft.fields.s_id.get())
    }

    pub fn set_mtu(&mut self, mtu: u8) {
        either!(self, draft => draft.fields.mtu = mtu);
    }

    /// Keeps as much of `data` as the message has room for.
    pub fn set_private(&mut self, data: &[u8]) {
        match self {
            Self::Mcm(draft) => draft.fields.set_private(data),
            Self::Dcm(draft) => draft.set_private(data),
        }
    }

    /// Notes that the next message is a repeat.
    pub fn count_resend(&mut self) {
        if let Self::Dcm(draft) = self {
            draft.fields.rtns = draft.fields.rtns.saturating_add(1);
        }
    }

    /// The message as a datagram.
    pub fn encode(&self, op: Op) -> Packet {
        match self {
            Self::Mcm(draft) => draft.encode(op),
            Self::Dcm(draft) => draft.encode(op, 0),
        }
    }
}

/// Marks a REQ, in bytes that uDAPL ignores, as one whose sender would rather send it with its
/// extension. Any other message stays as it is.
pub fn mark_request(dialect: Dialect, bytes: &mut [u8]) {
    if parse(dialect, bytes).is_ok_and(|message| message.op == Op::Req)
        && let Some(place) = bytes.get_mut(mark_range(dialect))
    {
        place.copy_from_slice(&MARK);
    }
}

/// The sender of a REQ that has that mark, as the message names it.
pub fn marked_sender(dialect: Dialect, bytes: &[u8]) -> Option<Route> {
    bytes.get(mark_range(dialect)).filter(|place| **place == MARK)?;
    let message = parse(dialect, bytes).ok()?;
    // A real GUID might end as the mark does, but its daemon would not have our kind of id.
    let ours = message.from_sibling || dialect != Dialect::Mcm;
    (message.op == Op::Req && ours).then_some(message.claimed)
}

/// The end of MCM's `sys_guid`, and UCM's reserved bytes.
fn mark_range(dialect: Dialect) -> std::ops::Range<usize> {
    let start = match dialect {
        Dialect::Mcm => crate::mcm::Message::LEN - MARK.len(),
        Dialect::Scm | Dialect::Ucm => std::mem::offset_of!(crate::dcm::Header, resv),
    };
    start..start + MARK.len()
}
