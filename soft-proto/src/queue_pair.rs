//! A queue pair's life: how it gets its stream, takes its turns on it, and ends.

use std::io;
use std::mem::{replace, take};
use std::time::{Duration, Instant};

use mix_proto::model::Status;
use proxy_core::fabric::{Event, Path, QpSpec, StreamStatus};

use crate::connection::Connection;
use crate::context::Context;
use crate::output::BATCH;
use crate::schedule::{BULK_FROM, KEEP_ALIVE_PERIOD, LATELY, SHORT_TURN, Schedule, Turn};
use crate::stop::{Close, Stop};
use crate::timers::Timer;
use crate::transport::{Offer, Readiness, Stream};

/// Streams that may wait for a queue pair to be connected.
const EARLY_OFFERS: usize = 4;
/// How long a stopping queue pair waits for its loans before it resets the stream.
const LOAN_GRACE: Duration = Duration::from_secs(1);
/// A peer that stops on purpose also disconnects, by a datagram that may come after the end of the
/// stream. This is how long that has to arrive before the stop is reported as a failure.
const DISCONNECT_GRACE: Duration = Duration::from_millis(500);
/// The turns that a queue pair takes at reading acknowledgements before it stops.
const LAST_TURNS: usize = 4;
/// Bytes of a turn that only shows the peer that we are alive.
const TOKEN_TURN: usize = 1 << 10;

/// What a worker gives a queue pair to work with.
pub struct Env<M> {
    pub cx: Context<M>,
    pub schedule: Schedule,
    /// Where small frames are read to.
    pub scratch: Box<[u8; BATCH]>,
    pub peer_timeout: Duration,
    /// Where peers open their streams, for messages.
    pub listen_port: u16,
}

enum State<S> {
    /// Not connected. Streams that name it wait here.
    Created(Vec<Offer<S>>),
    /// Waits for a stream from this queue pair.
    Awaiting {
        from: u32,
        tenant: String,
    },
    Dialing,
    Open(S),
    /// Stopped. It sends its last frames, and reads until the peer closes too.
    Closing(S),
    Closed,
}

/// What its stream has done lately.
#[derive(Default)]
struct Traffic {
    /// Grows with each byte moved, and while it waits for a turn.
    progress: u64,
    /// Since the last sweep, bytes have come, and left.
    heard: bool,
    spoke: bool,
    /// A sweep has found nothing moving, and nothing has since.
    idle: bool,
    /// It has waited for a turn, and has sent nothing since.
    overdue: bool,
    /// Until when it counts as a bulk stream.
    bulk_until: Option<Instant>,
}

pub struct QueuePair<S> {
    slot: usize,
    token: u64,
    pub number: u32,
    state: State<S>,
    pub connection: Connection,
    traffic: Traffic,
    /// Its owner wants to be told when its stream opens.
    awaited: bool,
    /// Why it has stopped, until its last event says so.
    unreported: Option<Box<Stop>>,
    /// Its owner has let go; it lives on only to close its stream.
    destroyed: bool,
}

impl<S: Stream> QueuePair<S> {
    pub fn new(spec: &QpSpec, slot: usize, number: u32) -> Self {
        Self {
            slot,
            token: spec.token,
            number,
            state: State::Created(Vec::new()),
            connection: Connection::new(spec, slot),
            traffic: Traffic::default(),
            awaited: false,
            unreported: None,
            destroyed: false,
        }
    }

    pub fn is_new(&self) -> bool {
        matches!(self.state, State::Created(_))
    }

    pub fn is_dialing(&self) -> bool {
        matches!(self.state, State::Dialing)
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        matches!(self.state, State::Closing(_) | State::Closed)
    }

    pub fn is_destroyed(&self) -> bool {
        self.destroyed
    }

    /// Whether its slot may be freed.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.destroyed && matches!(self.state, State::Closed)
    }

    fn set_timer(&self, env: &mut Env<S::Memory>, after: Duration) {
        env.schedule.timers.set(Timer::State(self.slot), after);
    }

    /// Connects a new queue pair. Returns the streams that came early and may now be offered again.
    pub fn connect(&mut self, env: &mut Env<S::Memory>, path: &Path) -> Vec<Offer<S>> {
        let next = if path.active {
            State::Dialing
        } else {
            self.set_timer(env, env.peer_timeout);
            State::Awaiting { from: path.remote.qpn, tenant: path.tenant.clone() }
        };
        match replace(&mut self.state, next) {
            State::Created(early) => early,
            _ => Vec::new(),
        }
    }

    /// Returns the stream if it is the one that was agreed on, and keeps it if that is too early to
    /// tell.
    pub fn consider(&mut self, offer: Offer<S>) -> Option<S> {
        match &mut self.state {
            State::Created(early) if early.len() < EARLY_OFFERS => early.push(offer),
            State::Awaiting { from, tenant } if *from == offer.from && *tenant == offer.tenant => {
                return Some(offer.stream);
            }
            _ => {}
        }
        None
    }

    pub fn open(&mut self, env: &mut Env<S::Memory>, stream: S) {
        self.connection.open(&stream);
        self.state = State::Open(stream);
        env.schedule.timers.cancel(Timer::State(self.slot));
        self.ready(env, Readiness::BOTH);
        if self.awaited {
            env.cx.events.push(Event::Opened { qp: self.token });
        }
    }

    /// See [`proxy_core::Fabric::await_open`].
    pub fn await_open(&mut self) -> bool {
        self.awaited = true;
        matches!(self.state, State::Open(_))
    }

    pub fn ready(&mut self, env: &mut Env<S::Memory>, readiness: Readiness) {
        let (State::Open(stream) | State::Closing(stream)) = &mut self.state else { return };
        stream.notify(readiness);
        if readiness.readable {
            self.read_soon(env);
        }
        if readiness.writable && self.connection.set_writable() {
            env.schedule.writers.ready(self.slot);
        }
    }

    /// See [`crate::SoftFabric::look_for_answer`]. If it is `alone`, no other has sent lately.
    #[inline]
    pub fn look_for_answer(&mut self, env: &mut Env<S::Memory>, alone: bool) -> bool {
        match &self.state {
            State::Open(stream) if stream.is_polled() => {}
            State::Open(_) if alone => self.read_soon(env),
            _ => return false,
        }
        true
    }

    #[inline]
    fn read_soon(&mut self, env: &mut Env<S::Memory>) {
        self.connection.set_readable();
        env.schedule.readers.ready(self.slot);
    }

    pub fn receive_turn(&mut self, env: &mut Env<S::Memory>) -> Turn {
        let stream = match &mut self.state {
            State::Open(stream) => stream,
            State::Closing(_) => return self.discard_turn(env),
            _ => return Turn::default(),
        };
        let limit = env.schedule.turn(env.cx.now);
        let turn = match self.connection.receive(&mut env.cx, stream, &mut *env.scratch, limit) {
            Ok(turn) if turn.moved == 0 => return turn,
            Ok(turn) => turn,
            Err(stop) => {
                self.stop(env, stop);
                return Turn::default();
            }
        };
        if self.connection.responder.is_refusing()
            && !env.schedule.timers.is_set(Timer::State(self.slot))
        {
            self.set_timer(env, env.peer_timeout);
        }
        env.schedule.writers.ready(self.slot);
        self.traffic.heard = true;
        self.note_traffic(env, turn.moved);
        turn
    }

    /// Reads past what a peer still sends to a stopped queue pair, until it closes too.
    fn discard_turn(&mut self, env: &mut Env<S::Memory>) -> Turn {
        let mut moved = 0;
        while let State::Closing(stream) = &mut self.state {
            if moved >= SHORT_TURN {
                return Turn { moved, unfinished: true };
            }
            match stream.receive(&[], &mut *env.scratch) {
                Ok((len @ 1.., _)) => moved += len,
                Err(error)
                    if error.kind() == io::ErrorKind::WouldBlock
                        && !self.connection.cannot_send() =>
                {
                    break;
                }
                _ => self.hang_up(env),
            }
        }
        Turn { moved, unfinished: false }
    }

    /// Returns how many bytes left. A side that is `resting` holds no acknowledgement back.
    #[inline]
    pub fn send_turn(&mut self, env: &mut Env<S::Memory>, resting: bool) -> usize {
        let moved = self.send(env, env.schedule.turn(env.cx.now), resting);
        if moved > 0 {
            self.note_traffic(env, moved);
        }
        moved
    }

    fn send(&mut self, env: &mut Env<S::Memory>, limit: usize, resting: bool) -> usize {
        let (State::Open(stream) | State::Closing(stream)) = &mut self.state else { return 0 };
        let turn = match self.connection.send(&mut env.cx, stream, limit, resting) {
            Ok(turn) => turn,
            Err(stop) => {
                self.stop(env, stop);
                return 0;
            }
        };
        if self.connection.has_sent_close() {
            stream.finish(!self.connection.has_loans());
        } else if self.connection.holds_ack() {
            env.schedule.holding.push(self.slot);
        } else if self.connection.cannot_send() {
            self.read_soon(env);
        }
        if let Some(until) = self.connection.responder.paused_until(env.cx.now)
            && !env.schedule.timers.is_set(Timer::Pause(self.slot))
        {
            let pause = (until - env.cx.now).min(KEEP_ALIVE_PERIOD);
            env.schedule.timers.set(Timer::Pause(self.slot), pause);
        }
        if turn.unfinished {
            env.schedule.writers.unfinished(self.slot);
        }
        if turn.moved > 0 {
            (self.traffic.spoke, self.traffic.overdue) = (true, false);
        }
        turn.moved
    }

    /// Notes that it has moved bytes, which bears on the length of everyone's next turns.
    fn note_traffic(&mut self, env: &mut Env<S::Memory>, moved: usize) {
        let (now, traffic) = (env.cx.now, &mut self.traffic);
        traffic.progress += moved as u64;
        traffic.idle = false;
        env.schedule.watched.push(self.slot);
        if moved > BULK_FROM {
            if let (None, State::Open(stream)) =
                (traffic.bulk_until.replace(now + LATELY), &mut self.state)
            {
                stream.expect_bulk();
            }
        } else if traffic.bulk_until.is_none_or(|until| until < now) {
            env.schedule.shorten_turns(now);
        }
    }

    /// It is found waiting for a turn on a busy worker. If it was last time too, it sends a few
    /// bytes out of turn, so that neither side takes it for stuck.
    pub fn keep_alive(&mut self, env: &mut Env<S::Memory>) {
        if replace(&mut self.traffic.overdue, true) {
            self.connection.responder.acks.force();
            self.traffic.progress += self.send(env, TOKEN_TURN, false) as u64;
            env.schedule.watched.push(self.slot);
        }
    }

    /// Goes on after a pause for a rate limit. If that lasts longer, it shows that it is alive.
    pub fn resume(&mut self, env: &mut Env<S::Memory>) {
        if self.connection.responder.paused_until(env.cx.now).is_some() {
            self.connection.responder.acks.force();
        }
        env.schedule.writers.ready(self.slot);
    }

    /// Looks at it after traffic. If its peer has been silent for longer than `limit` it stops. If
    /// it has gone idle it gives its buffers back, and is left to the kernel's keep-alive.
    pub fn sweep(&mut self, env: &mut Env<S::Memory>, limit: Duration) {
        let (heard, spoke) = (take(&mut self.traffic.heard), take(&mut self.traffic.spoke));
        let stopped = self.is_stopped();
        let (State::Open(stream) | State::Closing(stream)) = &mut self.state else { return };
        match if heard { None } else { stream.silence() } {
            Some(silence) if silence > limit && !stopped => {
                let seconds = silence.as_secs_f32();
                let why = stream.status().stall.map(|why| format!(": {why}")).unwrap_or_default();
                self.stop(
                    env,
                    Stop::lost(format!("the peer has not answered for {seconds:.1} s{why}")),
                );
            }
            None if !heard && !spoke => {
                self.traffic.idle = true;
                self.connection.trim();
                stream.trim();
            }
            _ => env.schedule.watched.push(self.slot),
        }
    }

    /// See [`proxy_core::Fabric::progress`].
    pub fn progress(&mut self, awaits_turn: bool) -> u64 {
        self.traffic.progress += u64::from(awaits_turn);
        match &self.state {
            State::Open(stream) => self.traffic.progress + stream.progress(),
            _ => self.traffic.progress,
        }
    }

    pub fn status(&self, now: Instant) -> Option<StreamStatus> {
        let stalled = |why| Some(StreamStatus { stall: Some(why), ..StreamStatus::default() });
        let mut status = match &self.state {
            State::Awaiting { .. } => return stalled("the peer has not opened its TCP stream"),
            State::Dialing => return stalled("the TCP stream to the peer has not opened"),
            State::Open(stream) => stream.status(),
            _ => return None,
        };
        let requester = &self.connection.requester;
        if self.connection.responder.paused_until(now).is_some() {
            status.stall.get_or_insert("a rate limit holds back what the peer reads");
        } else if self.traffic.idle && requester.awaits_answer() {
            status.stall.get_or_insert("the peer's daemon does not answer; is it stopped?");
        } else if requester.lacks_credit() {
            status.stall.get_or_insert("the peer has posted no receive");
        }
        Some(status)
    }

    /// The time of its present state is up.
    pub fn expire(&mut self, env: &mut Env<S::Memory>) {
        let cause = match self.state {
            State::Closing(_) | State::Closed => return self.hang_up(env),
            State::Open(_) => "the peer does not take the responses that it asked for".into(),
            _ => format!(
                "the peer opened no stream within {:?}; is TCP port {} open to it?",
                env.peer_timeout, env.listen_port
            ),
        };
        self.stop(env, Stop::lost(cause));
    }

    /// Stops it for its owner, after reading the acknowledgements that have come.
    pub fn stop_on_request(&mut self, env: &mut Env<S::Memory>) {
        if matches!(self.state, State::Open(_)) {
            self.connection.prepare_stop(&mut env.cx);
            for _ in 0..LAST_TURNS {
                if !self.receive_turn(env).unfinished {
                    break;
                }
            }
            // This sends the responses that fit, and stops with the refusal if that was all.
            self.send_turn(env, true);
        }
        self.stop(env, Stop::requested());
        if let Some(stop) = self.unreported.as_mut().filter(|stop| stop.close == Close::ByPeer) {
            *stop = Stop::requested();
            self.hang_up(env);
        }
    }

    /// Ends all its work, and begins to close its stream.
    pub fn stop(&mut self, env: &mut Env<S::Memory>, stop: Box<Stop>) {
        if self.is_stopped() {
            return;
        }
        let close = self.unreported.insert(stop).close;
        match (close, replace(&mut self.state, State::Closed)) {
            (Close::Notify(status), State::Open(stream)) => {
                self.state = State::Closing(stream);
                self.connection.stop(&mut env.cx, Some(status));
                let lent = self.connection.has_loans();
                self.set_timer(env, if lent { LOAN_GRACE } else { env.peer_timeout });
                self.send_turn(env, true);
                self.read_soon(env);
                if !lent {
                    self.report(env);
                }
            }
            (close, state) => {
                // The stream must be gone before its loans count as back.
                drop(state);
                self.connection.stop(&mut env.cx, None);
                if close == Close::ByPeer {
                    self.connection.hang_up(&mut env.cx);
                    self.set_timer(env, DISCONNECT_GRACE.min(env.peer_timeout / 2));
                } else {
                    self.hang_up(env);
                }
            }
        }
    }

    /// Gives its last event, if that is still to do.
    fn report(&mut self, env: &mut Env<S::Memory>) {
        if let Some(stop) = self.unreported.take().filter(|_| !self.destroyed) {
            let (qp, Stop { status, cause, .. }) = (self.token, *stop);
            env.cx.events.push(Event::Stopped { qp, status, vendor_error: 0, cause });
        }
    }

    /// Closes a stopped queue pair's stream now, which ends its loans.
    pub fn hang_up(&mut self, env: &mut Env<S::Memory>) {
        self.state = State::Closed;
        self.connection.hang_up(&mut env.cx);
        env.schedule.timers.cancel(Timer::State(self.slot));
        self.report(env);
    }

    /// Its owner lets go. It lives on while its stream delivers the last frames.
    pub fn destroy(&mut self, env: &mut Env<S::Memory>) {
        self.destroyed = true;
        env.cx.events.retain(|event| match event {
            Event::Done { qp, .. }
            | Event::AtomicDone { qp, .. }
            | Event::Received { qp, .. }
            | Event::Immediate { qp, .. }
            | Event::Opened { qp }
            | Event::Stopped { qp, .. } => *qp != self.token,
            Event::Registered { .. } | Event::Deregistered { .. } => true,
        });
        self.connection.responder.disown(&mut env.cx);
        self.stop(env, Stop::local(Status::FLUSHED, "the queue pair was destroyed"));
        if matches!(self.state, State::Closed) || self.connection.has_loans() {
            self.hang_up(env);
        }
    }
}
