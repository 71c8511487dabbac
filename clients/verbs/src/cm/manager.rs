//! What a process's ids share: a context, the ports, and the routing of the daemon's events.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use mix_client::raw::{Client, Event};
use mix_client::{ConnectOptions, Outcome, PeerInfo, Target};
use parking_lot::Mutex;
use verbs_sys::*;

use super::header::{Header, Request};
use super::route::{PendingEvent, Route};
use crate::context::Context;
use crate::export::{Errno, Result};
use crate::memory::{Domain, ibv_alloc_pd};

/// Requests that may wait at one port. Programs' own backlogs are often 0, or too small for a job.
const BACKLOG: u32 = 4096;

/// How long the end of a connection waits for that of its queue pair, which the peer may keep.
const LAST_COMPLETIONS: Duration = Duration::from_secs(1);

/// How long a connect that finds nobody listening is repeated, and how often. Programs such as
/// perftest count on their server to listen again within moments, and ours needs its daemon for that.
const LATE_LISTENER: Duration = Duration::from_secs(1);
const REDIAL: Duration = Duration::from_millis(20);

/// InfiniBand's reasons for a reject, which programs find in an event's status.
const NO_LISTENER: i32 = 8;
const CONSUMER: i32 = 28;

/// Like librdmacm's devices, it is never closed.
pub struct Manager {
    pub verbs: *mut ibv_context,
    routes: Arc<Mutex<Routes>>,
    /// For programs that bring none.
    domain: Mutex<*mut Domain>,
}

// SAFETY: any thread may use a context and a domain.
unsafe impl Sync for Manager {}

/// An id's claim to a port.
pub struct Binding {
    pub route: Arc<Route>,
    pub port_space: u32,
    /// As the program gave it.
    pub ip: IpAddr,
    pub listening: bool,
}

/// One of the daemon's listeners. It exists from the first bind, which so reserves the port.
struct Port {
    number: u16,
    bindings: Vec<Binding>,
    /// Requests that came between a bind and its listen.
    early: Vec<Request>,
}

/// Held across calls to the daemon, so that no event comes before its route.
#[derive(Default)]
struct Routes {
    /// By listener.
    ports: HashMap<u32, Port>,
    /// By the daemon's id.
    connections: HashMap<u32, Connection>,
}

struct Connection {
    route: Arc<Route>,
    /// The queue pair that the id owns.
    qp: Option<u32>,
    /// What it asked for, and when.
    call: Option<(Call, Instant)>,
}

/// The arguments of a connect.
#[derive(Clone)]
pub struct Call {
    pub daemon: Target,
    pub port: u16,
    pub options: ConnectOptions,
}

impl Call {
    fn make(&self, client: &Client, id: u32) -> mix_client::Result<()> {
        client.connect(id, self.daemon, self.port, &self.options)
    }
}

impl Binding {
    /// How well it suits a request, if at all. A program in a container binds an address that
    /// peers never name, so any will do but for loopback.
    fn rank(&self, request: &Request) -> Option<(bool, bool, bool)> {
        let wanted = request.addressing.destination();
        (request.header.is_for(self.port_space) && (request.local || !self.ip.is_loopback()))
            .then_some((self.listening, self.ip == wanted, self.ip.is_ipv4() == wanted.is_ipv4()))
    }

    fn excludes(&self, other: &Self) -> bool {
        let either_any = self.ip.is_unspecified() || other.ip.is_unspecified();
        self.port_space == other.port_space
            && self.ip.is_ipv4() == other.ip.is_ipv4()
            && (either_any || self.ip == other.ip)
    }
}

impl Port {
    fn offer(&mut self, client: &Client, request: Request) {
        let ranked =
            self.bindings.iter().filter_map(|binding| Some((binding.rank(&request)?, binding)));
        match ranked.max_by_key(|(rank, _)| *rank) {
            Some((_, binding)) if binding.listening => {
                binding.route.tell(PendingEvent::Request(request))
            }
            Some(_) if self.early.len() < BACKLOG as usize => self.early.push(request),
            _ => refuse(client, request.handle),
        }
    }

    fn offer_early(&mut self, client: &Client) {
        for request in std::mem::take(&mut self.early) {
            self.offer(client, request);
        }
    }
}

/// Answers a request as if nobody listened.
pub fn refuse(client: &Client, request: u32) {
    let _ = client.reject(request, false, &[]);
}

impl Routes {
    fn request(&mut self, client: &Client, listener: u32, handle: u32, peer: &PeerInfo) {
        let port = &client.info().port;
        let local = peer.addr.qp.gid == port.gid || port.host.ip().is_loopback();
        match (self.ports.get_mut(&listener), Request::parse(handle, &peer.private, local)) {
            (Some(port), Some(request)) => port.offer(client, request),
            _ => refuse(client, handle),
        }
    }

    /// Repeats the connect of `id`, unless that has gone on for long enough.
    fn redial(&self, client: &Client, id: u32) -> bool {
        let call = self.connections.get(&id).and_then(|connection| connection.call.as_ref());
        call.filter(|(_, began)| began.elapsed() < LATE_LISTENER).is_some_and(|(call, _)| {
            std::thread::sleep(REDIAL);
            call.make(client, id).is_ok()
        })
    }

    fn dispatch(&mut self, client: &Client, event: &Event) {
        let (id, pending) = match event {
            Event::Request { listener, request, peer } => {
                return self.request(client, *listener, *request, peer);
            }
            Event::Replied { qp, peer } => match Header::split(&peer.private) {
                Some((header, private)) => (qp, PendingEvent::Reply(header, private.into())),
                None => (qp, PendingEvent::Failed(RDMA_CM_EVENT_CONNECT_ERROR, Errno::EPROTO)),
            },
            Event::Established { qp, .. } => (qp, PendingEvent::Established),
            Event::Failed { qp, error, .. } => match error.outcome {
                Outcome::PeerRejected => {
                    (qp, PendingEvent::Rejected(CONSUMER, error.private.to_vec()))
                }
                Outcome::NonPeerRejected if self.redial(client, *qp) => return,
                Outcome::NonPeerRejected => (qp, PendingEvent::Rejected(NO_LISTENER, Vec::new())),
                Outcome::TimedOut | Outcome::Unreachable | Outcome::Broken => {
                    crate::export::tell(error);
                    (qp, PendingEvent::Failed(RDMA_CM_EVENT_UNREACHABLE, Errno::ETIMEDOUT))
                }
            },
            Event::Disconnected { qp, error } => {
                // An id does not notice that its peer's daemon has died, but its queue pair does.
                if error.as_ref().is_some_and(is_loss_of_peer)
                    && let Some(owner) = self.connections.values().find(|its| its.qp == Some(*qp))
                {
                    owner.route.tell(PendingEvent::Disconnected);
                }
                // The peer's goodbye can overtake its last acknowledgements. A program that heard it
                // first would flush sends that have arrived.
                if let Some(owned) = self.connections.get(qp).and_then(|connection| connection.qp) {
                    let _ = client.wait_disconnected(owned, Some(LAST_COMPLETIONS));
                }
                (qp, PendingEvent::Disconnected)
            }
            Event::Closing(_) => {
                for binding in self.ports.values_mut().flat_map(|port| port.bindings.drain(..)) {
                    binding.route.tell(PendingEvent::Plain(RDMA_CM_EVENT_DEVICE_REMOVAL, 0));
                }
                return;
            }
            Event::Port { .. } | Event::Draining => return,
        };
        if let Some(connection) = self.connections.get(id) {
            connection.route.tell(pending);
        }
    }
}

fn is_loss_of_peer(error: &mix_proto::model::Error) -> bool {
    error.code == mix_proto::model::ErrorCode::Broken
}

impl Manager {
    /// The process's manager. There is a new one after a fork, and after the daemon's end.
    pub fn get() -> Result<&'static Self> {
        static CURRENT: Mutex<Option<&'static Manager>> = Mutex::new(None);
        let mut current = CURRENT.lock();
        match *current {
            Some(manager) if manager.client().check().is_ok() => Ok(manager),
            _ => Ok(current.insert(Box::leak(Box::new(Self::open()?)))),
        }
    }

    fn open() -> Result<Self> {
        let (routes, client) = (Arc::new(Mutex::new(Routes::default())), Arc::new(OnceLock::new()));
        let observer = {
            let (routes, client) = (routes.clone(), client.clone());
            move |event: &Event| {
                if let Some(client) = client.get() {
                    routes.lock().dispatch(client, event);
                }
            }
        };
        let verbs = crate::device::open(Some(Box::new(observer)))?;
        let manager = Self { verbs, routes, domain: Mutex::new(std::ptr::null_mut()) };
        let _ = client.set(manager.client().clone());
        Ok(manager)
    }

    pub fn context(&self) -> &'static Context {
        // SAFETY: it is never closed.
        unsafe { Context::of(self.verbs) }
    }

    pub fn client(&self) -> &'static Client {
        &self.context().client
    }

    /// The daemon's address.
    pub fn host(&self) -> IpAddr {
        self.context().info().port.host.ip()
    }

    pub fn domain(&self) -> Result<*mut ibv_pd> {
        let mut domain = self.domain.lock();
        if domain.is_null() {
            // SAFETY: the context is open.
            *domain = crate::export::made(unsafe { ibv_alloc_pd(self.verbs) })?;
        }
        Ok(domain.cast())
    }

    /// Claims a port, or any for 0. Returns its listener and its number.
    pub fn bind(&self, number: u16, binding: Binding) -> Result<(u32, u16)> {
        let mut routes = self.routes.lock();
        if let Some((listener, port)) =
            routes.ports.iter_mut().find(|(_, port)| port.number == number)
        {
            if port.bindings.iter().any(|other| other.excludes(&binding)) {
                return Err(Errno::EADDRINUSE.into());
            }
            port.bindings.push(binding);
            return Ok((*listener, number));
        }
        let queue = self.context().events.queue;
        let (listener, number) = self.client().listen_for_ids(number, BACKLOG, queue)?;
        routes.ports.insert(listener, Port { number, bindings: vec![binding], early: Vec::new() });
        Ok((listener, number))
    }

    pub fn listen(&self, listener: u32, route: &Arc<Route>) {
        if let Some(port) = self.routes.lock().ports.get_mut(&listener) {
            for binding in &mut port.bindings {
                binding.listening |= Arc::ptr_eq(&binding.route, route);
            }
            port.offer_early(self.client());
        }
    }

    pub fn unbind(&self, listener: u32, route: &Arc<Route>) {
        let mut routes = self.routes.lock();
        let Some(port) = routes.ports.get_mut(&listener) else { return };
        port.bindings.retain(|binding| !Arc::ptr_eq(&binding.route, route));
        port.offer_early(self.client());
        if port.bindings.is_empty() {
            routes.ports.remove(&listener);
            let _ = self.client().unlisten(listener);
        }
    }

    /// Makes an id in the daemon, whose events take `route`.
    pub fn add_connection(&self, route: &Arc<Route>, qp: Option<u32>) -> Result<u32> {
        let handle = self.client().create_id(self.context().events.queue)?;
        self.routes
            .lock()
            .connections
            .insert(handle, Connection { route: route.clone(), qp, call: None });
        Ok(handle)
    }

    pub fn connect(&self, handle: u32, call: &Call) -> Result<()> {
        if let Some(connection) = self.routes.lock().connections.get_mut(&handle) {
            connection.call = Some((call.clone(), Instant::now()));
        }
        Ok(call.make(self.client(), handle)?)
    }

    pub fn remove_connection(&self, handle: u32) {
        self.routes.lock().connections.remove(&handle);
        let _ = self.client().destroy_qp(handle);
    }
}
