//! What the engines work with: the worker's state, and their client's.

use mix_proto::model::CopyKind;

use crate::carried::LongBuffer;
use crate::channel::Channel;
use crate::env::{Env, ObjectId, Platform};
use crate::fair_share::TenantId;
use crate::memory::Memory;
use crate::regions::{RegionTable, Span};
use crate::settings::Identity;
use crate::srq::SharedQueues;
use crate::staging::{Lease, Staging};

/// What all queue pairs of a client share.
pub struct ClientResources<P: Platform> {
    pub slot: usize,
    pub identity: Identity,
    pub channel: Channel<P::Link>,
    /// It speaks plain MIX: it takes part in handshakes, and states no access rights.
    pub plain: bool,
    /// It stores small messages itself, out of their completions.
    pub takes_deliveries: bool,
    pub tenant: TenantId,
    /// A rate applies to it, or another tenant is present. Looked up once a turn.
    pub paced: bool,
    pub regions: RegionTable<P::Memory>,
    pub srqs: SharedQueues,
    pub long_buffer: LongBuffer,
    pub staging: Staging<P::Memory>,
    /// It has yet to finish copies that an earlier process gave it, so its staging is not ours.
    pub settling: bool,
    /// Its connections, in any state.
    pub connections: u32,
}

/// Names a copy: the queue pair, the engine, and the fragment's number there.
#[derive(Clone, Copy, Debug)]
pub struct CopyToken {
    pub qp: u32,
    pub inbound: bool,
    pub fragment: u32,
}

impl CopyToken {
    /// The direction takes one bit of the number, which is ample for what can be in flight.
    const FRAGMENT_MASK: u32 = u32::MAX >> 1;

    pub fn pack(self) -> u64 {
        u64::from(self.qp) << 32 | u64::from(self.fragment << 1 | u32::from(self.inbound))
    }

    pub fn unpack(token: u64) -> Self {
        Self { qp: (token >> 32) as u32, inbound: token & 1 == 1, fragment: token as u32 >> 1 }
    }

    /// The fragment's index in a queue whose front has the number `front`.
    pub fn index(self, front: u32) -> usize {
        (self.fragment.wrapping_sub(front) & Self::FRAGMENT_MASK) as usize
    }
}

/// Both, for one call.
pub struct Context<'a, P: Platform> {
    pub env: &'a mut Env<P>,
    pub client: &'a mut ClientResources<P>,
}

impl<P: Platform> Context<'_, P> {
    /// The worker's name for one of this client's handles.
    pub fn object(&self, handle: u32) -> ObjectId {
        ObjectId { slot: self.client.slot, handle }
    }

    /// Whether an upgrade keeps this client's connections without a transport.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.env.held || self.client.settling
    }

    /// Moves a span's bytes to or from the start of `lease`. Shared memory is done at once; for
    /// ordinary memory, this starts a copy and returns true.
    pub fn transfer(&mut self, kind: CopyKind, span: Span, lease: Lease, token: CopyToken) -> bool {
        let ClientResources { channel, regions, staging, .. } = &mut *self.client;
        channel.counters.bytes_staged += u64::from(span.len);
        let Some((memory, offset)) = regions.memory(span) else {
            staging.copy(&mut *channel.link, token.pack(), kind, (span.at, span.len), lease);
            return true;
        };
        let (staged, len) = (staging.memory(lease), span.len as usize);
        match kind {
            CopyKind::Fetch => staged.place_from(lease.offset, memory, offset, len),
            CopyKind::Place | CopyKind::PlaceLast => {
                memory.place_from(offset, staged, lease.offset, len);
            }
            CopyKind::Atomic(atomic) => {
                staged.place(lease.offset, &memory.atomic(offset, atomic).to_ne_bytes());
            }
        }
        false
    }
}
