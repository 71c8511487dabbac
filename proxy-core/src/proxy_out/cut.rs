//! Cutting requests into pieces, and staging those that need it.

use mcm_proto::ring::{WR_INLINE, WR_STRIDE};
use mix_proto::model::{Access, CopyKind, Op, Status};

use super::{Piece, ProxyOut, Request, Route};
use crate::context::{Cx, World};
use crate::regions::parts;
use crate::staging::{Staging, Use};
use crate::traffic::{Fault, Stall, Traffic};

impl Route {
    /// Whether a payload travels inside its WR entry.
    #[inline]
    pub(super) fn inlines(&self, len: u32) -> bool {
        (len as usize) < WR_INLINE && self.ring.is_some_and(|ring| ring.info().stride >= WR_STRIDE)
    }

    /// Why this peer cannot be asked for `op`.
    #[inline]
    fn refusal(&self, op: Op) -> Option<&'static str> {
        match op {
            Op::Read(_) if !self.can_read => Some("the peer does not serve RDMA reads"),
            Op::Atomic(..) if !self.can_atomic => Some("the peer does not serve atomics"),
            Op::SendImm(_) => Some("the peer does not serve sends with immediate"),
            _ => None,
        }
    }
}

/// The length of a request's piece at `offset`, and the staging that it needs.
#[inline]
fn plan<W: World>(cx: &Cx<W>, route: &Route, request: &Request, offset: u32) -> (u32, Option<Use>) {
    let rest = request.len - offset;
    let shared = request.spans.iter().all(|span| span.fabric.is_some());
    if rest == 0 || (shared && route.ring.is_none()) {
        return (rest, None);
    }
    let segment = rest.min(cx.env.settings.segment_size);
    let exposed = |span, need| cx.client.regions.exposed(span, need).is_some();
    let Some(span) = parts(&request.spans, offset, segment).next() else {
        return (rest, (!route.inlines(rest)).then_some(Use::Source));
    };
    // Only our own proxy-in joins the segments of a send. And a direct receiver learns only the
    // last segment's length, so a write with immediate stays whole where it can.
    let whole = match request.op {
        Op::Read(_) => {
            let in_place = route.ring.is_some() && exposed(span, Access::REMOTE_WRITE);
            return (span.len, (!in_place).then_some(Use::Landing));
        }
        Op::Send => route.ring.is_none() || !route.extended,
        Op::WriteImm(..) => route.ring.is_none() && !request.split,
        _ => false,
    };
    if shared && route.inlines(rest) {
        (rest, None)
    } else if route.ring.is_some()
        && exposed(span, Access::REMOTE_READ)
        && (!whole || request.spans.len() == 1)
    {
        (if whole { rest } else { span.len }, None)
    } else {
        (if whole { rest } else { segment }, Some(Use::Source))
    }
}

impl ProxyOut {
    #[inline]
    pub(super) fn cut<W: World>(&mut self, cx: &mut Cx<W>, route: &Route, traffic: &mut Traffic) {
        while let Some(request) = self.requests.get(self.cutting).filter(|_| self.fault.is_none()) {
            let offset = self.cut_bytes;
            if offset == 0 {
                let fault = match (request.status, route.refusal(request.op)) {
                    (Status::FLUSHED, _) => return,
                    (Status::SUCCESS, None) => None,
                    (Status::SUCCESS, Some(why)) => Some((Status::LOCAL_OPERATION, why)),
                    (status, _) => Some((status, "")),
                };
                if let Some((status, why)) = fault {
                    return self
                        .fail(self.cutting, Fault::new("checking the request", status, why));
                }
                if request.fence && self.reads > 0 {
                    return;
                }
            }
            if self.pieces.len() >= cx.env.settings.tx_depth.max(1) as usize {
                return traffic.stall(&mut cx.client.counters, Stall::SendQueue);
            }
            let (len, staging) = plan(cx, route, request, offset);
            let number = self.first_request.wrapping_add(self.cutting as u32);
            let last = offset + len == request.len;
            let mut piece = Piece { request: number, offset, len, last, copies: 0, lease: None };
            if let Some(purpose) = staging {
                let lease = match Staging::take(cx, &mut self.share, purpose, len) {
                    Ok(Some(lease)) => *piece.lease.insert(lease),
                    Ok(None) => return traffic.stall(&mut cx.client.counters, Stall::Staging),
                    Err(_) if matches!(request.op, Op::WriteImm(..)) && !request.split => {
                        self.requests[self.cutting].split = true;
                        continue;
                    }
                    Err(error) => {
                        let fault =
                            Fault::new("staging the request", Status::GENERAL, error.message);
                        return self.fail(self.cutting, fault);
                    }
                };
                let (token, mut at) = (self.copy_token(self.pieces.len()), lease.offset);
                for span in parts(&request.spans, offset, len).filter(|_| purpose == Use::Source) {
                    piece.copies += u8::from(cx.transfer(CopyKind::Fetch, span, at, token));
                    at += u64::from(span.len);
                }
                self.copies += u32::from(piece.copies);
            } else if self.staged_reads > 0 && matches!(request.op, Op::Read(_)) {
                // It would land ahead of an earlier read that is still in staging.
                return;
            }
            if request.reads() {
                self.reads += 1;
                self.staged_reads += u32::from(piece.lease.is_some());
            }
            self.pieces.push_back(piece);
            (self.cutting, self.cut_bytes) =
                if last { (self.cutting + 1, 0) } else { (self.cutting, offset + len) };
        }
    }
}
