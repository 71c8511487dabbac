//! Checking WR entries, cutting them into pieces and pulling their data.

use mcm_proto::ring::{Flags, WcEntry, WrEntry, opcode};
use mix_proto::model::{Access, Atomic, Op, Remote, Status};

use super::{Action, Engine, Piece, Surroundings};
use crate::context::{Cx, World};
use crate::fabric::Payload;
use crate::regions::{Span, parts};
use crate::staging::{Staging, Use};
use crate::traffic::{Fault, Stall};
use crate::{Link, Memory};

/// Pieces in the pipeline. Small enough that a pass over it stays in the cache.
const WINDOW: usize = 128;

/// The entry being cut.
pub struct Entry {
    wr: WrEntry,
    slot: u16,
    /// Bytes cut so far.
    cut: u32,
    /// It has been checked, and has its receive if it needs one.
    started: bool,
}

/// A request that has begun and not ended.
#[derive(Clone, Copy)]
pub struct Message {
    send: bool,
    len: u32,
}

/// Why a piece was not made.
enum Halt {
    /// It must wait; for earlier pieces, if no reason is given.
    Wait(Option<Stall>),
    Fail(Status, String),
}

fn fail<T>(status: Status, why: impl Into<String>) -> Result<T, Halt> {
    Err(Halt::Fail(status, why.into()))
}

impl Entry {
    fn uses_receive(&self) -> bool {
        matches!(self.wr.opcode.get(), opcode::SEND | opcode::WRITE_IMM)
    }

    /// The sender's memory for the next bytes, and how many of them are contiguous.
    #[inline]
    fn source(&self) -> (Remote, u32) {
        let mut skip = self.cut;
        for sge in self.wr.used_sges().unwrap_or_default() {
            if skip < sge.len.get() {
                let addr = sge.addr.get() + u64::from(skip);
                return (Remote { addr, key: sge.key.get() }, sge.len.get() - skip);
            }
            skip -= sge.len.get();
        }
        (Remote::default(), 0)
    }

    #[inline]
    fn piece(&self, action: Action, status: Status) -> Piece {
        Piece {
            action,
            lease: None,
            after: 0,
            copying: false,
            first: self.cut == 0 && self.wr.flags().contains(Flags::FIRST),
            last: false,
            ends_entry: true,
            receives: self.started && self.uses_receive(),
            status,
            answer: WcEntry::answering(&self.wr, self.slot),
        }
    }
}

impl Engine {
    #[inline]
    pub(super) fn cut<W: World>(&mut self, cx: &mut Cx<W>, at: &mut Surroundings<W>, arrived: u32) {
        let mut current = self.current.take();
        while self.pieces.len() < WINDOW && (current.is_some() || self.decoded_entries != arrived) {
            let entry = current.get_or_insert_with(|| {
                self.decoded_entries = self.decoded_entries.wrapping_add(1);
                let slot = self.decoded_entries as u16 & at.rings.end;
                let wr = at.rings.wr(slot);
                self.note_wc_tail(wr.wc_tail.get());
                Entry { wr, slot, cut: 0, started: false }
            });
            let made = match self.refusing {
                true => {
                    Ok(Piece { receives: false, ..entry.piece(Action::Nothing, Status::FLUSHED) })
                }
                false => self.next_piece(cx, at, entry),
            };
            let piece = match made {
                Ok(piece) => piece,
                Err(Halt::Wait(stall)) => {
                    stall
                        .into_iter()
                        .for_each(|why| at.traffic.stall(&mut cx.client.counters, why));
                    break;
                }
                Err(Halt::Fail(status, why)) => self.refuse_entry(cx, entry, status, &why),
            };
            if piece.ends_entry {
                current = None;
            }
            if let Some(span) = piece.span() {
                cx.client.regions.visit(span.region, 1);
            }
            self.indirect += u32::from(!matches!(piece.action, Action::Pull(_)));
            self.pieces.push_back(piece);
        }
        self.current = current;
    }

    #[cold]
    fn refuse_entry<W: World>(
        &mut self,
        cx: &mut Cx<W>,
        entry: &Entry,
        status: Status,
        why: &str,
    ) -> Piece {
        let (wr, (source, _)) = (&entry.wr, entry.source());
        let detail = format!(
            "{why}; WR slot {}, opcode {}, {} bytes, source {:#x}, destination {:#x} with key {:#x}",
            entry.slot,
            wr.opcode,
            wr.payload_len().unwrap_or(0),
            source.addr,
            wr.remote_addr.get(),
            wr.remote_key.get()
        );
        // An original peer knows only one way to be refused.
        let status = if self.extended { status } else { Status::REMOTE_ACCESS };
        self.fault = Some(Fault::new("proxy-in, refusing the peer's request", status, detail));
        self.refuse(cx);
        entry.piece(Action::Nothing, status)
    }

    /// Checks an entry against the request that it continues, and claims its receive.
    #[inline]
    fn start<W: World>(
        &mut self,
        cx: &mut Cx<W>,
        at: &mut Surroundings<W>,
        entry: &mut Entry,
    ) -> Result<(), Halt> {
        let invalid = Status::REMOTE_INVALID_REQUEST;
        let code = entry.wr.opcode.get();
        let extension = matches!(code, opcode::READ | opcode::COMPARE_SWAP | opcode::FETCH_ADD);
        if code > opcode::SEND && !(extension && self.extended) {
            return fail(invalid, "the opcode is not supported");
        }
        let Some(len) = entry.wr.payload_len() else {
            return fail(invalid, "its lengths do not fit the entry");
        };
        let send = code == opcode::SEND;
        let continued = self.message.filter(|_| !entry.wr.flags().contains(Flags::FIRST));
        if self.message.is_some_and(|open| open.send && continued.is_none())
            || continued.is_some_and(|open| open.send != send)
        {
            return fail(invalid, "it interrupts another request");
        }
        if code == opcode::WRITE_IMM && !entry.wr.flags().contains(Flags::LAST) {
            // A host repeats the opcode in every segment.
            entry.wr.opcode = opcode::WRITE.into();
        }
        let so_far = continued.map_or(0, |open| open.len);
        let Some(total) = so_far.checked_add(len) else {
            return fail(invalid, "the request is longer than 4 GiB");
        };
        if entry.uses_receive() && !(send && continued.is_some()) && !at.receives.claim(cx) {
            return Err(Halt::Wait(Some(Stall::Receive)));
        }
        entry.started = true;
        self.message =
            (!entry.wr.flags().contains(Flags::LAST)).then_some(Message { send, len: total });
        let extent = self.extent(entry).max(total.into());
        if let Some(buffer) = at.receives.taken.back_mut().filter(|_| entry.uses_receive()) {
            if !send {
                (buffer.len, buffer.immediate) = (total, Some(entry.wr.immediate()));
            } else if extent > buffer.capacity.into() {
                buffer.status = Status::LOCAL_LENGTH;
                return fail(invalid, format!("the receive holds only {} bytes", buffer.capacity));
            }
        }
        Ok(())
    }

    /// The length of the whole request if the entry states it, else the entry's own, so that what
    /// does not fit is refused before any of it lands.
    #[inline]
    fn extent(&self, entry: &Entry) -> u64 {
        let stated = if self.extended { entry.wr.total_len.get() } else { 0 };
        if entry.cut == 0 { stated.max(entry.wr.payload_len().unwrap_or(0).into()) } else { 0 }
    }

    #[inline]
    fn target<W: World>(
        &self,
        cx: &mut Cx<W>,
        entry: &Entry,
        len: u32,
        need: Access,
    ) -> Result<Span, Halt> {
        let addr = entry.wr.remote_addr.get().saturating_add(entry.cut.into());
        let remote = Remote { addr, key: entry.wr.remote_key.get() };
        match cx.client.regions.find(self.domain, remote, self.extent(entry), len, need) {
            Some(span) => Ok(span),
            None => fail(Status::REMOTE_ACCESS, "no region has that key, range and right"),
        }
    }

    #[inline]
    fn next_piece<W: World>(
        &mut self,
        cx: &mut Cx<W>,
        at: &mut Surroundings<W>,
        entry: &mut Entry,
    ) -> Result<Piece, Halt> {
        if !entry.started {
            self.start(cx, at, entry)?;
        }
        let (source, contiguous) = entry.source();
        let most = contiguous.min(cx.env.settings.segment_size);
        let [first, second] = entry.wr.operands.map(|operand| operand.get());
        let action = match entry.wr.opcode.get() {
            opcode::FETCH_ADD => self.atomic(cx, entry, Atomic::FetchAdd(first))?,
            opcode::COMPARE_SWAP => {
                self.atomic(cx, entry, Atomic::CompareSwap { expected: first, new: second })?
            }
            _ if most == 0 => Action::Nothing,
            opcode::READ => {
                Action::Push(self.target(cx, entry, most, Access::REMOTE_READ)?, source)
            }
            opcode::SEND => {
                let buffer = at.receives.taken.back();
                match buffer.and_then(|buffer| parts(&buffer.spans, buffer.len, most).next()) {
                    Some(span) => Action::Place(span),
                    None => return fail(Status::REMOTE_INVALID_REQUEST, "the receive is full"),
                }
            }
            _ => Action::Place(self.target(cx, entry, most, Access::REMOTE_WRITE)?),
        };
        let mut piece = entry.piece(action, Status::SUCCESS);
        match action {
            Action::Place(span) => self.pull(cx, at, entry, span, source, &mut piece)?,
            Action::Push(span, _) | Action::Atomic(span, _) if span.fabric.is_none() => {
                self.stage(cx, span, &mut piece)?;
            }
            _ => {}
        }
        if let Action::Place(span) | Action::Push(span, _) = action {
            entry.cut += span.len;
            piece.ends_entry = entry.cut == piece.answer.len.get();
            if entry.wr.opcode.get() == opcode::SEND {
                at.receives.taken.back_mut().into_iter().for_each(|buffer| buffer.len += span.len);
            }
        }
        piece.last = piece.ends_entry && entry.wr.flags().contains(Flags::LAST);
        Ok(piece)
    }

    fn atomic<W: World>(
        &self,
        cx: &mut Cx<W>,
        entry: &Entry,
        atomic: Atomic,
    ) -> Result<Action, Halt> {
        if !entry.wr.remote_addr.get().is_multiple_of(8) {
            return fail(Status::REMOTE_INVALID_REQUEST, "the address is not a multiple of 8");
        }
        Ok(Action::Atomic(self.target(cx, entry, 8, Access::REMOTE_ATOMIC)?, atomic))
    }

    #[inline]
    fn stage<W: World>(
        &mut self,
        cx: &mut Cx<W>,
        span: Span,
        piece: &mut Piece,
    ) -> Result<(), Halt> {
        let lease = Staging::take(cx, &mut self.share, Use::Inbound, span.len);
        piece.lease = lease.or_else(|error| fail(Status::REMOTE_OPERATION, error.message))?;
        piece.lease.map(drop).ok_or(Halt::Wait(Some(Stall::Staging)))
    }

    /// Gets a piece's data on its way: out of the entry, or by a read from the peer.
    #[inline]
    fn pull<W: World>(
        &mut self,
        cx: &mut Cx<W>,
        at: &mut Surroundings<W>,
        entry: &Entry,
        span: Span,
        source: Remote,
        piece: &mut Piece,
    ) -> Result<(), Halt> {
        if entry.wr.flags().contains(Flags::INLINE) {
            let mut bytes = entry.wr.inline;
            if entry.cut > 0 {
                bytes.copy_within(entry.cut as usize.., 0);
            }
            if span.fabric.is_some() {
                piece.action = Action::Store(span, bytes);
                return Ok(());
            }
            self.stage(cx, span, piece)?;
            let (area, bytes) = (cx.client.link.staging(), &bytes[..span.len as usize]);
            piece.lease.into_iter().for_each(|lease| area.place(lease.offset, bytes));
            return Ok(());
        }
        if self.pulls.len() >= cx.env.settings.max_pending_reads.max(1) as usize {
            return Err(Halt::Wait(Some(Stall::Reads)));
        }
        if !at.wire.has_room() {
            return Err(Halt::Wait(Some(Stall::SendQueue)));
        }
        let sge = match span.sge() {
            // The fabric would place it ahead of earlier pieces that we place ourselves.
            Some(_) if self.indirect > 0 => return Err(Halt::Wait(None)),
            Some(sge) => {
                piece.action = Action::Pull(span);
                sge
            }
            None => {
                self.stage(cx, span, piece)?;
                cx.client.staging.sge(piece.lease.expect("just staged"), span.len)
            }
        };
        piece.after = self.post(cx, at.wire, Op::Read(source), Payload::Sges(&[sge]), false);
        self.pulls.push_back(piece.after);
        Ok(())
    }
}
