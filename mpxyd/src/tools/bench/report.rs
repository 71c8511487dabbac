//! What a bench found, for programs and for people.

use std::fmt;

use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};

use super::plan::{Op, Pace, Plan};
use crate::tools::endpoint::{Memory, rate, word};

/// What one client process did.
#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// The plan in force.
    pub plan: Plan,
    /// Requests that completed at the target.
    pub messages: u64,
    /// When it began, in seconds of the monotonic clock.
    pub began: f64,
    /// How long it took.
    pub seconds: f64,
    /// The round trips of a ping-pong: nanoseconds, and how many took that long.
    pub round_trips: Vec<(u64, u64)>,
}

impl Outcome {
    /// Its bandwidth.
    pub fn bytes_per_second(&self) -> f64 {
        self.messages as f64 * self.plan.size as f64 / self.seconds
    }
}

/// The times of a ping-pong, in microseconds.
#[derive(Debug, Serialize)]
pub struct Latency {
    /// Half of the median round trip.
    pub p50_us: f64,
    p99_us: f64,
    round_trip_p50_us: f64,
    round_trip_p99_us: f64,
}

impl Latency {
    fn of(outcomes: &[Outcome]) -> Option<Self> {
        let mut all: Vec<_> = outcomes.iter().flat_map(|one| one.round_trips.clone()).collect();
        all.sort_unstable();
        let total: u64 = all.iter().map(|(_, count)| count).sum();
        let percentile = |percent: u64| {
            let mut seen = 0;
            let found = all.iter().find(|(_, count)| {
                seen += count;
                seen * 100 >= total * percent
            });
            found.map(|(nanos, _)| *nanos as f64 / 1e3)
        };
        let (p50, p99) = (percentile(50)?, percentile(99)?);
        let (p50_us, p99_us) = (p50 / 2.0, p99 / 2.0);
        Some(Self { p50_us, p99_us, round_trip_p50_us: p50, round_trip_p99_us: p99 })
    }
}

/// The processor time that was used while the clock ran.
#[derive(Debug, Default)]
pub struct Usage {
    /// Seconds that passed.
    pub wall: f64,
    /// Seconds of all the processes that the bench started.
    pub all: f64,
    /// Seconds of the busiest daemon, if the bench started any.
    pub daemon: Option<f64>,
}

/// The result. The field names are those of `bench --json`.
#[derive(Debug, Serialize)]
pub struct Report {
    version: u32,
    op: Op,
    size: usize,
    depth: usize,
    memory: Memory,
    landing: &'static str,
    /// `tcp`, `verbs`, or `loopback` for one daemon on the tcp fabric.
    pub fabric: &'static str,
    clients: usize,
    /// Clients that were attached with a silent connection each.
    pub idle_clients: usize,
    seconds: f64,
    messages: u64,
    /// Of all clients together.
    pub bytes_per_second: f64,
    messages_per_second: f64,
    client_bytes_per_second: Vec<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    slowest_share: Option<f64>,
    /// With `--latency`.
    #[serde(flatten)]
    pub latency: Option<Latency>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cpu_seconds_per_gib: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    daemon_cpu_share: Option<f64>,
    /// With `--beside-bulk`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bulk_bytes_per_second: Option<f64>,
    /// With `--same-host`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memcpy_bytes_per_second: Option<f64>,
}

impl Report {
    /// Sums the clients up, over the time from the first one's start to the last one's end.
    pub fn new(plan: Plan, outcomes: &[Outcome], usage: &Usage) -> Self {
        let plan = outcomes.first().map_or(plan, |one| one.plan);
        let first = outcomes.iter().map(|one| one.began).reduce(f64::min);
        let last = outcomes.iter().map(|one| one.began + one.seconds).reduce(f64::max);
        let seconds = last.zip(first).map_or(usage.wall, |(last, first)| last - first);
        let messages: u64 = outcomes.iter().map(|one| one.messages).sum();
        let bytes = messages as f64 * plan.size as f64;
        let rates: Vec<_> = outcomes.iter().map(Outcome::bytes_per_second).collect();
        let fair = rates.iter().sum::<f64>() / rates.len() as f64;
        let streamed = plan.pace == Pace::Stream && messages > 0;
        Self {
            version: 1,
            op: plan.op,
            size: plan.size,
            depth: plan.slots,
            memory: plan.memory,
            landing: if plan.staged { "staged" } else { "direct" },
            fabric: "",
            clients: outcomes.len(),
            idle_clients: 0,
            seconds,
            messages,
            bytes_per_second: bytes / seconds,
            messages_per_second: messages as f64 / seconds,
            slowest_share: rates.iter().copied().reduce(f64::min).map(|slowest| slowest / fair),
            client_bytes_per_second: rates,
            latency: Latency::of(outcomes),
            cpu_seconds_per_gib: streamed.then(|| usage.all * f64::from(1 << 30) / bytes),
            daemon_cpu_share: usage.daemon.map(|seconds| seconds / usage.wall),
            bulk_bytes_per_second: None,
            memcpy_bytes_per_second: None,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { landing, fabric, clients, idle_clients, seconds, messages, depth, .. } = self;
        let (op, memory, size) = (word(&self.op), word(&self.memory), HumanBytes(self.size as u64));
        writeln!(f, "{op} of {size}, {memory} memory, {landing} landing, {fabric} fabric")?;
        writeln!(f, "  clients    {clients} busy at depth {depth}, {idle_clients} idle")?;
        if *clients > 0 {
            writeln!(f, "  completed  {messages} requests in {seconds:.2} s, data checked")?;
            writeln!(f, "  bandwidth  {}", rate(self.bytes_per_second))?;
            writeln!(f, "  rate       {:.0} requests a second", self.messages_per_second)?;
        }
        if let Some(Latency { p50_us, p99_us, .. }) = self.latency {
            writeln!(f, "  latency    p50 {p50_us:.1} µs, p99 {p99_us:.1} µs, half a round trip")?;
        }
        if let Some(share) = self.slowest_share.filter(|_| *clients > 1) {
            writeln!(f, "  fairness   the slowest client got {share:.2} of a fair share")?;
        }
        if let Some(bulk) = self.bulk_bytes_per_second {
            writeln!(f, "  beside     a stream of {}", rate(bulk))?;
        }
        if let Some(memcpy) = self.memcpy_bytes_per_second {
            writeln!(f, "  memcpy     {}", rate(memcpy))?;
        }
        if let Some(cost) = self.cpu_seconds_per_gib {
            let whose =
                if self.daemon_cpu_share.is_some() { "all processes" } else { "the clients" };
            writeln!(f, "  CPU        {cost:.2} s for each GiB, in {whose}")?;
        }
        if let Some(share) = self.daemon_cpu_share {
            writeln!(f, "  daemon     {:.2}% of a core", share * 100.0)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_are_summed_over_the_time_that_they_span_together() {
        let plan = Plan {
            op: Op::Write,
            pace: Pace::Stream,
            memory: Memory::Shared,
            staged: false,
            size: 1 << 20,
            slots: 4,
        };
        let one = |messages, began, round_trips| Outcome {
            plan,
            messages,
            began,
            seconds: 1.0,
            round_trips,
        };
        let outcomes =
            [one(768, 5.0, vec![(2000, 60), (90_000, 2)]), one(256, 6.0, vec![(4000, 38)])];
        let report =
            Report::new(plan, &outcomes, &Usage { wall: 2.0, all: 3.0, daemon: Some(0.5) });
        let json = serde_json::to_value(&report).unwrap();
        let expected = [
            ("messages_per_second", 512.0),
            ("slowest_share", 0.5),
            ("cpu_seconds_per_gib", 3.0),
            ("daemon_cpu_share", 0.25),
            ("p50_us", 1.0),
            ("p99_us", 45.0),
        ];
        for (name, value) in expected {
            assert_eq!(json[name], value, "{name}");
        }
    }
}
