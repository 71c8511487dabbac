//! Turns a newcomer into a client of a worker, or refuses it.

use std::sync::Arc;
use std::time::Instant;

use mcm_proto::{LogLimit, Principal, limited};
use mix_proto::model::{Error, ErrorCode};
use proxy_core::{Identity, Receipt, Resource, Settings};
use proxy_io::LinkDriver;
use proxy_io::link::local::{Greeting, Hello, NetworkNamespace, Role, charge_for_link, ring_link};
use proxy_io::link::plain::{self, Profile};
use proxy_io::link::scif::Arrival;
use tracing::{debug, info};

use super::acceptor::Newcomer;
use super::clients::{ClientRegistry, Grant, tenant_removed};
use super::user_names::UserNames;
use super::workers::Workers;
use crate::config::tenant_label;
use crate::daemon::mail::{Order, Outbox, Report};

/// A local client that has its place, but not yet its Welcome.
struct Candidate {
    greeting: Greeting,
    identity: Identity,
    /// For its socket, while it waits.
    descriptor: Receipt,
}

/// Lets clients in.
pub struct Admission {
    pub clients: ClientRegistry,
    /// Clients that were not let in.
    pub refusals: u64,
    names: UserNames<Candidate>,
    namespace: NetworkNamespace,
    settings: Arc<Settings>,
    profile: Arc<Profile>,
    log_limit: LogLimit,
}

impl Admission {
    pub fn new(
        clients: ClientRegistry,
        settings: Arc<Settings>,
        profile: Arc<Profile>,
        reports: Outbox<Report>,
    ) -> Self {
        let (names, namespace) = (UserNames::new(reports), NetworkNamespace::current());
        let log_limit = LogLimit::default();
        Self { clients, refusals: 0, names, namespace, settings, profile, log_limit }
    }

    /// Admits a client of the local link, unless `open` says why the daemon takes none now.
    pub fn local(
        &mut self,
        now: Instant,
        open: Result<(), Error>,
        (newcomer, hello): (Newcomer, Hello),
        workers: &mut Workers,
    ) {
        let Newcomer { greeting, uid, pid, tenant } = newcomer;
        let local = uid == self.names.own().0 && greeting.comes_from(&self.namespace);
        let plain = hello.role == Role::Plain;
        let principal = Principal { uid, user: String::new(), tenant, local, plain };
        let mut identity =
            Identity { principal, pid, name: hello.name, link: "local", ..Identity::default() };
        let entered = open.and_then(|()| self.enter(&mut identity));
        let descriptor =
            entered.and_then(|()| charge_for_link(&identity.budget, Resource::Descriptors, 1));
        let candidate = match descriptor {
            Ok(descriptor) => Candidate { greeting, identity, descriptor },
            Err(why) => return self.refuse(now, greeting, &identity, &why),
        };
        if let Some(name) = self.names.get(now, uid) {
            self.welcome(now, candidate, name, workers);
        } else if let Err(Candidate { greeting, identity, .. }) = self.names.wait(uid, candidate) {
            let why = Error::new(ErrorCode::NoResources, "it is out of threads: try again later");
            self.refuse(now, greeting, &identity, &why);
        }
    }

    /// Goes on with the clients that waited for the name of their user.
    pub fn named(&mut self, now: Instant, uid: u32, name: &str, workers: &mut Workers) {
        for candidate in self.names.learn(now, uid, name.into()) {
            self.welcome(now, candidate, name.into(), workers);
        }
    }

    /// Admits a client on a card, to the default tenant.
    pub fn card(
        &mut self,
        now: Instant,
        open: Result<(), Error>,
        Arrival { node, link }: Arrival,
        workers: &mut Workers,
    ) {
        // SCIF does not say who calls.
        let (uid, user) = self.names.own();
        let principal = Principal { uid, user, plain: true, ..Principal::default() };
        let name = format!("node {node}");
        let mut identity = Identity { principal, name, link: "scif", ..Identity::default() };
        let charged = open.and_then(|()| self.enter(&mut identity)).and_then(|()| {
            // Its three endpoints, and its staging.
            let take = |resource, amount| charge_for_link(&identity.budget, resource, amount);
            Ok(vec![take(Resource::Descriptors, 3)?, take(Resource::Mappings, 2)?])
        });
        match charged {
            Ok(receipts) => {
                self.clients.hold(identity.id, receipts);
                self.attach(identity, link, workers);
            }
            Err(why) => self.refused(now, &identity, &why),
        }
    }

    /// Gives a client its number, its budget and its limits.
    fn enter(&mut self, identity: &mut Identity) -> Result<(), Error> {
        let Principal { tenant, uid, .. } = &identity.principal;
        let Grant { id, budget, limits } = self.clients.add(tenant, *uid)?;
        (identity.id, identity.budget, identity.limits) = (id, budget, limits);
        Ok(())
    }

    fn welcome(&mut self, now: Instant, candidate: Candidate, user: String, workers: &mut Workers) {
        let Candidate { greeting, mut identity, descriptor } = candidate;
        identity.principal.user = user;
        if !self.clients.has_tenant(&identity.principal.tenant) {
            return self.refuse(now, greeting, &identity, &tenant_removed());
        }
        // The link takes its own.
        drop(descriptor);
        let link =
            match greeting.welcome(&self.settings, self.clients.leftovers(), &identity.budget) {
                Ok(channel) if identity.principal.plain => {
                    plain::link(channel, self.settings.clone(), self.profile.clone())
                }
                Ok(channel) => ring_link(channel),
                Err(why) => return self.refused(now, &identity, &why),
            };
        self.attach(identity, link, workers);
    }

    fn attach(&mut self, identity: Identity, link: Box<dyn LinkDriver>, workers: &mut Workers) {
        let Identity { id, principal: Principal { uid, tenant, .. }, pid, name, .. } = &identity;
        let (worker, tenant) = (self.clients.assign(*id), tenant_label(tenant));
        info!("client {id} is {name:?} of user {uid}, process {pid}, tenant {tenant}");
        debug!("client {id} goes to worker {worker}");
        workers.tell(worker, Order::Attach(Box::new(identity), link));
    }

    fn refuse(&mut self, now: Instant, greeting: Greeting, client: &Identity, why: &Error) {
        self.refused(now, client, why);
        greeting.refuse(why);
    }

    /// Counts and logs a refusal, and frees the client's place if it had one.
    fn refused(&mut self, now: Instant, client: &Identity, why: &Error) {
        let Identity { id, principal: Principal { uid, .. }, pid, name, .. } = client;
        self.clients.remove(now, *id);
        self.refusals += 1;
        limited!(self.log_limit, now, warn, "refused {name:?} of user {uid}, process {pid}: {why}");
    }
}
