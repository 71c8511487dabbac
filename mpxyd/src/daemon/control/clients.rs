//! Who is attached, with which worker, and within which budgets.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use mcm_proto::{LinkLayer, PortInfo};
use mix_proto::model::{Error, ErrorCode};
use proxy_core::{Budget, Caps, Level, Limits, Receipt, Resource};
use proxy_io::link::local::Leftovers;

use crate::config::{Config, HostLimits, TenantLimits, daemon_caps, tenant_label, tenant_limits};

/// How often to look at what former clients have left.
const SWEEP: Duration = Duration::from_millis(200);

#[derive(Debug)]
struct Tenant {
    /// `None` once the settings no longer name it, while its clients leave.
    limits: Option<TenantLimits>,
    budget: Budget,
    users: HashMap<u32, User>,
    clients: u32,
}

#[derive(Debug)]
struct User {
    budget: Budget,
    clients: u32,
}

#[derive(Debug)]
struct Client {
    tenant: String,
    uid: u32,
    budget: Budget,
    /// Its worker, once it has one.
    worker: Option<usize>,
    /// For a link that keeps none itself.
    receipts: Vec<Receipt>,
}

/// What a client is let in with.
#[derive(Debug)]
pub struct Grant {
    pub id: u64,
    pub budget: Budget,
    pub limits: Limits,
}

/// The clients, and the tree of budgets: daemon, tenant, user, client.
#[derive(Debug)]
pub struct ClientRegistry {
    host: HostLimits,
    budget: Budget,
    max_clients: u32,
    tenants: BTreeMap<String, Tenant>,
    clients: HashMap<u64, Client>,
    pub last_id: u64,
    /// The clients that ever attached.
    pub attached: u64,
    per_worker: Vec<usize>,
    leftovers: Leftovers,
    next_sweep: Option<Instant>,
}

fn at_limit(why: String) -> Result<Grant, Error> {
    Err(Error::new(ErrorCode::Limit, why))
}

impl ClientRegistry {
    pub fn new(workers: usize, config: &Config, host: HostLimits) -> Self {
        let mut registry = Self {
            host,
            budget: Budget::new(Caps::NONE),
            max_clients: 0,
            tenants: BTreeMap::new(),
            clients: HashMap::new(),
            last_id: 0,
            attached: 0,
            per_worker: vec![0; workers],
            leftovers: Leftovers::default(),
            next_sweep: None,
        };
        registry.configure(config);
        registry
    }

    /// Takes the tenants and limits of `config`. What is held stays held.
    pub fn configure(&mut self, config: &Config) {
        self.budget.set_caps(daemon_caps(config, &self.host));
        self.max_clients = config.max_clients;
        self.tenants.values_mut().for_each(|tenant| tenant.limits = None);
        for (name, limits) in tenant_limits(config, &self.host) {
            let tenant = self.tenants.entry(name).or_insert_with(|| Tenant {
                limits: None,
                budget: self.budget.child(Level::Tenant, Caps::NONE),
                users: HashMap::new(),
                clients: 0,
            });
            tenant.budget.set_caps(limits.tenant);
            tenant.users.values().for_each(|user| user.budget.set_caps(limits.user));
            tenant.limits = Some(limits);
        }
        for client in self.clients.values() {
            if let Some(limits) = &self.tenants[&client.tenant].limits {
                client.budget.set_caps(limits.client);
            }
        }
    }

    /// Sizes the budget of adapter queues for `ports`, which come and go.
    pub fn fit_adapters(&mut self, config: &Config, ports: &[PortInfo]) {
        let adapters = ports.iter().filter(|port| port.link_layer != LinkLayer::Tcp);
        self.host.adapter_queues = adapters.map(|port| port.limits.max_qp.into()).min();
        self.budget.set_caps(daemon_caps(config, &self.host));
    }

    /// Each tenant and the limits of its clients, or `None` if the settings no longer name it.
    pub fn tenants(&self) -> impl Iterator<Item = (&str, Option<&Limits>)> {
        let tenants = self.tenants.iter();
        tenants.map(|(name, tenant)| (&**name, tenant.limits.as_ref().map(|all| &all.per_client)))
    }

    /// Whether the settings name this tenant.
    pub fn has_tenant(&self, name: &str) -> bool {
        self.tenants.get(name).is_some_and(|tenant| tenant.limits.is_some())
    }

    /// The daemon's budget, or that of a tenant.
    pub fn budget(&self, tenant: Option<&str>) -> Option<&Budget> {
        tenant.map_or(Some(&self.budget), |name| Some(&self.tenants.get(name)?.budget))
    }

    /// The clients that are attached now, or about to be.
    pub fn count(&self) -> usize {
        self.clients.len()
    }

    /// Enters a client of `uid`, if there is room. It counts from now until [`Self::remove`].
    pub fn add(&mut self, name: &str, uid: u32) -> Result<Grant, Error> {
        let Some(Tenant { limits: Some(limits), budget, users, clients }) =
            self.tenants.get_mut(name)
        else {
            return Err(tenant_removed());
        };
        if self.clients.len() >= self.max_clients as usize {
            return at_limit(format!(
                "it has {} clients, the limit (max_clients)",
                self.max_clients
            ));
        }
        if let Some(limit) = limits.clients.filter(|limit| *clients >= *limit) {
            let name = tenant_label(name);
            return at_limit(format!(
                "tenant {name} has {limit} clients, the limit (tenant.{name}.max_clients)"
            ));
        }
        let (limit, unread) = (limits.clients_per_user, self.leftovers.unread(uid));
        if users.get(&uid).map_or(0, |user| user.clients as usize) + unread >= limit as usize {
            let mut why =
                format!("user {uid} has {limit} clients, the limit (max_clients_per_user)");
            if unread > 0 {
                why +=
                    &format!("; {unread} of them have ended, but not read or closed their socket");
            }
            return at_limit(why);
        }
        let user = users
            .entry(uid)
            .or_insert_with(|| User { budget: budget.child(Level::User, limits.user), clients: 0 });
        (*clients, user.clients) = (*clients + 1, user.clients + 1);
        self.last_id += 1;
        let budget = user.budget.child(Level::Client, limits.client);
        let client = Client {
            tenant: name.into(),
            uid,
            budget: budget.clone(),
            worker: None,
            receipts: Vec::new(),
        };
        self.clients.insert(self.last_id, client);
        Ok(Grant { id: self.last_id, budget, limits: limits.per_client.clone() })
    }

    /// Enters a client that an earlier process had on `worker`. No cap applies to what it holds
    /// already, until the next [`Self::configure`].
    pub fn restore(
        &mut self,
        id: u64,
        name: &str,
        uid: u32,
        worker: usize,
    ) -> Result<Grant, Error> {
        let Some(Tenant { limits: Some(limits), budget, users, clients }) =
            self.tenants.get_mut(name)
        else {
            return Err(tenant_removed());
        };
        self.budget.set_caps(Caps::NONE);
        budget.set_caps(Caps::NONE);
        let user = users
            .entry(uid)
            .or_insert_with(|| User { budget: budget.child(Level::User, Caps::NONE), clients: 0 });
        (*clients, user.clients) = (*clients + 1, user.clients + 1);
        self.per_worker[worker] += 1;
        let budget = user.budget.child(Level::Client, Caps::NONE);
        let client = Client {
            tenant: name.into(),
            uid,
            budget: budget.clone(),
            worker: Some(worker),
            receipts: Vec::new(),
        };
        self.clients.insert(id, client);
        Ok(Grant { id, budget, limits: limits.per_client.clone() })
    }

    /// Whether every client has its worker.
    pub fn all_assigned(&self) -> bool {
        self.per_worker.iter().sum::<usize>() == self.clients.len()
    }

    /// Gives a client the worker that has the fewest.
    pub fn assign(&mut self, id: u64) -> usize {
        let worker = (0..self.per_worker.len()).min_by_key(|w| self.per_worker[*w]).unwrap_or(0);
        self.clients.entry(id).and_modify(|client| client.worker = Some(worker));
        self.per_worker[worker] += 1;
        self.attached += 1;
        worker
    }

    /// Keeps `receipts` for as long as the client.
    pub fn hold(&mut self, id: u64, receipts: Vec<Receipt>) {
        self.clients.entry(id).and_modify(|client| client.receipts = receipts);
    }

    /// What clients leave behind.
    pub fn leftovers(&self) -> &Leftovers {
        &self.leftovers
    }

    /// Lets go of what is no longer left. Returns when to call it next.
    pub fn sweep(&mut self, now: Instant) -> Option<Instant> {
        if self.next_sweep.is_some_and(|due| due <= now) {
            self.next_sweep = self.leftovers.sweep().then_some(now + SWEEP);
            for tenant in self.tenants.values_mut() {
                // A fresh budget for a user whose leftovers are still held would be a second share.
                tenant.users.retain(|_, user| {
                    user.clients > 0 || user.budget.held(Resource::Descriptors) > 0
                });
            }
            self.tenants.retain(|_, tenant| tenant.limits.is_some() || tenant.clients > 0);
        }
        self.next_sweep
    }

    /// Strikes one out.
    pub fn remove(&mut self, now: Instant, id: u64) {
        self.next_sweep.get_or_insert(now + SWEEP);
        let Some(client) = self.clients.remove(&id) else { return };
        if let Some(worker) = client.worker {
            self.per_worker[worker] -= 1;
        }
        if let Some(tenant) = self.tenants.get_mut(&client.tenant) {
            tenant.clients -= 1;
            tenant.users.entry(client.uid).and_modify(|user| user.clients -= 1);
        }
    }
}

/// What the clients of a tenant that the settings no longer name are told.
pub fn tenant_removed() -> Error {
    Error::new(ErrorCode::ShuttingDown, "this tenant was removed from the daemon's settings")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(text: &str) -> Config {
        crate::config::parse("f", text.as_bytes(), &[]).unwrap().config
    }

    fn registry(text: &str) -> ClientRegistry {
        let host =
            HostLimits { memory: 1 << 30, mappings: 1000, descriptors: 1000, adapter_queues: None };
        ClientRegistry::new(2, &config(text), host)
    }

    #[test]
    fn clients_are_spread_over_workers_and_limited_by_user() {
        let mut registry = registry("max_clients_per_user 2");
        let attach = |registry: &mut ClientRegistry, uid| {
            let id = registry.add("", uid).ok()?.id;
            Some((id, registry.assign(id)))
        };
        let first = [7, 7, 7, 8].map(|uid| attach(&mut registry, uid));
        assert_eq!(first, [Some((1, 0)), Some((2, 1)), None, Some((3, 0))]);
        registry.remove(Instant::now(), 2);
        assert_eq!([7, 7].map(|uid| attach(&mut registry, uid)), [Some((4, 1)), None]);
    }

    #[test]
    fn new_limits_reach_attached_clients_and_a_removed_tenant_takes_no_more() {
        let mut registry = registry("tenant.red.socket_path /r");
        let [main, _red] = ["", "red"].map(|tenant| registry.add(tenant, 7).unwrap());
        drop(main.budget.take(Resource::Pinned, 8192).unwrap());
        registry.configure(&config("max_memory_per_client 4K"));
        assert!(main.budget.take(Resource::Pinned, 8192).is_err());
        assert_eq!(registry.tenants().last(), Some(("red", None)));
        assert_eq!(registry.add("red", 7).unwrap_err(), tenant_removed());
    }
}
