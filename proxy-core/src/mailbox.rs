//! What two of our daemons tell each other about direct landing, when the sender can lock little
//! memory. The adapter does the rest unaided, so this goes through a page of the receiver's.
//!
//! - The receiver counts its receives there. The sender reads that before it stages a whole
//!   message, so one that waits for a receive holds no staging.
//! - A write with immediate that is too long to stage whole is sent in fragments, and its receive
//!   reports only the last. The sender states the whole length there first.
//! - A shared queue's count is only a hint, so there the sender also reserves a receive, and reads
//!   when that is ready on the [bypass](crate::bypass).

use std::time::{Duration, Instant};

use mix_proto::model::{Op, Remote, Status};

use crate::fabric::{Fabric, Payload, Work};
use crate::fabric_qp::{FabricQp, Poster};
use crate::memory::Memory;
use crate::rings::{MAILBOX_LEN, Rings};
use crate::traffic::{Fault, Stage};

/// Messages that the receiver has had or has a receive for, as a wrapping little-endian `u32`. The
/// byte after it is 1 if they are a shared queue's, which other senders may use first.
const CREDITS: u64 = 0;
/// The reservations granted so far, the number of the receiver's bypass, and a check word.
const GRANT: u64 = 8;
/// The sender reads both at once.
const STATE_WORDS: usize = 5;
/// Where that read lands.
const CREDITS_READ: u64 = 64;
/// The first of the slots for lengths.
const LENGTHS: u64 = 128;
const SLOT: u64 = 16;
const SLOTS: u32 = 128;
const _: () = assert!(LENGTHS + SLOT * SLOTS as u64 <= MAILBOX_LEN);
/// In place of a length: the write only reserves its receive, and its immediate is the number of
/// the sender's bypass. No message is this long.
const RESERVES: u32 = u32::MAX;

fn slot_offset(nth: u32) -> u64 {
    LENGTHS + u64::from(nth % SLOTS) * SLOT
}

/// The last word of a slot or a grant. One that is half written, or never was, fails it.
fn check_word(nth: u32, message: u32, len: u32) -> u32 {
    !(nth ^ message.rotate_left(11) ^ len.rotate_left(22))
}

/// When to read the peer's mailbox again.
#[derive(Clone, Copy)]
pub struct Backoff {
    since: Instant,
    pub next: Instant,
}

impl Backoff {
    pub fn new(now: Instant) -> Self {
        Self { since: now, next: now }
    }

    /// Whether to read now. If so, it sets the time after.
    pub fn is_due(&mut self, now: Instant) -> bool {
        let due = self.next <= now;
        if due {
            // Asking ever more seldom adds an eighth to the wait, and costs a long one nothing.
            let pause = (now - self.since) / 8;
            self.next = now + pause.clamp(Duration::from_micros(200), Duration::from_millis(250));
        }
        due
    }
}

/// The sender's half.
pub struct MailboxSender {
    peer: Remote,
    /// The peer's count of receives, as last read.
    credits: u32,
    /// Those receives are a shared queue's.
    pub shared: bool,
    asking: bool,
    /// Lengths stated so far.
    stated: u32,
    /// Messages posted so far, of which a reservation is one.
    messages: u32,
    /// Reservations asked for so far.
    reservations: u32,
    /// The grant, as last read.
    grant: [u32; 3],
}

impl MailboxSender {
    pub fn new(peer: Remote) -> Self {
        let (credits, shared, asking, stated, messages, reservations, grant) = Default::default();
        Self { peer, credits, shared, asking, stated, messages, reservations, grant }
    }

    /// Whether the message with this number, from 0, will find a receive.
    pub fn has_credit(&self, message: u32) -> bool {
        self.credits.wrapping_sub(message).cast_signed() > 0
    }

    /// Reads the peer's count and grant, unless that is under way.
    pub fn ask<F: Fabric + ?Sized, M: Memory>(
        &mut self,
        fabric: &mut F,
        qp: &mut FabricQp,
        rings: &Rings<M>,
    ) {
        if qp.has_room(1) && !std::mem::replace(&mut self.asking, true) {
            let sges = [rings.sge(rings.mailbox_offset() + CREDITS_READ, 4 * STATE_WORDS as u32)];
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
        let mut words = [[0; 4]; STATE_WORDS];
        rings.memory.read(rings.mailbox_offset() + CREDITS_READ, words.as_flattened_mut());
        let [credits, shared, grant @ ..] = words.map(u32::from_le_bytes);
        (self.credits, self.shared, self.grant, self.asking) = (credits, shared != 0, grant, false);
    }

    /// Uses up a receive of the peer's, for a send that will come from our bypass with this number.
    pub fn reserve<F: Fabric + ?Sized>(&mut self, fabric: &mut F, qp: &mut FabricQp, bypass: u32) {
        self.announce(fabric, qp, Some(RESERVES));
        self.reservations = self.reservations.wrapping_add(1);
        let (op, payload) = (Op::WriteImm(self.peer, bypass.to_le_bytes()), Payload::Inline(&[]));
        qp.post(fabric, Poster::Reservation, &Work { op, payload, solicited: false, lazy: false });
    }

    /// The number of the peer's bypass, once the receive that was reserved last is posted there.
    pub fn granted(&self) -> Option<u32> {
        let [count, bypass, check] = self.grant;
        (count == self.reservations && check == check_word(count, bypass, 0)).then_some(bypass)
    }

    /// Counts the message that is posted next. A length that its verb will not show lands before
    /// it.
    pub fn announce<F: Fabric + ?Sized>(
        &mut self,
        fabric: &mut F,
        qp: &mut FabricQp,
        len: Option<u32>,
    ) {
        let (nth, message) = (self.stated, self.messages);
        self.messages = message.wrapping_add(1);
        let Some(len) = len else { return };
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
    /// Reservations granted so far.
    granted: u32,
}

/// What has used up a receive.
pub enum Arrival {
    /// A message of this length.
    Message(u32),
    Reservation,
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

    /// Says that the next reserved receive is posted on our bypass, which has this number.
    pub fn grant<M: Memory>(&mut self, rings: &Rings<M>, bypass: u32) {
        self.granted = self.granted.wrapping_add(1);
        let words = [self.granted, bypass, check_word(self.granted, bypass, 0)];
        let words = words.map(u32::to_le_bytes);
        rings.memory.place(rings.mailbox_offset() + GRANT, words.as_flattened());
    }

    /// Counts a message that the fabric reports as `len` bytes, and says what it really is.
    pub fn arrived<M: Memory>(&mut self, rings: &Rings<M>, len: u32) -> Result<Arrival, Fault> {
        let this = self.messages;
        self.messages = this.wrapping_add(1);
        let mut words = [[0; 4]; 4];
        rings
            .memory
            .read(rings.mailbox_offset() + slot_offset(self.taken), words.as_flattened_mut());
        let [nth, message, whole, check] = words.map(u32::from_le_bytes);
        let lead = nth.wrapping_sub(self.taken).cast_signed();
        if check != check_word(nth, message, whole) || lead < 0 || (lead == 0 && message != this) {
            return Ok(Arrival::Message(len));
        }
        if lead > 0 {
            let detail = "the peer stated more lengths than the mailbox holds";
            return Err(Fault::new(Stage::Receiving, Status::BAD_RESPONSE, detail));
        }
        self.taken = self.taken.wrapping_add(1);
        Ok(if whole == RESERVES { Arrival::Reservation } else { Arrival::Message(whole) })
    }
}
