//! The header of every frame, and what it tells of its sender. Numbers are big-endian.

use std::fmt;

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::gateway::keys::Origin;

/// MCM and UCM read the zeros as a version that does not exist, and drop the frame.
const MAGIC: [u8; 4] = *b"\0\0mx";
/// The version of the protocol between daemons.
pub const VERSION: u8 = 2;

const ORIGIN: u8 = 0x03;
const ENCRYPTS: u8 = 0x04;

/// The fabric that a daemon serves. The numbers are part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Carrier {
    Tcp = 1,
    Verbs = 2,
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Tcp { "tcp" } else { "verbs" })
    }
}

/// What follows the header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// For each of the sender's keys, its id and the first message of a handshake.
    Hello = 1,
    /// The id of the key that was chosen, and the second message.
    Welcome = 2,
    /// A counter, and a sealed piece of a message.
    Data = 3,
    /// Nothing: the Hello is turned down, and the header shows why.
    Refusal = 4,
    /// Nothing: the sender does not know the session of a Data frame.
    Reset = 5,
    /// Nothing: the sender would take a Hello.
    Invitation = 6,
}

/// How a daemon is set up, as far as its peers must agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    pub carrier: Carrier,
    pub origin: Origin,
    /// Its `encryption` setting.
    pub encrypts: bool,
}

/// Why two daemons cannot talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Mismatch {
    Version { theirs: u8 },
    Fabric { ours: Carrier, theirs: Carrier },
    Encryption { ours: bool },
    Key { ours: Origin, theirs: Origin },
}

impl Mismatch {
    /// Says it of the daemon at `place`, with the way to mend it.
    pub fn describe(self, place: impl fmt::Display) -> String {
        match self {
            Self::Version { theirs } => format!(
                "version mismatch: the daemon at {place} speaks version {theirs} of mpxyd's \
                 protocol{} and ours speaks version {VERSION}; upgrade {}",
                if theirs == 1 { " (release 0.1.0)" } else { "" },
                if theirs < VERSION { "it" } else { "ours" },
            ),
            Self::Fabric { ours, theirs } => format!(
                "fabric mismatch: the daemon at {place} uses {theirs} and ours uses {ours}; give \
                 both the same `fabric`"
            ),
            Self::Encryption { ours } => {
                let [theirs, ours] = [!ours, ours].map(|on| if on { "on" } else { "off" });
                format!(
                    "encryption mismatch: the daemon at {place} has it {theirs} and ours has it \
                     {ours}; give both the same `encryption`"
                )
            }
            Self::Key { ours, theirs } => {
                format!("key mismatch: the daemon at {place} {}", ours.mismatch(theirs))
            }
        }
    }
}

impl Profile {
    /// How `theirs` differs, other than by the keys themselves.
    pub fn difference(self, theirs: Self) -> Option<Mismatch> {
        // Only streams that are opened with a `key_file` are ever encrypted.
        let matters =
            self.carrier == Carrier::Tcp && [self.origin, theirs.origin] == [Origin::File; 2];
        if self.carrier != theirs.carrier {
            Some(Mismatch::Fabric { ours: self.carrier, theirs: theirs.carrier })
        } else if matters && self.encrypts != theirs.encrypts {
            Some(Mismatch::Encryption { ours: self.encrypts })
        } else {
            None
        }
    }

    /// Why we and a daemon with this profile failed to agree.
    pub fn mismatch(self, theirs: Self) -> Mismatch {
        self.difference(theirs)
            .unwrap_or(Mismatch::Key { ours: self.origin, theirs: theirs.origin })
    }
}

/// The start of a frame. Every version keeps this layout, and the numbers of Hello and Refusal, so
/// that any two can tell each other that they differ.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    magic: [u8; 4],
    pub version: u8,
    kind: u8,
    carrier: u8,
    flags: u8,
    /// The sender's number for the session.
    pub from: U32,
    /// The receiver's, or 0.
    pub to: U32,
}

impl Header {
    pub const LEN: usize = size_of::<Self>();

    pub fn new(kind: Kind, profile: Profile, from: u32, to: u32) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION,
            kind: kind as u8,
            carrier: profile.carrier as u8,
            flags: profile.origin as u8 | if profile.encrypts { ENCRYPTS } else { 0 },
            from: from.into(),
            to: to.into(),
        }
    }

    /// Splits the header off a frame of any version.
    pub fn parse(frame: &[u8]) -> Option<(Self, &[u8])> {
        Self::read_from_prefix(frame).ok().filter(|(header, _)| header.magic == MAGIC)
    }

    pub fn kind(&self) -> Option<Kind> {
        use Kind::*;
        [Hello, Welcome, Data, Refusal, Reset, Invitation]
            .into_iter()
            .find(|kind| *kind as u8 == self.kind)
    }

    pub fn profile(&self) -> Option<Profile> {
        let carriers = [Carrier::Tcp, Carrier::Verbs];
        Some(Profile {
            carrier: carriers.into_iter().find(|carrier| *carrier as u8 == self.carrier)?,
            origin: Origin::from_wire(self.flags & ORIGIN)?,
            encrypts: self.flags & ENCRYPTS != 0,
        })
    }
}
