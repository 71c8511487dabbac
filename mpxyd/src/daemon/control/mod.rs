//! The control thread. It admits clients, runs the connection service, answers questions and takes
//! signals, and never waits for anything but its event loop.

mod admission;
mod answers;
mod cards;
mod connections;
mod desk;
mod lobby;
mod roster;
mod survey;
mod waiting;
mod watchdog;
mod workers;

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use mcm_proto::LogLimit;
use mio::event::Event;
use mio::net::UnixListener;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use proxy_core::Settings;
use proxy_io::Network;
use sd_notify::NotifyState;
use tracing::{info, warn};

use self::cards::Cards;
use self::connections::Connections;
use self::desk::Desk;
use self::lobby::Lobby;
use self::roster::Roster;
use self::survey::Survey;
use self::watchdog::Watchdog;
use self::workers::Workers;
use super::mail::{self, Inbox, Order, Report};
use super::{fabric, notify};
use crate::config::Config;

/// The tokens of the control thread. Those from `FABRIC_TOKENS` up are the network's.
mod tokens {
    use std::ops::Range;

    use mio::Token;

    pub const MAIL: Token = Token(0);
    pub const SIGNALS: Token = Token(1);
    pub const CLIENT_SOCKET: Token = Token(2);
    pub const METRICS: Token = Token(3);
    pub const SCIF: Token = Token(4);
    pub const GREETINGS: Range<usize> = 1 << 56..2 << 56;
    pub const SESSIONS: Range<usize> = 2 << 56..3 << 56;
    pub const SCM: Range<usize> = 3 << 56..4 << 56;
}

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

/// The end of a log line that passed a [`LogLimit`].
fn held_back(count: u64) -> String {
    if count == 0 { String::new() } else { format!(" ({count} earlier lines were held back)") }
}

/// The control thread's state.
pub struct Control {
    poll: Poll,
    signals: SignalFd,
    reports: Inbox<Report>,
    settings: Arc<Settings>,
    connections: Connections,
    workers: Workers,
    lobby: Lobby,
    cards: Cards,
    roster: Roster,
    desk: Desk,
    survey: Survey,
    watchdog: Option<Watchdog>,
    state: State,
    started: Instant,
    refusals: u64,
    log_limit: LogLimit,
}

impl Control {
    /// Opens the fabric and the metrics port, and starts the workers.
    pub fn start(
        config: &Config,
        listener: UnixListener,
        signals: SignalFd,
    ) -> anyhow::Result<Self> {
        let (poll, started) = (Poll::new()?, Instant::now());
        let registry = poll.registry();
        registry.register(
            &mut SourceFd(&signals.as_raw_fd()),
            tokens::SIGNALS,
            Interest::READABLE,
        )?;
        let mut network = fabric::open(config, registry)?;
        let desk =
            Desk::new(config.metrics_listen, registry).context("cannot use metrics_listen")?;
        let budget = fabric::staging_budget(&*network);
        let settings = Arc::new(config.core_settings(network.listen(), budget));
        let (outbox, reports) = mail::channel(registry, tokens::MAIL)?;
        let workers = Workers::start(config, &settings, &mut *network, &outbox)
            .context("cannot start the workers")?;
        Ok(Self {
            cards: Cards::open(config, &settings, &*network, registry),
            connections: Connections::new(config, network, registry)?,
            lobby: Lobby::new(listener, registry, config.hello_timeout())?,
            roster: Roster::new(workers.count(), config.max_clients_per_user),
            survey: Survey::default(),
            watchdog: Watchdog::from_environment(started),
            state: State::Running,
            refusals: 0,
            log_limit: LogLimit::default(),
            poll,
            signals,
            reports,
            settings,
            workers,
            desk,
            started,
        })
    }

    /// The fabric.
    pub fn network(&self) -> &dyn Network {
        &*self.connections.network
    }

    /// Serves until a signal stops it. `reload` is called on SIGHUP.
    pub fn run(mut self, mut reload: impl FnMut()) -> io::Result<()> {
        let mut events = Events::with_capacity(256);
        loop {
            let now = Instant::now();
            for event in &events {
                self.dispatch(now, event, &mut reload);
            }
            let due = self.advance(now);
            if matches!(self.state, State::Stopping(end) if self.roster.count() == 0 || now >= end)
            {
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

    fn dispatch(&mut self, now: Instant, event: &Event, reload: &mut impl FnMut()) {
        match event.token() {
            tokens::MAIL => self.reports.take().for_each(|report| self.note(now, report)),
            tokens::SIGNALS => {
                while let Ok(Some(signal)) = self.signals.read_signal() {
                    match Signal::try_from(signal.ssi_signo.cast_signed()) {
                        Ok(Signal::SIGHUP) => reload(),
                        _ => self.stop(now),
                    }
                }
            }
            tokens::SCIF => self.cards.ready(),
            token if token == tokens::CLIENT_SOCKET || tokens::GREETINGS.contains(&token.0) => {
                self.lobby.ready(now, self.poll.registry(), token);
            }
            token if token == tokens::METRICS || tokens::SESSIONS.contains(&token.0) => {
                self.desk.ready(now, token);
            }
            _ => self.connections.ready(event),
        }
    }

    fn note(&mut self, now: Instant, report: Report) {
        match report {
            Report::Cm(command) => self.connections.service.handle_command(now, command),
            Report::Detached(client) => self.roster.remove(now, client),
            Report::Snapshot(part) => {
                if let Some((snapshot, questions)) = self.survey.add(now, part) {
                    self.publish(now, snapshot, questions);
                }
            }
            Report::Alive => {
                if self.watchdog.as_mut().is_some_and(Watchdog::answered) {
                    notify(&[NotifyState::Watchdog]);
                }
            }
        }
    }

    /// Does what the events and the clock have made due. Returns when more will be.
    fn advance(&mut self, now: Instant) -> Option<Instant> {
        for (visitor, hello) in self.lobby.poll(now, self.poll.registry()) {
            self.admit(now, visitor, hello);
        }
        self.admit_cards(now);
        for question in self.desk.poll(now, self.poll.registry()) {
            self.consider(question);
        }
        let connections_due = self.connections.poll(now, &mut self.workers);
        if self.survey.begin(now, self.workers.count()) {
            self.workers.tell_all(|| Order::Snapshot);
        }
        if self.watchdog.as_mut().is_some_and(|dog| dog.begin(now, self.workers.count())) {
            self.workers.tell_all(|| Order::Ping);
        }
        self.workers.flush();
        self.lobby.refill();
        let due = [
            connections_due,
            self.roster.sweep(now),
            self.lobby.deadline(),
            self.cards.deadline(),
            self.desk.deadline(),
            self.survey.deadline(),
            self.watchdog.as_ref().and_then(Watchdog::deadline),
            if let State::Stopping(end) = self.state { Some(end) } else { None },
        ];
        due.into_iter().flatten().min()
    }

    fn enter(&mut self, state: State) {
        self.state = state;
        info!(target: "life", "{}, with {} clients", state.name(), self.roster.count());
        notify(&[NotifyState::Status(state.name())]);
    }

    /// The first signal drains and disconnects; the second ends the wait for that.
    fn stop(&mut self, now: Instant) {
        if let State::Stopping(end) = &mut self.state {
            *end = now;
            return;
        }
        notify(&[NotifyState::Stopping]);
        self.enter(State::Stopping(now + self.settings.drain_timeout + STOP_GRACE));
        self.workers.tell_all(|| Order::ShutDown);
    }

    fn finish(mut self, now: Instant) {
        if self.roster.count() > 0 {
            warn!("{} clients had not finished disconnecting", self.roster.count());
        }
        self.workers.tell_all(|| Order::Exit);
        self.workers.flush();
        if !self.reports.outlast(now + STOP_GRACE) {
            warn!("a worker did not stop");
        }
    }
}
