//! Plain MIX, the protocol of uDAPL's MCM provider, as a [`Link`].
//!
//! A [`Session`] turns the client's messages into the core's requests, and keeps what only plain
//! MIX has: completion queues, protection zones and the client's contexts. It does no I/O; the
//! bytes and the copies go through a [`Transport`].

mod connections;
mod inbox;
mod opening;
mod outbox;
mod profile;
mod resources;
#[cfg(test)]
mod tests;
mod transport;
mod work;

use std::collections::VecDeque;
use std::sync::Arc;

use mcm_proto::{Kind, QpAddr};
use mix_proto::model::{Completion, CopyJob, Error, Event, Opened, Reply, Request};
use mix_proto::v5::{self, FromClient, Header, Version};

pub use profile::{Card, Profile};
pub use transport::{Channel, Transport};

use crate::{Incoming, Link, Settings};
use connections::Connections;
use inbox::Inbox;
use outbox::Outbox;
use resources::Resources;

/// What a client did wrong, in words. It is dropped for it.
type Violation = String;

/// What a message from the client comes to.
enum Step<M> {
    /// Nothing that concerns the core.
    Done,
    /// A request, and what to do with its reply.
    Ask(Request<M>, Pending),
    Post(v5::Work),
    Receive(v5::Work),
}

/// The message whose request is with the core.
enum Pending {
    Open(v5::Open),
    Domain(v5::Open, Box<Client>),
    QueryPort(Header),
    MrCreate(v5::Mr),
    MrFree(v5::Mr),
    QpCreate(v5::Qp),
    QpFree(Header),
    Listen(v5::Listen),
    ListenFree(Header),
    Connect(Box<v5::Cm>),
    Accept {
        qp: u32,
    },
    /// The client expects no reply.
    Silent,
}

/// What IA_OPEN settled.
struct Client {
    opened: Opened,
    kind: Kind,
    domain: u32,
    /// The address of the client's own adapter.
    adapter: QpAddr,
    attributes: v5::PathAttributes,
}

enum Life {
    Running,
    /// The core has yet to be told.
    Ending(Option<Violation>),
    Ended,
}

/// One plain MIX client, from its IA_OPEN on.
pub struct Session<T: Transport> {
    transport: T,
    settings: Arc<Settings>,
    profile: Arc<Profile>,
    card: Card,
    life: Life,
    /// That of the first message.
    version: Version,
    client: Option<Box<Client>>,
    inbox: Inbox,
    outbox: Outbox,
    pending: Option<Pending>,
    /// Requests of our own. They go before the client's next one, so they cannot pile up.
    errands: VecDeque<(Request<T::Memory>, Pending)>,
    /// `next` found nothing, and nothing has happened since.
    idle: bool,
    resources: Resources,
    connections: Connections,
    segments: mix_proto::model::Segments,
}

impl<T: Transport> Session<T> {
    /// Starts a session with a client whose three endpoints are connected.
    pub fn new(transport: T, settings: Arc<Settings>, profile: Arc<Profile>, card: Card) -> Self {
        Self {
            transport,
            settings,
            profile,
            card,
            life: Life::Running,
            version: Version::V5,
            client: None,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            pending: None,
            errands: VecDeque::new(),
            idle: false,
            resources: Resources::default(),
            connections: Connections::default(),
            segments: mix_proto::model::Segments::new(),
        }
    }

    /// The transport, to tell it what has become ready.
    pub fn transport_mut(&mut self) -> &mut T {
        self.idle = false;
        &mut self.transport
    }

    /// Takes messages until one concerns the core. `Step::Done` means that there is none.
    fn advance(&mut self) -> Result<Step<T::Memory>, Violation> {
        if self.pending.is_none()
            && let Some((request, pending)) = self.errands.pop_front()
        {
            return Ok(Step::Ask(request, pending));
        }
        // A flood of messages that we answer ourselves must not keep the worker from others.
        for _ in 0..64 {
            let Some(message) = self.inbox.next(&mut self.transport, self.pending.is_none())?
            else {
                self.idle = true;
                break;
            };
            match self.handle(message)? {
                Step::Done => {}
                step => return Ok(step),
            }
        }
        Ok(Step::Done)
    }

    fn handle(&mut self, message: FromClient) -> Result<Step<T::Memory>, Violation> {
        let version = self.inbox.version();
        let Some(client) = &self.client else {
            let FromClient::Open(open) = message else {
                return Err("it did not begin with IA_OPEN and await the reply".into());
            };
            self.version = Version::from_wire(version).unwrap_or(Version::V5);
            return Ok(self.open(open));
        };
        if version != self.version as u8 {
            return Err(format!("it changed to MIX version {version} after its IA_OPEN"));
        }
        let (kind, domain, adapter) = (client.kind, client.domain, client.adapter);
        Ok(match message {
            FromClient::Send(work) => Step::Post(work),
            FromClient::Receive(_) if !kind.uses_rings() => {
                return Err("it posted a receive, which an MSS client does on its own".into());
            }
            FromClient::Receive(work) => Step::Receive(work),
            FromClient::Open(_) => return Err("it sent a second IA_OPEN".into()),
            FromClient::ProviderAttributes(header) => self.provider_attributes(header),
            FromClient::QueryDevice(header) => self.query_device(header),
            FromClient::QueryPort(header) => Step::Ask(Request::Query, Pending::QueryPort(header)),
            FromClient::MmapAlloc(mmap) => self.map_ring(mmap),
            FromClient::MmapFree(mmap) => self.unmap_ring(mmap),
            FromClient::PzCreate(pz) => self.create_zone(pz),
            FromClient::PzFree(pz) => self.free_zone(pz),
            FromClient::MrCreate(mr) => self.create_region(mr, kind, domain),
            FromClient::OldMrCreate(mr) => self.create_old_region(mr),
            FromClient::MrFree(mr) => self.free_region(mr),
            FromClient::CqCreate(cq) => self.create_cq(cq),
            FromClient::CqFree(header) => self.free_cq(header),
            FromClient::QpCreate(qp) => self.create_qp(qp, kind, domain, adapter),
            FromClient::QpFree(header) => self.free_qp(header),
            FromClient::Listen(listen) => self.listen(listen, domain),
            FromClient::ListenFree(header) => self.unlisten(header),
            FromClient::Connect(cm) => self.connect(cm),
            FromClient::Accept(cm) => self.accept(&cm, kind),
            FromClient::Reject(cm) => self.reject(&cm),
            FromClient::Rtu(cm) => self.confirm(&cm),
            FromClient::Disconnect(cm) => self.disconnect(&cm),
            FromClient::Nothing => Step::Done,
        })
    }

    fn end(&mut self, violation: Option<Violation>) {
        if matches!(self.life, Life::Running) {
            self.life = Life::Ending(violation);
        }
    }
}

impl<T: Transport> Link for Session<T> {
    type Memory = T::Memory;

    fn next(&mut self) -> Option<Incoming<'_, T::Memory>> {
        if matches!(self.life, Life::Running) {
            self.idle = false;
            match self.advance().and_then(|step| self.check(step)) {
                Ok(Step::Ask(request, pending)) => {
                    self.pending = Some(pending);
                    return Some(Incoming::Request(request));
                }
                Ok(Step::Post(work)) => return Some(Incoming::Post(self.post(&work))),
                Ok(Step::Receive(work)) => return Some(Incoming::Receive(self.receive(&work))),
                // What it sent before it left has been served by now.
                Ok(Step::Done) if self.idle && self.pending.is_none() && self.hung_up() => {
                    self.end(None);
                }
                Ok(Step::Done) => return None,
                Err(violation) => self.end(Some(violation)),
            }
        }
        self.outbox.flush(&mut self.transport);
        match std::mem::replace(&mut self.life, Life::Ended) {
            Life::Ending(violation) => Some(Incoming::Closed(violation)),
            _ => None,
        }
    }

    fn hung_up(&self) -> bool {
        self.transport.hung_up()
    }

    fn reply(&mut self, reply: Result<Reply, Error>) {
        self.idle = false;
        if let Err(error) = &reply {
            // Plain MIX has no room for the cause, so only the log can tell.
            tracing::debug!(target: "cm", "a plain client was refused: {:?}", error.message);
        }
        match self.pending.take() {
            Some(Pending::Open(open)) => self.opened(open, reply),
            Some(Pending::Domain(open, client)) => self.domain_created(open, client, reply),
            Some(Pending::QueryPort(header)) => self.port_queried(header, reply),
            Some(Pending::MrCreate(mr)) => self.region_created(mr, reply),
            Some(Pending::MrFree(mr)) => self.region_freed(&mr, reply.is_ok()),
            Some(Pending::QpCreate(qp)) => self.qp_created(qp, reply),
            Some(Pending::QpFree(header)) => self.qp_freed(header),
            Some(Pending::Listen(listen)) => self.listening(listen, reply),
            Some(Pending::ListenFree(header)) => self.outbox.reply_after_events(header),
            Some(Pending::Connect(cm)) => self.connecting(*cm, reply.is_ok()),
            Some(Pending::Accept { qp }) if reply.is_err() => self.accept_refused(qp),
            Some(Pending::Accept { .. } | Pending::Silent) | None => {}
        }
    }

    fn event(&mut self, event: Event) {
        match event {
            Event::Request { listener, request, peer } => self.requested(listener, request, &peer),
            Event::Replied { qp, peer } => self.replied(qp, &peer),
            Event::Established { qp, .. } => self.established(qp),
            Event::Failed { qp, error, image } => self.failed(qp, &error, image.as_deref()),
            Event::Disconnected { qp, .. } => self.disconnected(qp),
            // MIX has no message for these. The client sees the hang-up.
            Event::Port { .. } | Event::Closing(_) => {}
        }
    }

    fn complete(&mut self, completion: &Completion) {
        if let Some((cq, context)) = self.resources.queue_for(completion) {
            self.outbox.complete(self.version, cq, context, work::wc(completion));
        }
    }

    fn congested(&self) -> bool {
        self.outbox.congested() && !self.hung_up()
    }

    fn staging(&self) -> &T::Memory {
        self.transport.staging()
    }

    fn copy(&mut self, token: u64, job: &CopyJob) {
        self.transport.copy(token, job);
    }

    fn copied(&mut self) -> Option<(u64, Result<(), i32>)> {
        self.transport.copied()
    }

    fn copies_in_order(&self) -> bool {
        self.transport.copies_in_order()
    }

    fn flush(&mut self) {
        self.outbox.flush(&mut self.transport);
        self.transport.flush();
    }

    fn rest(&mut self) -> bool {
        let has_errand = self.pending.is_none() && !self.errands.is_empty();
        let quiet = match self.life {
            Life::Running => self.congested() || (self.idle && !has_errand),
            Life::Ending(_) => false,
            Life::Ended => true,
        };
        // A client that is held back sleeps with messages unread, so its copies are always armed.
        self.transport.rest() && quiet
    }

    fn resume(&mut self) {
        self.transport.resume();
    }
}
