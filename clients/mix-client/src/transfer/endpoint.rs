//! The program's handles on a daemon, a listener and exposed memory.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::acceptor::Acceptor;
use super::attachment::random;
use super::blocks::Token;
use super::conversation::Conversation;
use super::engine::{Engine, Session, SharedAcceptor, User};
use super::error::{Error, Result};
use super::greeting::PeerUser;
use super::memory::{Memory, Region};
use super::peer::Peer;
use super::pending::{Pending, next};
use super::promise::{Promise, lock};
use crate::{Access, ConnectOptions, ListenOptions, OpenOptions, Opened, Remote, ToTarget};

/// An attachment to the daemon. It lasts as long as its peers, listeners and exposures.
///
/// Its calls, unlike a peer's, wait for the daemon's answer.
#[derive(Clone)]
pub struct Endpoint(Arc<User>);

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Endpoint").field(&self.socket()).finish()
    }
}

impl Endpoint {
    /// Attaches to the daemon.
    pub fn open(options: &OpenOptions) -> Result<Self> {
        Ok(Self(Arc::new(User(Engine::start(options)?))))
    }

    fn engine(&self) -> &Arc<Engine> {
        &self.0.0
    }

    /// The daemon's address and limits.
    pub fn info(&self) -> &Opened {
        self.engine().attachment.client.info()
    }

    /// The daemon's socket.
    pub fn socket(&self) -> &Path {
        self.engine().attachment.client.socket()
    }

    /// Fails once the daemon is gone, or in a forked child.
    pub fn check(&self) -> Result<()> {
        Ok(self.engine().attachment.client.check()?)
    }

    /// Starts connecting to whoever listens on `service` behind the daemon at `target`. It ends in
    /// [`Peer::established`], within `timeout` or else the daemon's retries.
    pub fn connect(
        &self,
        target: impl ToTarget,
        service: u16,
        peer_user: &PeerUser,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Peer> {
        let (target, options) = (target.to_target()?, ConnectOptions::default().timeout(timeout));
        let (engine, peer_user, group) = (self.engine().clone(), peer_user.clone(), random()?);
        let session = self.engine().attachment.call(move |client| {
            engine.create(peer_user, None, group, |_, qp, greeting| {
                client.connect(qp, target, service, &options.clone().private(greeting))
            })
        })?;
        Ok(Peer::new(self.0.clone(), session))
    }

    /// Listens on `service`. As with a socket, peers connect before they are accepted.
    pub fn listen(&self, service: u16, peer_user: &PeerUser) -> Result<Listener> {
        let (engine, attachment) = (self.engine(), &self.engine().attachment);
        attachment.check_process()?;
        let acceptor = Arc::new(Mutex::new(Acceptor::new(peer_user.clone())));
        let _listening = lock(&engine.listening);
        let options = ListenOptions::default().backlog(4096);
        let handle = attachment.client.listen(None, service, &options, attachment.queue)?;
        lock(&engine.listeners).insert(handle, acceptor.clone());
        Ok(Listener { user: self.0.clone(), handle, acceptor })
    }

    /// Lets this endpoint's peers read `memory`, and write it if `writable`, given the token.
    pub fn expose(&self, memory: &Memory, writable: bool) -> Result<Exposure> {
        let attachment = &self.engine().attachment;
        attachment.check_process()?;
        let mut access = Access::REMOTE_READ;
        if writable {
            memory.check_writable()?;
            access |= Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        }
        let exposed = (memory.size() > 0).then(|| memory.expose(attachment, access)).transpose()?;
        let (region, lane) = exposed.unzip();
        let start = region.as_ref().map_or(Remote::default(), |region| region.remote);
        let kind = lane.unwrap_or(memory.kind());
        let token = Token { start, size: memory.size() as u64, kind, writable };
        Ok(Exposure { user: self.0.clone(), token, region: Mutex::new(region) })
    }
}

/// Memory that peers can reach. Dropping it revokes that soon, and keeps the memory until then.
pub struct Exposure {
    // First, so that it is dropped while the endpoint is there to deregister it.
    region: Mutex<Option<Region>>,
    user: Arc<User>,
    token: Token,
}

impl std::fmt::Debug for Exposure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Exposure({} bytes)", self.token.size)
    }
}

impl Exposure {
    /// What to hand to a peer.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Once this ends, no peer touches the memory. One that tries loses its connection.
    pub fn revoke(&self) -> Pending {
        let (engine, revoked) = (&self.user.0, Promise::default());
        if engine.attachment.check_process().is_ok() {
            let mut region = lock(&self.region);
            *region = None;
            engine.settle_later(revoked.clone(), Ok(()));
        }
        Pending::new(engine, revoked)
    }
}

/// Takes the peers that connect to one service. Dropping it closes it.
pub struct Listener {
    user: Arc<User>,
    handle: u32,
    acceptor: SharedAcceptor,
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Listener").field(&self.handle).finish()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        drop(self.close());
    }
}

impl Listener {
    /// The next peer, if one is there. Fails once for a peer that there were no resources for.
    pub fn try_accept(&self) -> Result<Option<Peer>> {
        let engine = &self.user.0;
        engine.attachment.check_process()?;
        let mut acceptor = lock(&self.acceptor);
        if let Some(error) = acceptor.ended.clone().or_else(|| acceptor.failure.take()) {
            return Err(error);
        }
        let ready = |session: &Arc<Session>| session.established.outcome() == Some(&Ok(()));
        let Some(first) = acceptor.accepted.iter().position(ready) else { return Ok(None) };
        let session = acceptor.accepted.remove(first);
        if acceptor.is_due() {
            engine.accept_later(self.handle, self.acceptor.clone());
        }
        Ok(Some(Peer::new(self.user.clone(), session)))
    }

    /// Ends when [`Self::try_accept`] has something to say.
    pub fn arrival(&self) -> Result<Pending> {
        let engine = &self.user.0;
        engine.attachment.check_process()?;
        let promise = lock(&self.acceptor).awaited.get_or_insert_default().clone();
        engine.review(&self.acceptor);
        Ok(Pending::new(engine, promise))
    }

    /// Waits for the next peer.
    pub fn accept(&self, timeout: impl Into<Option<Duration>>) -> Result<Peer> {
        next(timeout.into(), || self.try_accept(), || self.arrival())
    }

    /// Frees the service, and aborts the peers that were not accepted.
    pub fn close(&self) -> Pending {
        let (handle, acceptor, closed) = (self.handle, self.acceptor.clone(), Promise::default());
        self.user.0.later(move |engine| {
            if lock(&acceptor).ended == Some(Error::Closed) {
                return;
            }
            let rejections = lock(&acceptor).end(Error::Closed);
            engine.reject(rejections);
            let _ = engine.attachment.client.unlisten(handle);
            engine.catch_up();
            lock(&engine.listeners).retain(|_, other| !Arc::ptr_eq(other, &acceptor));
            let unclaimed = std::mem::take(&mut lock(&acceptor).accepted);
            for session in unclaimed {
                engine.update(&session, |conversation: &mut Conversation| {
                    conversation.abort(Error::Closed)
                });
            }
            engine.review(&acceptor);
        });
        self.user.0.settle_later(closed.clone(), Ok(()));
        Pending::new(&self.user.0, closed)
    }
}
