//! Work requests and their completions.

use mix_proto::model::{
    Completion, Data, MAX_DIRECT_SEGMENTS, Op, Opcode, Post, Receive, ReceiveQueue, Remote, Segment,
};
use mix_proto::v5::{Wc, Work, flag, verbs};

use super::{Session, Step, Transport, Violation};

fn is_inline(work: &Work) -> bool {
    work.hdr.flags & flag::INLINE != 0
}

impl<T: Transport> Session<T> {
    /// Refuses work that no client library lets through, and notes the segments of other work.
    pub(super) fn check(&mut self, step: Step<T::Memory>) -> Result<Step<T::Memory>, Violation> {
        let (work, inline) = match &step {
            Step::Post(work) if work.wr.opcode > verbs::WR_SEND => {
                return Err(format!("it posted opcode {}, which plain MIX lacks", work.wr.opcode));
            }
            Step::Post(work) => (work, is_inline(work)),
            Step::Receive(work) => (work, false),
            Step::Done | Step::Ask(..) => return Ok(step),
        };
        if !self.resources.has_qp(work.qp_id.get()) {
            return Err(format!("it posted to queue pair {}, which it does not have", work.qp_id));
        }
        let count = if inline { 0 } else { work.wr.num_sge.get() as usize };
        if count > MAX_DIRECT_SEGMENTS {
            return Err(format!(
                "it posted {count} segments, and the most is {MAX_DIRECT_SEGMENTS}"
            ));
        }
        let pieces = work.sge[..count].iter().filter(|sge| sge.length != 0);
        self.segments = pieces
            .map(|sge| Segment { region: 0, len: sge.length.get(), offset: sge.addr.get() })
            .collect();
        Ok(step)
    }

    pub(super) fn post(&self, work: &Work) -> Post<'_> {
        let (wr, flags) = (&work.wr, work.wr.send_flags.get());
        let remote = Remote { addr: wr.wr.remote_addr.get(), key: wr.wr.rkey.get() };
        let data = match is_inline(work) {
            true => Data::Inline(&self.inbox.inline()[..work.len.get() as usize]),
            false => Data::Segments(&self.segments),
        };
        Post {
            qp: work.qp_id.get(),
            id: wr.wr_id.get(),
            op: match wr.opcode.get() {
                verbs::WR_WRITE => Op::Write(remote),
                verbs::WR_WRITE_IMM => Op::WriteImm(remote, wr.imm_data),
                _ => Op::Send,
            },
            data,
            signaled: flags & verbs::SEND_SIGNALED != 0,
            fence: flags & verbs::SEND_FENCE != 0,
            solicited: flags & verbs::SEND_SOLICITED != 0,
        }
    }

    pub(super) fn receive(&self, work: &Work) -> Receive<'_> {
        let queue = ReceiveQueue::Qp(work.qp_id.get());
        Receive { queue, id: work.wr.wr_id.get(), segments: &self.segments }
    }
}

pub(super) fn wc(completion: &Completion) -> Wc {
    let (opcode, flags) = match completion.opcode {
        Opcode::WriteImm => (Opcode::Write, verbs::WC_WITH_IMM),
        opcode => (opcode, 0),
    };
    let (ok, value) = (completion.status.is_ok(), completion.value as u32);
    Wc {
        wr_id: completion.id.into(),
        status: u32::from(completion.status.0).into(),
        opcode: (opcode as u32).into(),
        vendor_err: if ok { 0 } else { value }.into(),
        byte_len: completion.len.into(),
        imm_data: if ok && opcode == Opcode::ReceiveImm { value } else { 0 }.to_le_bytes(),
        qp_num: completion.qp.into(),
        wc_flags: flags.into(),
        ..Wc::default()
    }
}
