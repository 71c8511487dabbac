//! Turns a Hello into a client of a worker, an admin session, or a refusal.

use std::time::Instant;

use mix_proto::model::{Error, ErrorCode};
use proxy_core::Identity;
use proxy_io::LinkDriver;
use proxy_io::link::local::{Hello, Role};
use proxy_io::link::plain;
use tracing::{debug, info, warn};

use super::desk::Asker;
use super::lobby::{Visitor, out_of_descriptors};
use super::{Control, State, held_back};
use crate::daemon::mail::Order;

impl Control {
    pub(super) fn admit(&mut self, now: Instant, visitor: Visitor, hello: Hello) {
        let Visitor { greeting, uid, pid } = visitor;
        if hello.role == Role::Admin {
            let stream = Box::new(greeting.into_admin());
            return self.desk.open(now, self.poll.registry(), Asker::Admin(uid), stream);
        }
        let identity = Identity {
            id: 0,
            principal: mcm_proto::Principal { uid, ..Default::default() },
            budget: Default::default(),
            limits: Default::default(),
            pid,
            name: hello.name,
            link: "local",
        };
        if let Err(why) = self.may_attach(uid) {
            self.refused(now, &identity, &why.message);
            return greeting.refuse(&why);
        }
        match greeting.welcome(&self.settings, self.roster.leftovers()) {
            Ok(channel) if hello.role == Role::Plain => {
                let link = plain::link(channel, self.settings.clone(), self.cards.profile.clone());
                self.attach(identity, link);
            }
            Ok(channel) => self.attach(identity, channel.into_ring_link()),
            Err(error) => self.refused(now, &identity, &error.to_string()),
        }
    }

    /// Whether the daemon takes another client of `uid`.
    pub(super) fn may_attach(&mut self, uid: u32) -> Result<(), Error> {
        if self.state != State::Running {
            let why = format!("the daemon is {}, and takes no new clients", self.state.name());
            return Err(Error::new(ErrorCode::ShuttingDown, why));
        }
        self.roster.check(uid)?;
        if self.lobby.refill() { Ok(()) } else { Err(out_of_descriptors()) }
    }

    /// Gives a client its number and a worker.
    pub(super) fn attach(&mut self, mut identity: Identity, link: Box<dyn LinkDriver>) {
        let (id, worker) = self.roster.add(identity.principal.uid);
        identity.id = id;
        let Identity { principal: mcm_proto::Principal { uid, .. }, pid, name, .. } = &identity;
        info!("client {id} is {name:?} of user {uid}, process {pid}");
        debug!("client {id} goes to worker {worker}");
        self.workers.tell(worker, Order::Attach(identity, link));
    }

    /// Counts and logs a refusal.
    pub(super) fn refused(&mut self, now: Instant, client: &Identity, why: &str) {
        self.refusals += 1;
        if let Some(held) = self.log_limit.allow(now) {
            let Identity { principal: mcm_proto::Principal { uid, .. }, pid, name, .. } = client;
            warn!("refused {name:?} of user {uid}, process {pid}: {why}{}", held_back(held));
        }
    }
}
