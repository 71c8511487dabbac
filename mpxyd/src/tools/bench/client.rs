//! The side of a bench that posts the work, and counts what has completed at the target.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hdrhistogram::Histogram;
use mix_client::{
    Access, Client, Completion, ConnectOptions, Connection, ConnectionOptions, Opcode, Remote, Work,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::job::Job;
use super::plan::{Op, Pace, Plan};
use super::slots::{LAPS_PER_CHECK, Slots};
use crate::tools::channel::{Arrival, Channel, Note, explain_reject};
use crate::tools::peer_user;

const NAME: &str = "mpxyd bench";

/// What one stretch of work came to.
pub struct Stretch {
    /// Requests that completed at the target.
    pub messages: u64,
    /// From the first post to the last completion.
    pub elapsed: Duration,
    /// The round trips of a ping-pong, in nanoseconds.
    pub round_trips: Histogram<u64>,
}

/// Connects with `plan` and `place` as the request, and returns the target's place.
fn connect(
    job: &Job,
    client: &Client,
    connection: &Connection,
    plan: &Plan,
    place: Remote,
) -> Result<Remote> {
    let options = ConnectOptions::default()
        .dialect(job.endpoint.cm.into())
        .private(&plan.encode(place))
        .timeout(job.timeout);
    let peer =
        connection.connect(job.to.as_str(), job.service, &options).map_err(explain_reject)?;
    let reply = Plan::decode(&peer.private).context("the service is not `mpxyd bench --serve`")?;
    peer_user::check(&job.endpoint, client, &peer)?;
    Ok(reply.1)
}

/// Attaches `count` clients, each with a connection that stays silent.
pub fn idle_connections(job: &Job, count: usize) -> Result<Vec<Connection>> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let one = |_| {
        let domain = job.endpoint.open("mpxyd bench, idle")?.domain(job.plan.landing())?;
        let connection = domain.connection(&ConnectionOptions::default().depths(1, 1))?;
        connect(job, domain.client(), &connection, &job.plan, Remote::default())?;
        Ok(connection)
    };
    (0..count).map(one).collect()
}

/// A connected client.
pub struct Driver {
    channel: Channel,
    plan: Plan,
    /// What is written or sent.
    outbound: Slots,
    /// What is read or echoed.
    inbound: Slots,
    target: Remote,
    /// The one message that is being posted, if it is short enough to go inline.
    inline: Option<Vec<u8>>,
    posted: u64,
    completed: u64,
    taken: Vec<Completion>,
}

impl Driver {
    /// Attaches and connects.
    pub fn connect(job: &Job) -> Result<Self> {
        let client = job.endpoint.open(NAME)?;
        let plan = job.plan.fitted(client.info());
        plan.check(client.info())?;
        let domain = client.domain(plan.landing())?;
        let sends = matches!(plan.op, Op::Write | Op::Send);
        let echoed = sends && plan.pace == Pace::PingPong;
        let slots = |used: bool, access| {
            Slots::new(&domain, &if used { plan } else { Plan { size: 1, ..plan } }, access)
        };
        let outbound = slots(sends, Access::empty())?;
        let written = echoed && plan.op == Op::Write;
        let access = if written { Access::REMOTE_WRITE } else { Access::empty() };
        let inbound = slots(echoed || plan.op == Op::Read, access)?;
        outbound.fill();
        let channel = Channel::new(&domain, plan.depth(), "target")?;
        if !echoed {
            channel.expect_notes(&domain, plan.memory, 2)?;
        }
        let target = connect(job, &client, &channel.connection, &plan, inbound.place())?;
        let inline = (plan.size <= client.info().max_inline as usize).then(|| vec![0; plan.size]);
        let taken = Vec::with_capacity(plan.slots);
        Ok(Self {
            channel,
            plan,
            outbound,
            inbound,
            target,
            inline,
            posted: 0,
            completed: 0,
            taken,
        })
    }

    /// The plan in force.
    pub fn plan(&self) -> Plan {
        self.plan
    }

    /// Works for about `time`, and has the data checked.
    pub fn run(&mut self, time: Duration) -> Result<Stretch> {
        let mut round_trips = Histogram::new_with_max(3_600_000_000_000, 3)?;
        let (first, began) = (self.completed, Instant::now());
        match self.plan.pace {
            Pace::PingPong => self.ping_pong(began + time, &mut round_trips)?,
            _ => self.stream(began + time)?,
        }
        let (messages, elapsed) = (self.completed - first, began.elapsed());
        self.have_checked()?;
        Ok(Stretch { messages, elapsed, round_trips })
    }

    /// Parts in order.
    pub fn finish(self) -> Result<()> {
        Ok(self.channel.connection.disconnect()?)
    }

    fn stream(&mut self, deadline: Instant) -> Result<()> {
        let slots = self.plan.slots as u64;
        let batch = (slots / 8).clamp(1, 256);
        let mut next_check = self.posted + LAPS_PER_CHECK * slots;
        loop {
            while self.posted + batch <= self.completed + slots {
                self.post(batch, true)?;
            }
            if Instant::now() >= deadline {
                return self.drain();
            }
            // The target is not told of writes, so it can check them only while they pause.
            if self.plan.op == Op::Write && self.posted >= next_check {
                self.drain()?;
                self.have_checked()?;
                next_check = self.posted + LAPS_PER_CHECK * slots;
            } else {
                self.reap()?;
            }
        }
    }

    fn ping_pong(&mut self, deadline: Instant, round_trips: &mut Histogram<u64>) -> Result<()> {
        loop {
            let number = self.posted;
            if self.plan.op == Op::Send {
                let receive = self.channel.connection.receive(0, self.inbound.slice(number));
                self.channel.posted(receive)?;
            }
            let began = Instant::now();
            self.post(1, matches!(self.plan.op, Op::Read | Op::FetchAdd))?;
            match self.plan.op {
                Op::Write => wait_for_write(&self.channel, &self.inbound, number)?,
                Op::Send => drop(self.channel.wait()?),
                Op::Read | Op::FetchAdd => self.drain()?,
            }
            let now = Instant::now();
            round_trips.saturating_record((now - began).as_nanos() as u64);
            if self.completed < self.posted {
                self.inbound.check(number, number)?;
                self.completed = self.posted;
            }
            if now >= deadline {
                return Ok(());
            }
        }
    }

    /// Posts the next `count` requests as one batch. Completions come in order, so the last
    /// one's stands for them all.
    fn post(&mut self, count: u64, signal_last: bool) -> Result<()> {
        let end = self.posted + count;
        let mut batch = self.channel.connection.batch();
        let mut result = Ok(());
        while self.posted < end && result.is_ok() {
            let number = self.posted;
            self.posted += 1;
            let work = match self.plan.op {
                Op::FetchAdd => Work::fetch_add(self.target, 1),
                Op::Read => {
                    self.inbound.unstamp(number);
                    Work::read(self.inbound.slice(number), self.inbound.at(self.target, number))
                }
                op => {
                    let data: mix_client::Local<'_> = if let Some(message) = &mut self.inline {
                        self.outbound.compose(number, message);
                        message[..].into()
                    } else {
                        self.outbound.restamp(number);
                        self.outbound.slice(number).into()
                    };
                    match op {
                        Op::Send => Work::send(data),
                        _ => Work::write(data, self.outbound.at(self.target, number)),
                    }
                }
            };
            let signaled = signal_last && (self.posted == end || self.plan.op == Op::FetchAdd);
            result = batch.post(if signaled { work.id(self.posted) } else { work.unsignaled() });
        }
        drop(batch);
        self.channel.posted(result)
    }

    /// Waits for at least one completion, and checks what came back.
    fn reap(&mut self) -> Result<()> {
        let taken = self.channel.connection.take(&mut self.taken, self.plan.slots, None);
        taken.map_err(|error| self.channel.lost(error))?;
        for completion in self.taken.drain(..) {
            let Arrival::Completed(completion) = self.channel.sort(completion)? else {
                bail!("the target spoke out of turn");
            };
            ensure!(completion.id > self.completed, "a completion came out of order");
            match completion.opcode {
                Opcode::FetchAdd => {
                    let (found, expected) = (completion.value, self.completed);
                    ensure!(found == expected, "the counter was {found} in place of {expected}");
                }
                Opcode::Read => {
                    for number in self.completed..completion.id {
                        self.inbound.check(number, number & (self.plan.slots as u64 - 1))?;
                    }
                }
                _ => {}
            }
            self.completed = completion.id;
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        while self.completed < self.posted {
            self.reap()?;
        }
        Ok(())
    }

    /// Has the target confirm a stream of writes or sends. All else is checked here.
    fn have_checked(&mut self) -> Result<()> {
        if self.plan.pace != Pace::Stream || !matches!(self.plan.op, Op::Write | Op::Send) {
            return Ok(());
        }
        self.channel.post(Work::write_imm((), self.target, self.posted as u32).unsignaled())?;
        if self.plan.op == Op::Send {
            // That used up the receive of the next message, so its number is skipped.
            self.posted += 1;
            self.completed += 1;
        }
        match self.channel.wait()? {
            Arrival::Note(Note::Good) => Ok(()),
            other => bail!("the target sent {other:?} out of turn"),
        }
    }
}

/// Polls until message `number` has been written into `slots`. It yields as it spins, since the
/// daemons may need this core.
pub fn wait_for_write(channel: &Channel, slots: &Slots, number: u64) -> Result<()> {
    while !slots.has_landed(number) {
        channel.poll()?;
        if !slots.has_landed(number) {
            std::thread::yield_now();
        }
    }
    Ok(())
}
