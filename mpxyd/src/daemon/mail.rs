//! What the control thread and the workers tell each other, and the way between them.
//!
//! The channels have no bound of their own: every message stands for a client, a listener or a
//! connection, and those are bounded.

use std::io;
use std::sync::Arc;

use crossbeam::channel::{Receiver, Sender, unbounded};
use mcm_proto::{Command, Notice, Owner, PortId, PortInfo};
use mio::{Registry, Token, Waker};
use mix_proto::model::Error;
use proxy_core::status::Snapshot;
use proxy_core::{Identity, Limits};
use proxy_io::LinkDriver;

use super::reload::Reloaded;

/// To a worker.
pub enum Order {
    Attach(Box<Identity>, Box<dyn LinkDriver>),
    /// New limits for the clients of this tenant.
    Limits(String, Limits),
    /// Close the clients of this tenant, and tell them why.
    DismissTenant(String, Error),
    /// Ask the clients to leave, and refuse requests to listeners.
    Drain,
    Resume,
    Notice(Owner, Notice),
    Ports(Vec<PortInfo>),
    PortLost(PortId),
    /// Answered by [`Report::Snapshot`].
    Snapshot,
    /// Answered by [`Report::Alive`].
    Ping,
    /// Drain and disconnect, then close each client.
    ShutDown,
    /// Release everything, and end the thread.
    Exit,
}

/// To the control thread.
pub enum Report {
    Cm(Command),
    /// The client with this number is gone.
    Detached(u64),
    Snapshot(Box<Snapshot>),
    Alive,
    /// The name of this user; empty if it has none.
    UserName(u32, String),
    Reloaded(anyhow::Result<Box<Reloaded>>),
}

/// Gathers messages, and delivers them with one wake-up.
pub struct Outbox<T> {
    batch: Vec<T>,
    sender: Sender<Vec<T>>,
    waker: Arc<Waker>,
}

/// Where they arrive.
pub struct Inbox<T> {
    receiver: Receiver<Vec<T>>,
    /// A wake-up that is pending would be lost if the last sender closed the waker.
    _waker: Arc<Waker>,
}

/// A channel whose messages wake the event loop of `registry` under `token`.
pub fn channel<T>(registry: &Registry, token: Token) -> io::Result<(Outbox<T>, Inbox<T>)> {
    let (sender, receiver) = unbounded();
    let waker = Arc::new(Waker::new(registry, token)?);
    let inbox = Inbox { receiver, _waker: Arc::clone(&waker) };
    Ok((Outbox { batch: Vec::new(), sender, waker }, inbox))
}

impl<T> Outbox<T> {
    /// Another sender, with a batch of its own.
    pub fn another(&self) -> Self {
        Self { batch: Vec::new(), sender: self.sender.clone(), waker: Arc::clone(&self.waker) }
    }

    /// Adds to the batch.
    pub fn push(&mut self, message: T) {
        self.batch.push(message);
    }

    /// Delivers a last message.
    pub fn deliver(mut self, message: T) {
        self.push(message);
        self.flush();
    }

    /// Delivers the batch, unless the receiver has already ended.
    pub fn flush(&mut self) {
        if !self.batch.is_empty() && self.sender.send(std::mem::take(&mut self.batch)).is_ok() {
            let _ = self.waker.wake();
        }
    }
}

impl<T> Inbox<T> {
    /// The messages that had arrived before this call, in order. Later ones wake the loop again.
    pub fn take(&self) -> impl Iterator<Item = T> + use<T> {
        let batches: Vec<_> = self.receiver.try_iter().take(self.receiver.len()).collect();
        batches.into_iter().flatten()
    }
}
