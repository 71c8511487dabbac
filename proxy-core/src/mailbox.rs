//! What two of our daemons tell each other about direct landing, when the sender can lock little
//! memory. The adapter does the rest unaided, so this goes through a page of the receiver's.
//!
//! - The receiver counts its receives there. The sender reads that before it stages a whole
//!   message, so one that waits for a receive holds no staging.
//! - A write with immediate that is too long to stage whole is sent in fragments, and its receive
//!   reports only the last. The sender states the whole length there first.

use mix_proto::model::{Op, Remote, Status};

use crate::fabric::{Fabric, Payload, Work};
use crate::fabric_qp::{FabricQp, Poster};
use crate::memory::Memory;
use crate::rings::{MAILBOX_LEN, Rings};
use crate::traffic::{Fault, Stage};

/// Messages that the receiver has had or has a receive for, as a wrapping little-endian `u32`. The
/// byte after it is 1 if they are a shared queue's, which other senders may use first.
const CREDITS: u64 = 0;
/// Where the sender's read of the peer's count lands.
const CREDITS_READ: u64 = 64;
/// The first of the slots for lengths.
const LENGTHS: u64 = 128;
const SLOT: u64 = 16;
const SLOTS: u32 = 128;
const _: () = assert!(LENGTHS + SLOT * SLOTS as u64 <= MAILBOX_LEN);

fn slot_offset(nth: u32) -> u64 {
    LENGTHS + u64::from(nth % SLOTS) * SLOT
}

/// The fourth word of a slot. A slot that is half written, or never was, fails it.
fn check_word(nth: u32, message: u32, len: u32) -> u32 {
    !(nth ^ message.rotate_left(11) ^ len.rotate_left(22))
}

/// The sender's half.
pub struct MailboxSender {
    peer: Remote,
    /// The peer's count of receives, as last read.
    credits: u32,
    /// Those receives are for this connection alone.
    pub reserved: bool,
    asking: bool,
    /// Lengths stated so far.
    stated: u32,
}

impl MailboxSender {
    pub fn new(peer: Remote) -> Self {
        Self { peer, credits: 0, reserved: false, asking: false, stated: 0 }
    }

    /// Whether the message with this number, from 0, will find a receive.
    pub fn has_credit(&self, message: u32) -> bool {
        self.credits.wrapping_sub(message).cast_signed() > 0
    }

    /// Reads the peer's count, unless that is under way.
    pub fn ask<F: Fabric + ?Sized, M: Memory>(
        &mut self,
        fabric: &mut F,
        qp: &mut FabricQp,
        rings: &Rings<M>,
    ) {
        if qp.has_room(1) && !std::mem::replace(&mut self.asking, true) {
            let sges = [rings.sge(rings.mailbox_offset() + CREDITS_READ, 8)];
            let (op, payload) = (Op::Read(self.peer.plus(CREDITS)), Payload::Sges(&sges));
            qp.post(
                fabric,
                Poster::CreditQuery,
                &Work { op, payload, solicited: false, lazy: false },
            );
        }
    }

    /// That read has finished.
    pub fn answered<M: Memory>(&mut self, rings: &Rings<M>) {
        let mut words = [[0; 4]; 2];
        rings.memory.read(rings.mailbox_offset() + CREDITS_READ, words.as_flattened_mut());
        let [credits, shared] = words.map(u32::from_le_bytes);
        (self.credits, self.reserved, self.asking) = (credits, shared == 0, false);
    }

    /// States a message's length. It lands before what is posted next.
    pub fn state_length<F: Fabric + ?Sized>(
        &mut self,
        fabric: &mut F,
        qp: &mut FabricQp,
        message: u32,
        len: u32,
    ) {
        let nth = self.stated;
        self.stated = nth.wrapping_add(1);
        let words = [nth, message, len, check_word(nth, message, len)].map(u32::to_le_bytes);
        let op = Op::Write(self.peer.plus(slot_offset(nth)));
        let payload = Payload::Inline(words.as_flattened());
        qp.post(fabric, Poster::Prelude, &Work { op, payload, solicited: false, lazy: true });
    }
}

/// The receiver's half.
#[derive(Default)]
pub struct MailboxReceiver {
    /// Receives used so far.
    messages: u32,
    /// Lengths taken so far.
    taken: u32,
}

impl MailboxReceiver {
    /// Says that its receives are a shared queue's. This comes before any is offered.
    pub fn share<M: Memory>(rings: &Rings<M>) {
        rings.memory.place(rings.mailbox_offset() + CREDITS + 4, &[1]);
    }

    /// Says that `available` more messages would find a receive, or as many as there are slots.
    pub fn offer<M: Memory>(&self, rings: &Rings<M>, available: u32) {
        let count = self.messages.wrapping_add(available.min(SLOTS)).to_le_bytes();
        rings.memory.place(rings.mailbox_offset() + CREDITS, &count);
    }

    /// Counts a message that the fabric reports as `len` bytes, and returns its true length.
    pub fn arrived<M: Memory>(&mut self, rings: &Rings<M>, len: u32) -> Result<u32, Fault> {
        let this = self.messages;
        self.messages = this.wrapping_add(1);
        let mut words = [[0; 4]; 4];
        rings
            .memory
            .read(rings.mailbox_offset() + slot_offset(self.taken), words.as_flattened_mut());
        let [nth, message, whole, check] = words.map(u32::from_le_bytes);
        let lead = nth.wrapping_sub(self.taken).cast_signed();
        if check != check_word(nth, message, whole) || lead < 0 || (lead == 0 && message != this) {
            return Ok(len);
        }
        if lead > 0 {
            let detail = "the peer stated more lengths than the mailbox holds";
            return Err(Fault::new(Stage::Receiving, Status::BAD_RESPONSE, detail));
        }
        self.taken = self.taken.wrapping_add(1);
        Ok(whole)
    }
}
