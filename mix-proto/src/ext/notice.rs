//! Records of the notice ring: completions, replies and events, in the order of their causes.

use zerocopy::IntoBytes;

use super::record::{DATAGRAM, decode_datagram, first_word, pair, split_first};
use super::wire::{Malformed, Parsed, get, put};
use crate::model::{
    Completion, CompletionFlags, Datagram, Error, Event, MAX_CARRIED, MAX_DATAGRAM, Opcode, Opened,
    Reply, Status,
};

/// The longest record of the notice ring.
pub const MAX_NOTICE_WORDS: usize = notice_words(MAX_CARRIED);
const _: () = assert!(MAX_CARRIED >= super::MAX_BODY && MAX_CARRIED >= MAX_DATAGRAM);

/// The longest record of a delivery or a datagram of `bytes`.
pub const fn notice_words(bytes: usize) -> usize {
    6 + bytes.div_ceil(8)
}

const COMPLETION: u8 = 1;
const REPLY: u8 = 2;
const EVENT: u8 = 3;
const DELIVERY: u8 = 4;

/// The record of a completion, and its length: it has the last word only if it has flags.
#[inline]
pub fn encode_completion(completion: &Completion) -> ([u64; 5], usize) {
    let &Completion { id, value, qp, len, opcode, status, flags } = completion;
    let words = 4 + usize::from(!flags.is_empty());
    let first = first_word(words, COMPLETION, opcode as u8, qp);
    ([first, id, value, pair(len, status.0.into()), flags.bits().into()], words)
}

/// Writes the record of a completion that brings its message. Returns its length, and where the
/// caller is to put that message.
#[inline]
pub fn encode_delivery<'a>(
    completion: &Completion,
    window: u64,
    out: &'a mut [u64],
) -> (usize, &'a mut [u8]) {
    let len = completion.len as usize;
    let words = notice_words(len);
    out[words - 1] = 0;
    out[..5].copy_from_slice(&encode_completion(completion).0);
    out[0] = first_word(words, DELIVERY, completion.opcode as u8, completion.qp);
    out[5] = window;
    (words, &mut out[6..].as_mut_bytes()[..len])
}

/// A record whose flags say which message it is, and whose argument counts the body's bytes.
macro_rules! message {
    ($kind:expr, $which:literal $(, $field:expr)*) => {{
        let body = &mut Vec::<u8>::new();
        put!(body $(, $field)*);
        frame($kind, $which, body)
    }};
}

fn frame(kind: u8, which: u8, body: &[u8]) -> Vec<u64> {
    let mut record = vec![0; 1 + body.len().div_ceil(8)];
    record[0] = first_word(record.len(), kind, which, body.len() as u32);
    record[1..].as_mut_bytes()[..body.len()].copy_from_slice(body);
    record
}

/// The record of the answer to a request.
pub fn encode_reply(reply: &Result<Reply, Error>) -> Vec<u64> {
    match reply {
        Err(error) => message!(REPLY, 0, error),
        Ok(Reply::Done) => message!(REPLY, 1),
        Ok(Reply::Opened(opened)) => message!(REPLY, 2, Opened::clone(opened)),
        Ok(Reply::Handle(handle)) => message!(REPLY, 3, handle),
        Ok(Reply::Numbered { handle, number }) => message!(REPLY, 3, handle, number),
        Ok(Reply::Region { region, key }) => message!(REPLY, 4, region, key),
    }
}

/// The record of an event.
pub fn encode_event(event: &Event) -> Vec<u64> {
    match event {
        Event::Request { listener, request, peer } => message!(EVENT, 1, listener, request, peer),
        Event::Established { qp, peer } => message!(EVENT, 2, qp, peer),
        Event::Failed { qp, error, .. } => message!(EVENT, 3, qp, error),
        Event::Disconnected { qp, error } => message!(EVENT, 4, qp, error),
        Event::Port { active } => message!(EVENT, 5, active),
        Event::Closing(error) => message!(EVENT, 6, error),
        Event::Draining => message!(EVENT, 8),
        Event::Replied { qp, peer } => message!(EVENT, 7, qp, peer),
    }
}

/// A record of the notice ring.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Notice<'a> {
    Datagram(Datagram<'a>),
    Completion(Completion),
    /// Store `bytes` at the address `window`, as for a copy job. The receive has then completed.
    Delivery {
        completion: Completion,
        window: u64,
        bytes: &'a [u8],
    },
    Reply(Result<Reply, Error>),
    Event(Box<Event>),
    /// One of a later version, to be skipped.
    Unknown,
}

impl<'a> Notice<'a> {
    /// Reads a private copy of one whole record.
    #[inline]
    pub fn decode(record: &'a [u64]) -> Parsed<Self> {
        const SHORT: Malformed = Malformed("a notice is too short");
        let (first, rest) = record.split_first().ok_or(SHORT)?;
        match (split_first(*first), rest) {
            ((kind @ (COMPLETION | DELIVERY), number, qp), &[id, value, both, ref more @ ..]) => {
                let flags =
                    CompletionFlags::from_bits_truncate(more.first().map_or(0, |w| *w as u8));
                let (len, status) = (both as u32, Status((both >> 32) as u8));
                let opcode = opcode(number)?;
                let completion = Completion { id, value, qp, len, opcode, status, flags };
                match more {
                    _ if kind == COMPLETION => Ok(Self::Completion(completion)),
                    &[_, window, ref data @ ..] => {
                        let bytes = data.as_bytes().get(..len as usize).ok_or(SHORT)?;
                        Ok(Self::Delivery { completion, window, bytes })
                    }
                    _ => Err(SHORT),
                }
            }
            ((COMPLETION | DELIVERY, ..), _) => Err(SHORT),
            ((DATAGRAM, ..), _) => decode_datagram(record).map(Self::Datagram),
            ((kind @ (REPLY | EVENT), which, len), _) => {
                let body = &mut rest.as_bytes().get(..len as usize).ok_or(SHORT)?;
                if kind == REPLY { reply(which, body).map(Self::Reply) } else { event(which, body) }
            }
            _ => Ok(Self::Unknown),
        }
    }
}

#[inline]
fn opcode(number: u8) -> Parsed<Opcode> {
    use Opcode::{CompareSwap, FetchAdd, Read, Receive, ReceiveImm, Send, Write, WriteImm};
    let all = [Send, Write, Read, CompareSwap, FetchAdd, WriteImm, Receive, ReceiveImm];
    all.into_iter().find(|opcode| *opcode as u8 == number).ok_or(Malformed("unknown opcode"))
}

fn reply(which: u8, b: &mut &[u8]) -> Parsed<Result<Reply, Error>> {
    Ok(match which {
        0 => Err(get(b)?),
        1 => Ok(Reply::Done),
        2 => Ok(Reply::Opened(Box::new(get(b)?))),
        3 if b.len() >= 8 => Ok(Reply::Numbered { handle: get(b)?, number: get(b)? }),
        3 => Ok(Reply::Handle(get(b)?)),
        4 => Ok(Reply::Region { region: get(b)?, key: get(b)? }),
        _ => return Err(Malformed("unknown kind of reply")),
    })
}

fn event(which: u8, b: &mut &[u8]) -> Parsed<Notice<'static>> {
    Ok(Notice::Event(Box::new(match which {
        1 => Event::Request { listener: get(b)?, request: get(b)?, peer: get(b)? },
        2 => Event::Established { qp: get(b)?, peer: get(b)? },
        3 => Event::Failed { qp: get(b)?, error: get(b)?, image: None },
        4 => Event::Disconnected { qp: get(b)?, error: get(b)? },
        5 => Event::Port { active: get(b)? },
        6 => Event::Closing(get(b)?),
        7 => Event::Replied { qp: get(b)?, peer: get(b)? },
        8 => Event::Draining,
        _ => return Ok(Notice::Unknown),
    })))
}
