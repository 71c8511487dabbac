//! The control thread's state as a whole, to and from another process. It serves nobody meanwhile.

use std::time::Instant;

use anyhow::{Context, bail, ensure};
use proxy_core::Identity;
use proxy_io::handover::{Incoming, Outgoing};
use proxy_io::link::local;
use saved_state as saved;

use super::acceptor::Acceptor;
use super::admin_server::AdminServer;
use super::clients::{ClientRegistry, Grant};
use super::connections::Connections;
use super::workers::Workers;
use crate::config::Config;
use crate::daemon::mail::{Inbox, Order, Report};
use crate::daemon::process::socket::Listener;

/// What of the control thread takes part.
pub struct Parts<'a> {
    pub config: &'a Config,
    pub acceptor: &'a mut Acceptor,
    pub admin: &'a AdminServer,
    pub clients: &'a mut ClientRegistry,
    pub connections: &'a mut Connections,
    pub workers: &'a mut Workers,
    pub reports: &'a mut Inbox<Report>,
}

impl Parts<'_> {
    /// The whole state, around that of the `workers`. Adds the descriptors that it names.
    pub fn save(
        self,
        draining: bool,
        workers: Vec<saved::Worker>,
        descriptors: &mut Outgoing,
    ) -> saved::Daemon {
        let Self { config, acceptor, admin, clients, connections, .. } = self;
        let socket = |listener: &mut Listener| saved::ClientSocket {
            socket: descriptors.add(&listener.socket),
            path: listener.path.clone(),
            inode: listener.inode,
        };
        let port = |port: mcm_proto::PortInfo| saved::Port {
            id: port.id.0,
            device: port.device,
            number: port.number,
        };
        saved::Daemon {
            draining,
            client_sockets: acceptor.listeners().map(socket).collect(),
            udp: descriptors.add(&connections.network.gateway().fd()),
            tcp: connections.network.stream_listener().map(|fd| descriptors.add(&fd)),
            metrics: config
                .metrics_listen
                .zip(admin.metrics.as_ref().map(|fd| descriptors.add(fd))),
            keeper: None,
            ports: connections.network.ports().into_iter().map(port).collect(),
            last_client: clients.last_id,
            clients_attached: clients.attached,
            service: connections.service.save(Instant::now()),
            workers,
        }
    }

    /// Takes the clients and connections of `state` on. The workers are left frozen.
    pub fn restore(self, state: saved::Daemon, descriptors: &mut Incoming) -> anyhow::Result<()> {
        let Self { config, clients, connections, workers, reports, .. } = self;
        let ports = connections.network.ports();
        for saved::Port { id, device, number } in &state.ports {
            ensure!(
                ports
                    .iter()
                    .any(|port| (port.id.0, &port.device, port.number) == (*id, device, *number)),
                "{device} port {number} is gone, or adapters have come and gone since the daemon started"
            );
        }
        ensure!(state.workers.len() == workers.count(), mcm_proto::Damaged);
        connections.service.restore(Instant::now(), state.service)?;
        (clients.last_id, clients.attached) = (state.last_client, state.clients_attached);
        for (index, worker) in state.workers.into_iter().enumerate() {
            let import = |client: &saved::Client| {
                let saved::Client { id, principal, pid, name, .. } = client;
                let Grant { id, budget, limits } =
                    clients.restore(*id, &principal.tenant, principal.uid, index)?;
                let (principal, pid, name) = (principal.clone().into(), *pid, name.clone());
                let identity = Identity { id, principal, budget, limits, pid, name, link: "local" };
                local::import(client, identity, descriptors, clients.leftovers())
                    .with_context(|| format!("client {id}"))
            };
            let imported = worker.clients.iter().map(import).collect::<anyhow::Result<_>>()?;
            workers.tell(index, Order::Restore(worker.into(), imported));
            workers.flush();
        }
        let mut missing = workers.count();
        while missing > 0 {
            for report in reports.wait(None).context("a worker has ended")? {
                let Report::Restored(result) = report else { bail!("a worker has run too early") };
                result?;
                missing -= 1;
            }
        }
        clients.fit_adapters(config, &ports);
        clients.configure(config);
        Ok(())
    }
}
