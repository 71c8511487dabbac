//! The steps of an upgrade in the old process, up to the moment when its workers can be saved.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use proxy_core::handover::Obstacle;

use super::admin_server::Stream;
use super::workers::Workers;
use crate::daemon::mail::{Force, Order};
use crate::daemon::upgrade::Successor;

/// How long connections that are half way in get to finish. Nobody else waits meanwhile.
const NEWCOMERS: Duration = Duration::from_secs(1);
/// The least time between two queries.
const QUERY_PAUSE: Duration = Duration::from_millis(1);
/// The obstacles that a refusal names.
const LISTED: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// The new process checks the settings.
    Starting,
    /// Nobody new is let in, and those who are half way in have until then.
    Closing(Instant),
    /// The workers look for what can never be carried over.
    Checking,
    /// They are held, and have until then to be rid of their obstacles.
    Holding(Instant),
}

/// What the control thread is to do next.
pub enum Next {
    /// Go on serving, and call again at this time or after an event.
    Wait(Option<Instant>),
    Save,
    Fail(anyhow::Error),
}

/// One question to every worker.
struct Query {
    began: Instant,
    missing: usize,
    obstacles: Vec<Obstacle>,
}

pub struct Upgrade {
    /// The connection of the command that asked for it.
    asker: Box<dyn Stream>,
    force: Force,
    pub timeout: Duration,
    pub successor: Option<Box<Successor>>,
    /// When clients began to wait.
    pub held_at: Option<Instant>,
    step: Step,
    round: u64,
    query: Option<Query>,
    next_query: Instant,
}

impl Upgrade {
    /// The caller starts the new process.
    pub fn new(now: Instant, asker: Box<dyn Stream>, force: bool, timeout: Duration) -> Self {
        let force = if force { Force::Lasting } else { Force::Nothing };
        // So that no answer to an earlier upgrade's query is taken for one to ours.
        let round = fastrand::u64(..) >> 1;
        let (successor, held_at, query) = Default::default();
        Self {
            asker,
            force,
            timeout,
            successor,
            held_at,
            step: Step::Starting,
            round,
            query,
            next_query: now,
        }
    }

    pub fn started(&mut self, now: Instant, successor: Box<Successor>) {
        (self.successor, self.step) = (Some(successor), Step::Closing(now + NEWCOMERS));
    }

    /// Whether new connections are left for whichever process comes out of this.
    pub fn keeps_out(&self) -> bool {
        self.step != Step::Starting
    }

    /// Takes a worker's answer.
    pub fn answered(&mut self, round: u64, obstacles: Vec<Obstacle>) {
        if let Some(query) = self.query.as_mut().filter(|_| round == self.round) {
            query.missing -= 1;
            query.obstacles.extend(obstacles);
        }
    }

    /// `doorway_clear` says whether nobody is half way in.
    pub fn poll(&mut self, now: Instant, doorway_clear: bool, workers: &mut Workers) -> Next {
        match self.step {
            Step::Starting => return Next::Wait(None),
            Step::Closing(until) if now < until && !doorway_clear => {
                return Next::Wait(Some(until));
            }
            Step::Closing(_) => self.step = Step::Checking,
            Step::Checking | Step::Holding(_) => {}
        }
        if let Some(Query { began, obstacles, .. }) = self.query.take_if(|query| query.missing == 0)
        {
            // The workers get at least as long for their connections as for us.
            self.next_query = now + (now - began).clamp(QUERY_PAUSE, 20 * QUERY_PAUSE);
            if let Some(next) = self.judge(now, obstacles, workers) {
                return next;
            }
        }
        match &self.query {
            Some(query) if now >= query.began + self.timeout => {
                Next::Fail(anyhow!("a worker does not answer"))
            }
            Some(query) => Next::Wait(Some(query.began + self.timeout)),
            None if now < self.next_query => Next::Wait(Some(self.next_query)),
            None => {
                self.round += 1;
                let force = if self.step == Step::Checking { Force::Nothing } else { self.force };
                workers.tell_all(|| Order::ListObstacles { round: self.round, force });
                self.query =
                    Some(Query { began: now, missing: workers.count(), obstacles: Vec::new() });
                Next::Wait(Some(now + self.timeout))
            }
        }
    }

    fn judge(
        &mut self,
        now: Instant,
        mut obstacles: Vec<Obstacle>,
        workers: &mut Workers,
    ) -> Option<Next> {
        if self.force == Force::Nothing && obstacles.iter().any(|obstacle| obstacle.cause.lasts()) {
            obstacles.retain(|obstacle| obstacle.cause.lasts());
            return Some(Next::Fail(refusal(
                "these cannot be carried over; --force ends them",
                &obstacles,
            )));
        }
        match (self.step, self.force) {
            (Step::Holding(_), _) if obstacles.is_empty() => return Some(Next::Save),
            (Step::Holding(until), _) if now < until => {}
            (Step::Holding(_), Force::Lasting) => {
                (self.step, self.force) = (Step::Holding(now + self.timeout), Force::All)
            }
            (Step::Holding(_), _) => {
                let advice = if self.force == Force::All {
                    ""
                } else {
                    "; try again, or --force goes on and may end them"
                };
                return Some(Next::Fail(refusal(
                    &format!("these did not pause in {:?}{advice}", self.timeout),
                    &obstacles,
                )));
            }
            _ => {
                workers.tell_all(|| Order::Hold);
                (self.step, self.held_at) = (Step::Holding(now + self.timeout), Some(now));
            }
        }
        None
    }

    /// Tells the command the outcome. It fits the empty socket, and one that has gone needs none.
    pub fn answer(&mut self, line: &[u8]) {
        let _ = self.asker.write_all(line);
    }
}

fn refusal(what: &str, obstacles: &[Obstacle]) -> anyhow::Error {
    let lines: String =
        obstacles.iter().take(LISTED).map(|obstacle| format!("\n  {obstacle}")).collect();
    match obstacles.len().saturating_sub(LISTED) {
        0 => anyhow!("{what}:{lines}"),
        more => anyhow!("{what}:{lines}\n  and {more} more"),
    }
}
