//! The first bytes in each direction, and the layout of the shared area that they announce.

use super::wire::{Field, Malformed, Parsed, get, put};
use crate::model::Error;

/// The newest version of the local link. Both ends use the lower of their two.
pub const VERSION: u16 = 1;

const MAGIC: [u8; 4] = *b"MPXY";

/// What a newcomer wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The extension: requests of [`super::encode_request`] and shared rings.
    Rings = 1,
    /// MIX as the original daemon speaks it.
    Plain = 2,
    /// The administrator's line protocol. It gets no [`Welcome`] unless it is refused.
    Admin = 3,
}

/// What a newcomer sends first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The newest version that it speaks.
    pub version: u16,
    /// What it wants.
    pub role: Role,
    /// What it calls itself; cut to 48 bytes. Untrusted text.
    pub name: String,
}

impl Hello {
    /// Size on the wire, in every version.
    pub const LEN: usize = 64;
    const NAME: usize = 16;

    /// The wire form.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[4..6].copy_from_slice(&self.version.to_le_bytes());
        bytes[6] = self.role as u8;
        let len = self.name.floor_char_boundary(Self::LEN - Self::NAME);
        bytes[Self::NAME..][..len].copy_from_slice(&self.name.as_bytes()[..len]);
        bytes
    }

    /// Reads the wire form.
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Parsed<Self> {
        let version = u16::from_le_bytes([bytes[4], bytes[5]]);
        if bytes[..4] != MAGIC || version == 0 {
            return Err(Malformed("it does not begin with mpxyd's Hello"));
        }
        let mut roles = [Role::Rings, Role::Plain, Role::Admin].into_iter();
        let role = roles.find(|role| *role as u8 == bytes[6]);
        let role = role.ok_or(Malformed("its Hello names an unknown role"))?;
        let name = bytes[Self::NAME..].split(|byte| *byte == 0).next().unwrap_or_default();
        Ok(Self { version, role, name: String::from_utf8_lossy(name).into_owned() })
    }
}

/// Bytes of a memfd.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
}

impl Field for Extent {
    fn put(&self, out: &mut Vec<u8>) {
        put!(out, self.offset, self.len);
    }
    fn get(input: &mut &[u8]) -> Parsed<Self> {
        Ok(Self { offset: get(input)?, len: get(input)? })
    }
}

/// The first page of the shared area. Its words are 128 bytes apart, so no two share a cache line.
pub mod control {
    /// Bytes in it.
    pub const LEN: u64 = 4096;
    /// The ring of work, from the client.
    pub const SUBMISSIONS: usize = 0;
    /// The ring of completions, events and replies, from the daemon.
    pub const NOTICES: usize = 1;
    /// The ring of copy jobs, from the daemon.
    pub const JOBS: usize = 2;
    /// The ring of their results, from the client.
    pub const RESULTS: usize = 3;
    /// Set while the daemon wants a byte on `tx`.
    pub const DAEMON_ASLEEP: u64 = 1024;
    /// Set while a client thread wants a byte on `ev`.
    pub const WAITER_ASLEEP: u64 = 1152;
    /// Set while the client's copy thread wants a byte on `tx`.
    pub const COPIER_ASLEEP: u64 = 1280;

    /// Where a ring's producer counts the words that it has written.
    pub const fn tail(ring: usize) -> u64 {
        256 * ring as u64
    }

    /// Where a ring's consumer counts the words that it has read.
    pub const fn head(ring: usize) -> u64 {
        tail(ring) + 128
    }
}

/// Where things are in the shared area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The rings, numbered as in [`control`]. Their lengths are powers of two.
    pub rings: [Extent; 4],
    /// Staging, which follows them.
    pub staging: Extent,
}

impl Layout {
    /// The layout that this daemon offers. Only pages that have been used take memory.
    pub fn new(staging: u64) -> Self {
        let mut end = control::LEN;
        let rings = [128 << 10, 128 << 10, 16 << 10, 8 << 10].map(|len| {
            end += len;
            Extent { offset: end - len, len }
        });
        // On a huge page's boundary. The gap before it takes no memory.
        let offset = end.next_multiple_of(2 << 20);
        Self { rings, staging: Extent { offset, len: staging.next_multiple_of(64 << 10) } }
    }

    fn check(self) -> Parsed<Self> {
        let fits = |ring: &Extent| {
            ring.len.is_power_of_two()
                && ring.len >= control::LEN
                && ring.offset.is_multiple_of(8)
                && ring.offset >= control::LEN
                && ring.offset.saturating_add(ring.len) <= self.staging.offset
        };
        self.rings.iter().all(fits).then_some(self).ok_or(Malformed("impossible ring layout"))
    }
}

/// The daemon's answer. With a layout come three descriptors: the shared area, `ev` and `tx`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Welcome {
    /// The version in force.
    pub version: u16,
    /// The shared area, or why the newcomer is refused.
    pub answer: Result<Layout, Error>,
}

impl Welcome {
    /// Bytes before the body.
    pub const HEADER_LEN: usize = 12;

    /// The wire form.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (mut bytes, mut body) = (Vec::new(), Vec::new());
        match &self.answer {
            Ok(Layout { rings: [a, b, c, d], staging }) => put!(&mut body, a, b, c, d, staging),
            Err(error) => error.put(&mut body),
        }
        put!(&mut bytes, MAGIC, self.version, u16::from(self.answer.is_err()), body.len() as u32);
        bytes.extend(body);
        bytes
    }

    /// The length of the body after this header.
    pub fn body_len(header: &[u8; Self::HEADER_LEN]) -> Parsed<usize> {
        let len = u32::get(&mut &header[8..])? as usize;
        let sound = header[..4] == MAGIC && len <= super::MAX_BODY;
        sound.then_some(len).ok_or(Malformed("it does not answer as mpxyd does"))
    }

    /// Reads the wire form.
    pub fn from_bytes(header: &[u8; Self::HEADER_LEN], mut body: &[u8]) -> Parsed<Self> {
        let (header, body) = (&mut &header[4..], &mut body);
        let version = get(header)?;
        if u16::get(header)? != 0 {
            return Ok(Self { version, answer: Err(get(body)?) });
        }
        let rings = [get(body)?, get(body)?, get(body)?, get(body)?];
        Ok(Self { version, answer: Ok(Layout { rings, staging: get(body)? }.check()?) })
    }
}
