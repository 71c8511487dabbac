//! `mpxyd bench`: starts the processes, lets them go together, and sums their work up.

mod args;
mod client;
mod job;
mod plan;
mod report;
mod slots;
mod target;

use std::hint::black_box;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mix_client::{Landing, MemoryKind};
use mix_proto::LinkLayer;
use nix::time::{ClockId, clock_gettime};

use self::args::BULK;
pub use self::args::{Args, Fabric};
use self::job::{Job, Role};
use self::plan::{Pace, Plan};
use self::report::{Outcome, Report, Usage};
use super::endpoint::{Cm, Endpoint, word};
use super::rig::{Child, Daemon, PATIENCE, Rig};

/// How long a client works before the clock starts, so that pages and buffers are in place.
const WARM_UP: Duration = Duration::from_millis(30);
/// How long a bulk stream runs before and after the measurement beside it.
const MARGIN: Duration = Duration::from_millis(100);

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    if args.serve {
        return target::serve(&args.endpoint, args.service, false);
    }
    crate::stdio::output()?;
    let plan = args.plan()?;
    let rig = Rig::new()?;
    let daemons = start_daemons(&rig, args)?;
    let bench = match &args.to {
        Some(to) => Bench {
            rig: &rig,
            near: args.endpoint.clone(),
            far: Far::Serving(args.service),
            to: to.clone(),
            timeout: args.timeout,
            daemons: Vec::new(),
        },
        None => Bench::between(&rig, &args.endpoint, daemons.iter().collect()),
    };
    let link = bench.near.open("mpxyd bench")?.info().port.link_layer;

    let idle = Plan { pace: Pace::Idle, ..plan };
    let _idlers = match args.idle {
        0 => Vec::new(),
        count => bench.start(Role::Idle(count.into()), idle, 1)?,
    };
    let beside = Role::Busy(args.seconds + 2 * MARGIN);
    let bulk = bench.start(beside, BULK, args.beside_bulk.into())?;
    let mut report = bench.measure(plan, args.clients.into(), args.seconds, &bulk)?;
    for stream in &bulk {
        report.bulk_bytes_per_second = Some(stream.outcome(args.seconds)?.bytes_per_second());
    }
    if args.same_host && plan.pace == Pace::Stream {
        report.memcpy_bytes_per_second = Some(memcpy_rate(&bench.near, &plan, args.seconds / 4)?);
    }
    report.idle_clients = args.idle.into();
    report.fabric = match link {
        LinkLayer::Tcp if args.same_host => "loopback",
        LinkLayer::Tcp => "tcp",
        _ => "verbs",
    };
    if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;
    } else {
        write!(io::stdout(), "{report}")?;
    }
    Ok(())
}

/// A quick look at two daemons: bytes a second in bulk, and microseconds for half a round trip.
pub fn glance(rig: &Rig, near: &Daemon, far: &Daemon) -> Result<(f64, f64)> {
    let bench = Bench::between(rig, &Endpoint::default(), vec![near, far]);
    let time = Duration::from_millis(400);
    let bulk = bench.measure(BULK, 1, time, &[])?;
    let ping =
        bench.measure(Plan { pace: Pace::PingPong, size: 8, slots: 1, ..BULK }, 1, time, &[])?;
    Ok((bulk.bytes_per_second, ping.latency.context("no ping came back")?.p50_us))
}

fn start_daemons(rig: &Rig, args: &Args) -> Result<Vec<Daemon>> {
    if args.to.is_some() {
        return Ok(Vec::new());
    }
    ensure!(args.endpoint.socket.is_none(), "--socket needs --to or --serve");
    ensure!(args.endpoint.peer_user.is_none(), "--peer-user needs --to or --serve");
    let mut settings = vec![format!("fabric={}", word(&args.fabric))];
    if args.endpoint.cm == Cm::Scm {
        settings.push("allow_scm=1".into());
    }
    settings.extend(args.set.iter().cloned());
    let names: &[_] = if args.same_host { &["near"] } else { &["near", "far"] };
    names.iter().map(|name| rig.daemon(name, args.listen, &settings)).collect()
}

/// Where the targets are.
enum Far {
    /// Each client gets a process of its own here.
    Ours(Endpoint),
    /// `bench --serve` listens on this service.
    Serving(u16),
}

struct Bench<'a> {
    rig: &'a Rig,
    near: Endpoint,
    far: Far,
    to: String,
    timeout: Duration,
    daemons: Vec<&'a Daemon>,
}

/// A client process, and its target if that is ours.
struct Pair {
    client: Child,
    target: Option<Child>,
}

impl Pair {
    fn outcome(&self, time: Duration) -> Result<Outcome> {
        Ok(serde_json::from_str(&self.client.expect("outcome ", time + PATIENCE)?)?)
    }
}

impl<'a> Bench<'a> {
    /// From the first of `daemons` to the last.
    fn between(rig: &'a Rig, endpoint: &Endpoint, daemons: Vec<&'a Daemon>) -> Self {
        let behind =
            |daemon: &Daemon| Endpoint { socket: Some(daemon.socket.clone()), ..endpoint.clone() };
        let (near, far) = (daemons[0], daemons[daemons.len() - 1]);
        let (to, timeout) = (far.listen.to_string(), PATIENCE / 2);
        Self { rig, near: behind(near), far: Far::Ours(behind(far)), to, timeout, daemons }
    }

    /// Starts `count` clients, and waits until all are connected and warm.
    fn start(&self, role: Role, plan: Plan, count: usize) -> Result<Vec<Pair>> {
        let spawn = |name, role, endpoint: &Endpoint, service| {
            let (endpoint, to) = (endpoint.clone(), self.to.clone());
            let job = Job { role, endpoint, to, service, timeout: self.timeout, plan };
            self.rig.spawn(name, &[&"bench-job", &serde_json::to_string(&job)?])
        };
        let one = |_| {
            let (service, target) = match &self.far {
                Far::Serving(service) => (*service, None),
                Far::Ours(endpoint) => {
                    let service = self.rig.free_service()?;
                    let target = spawn("target", Role::Target, endpoint, service)?;
                    target.expect("listening", PATIENCE)?;
                    (service, Some(target))
                }
            };
            Ok(Pair { client: spawn("client", role, &self.near, service)?, target })
        };
        let pairs = (0..count).map(one).collect::<Result<Vec<_>>>()?;
        for pair in &pairs {
            pair.client.expect("ready", PATIENCE)?;
        }
        Ok(pairs)
    }

    fn measure(
        &self,
        plan: Plan,
        clients: usize,
        time: Duration,
        beside: &[Pair],
    ) -> Result<Report> {
        let pairs = self.start(Role::Busy(time), plan, clients)?;
        let daemons = self.daemons.iter().map(|daemon| &daemon.process);
        let others = pairs.iter().flat_map(|pair| pair.target.iter().chain([&pair.client]));
        let processes: Vec<_> = daemons.chain(others).collect();
        let cpu_times = || processes.iter().map(|one| one.cpu_time()).collect::<Result<Vec<_>>>();
        beside.iter().try_for_each(|pair| pair.client.nudge())?;
        if !beside.is_empty() || pairs.is_empty() {
            std::thread::sleep(MARGIN);
        }

        let (before, began) = (cpu_times()?, Instant::now());
        pairs.iter().try_for_each(|pair| pair.client.nudge())?;
        if pairs.is_empty() {
            std::thread::sleep(time);
        }
        let outcomes = pairs.iter().map(|pair| pair.outcome(time)).collect::<Result<Vec<_>>>()?;
        let (after, wall) = (cpu_times()?, began.elapsed().as_secs_f64());

        for pair in &pairs {
            pair.client.nudge()?;
            pair.client.expect("finished", PATIENCE)?;
        }
        let used: Vec<_> = after.iter().zip(before).map(|(a, b)| (*a - b).as_secs_f64()).collect();
        let daemon = used[..self.daemons.len()].iter().copied().reduce(f64::max);
        Ok(Report::new(plan, &outcomes, &Usage { wall, all: used.iter().sum(), daemon }))
    }
}

/// Does one process's part. It reports on standard output, and takes each next step when a line
/// comes on standard input.
pub fn run_job(job: &str) -> Result<()> {
    let job: Job = serde_json::from_str(job)?;
    let pause = |words: &str| {
        writeln!(io::stdout(), "{words}")?;
        io::stdin().read_line(&mut String::new()).map(drop)
    };
    match job.role {
        Role::Target => target::serve(&job.endpoint, job.service, true),
        Role::Idle(count) => {
            let _connections = client::idle_connections(&job, count)?;
            Ok(pause("ready")?)
        }
        Role::Busy(time) => {
            let mut driver = client::Driver::connect(&job)?;
            driver.run(WARM_UP)?;
            pause("ready")?;
            let began = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_secs_f64();
            let stretch = driver.run(time)?;
            let recorded = stretch.round_trips.iter_recorded();
            let outcome = Outcome {
                plan: driver.plan(),
                messages: stretch.messages,
                began,
                seconds: stretch.elapsed.as_secs_f64(),
                round_trips: recorded
                    .map(|at| (at.value_iterated_to(), at.count_at_value()))
                    .collect(),
            };
            pause(&format!("outcome {}", serde_json::to_string(&outcome)?))?;
            driver.finish()?;
            Ok(writeln!(io::stdout(), "finished")?)
        }
    }
}

/// The rate of plain copies between two sets of slots like the plan's.
fn memcpy_rate(endpoint: &Endpoint, plan: &Plan, time: Duration) -> Result<f64> {
    let domain = endpoint.open("mpxyd bench")?.domain(Landing::Staged)?;
    let buffer = || domain.buffer(plan.size * plan.slots, MemoryKind::from(plan.memory));
    let (mut from, mut to) = (buffer()?, buffer()?);
    from.fill(1);
    to.fill(2);
    let (began, mut bytes) = (Instant::now(), 0);
    while bytes == 0 || began.elapsed() < time {
        for (to, from) in to.chunks_mut(plan.size).zip(from.chunks(plan.size)) {
            black_box(to).copy_from_slice(from);
        }
        bytes += from.len();
    }
    Ok(bytes as f64 / began.elapsed().as_secs_f64())
}
