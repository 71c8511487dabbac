//! What a bench client asks of its target, in the private data of their handshake.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use mix_client::{Landing, Opened, Remote};
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::tools::endpoint::Memory;

/// Names the protocol and its version.
const MAGIC: [u8; 8] = *b"mpxybch1";
/// The most memory that one client may ask of a target.
const MAX_BYTES: usize = 2 << 30;

/// An operation to measure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Op {
    /// RDMA write
    #[default]
    Write,
    /// Send and receive
    Send,
    /// RDMA read
    Read,
    /// Atomic fetch-and-add
    FetchAdd,
}

/// How the operations follow each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pace {
    /// As many at once as there are slots.
    Stream,
    /// One at a time.
    PingPong,
    /// None at all.
    Idle,
}

/// The work on one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// The operation.
    pub op: Op,
    /// Its pace.
    pub pace: Pace,
    /// The memory at both ends.
    pub memory: Memory,
    /// Whether both domains are staged.
    pub staged: bool,
    /// Bytes in a message.
    pub size: usize,
    /// Messages in flight; a power of two.
    pub slots: usize,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WirePlan {
    magic: [u8; 8],
    op: u8,
    pace: u8,
    ordinary: u8,
    staged: u8,
    size: U32,
    slots: U32,
    key: U32,
    addr: U64,
}

impl Plan {
    /// The landing at both ends.
    pub fn landing(&self) -> Landing {
        if self.staged { Landing::Staged } else { Landing::Direct }
    }

    /// The depth of each queue: the slots, and a check beside them.
    pub fn depth(&self) -> u32 {
        self.slots as u32 + 2
    }

    /// The same with no more slots than the daemon's queues hold.
    pub fn fitted(self, daemon: &Opened) -> Self {
        let room = daemon.max_send_depth.min(daemon.max_receive_depth).saturating_sub(2).max(1);
        Self { slots: self.slots.min(1 << room.ilog2()), ..self }
    }

    /// Refuses what cannot be done through `daemon`.
    pub fn check(&self, daemon: &Opened) -> Result<()> {
        let longest = daemon.max_message as usize;
        ensure!(
            self.size <= longest,
            "--size is over the daemon's longest message, {longest} bytes"
        );
        ensure!(self.size * self.slots <= MAX_BYTES, "size times depth is over 2 GiB");
        ensure!(*self == self.fitted(daemon), "the depth is more than the daemon allows");
        Ok(())
    }

    /// The private data of a request or a reply, with the place that the peer may use.
    pub fn encode(&self, place: Remote) -> Vec<u8> {
        let wire = WirePlan {
            magic: MAGIC,
            op: self.op as u8,
            pace: self.pace as u8,
            ordinary: (self.memory == Memory::Ordinary).into(),
            staged: self.staged.into(),
            size: (self.size as u32).into(),
            slots: (self.slots as u32).into(),
            key: place.key.into(),
            addr: place.addr.into(),
        };
        wire.as_bytes().to_vec()
    }

    /// `None` if the peer is something else.
    pub fn decode(private: &[u8]) -> Option<(Self, Remote)> {
        let (wire, _) = WirePlan::read_from_prefix(private).ok()?;
        let plan = Self {
            op: *Op::value_variants().get(usize::from(wire.op))?,
            pace: *[Pace::Stream, Pace::PingPong, Pace::Idle].get(usize::from(wire.pace))?,
            memory: if wire.ordinary == 0 { Memory::Shared } else { Memory::Ordinary },
            staged: wire.staged != 0,
            size: wire.size.get() as usize,
            slots: wire.slots.get() as usize,
        };
        let sound = wire.magic == MAGIC && plan.size > 0 && plan.slots.is_power_of_two();
        sound.then_some((plan, Remote { addr: wire.addr.get(), key: wire.key.get() }))
    }
}
