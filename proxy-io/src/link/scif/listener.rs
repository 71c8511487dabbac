//! Accepting cards' clients without ever waiting for one.
//!
//! A client connects `op` and sends a port number. The daemon connects to that port twice: first
//! `ev`, then `tx`.

use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mcm_proto::LogLimit;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use mix_plain::{Card, Profile, Session};
use proxy_core::Settings;

use super::library::{Address, Endpoint, Library};
use super::{Rma, Scif, Streams};
use crate::LinkDriver;

/// How soon `accept` is tried again after it failed, as it does with no descriptor left.
const RETRY: Duration = Duration::from_millis(100);

/// The SCIF link's settings.
#[derive(Clone, Debug)]
pub struct Options {
    /// `scif_port_id`; 0 for any.
    pub port: u16,
    /// `scif_listen_qlen`. It also bounds the clients that are being brought up at once.
    pub backlog: u32,
    /// `mcm_op_poll`: offer the post ring.
    pub post_ring: bool,
    /// How long a client may take to bring its endpoints up.
    pub timeout: Duration,
}

/// Why there is no SCIF link.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// This host has no SCIF, as most have not.
    #[error("{0}")]
    Absent(String),
    /// It has, but the port cannot be listened on.
    #[error("cannot listen on SCIF port {port}: {error}{}", advice(error))]
    #[allow(missing_docs)]
    Listen { port: u16, error: io::Error },
}

fn advice(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::PermissionDenied => {
            "; a port below 1024 needs CAP_SYS_ADMIN, so grant that, or raise scif_port_id and \
             the cards' DAPL_MCM_PORT_ID"
        }
        ErrorKind::AddrInUse | ErrorKind::InvalidInput => "; is another mpxyd running?",
        _ => "",
    }
}

/// A client whose endpoints are all connected.
pub struct Arrival {
    /// Its SCIF node.
    pub node: u16,
    /// Its link, for a worker.
    pub link: Box<dyn LinkDriver>,
}

struct BringUp {
    op: Endpoint,
    node: u16,
    deadline: Instant,
    port: [u8; 4],
    port_read: usize,
    connecting: Option<Endpoint>,
    connected: Vec<Endpoint>,
}

/// The listening endpoint and the clients that are half way in. All share one token.
pub struct Listener {
    library: &'static Library,
    endpoint: Endpoint,
    port: u16,
    token: Token,
    options: Options,
    settings: Arc<Settings>,
    profile: Arc<Profile>,
    pending: Vec<BringUp>,
    deadline: Option<Instant>,
    log: LogLimit,
}

impl Listener {
    /// Says whether this is the host of a SCIF network.
    pub fn probe() -> Result<(), OpenError> {
        Self::library().map(drop)
    }

    fn library() -> Result<&'static Library, OpenError> {
        let library = Library::get().map_err(|error| OpenError::Absent(error.to_string()))?;
        match library.own_node() {
            Ok(0) => Ok(library),
            // Our own libscif is turned away here too: it calls itself node 1.
            Ok(node) => Err(OpenError::Absent(format!("this is SCIF node {node}, not the host"))),
            Err(error) => Err(OpenError::Absent(format!("its driver does not answer: {error}"))),
        }
    }

    /// Loads libscif and listens.
    pub fn open(
        options: Options,
        settings: Arc<Settings>,
        profile: Arc<Profile>,
        registry: &Registry,
        token: Token,
    ) -> Result<Self, OpenError> {
        let library = Self::library()?;
        let listen = || {
            let endpoint = library.endpoint()?;
            let port = endpoint.listen(options.port, options.backlog)?;
            registry.register(&mut SourceFd(&endpoint.as_raw_fd()), token, Interest::READABLE)?;
            Ok((endpoint, port))
        };
        let (endpoint, port) =
            listen().map_err(|error| OpenError::Listen { port: options.port, error })?;
        let (pending, deadline, log) = (Vec::new(), None, LogLimit::default());
        Ok(Self {
            library,
            endpoint,
            port,
            token,
            options,
            settings,
            profile,
            pending,
            deadline,
            log,
        })
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// When to call [`Self::poll`] even if the token has not been ready.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Moves every bring-up on as far as it goes, and returns the clients that are through.
    pub fn poll(&mut self, now: Instant, registry: &Registry) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        for client in std::mem::take(&mut self.pending) {
            arrivals.extend(self.step(client, now, registry));
        }
        let mut retry = None;
        while self.pending.len() < self.options.backlog.max(1) as usize {
            let accepted = self.endpoint.accept();
            match accepted.and_then(|(op, peer)| Ok((self.watch(op, registry)?, peer.node))) {
                Ok((op, node)) => {
                    let client = BringUp {
                        op,
                        node,
                        deadline: now + self.options.timeout,
                        port: [0; 4],
                        port_read: 0,
                        connecting: None,
                        connected: Vec::new(),
                    };
                    arrivals.extend(self.step(client, now, registry));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => {
                    self.warn(now, format_args!("cannot accept a SCIF client: {error}"));
                    retry = Some(now + RETRY);
                    break;
                }
            }
        }
        self.deadline = self.pending.iter().map(|client| client.deadline).chain(retry).min();
        arrivals
    }

    fn watch(&self, endpoint: Endpoint, registry: &Registry) -> io::Result<Endpoint> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut SourceFd(&endpoint.as_raw_fd()), self.token, interest)?;
        Ok(endpoint)
    }

    fn step(&mut self, mut client: BringUp, now: Instant, registry: &Registry) -> Option<Arrival> {
        let node = client.node;
        let link = match self.advance(&mut client, registry) {
            Ok(true) => self.finish(client, registry),
            Ok(false) if now < client.deadline => {
                self.pending.push(client);
                return None;
            }
            Ok(false) => Err(io::Error::new(ErrorKind::TimedOut, "it did not finish connecting")),
            Err(error) => Err(error),
        };
        let link = link.inspect_err(|error| {
            self.warn(now, format_args!("dropped a client on SCIF node {node}: {error}"));
        });
        Some(Arrival { node, link: link.ok()? })
    }

    /// Whether `ev` and `tx` are both connected.
    fn advance(&self, client: &mut BringUp, registry: &Registry) -> io::Result<bool> {
        while client.port_read < client.port.len() {
            match client.op.read(&mut client.port[client.port_read..]) {
                Ok(got) => client.port_read += got,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        let port = u16::try_from(u32::from_le_bytes(client.port)).ok().filter(|port| *port != 0);
        let port = port.ok_or_else(|| io::Error::other("it did not begin with a port number"))?;
        while client.connected.len() < 2 {
            let (endpoint, watched) = match client.connecting.take() {
                Some(endpoint) => (endpoint, true),
                None => (self.library.endpoint()?, false),
            };
            let done = endpoint.connect(Address { node: client.node, port })?;
            // The driver ties a poll to the endpoint's state, so it is watched only once started.
            let endpoint = if watched { endpoint } else { self.watch(endpoint, registry)? };
            if !done {
                client.connecting = Some(endpoint);
                return Ok(false);
            }
            client.connected.push(endpoint);
        }
        Ok(true)
    }

    fn finish(&self, client: BringUp, registry: &Registry) -> io::Result<Box<dyn LinkDriver>> {
        let BringUp { op, node, connected, .. } = client;
        let [ev, tx]: [Endpoint; 2] = connected.try_into().or(Err(ErrorKind::NotConnected))?;
        for endpoint in [&op, &ev, &tx] {
            registry.deregister(&mut SourceFd(&endpoint.as_raw_fd()))?;
        }
        let transport = Scif {
            ring: None,
            offers_ring: self.options.post_ring,
            streams: Streams::new(op, ev),
            rma: Rma::new(tx, self.settings.staging_size())?,
        };
        let (settings, profile) = (self.settings.clone(), self.profile.clone());
        let card = Card { node, numa_node: numa_node(node).unwrap_or(0) };
        Ok(Box::new(Session::new(transport, settings, profile, card)))
    }

    fn warn(&mut self, now: Instant, line: std::fmt::Arguments<'_>) {
        if let Some(suppressed) = self.log.allow(now) {
            tracing::warn!(suppressed, "{line}");
        }
    }
}

fn numa_node(node: u16) -> Option<u16> {
    let path = format!("/sys/class/mic/mic{}/device/numa_node", node.checked_sub(1)?);
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}
