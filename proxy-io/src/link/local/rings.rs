//! The link of a client that uses the ring extension.

use std::collections::VecDeque;
use std::io;

use mio::{Interest, Registry, Token};
use mix_proto::ext::{
    Extent, Layout, MAX_SUBMISSION_WORDS, Malformed, Scratch, Submission, control,
    encode_completion, encode_datagram, encode_delivery, encode_event, encode_reply, notice_words,
    record_words,
};
use mix_proto::model::{Completion, CopyJob, Datagram, Error, Event, Reply};
use mix_shm::{Consumer, Producer, SleepFlag, ring_bell};
use proxy_core::handover::Imported;
use proxy_core::{Identity, Incoming, Link, Memory};
use saved_state as saved;

use super::requests::Requests;
use super::socket::Passed;
use super::{Channel, ClientSocket, Copier, Leftovers};
use crate::handover::{self, Outgoing};
use crate::{LinkDriver, Mem};

/// With this many words of notices waiting for room, 32768 completions, a client is congested.
const CONGESTED: usize = 128 << 10;

struct RingLink {
    requests: Requests,
    ev: ClientSocket,
    /// It also knows whether the link is closed, and why.
    copier: Copier,
    submissions: Consumer,
    notices: Producer,
    waiter: SleepFlag,
    layout: Layout,
    /// Notices that wait for room in their ring.
    backlog: VecDeque<u64>,
    /// Words of the backlog, up to the end of its last delivery. New jobs wait for them.
    undelivered: usize,
    /// A whole request waits for the work posted before it, which ends at this position.
    held: Option<u64>,
    answering: bool,
    /// Whether we gave slots of the submission ring back since the last flush.
    released: bool,
    /// These two are as long as the longest record so far.
    record: Vec<u64>,
    long_notice: Vec<u64>,
    scratch: Scratch,
}

/// Makes the link of a client whose role is [`super::Role::Rings`].
pub fn ring_link(channel: Channel) -> Box<dyn LinkDriver> {
    Box::new(RingLink::new(channel))
}

/// Restores the link of a client and maps its shared regions, within the budget of `identity`.
pub fn import(
    client: &saved::Client,
    identity: Identity,
    descriptors: &mut handover::Incoming,
    leftovers: &Leftovers,
) -> io::Result<Imported<Mem, dyn LinkDriver>> {
    let (saved, account) = (&client.link, (leftovers, identity.principal.uid));
    let channel = Channel::restore(saved, descriptors, account, &identity.budget)?;
    let mut link = RingLink {
        submissions: Consumer::resume(channel.area.ring(control::SUBMISSIONS), saved.submissions),
        notices: Producer::resume(channel.area.ring(control::NOTICES), saved.notices),
        backlog: saved.backlog.clone().into(),
        undelivered: saved.backlog.len(),
        answering: saved.answering,
        ..RingLink::new(channel)
    };
    let mut passed = |names: &mut dyn Iterator<Item = saved::Descriptor>| {
        let memfds = names.map(|name| descriptors.take(name)).collect::<io::Result<_>>()?;
        io::Result::Ok(Passed { memfds, dropped: None })
    };
    link.requests.message.clone_from(&saved.request);
    link.requests.passed = passed(&mut saved.memfds.iter().copied())?;
    let mut memories = Vec::new();
    for (_, region) in &client.regions.entries {
        let saved::Store::Shared { pieces, .. } = &region.store else { continue };
        let extents: Vec<_> =
            pieces.iter().map(|piece| Extent { offset: piece.offset, len: piece.len }).collect();
        let memfds = passed(&mut pieces.iter().map(|piece| piece.memfd))?;
        memories.push(link.requests.mapper.map(&extents, memfds).map_err(io::Error::other)?);
    }
    Ok(Imported { identity, link: Box::new(link), memories })
}

impl RingLink {
    fn new(Channel { op, ev, copier, area, layout, budget }: Channel) -> Self {
        Self {
            requests: Requests::new(op, budget),
            ev,
            copier,
            submissions: Consumer::new(area.ring(control::SUBMISSIONS)),
            notices: Producer::new(area.ring(control::NOTICES)),
            waiter: area.flag(control::WAITER_ASLEEP),
            layout,
            backlog: VecDeque::new(),
            undelivered: 0,
            held: None,
            answering: false,
            released: false,
            record: Vec::new(),
            scratch: Scratch::default(),
            long_notice: Vec::new(),
        }
    }

    fn wants_request(&self) -> bool {
        self.requests.readable && !self.answering && self.held.is_none()
    }

    #[cold]
    fn read_request(&mut self) -> Result<(), Option<Malformed>> {
        if self.requests.read()? {
            self.held = Some(self.submissions.refresh()?);
        }
        Ok(())
    }

    #[inline]
    fn notify(&mut self, record: &[u64]) {
        // A fault shows again when the backlog is moved.
        if !self.backlog.is_empty() || self.notices.push(record) != Ok(true) {
            self.backlog.extend(record);
        }
    }

    /// The same for a record with `bytes` of payload that `encode` writes, returning its length.
    #[inline]
    fn notify_long(&mut self, bytes: usize, encode: impl FnOnce(&mut [u64]) -> usize) {
        let mut record = std::mem::take(&mut self.long_notice);
        record.resize(record.len().max(notice_words(bytes)), 0);
        let len = encode(&mut record);
        self.notify(&record[..len]);
        self.long_notice = record;
    }

    #[cold]
    fn move_backlog(&mut self) -> Result<(), Malformed> {
        while let Some(first) = self.backlog.front() {
            let len = record_words(*first);
            if !self.notices.has_room(len)? {
                break;
            }
            let (front, back) = self.backlog.as_slices();
            let split = len.min(front.len());
            self.notices.push(&front[..split])?;
            self.notices.push(&back[..len - split])?;
            self.backlog.drain(..len);
            self.undelivered = self.undelivered.saturating_sub(len);
        }
        Ok(())
    }
}

fn closed<'a>(copier: &Copier) -> Option<Incoming<'a, Mem>> {
    copier.closed().map(|fault| Incoming::Closed(fault.map(String::from)))
}

impl Link for RingLink {
    type Memory = Mem;

    #[inline]
    fn next(&mut self) -> Option<Incoming<'_, Mem>> {
        if self.wants_request()
            && !self.hung_up()
            && let Err(fault) = self.read_request()
        {
            self.copier.close(fault);
        }
        if self.hung_up() {
            return closed(&self.copier);
        }
        let position = self.submissions.position();
        if self.held.take_if(|after| *after <= position).is_some() {
            self.answering = true;
            match self.requests.take() {
                Ok(request) => return Some(Incoming::Request(request)),
                Err(refusal) => self.reply(Err(refusal)),
            }
        }
        let popped = match self.submissions.has_record() {
            Ok(false) => return None,
            Ok(true) => {
                self.submissions.pop_growing(&mut self.record, MAX_SUBMISSION_WORDS).transpose()?
            }
            Err(fault) => Err(fault),
        };
        self.released |= self.submissions.release();
        match popped.and_then(|record| Submission::decode(record, &mut self.scratch)) {
            Ok(Submission::Post(post)) => Some(Incoming::Post(post)),
            Ok(Submission::Receive(receive)) => Some(Incoming::Receive(receive)),
            Ok(Submission::Datagram(datagram)) => Some(Incoming::Datagram(datagram)),
            Err(fault) => {
                self.copier.close(Some(fault));
                closed(&self.copier)
            }
        }
    }

    #[inline]
    fn hung_up(&self) -> bool {
        self.copier.closed().is_some()
    }

    fn reply(&mut self, reply: Result<Reply, Error>) {
        self.answering = false;
        self.notify(&encode_reply(&reply));
    }

    fn event(&mut self, event: Event) {
        self.notify(&encode_event(&event));
    }

    #[inline]
    fn complete(&mut self, completion: &Completion) {
        let (record, len) = encode_completion(completion);
        self.notify(&record[..len]);
    }

    fn datagram(&mut self, datagram: &Datagram<'_>) {
        self.notify_long(datagram.bytes.len(), |record| encode_datagram(datagram, record));
    }

    #[inline]
    fn deliver(&mut self, completion: &Completion, window: u64, (memory, offset): (&Mem, u64)) {
        self.notify_long(completion.len as usize, |record| {
            let (words, room) = encode_delivery(completion, window, record);
            memory.read(offset, room);
            words
        });
        self.undelivered = self.backlog.len();
    }

    fn can_deliver(&self) -> bool {
        self.backlog.is_empty()
    }

    fn backlog(&self) -> usize {
        self.backlog.len() * size_of::<u64>()
    }

    fn congested(&self) -> bool {
        self.backlog.len() >= CONGESTED
    }

    fn staging(&self) -> &Mem {
        self.copier.staging()
    }

    fn copy(&mut self, token: u64, job: &CopyJob) {
        self.copier.copy(token, job);
    }

    fn copied(&mut self) -> Option<(u64, Result<(), i32>)> {
        self.copier.copied()
    }

    fn has_inherited_copies(&self) -> bool {
        self.copier.has_inherited_copies()
    }

    fn copies_in_order(&self) -> bool {
        true
    }

    fn flush(&mut self) -> bool {
        if !self.backlog.is_empty()
            && let Err(fault) = self.move_backlog()
        {
            self.copier.close(Some(fault));
        }
        // Notices first: a job may touch the bytes of an earlier delivery.
        let notices = self.notices.publish();
        let jobs = if self.undelivered == 0 { self.copier.publish() } else { self.copier.prompt() };
        if notices | std::mem::take(&mut self.released) | jobs {
            // A thread that waits does the copies too.
            if self.waiter.claim() {
                ring_bell(&self.ev);
            } else if jobs {
                self.copier.wake_helper();
            }
        }
        notices | jobs
    }

    fn rest(&mut self) -> bool {
        let was_closed = self.hung_up();
        self.copier.arm();
        self.flush();
        let copies_idle = self.copier.is_idle();
        if self.backlog.is_empty() {
            self.backlog.shrink_to(1024);
        }
        if self.hung_up() {
            return was_closed && copies_idle;
        }
        let nothing_to_read = self.congested()
            || (!self.wants_request()
                && self.held.is_none()
                && self.submissions.has_record() == Ok(false));
        copies_idle && nothing_to_read
    }

    fn resume(&mut self) {
        self.copier.resume();
    }
}

impl LinkDriver for RingLink {
    fn register(&mut self, registry: &Registry, first: Token) -> io::Result<()> {
        registry.register(&mut self.requests.op, first, Interest::READABLE)?;
        self.copier.register(registry, Token(first.0 + 1))
    }

    fn save(&self, descriptors: &mut Outgoing) -> saved::Link {
        let extent = |Extent { offset, len }| (offset, len);
        let mut link = saved::Link {
            op: descriptors.add(&self.requests.op),
            ev: descriptors.add(&self.ev),
            rings: self.layout.rings.map(extent),
            staging: extent(self.layout.staging),
            submissions: self.submissions.indices(),
            notices: self.notices.indices(),
            backlog: self.backlog.clone().into(),
            request: self.requests.message.clone(),
            memfds: self.requests.passed.memfds.iter().map(|fd| descriptors.add(fd)).collect(),
            answering: self.answering,
            ..saved::Link::default()
        };
        self.copier.save(&mut link, descriptors);
        link
    }

    fn ready(&mut self, index: usize, event: &mio::event::Event) {
        if index != 0 {
            self.copier.ready(event);
        } else if event.is_read_closed() || event.is_error() {
            self.copier.close(None);
        } else {
            self.requests.readable = true;
        }
    }
}
