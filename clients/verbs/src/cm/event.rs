//! Event channels, and what happens to an id as the program takes its events.

use std::ffi::c_int;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use verbs_sys::*;

use super::header::{Header, Request, Room};
use super::id::{Id, Locked, Phase};
use super::manager::refuse;
use crate::address::address_of;
use crate::channel::{Channel, Unacknowledged};
use crate::export::{Errno, Failure, Result, minus_one, pointer, require, uncancelled};

/// Something that has happened to an id.
pub enum News {
    /// An event and its status, which change nothing.
    Plain(u32, c_int),
    Request(Request),
    Reply(Header, Vec<u8>),
    Established,
    Rejected(c_int, Vec<u8>),
    Failed(u32, Errno),
    Disconnected,
}

struct Notice {
    route: Arc<Route>,
    news: News,
}

#[repr(C)]
pub struct EventChannel {
    c: rdma_event_channel,
    notices: Arc<Channel<Notice>>,
}

impl EventChannel {
    pub fn create() -> Result<*mut Self> {
        let notices = Arc::new(Channel::new()?);
        Ok(Box::into_raw(Box::new(Self {
            c: rdma_event_channel { fd: notices.descriptor() },
            notices,
        })))
    }
}

/// The way from the daemon's events to an id's channel.
pub struct Route {
    /// Valid while it has a channel, or an event that is not acknowledged.
    id: usize,
    channel: Mutex<Option<Arc<Channel<Notice>>>>,
    pub unacknowledged: Unacknowledged,
}

impl Route {
    pub fn new(id: *mut Id, channel: &EventChannel) -> Arc<Self> {
        let channel = Mutex::new(Some(channel.notices.clone()));
        Arc::new(Self { id: id.expose_provenance(), channel, unacknowledged: Default::default() })
    }

    pub fn tell(self: &Arc<Self>, news: News) {
        if let Some(channel) = &*self.channel.lock() {
            channel.push(Notice { route: self.clone(), news });
        }
    }

    fn withdraw(&self, from: Option<Arc<Channel<Notice>>>) -> impl Iterator<Item = Notice> + use<> {
        let is_ours = |notice: &Notice| std::ptr::eq(&*notice.route, self);
        from.map(|channel| channel.withdraw(is_ours)).into_iter().flatten()
    }

    /// Moves the events that wait, and all later ones.
    pub fn redirect(&self, to: &EventChannel) {
        let mut channel = self.channel.lock();
        for notice in self.withdraw(channel.replace(to.notices.clone())) {
            to.notices.push(notice);
        }
    }

    /// Drops the events that wait, and all later ones. Returns the requests among them.
    pub fn close(&self) -> impl Iterator<Item = u32> + use<> {
        self.withdraw(self.channel.lock().take()).filter_map(|notice| match notice.news {
            News::Request(request) => Some(request.handle),
            _ => None,
        })
    }
}

#[repr(C)]
pub struct CmEvent {
    pub c: rdma_cm_event,
    /// For a request, the listener's.
    route: Arc<Route>,
    private: [u8; Room::MOST],
}

impl CmEvent {
    fn set(&mut self, event: u32, status: c_int) {
        (self.c.event, self.c.status) = (event, status);
    }

    fn carry(&mut self, id: &Id, peer: Option<Header>, private: &[u8], room: usize) {
        let len = private.len().min(room);
        self.private[..len].copy_from_slice(&private[..len]);
        let (private_data, private_data_len) = (self.private.as_ptr().cast(), room as u8);
        let terms = peer.map(|peer| peer.terms()).unwrap_or_default();
        match peer {
            Some(peer) if id.is_datagram() => {
                let (ah_attr, qp_num, qkey) =
                    (address_of(peer.daemon()), terms.qp_num, RDMA_UDP_QKEY);
                self.c.param.ud =
                    rdma_ud_param { private_data, private_data_len, ah_attr, qp_num, qkey };
            }
            _ => self.c.param.conn = rdma_conn_param { private_data, private_data_len, ..terms },
        }
    }

    /// Makes the id for a request.
    fn request(&mut self, listener: &Locked<'_>, request: &Request) -> Result<()> {
        let port = listener.state.source.filter(|_| listener.state.phase == Phase::Listening);
        let port = port.ok_or(Errno::ECONNABORTED)?.port();
        let channel = if listener.synchronous { std::ptr::null_mut() } else { listener.c.channel };
        // SAFETY: the listener's channel is ours, and so is the new id.
        let mut id = unsafe {
            Id::lock(Id::create(
                listener.manager,
                channel.cast(),
                listener.c.context,
                listener.c.ps,
            )?)
        };
        let (ours, daemon) = (request.addressing.destination(), request.header.daemon());
        let theirs = if request.local { ours } else { Ipv6Addr::from(daemon.raw).to_canonical() };
        id.attach();
        id.set_source(SocketAddr::new(ours, port));
        id.set_destination(SocketAddr::new(theirs, request.addressing.source_port.get()), daemon);
        id.set_path();
        id.learn(request.header);
        id.state.retry_count = request.header.terms().retry_count;
        id.state.phase = Phase::Requested(request.handle);
        (self.c.id, self.c.listen_id) = (id.as_c(), listener.as_c());
        self.set(RDMA_CM_EVENT_CONNECT_REQUEST, 0);
        self.carry(&id, Some(request.header), &request.private, Room::of(id.c.ps).request);
        Ok(())
    }

    /// Acts on the news, and describes it. False if it is none for the program.
    fn absorb(&mut self, id: &mut Locked<'_>, news: News) -> bool {
        let (phase, room) = (id.state.phase, Room::of(id.c.ps));
        let under_way = matches!(phase, Phase::Connecting | Phase::Responded | Phase::Accepting);
        match news {
            News::Plain(event, status) => self.set(event, status),
            News::Request(request) => {
                let made = self.request(id, &request);
                return made.inspect_err(|_| refuse(id.manager.client(), request.handle)).is_ok();
            }
            News::Reply(header, private) if phase == Phase::Connecting => {
                self.carry(id, Some(header), &private, room.reply);
                match id.handle_reply(header) {
                    Ok(event) => self.set(event, 0),
                    Err(Failure(errno)) => {
                        return self.absorb(id, News::Failed(RDMA_CM_EVENT_CONNECT_ERROR, errno));
                    }
                }
            }
            News::Established if phase == Phase::Accepting => {
                id.state.phase = Phase::Connected;
                self.set(RDMA_CM_EVENT_ESTABLISHED, 0);
            }
            News::Rejected(reason, private) if under_way => {
                id.fail();
                self.carry(id, None, &private, room.reject);
                match (id.is_datagram(), reason) {
                    (false, _) => self.set(RDMA_CM_EVENT_REJECTED, reason),
                    // InfiniBand's statuses for "no such service" and "rejected".
                    (true, 8) => self.set(RDMA_CM_EVENT_UNREACHABLE, 1),
                    (true, _) => self.set(RDMA_CM_EVENT_UNREACHABLE, 2),
                }
            }
            News::Failed(event, errno) if under_way => {
                id.fail();
                self.set(event, -(errno as c_int));
            }
            News::Disconnected if under_way => {
                return self
                    .absorb(id, News::Failed(RDMA_CM_EVENT_CONNECT_ERROR, Errno::ECONNRESET));
            }
            // It went through, and then ended before the peer's last word came.
            News::Disconnected | News::Failed(..) | News::Rejected(..)
                if phase == Phase::Connected =>
            {
                id.state.phase = Phase::Disconnected;
                self.set(RDMA_CM_EVENT_DISCONNECTED, 0);
            }
            _ => return false,
        }
        true
    }
}

/// Waits for the next event, unless the program has made the channel non-blocking.
///
/// # Safety
/// The channel is one of ours.
pub unsafe fn next_event(channel: *mut EventChannel) -> Result<*mut CmEvent> {
    loop {
        // SAFETY: as the caller promises.
        let notices = unsafe { &(*channel).notices };
        let Notice { route, news } = notices.take(|notice| notice.route.unacknowledged.add())?;
        let id = std::ptr::with_exposed_provenance_mut::<Id>(route.id);
        let c = rdma_cm_event { id: id.cast(), ..Default::default() };
        let mut event = Box::new(CmEvent { c, route, private: [0; _] });
        // SAFETY: the id is not freed while this event is unacknowledged.
        if uncancelled(|| event.absorb(&mut unsafe { Id::lock(id) }, news)) {
            return Ok(Box::into_raw(event));
        }
        event.route.unacknowledged.acknowledge(1);
    }
}

/// Ends a call that leads to an event. A synchronous id waits for it, and fails if it is bad news.
///
/// # Safety
/// The id is one of ours, and not locked.
pub unsafe fn complete(id: *mut Id) -> Result<()> {
    // SAFETY: as the caller promises.
    let event = unsafe {
        if !(*id).synchronous {
            return Ok(());
        }
        Id::release_event(id);
        (*id).c.event = next_event((*id).c.channel.cast())?.cast();
        &*(*id).c.event
    };
    match event.status {
        0 => Ok(()),
        ..0 => Err(Errno::from_raw(-event.status).into()),
        _ => Err(Errno::ECONNREFUSED.into()),
    }
}

export! {
    "RDMACM_1.0" fn rdma_create_event_channel() -> *mut EventChannel {
        pointer(|| super::manager::Manager::get().and_then(|_| EventChannel::create()))
    }

    "RDMACM_1.0" fn rdma_destroy_event_channel(channel: *mut EventChannel) {
        uncancelled(|| drop(Box::from_raw(channel)));
    }

    "RDMACM_1.0" fn rdma_get_cm_event(channel: *mut EventChannel, event: *mut *mut CmEvent) -> c_int {
        let next = require(!event.is_null()).and_then(|()| next_event(channel));
        minus_one(|| next.map(|next| event.write(next)))
    }

    "RDMACM_1.0" fn rdma_ack_cm_event(event: *mut CmEvent) -> c_int {
        minus_one(|| {
            require(!event.is_null())?;
            Box::from_raw(event).route.unacknowledged.acknowledge(1);
            Ok(())
        })
    }
}
