//! What the control thread and the workers tell each other, and the way between them.
//!
//! The channels have no bound of their own: every message stands for a client, a listener or a
//! connection, and those are bounded.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use crossbeam::channel::{Receiver, Sender, unbounded};
use mcm_proto::{Command, Notice, Owner, PortId, PortInfo};
use mio::{Registry, Token, Waker};
use mix_proto::model::Error;
use proxy_core::handover::{Imported, Obstacle};
use proxy_core::status::Snapshot;
use proxy_core::{Identity, Limits};
use proxy_io::handover::Outgoing;
use proxy_io::{LinkDriver, Mem};

use super::reload::Reloaded;
use super::upgrade::Successor;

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
    /// Begin an upgrade, or go on with one after a `Save`.
    Hold,
    /// End what is to be forced, and answer with [`Report::Obstacles`] for this round.
    ListObstacles {
        round: u64,
        force: Force,
    },
    /// Answer with [`Report::Saved`], and do nothing until the next order.
    Save,
    /// Answer with [`Report::Restored`], likewise.
    Restore(Box<saved_state::Worker>, Vec<Imported<Mem, dyn LinkDriver>>),
    /// The upgrade is over, one way or the other.
    Release,
    /// Drain and disconnect, then close each client.
    ShutDown,
    /// Release everything, and end the thread.
    Exit,
}

/// Which obstacles to an upgrade are removed by ending their connections or clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Force {
    Nothing,
    Lasting,
    All,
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
    /// The process that is to replace this one has checked the settings.
    Started(anyhow::Result<Box<Successor>>),
    Obstacles {
        round: u64,
        obstacles: Vec<Obstacle>,
    },
    /// The state of the worker with this index, unless it has obstacles again.
    Saved(u16, Option<(Box<saved_state::Worker>, Outgoing)>),
    Restored(Result<(), Error>),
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

    /// Whether the batch is empty.
    pub fn is_empty(&self) -> bool {
        self.batch.is_empty()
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
    /// Waits for the next batch, until `deadline` if there is one.
    pub fn wait(&self, deadline: Option<Instant>) -> Option<Vec<T>> {
        match deadline {
            Some(deadline) => self.receiver.recv_deadline(deadline).ok(),
            None => self.receiver.recv().ok(),
        }
    }

    /// The messages that had arrived before this call, in order. Later ones wake the loop again.
    pub fn take(&self) -> impl Iterator<Item = T> + use<T> {
        let batches: Vec<_> = self.receiver.try_iter().take(self.receiver.len()).collect();
        batches.into_iter().flatten()
    }
}
