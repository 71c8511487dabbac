//! The encoding of message bodies: little-endian fields in order, with no padding. A reader
//! ignores what follows the fields it knows, in a body and in each block, so both can grow.

use std::net::SocketAddr;
use std::time::Duration;

use crate::model::{
    Access, Error, ErrorCode, Opened, PathOptions, PeerInfo, QpAttributes, QpState,
};
use crate::{
    Addr, ConnectError, DeviceLimits, Dialect, Gid, Kind, LinkLayer, Outcome, Phase, PortId,
    PortInfo, Principal, PrivateData, QpAddr, Target,
};

/// The longest body of a request, a reply or an event.
pub const MAX_BODY: usize = 4096;
/// Longer text is cut.
const MAX_TEXT: usize = 1024;
/// Further GIDs are left out.
const MAX_GIDS: usize = 64;

/// What is wrong with a message or a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

pub(super) type Parsed<T> = Result<T, Malformed>;

pub(super) trait Field: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn get(input: &mut &[u8]) -> Parsed<Self>;
}

/// Appends each value in turn.
macro_rules! put {
    ($out:expr $(, $value:expr)*) => {{ $($crate::ext::wire::Field::put(&$value.clone(), $out);)* }};
}
pub(super) use put;

pub(super) fn get<T: Field>(input: &mut &[u8]) -> Parsed<T> {
    T::get(input)
}

/// A field that was added to its message later, and that the other end may not know.
pub(super) fn get_later<T: Field + Default>(input: &mut &[u8]) -> Parsed<T> {
    if input.is_empty() { Ok(T::default()) } else { get(input) }
}

fn take<'a>(input: &mut &'a [u8], len: usize) -> Parsed<&'a [u8]> {
    input.split_off(..len).ok_or(Malformed("a message ends too early"))
}

fn put_block(out: &mut Vec<u8>, bytes: &[u8]) {
    (bytes.len() as u16).put(out);
    out.extend_from_slice(bytes);
}

fn get_block<'a>(input: &mut &'a [u8]) -> Parsed<&'a [u8]> {
    let len = u16::get(input)?;
    take(input, len.into())
}

impl<const N: usize> Field for [u8; N] {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }
    fn get(input: &mut &[u8]) -> Parsed<Self> {
        Ok(take(input, N)?.try_into().expect("N bytes were taken"))
    }
}

/// A type that travels as another.
macro_rules! via {
    ($type:ty as $plain:ty, $into:expr, $from:expr) => {
        impl Field for $type {
            fn put(&self, out: &mut Vec<u8>) {
                let into: fn(&Self) -> $plain = $into;
                into(self).put(out);
            }
            fn get(input: &mut &[u8]) -> Parsed<Self> {
                let from: fn($plain) -> Self = $from;
                get(input).map(from)
            }
        }
    };
}

via!(u8 as [u8; 1], |n| [*n], u8::from_le_bytes);
via!(u16 as [u8; 2], |n| n.to_le_bytes(), u16::from_le_bytes);
via!(u32 as [u8; 4], |n| n.to_le_bytes(), u32::from_le_bytes);
via!(u64 as [u8; 8], |n| n.to_le_bytes(), u64::from_le_bytes);
via!(bool as u8, |flag| u8::from(*flag), |n| n != 0);
via!(Gid as [u8; 16], |gid| gid.0, Gid);
via!(PortId as u16, |id| id.0, PortId);
via!(Addr as [u8; Addr::LEN], Addr::to_bytes, |bytes| Addr::from_bytes(&bytes));
// A handle.
via!(Option<u32> as u32, |handle| handle.unwrap_or(0), |n| (n != 0).then_some(n));
// A NUMA node.
via!(Option<u16> as u16, |node| node.unwrap_or(u16::MAX), |n| (n != u16::MAX).then_some(n));
via!(
    Option<Duration> as u64,
    |time| time.map_or(u64::MAX, |time| time.as_micros().try_into().unwrap_or(u64::MAX)),
    |n| (n != u64::MAX).then(|| Duration::from_micros(n))
);

/// An enum that travels as a byte. An unknown number reads as `$otherwise`.
macro_rules! numbered {
    ($type:ty, $otherwise:expr, $($number:literal $variant:ident),*) => {
        impl Field for $type {
            fn put(&self, out: &mut Vec<u8>) {
                out.push(match self { $(Self::$variant => $number,)* });
            }
            fn get(input: &mut &[u8]) -> Parsed<Self> {
                match u8::get(input)? { $($number => Ok(Self::$variant),)* _ => $otherwise }
            }
        }
    };
}

numbered!(Dialect, Err(Malformed("unknown dialect")), 0 Mcm, 1 Scm, 2 Ucm);
numbered!(Kind, Err(Malformed("unknown kind of domain")),
    1 Host, 2 SameSocket, 3 CrossSocket, 4 FullOffload);
numbered!(QpState, Err(Malformed("unknown state")),
    0 Reset, 1 Init, 2 ReadyToReceive, 3 ReadyToSend, 6 Error);
numbered!(LinkLayer, Ok(Self::Tcp), 0 Tcp, 1 InfiniBand, 2 Roce);
numbered!(Outcome, Ok(Self::Broken),
    2 PeerRejected, 3 NonPeerRejected, 6 Broken, 7 TimedOut, 8 Unreachable);
numbered!(ErrorCode, Ok(Self::Invalid),
    1 Invalid, 2 NoDevice, 3 InUse, 4 Busy, 5 Limit, 6 NoResources, 7 Unsupported,
    8 UnservableMemory, 9 ShuttingDown, 10 Denied, 11 Broken, 12 Aborted);
numbered!(Phase, Ok(Self::Connecting),
    0 Resolving, 1 OpeningSocket, 2 QueryingPort, 3 Connecting, 4 SendingRequest, 5 AwaitingReply,
    6 ReadingReply, 7 ReadingPrivateData, 8 MovingToRtr, 9 MovingToRts, 10 SendingRtu,
    11 Listening, 12 Accepting, 13 ReadingRequest, 14 SendingReply, 15 AwaitingRtu);

/// A struct that travels as a block: its length, then its fields. Those after `+` were added later,
/// and those after `;` are not sent.
macro_rules! block {
    ($type:ty { $($field:ident),* $(+ $($later:ident),*)? $(; $($absent:ident),*)? }) => {
        impl Field for $type {
            fn put(&self, out: &mut Vec<u8>) {
                let mut fields = Vec::new();
                $(self.$field.put(&mut fields);)*
                $($(self.$later.put(&mut fields);)*)?
                put_block(out, &fields);
            }
            fn get(input: &mut &[u8]) -> Parsed<Self> {
                let fields = &mut get_block(input)?;
                Ok(Self { $($field: get(fields)?,)* $($($later: get_later(fields)?,)*)? $($($absent: Default::default(),)*)? })
            }
        }
    };
}

block!(ConnectError { outcome, phase, peer, cause, private });
block!(PeerInfo { dialect, addr, service, can_read, can_atomic, private, name + principal; image });
block!(Principal { uid, user, tenant; local, plain });
block!(QpAddr { gid, lid, qpn });
block!(QpAttributes { peer, access, rnr_retry, rnr_timer });
block!(PathOptions {
    ack_timer,
    ack_retry,
    rnr_timer,
    rnr_retry,
    global,
    hop_limit,
    traffic_class,
    service_level,
    pkey_index,
    mtu,
    mtu_forced
});
block!(DeviceLimits {
    node_guid,
    vendor_id,
    vendor_part_id,
    port_count,
    max_mr_size,
    max_qp,
    max_qp_wr,
    max_mr,
    max_pd,
    max_srq_wr,
    max_reads_in,
    max_reads_out,
    atomics,
    numa_node,
    firmware + in_order
});
block!(PortInfo {
    id,
    number,
    link_layer,
    active,
    mtu,
    lid,
    gid,
    stock_gid,
    mcm_qpn,
    ucm_qpn,
    device,
    gids,
    limits + host,
    host_lid
});
block!(Opened {
    max_message,
    max_send_depth,
    max_receive_depth,
    max_qps,
    max_regions,
    max_inline,
    listen,
    path,
    port + principal, max_carried
});

/// The first code is one of those up to `Broken`, which every client knows. The exact one follows.
impl Field for Error {
    fn put(&self, out: &mut Vec<u8>) {
        let general = if self.code == ErrorCode::Aborted { ErrorCode::Broken } else { self.code };
        let mut fields = Vec::new();
        put!(&mut fields, general, self.message, self.code);
        put_block(out, &fields);
    }
    fn get(input: &mut &[u8]) -> Parsed<Self> {
        let fields = &mut get_block(input)?;
        let (general, message) = (get(fields)?, get(fields)?);
        let exact = get(fields).ok().filter(|code| *code != ErrorCode::Invalid);
        Ok(Self { code: exact.unwrap_or(general), message })
    }
}

impl Field for String {
    fn put(&self, out: &mut Vec<u8>) {
        put_block(out, &self.as_bytes()[..self.floor_char_boundary(MAX_TEXT)]);
    }
    fn get(input: &mut &[u8]) -> Parsed<Self> {
        Ok(Self::from_utf8_lossy(get_block(input)?).into_owned())
    }
}

impl Field for PrivateData {
    fn put(&self, out: &mut Vec<u8>) {
        put_block(out, self);
    }
    fn get(input: &mut &[u8]) -> Parsed<Self> {
        get_block(input)?.try_into().map_err(|_| Malformed("more than 224 bytes of private data"))
    }
}

impl Field for Vec<Gid> {
    fn put(&self, out: &mut Vec<u8>) {
        put_block(out, &self.iter().take(MAX_GIDS).flat_map(|gid| gid.0).collect::<Vec<u8>>());
    }
    fn get(input: &mut &[u8]) -> Parsed<Self> {
        Ok(get_block(input)?.as_chunks().0.iter().copied().map(Gid).collect())
    }
}

impl Field for Access {
    fn put(&self, out: &mut Vec<u8>) {
        self.bits().put(out);
    }
    fn get(input: &mut &[u8]) -> Parsed<Self> {
        Self::from_bits(get(input)?).ok_or(Malformed("unknown access rights"))
    }
}

impl Field for SocketAddr {
    fn put(&self, out: &mut Vec<u8>) {
        let scope = if let Self::V6(addr) = self { addr.scope_id() } else { 0 };
        put!(out, Gid::from(self.ip()), self.port(), scope);
    }
    fn get(input: &mut &[u8]) -> Parsed<Self> {
        let mut addr = Self::new(Gid::get(input)?.ip(), get(input)?);
        let scope = get(input)?;
        if let Self::V6(addr) = &mut addr {
            addr.set_scope_id(scope);
        }
        Ok(addr)
    }
}

impl Field for Target {
    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::Ip(addr) => put!(out, 0u8, addr),
            Self::Raw(addr) => put!(out, 1u8, addr),
        }
    }
    fn get(input: &mut &[u8]) -> Parsed<Self> {
        match u8::get(input)? {
            0 => get(input).map(Self::Ip),
            1 => get(input).map(Self::Raw),
            _ => Err(Malformed("unknown kind of target")),
        }
    }
}

/// A block that may be missing, after a `bool` that says whether it is there.
trait Optional: Field {}
impl Optional for Error {}
impl Optional for Principal {}

impl<T: Optional> Field for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        if let Some(block) = self {
            block.put(out);
        }
    }
    fn get(input: &mut &[u8]) -> Parsed<Self> {
        bool::get(input)?.then(|| get(input)).transpose()
    }
}
