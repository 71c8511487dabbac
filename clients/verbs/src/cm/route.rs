//! The way from the daemon's events to the program: notices, channels, and the events that it holds.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use parking_lot::Mutex;
use verbs_sys::*;

use super::header::{Header, Request, Room};
use crate::channel::{Channel, Unacknowledged};
use crate::export::{Errno, Result};

/// Something that has happened to an id.
pub enum PendingEvent {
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
    pending: PendingEvent,
}

#[repr(C)]
pub struct EventChannel {
    c: rdma_event_channel,
    notices: Arc<Channel<Notice>>,
}

impl EventChannel {
    /// Waits for an event, unless the program has made the channel non-blocking. The event is blank, and
    /// keeps its id from being freed.
    pub fn take(&self) -> Result<(Box<CmEvent>, PendingEvent)> {
        let Notice { route, pending } =
            self.notices.take(|notice| notice.route.unacknowledged.add())?;
        let id = std::ptr::with_exposed_provenance_mut(route.id);
        let c = rdma_cm_event { id, ..Default::default() };
        Ok((Box::new(CmEvent { c, route, private: [0; _] }), pending))
    }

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
    pub id: usize,
    channel: Mutex<Option<Arc<Channel<Notice>>>>,
    pub unacknowledged: Unacknowledged,
}

impl Route {
    pub fn new(id: *mut c_void, channel: &EventChannel) -> Arc<Self> {
        let channel = Mutex::new(Some(channel.notices.clone()));
        Arc::new(Self { id: id.expose_provenance(), channel, unacknowledged: Default::default() })
    }

    pub fn tell(self: &Arc<Self>, pending: PendingEvent) {
        if let Some(channel) = &*self.channel.lock() {
            channel.push(Notice { route: self.clone(), pending });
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
        self.withdraw(self.channel.lock().take()).filter_map(|notice| match notice.pending {
            PendingEvent::Request(request) => Some(request.handle),
            _ => None,
        })
    }
}

#[repr(C)]
pub struct CmEvent {
    pub c: rdma_cm_event,
    /// For a request, the listener's.
    pub route: Arc<Route>,
    pub private: [u8; Room::MOST],
}

impl Drop for CmEvent {
    fn drop(&mut self) {
        self.route.unacknowledged.acknowledge(1);
    }
}
