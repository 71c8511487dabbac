//! What the library does for a datagram queue pair in place of an adapter. The daemon only carries
//! whole messages.

use std::collections::VecDeque;

use mix_proto::model::{Completion, CompletionFlags, Datagram, Opcode, Segments, Status};
use mix_proto::{Gid, QpAddr};

use super::region::RegionTable;

/// Bytes at the start of a datagram's receive that hold its header, and count in its length.
pub const DATAGRAM_HEADER: usize = 40;

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    /// The queue pair's number, and its daemon: by GID or, where that is zero, by LID.
    pub peer: QpAddr,
    /// The Q_Key that it expects. With the top bit set, the sender's own is used, as in verbs.
    pub qkey: u32,
}

/// The key and the memory of each receive that the library holds, oldest first.
pub(super) type Waiting = VecDeque<(u32, Segments)>;

#[derive(Default)]
pub(super) struct Datagrams {
    pub qkey: u32,
    pub waiting: Waiting,
}

impl Datagrams {
    pub fn qkey_for(&self, to: &Destination) -> u32 {
        if to.qkey >> 31 == 0 { to.qkey } else { self.qkey }
    }

    /// Stores a datagram in the oldest receive, of the `shared` ones if there are such. Its key is
    /// the completion's id. It is dropped if there is none, or if its Q_Key is not ours.
    pub fn land(
        &mut self,
        shared: Option<&mut Waiting>,
        datagram: &Datagram<'_>,
        regions: &RegionTable,
        domain: u32,
        our_gid: Gid,
    ) -> Option<Completion> {
        if datagram.qkey != self.qkey {
            return None;
        }
        let (key, segments) = shared.unwrap_or(&mut self.waiting).pop_front()?;
        let status =
            regions.scatter(domain, &segments, [&header(datagram, our_gid), datagram.bytes]);
        let mut flags = CompletionFlags::empty();
        let mut done = Completion {
            id: key.into(),
            value: 0,
            qp: datagram.qp,
            len: 0,
            opcode: Opcode::Receive,
            status,
            flags,
        };
        if status == Status::SUCCESS {
            flags.set(CompletionFlags::SOLICITED, datagram.solicited);
            flags.set(CompletionFlags::IMMEDIATE, datagram.immediate.is_some());
            done.flags = flags;
            done.value = datagram.immediate.map_or(0, u32::from_le_bytes).into();
            done.len = (DATAGRAM_HEADER + datagram.bytes.len()) as u32;
        }
        Some(done)
    }
}

/// The IPv6 header of RoCE v2, also between IPv4 addresses: UCX drops the other form.
fn header(datagram: &Datagram<'_>, to: Gid) -> [u8; DATAGRAM_HEADER] {
    /// UDP, the base and datagram transport headers, and the checksum.
    const OVERHEAD: usize = 8 + 12 + 8 + 4;
    let immediate = datagram.immediate.map_or(0, |bytes| bytes.len());
    let payload = (OVERHEAD + immediate + datagram.bytes.len().next_multiple_of(4)) as u16;
    let mut header = [0; DATAGRAM_HEADER];
    header[0] = 6 << 4;
    header[4..6].copy_from_slice(&payload.to_be_bytes());
    (header[6], header[7]) = (libc::IPPROTO_UDP as u8, u8::MAX);
    header[8..24].copy_from_slice(&datagram.peer.gid.0);
    header[24..].copy_from_slice(&to.0);
    header
}
