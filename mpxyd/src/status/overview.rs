//! All that the daemon knows of itself, and the part of it that each asker may see.

use std::collections::{BTreeMap, HashSet};

use proxy_core::status::{Counters, Histogram, Snapshot};

use super::{Counter, Status};
use crate::config::{DEFAULT_TENANT, tenant_label};

/// Who looks.
#[derive(Clone, Copy, Debug)]
pub struct Viewer<'a> {
    /// That of the socket on which they ask; empty for the main one.
    pub tenant: &'a str,
    /// The only user whose clients they may see; `None` for root and the daemon's user.
    pub user: Option<u32>,
}

/// The whole status, and the meanings of its counters.
#[derive(Debug, Default)]
pub struct Overview {
    pub status: Status,
    /// The counters that belong to no tenant.
    pub daemon_counters: Vec<Counter>,
    /// The latency of each of the status's tenants.
    pub latencies: Vec<Histogram>,
}

fn by_name(counters: impl Iterator<Item = Counter>) -> BTreeMap<String, u64> {
    counters.map(|(name, _, value)| (name.into(), value)).collect()
}

impl Overview {
    /// Adds what the workers reported to the control thread's own `status` and counters.
    pub fn new(mut status: Status, snapshot: Snapshot, daemon_counters: Vec<Counter>) -> Self {
        (status.clients, status.connections) = (snapshot.clients, snapshot.connections);
        status.clients.sort_by_key(|client| client.id);
        status.connections.sort_by_key(|connection| (connection.client, connection.qp));
        for client in &mut status.clients {
            client.tenant = tenant_label(&client.tenant).into();
        }
        for tenant in status.connections.iter_mut().filter_map(|c| c.peer_tenant.as_mut()) {
            *tenant = tenant_label(tenant).into();
        }
        let mut latencies = Vec::new();
        for tenant in &mut status.tenants {
            let name = if tenant.name == DEFAULT_TENANT { "" } else { &tenant.name };
            let counters: Counters = snapshot.tenants.get(name).copied().unwrap_or_default();
            tenant.counters = by_name(counters.each());
            latencies.push(counters.latency);
            tenant.clients = status.clients.iter().filter(|c| c.tenant == tenant.name).count();
        }
        status.counters = by_name(daemon_counters.iter().copied().chain(snapshot.counters.each()));
        Self { status, daemon_counters, latencies }
    }

    /// The status for `viewer`. Only an operator on the main socket sees more than one tenant.
    pub fn seen_by(&self, viewer: &Viewer<'_>) -> Status {
        let mut seen = self.status.clone();
        if viewer.tenant.is_empty() && viewer.user.is_none() {
            return seen;
        }
        let name = tenant_label(viewer.tenant);
        seen.tenants.retain(|tenant| tenant.name == name);
        seen.clients.retain(|client| client.tenant == name);
        // The totals of the daemon would give away what other tenants do.
        if !viewer.tenant.is_empty() || self.status.tenants.len() > 1 {
            let own = seen.tenants.first().cloned().unwrap_or_default();
            (seen.counters, seen.resources) = (own.counters, own.resources);
        }
        let of_tenant = seen.clients.len();
        seen.clients.retain(|client| viewer.user.is_none_or(|uid| client.uid == uid));
        seen.hidden_clients = of_tenant - seen.clients.len();
        let own: HashSet<u64> = seen.clients.iter().map(|client| client.id).collect();
        seen.connections.retain(|connection| own.contains(&connection.client));
        seen
    }
}
