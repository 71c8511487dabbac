//! A worker's event loop: it runs the core while there is work, polls a little longer, and sleeps.

use std::io;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use mix_proto::model::{Error, ErrorCode};
use proxy_core::{Identity, Output};
use proxy_io::handover::Outgoing;
use proxy_io::{FABRIC_TOKENS, FabricDriver, LinkDriver, TOKENS_PER_LINK};
use tracing::debug;

use super::mail::{Force, Inbox, Order, Outbox, Report};
use super::pacing::{Answerer, Next, Pacing};

/// The token of the inbox. Those below belong to links.
pub const MAIL: Token = Token(FABRIC_TOKENS - 1);

/// The core, on real fabrics and links.
pub type Core = proxy_core::Worker<dyn FabricDriver, dyn LinkDriver>;

/// The time between two sleeps, for the performance log.
#[derive(Debug)]
struct BusyPeriod {
    began: Instant,
    passes: u64,
    useful: u64,
}

impl BusyPeriod {
    fn new() -> Self {
        Self { began: Instant::now(), passes: 0, useful: 0 }
    }
}

/// One worker thread.
pub struct Worker {
    pub index: u16,
    pub core: Core,
    pub poll: Poll,
    pub orders: Inbox<Order>,
    pub reports: Outbox<Report>,
    /// `mcm_op_poll`.
    pub always_poll: bool,
    /// Its state is saved or restored, so it must not run before the next order.
    pub frozen: bool,
    /// Restored clients, whose links are not ours to watch before the release.
    pub inherited: usize,
}

impl Worker {
    /// Runs until [`Order::Exit`].
    pub fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(256);
        let (mut pacing, mut period) = (Pacing::new(Instant::now()), BusyPeriod::new());
        let mut now = Instant::now();
        loop {
            let fabric_due = self.core.fabric_mut().tick(now);
            let moved = self.core.run(now);
            self.report();
            period.passes += 1;
            period.useful += u64::from(moved);

            let next = if moved { pacing.worked(self.answerer(), now) } else { pacing.idled(now) };
            let mut timeout = Some(Duration::ZERO);
            match next {
                Next::Expect(answerer, at)
                    if answerer == Answerer::Client || self.core.fabric_mut().look_for_answer() =>
                {
                    now = at;
                    continue;
                }
                Next::Expect(..) | Next::Ask => {}
                Next::Sleep if self.rest() => {
                    let due = fabric_due.into_iter().chain(self.core.poll_deadline()).min();
                    timeout = due.map(|due| due.saturating_duration_since(now));
                    let BusyPeriod { began, passes, useful } = period;
                    debug!(target: "perf", "awake for {:?}: {useful} of {passes} passes had work", now - began);
                }
                Next::Yield | Next::Sleep => pacing.yield_core(now),
            }
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => pacing.asked(timeout != Some(Duration::ZERO)),
            }
            if timeout != Some(Duration::ZERO) {
                debug!(target: "wake", "woken after {:?}", now.elapsed());
                period = BusyPeriod::new();
            }
            if self.dispatch(&events).is_break() {
                return Ok(());
            }
            now = Instant::now();
        }
    }

    fn answerer(&mut self) -> Answerer {
        match !self.core.told_client() && self.core.fabric_mut().has_sent() {
            true => Answerer::Peer,
            false => Answerer::Client,
        }
    }

    /// Arms the wake-ups. Returns whether the thread may sleep.
    fn rest(&mut self) -> bool {
        let must_poll = self.always_poll && self.core.client_count() > 0;
        !must_poll && self.core.rest() && self.core.fabric_mut().rest()
    }

    fn report(&mut self) {
        while let Some(output) = self.core.poll_output() {
            self.reports.push(match output {
                Output::Cm(command) => Report::Cm(command),
                Output::Detached { client } => Report::Detached(client),
            });
        }
        self.reports.flush();
    }

    fn dispatch(&mut self, events: &Events) -> ControlFlow<()> {
        let mut mail = false;
        for event in events {
            match event.token() {
                MAIL => mail = true,
                Token(FABRIC_TOKENS..) => self.core.fabric_mut().ready(event),
                Token(token) => {
                    let slot = token / TOKENS_PER_LINK;
                    if let Some(link) = self.core.link_mut(slot) {
                        link.ready(token % TOKENS_PER_LINK, event);
                        self.core.wake(slot);
                    }
                }
            }
        }
        // Last, so that no event of this batch reaches a new client in an old one's slot.
        if mail {
            let now = Instant::now();
            self.orders.take().try_for_each(|order| self.carry_out(now, order))?;
        }
        while self.frozen {
            self.reports.flush();
            let Some(orders) = self.orders.wait(None) else { return ControlFlow::Break(()) };
            orders.into_iter().try_for_each(|order| self.carry_out(Instant::now(), order))?;
        }
        ControlFlow::Continue(())
    }

    fn carry_out(&mut self, now: Instant, order: Order) -> ControlFlow<()> {
        self.frozen = matches!(order, Order::Save | Order::Restore(..));
        match order {
            Order::Attach(identity, link) => self.attach(now, *identity, link),
            Order::Limits(tenant, limits) => self.core.set_limits(&tenant, &limits),
            Order::DismissTenant(tenant, why) => self.core.dismiss_tenant(now, &tenant, &why),
            Order::Drain => self.core.drain(),
            Order::Resume => self.core.resume(),
            Order::Notice(owner, notice) => self.core.handle_notice(now, owner, notice),
            Order::Ports(ports) => self.core.set_ports(ports),
            Order::PortLost(port) => self.core.port_lost(now, port),
            Order::Snapshot => self.reports.push(Report::Snapshot(self.core.snapshot(now).into())),
            Order::Ping => self.reports.push(Report::Alive),
            Order::Hold => self.core.hold(),
            Order::ListObstacles { round, force } => {
                if force != Force::Nothing {
                    self.core.force(now, |cause| force == Force::All || cause.lasts());
                }
                self.reports.push(Report::Obstacles { round, obstacles: self.core.obstacles(now) });
            }
            Order::Save => self.save(now),
            Order::Restore(saved, imported) => {
                self.inherited = imported.len();
                self.reports.push(Report::Restored(self.core.restore(*saved, imported)));
            }
            Order::Release => {
                (0..std::mem::take(&mut self.inherited)).for_each(|slot| self.watch(now, slot));
                self.core.release(now);
            }
            Order::ShutDown => self.core.shut_down(now),
            Order::Exit => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn attach(&mut self, now: Instant, identity: Identity, link: Box<dyn LinkDriver>) {
        let slot = self.core.attach(now, identity, link);
        self.watch(now, slot);
    }

    fn save(&mut self, now: Instant) {
        // A pass takes up the notices that came with the order, and publishes what they led to.
        self.core.run(now);
        self.report();
        let mut descriptors = Outgoing::default();
        let saved = self.core.obstacles(now).is_empty().then(|| self.core.save(&mut descriptors));
        self.reports
            .push(Report::Saved(self.index, saved.map(|saved| (saved.into(), descriptors))));
    }

    fn watch(&mut self, now: Instant, slot: usize) {
        let first = Token(slot * TOKENS_PER_LINK);
        let registry = self.poll.registry();
        if let Some(Err(error)) = self.core.link_mut(slot).map(|l| l.register(registry, first)) {
            let why = format!("the daemon cannot watch another client: {error}");
            self.core.dismiss(now, slot, Error::new(ErrorCode::NoResources, why));
        }
    }
}
