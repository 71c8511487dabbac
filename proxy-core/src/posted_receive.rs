//! One posted receive.

use mix_proto::model::{Access, Completion, CompletionFlags, Opcode, Receive, Status};

use crate::regions::{RegionTable, Sges, Spans, save_spans};

pub struct PostedReceive {
    id: u64,
    pub spans: Spans,
    pub capacity: u32,
    /// Why it cannot succeed, if that is known.
    pub status: Status,
    /// Its memory is in no region, which will fail it if a send claims it.
    pub unusable: bool,
    /// Its message has yet to come, by the [bypass](crate::bypass).
    pub reserved: bool,
    /// The length of what arrived.
    pub len: u32,
    pub immediate: Option<[u8; 4]>,
    pub flags: CompletionFlags,
}

impl PostedReceive {
    /// Checks a receive. With direct landing, the fabric must be able to fill it from at most
    /// `direct` pieces.
    #[inline]
    pub fn new<M>(
        regions: &mut RegionTable<M>,
        domain: u32,
        direct: Option<usize>,
        receive: &Receive,
    ) -> Self {
        let mut spans = Spans::new();
        let checked = regions.check(domain, receive.segments, Access::LOCAL_WRITE, &mut spans);
        regions.count_receive(&spans, 1);
        let (capacity, status) = match (checked, direct) {
            (Err(status), _) => (0, status),
            (_, Some(most)) if spans.len() > most => (0, Status::LOCAL_OPERATION),
            (_, Some(_)) if !spans.iter().all(|span| span.is_shared()) => {
                (0, Status::LOCAL_PROTECTION)
            }
            (Ok(capacity), _) => (u32::try_from(capacity).unwrap_or(u32::MAX), Status::SUCCESS),
        };
        let (id, flags) = (receive.id, CompletionFlags::empty());
        let (unusable, reserved, len, immediate) = Default::default();
        Self { id, spans, capacity, status, unusable, reserved, len, immediate, flags }
    }

    #[inline]
    pub fn sges(&self) -> Sges {
        self.spans.iter().filter_map(|span| span.sge()).collect()
    }

    /// Forgets a message that began to arrive, and never will.
    pub fn rewind(&mut self) {
        (self.len, self.immediate, self.flags) = (0, None, CompletionFlags::empty());
    }

    pub fn save(&self) -> saved_state::Receive {
        let Self {
            id,
            ref spans,
            capacity: _,
            status,
            unusable,
            reserved: _,
            len,
            immediate,
            flags,
        } = *self;
        let message = (len, immediate, flags.bits());
        saved_state::Receive { id, spans: save_spans(spans), status: status.0, unusable, message }
    }

    pub fn restore<M>(regions: &mut RegionTable<M>, saved: saved_state::Receive) -> Self {
        let saved_state::Receive { id, spans, status, unusable, message: (len, immediate, flags) } =
            saved;
        let spans = regions.restore_spans(&spans);
        regions.count_receive(&spans, 1);
        let capacity = spans.iter().fold(0u32, |sum, span| sum.saturating_add(span.len));
        let (status, flags) = (Status(status), CompletionFlags::from_bits_truncate(flags));
        Self { id, spans, capacity, status, unusable, reserved: false, len, immediate, flags }
    }

    /// Makes its status a flush, unless it has failed already.
    pub fn flushed(mut self) -> Self {
        if self.status.is_ok() {
            self.status = Status::FLUSHED;
        }
        self
    }

    /// Lets go of its regions, and returns its completion.
    #[inline]
    pub fn finish<M>(&self, regions: &mut RegionTable<M>, qp: u32) -> Completion {
        regions.count_receive(&self.spans, -1);
        let Self { id, status, len, flags, .. } = *self;
        if !status.is_ok() {
            let flags = CompletionFlags::empty();
            return Completion { id, value: 0, qp, len: 0, opcode: Opcode::Receive, status, flags };
        }
        let by_write = self.immediate.is_some() && !flags.contains(CompletionFlags::IMMEDIATE);
        let opcode = if by_write { Opcode::ReceiveImm } else { Opcode::Receive };
        let value = self.immediate.map_or(0, u32::from_le_bytes).into();
        Completion { id, value, qp, len, opcode, status, flags }
    }
}
