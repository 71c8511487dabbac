//! The worker threads, as the control thread sees them.

use std::io;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use crossbeam::channel::{Receiver, bounded};
use mio::Poll;
use proxy_core::{Settings, Shared};
use proxy_io::Network;

use crate::config::Config;
use crate::daemon::mail::{self, Order, Outbox, Report};
use crate::daemon::process::affinity;
use crate::daemon::worker::{self, Core, Worker};

/// The way to each worker.
pub struct Workers {
    outboxes: Vec<Outbox<Order>>,
    /// Disconnects when the last thread has ended.
    ended: Receiver<()>,
}

impl Workers {
    /// Starts the threads.
    pub fn start(
        config: &Config,
        settings: &Arc<Settings>,
        network: &mut dyn Network,
        reports: &Outbox<Report>,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared::new(settings));
        let ports = network.ports();
        let plan = affinity::Plan::new(config, &ports);
        let (running, ended) = bounded(0);
        let start = |index| {
            let running = running.clone();
            let poll = Poll::new()?;
            let (outbox, orders) = mail::channel(poll.registry(), worker::MAIL)?;
            let fabric = network.worker(index, poll.registry())?;
            let (settings, shared, ports) = (settings.clone(), shared.clone(), ports.clone());
            let (reports, always_poll) = (reports.another(), config.mcm_op_poll);
            let (cpus, seed) = (plan.cpus(index), getrandom::u64().map_err(io::Error::other)?);
            thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
                let _running = running;
                // First, so that the worker's memory is on its own NUMA node.
                affinity::pin(&cpus);
                let mut core = Core::new(Instant::now(), index, settings, shared, fabric, seed);
                core.set_ports(ports);
                if let Err(error) = (Worker {
                    index,
                    core,
                    poll,
                    orders,
                    reports,
                    always_poll,
                    frozen: false,
                    inherited: 0,
                })
                .run()
                {
                    panic!("the event loop failed: {error}");
                }
            })?;
            Ok(outbox)
        };
        let outboxes = (0..config.worker_count()).map(start).collect::<io::Result<_>>()?;
        Ok(Self { outboxes, ended })
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.outboxes.len()
    }

    /// Queues an order for one.
    pub fn tell(&mut self, worker: usize, order: Order) {
        self.outboxes[worker].push(order);
    }

    /// Queues an order for each.
    pub fn tell_all(&mut self, order: impl Fn() -> Order) {
        self.outboxes.iter_mut().for_each(|outbox| outbox.push(order()));
    }

    /// Whether nothing is queued.
    pub fn is_quiet(&self) -> bool {
        self.outboxes.iter().all(Outbox::is_empty)
    }

    /// Delivers what is queued.
    pub fn flush(&mut self) {
        self.outboxes.iter_mut().for_each(Outbox::flush);
    }

    /// Ends the threads. False if one still runs at `deadline`.
    pub fn stop(mut self, deadline: Instant) -> bool {
        self.tell_all(|| Order::Exit);
        self.flush();
        self.ended.recv_deadline(deadline).is_err_and(|error| error.is_disconnected())
    }
}
