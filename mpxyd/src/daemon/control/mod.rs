//! The control thread. It admits clients, runs the connection service, answers questions and takes
//! signals, and never waits for anything but its event loop.

mod acceptor;
mod admin_server;
mod admission;
mod answers;
mod cards;
mod clients;
mod collector;
mod connections;
mod pending;
mod tokens;
mod user_names;
mod watchdog;
mod workers;

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll};
use mix_proto::model::{Error, ErrorCode};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use proxy_core::status::Snapshot;
use proxy_io::Network;
use proxy_io::link::local::{Hello, Role};
use sd_notify::NotifyState;
use tracing::{info, warn};

use self::acceptor::{Acceptor, Newcomer, greeting_capacity, out_of_descriptors};
use self::admin_server::{AdminServer, Asker, MAX_SESSIONS, Question};
use self::admission::Admission;
use self::answers::Request;
use self::cards::Cards;
use self::clients::{ClientRegistry, tenant_removed};
use self::collector::StatusCollector;
use self::connections::Connections;
use self::watchdog::Watchdog;
use self::workers::Workers;
use super::fabric;
use super::mail::{self, Inbox, Order, Outbox, Report};
use super::process::log::Log;
use super::process::socket::Listener;
use super::process::{self, notify};
use super::reload::{Reloaded, Reloader};
use crate::admin::Census;
use crate::config::{Config, HostLimits};
use crate::status::{self, Overview, Status, TenantStatus};

/// How long a stop waits for peers to answer, beyond `drain_timeout_ms`.
pub const STOP_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Running,
    Draining,
    /// Until the last client is closed, or at most until then.
    Stopping(Instant),
}

impl State {
    fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Draining => "draining",
            Self::Stopping(_) => "stopping",
        }
    }
}

/// The control thread's state.
pub struct Control {
    poll: Poll,
    signals: SignalFd,
    reports: Inbox<Report>,
    /// The way into `reports`, for threads that do what may block.
    outbox: Outbox<Report>,
    /// The settings in effect.
    config: Config,
    reloader: Reloader,
    log: Log,
    connections: Connections,
    workers: Workers,
    acceptor: Acceptor,
    cards: Cards,
    admission: Admission,
    admin: AdminServer,
    collector: StatusCollector,
    watchdog: Option<Watchdog>,
    state: State,
    started: Instant,
}

impl Control {
    /// Opens the fabric and the metrics port, and starts the workers.
    pub fn start(
        config: &Config,
        reloader: Reloader,
        log: Log,
        sockets: Vec<Listener>,
        signals: SignalFd,
    ) -> anyhow::Result<Self> {
        let (poll, started) = (Poll::new()?, Instant::now());
        let registry = poll.registry();
        let mut source = SourceFd(&signals.as_raw_fd());
        registry.register(&mut source, tokens::SIGNALS, Interest::READABLE)?;
        let mut network = fabric::open(config, registry)?;
        let admin = AdminServer::new(config.metrics_listen, registry)
            .context("cannot use metrics_listen")?;
        let mut settings =
            config.core_settings(network.listen(), fabric::staging_budget(&*network));
        process::fit_file_size_limit(&mut settings)?;
        let settings = Arc::new(settings);
        let (outbox, reports) = mail::channel(registry, tokens::MAIL)?;
        let workers = Workers::start(config, &settings, &mut *network, &outbox)
            .context("cannot start the workers")?;
        let cards = Cards::open(config, &settings, &*network, registry);
        let connections = Connections::new(config, network, registry)?;
        let mut acceptor = Acceptor::new(config.hello_timeout());
        sockets.into_iter().try_for_each(|socket| acceptor.add(socket, registry))?;

        // Last, when all of the daemon's own descriptors are open. Those that no client is charged
        // for are kept back: newcomers, admin sessions, and memfds on their way to being mapped.
        let uncharged = greeting_capacity() + 2 * MAX_SESSIONS.min(greeting_capacity() / 4);
        let host = HostLimits::measure(uncharged as u64);
        let clients = ClientRegistry::new(workers.count(), config, host);
        Ok(Self {
            admission: Admission::new(clients, settings, cards.profile.clone(), outbox.another()),
            collector: StatusCollector::default(),
            watchdog: Watchdog::from_environment(started),
            config: config.clone(),
            state: State::Running,
            poll,
            signals,
            reports,
            outbox,
            reloader,
            log,
            connections,
            workers,
            acceptor,
            cards,
            admin,
            started,
        })
    }

    /// The fabric.
    pub fn network(&self) -> &dyn Network {
        &*self.connections.network
    }

    fn clients(&self) -> usize {
        self.admission.clients.count()
    }

    /// Serves until a signal stops it.
    pub fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(256);
        loop {
            let now = Instant::now();
            for event in &events {
                self.dispatch(now, event);
            }
            let due = self.advance(now);
            if matches!(self.state, State::Stopping(end) if self.clients() == 0 || now >= end) {
                self.finish(now);
                return Ok(());
            }
            let timeout = due.map(|due| due.saturating_duration_since(Instant::now()));
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
    }

    fn dispatch(&mut self, now: Instant, event: &Event) {
        match event.token() {
            tokens::MAIL => self.reports.take().for_each(|report| self.note(now, report)),
            tokens::SIGNALS => {
                while let Ok(Some(signal)) = self.signals.read_signal() {
                    if Signal::try_from(signal.ssi_signo.cast_signed()) == Ok(Signal::SIGHUP) {
                        self.log.reopen();
                        self.reloader.request();
                    } else {
                        self.stop(now);
                    }
                }
            }
            tokens::SCIF => self.cards.ready(),
            token
                if tokens::CLIENT_SOCKETS.contains(&token.0)
                    || tokens::GREETINGS.contains(&token.0) =>
            {
                self.acceptor.ready(now, self.poll.registry(), token);
            }
            token if token == tokens::METRICS || tokens::SESSIONS.contains(&token.0) => {
                self.admin.ready(now, token);
            }
            _ => self.connections.ready(event),
        }
    }

    fn note(&mut self, now: Instant, report: Report) {
        match report {
            Report::Cm(command) => self.connections.service.handle_command(now, command),
            Report::Detached(client) => self.admission.clients.remove(now, client),
            Report::Snapshot(part) => {
                if let Some((snapshot, questions)) = self.collector.add(now, *part) {
                    self.publish(now, snapshot, questions);
                }
            }
            Report::Alive => {
                if self.watchdog.as_mut().is_some_and(Watchdog::answered) {
                    notify(&[NotifyState::Watchdog]);
                }
            }
            Report::UserName(uid, name) => self.admission.named(now, uid, &name, &mut self.workers),
            Report::Reloaded(outcome) => {
                self.reloader.finished();
                match outcome {
                    Ok(reloaded) => self.reconfigure(*reloaded),
                    Err(error) => warn!("the settings stay as they were: {error:#}"),
                }
            }
        }
    }

    /// Does what the events and the clock have made due. Returns when more will be.
    fn advance(&mut self, now: Instant) -> Option<Instant> {
        for arrival in self.acceptor.poll(now, self.poll.registry()) {
            self.greet(now, arrival);
        }
        for arrival in self.cards.poll(now, self.poll.registry()) {
            let open = self.takes_clients();
            self.admission.card(now, open, arrival, &mut self.workers);
        }
        for question in self.admin.poll(now, self.poll.registry()) {
            self.consider(question);
        }
        if self.reloader.is_due() {
            let outbox = self.outbox.another();
            let done = |outcome| outbox.deliver(Report::Reloaded(outcome));
            self.reloader.begin(&self.config, self.acceptor.paths(), done);
        }
        let connections_due = self.connections.poll(now, &mut self.workers);
        if self.collector.begin(now, self.workers.count()) {
            self.workers.tell_all(|| Order::Snapshot);
        }
        if self.watchdog.as_mut().is_some_and(|dog| dog.begin(now, self.workers.count())) {
            self.workers.tell_all(|| Order::Ping);
        }
        self.workers.flush();
        self.acceptor.refill();
        let due = [
            connections_due,
            self.admission.clients.sweep(now),
            self.acceptor.deadline(),
            self.cards.deadline(),
            self.admin.deadline(),
            self.collector.deadline(),
            self.watchdog.as_ref().and_then(Watchdog::deadline),
            if let State::Stopping(end) = self.state { Some(end) } else { None },
        ];
        due.into_iter().flatten().min()
    }

    fn greet(&mut self, now: Instant, arrival: (Newcomer, Hello)) {
        if arrival.1.role == Role::Admin {
            let Newcomer { greeting, uid, tenant, .. } = arrival.0;
            let (asker, stream) = (Asker::Admin { uid, tenant }, Box::new(greeting.into_admin()));
            return self.admin.open(now, self.poll.registry(), asker, stream);
        }
        let open = self.takes_clients();
        self.admission.local(now, open, arrival, &mut self.workers);
    }

    /// Gets ready for a new client, or says why the daemon takes none now.
    fn takes_clients(&mut self) -> Result<(), Error> {
        if self.state != State::Running {
            let why = format!("the daemon is {}, and takes no new clients", self.state.name());
            return Err(Error::new(ErrorCode::ShuttingDown, why));
        }
        self.admission.clients.fit_adapters(&self.config, &self.connections.network.ports());
        if self.acceptor.refill() { Ok(()) } else { Err(out_of_descriptors()) }
    }

    /// Answers a question, or queues it until the workers have reported.
    fn consider(&mut self, question: Question) {
        let answer = match (answers::understand(&question), self.state) {
            (Err(refusal), _) => refusal,
            (Ok(Request::Report | Request::Probe { .. }), _) => {
                return self.collector.ask(question, |earlier| self.admin.is_open(earlier.token));
            }
            (Ok(Request::Settings), _) => answers::ok(self.config.changed_lines()),
            (Ok(Request::Resume), State::Stopping(_)) => answers::refusal("it is stopping"),
            (Ok(request), state) => {
                match (request, state) {
                    (Request::Drain, State::Running) => self.enter(State::Draining),
                    (Request::Resume, State::Draining) => self.enter(State::Running),
                    _ => {}
                }
                answers::ok(Census {
                    draining: self.state != State::Running,
                    clients: self.clients(),
                })
            }
        };
        self.admin.answer(question.token, answer);
    }

    /// Answers those who waited for the workers.
    fn publish(&mut self, now: Instant, snapshot: Snapshot, questions: Vec<Question>) {
        let overview = self.overview(now, snapshot);
        for question in questions {
            let answer = match answers::understand(&question) {
                Ok(Request::Probe { ready: false }) => answers::probe(None),
                Ok(Request::Probe { ready: true }) => {
                    answers::probe(self.why_not_ready().as_deref())
                }
                _ => answers::report(&overview, &question.asker),
            };
            self.admin.answer(question.token, answer);
        }
    }

    fn why_not_ready(&mut self) -> Option<String> {
        let no_port = !self.network().ports().iter().any(|port| port.active);
        let refusal = self.takes_clients().err().map(|refusal| refusal.message);
        refusal.or_else(|| no_port.then(|| "no port is active".into()))
    }

    fn overview(&self, now: Instant, snapshot: Snapshot) -> Overview {
        let (network, clients) = (self.network(), &self.admission.clients);
        let status = Status {
            format: status::FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_ms: (now - self.started).as_millis() as u64,
            state: self.state.name().into(),
            fabric: network.name().into(),
            listen: network.listen().to_string(),
            metrics_listen: self.admin.metrics_address().map(|address| address.to_string()),
            workers: self.workers.count() as u16,
            ports: network.ports().iter().map(Into::into).collect(),
            resources: status::resources(clients.budget(None)),
            tenants: (self.config.tenant_sockets().chain([self.config.main_socket()]))
                .map(|socket| TenantStatus::new(&socket, clients.budget(Some(&socket.tenant))))
                .collect(),
            ..Status::default()
        };
        let mut counters = vec![
            ("clients_attached", "Clients that attached", clients.total()),
            ("clients_refused", "Clients that were not let in", self.admission.refusals),
            (
                "bad_hellos",
                "Local connections dropped before a valid Hello",
                self.acceptor.bad_hellos,
            ),
            (
                "log_lines_dropped",
                "Log lines that could not be written in time",
                self.log.dropped(),
            ),
        ];
        counters.extend(self.connections.service.counters());
        counters.extend(network.counters());
        Overview::new(status, snapshot, counters)
    }

    /// Puts reloaded settings into effect. All that can fail has been done.
    fn reconfigure(&mut self, Reloaded { config, keys, sockets }: Reloaded) {
        self.log.set_bits(config.log_bits());
        self.connections.network.gateway().keyring().replace(keys);
        self.acceptor.keep_only(&config.tenant_sockets().collect::<Vec<_>>());
        for socket in sockets {
            let path = socket.path.clone();
            if let Err(error) = self.acceptor.add(socket, self.poll.registry()) {
                warn!("cannot watch {}: {error}", path.display());
            }
        }
        self.admission.clients.configure(&config);
        for (tenant, limits) in self.admission.clients.tenants() {
            self.workers.tell_all(|| match limits {
                Some(limits) => Order::Limits(tenant.into(), limits.clone()),
                None => Order::DismissTenant(tenant.into(), tenant_removed()),
            });
        }
        info!(
            target: "life",
            "read the settings again; log_level is {:#x}; not the default: {}",
            config.log_bits(),
            config.changes()
        );
        self.config = config;
    }

    fn enter(&mut self, state: State) {
        self.state = state;
        self.workers.tell_all(|| match state {
            State::Running => Order::Resume,
            State::Draining => Order::Drain,
            State::Stopping(_) => Order::ShutDown,
        });
        info!(target: "life", "{}, with {} clients", state.name(), self.clients());
        notify(&[NotifyState::Status(state.name())]);
    }

    /// The first signal drains and disconnects; the second ends the wait for that.
    fn stop(&mut self, now: Instant) {
        if let State::Stopping(end) = &mut self.state {
            *end = now;
            return;
        }
        notify(&[NotifyState::Stopping]);
        let drain = Duration::from_millis(self.config.drain_timeout_ms.into());
        self.enter(State::Stopping(now + drain + STOP_GRACE));
    }

    fn finish(self, now: Instant) {
        if self.clients() > 0 {
            warn!("{} clients had not finished disconnecting", self.clients());
        }
        if !self.workers.stop(now + STOP_GRACE) {
            warn!("a worker did not stop");
        }
    }
}
