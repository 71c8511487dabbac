//! Touching the client's memory, in ring order.

use mix_proto::model::{CopyKind, Op, Status};

use super::{Action, Engine, Surroundings};
use crate::context::{CopyToken, Cx, World};
use crate::fabric::Payload;
use crate::traffic::Stall;
use crate::{Link, Memory};

impl Engine {
    /// Places every piece whose data is here and whose turn has come.
    ///
    /// Programs poll a write's last byte, so it must not show before anything earlier. What we
    /// store ourselves waits for all running copies. On a link whose copies can overtake each
    /// other, only the middle segments of one request overlap.
    #[inline]
    pub(super) fn place<W: World>(&mut self, cx: &mut Cx<W>) {
        let in_order = cx.client.link.copies_in_order();
        while let Some(piece) = self.pieces.get(self.placed).filter(|p| p.after <= self.done) {
            let middle = matches!(piece.action, Action::Place(_)) && !piece.first && !piece.last;
            let follows_its_own =
                || self.placed.checked_sub(1).is_none_or(|at| !self.pieces[at].last);
            let may_overlap = piece.lease.is_some() && (in_order || (middle && follows_its_own()));
            if self.copies > 0 && !may_overlap {
                return;
            }
            let number = self.first_piece.wrapping_add(self.placed as u32);
            let token = CopyToken { qp: self.qp, inbound: true, piece: number };
            let piece = &mut self.pieces[self.placed];
            self.placed += 1;
            if self.halted {
                piece.status = Status::FLUSHED;
                continue;
            }
            let kind = match &piece.action {
                Action::Place(_) if piece.last => CopyKind::PlaceLast,
                Action::Place(_) => CopyKind::Place,
                Action::Push(..) => CopyKind::Fetch,
                Action::Atomic(span, atomic) => {
                    if let Some((memory, offset)) = cx.client.regions.memory(*span) {
                        piece.answer.value = memory.atomic(offset, *atomic).into();
                    }
                    CopyKind::Atomic(*atomic)
                }
                Action::Store(span, bytes) => {
                    if let Some((memory, offset)) = cx.client.regions.memory(*span) {
                        memory.place(offset, &bytes[..span.len as usize]);
                    }
                    continue;
                }
                Action::Nothing | Action::Pull(_) => continue,
            };
            if let (Some(lease), Some(span)) = (piece.lease, piece.span()) {
                piece.copying = cx.transfer(kind, span, lease.offset, token);
                self.copies += u32::from(piece.copying);
            }
        }
    }

    /// Writes the data of reads to the peer.
    #[inline]
    pub(super) fn push<W: World>(&mut self, cx: &mut Cx<W>, at: &mut Surroundings<W>) {
        while self.pushed < self.placed {
            let piece = &self.pieces[self.pushed];
            if let (Action::Push(span, target), Status::SUCCESS) = (&piece.action, piece.status) {
                if piece.copying {
                    return;
                }
                if !at.wire.has_room() {
                    return at.traffic.stall(&mut cx.client.counters, Stall::SendQueue);
                }
                let staged = piece.lease.map(|lease| cx.client.staging.sge(lease, span.len));
                let (op, sge) = (Op::Write(*target), staged.or(span.sge()));
                self.pieces[self.pushed].after =
                    self.post(cx, at.wire, op, Payload::Sges(sge.as_slice()), false);
            }
            self.pushed += 1;
        }
    }
}
