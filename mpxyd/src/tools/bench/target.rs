//! The side of a bench that offers memory, echoes pings, and checks what arrives.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;

use anyhow::{Result, bail, ensure};
use mix_client::{
    Access, Client, Connection, ConnectionOptions, Domain, ErrorKind, Event, Incoming, Landing,
    ListenOptions, Opcode, Queue, Remote, Work,
};
use parking_lot::Mutex;

use super::client::wait_for_write;
use super::plan::{Op, Pace, Plan};
use super::slots::Slots;
use crate::tools::channel::{Channel, Note, clip};
use crate::tools::endpoint::{Endpoint, say};
use crate::tools::peer_user;

/// The most busy clients of one target.
const MAX_SESSIONS: usize = 256;

/// Serves bench clients until the daemon goes; with `once`, just the first.
pub fn serve(endpoint: &Endpoint, service: u16, once: bool) -> Result<()> {
    let client = endpoint.open("mpxyd bench, target")?;
    let (direct, staged) = (client.domain(Landing::Direct)?, client.domain(Landing::Staged)?);
    let listener = direct.listen(service, &ListenOptions::default().dialect(endpoint.cm.into()))?;
    say(false, &format!("listening on service {service} behind {}", client.info().listen));
    let mut idlers = None;
    let mut sessions: Vec<thread::JoinHandle<()>> = Vec::new();
    loop {
        let incoming = listener.wait(None).inspect_err(|_| {
            // A daemon that drains lets the measurements that have begun finish.
            sessions.drain(..).for_each(|session| drop(session.join()));
        })?;
        let Some(incoming) = peer_user::screen(endpoint, &client, incoming)? else {
            continue;
        };
        let name = incoming.peer().name.clone();
        let report = move |error| say(false, &format!("mpxyd: {name}: {error:#}"));
        let Some((plan, place)) = Plan::decode(&incoming.peer().private) else {
            incoming.reject(b"this service is `mpxyd bench --serve`")?;
            continue;
        };
        let domain = if plan.staged { &staged } else { &direct };
        sessions.retain(|session| !session.is_finished());
        if plan.pace == Pace::Idle {
            let idlers = match &mut idlers {
                Some(idlers) => idlers,
                none => none.insert(Idlers::start(&client)?),
            };
            idlers.accept(domain, incoming, &plan).unwrap_or_else(report);
        } else if once {
            return session(domain, incoming, plan, place);
        } else if sessions.len() < MAX_SESSIONS {
            let domain = domain.clone();
            let work = move || session(&domain, incoming, plan, place).unwrap_or_else(report);
            sessions.push(thread::Builder::new().spawn(work)?);
        } else {
            incoming.reject(b"the target has too many clients")?;
        }
    }
}

/// Connections that only have to stay open until their clients go.
struct Idlers {
    queue: Queue,
    open: Arc<Mutex<HashMap<u32, Connection>>>,
}

impl Idlers {
    fn start(client: &Client) -> Result<Self> {
        let idlers = Self { queue: client.queue()?, open: Arc::default() };
        let (queue, open) = (idlers.queue.clone(), idlers.open.clone());
        thread::Builder::new().spawn(move || {
            while let Ok(event) = queue.wait(None) {
                if let Event::Ended { connection, .. } = event {
                    open.lock().remove(&connection);
                }
            }
        })?;
        Ok(idlers)
    }

    fn accept(&self, domain: &Domain, incoming: Incoming, plan: &Plan) -> Result<()> {
        let options = ConnectionOptions::default().depths(1, 1).queue(&self.queue);
        let connection = domain.connection(&options)?;
        let mut open = self.open.lock();
        incoming.start_accept(&connection, &plan.encode(Remote::default()))?;
        open.insert(connection.id(), connection);
        Ok(())
    }
}

/// Serves one client until it hangs up.
fn session(domain: &Domain, incoming: Incoming, plan: Plan, place: Remote) -> Result<()> {
    let mut target = match Target::new(domain, plan) {
        Ok(target) => target,
        Err(error) => {
            incoming.reject(clip(&error.to_string(), 64))?;
            return Err(error);
        }
    };
    incoming.accept(&target.channel.connection, &plan.encode(target.slots.place()))?;
    let served = match (plan.pace, plan.op) {
        (Pace::PingPong, Op::Write | Op::Send) => target.echo(place),
        _ => target.absorb(),
    };
    let kind = |error: &anyhow::Error| error.downcast_ref().map(mix_client::Error::kind);
    match served {
        Err(error) if kind(&error) == Some(ErrorKind::Disconnected) => Ok(()),
        served => target.channel.reporting(served),
    }
}

struct Target {
    channel: Channel,
    plan: Plan,
    slots: Slots,
}

impl Target {
    fn new(domain: &Domain, plan: Plan) -> Result<Self> {
        plan.check(domain.client().info())?;
        let access = match plan.op {
            Op::Write => Access::REMOTE_WRITE,
            Op::Send => Access::LOCAL_WRITE,
            Op::Read => Access::REMOTE_READ,
            Op::FetchAdd => Access::REMOTE_ATOMIC,
        };
        let slots = Slots::new(domain, &plan, access)?;
        let channel = Channel::new(domain, plan.depth(), "client")?;
        match plan.op {
            Op::Read => slots.fill(),
            Op::Write => channel.posted(channel.connection.receive(0, ()))?,
            Op::Send => {
                // A ping-pong keeps a second receive ready, so that no ping waits for one.
                let count = plan.slots as u64 + u64::from(plan.pace == Pace::PingPong);
                for id in 0..count {
                    channel.posted(channel.connection.receive(id, slots.slice(id)))?;
                }
            }
            Op::FetchAdd => {}
        }
        Ok(Self { channel, plan, slots })
    }

    /// Sends each ping back as it came. The client checks it.
    fn echo(&self, place: Remote) -> Result<()> {
        let Self { channel, slots, plan } = self;
        for number in 0.. {
            if plan.op == Op::Write {
                wait_for_write(channel, slots, number)?;
                channel.post(Work::write(slots.slice(number), place).unsignaled())?;
            } else {
                channel.wait()?;
                channel.post(Work::send(slots.slice(number)).unsignaled())?;
                channel.posted(channel.connection.receive(0, slots.slice(number)))?;
            }
        }
        Ok(())
    }

    /// Checks each send as it comes, and the latest writes when the client asks. It asks with an
    /// immediate: the number of its messages so far.
    fn absorb(&mut self) -> Result<()> {
        let Self { channel, slots, plan } = self;
        let lap = plan.slots as u64;
        let mut taken = Vec::with_capacity(plan.slots);
        let mut checked = 0;
        loop {
            let waited = channel.connection.take(&mut taken, plan.slots, None);
            waited.map_err(|error| channel.lost(error))?;
            let mut asked = None;
            let first = checked;
            for completion in taken.drain(..) {
                channel.succeeded(&completion)?;
                match (completion.opcode, completion.immediate()) {
                    (Opcode::ReceiveImm, Some(count)) => asked = Some(count),
                    (Opcode::Receive, _) if completion.len == plan.size => {
                        slots.check(checked, checked)?;
                        checked += 1;
                    }
                    _ => bail!("message {checked} has {} bytes", completion.len),
                }
            }
            let mut batch = channel.connection.batch();
            let mut again = first + lap..checked + lap;
            let posted = again.try_for_each(|id| batch.receive(id, slots.slice(id)));
            drop(batch);
            channel.posted(posted)?;

            let Some(count) = asked else { continue };
            let fresh = u64::from(count.wrapping_sub(checked as u32));
            if plan.op == Op::Send {
                ensure!(fresh == 0, "{checked} messages arrived, but {count} were sent");
                // The question used up the receive of the next message, so that number is skipped.
                checked += 1;
                channel.posted(channel.connection.receive(0, slots.slice(checked - 1)))?;
            } else {
                checked += fresh;
                for number in checked - fresh.min(lap)..checked {
                    slots.check_stamps(number, number)?;
                    slots.check_body(number)?;
                }
                channel.posted(channel.connection.receive(0, ()))?;
            }
            channel.tell(&Note::Good)?;
        }
    }
}
