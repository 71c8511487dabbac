//! The verbs-like layer, for adapters to other interfaces and programs that manage memory themselves.
//!
//! Domains, regions, queues, queue pairs, shared receive queues, listeners and connection requests
//! are named by `u32` handles, which are never 0. Any thread may make any call. Nothing keeps a
//! program from touching a buffer in flight; the [safe API](crate) does.

mod connect;
mod fork;
mod link;
mod memory;
mod post;
mod queue;
mod state;
mod wait;

use std::path::Path;
use std::sync::Arc;

pub use mix_proto::model::{
    Atomic, Completion, Data, Event, MAX_INLINE, MAX_SEGMENTS, Op, Post, Receive, ReceiveQueue,
    Segment,
};
use mix_proto::model::{Reply, Request};

pub use self::connect::{QpOptions, QpState};
use self::link::{Link, Owner};
pub use self::memory::{Registered, SharedPiece};
pub use self::queue::Item;
pub(crate) use self::queue::timed_out;
pub(crate) use self::state::end_reason;
use crate::{OpenOptions, Opened, Result};

/// One attachment to the daemon. Clones share it; dropping the last ends its connections, frees
/// its resources and joins its threads.
#[derive(Clone)]
pub struct Client {
    owner: Arc<Owner>,
    info: Arc<Opened>,
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").field("socket", &self.socket()).finish_non_exhaustive()
    }
}

impl Client {
    /// Attaches to the daemon and opens one of its ports.
    pub fn open(options: &OpenOptions) -> Result<Self> {
        let owner = Arc::new(Owner::attach(options)?);
        let OpenOptions { device, port, path, .. } = options.clone();
        let reply = owner.link().request(&Request::Open { device, port, path, plain: false })?;
        Ok(Self { info: Arc::new(opened(reply)?), owner })
    }

    /// The daemon's address, port and limits, as they were when the client was opened.
    pub fn info(&self) -> &Opened {
        &self.info
    }

    /// The same as they are now.
    pub fn query(&self) -> Result<Opened> {
        opened(self.link().request(&Request::Query)?)
    }

    /// The daemon's socket.
    pub fn socket(&self) -> &Path {
        &self.link().attachment.path
    }

    /// Fails once the daemon is gone, or in a forked child.
    pub fn check(&self) -> Result<()> {
        self.link().lock().map(|mut state| self.link().probe(&mut state))?;
        self.link().lock()?.alive()
    }

    /// Whether the two are clones of one client.
    #[inline]
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.owner, &other.owner)
    }

    #[inline]
    fn link(&self) -> &Link {
        self.owner.link()
    }
}

fn opened(reply: Reply) -> Result<Opened> {
    match reply {
        Reply::Opened(opened) => Ok(*opened),
        _ => Err(link::wrong_reply()),
    }
}
