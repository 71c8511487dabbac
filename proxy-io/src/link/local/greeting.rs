//! A newcomer, from its first byte to its descriptors.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd};

use mio::net::UnixStream;
use mix_proto::ext::{Extent, Hello, Layout, VERSION, Welcome};
use mix_proto::model::{Error, ErrorCode, MAX_CARRIED};
use mix_shm::{Area, sealed_memfd, send_all};
use nix::sys::socket::{getsockopt, sockopt};
use proxy_core::{Budget, Receipt, Resource, Settings};

use super::{ClientSocket, Copier, Leftovers, NetworkNamespace};
use crate::handover::Incoming;

/// Takes what a new client's link will hold. The error is worded for that client.
pub fn charge_for_link(budget: &Budget, resource: Resource, amount: u64) -> Result<Receipt, Error> {
    budget.take(resource, amount).map_err(|refusal| {
        let why = format!("it has no room for another client: {refusal}");
        Error::new(ErrorCode::NoResources, why)
    })
}

/// The receipts for a channel's `op`, and for the rest of it.
fn charge_for_channel(budget: &Budget, layout: &Layout) -> Result<(Receipt, [Receipt; 3]), Error> {
    let take = |resource, amount| charge_for_link(budget, resource, amount);
    let op = take(Resource::Descriptors, 1)?;
    let rings: u64 = layout.rings.iter().map(|ring| ring.len).sum();
    // The link's copies of a record of each direction, and the core's of a long payload.
    let buffers = 3 * MAX_CARRIED as u64;
    // `ev`, `tx` and the area's memfd, whose rings and staging are mapped apart.
    Ok((
        op,
        [
            take(Resource::Descriptors, 3)?,
            take(Resource::Mappings, 2)?,
            take(Resource::Memory, rings + buffers)?,
        ],
    ))
}

/// An accepted socket whose Hello may not have arrived yet. Nothing here blocks.
#[derive(Debug)]
pub struct Greeting {
    stream: ClientSocket,
    hello: [u8; Hello::LEN],
    filled: usize,
    version: u16,
}

impl Greeting {
    /// Takes a socket that does not block.
    pub fn new(stream: UnixStream) -> Self {
        let stream = ClientSocket::new(stream);
        Self { stream, hello: [0; Hello::LEN], filled: 0, version: VERSION }
    }

    /// The socket, to register. Deregister it before [`Self::welcome`].
    pub fn stream_mut(&mut self) -> &mut ClientSocket {
        &mut self.stream
    }

    /// The newcomer's user, and its process: 0 if that is outside our PID namespace.
    pub fn credentials(&self) -> io::Result<(u32, u32)> {
        let peer = getsockopt(&self.stream, sockopt::PeerCredentials)?;
        Ok((peer.uid(), peer.pid() as u32))
    }

    /// Whether the newcomer is known to be in `namespace`.
    pub fn comes_from(&self, namespace: &NetworkNamespace) -> bool {
        self.credentials().is_ok_and(|(_, pid)| namespace.holds(self.stream.as_fd(), pid))
    }

    /// The Hello, once it is whole. Reads nothing past it. After an error, drop the greeting.
    pub fn read(&mut self) -> io::Result<Option<Hello>> {
        while self.filled < Hello::LEN {
            match self.stream.read(&mut self.hello[self.filled..]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(len) => self.filled += len,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        let hello = Hello::from_bytes(&self.hello).map_err(|why| {
            self.say_no(&Error::new(ErrorCode::Unsupported, why.0));
            io::Error::new(ErrorKind::InvalidData, why)
        })?;
        self.version = hello.version.min(VERSION);
        Ok(Some(hello))
    }

    /// Says why not, and hangs up. The Hello need not have been read.
    pub fn refuse(self, why: &Error) {
        self.say_no(why);
    }

    fn say_no(&self, why: &Error) {
        let welcome = Welcome { version: self.version, answer: Err(why.clone()) };
        // It fits the empty socket, and one that has gone needs no reason.
        let _ = send_all(&self.stream, &welcome.to_bytes(), &[]);
    }

    /// The socket of an administrator, who gets no Welcome.
    pub fn into_admin(self) -> ClientSocket {
        self.stream
    }

    /// Lets in a client of either kind, within its `budget`. On failure it has been told why.
    pub fn welcome(
        mut self,
        settings: &Settings,
        leftovers: &Leftovers,
        budget: &Budget,
    ) -> Result<Channel, Error> {
        let layout = Layout::new(settings.staging_size());

        let failed = |error| {
            let why = format!("it is out of descriptors or memory ({error}): try again later");
            Error::new(ErrorCode::NoResources, why)
        };
        let prepare = || {
            let (op, rest) = charge_for_channel(budget, &layout)?;
            let (uid, _) = self.credentials().map_err(failed)?;
            Ok((uid, op, rest, self.equip(layout).map_err(failed)?))
        };
        let (uid, op, rest, (area, ev, tx)) = prepare().inspect_err(|why| self.say_no(why))?;
        self.stream.charge_to(leftovers.clone(), uid, op);
        let (copier, budget) = (Copier::new(&area, tx, rest), budget.clone());
        Ok(Channel { op: self.stream, ev, copier, area, layout, budget })
    }

    fn equip(&self, layout: Layout) -> io::Result<(Area, ClientSocket, ClientSocket)> {
        let memory = sealed_memfd(c"mpxyd-client", layout.staging.offset + layout.staging.len)?;
        let area = Area::map(memory, layout, true)?;
        let ((ev, their_ev), (tx, their_tx)) = (socket_pair()?, socket_pair()?);
        let memory = &area.staging().pieces()[0].fd;
        let fds = [memory.as_raw_fd(), their_ev.as_raw_fd(), their_tx.as_raw_fd()];
        let welcome = Welcome { version: self.version, answer: Ok(layout) };
        send_all(&self.stream, &welcome.to_bytes(), &fds)?;
        Ok((area, ev, tx))
    }
}

/// Our end does not block. The two ends share no flags, so the client cannot change that.
fn socket_pair() -> io::Result<(ClientSocket, std::os::unix::net::UnixStream)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((ClientSocket::new(UnixStream::from_std(ours)), theirs))
}

/// The daemon's end of a client's sockets and shared memory.
#[derive(Debug)]
#[non_exhaustive]
pub struct Channel {
    /// The stream of requests.
    pub op: ClientSocket,
    /// A plain client's event stream; a ring client's doorbell.
    pub ev: ClientSocket,
    /// Staging, the copy rings and `tx`.
    pub copier: Copier,
    /// The shared memory.
    pub area: Area,
    pub(super) layout: Layout,
    /// What the client's shared memory is charged to.
    pub(super) budget: Budget,
}

impl Channel {
    /// That of a client of `uid`, from the process that this one may replace. It writes nothing.
    pub(super) fn restore(
        saved: &saved_state::Link,
        descriptors: &mut Incoming,
        (leftovers, uid): (&Leftovers, u32),
        budget: &Budget,
    ) -> io::Result<Self> {
        let extent = |(offset, len)| Extent { offset, len };
        let layout = Layout { rings: saved.rings.map(extent), staging: extent(saved.staging) };
        let (receipt, rest) = charge_for_channel(budget, &layout).map_err(io::Error::other)?;
        let area = Area::map(descriptors.take(saved.area)?, layout, true)?;
        let mut socket = |name| descriptors.take(name).map(ClientSocket::inherit);
        let (mut op, ev, tx) = (socket(saved.op)?, socket(saved.ev)?, socket(saved.tx)?);
        op.charge_to(leftovers.clone(), uid, receipt);
        let mut copier = Copier::new(&area, tx, rest);
        copier.restore(&area, saved);
        Ok(Self { op, ev, copier, area, layout, budget: budget.clone() })
    }
}
