//! Posting work: the checks, the depths, and the payloads that travel in the ring.

use arrayvec::ArrayVec;
use mix_proto::ext::{encode_carrying, encode_datagram, encode_post, encode_receive};
use mix_proto::model::{
    Completion, Data, Datagram, MAX_CARRIED, MAX_DATAGRAM, MAX_INLINE, MAX_SEGMENTS, Op, Opcode,
    Opened, Post, QpState as VerbsState, Receive, ReceiveQueue, SHORT_MESSAGE, Segment, Segments,
    Status,
};
use mix_shm::Pushed;

use super::datagram::{Destination, Waiting};
use super::objects::{completion, unknown};
use super::qp::{Driver, Qp, QpState, Transport};
use super::records::with_short;
use super::session::Session;
use super::wakeups::Topics;
use super::work_queue::{Posted, Receives, Sent, receive_id};
use crate::error::{Error, ErrorKind, Result};

/// With this many requests outstanding, nobody waits for the next one's hand-off, and a copy job
/// does as well as carrying.
const MOST_CARRIED: usize = 128;

/// Why something was not posted.
enum Obstacle {
    /// Its queue is at its depth.
    Depth,
    /// The submission ring is full.
    Ring,
    Refused(Box<Error>),
}

impl From<Error> for Obstacle {
    #[cold]
    fn from(error: Error) -> Self {
        Self::Refused(Box::new(error))
    }
}

/// On success, whether the daemon may have to be woken.
type Attempt = Result<bool, Obstacle>;

/// How one piece of work is posted.
#[derive(Clone, Copy)]
pub(super) struct Poster<'a> {
    pub session: &'a Session,
    pub info: &'a Opened,
    /// What its completion's entry will carry.
    pub tag: u32,
    /// Whether to show it to the daemon now.
    pub publish: bool,
}

/// Checks a list, and says whether it has empty segments.
#[inline(always)]
fn has_empty(list: &[Segment]) -> Result<bool> {
    if list.len() > MAX_SEGMENTS {
        return Err(Error::invalid(format!("a request has at most {MAX_SEGMENTS} segments")));
    }
    Ok(list.iter().any(|segment| segment.len == 0))
}

/// The list without those, which need no region.
#[cold]
fn nonempty(list: &[Segment]) -> Segments {
    list.iter().copied().filter(|segment| segment.len > 0).collect()
}

#[inline]
fn length(data: Data<'_>) -> u64 {
    match data {
        Data::Inline(bytes) => bytes.len() as u64,
        Data::Segments([only]) => only.len.into(),
        Data::Segments(list) => list.iter().map(|segment| u64::from(segment.len)).sum(),
    }
}

/// The most bytes that the daemon takes within a request.
#[inline]
fn carried(opened: &Opened) -> usize {
    (opened.max_carried as usize).clamp(MAX_INLINE, MAX_CARRIED)
}

/// Refuses what cannot work.
#[inline]
fn check(post: &Post<'_>, qp: &Qp, max_message: u32, max_inline: usize) -> Result<()> {
    let len = length(post.data);
    match (post.op, post.data) {
        (Op::Atomic(..), Data::Segments([] | [Segment { len: 8, .. }]) | Data::Inline([])) => {}
        (Op::Atomic(..), _) => {
            return Err(Error::invalid(
                "an atomic takes no local memory, or one segment of 8 bytes",
            ));
        }
        (Op::Read(_), Data::Inline(_)) => {
            return Err(Error::invalid("a read needs registered memory to land in"));
        }
        (_, Data::Inline(bytes)) if bytes.len() > max_inline => {
            let why = format!(
                "at most {max_inline} bytes can be sent from unregistered memory: use a buffer"
            );
            return Err(Error::new(ErrorKind::TooLong, why));
        }
        _ if len > u64::from(max_message) => {
            let why = format!(
                "{len} bytes exceed the daemon's {max_message}: split them, or raise max_message_mb"
            );
            return Err(Error::new(ErrorKind::TooLong, why));
        }
        _ => {}
    }
    let (peer, what) = match (post.op, &qp.state) {
        (Op::Read(_), QpState::Connected(peer)) if !peer.can_read => (peer, "RDMA reads"),
        (Op::Atomic(..), QpState::Connected(peer)) if !peer.can_atomic => (peer, "atomics"),
        _ => return Ok(()),
    };
    let why = format!(
        "the peer {} did not offer {what} when connecting: it is an original daemon, or an adapter \
         on the way lacks them",
        peer.name
    );
    Err(Error::new(ErrorKind::Unsupported, why))
}

impl Poster<'_> {
    #[inline]
    pub fn post(self, post: &Post<'_>) -> Result<()> {
        self.submit_post(post, Self::try_post)
    }

    pub fn datagram(self, post: &Post<'_>, to: &Destination) -> Result<()> {
        self.submit_post(post, |this, post| this.try_datagram(post, to))
    }

    /// The work is not copied unless it must be: that would wait for the stores that made it.
    #[inline(always)]
    fn submit_post(
        self,
        post: &Post<'_>,
        attempt: impl Fn(&Self, &Post<'_>) -> Attempt,
    ) -> Result<()> {
        if let Data::Segments(list) = post.data
            && has_empty(list)?
        {
            let list = &nonempty(list);
            return self.submit(|| attempt(&self, &Post { data: Data::Segments(list), ..*post }));
        }
        self.submit(|| attempt(&self, post))
    }

    #[inline]
    pub fn receive(self, receive: &Receive<'_>) -> Result<()> {
        if has_empty(receive.segments)? {
            let segments = &nonempty(receive.segments);
            return self.submit(|| self.try_receive(&Receive { segments, ..*receive }));
        }
        self.submit(|| self.try_receive(receive))
    }

    #[inline(always)]
    fn submit(self, attempt: impl Fn() -> Attempt) -> Result<()> {
        self.session.check_process()?;
        if attempt().or_else(|obstacle| self.overcome(obstacle, &attempt))? {
            self.session.wake_daemon();
        }
        Ok(())
    }

    /// Looks at the notices, which may free slots, and waits for room in the ring.
    #[cold]
    fn overcome(self, obstacle: Obstacle, attempt: &dyn Fn() -> Attempt) -> Result<bool> {
        let mut outcome = Err(obstacle);
        if let Err(Obstacle::Depth) = outcome {
            // Another thread may be in the middle of the very notice that frees a slot.
            self.session.catch_up();
            let ready = || Some(attempt()).filter(|it| !matches!(it, Err(Obstacle::Depth)));
            let looked = self.session.wait_until(Topics::NONE, Some(Default::default()), ready)?;
            outcome = looked.unwrap_or(outcome);
        }
        if let Err(Obstacle::Ring) = outcome {
            let ready = || {
                // The ring may be full of what this or another thread has not shown the daemon.
                self.session.publish();
                Some(attempt()).filter(|it| !matches!(it, Err(Obstacle::Ring)))
            };
            outcome = self.session.wait_until(Topics::ROOM, None, ready)?.unwrap_or(outcome);
        }
        outcome.map_err(|obstacle| match obstacle {
            Obstacle::Refused(error) => *error,
            Obstacle::Depth | Obstacle::Ring => {
                let why = "the queue is at its depth: take completions first, or make it deeper";
                Error::new(ErrorKind::QueueFull, why)
            }
        })
    }

    /// Called under the lock of the work's queue, which keeps that queue's records in order.
    #[inline(always)]
    fn push(self, encode: impl FnOnce(&mut [u64]) -> usize) -> Attempt {
        with_short(
            #[inline(always)]
            |record| {
                let words = encode(record);
                self.push_record(&record[..words])
            },
        )
    }

    #[inline(always)]
    fn push_record(self, record: &[u64]) -> Attempt {
        match self.session.push(record, self.publish) {
            Pushed::Full => Err(Obstacle::Ring),
            pushed => Ok(pushed == Pushed::Published),
        }
    }

    /// The segments of `post` and their length, if their bytes had better travel in the ring.
    #[inline(always)]
    fn worth_carrying<'p>(self, post: &Post<'p>, qp: &Qp) -> Option<(&'p [Segment], usize)> {
        let (Op::Send | Op::SendImm(_) | Op::Write(_) | Op::WriteImm(..), Data::Segments(list)) =
            (&post.op, post.data)
        else {
            return None;
        };
        let len = length(post.data) as usize;
        // Behind a fence, the bytes may be those that an earlier read has yet to bring.
        let worth = len <= carried(self.info)
            && !post.fence
            && (len <= MAX_INLINE
                || (qp.sends.len() < MOST_CARRIED
                    && (len > SHORT_MESSAGE || qp.sends.can_carry(len))))
            && self.session.objects.regions.is_ordinary(list.first()?.region);
        worth.then_some((list, len))
    }

    /// Posts a request with the bytes of `list` inside. `None` if it must go the usual way after all.
    fn push_carrying(
        self,
        qp: &mut Qp,
        (wire, sent): (Post<'_>, Sent),
        (list, len): (&[Segment], usize),
    ) -> Option<Attempt> {
        let domain = qp.domain;
        let push = |wire: &Post<'_>, record: &mut [u64]| {
            let (words, room) = encode_carrying(wire, len, record);
            self.session.objects.regions.gather_ordinary(domain, list, room)?;
            Some(self.push_record(&record[..words]))
        };
        if len <= SHORT_MESSAGE {
            let carried = if len > MAX_INLINE { len as u16 } else { 0 };
            let attempt = with_short(|record| push(&wire, record))?;
            return Some(attempt.inspect(|_| qp.sends.push(Sent { carried, ..sent })));
        }
        // A long one needs the client's turn, which its completion passes on, and waits for no room.
        let mut attempt = None;
        let turn = self.session.long_record.try_with(len, |record| {
            attempt = push(&Post { signaled: true, ..wire }, record);
            matches!(attempt, Some(Ok(_)))
        })?;
        qp.sends.push_long(sent, turn);
        attempt
    }

    fn try_post(&self, post: &Post<'_>) -> Attempt {
        let mut qp = self.session.objects.qp(post.qp)?;
        self.session.alive()?;
        qp.check_open(true)?;
        if let Transport::Datagram(_) = qp.transport {
            return Err(Error::invalid("a datagram needs a destination").into());
        }
        // Verbs programs choose their own limit for inline data.
        let max_inline = match qp.driver {
            Driver::Verbs => carried(self.info).min(SHORT_MESSAGE),
            _ => MAX_INLINE,
        };
        check(post, &qp, self.info.max_message, max_inline)?;
        if qp.sends.is_full() {
            return Err(Obstacle::Depth);
        }
        let (position, reported) = (qp.sends.next_position(), qp.sends.must_report(post.signaled));
        let wire = || Post { id: position, signaled: reported, ..*post };
        let (id, tag, opcode, signaled) = (post.id, self.tag, post.op.opcode(), post.signaled);
        let sent = Sent { id, tag, opcode, signaled, carried: 0 };
        if let Some(payload) = self.worth_carrying(post, &qp)
            && let Some(attempt) = self.push_carrying(&mut qp, (wire(), sent), payload)
        {
            return attempt;
        }
        let published = self.push(|record| encode_post(&wire(), record))?;
        qp.sends.push(sent);
        Ok(published)
    }

    fn try_receive(&self, receive: &Receive<'_>) -> Attempt {
        let objects = &self.session.objects;
        let handle = match receive.queue {
            ReceiveQueue::Qp(handle) => handle,
            ReceiveQueue::Shared(handle) => return self.try_shared_receive(handle, receive),
        };
        let mut qp = objects.qp(handle)?;
        if matches!(qp.transport, Transport::Datagram(_)) && self.session.has_notices() {
            // A datagram that came while there was no receive must not find this one.
            drop(qp);
            self.session.catch_up();
            qp = objects.qp(handle)?;
        }
        qp.check_open(false)?;
        if qp.options.srq.is_some() {
            let why = "the queue pair takes its receives from a shared queue: post them there";
            return Err(Error::invalid(why).into());
        }
        let qp = &mut *qp;
        let Transport::Datagram(datagrams) = &mut qp.transport else {
            return self.add_receive(&mut qp.receives, 0, receive);
        };
        self.hold_receive(&mut qp.receives, &mut datagrams.waiting, receive)?;
        if qp.verbs_state == VerbsState::Error {
            self.session.wakeups.wake(objects.flush_receives(qp));
        }
        Ok(false)
    }

    #[inline]
    fn try_shared_receive(self, handle: u32, receive: &Receive<'_>) -> Attempt {
        let mut srq = self.session.objects.srq(handle)?;
        if srq.held.is_some() && self.session.has_notices() {
            // As for a datagram queue pair's own receives.
            drop(srq);
            self.session.catch_up();
            srq = self.session.objects.srq(handle)?;
        }
        if srq.closed_to_work {
            return Err(unknown("shared receive queue", handle).into());
        }
        let srq = &mut *srq;
        match &mut srq.held {
            Some(held) => self.hold_receive(&mut srq.receives, held, receive),
            None => self.add_receive(&mut srq.receives, handle, receive),
        }
    }

    /// Gives the daemon the receives that a shared queue holds, and all later ones.
    pub fn hand_over(self, handle: u32) -> Result<()> {
        self.submit(|| {
            let (mut srq, mut published) = (self.session.objects.srq(handle)?, false);
            while let Some(held) = &mut srq.held
                && let Some((key, segments)) = held.front()
            {
                let (queue, id) = (ReceiveQueue::Shared(handle), receive_id(handle, *key));
                let wire = Receive { queue, id, segments };
                // The daemon must be awake to make room.
                published |= self
                    .push(|record| encode_receive(&wire, record))
                    .inspect_err(|_| self.session.wake_daemon())?;
                held.pop_front();
            }
            srq.held = None;
            Ok(published)
        })
    }

    #[inline]
    fn hold_receive(
        self,
        receives: &mut Receives,
        waiting: &mut Waiting,
        receive: &Receive<'_>,
    ) -> Attempt {
        self.session.alive()?;
        if receives.is_full() {
            return Err(Obstacle::Depth);
        }
        waiting.push_back((receives.next_key(), receive.segments.iter().copied().collect()));
        receives.push(Posted { id: receive.id, tag: self.tag });
        Ok(false)
    }

    #[inline(always)]
    fn add_receive(self, receives: &mut Receives, srq: u32, receive: &Receive<'_>) -> Attempt {
        self.session.alive()?;
        if receives.is_full() {
            return Err(Obstacle::Depth);
        }
        let wire = Receive { id: receive_id(srq, receives.next_key()), ..*receive };
        let published = self.push(|record| encode_receive(&wire, record))?;
        receives.push(Posted { id: receive.id, tag: self.tag });
        Ok(published)
    }

    /// The request is over once its bytes are in the ring.
    fn try_datagram(&self, post: &Post<'_>, to: &Destination) -> Attempt {
        let objects = &self.session.objects;
        let mut qp = objects.qp(post.qp)?;
        self.session.alive()?;
        qp.check_open(true)?;
        let Transport::Datagram(datagrams) = &qp.transport else {
            return Err(Error::invalid("the queue pair is not for datagrams").into());
        };
        let immediate = match post.op {
            Op::Send => None,
            Op::SendImm(bytes) => Some(bytes),
            _ => return Err(Error::invalid("a datagram queue pair can only send").into()),
        };
        let len = length(post.data);
        if len > MAX_DATAGRAM as u64 {
            let why = format!("{len} bytes exceed a datagram's {MAX_DATAGRAM}");
            return Err(Error::new(ErrorKind::TooLong, why).into());
        }
        if qp.sends.is_full() {
            return Err(Obstacle::Depth);
        }
        let mut room = ArrayVec::<u8, MAX_DATAGRAM>::new();
        let bytes = match post.data {
            _ if qp.verbs_state == VerbsState::Error => Err(Status::FLUSHED),
            Data::Inline(bytes) => Ok(bytes),
            Data::Segments(list) => {
                room.extend(std::iter::repeat_n(0, len as usize));
                objects.regions.gather(qp.domain, list, &mut room).ok_or(Status::LOCAL_PROTECTION)
            }
        };
        let ended = |status| completion(post.qp, post.id, Opcode::Send, status);
        let (done, published) = match bytes {
            Ok(bytes) => {
                let (peer, qkey, solicited) = (to.peer, datagrams.qkey_for(to), post.solicited);
                let datagram = Datagram { qp: post.qp, peer, qkey, immediate, solicited, bytes };
                let published = self.push(|record| encode_datagram(&datagram, record))?;
                (Completion { len: len as u32, ..ended(Status::SUCCESS) }, published)
            }
            Err(status) => (ended(status), false),
        };
        let mut topics = objects.complete_send(&mut qp, done, post.signaled, self.tag);
        if !done.status.is_ok() {
            qp.verbs_state = VerbsState::Error;
            topics |= objects.flush_receives(&mut qp);
        }
        drop(qp);
        self.session.wakeups.wake(topics);
        Ok(published)
    }
}

#[cfg(test)]
mod tests {
    use mix_proto::model::{Atomic, PeerInfo, Remote};

    use super::*;

    #[test]
    fn what_the_peer_did_not_offer_is_refused_with_the_reason() {
        let remote = Remote::default();
        for (can_read, can_atomic) in [(false, false), (true, false), (false, true)] {
            let (dialect, addr, service, private, image, principal) = Default::default();
            let name = "old".into();
            let peer = PeerInfo {
                dialect,
                addr,
                service,
                name,
                can_read,
                can_atomic,
                private,
                image,
                principal,
            };
            let mut qp = Qp::new(1, Default::default(), Transport::Reliable, Driver::Handshake);
            qp.state = QpState::Connected(peer.into());
            for (op, allowed, what) in [
                (Op::Write(remote), true, "writes"),
                (Op::Read(remote), can_read, "RDMA reads"),
                (Op::Atomic(remote, Atomic::FetchAdd(1)), can_atomic, "atomics"),
            ] {
                let (data, [signaled, fence, solicited]) = (Data::Segments(&[]), [false; 3]);
                let post = Post { qp: 1, id: 0, op, data, signaled, fence, solicited };
                match check(&post, &qp, 1, MAX_INLINE) {
                    Err(error) if !allowed => {
                        assert_eq!(error.kind(), ErrorKind::Unsupported);
                        assert!(error.to_string().contains(&format!("old did not offer {what}")));
                    }
                    other => assert!(allowed && other.is_ok(), "{what}"),
                }
            }
        }
    }
}
