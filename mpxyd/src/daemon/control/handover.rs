//! The control thread's state as a whole, to and from another process. It serves nobody meanwhile.

use std::time::Instant;

use anyhow::{Context, bail, ensure};
use proxy_core::Identity;
use proxy_io::handover::{Incoming, Outgoing};
use proxy_io::link::local;
use saved_state as saved;

use super::clients::Grant;
use super::{Control, State};
use crate::daemon::mail::{Order, Report};

/// Freezes the held workers, and returns the state with the descriptors that it names. `None` if a
/// worker has obstacles again.
pub fn save(
    control: &mut Control,
    deadline: Instant,
) -> anyhow::Result<Option<(saved::Daemon, Outgoing)>> {
    let Some((workers, mut descriptors)) = save_workers(control, deadline)? else {
        return Ok(None);
    };
    let Control { acceptor, admin, admission, connections, config, .. } = control;
    let socket = |listener: &mut crate::daemon::process::socket::Listener| saved::ClientSocket {
        socket: descriptors.add(&listener.socket),
        path: listener.path.clone(),
        inode: listener.inode,
    };
    let port = |port: mcm_proto::PortInfo| saved::Port {
        id: port.id.0,
        device: port.device,
        number: port.number,
    };
    let state = saved::Daemon {
        draining: control.state == State::Draining,
        client_sockets: acceptor.listeners().map(socket).collect(),
        udp: descriptors.add(&connections.network.gateway().fd()),
        tcp: connections.network.stream_listener().map(|fd| descriptors.add(&fd)),
        metrics: config.metrics_listen.zip(admin.metrics.as_ref().map(|fd| descriptors.add(fd))),
        keeper: None,
        ports: connections.network.ports().into_iter().map(port).collect(),
        last_client: admission.clients.last_id,
        clients_attached: admission.clients.attached,
        service: connections.service.save(Instant::now()),
        workers,
    };
    Ok(Some((state, descriptors)))
}

/// The workers and the connection service must be saved with no message between them on its way.
/// Nothing comes in from the network meanwhile, so a few rounds bring that about.
fn save_workers(
    control: &mut Control,
    deadline: Instant,
) -> anyhow::Result<Option<(Vec<saved::Worker>, Outgoing)>> {
    loop {
        control.workers.tell_all(|| Order::Save);
        control.workers.flush();
        let mut parts = Vec::new();
        while parts.len() < control.workers.count() {
            for report in
                control.reports.wait(Some(deadline)).context("a worker does not answer")?
            {
                match report {
                    Report::Saved(index, part) => parts.push((index, part)),
                    report => control.note(Instant::now(), report),
                }
            }
        }
        control.connections.flush(Instant::now(), &mut control.workers);
        if control.workers.is_quiet() {
            parts.sort_by_key(|(index, _)| *index);
            let (mut workers, mut descriptors) = (Vec::new(), Outgoing::default());
            for (_, part) in parts {
                let Some((worker, theirs)) = part else { return Ok(None) };
                workers.push(*worker);
                descriptors.0.extend(theirs.0);
            }
            return Ok(Some((workers, descriptors)));
        }
    }
}

/// Takes the clients and connections of `state` on. The workers are left frozen.
pub fn restore(
    control: &mut Control,
    state: saved::Daemon,
    descriptors: &mut Incoming,
) -> anyhow::Result<()> {
    let ports = control.network().ports();
    for saved::Port { id, device, number } in &state.ports {
        ensure!(
            ports
                .iter()
                .any(|port| (port.id.0, &port.device, port.number) == (*id, device, *number)),
            "{device} port {number} is gone, or adapters have come and gone since the daemon started"
        );
    }
    ensure!(state.workers.len() == control.workers.count(), mcm_proto::Damaged);
    control.connections.service.restore(Instant::now(), state.service)?;
    let clients = &mut control.admission.clients;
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
        control.workers.tell(index, Order::Restore(worker.into(), imported));
        control.workers.flush();
    }
    let mut missing = control.workers.count();
    while missing > 0 {
        for report in control.reports.wait(None).context("a worker has ended")? {
            let Report::Restored(result) = report else { bail!("a worker has run too early") };
            result?;
            missing -= 1;
        }
    }
    clients.fit_adapters(&control.config, &ports);
    clients.configure(&control.config);
    if state.draining {
        control.state = State::Draining;
    }
    Ok(())
}
