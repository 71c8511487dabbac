//! What the clones of a client share, from attaching to the last drop.

use std::sync::Arc;

use mix_proto::model::{Opened, Reply, Request};

use super::queues::Queues;
use super::session::{Session, wrong_reply};
use super::{lifecycle, memory};
use crate::error::Result;
use crate::options::OpenOptions;

/// The library's own threads hold only the [`Session`], so that they do not keep this alive.
pub(super) struct Owner {
    pub session: Arc<Session>,
    pub info: Opened,
    pub queues: Queues,
}

fn opened(reply: Reply) -> Result<Opened> {
    match reply {
        Reply::Opened(opened) => Ok(*opened),
        _ => Err(wrong_reply()),
    }
}

impl Owner {
    /// Attaches to the daemon and opens one of its ports.
    pub fn open(options: &OpenOptions) -> Result<Self> {
        let session = Arc::new(Session::attach(options)?);
        let OpenOptions { device, port, path, .. } = options.clone();
        let info = opened(session.request(&Request::Open { device, port, path, plain: false })?)?;
        session.opened(info.port.host);
        if info.max_carried > 0 {
            session.request(&Request::TakeDeliveries)?;
        }
        Ok(Self { queues: Queues::new(session.clone()), session, info })
    }

    /// Asks the daemon what `info` would be now.
    pub fn query(&self) -> Result<Opened> {
        opened(self.session.request(&Request::Query)?)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let (session, thread) = (&self.session, self.queues.take_event_thread());
        if session.check_process().is_err() {
            // The sockets are closed already, the threads stayed with the parent, and the addresses
            // of mappings that were not inherited may be in use again.
            return std::mem::forget((session.clone(), thread));
        }
        // The daemon must have let go of adopted pages before they move back.
        let adopted = session.objects.regions.adopted();
        if !adopted.is_empty() {
            for qp in session.objects.qps.handles() {
                let _ = lifecycle::destroy_qp(session, qp);
            }
            for srq in session.objects.srqs.handles() {
                let _ = lifecycle::destroy_srq(session, srq);
            }
            for region in adopted {
                let _ = memory::deregister(session, region, true);
            }
        }
        session.close();
        if let Some(thread) = thread {
            let _ = thread.join();
        }
    }
}
