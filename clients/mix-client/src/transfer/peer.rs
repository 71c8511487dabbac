//! The program's handle on one peer.

use std::sync::Arc;
use std::time::Duration;

use super::blocks::{Block, Token};
use super::conversation::{Conversation, Tray};
use super::engine::{Engine, Session, User};
use super::error::{Error, Result};
use super::lane::Action;
use super::mailbox::Envelope;
use super::memory::Memory;
use super::pending::{Pending, next};
use super::promise::Promise;
use crate::PeerInfo;

/// A connection that carries messages, block lists and notices. Dropping it closes it in order.
///
/// Messages keep their order, and so do the block lists for one token. Between other things, wait
/// for one before you start the next, or use a notice. The first request that fails ends the
/// connection, and all that is under way fails with its cause.
pub struct Peer {
    user: Arc<User>,
    session: Arc<Session>,
}

impl std::fmt::Debug for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Peer").field(&self.session.qps).finish()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let session = self.session.clone();
        self.engine().later(move |engine| engine.update(&session, Conversation::close));
    }
}

impl Peer {
    pub(super) fn new(user: Arc<User>, session: Arc<Session>) -> Self {
        Self { user, session }
    }

    fn engine(&self) -> &Arc<Engine> {
        &self.user.0
    }

    fn update<T>(&self, change: impl FnOnce(&mut Conversation) -> Result<T>) -> Result<T> {
        self.engine().attachment.check_process()?;
        self.engine().update(&self.session, change)
    }

    fn begin(&self, change: impl FnOnce(&mut Conversation) -> Result<Promise>) -> Result<Pending> {
        self.update(change).map(|promise| Pending::new(self.engine(), promise))
    }

    /// The handshake. Wait for it after [`Endpoint::connect`](super::Endpoint::connect).
    pub fn established(&self) -> Pending {
        Pending::new(self.engine(), self.session.established.clone())
    }

    /// Who it is, once it is established.
    pub fn info(&self) -> Option<PeerInfo> {
        self.update(|conversation| Ok(conversation.peer.clone())).ok()?
    }

    /// Sends `data`, under a `label` that the peer sees first. It ends when the peer has it all.
    ///
    /// Up to [`MAX_SHORT`](super::MAX_SHORT) bytes are copied here, and held for the peer's program.
    /// A longer message waits for that to receive it, and moves straight into place.
    pub fn send(&self, label: &[u8], data: Memory) -> Result<Pending> {
        self.begin(move |conversation| conversation.send(label, &data))
    }

    /// Takes back what [`Self::send`] began, even half way. Too late, with `false`, if it has
    /// ended or is a copy that has left. Either way, no later change to the memory is delivered.
    pub fn withdraw(&self, send: &Pending) -> Result<bool> {
        self.update(|conversation| Ok(conversation.withdraw(&send.promise)))
    }

    /// The next message, which stays the next until it is received or refused.
    ///
    /// # Errors
    /// After the last one, why the connection ended: [`Error::PeerClosed`] if in order.
    pub fn peek(&self) -> Result<Option<Envelope>> {
        self.update(|conversation| conversation.peek())
    }

    /// Ends when [`Self::peek`] has something to say.
    pub fn message_arrival(&self) -> Result<Pending> {
        self.begin(|conversation| Ok(conversation.arrival(Tray::Messages)))
    }

    /// Waits for the next message, which stays the next.
    pub fn next_message(&self, timeout: impl Into<Option<Duration>>) -> Result<Envelope> {
        next(timeout.into(), || self.peek(), || self.message_arrival())
    }

    /// Receives the next message, named by its `id`, into memory of exactly its length. If this or
    /// its outcome is [`Error::Withdrawn`], the memory holds nothing of use: go on to the next.
    pub fn receive(&self, id: u64, into: Memory) -> Result<Pending> {
        self.begin(move |conversation| conversation.receive(id, &into))
    }

    /// Drops a message. The sender of a long one is told `why`.
    pub fn refuse(&self, id: u64, why: &str) -> Result<()> {
        self.update(|conversation| conversation.refuse(id, why))
    }

    /// Writes `blocks` of `from` into the peer's memory. The peer gets `notice` once all have landed.
    ///
    /// # Errors
    /// `Invalid`, before anything moves, if a block lies outside or the token is read-only.
    pub fn write(
        &self,
        from: Memory,
        to: &Token,
        blocks: &[Block],
        notice: Option<&[u8]>,
    ) -> Result<Pending> {
        if !to.writable {
            return Err(Error::invalid("the peer has exposed that memory for reading only"));
        }
        self.begin(move |conversation| {
            conversation.access(Action::Write(to.start), &from, to, blocks, notice)
        })
    }

    /// Reads `blocks` of the peer's memory. The peer gets `notice` once it may change them again.
    pub fn read(
        &self,
        into: Memory,
        from: &Token,
        blocks: &[Block],
        notice: Option<&[u8]>,
    ) -> Result<Pending> {
        into.check_writable()?;
        self.begin(move |conversation| {
            conversation.access(Action::Read(from.start), &into, from, blocks, notice)
        })
    }

    /// Takes the next notice, if there is one. It fails as [`Self::peek`] does.
    pub fn take_notice(&self) -> Result<Option<Vec<u8>>> {
        self.update(Conversation::take_notice)
    }

    /// Ends when [`Self::take_notice`] has something to say.
    pub fn notice_arrival(&self) -> Result<Pending> {
        self.begin(|conversation| Ok(conversation.arrival(Tray::Notices)))
    }

    /// Waits for the next notice, and takes it.
    pub fn next_notice(&self, timeout: impl Into<Option<Duration>>) -> Result<Vec<u8>> {
        next(timeout.into(), || self.take_notice(), || self.notice_arrival())
    }

    /// Lets the transfers that this side began finish, drops the messages that it has not received,
    /// and disconnects. The result only says when: each transfer has its own outcome.
    pub fn close(&self) -> Pending {
        self.end(Conversation::close)
    }

    /// Disconnects at once. What is under way fails, and the peer sees a broken connection.
    pub fn abort(&self) -> Pending {
        self.end(|conversation| conversation.abort(Error::Closed))
    }

    fn end(&self, how: fn(&mut Conversation)) -> Pending {
        if self.engine().attachment.check_process().is_ok() {
            self.engine().update(&self.session, how);
        }
        Pending::new(self.engine(), self.session.ended.clone())
    }
}
