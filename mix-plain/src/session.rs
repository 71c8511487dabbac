//! One client's session: which message goes to which table, and the link that the core sees.

use std::sync::Arc;

use mix_proto::model::{Completion, CopyJob, Error, ErrorCode, Event, Reply, Request, Segments};
use mix_proto::v5::{self, FromClient, flag, status};
use proxy_core::{Incoming, Link, Settings};

use crate::call::{Call, Pending};
use crate::connections::Connections;
use crate::device::{self, Device};
use crate::inbox::Inbox;
use crate::outbox::Outbox;
use crate::profile::{Card, Profile};
use crate::resources::Resources;
use crate::transport::Transport;
use crate::violation::Violation;
use crate::work;

/// Messages that we answer ourselves in one turn, so that a flood of them leaves the worker time
/// for other clients.
const MESSAGES_PER_TURN: usize = 64;

/// What a message from the client asks of the core.
enum Translated<M> {
    Call(Call<M>),
    Post(v5::Work),
    Receive(v5::Work),
}

enum State {
    Running,
    /// The core has yet to be told.
    Closing(Option<Violation>),
    Closed,
}

/// What a client has once its IA_OPEN has succeeded.
struct Client<M> {
    device: Device,
    resources: Resources,
    connections: Connections<M>,
}

/// One plain MIX client, from its IA_OPEN on.
pub struct Session<T: Transport> {
    transport: T,
    settings: Arc<Settings>,
    profile: Arc<Profile>,
    card: Card,
    state: State,
    client: Option<Box<Client<T::Memory>>>,
    inbox: Inbox,
    outbox: Outbox,
    pending: Option<Pending>,
    /// The next step of the IA_OPEN, until the core takes it.
    opening: Option<Call<T::Memory>>,
    /// `next` found nothing, and nothing has happened since.
    idle: bool,
    /// Those of the work that the core was last given.
    segments: Segments,
}

impl<T: Transport> Session<T> {
    /// Starts a session with a client whose three endpoints are connected.
    pub fn new(transport: T, settings: Arc<Settings>, profile: Arc<Profile>, card: Card) -> Self {
        Self {
            transport,
            settings,
            profile,
            card,
            state: State::Running,
            client: None,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            pending: None,
            opening: None,
            idle: false,
            segments: Segments::new(),
        }
    }

    /// The transport, to tell it what has become ready.
    pub fn transport_mut(&mut self) -> &mut T {
        self.idle = false;
        &mut self.transport
    }

    fn take_deferred(&mut self) -> Option<Call<T::Memory>> {
        match &mut self.client {
            Some(client) => client.connections.take_deferred(),
            None => self.opening.take(),
        }
    }

    fn has_deferred(&self) -> bool {
        match &self.client {
            Some(client) => client.connections.has_deferred(),
            None => self.opening.is_some(),
        }
    }

    /// Takes messages until one concerns the core.
    fn advance(&mut self) -> Result<Option<Translated<T::Memory>>, Violation> {
        if self.pending.is_none()
            && let Some(call) = self.take_deferred()
        {
            return Ok(Some(Translated::Call(call)));
        }
        for _ in 0..MESSAGES_PER_TURN {
            let Some(message) = self.inbox.next(&mut self.transport, self.pending.is_none())?
            else {
                self.idle = true;
                break;
            };
            if let Some(translated) = self.translate(message)? {
                return Ok(Some(translated));
            }
        }
        Ok(None)
    }

    /// Answers a message, or says what it asks of the core.
    fn translate(
        &mut self,
        message: FromClient,
    ) -> Result<Option<Translated<T::Memory>>, Violation> {
        let Some(Client { device, resources, connections }) = self.client.as_deref_mut() else {
            let FromClient::Open(open) = message else { return Err(Violation::NotOpen) };
            let request = device::open_request(&open, &self.profile);
            return Ok(Some(Translated::Call(Call::new(request, Pending::Open(open)))));
        };
        if self.inbox.version() != device.version as u8 {
            return Err(Violation::VersionChanged(self.inbox.version()));
        }
        let (out, mut call) = (&mut self.outbox, None);
        match message {
            FromClient::Receive(_) if !device.kind.uses_rings() => {
                return Err(Violation::ReceiveFromMss);
            }
            FromClient::Send(work) | FromClient::Receive(work)
                if !resources.has_qp(work.qp_id.get()) =>
            {
                return Err(Violation::UnknownQp(work.qp_id.get()));
            }
            FromClient::Send(work) => {
                self.segments = work::send_segments(&work, device.window)?;
                return Ok(Some(Translated::Post(work)));
            }
            FromClient::Receive(work) => {
                self.segments = work::segments(&work, device.window)?;
                return Ok(Some(Translated::Receive(work)));
            }
            FromClient::Open(_) => return Err(Violation::SecondOpen),
            FromClient::ProviderAttributes(header) if header.flags & flag::SET != 0 => {
                out.reply(&header.reply(status::INVALID));
            }
            FromClient::ProviderAttributes(header) => {
                let offers_ring = self.transport.offers_ring();
                out.reply(&device.provider_attributes(header, &self.profile, offers_ring));
            }
            FromClient::QueryDevice(header) => out.reply(&device.device_attributes(header)),
            FromClient::QueryPort(header) => {
                call = Some(Call::new(Request::Query, Pending::QueryPort(header)));
            }
            FromClient::MmapAlloc(mmap) => out.reply(&map_ring(&mut self.transport, mmap)),
            FromClient::MmapFree(mmap) => {
                self.transport.unmap_ring();
                out.reply(&v5::Mmap { hdr: mmap.hdr.reply(status::SUCCESS), ..mmap });
            }
            FromClient::PzCreate(pz) => resources.create_zone(out, device, pz),
            FromClient::PzFree(pz) => resources.free_zone(out, pz),
            FromClient::MrCreate(mr) => call = resources.create_region(out, device, mr),
            FromClient::OldMrCreate(mr) => resources.create_old_region(out, device, mr),
            FromClient::MrFree(mr) => call = resources.free_region(out, mr),
            FromClient::CqCreate(cq) => resources.create_cq(out, device, cq),
            FromClient::CqFree(header) => resources.free_cq(out, header),
            FromClient::QpCreate(qp) => call = resources.create_qp(out, device, qp),
            FromClient::QpFree(header) => {
                connections.forget(header.req_id.get());
                call = resources.free_qp(out, header);
            }
            FromClient::Listen(listen) => call = connections.listen(out, listen, device.domain),
            FromClient::ListenFree(header) => call = connections.unlisten(out, header),
            FromClient::Connect(cm) => call = connections.connect(out, resources, cm),
            FromClient::Accept(cm) => call = connections.accept(out, device, resources, &cm),
            FromClient::Reject(cm) => call = connections.reject(&cm),
            FromClient::Rtu(cm) => call = connections.confirm(&cm),
            FromClient::Disconnect(cm) => call = connections.disconnect(&cm),
            FromClient::Nothing => {}
        }
        Ok(call.map(Translated::Call))
    }

    fn opened(&mut self, open: v5::Open, reply: Result<Reply, Error>) {
        let device = reply.and_then(|reply| match reply {
            Reply::Opened(opened) => {
                Device::new(&open, *opened, self.settings.clone(), &self.profile, self.card)
            }
            other => Err(unexpected(&other)),
        });
        match device {
            Ok(device) => {
                let request = device.domain_request();
                self.opening = Some(Call::new(request, Pending::Domain(open, device.into())));
            }
            Err(error) => self.refuse_open(open, error),
        }
    }

    fn domain_created(
        &mut self,
        open: v5::Open,
        mut device: Box<Device>,
        reply: Result<Reply, Error>,
    ) {
        device.domain = match reply {
            Ok(Reply::Handle(domain)) => domain,
            Ok(other) => return self.refuse_open(open, unexpected(&other)),
            Err(error) => return self.refuse_open(open, error),
        };
        self.opening = Some(Call::new(device.window_request(), Pending::Window(open, device)));
    }

    fn window_registered(
        &mut self,
        open: v5::Open,
        mut device: Device,
        reply: Result<Reply, Error>,
    ) {
        device.window = match reply {
            Ok(Reply::Region { region, .. }) => region,
            Ok(other) => return self.refuse_open(open, unexpected(&other)),
            Err(error) => return self.refuse_open(open, error),
        };
        self.outbox.reply(&device.open_reply(open));
        let (resources, connections) = (Resources::default(), Connections::new(device.version));
        self.client = Some(Box::new(Client { device, resources, connections }));
    }

    /// The client learns only that it failed, so the cause goes with the end of the link.
    fn refuse_open(&mut self, open: v5::Open, error: Error) {
        self.outbox.reply(&v5::Open { hdr: open.hdr.reply(status::NO_DEVICE), ..open });
        self.close(Some(Violation::OpenFailed(error)));
    }

    fn close(&mut self, violation: Option<Violation>) {
        if matches!(self.state, State::Running) {
            self.state = State::Closing(violation);
        }
    }
}

fn unexpected(reply: &Reply) -> Error {
    Error::new(ErrorCode::Invalid, format!("the core answered {reply:?}"))
}

fn map_ring(transport: &mut impl Transport, mmap: v5::Mmap) -> v5::Mmap {
    let (status, addr) = if transport.offers_ring() {
        let ring = transport.map_ring(mmap.addr.get());
        ring.map_or((status::INVALID, -1), |addr| (status::SUCCESS, addr))
    } else {
        (status::NO_MEMORY, -1)
    };
    v5::Mmap { hdr: mmap.hdr.reply(status), addr: addr.into() }
}

impl<T: Transport> Link for Session<T> {
    type Memory = T::Memory;

    fn next(&mut self) -> Option<Incoming<'_, T::Memory>> {
        if matches!(self.state, State::Running) {
            self.idle = false;
            match self.advance() {
                Ok(Some(Translated::Call(Call { request, pending }))) => {
                    self.pending = Some(pending);
                    return Some(Incoming::Request(request));
                }
                Ok(Some(Translated::Post(work))) => {
                    let post = work::post(&work, &self.segments, self.inbox.inline());
                    return Some(Incoming::Post(post));
                }
                Ok(Some(Translated::Receive(work))) => {
                    return Some(Incoming::Receive(work::receive(&work, &self.segments)));
                }
                // What it sent before it left has been served by now.
                Ok(None) if self.idle && self.pending.is_none() && self.hung_up() => {
                    self.close(None);
                }
                Ok(None) => return None,
                Err(violation) => self.close(Some(violation)),
            }
        }
        self.outbox.flush(&mut self.transport);
        match std::mem::replace(&mut self.state, State::Closed) {
            State::Closing(violation) => {
                Some(Incoming::Closed(violation.map(|why| why.to_string())))
            }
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
        let Some(pending) = self.pending.take() else { return };
        let Some(Client { device, resources, connections }) = self.client.as_deref_mut() else {
            return match pending {
                Pending::Open(open) => self.opened(open, reply),
                Pending::Domain(open, device) => self.domain_created(open, device, reply),
                Pending::Window(open, device) => self.window_registered(open, *device, reply),
                _ => {}
            };
        };
        let out = &mut self.outbox;
        match pending {
            Pending::QueryPort(header) => out.reply(&device::port_attributes(header, reply)),
            Pending::MrCreate(mr) => resources.region_created(out, device, mr, reply),
            Pending::MrFree(mr) => resources.region_freed(out, &mr, reply.is_ok()),
            Pending::QpCreate(qp) => resources.qp_created(out, device, qp, reply),
            Pending::QpFree(header) => resources.qp_freed(out, header),
            Pending::Listen(listen) => connections.listening(out, listen, reply),
            Pending::ListenFree(header) => out.reply_after_events(header),
            Pending::Connect(cm) => connections.connecting(out, *cm, reply.is_ok()),
            Pending::Accept { qp } if reply.is_err() => connections.accept_refused(out, qp),
            Pending::Open(_)
            | Pending::Domain(..)
            | Pending::Window(..)
            | Pending::Accept { .. }
            | Pending::Silent => {}
        }
    }

    fn event(&mut self, event: Event) {
        let Some(Client { connections, .. }) = self.client.as_deref_mut() else { return };
        let out = &mut self.outbox;
        match event {
            Event::Request { listener, request, peer } => {
                connections.requested(out, listener, request, &peer)
            }
            Event::Replied { qp, peer } => connections.replied(out, qp, &peer),
            Event::Established { qp, .. } => connections.established(out, qp),
            Event::Failed { qp, error, image } => {
                connections.failed(out, qp, &error, image.as_deref())
            }
            Event::Disconnected { qp, .. } => connections.disconnected(out, qp),
            // MIX has no message for these. The client sees the hang-up.
            Event::Port { .. } | Event::Draining | Event::Closing(_) => {}
        }
    }

    fn complete(&mut self, completion: &Completion) {
        if let Some(client) = &self.client
            && let Some((cq, context)) = client.resources.queue_for(completion)
        {
            self.outbox.complete(client.device.version, cq, context, work::wc(completion));
        }
    }

    fn backlog(&self) -> usize {
        self.outbox.backlog()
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

    fn flush(&mut self) -> bool {
        let queued = !self.outbox.is_empty();
        self.outbox.flush(&mut self.transport);
        self.transport.flush();
        queued
    }

    fn rest(&mut self) -> bool {
        let has_call = self.pending.is_none() && self.has_deferred();
        let quiet = match self.state {
            State::Running => self.congested() || (self.idle && !has_call),
            State::Closing(_) => false,
            State::Closed => true,
        };
        // A client that is held back sleeps with messages unread, so its copies are always armed.
        self.transport.rest() && quiet
    }

    fn resume(&mut self) {
        self.transport.resume();
    }
}
