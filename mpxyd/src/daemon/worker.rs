//! A worker's event loop: it runs the core while there is work, polls a little longer, and sleeps.

use std::io;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use mix_proto::model::{Error, ErrorCode};
use proxy_core::{Identity, Output};
use proxy_io::{FABRIC_TOKENS, FabricDriver, LinkDriver, TOKENS_PER_LINK};
use tracing::debug;

use super::mail::{Inbox, Order, Outbox, Report};

/// The token of the inbox. Those below belong to links.
pub const MAIL: Token = Token(FABRIC_TOKENS - 1);

const SHORTEST_SPIN: Duration = Duration::from_micros(25);
const LONGEST_SPIN: Duration = Duration::from_micros(400);

/// Work for this long earns the threads that wait for our core a turn.
const LONGEST_RUN: Duration = Duration::from_micros(50);
/// A thread that keeps the core for this long is no client that polls, but a computation.
const HOGGED: Duration = Duration::from_micros(900);
/// How long we then keep our time slices to ourselves.
const RESPITE: Duration = Duration::from_millis(100);

/// The core, on real fabrics and links.
pub type Core = proxy_core::Worker<dyn FabricDriver, dyn LinkDriver>;

/// Decides how long to poll after the last work. It lengthens that time when work came just after
/// it ran out, and shortens it when polling on would have been in vain.
#[derive(Debug)]
struct Pacer {
    spin: Duration,
    last_work: Instant,
    slept: bool,
}

impl Pacer {
    fn new(now: Instant) -> Self {
        Self { spin: SHORTEST_SPIN, last_work: now, slept: false }
    }

    fn worked(&mut self, now: Instant) {
        if std::mem::take(&mut self.slept) {
            let near_miss = now - self.last_work <= LONGEST_SPIN;
            let spin = if near_miss { self.spin * 2 } else { self.spin / 2 };
            self.spin = spin.clamp(SHORTEST_SPIN, LONGEST_SPIN);
        }
        self.last_work = now;
    }

    fn keeps_polling(&self, now: Instant) -> bool {
        now - self.last_work < self.spin
    }
}

/// Shares a core during a long spell of work. A client that polls on our core would otherwise
/// wait a whole time slice, milliseconds, for each of its messages.
#[derive(Debug)]
struct Courtesy {
    next: Instant,
}

impl Courtesy {
    fn offer(&mut self, now: Instant) {
        if now >= self.next {
            std::thread::yield_now();
            self.note(now, Instant::now());
        }
    }

    fn note(&mut self, yielded: Instant, back: Instant) {
        self.next = back + if back - yielded > HOGGED { RESPITE } else { LONGEST_RUN };
    }

    /// We have just yielded or slept anyway.
    fn defer(&mut self, now: Instant) {
        self.next = self.next.max(now + LONGEST_RUN);
    }
}

/// The time between two sleeps, for the performance log.
#[derive(Debug)]
struct Spell {
    began: Instant,
    passes: u64,
    useful: u64,
}

impl Spell {
    fn new() -> Self {
        Self { began: Instant::now(), passes: 0, useful: 0 }
    }
}

/// One worker thread.
pub struct Worker {
    pub core: Core,
    pub poll: Poll,
    pub orders: Inbox<Order>,
    pub reports: Outbox<Report>,
    /// `mcm_op_poll`.
    pub always_poll: bool,
}

impl Worker {
    /// Runs until [`Order::Exit`].
    pub fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(256);
        let (mut pacer, mut spell) = (Pacer::new(Instant::now()), Spell::new());
        let mut courtesy = Courtesy { next: Instant::now() };
        loop {
            let now = Instant::now();
            let fabric_due = self.core.fabric_mut().tick(now);
            let moved = self.core.run(now);
            self.report();
            spell.passes += 1;
            spell.useful += u64::from(moved);

            let mut timeout = Some(Duration::ZERO);
            if moved {
                pacer.worked(now);
                courtesy.offer(Instant::now());
            } else if self.keeps_polling(&pacer, now) || !self.rest() {
                // Whoever we wait for may need this core.
                std::thread::yield_now();
                courtesy.defer(now);
            } else {
                let due = fabric_due.into_iter().chain(self.core.poll_deadline()).min();
                timeout = due.map(|due| due.saturating_duration_since(now));
                let Spell { began, passes, useful } = spell;
                debug!(target: "perf", "awake for {:?}: {useful} of {passes} passes had work", now - began);
            }
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            if timeout != Some(Duration::ZERO) {
                debug!(target: "wake", "woken after {:?}", now.elapsed());
                pacer.slept = true;
                spell = Spell::new();
            }
            if self.dispatch(&events).is_break() {
                return Ok(());
            }
        }
    }

    fn keeps_polling(&self, pacer: &Pacer, now: Instant) -> bool {
        pacer.keeps_polling(now) || (self.always_poll && self.core.client_count() > 0)
    }

    fn rest(&mut self) -> bool {
        self.core.rest() && self.core.fabric_mut().rest()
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
            self.orders.take().try_for_each(|order| self.obey(now, order))?;
        }
        ControlFlow::Continue(())
    }

    fn obey(&mut self, now: Instant, order: Order) -> ControlFlow<()> {
        match order {
            Order::Attach(identity, link) => self.attach(now, identity, link),
            Order::Notice(owner, notice) => self.core.handle_notice(now, owner, notice),
            Order::Ports(ports) => self.core.set_ports(ports),
            Order::PortLost(port) => self.core.port_lost(now, port),
            Order::Snapshot => self.reports.push(Report::Snapshot(self.core.snapshot())),
            Order::Ping => self.reports.push(Report::Alive),
            Order::ShutDown => self.core.shut_down(now),
            Order::Exit => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn attach(&mut self, now: Instant, identity: Identity, link: Box<dyn LinkDriver>) {
        let slot = self.core.attach(now, identity, link);
        let first = Token(slot * TOKENS_PER_LINK);
        let registry = self.poll.registry();
        if let Some(Err(error)) = self.core.link_mut(slot).map(|l| l.register(registry, first)) {
            let why = format!("the daemon cannot watch another client: {error}");
            self.core.dismiss(now, slot, Error::new(ErrorCode::NoResources, why));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spin_after_naps_of(nap: Duration, mut pacer: Pacer) -> Pacer {
        for _ in 0..10 {
            pacer.slept = true;
            pacer.worked(pacer.last_work + nap);
        }
        pacer
    }

    #[test]
    fn a_busy_worker_yields_to_pollers_but_not_to_computations() {
        let now = Instant::now();
        let mut courtesy = Courtesy { next: now };
        courtesy.note(now, now + HOGGED / 10);
        assert!(courtesy.next < now + HOGGED);
        courtesy.note(now, now + HOGGED * 3);
        courtesy.defer(now + HOGGED * 4);
        assert!(courtesy.next > now + RESPITE);
    }

    #[test]
    fn polling_lengthens_for_quick_traffic_and_shortens_for_slow() {
        let quick = spin_after_naps_of(LONGEST_SPIN / 2, Pacer::new(Instant::now()));
        assert!(quick.keeps_polling(quick.last_work + LONGEST_SPIN / 2));
        let slow = spin_after_naps_of(LONGEST_SPIN * 2, quick);
        assert!(!slow.keeps_polling(slow.last_work + SHORTEST_SPIN));
    }
}
