//! Work requests and their completions.

use mix_proto::model::{
    Completion, Data, Op, Opcode, Post, Receive, ReceiveQueue, Remote, Segment, Segments,
};
use mix_proto::v5::{Wc, Work, flag, verbs};

use crate::violation::Violation;

/// The segments that a SEND or RECV has room for.
pub const MAX_SEGMENTS: usize = 4;

fn is_inline(work: &Work) -> bool {
    work.hdr.flags & flag::INLINE != 0
}

/// The segments of a SEND, unless no client library would have let it through.
pub fn send_segments(work: &Work, region: u32) -> Result<Segments, Violation> {
    if work.wr.opcode > verbs::WR_SEND {
        return Err(Violation::Opcode(work.wr.opcode.get()));
    }
    if is_inline(work) { Ok(Segments::new()) } else { segments(work, region) }
}

/// The segments that are not empty, as parts of `region`, which spans the window.
pub fn segments(work: &Work, region: u32) -> Result<Segments, Violation> {
    let count = work.wr.num_sge.get() as usize;
    if count > MAX_SEGMENTS {
        return Err(Violation::Segments { count, most: MAX_SEGMENTS });
    }
    let sges = work.sge[..count].iter().filter(|sge| sge.length != 0);
    Ok(sges.map(|sge| Segment { region, len: sge.length.get(), offset: sge.addr.get() }).collect())
}

/// `inline` is what follows the message.
pub fn post<'a>(work: &Work, segments: &'a [Segment], inline: &'a [u8]) -> Post<'a> {
    let (wr, flags) = (&work.wr, work.wr.send_flags.get());
    let remote = Remote { addr: wr.wr.remote_addr.get(), key: wr.wr.rkey.get() };
    let data = match is_inline(work) {
        true => Data::Inline(&inline[..work.len.get() as usize]),
        false => Data::Segments(segments),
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

pub fn receive<'a>(work: &Work, segments: &'a [Segment]) -> Receive<'a> {
    let queue = ReceiveQueue::Qp(work.qp_id.get());
    Receive { queue, id: work.wr.wr_id.get(), segments }
}

pub fn wc(completion: &Completion) -> Wc {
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
