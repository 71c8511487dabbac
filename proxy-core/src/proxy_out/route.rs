//! The way to the peer, and how each fragment of a request takes it.

use mcm_proto::ring::{PeerRing, WR_INLINE, WR_STRIDE};
use mix_proto::model::{MAX_INLINE, Op, SHORT_MESSAGE};

use crate::fabric::MAX_SGES;
use crate::regions::parts;
use crate::send_queue::WorkRequest;

#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The peer's WR ring; `None` where its data lands directly.
    pub ring: Option<PeerRing>,
    /// The number of slots in our WC ring, less one.
    pub wc_end: u16,
    /// The peer is one of ours.
    pub extended: bool,
    /// It has an eager buffer behind its ring.
    pub eager: bool,
    /// We have a mailbox there.
    pub mailbox: bool,
    pub can_read: bool,
    pub can_atomic: bool,
    pub can_send_imm: bool,
}

/// How a fragment's data travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// In the verb itself, to a peer whose data lands directly.
    Verb,
    /// Inside the WR entry, if there is any data.
    Inline,
    /// Written to the peer's eager buffer, ahead of the entry.
    Eager,
    /// The peer's proxy-in reads or writes our memory.
    ByPeer,
}

/// A request's next fragment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub len: u32,
    pub transfer: Transfer,
    /// It passes through staging.
    pub staged: bool,
    /// It may not be shortened.
    pub whole: bool,
}

/// What a plan depends on, apart from the route and the request.
pub struct Conditions {
    pub segment_size: u32,
    pub stream_segment_size: u32,
    /// Windows on shared memory cost next to nothing.
    pub cheap_windows: bool,
    /// The request may be fragmented to keep a pace.
    pub paced: bool,
    /// The most that the peer's eager buffer takes now.
    pub eager_room: u32,
    /// Several fragments are in flight, so a round trip is hidden and a copy is not.
    pub streaming: bool,
    /// Other requests are outstanding too.
    pub backlog: bool,
}

impl Route {
    /// Why this peer cannot be asked for `op`.
    #[inline]
    pub fn refusal(&self, op: Op) -> Option<&'static str> {
        match op {
            Op::Read(_) if !self.can_read => Some("the peer does not serve RDMA reads"),
            Op::Atomic(..) if !self.can_atomic => Some("the peer does not serve atomics"),
            Op::SendImm(_) if !self.can_send_imm => {
                Some("the peer does not serve sends with immediate")
            }
            _ => None,
        }
    }

    /// Plans the fragment at `offset`.
    #[inline]
    pub fn plan(
        &self,
        request: &WorkRequest,
        offset: u32,
        now: impl FnOnce() -> Conditions,
    ) -> Plan {
        let rest = request.len - offset;
        let whole = |transfer, staged| Plan { len: rest, transfer, staged, whole: true };
        let shared = request.spans.iter().all(|span| span.is_shared());
        let Some(ring) = self.ring else {
            let fits_verb = if request.carried { rest as usize <= MAX_INLINE } else { rest == 0 };
            return match fits_verb {
                // An atomic's value comes in its completion, and reaches a segment by staging.
                true => whole(Transfer::Verb, !request.spans.is_empty()),
                false => self.plan_direct(request, offset, shared, &now()),
            };
        };
        if rest == 0 {
            return whole(Transfer::Inline, !request.spans.is_empty());
        }
        if (rest as usize) < WR_INLINE && ring.info().stride >= WR_STRIDE && !request.reads() {
            return whole(Transfer::Inline, !shared);
        }
        let now = now();
        let zero_copy = now.streaming && now.cheap_windows && shared && !request.carried;
        // A long payload is copied once more this way, which pays only for a lone message.
        let lone = !now.backlog && !now.paced;
        let most = if lone { now.segment_size } else { now.segment_size.min(SHORT_MESSAGE as u32) };
        if offset == 0 && rest <= now.eager_room.min(most) && !request.reads() && !zero_copy {
            let as_it_is = match request.carried {
                true => rest as usize <= MAX_INLINE,
                false => shared && request.spans.len() <= MAX_SGES,
            };
            // Where staging is short, the rest of a long one follows in further fragments.
            return Plan {
                whole: rest as usize <= SHORT_MESSAGE,
                ..whole(Transfer::Eager, !as_it_is)
            };
        }
        // Only our own proxy-in joins the fragments of a send.
        if request.op == Op::Send && !self.extended {
            return whole(
                Transfer::ByPeer,
                !(now.cheap_windows && shared && request.spans.len() == 1),
            );
        }
        // The tail of a lone request goes in short steps, as its start does.
        let far_from_end = now.backlog || rest > 2 * now.stream_segment_size;
        let long =
            now.streaming && far_from_end && now.cheap_windows && self.extended && !now.paced;
        let segment = rest.min(if long { now.stream_segment_size } else { now.segment_size });
        let first = parts(&request.spans, offset, segment).next();
        // A small read is cheaper to copy than to open a window for.
        let windows =
            now.cheap_windows && (!request.reads() || request.len as usize > SHORT_MESSAGE);
        let in_place = windows && first.is_some_and(|span| span.is_shared());
        let len = first.filter(|_| in_place || request.reads()).map_or(segment, |span| span.len);
        Plan { len, transfer: Transfer::ByPeer, staged: !in_place, whole: false }
    }

    #[inline]
    fn plan_direct(
        &self,
        request: &WorkRequest,
        offset: u32,
        shared: bool,
        now: &Conditions,
    ) -> Plan {
        // A receive reports one verb's length, so what uses one up is a single verb.
        let divisible = match request.op {
            Op::WriteImm(..) => self.mailbox,
            _ => !request.needs_receive(),
        };
        let (rest, transfer) = (request.len - offset, Transfer::Verb);
        let in_place = shared && !request.carried && request.spans.len() <= MAX_SGES;
        if !divisible || (in_place && !now.paced) {
            return Plan { len: rest, transfer, staged: !in_place, whole: true };
        }
        let segment = rest.min(now.segment_size);
        let first = parts(&request.spans, offset, segment).next();
        let in_place = first.is_some_and(|span| span.is_shared());
        let len = first.filter(|_| in_place || request.reads()).map_or(segment, |span| span.len);
        Plan { len, transfer, staged: !in_place, whole: false }
    }
}
