//! Requests on the op stream: a MIX 5 header with an op from 64 up and the body's length.

use super::Extent;
use super::wire::{Field, MAX_BODY, Malformed, Parsed, get, get_later, put};
use crate::model::{Backing, Error, ErrorCode, KeyChoice, Request};

/// The most pieces in one shared region.
pub const MAX_PIECES: usize = 250;

/// A request whose shared memory is still a list of extents, one for each descriptor sent with it.
pub type WireRequest = Request<Vec<Extent>>;

const MIX_VERSION: u8 = 5;
const FLAG_REQUEST: u8 = 1;

const OPEN: u8 = 64;
const QUERY: u8 = 65;
const CREATE_DOMAIN: u8 = 66;
const DESTROY_DOMAIN: u8 = 67;
const REGISTER_WINDOW: u8 = 68;
const REGISTER_SHARED: u8 = 69;
const DEREGISTER: u8 = 70;
const CREATE_SRQ: u8 = 71;
const DESTROY_SRQ: u8 = 72;
const CREATE_QP: u8 = 73;
const DESTROY_QP: u8 = 74;
const LISTEN: u8 = 75;
const UNLISTEN: u8 = 76;
const CONNECT: u8 = 77;
const ACCEPT: u8 = 78;
const REJECT: u8 = 79;
const DISCONNECT: u8 = 80;
const CREATE_DATAGRAM_QP: u8 = 81;
const MODIFY_QP: u8 = 82;
const CREATE_ID: u8 = 83;
const LISTEN_FOR_IDS: u8 = 84;
const READY: u8 = 85;
const TAKE_DELIVERIES: u8 = 86;
const CREATE_VERBS_SRQ: u8 = 87;
const RELAX_ORDER: u8 = 88;

/// What comes before a request's body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Which request it is.
    pub op: u8,
    /// Bytes in the body.
    pub len: usize,
}

impl Header {
    /// Size on the wire.
    pub const LEN: usize = 8;

    /// Reads the wire form. After an error the stream is out of step.
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Parsed<Self> {
        let header = Self { op: bytes[1], len: u32::get(&mut &bytes[4..])? as usize };
        if bytes[0] != MIX_VERSION || header.op < OPEN || bytes[2] != FLAG_REQUEST {
            return Err(Malformed("a message on the op stream is not an extension request"));
        }
        (header.len <= MAX_BODY).then_some(header).ok_or(Malformed("a request is too long"))
    }
}

/// The header and body of `request`; `None` for one that only plain MIX has.
pub fn encode_request(request: &WireRequest) -> Option<Vec<u8>> {
    let mut bytes = vec![MIX_VERSION, 0, FLAG_REQUEST, 0, 0, 0, 0, 0];
    macro_rules! body {
        ($op:expr $(, $field:expr)*) => {{ put!(&mut bytes $(, $field)*); $op }};
    }
    let op = match request {
        Request::Open { device, port, path, plain: false } => body!(OPEN, port, device, path),
        Request::Query => QUERY,
        Request::CreateDomain { kind } => body!(CREATE_DOMAIN, kind),
        Request::DestroyDomain { domain } => body!(DESTROY_DOMAIN, domain),
        Request::Register { domain, addr, len, access, backing, key: KeyChoice::Daemon } => {
            put!(&mut bytes, domain, access, addr, len);
            match backing {
                Backing::Window(window) => body!(REGISTER_WINDOW, window),
                Backing::Shared { memory, offset } => {
                    put!(&mut bytes, offset, memory.len() as u32);
                    memory.iter().for_each(|piece| piece.put(&mut bytes));
                    REGISTER_SHARED
                }
            }
        }
        Request::Deregister { region, force } => body!(DEREGISTER, region, force),
        Request::RelaxOrder { region } => body!(RELAX_ORDER, region),
        Request::TakeDeliveries => TAKE_DELIVERIES,
        Request::CreateSrq { domain, depth } => body!(CREATE_SRQ, domain, depth),
        Request::CreateVerbsSrq { domain, depth } => body!(CREATE_VERBS_SRQ, domain, depth),
        Request::DestroySrq { srq } => body!(DESTROY_SRQ, srq),
        Request::CreateQp { domain, send_depth, receive_depth, srq, card_qp: None } => {
            body!(CREATE_QP, domain, send_depth, receive_depth, srq)
        }
        Request::DestroyQp { qp } => body!(DESTROY_QP, qp),
        Request::Listen { dialect, service, backlog, domain } => {
            body!(LISTEN, domain, backlog, service, dialect)
        }
        Request::Unlisten { listener } => body!(UNLISTEN, listener),
        Request::Connect { qp, dialect, target, service, private, timeout } => {
            body!(CONNECT, qp, service, dialect, timeout, target, private)
        }
        Request::Accept { request, qp, private, card_qp: None } => {
            body!(ACCEPT, request, qp, private)
        }
        Request::Reject { request, user, private } => body!(REJECT, request, user, private),
        Request::Disconnect { qp, abrupt } => body!(DISCONNECT, qp, abrupt),
        Request::CreateDatagramQp => CREATE_DATAGRAM_QP,
        Request::ModifyQp { qp, state, attributes } => body!(MODIFY_QP, qp, state, attributes),
        Request::CreateId => CREATE_ID,
        Request::ListenForIds { service, backlog } => body!(LISTEN_FOR_IDS, backlog, service),
        Request::Ready { qp } => body!(READY, qp),
        _ => return None,
    };
    let len = (bytes.len() - Header::LEN) as u32;
    bytes[1] = op;
    bytes[4..8].copy_from_slice(&len.to_le_bytes());
    Some(bytes)
}

/// Reads a body. An error is the answer to give; the stream stays in step.
pub fn decode_request(op: u8, mut body: &[u8]) -> Result<WireRequest, Error> {
    match decode_body(op, &mut body) {
        Ok(Some(request)) => Ok(request),
        Ok(None) => Err(Error::new(
            ErrorCode::Unsupported,
            format!("this daemon does not know request {op}: it is older than the client"),
        )),
        Err(why) => Err(Error::new(ErrorCode::Invalid, format!("bad request {op}: {why}"))),
    }
}

fn decode_body(op: u8, b: &mut &[u8]) -> Parsed<Option<WireRequest>> {
    macro_rules! fields {
        ($variant:ident $($field:ident)* $(, $other:ident: $value:expr)*) => {
            Request::$variant { $($field: get(b)?,)* $($other: $value,)* }
        };
    }
    Ok(Some(match op {
        OPEN => fields!(Open port device path, plain: false),
        QUERY => Request::Query,
        CREATE_DOMAIN => fields!(CreateDomain kind),
        DESTROY_DOMAIN => fields!(DestroyDomain domain),
        REGISTER_WINDOW | REGISTER_SHARED => {
            fields!(Register domain access addr len, backing: backing(op, b)?, key: KeyChoice::Daemon)
        }
        DEREGISTER => fields!(Deregister region, force: get_later(b)?),
        RELAX_ORDER => fields!(RelaxOrder region),
        TAKE_DELIVERIES => Request::TakeDeliveries,
        CREATE_SRQ => fields!(CreateSrq domain depth),
        CREATE_VERBS_SRQ => fields!(CreateVerbsSrq domain depth),
        DESTROY_SRQ => fields!(DestroySrq srq),
        CREATE_QP => fields!(CreateQp domain send_depth receive_depth srq, card_qp: None),
        DESTROY_QP => fields!(DestroyQp qp),
        LISTEN => fields!(Listen domain backlog service dialect),
        UNLISTEN => fields!(Unlisten listener),
        CONNECT => fields!(Connect qp service dialect timeout target private),
        ACCEPT => fields!(Accept request qp private, card_qp: None),
        REJECT => fields!(Reject request user private),
        DISCONNECT => fields!(Disconnect qp abrupt),
        CREATE_DATAGRAM_QP => Request::CreateDatagramQp,
        MODIFY_QP => fields!(ModifyQp qp state attributes),
        CREATE_ID => Request::CreateId,
        LISTEN_FOR_IDS => fields!(ListenForIds backlog service),
        READY => fields!(Ready qp),
        _ => return Ok(None),
    }))
}

fn backing(op: u8, body: &mut &[u8]) -> Parsed<Backing<Vec<Extent>>> {
    let offset = get(body)?;
    if op == REGISTER_WINDOW {
        return Ok(Backing::Window(offset));
    }
    let count = u32::get(body)? as usize;
    if !(1..=MAX_PIECES).contains(&count) {
        return Err(Malformed("a shared region has 1 to 250 pieces"));
    }
    Ok(Backing::Shared { memory: (0..count).map(|_| get(body)).collect::<Parsed<_>>()?, offset })
}
