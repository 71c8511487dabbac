//! A worker's way to its peers, and the software fabric in that worker's event loop.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use mio::{Registry, Token};
use mix_proto::model::{Error, ErrorCode};
use proxy_core::fabric::{Path, QpCost, QpId};
use soft_proto::{Config, MAX_WORKERS, Offer, Readiness, SoftFabric, Transport, TransportEvent};
use zerocopy::IntoBytes;

use super::dial::Dial;
use super::doorbell::Doorbell;
use super::handshake::Request;
use super::loopback::Pipe;
use super::mailbox::Mailbox;
use super::site::Site;
use super::stream::AnyStream;
use crate::{FABRIC_TOKENS, FabricDriver, Mem};

const DOORBELL_TOKEN: Token = Token(FABRIC_TOKENS);
const FIRST_QP_TOKEN: usize = FABRIC_TOKENS + 1;
/// Random numbers that one system call fetches. Staged transfers draw a key for each segment.
const RANDOM_BATCH: usize = 256;
/// Bytes that an idle queue pair takes with its stream. Buffers come and go with its traffic.
const IDLE_MEMORY: u64 = 6 << 10;

fn token_of(qp: QpId) -> Token {
    Token(FIRST_QP_TOKEN + qp.0 as usize)
}

/// Makes the fabric of worker `index`, and enters it in the site's directory.
pub fn open(index: u16, site: Site, registry: &Registry) -> io::Result<SoftFabric<HostTransport>> {
    if index >= MAX_WORKERS {
        return Err(io::Error::other(format!(
            "the tcp fabric serves at most {MAX_WORKERS} workers"
        )));
    }
    let mailbox = Arc::new(Mailbox::new(Doorbell::new(registry, DOORBELL_TOKEN)?));
    site.directory.insert(index, mailbox.clone());
    let (peer_timeout, listen_port) = (site.peer_timeout, site.listen.port());
    let transport = HostTransport {
        site,
        registry: registry.try_clone()?,
        mailbox,
        dials: HashMap::new(),
        deadlines: BTreeSet::new(),
        retimed: false,
        dialed: VecDeque::new(),
        random: Vec::new(),
    };
    let config = Config { worker: index, peer_timeout, listen_port };
    Ok(SoftFabric::new(transport, config, Instant::now()))
}

/// TCP to other daemons, and loopback pipes within this one.
pub struct HostTransport {
    site: Site,
    registry: Registry,
    mailbox: Arc<Mailbox>,
    dials: HashMap<QpId, Dial>,
    /// One for each dial, with its queue pair's id.
    deadlines: BTreeSet<(Instant, u32)>,
    /// They have changed since the last tick.
    retimed: bool,
    /// Dials that have ended.
    dialed: VecDeque<(QpId, Result<AnyStream, String>)>,
    random: Vec<u32>,
}

impl HostTransport {
    fn take_dial(&mut self, qp: QpId) -> Option<Dial> {
        let dial = self.dials.remove(&qp)?;
        self.deadlines.remove(&(dial.deadline(), qp.0));
        Some(dial)
    }

    fn advance(&mut self, qp: QpId, mut dial: Dial, now: Instant) {
        match dial.advance(&self.site, &self.registry, now) {
            Some(result) => self.dialed.push_back((qp, result.map(AnyStream::Tcp))),
            None => {
                self.deadlines.insert((dial.deadline(), qp.0));
                self.dials.insert(qp, dial);
                self.retimed = true;
            }
        }
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        while let Some(&(_, qp)) = self.deadlines.first().filter(|(due, _)| *due <= now)
            && let Some(dial) = self.take_dial(QpId(qp))
        {
            self.advance(QpId(qp), dial, now);
        }
        self.retimed = false;
        self.deadlines.first().map(|(due, _)| *due)
    }
}

impl Transport for HostTransport {
    type Memory = Mem;
    type Stream = AnyStream;

    fn allocate(&mut self, len: u64) -> Result<Mem, Error> {
        Mem::allocate(len).map_err(|error| {
            Error::new(ErrorCode::NoResources, format!("cannot map {len} bytes: {error}"))
        })
    }

    fn random(&mut self) -> Result<u32, Error> {
        if let Some(number) = self.random.pop() {
            return Ok(number);
        }
        let mut fresh = [0; RANDOM_BATCH];
        getrandom::fill(fresh.as_mut_bytes()).map_err(|error| {
            Error::new(ErrorCode::NoResources, format!("cannot get random numbers: {error}"))
        })?;
        self.random.extend(&fresh[1..]);
        Ok(fresh[0])
    }

    fn cost(&self, path: &Path) -> QpCost {
        let loopback = self.site.address_of(path).is_ok_and(|address| self.site.is_ours(address));
        QpCost { descriptors: (!loopback).into(), memory: IDLE_MEMORY, ..QpCost::default() }
    }

    fn dial(&mut self, qp: QpId, from: u32, path: &Path) -> Result<(), String> {
        let (address, to, tenant) =
            (self.site.address_of(path)?, path.remote.qpn, path.tenant.clone());
        if !self.site.is_ours(address) {
            let request = Request { from, to, tenant };
            let dial = Dial::new(address, request, token_of(qp), self.site.peer_timeout);
            self.advance(qp, dial, Instant::now());
            // What fails at once, such as for want of a descriptor, fails the connect itself.
            let failed = self.dialed.pop_back_if(|(id, result)| *id == qp && result.is_err());
            return failed.map_or(Ok(()), |(_, result)| result.map(drop));
        }
        let owner = self.site.directory.owner_of(to);
        let owner = owner.ok_or_else(|| format!("this daemon has no queue pair {to:#x}"))?;
        let (near, far) = Pipe::pair(self.mailbox.doorbell.clone(), owner.doorbell.clone());
        owner.offer(Offer { stream: AnyStream::Loopback(far), from, to, tenant });
        self.dialed.push_back((qp, Ok(AnyStream::Loopback(near))));
        Ok(())
    }

    fn cancel_dial(&mut self, qp: QpId) {
        self.take_dial(qp);
        self.dialed.retain(|(id, _)| *id != qp);
    }

    fn watch(&mut self, qp: QpId, stream: &mut AnyStream) -> io::Result<()> {
        match stream {
            AnyStream::Tcp(stream) => stream.socket.register(&self.registry, token_of(qp))?,
            AnyStream::Loopback(pipe) => pipe.attach(qp),
        }
        Ok(())
    }

    #[inline]
    fn poll_event(&mut self) -> Option<TransportEvent<AnyStream>> {
        if let Some((qp, result)) = self.dialed.pop_front() {
            return Some(TransportEvent::Dialed(qp, result));
        }
        if let Some(offer) = self.mailbox.next_offer() {
            return Some(TransportEvent::Offered(offer));
        }
        self.mailbox.doorbell.next().map(|qp| TransportEvent::Ready(qp, Readiness::BOTH))
    }
}

impl FabricDriver for SoftFabric<HostTransport> {
    fn has_sent(&self) -> bool {
        SoftFabric::has_sent(self)
    }

    fn look_for_answer(&mut self) -> bool {
        SoftFabric::look_for_answer(self)
    }

    fn ready(&mut self, event: &mio::event::Event) {
        let Some(slot) = event.token().0.checked_sub(FIRST_QP_TOKEN) else { return };
        let (qp, transport) = (QpId(slot as u32), self.transport_mut());
        if !transport.dials.is_empty()
            && let Some(dial) = transport.take_dial(qp)
        {
            return transport.advance(qp, dial, Instant::now());
        }
        let hung_up = event.is_error() || event.is_read_closed();
        let (readable, writable) = (event.is_readable() || hung_up, event.is_writable() || hung_up);
        self.handle_ready(qp, Readiness { readable, writable, hung_up });
    }

    fn rest(&mut self) -> bool {
        SoftFabric::rest(self) && {
            let transport = self.transport_mut();
            !transport.retimed && transport.dialed.is_empty() && transport.mailbox.rest()
        }
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        let dials = self.transport_mut().tick(now);
        SoftFabric::tick(self, now).into_iter().chain(dials).min()
    }
}
