//! The pretend adapter and cable that every [`crate::fabric::SimFabric`] shares.
//!
//! A request is carried out at its target in one step, and acknowledged in a later one. Its source
//! is read only when it is carried out, so a buffer that is given back too early shows.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use mix_proto::model::{Access, CompletionFlags, Op, Remote, Status};
use proxy_core::Memory;
use proxy_core::fabric::{Event, Path, QpSpec, Receives, Registration, Sge};

use crate::memory::Bytes;

/// A peer timeout that no handshake takes, however its datagrams fare.
pub const OUTLASTS_WEATHER: Duration = Duration::from_secs(1000);

/// How long a queue pair takes to notice that its peer is gone.
const PEER_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Posted {
    pub op: Op,
    pub inline: Vec<u8>,
    pub sges: Vec<Sge>,
    pub solicited: bool,
    pub lazy: bool,
}

impl Posted {
    fn len(&self) -> u64 {
        self.inline.len() as u64 + self.sges.iter().map(|sge| u64::from(sge.len)).sum::<u64>()
    }
}

enum Answer {
    Done { lazy: bool },
    Read(Vec<Sge>, Vec<u8>),
    Atomic(u64),
    Failed(Status),
}

pub type ReceiveList = VecDeque<(u64, Vec<Sge>)>;

pub struct Qp {
    pub fabric: usize,
    pub spec: QpSpec,
    pub path: Option<Path>,
    pub queue: VecDeque<Posted>,
    pub receives: ReceiveList,
    pub outstanding: u32,
    answers: VecDeque<Answer>,
    /// Lazy requests that are done, and not yet reported.
    held: u32,
    /// A request has failed at the target, so no later one runs.
    refused: bool,
    pub stopping: bool,
    pub stopped: bool,
    pub peer_lost: Option<Instant>,
    /// On a slow link, when its oldest request will have crossed.
    crossing: Option<Instant>,
    /// Changes when one of its requests ends, and while a slow one crosses in either direction.
    moves: u64,
}

impl Qp {
    pub fn new(fabric: usize, spec: QpSpec) -> Self {
        let (queue, receives, answers) = Default::default();
        Self {
            fabric,
            spec,
            path: None,
            queue,
            receives,
            outstanding: 0,
            answers,
            held: 0,
            refused: false,
            stopping: false,
            stopped: false,
            peer_lost: None,
            crossing: None,
            moves: 0,
        }
    }
}

/// One worker's, or one scripted peer's, access to the adapter.
#[derive(Default)]
pub struct Seat {
    pub events: Vec<Event>,
    /// Registrations and deregistrations that have yet to be reported.
    pub slow: VecDeque<Event>,
    pub machine: usize,
}

/// A request as it was posted.
#[derive(Clone, Debug)]
pub struct Logged {
    pub machine: usize,
    pub op: Op,
    pub inline: Vec<u8>,
}

#[derive(Default)]
pub struct Net {
    pub seats: Vec<Seat>,
    pub serial: u32,
    /// Their seats.
    pub domains: BTreeMap<u32, usize>,
    /// By id, which is also the key.
    pub regions: BTreeMap<u32, (usize, Registration<Bytes>)>,
    pub srqs: BTreeMap<u32, (usize, ReceiveList)>,
    /// By number.
    pub qps: BTreeMap<u32, Qp>,
    /// The most bytes that one machine may register.
    pub memlock: Option<u64>,
    /// Whether registering is slow, as on real adapters, even without a limit.
    pub registers_slowly: bool,
    /// Bytes a second that each queue pair sends or reads; `None` for no limit.
    pub rate: Option<u64>,
    /// A queue pair has been connected, stopped or destroyed since [`Self::steps`] last looked.
    pub changed: bool,
    /// Whether moving a queue pair to RTR fails.
    pub paths_fail: bool,
    /// How long a queue pair that has never been used takes to miss its peer, if not as any other.
    pub unused_timeout: Option<Duration>,
    /// Every request, if a test asks for it.
    pub journal: Option<Vec<Logged>>,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Execute(u32),
    Answer(u32),
    Stop(u32),
    Slow(usize),
}

impl Net {
    pub fn next_id(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    /// Objects that a machine still has.
    pub fn objects(&self, machine: usize) -> usize {
        let seats = self.domains.values().copied();
        let seats = seats.chain(self.regions.values().map(|region| region.0));
        let seats = seats.chain(self.srqs.values().map(|srq| srq.0));
        let seats = seats.chain(self.qps.values().map(|qp| qp.fabric));
        seats.filter(|seat| self.seats[*seat].machine == machine).count()
    }

    /// Bytes that a machine has locked.
    /// What the kernel frees when a machine's daemon exits after an upgrade.
    pub fn end_process(&mut self, machine: usize) {
        let elsewhere = |seat: usize| self.seats[seat].machine != machine;
        assert!(
            self.qps.values().all(|qp| elsewhere(qp.fabric) || qp.stopped),
            "a queue pair runs through an upgrade"
        );
        self.qps.retain(|_, qp| elsewhere(qp.fabric));
        self.domains.retain(|_, seat| elsewhere(*seat));
        self.regions.retain(|_, (seat, _)| elsewhere(*seat));
        self.srqs.retain(|_, (seat, _)| elsewhere(*seat));
        self.changed = true;
    }

    pub fn registered_bytes(&self, machine: usize) -> u64 {
        let here = self.regions.values().filter(|(seat, _)| self.seats[*seat].machine == machine);
        here.map(|(_, region)| region.len).sum()
    }

    /// See [`proxy_core::Fabric::progress`].
    pub fn progress(&mut self, qpn: u32) -> u64 {
        let crosses = |qp: &Qp| qp.crossing.is_some() && !qp.stopped;
        let moving = crosses(&self.qps[&qpn]) || self.peer(&self.qps[&qpn]).is_some_and(crosses);
        let qp = self.qps.get_mut(&qpn).unwrap();
        qp.moves += u64::from(moving);
        qp.moves
    }

    fn peer(&self, qp: &Qp) -> Option<&Qp> {
        self.qps.get(&qp.path.as_ref()?.remote.qpn).filter(|peer| !peer.stopped && !peer.stopping)
    }

    fn receives(&self, qp: &Qp) -> usize {
        match qp.spec.receives {
            Receives::Own(_) => qp.receives.len(),
            Receives::Shared(srq) => self.srqs[&srq.0].1.len(),
            Receives::Immediates(_) => 1,
        }
    }

    /// Lists what can happen now, and returns when more can at the earliest.
    pub fn steps(&mut self, now: Instant, mut offer: impl FnMut(Step)) -> Option<Instant> {
        let (mut deadline, mut lost, mut started) = (None::<Instant>, Vec::new(), Vec::new());
        let mut wake = |at: Instant| deadline = Some(deadline.map_or(at, |other| other.min(at)));
        for (&qpn, qp) in self.qps.iter().filter(|(_, qp)| !qp.stopped) {
            if !qp.answers.is_empty() {
                offer(Step::Answer(qpn));
            } else if qp.stopping || qp.peer_lost.is_some_and(|at| at <= now) {
                offer(Step::Stop(qpn));
            } else if let Some(at) = qp.peer_lost {
                wake(at);
            }
            // Looking its peer up is most of a step's cost, so an idle one does that only if it must.
            if qp.queue.is_empty() && !self.changed {
                continue;
            }
            match (self.peer(qp), qp.queue.front()) {
                (None, _) if qp.path.is_some() && qp.peer_lost.is_none() => lost.push(qpn),
                (Some(peer), Some(work)) if peer.path.is_some() && !qp.refused && !qp.stopping => {
                    let message = matches!(work.op, Op::Send | Op::SendImm(_) | Op::WriteImm(..));
                    match (self.rate, qp.crossing) {
                        _ if message && self.receives(peer) == 0 => {}
                        (Some(rate), None) => started.push((
                            qpn,
                            now + Duration::from_micros(1 + work.len() * 1_000_000 / rate),
                        )),
                        (Some(_), Some(at)) if at > now => wake(at),
                        _ => offer(Step::Execute(qpn)),
                    }
                }
                _ => {}
            }
        }
        self.changed = false;
        for qpn in lost {
            // A stream shows it at once, an adapter only after its retries.
            let usual = if qpn % 2 == 0 { PEER_TIMEOUT } else { Duration::from_micros(1) };
            let unused = self.qps[&qpn].moves == 0 && self.qps[&qpn].queue.is_empty();
            let at = now + self.unused_timeout.filter(|_| unused).unwrap_or(usual);
            self.qps.get_mut(&qpn).unwrap().peer_lost = Some(at);
            wake(at);
        }
        for (qpn, at) in started {
            self.qps.get_mut(&qpn).unwrap().crossing = Some(at);
            wake(at);
        }
        (0..self.seats.len())
            .filter(|seat| !self.seats[*seat].slow.is_empty())
            .map(Step::Slow)
            .for_each(offer);
        deadline
    }

    pub fn take(&mut self, step: Step) {
        match step {
            Step::Execute(qpn) => self.execute(qpn),
            Step::Answer(qpn) => self.answer(qpn),
            Step::Stop(qpn) if self.qps[&qpn].stopping => self.stop(qpn, Status::FLUSHED),
            Step::Stop(qpn) => self.stop(qpn, Status::RETRIES_EXCEEDED),
            Step::Slow(seat) => {
                let seat = &mut self.seats[seat];
                seat.events.extend(seat.slow.pop_front());
            }
        }
    }

    pub fn stop(&mut self, qpn: u32, status: Status) {
        let Some(qp) = self.qps.get_mut(&qpn).filter(|qp| !qp.stopped) else { return };
        (qp.stopped, self.changed) = (true, true);
        let (token, events) = (qp.spec.token, &mut self.seats[qp.fabric].events);
        if qp.held > 0 {
            events.push(Event::Done { qp: token, count: qp.held });
        }
        events.push(Event::Stopped {
            qp: token,
            status,
            vendor_error: 0x81,
            cause: "simulated".into(),
        });
    }

    fn local(&self, qp: &Qp, sge: &Sge, need: Access) -> (&Bytes, u64) {
        let (_, region) =
            self.regions.get(&sge.region.0).expect("a request names a region that is gone");
        assert_eq!(region.domain, qp.spec.domain, "a request names another domain's region");
        assert!(
            region.access.contains(need)
                && sge.len > 0
                && sge.offset + u64::from(sge.len) <= region.len
        );
        (&region.memory, region.offset + sge.offset)
    }

    fn remote(
        &self,
        target: &Qp,
        at: Remote,
        len: usize,
        need: Access,
    ) -> Result<(Bytes, u64), Status> {
        if len == 0 {
            return Ok((Bytes::new(0), 0));
        }
        let check = || {
            let (_, region) = self.regions.get(&at.key)?;
            let offset = at.addr.checked_sub(region.addr)?;
            let fits = offset.checked_add(len as u64)? <= region.len;
            (fits && region.domain == target.spec.domain && region.access.contains(need))
                .then(|| (region.memory.clone(), region.offset + offset))
        };
        check().ok_or(Status::REMOTE_ACCESS)
    }

    fn scatter(&self, qp: &Qp, sges: &[Sge], mut data: &[u8]) {
        for sge in sges {
            let (memory, offset) = self.local(qp, sge, Access::LOCAL_WRITE);
            let (part, rest) = data.split_at(data.len().min(sge.len as usize));
            memory.place(offset, part);
            data = rest;
        }
    }

    fn execute(&mut self, qpn: u32) {
        let work = self.qps.get_mut(&qpn).unwrap().queue.pop_front().unwrap();
        let target = self.qps[&qpn].path.as_ref().unwrap().remote.qpn;
        assert_eq!(
            self.qps[&target].path.as_ref().unwrap().remote.qpn,
            qpn,
            "the queue pairs are not a pair"
        );
        assert_eq!(
            self.qps[&target].path.as_ref().unwrap().mtu,
            self.qps[&qpn].path.as_ref().unwrap().mtu,
            "the MTUs differ"
        );
        let answer = self.at_target(qpn, target, work).unwrap_or_else(Answer::Failed);
        let qp = self.qps.get_mut(&qpn).unwrap();
        (qp.crossing, qp.moves) = (None, qp.moves + 1);
        qp.refused = matches!(answer, Answer::Failed(_));
        qp.answers.push_back(answer);
    }

    fn at_target(&mut self, qpn: u32, target_qpn: u32, work: Posted) -> Result<Answer, Status> {
        let (qp, target) = (&self.qps[&qpn], &self.qps[&target_qpn]);
        let mut data = work.inline;
        for sge in &work.sges {
            let (memory, offset) = self.local(qp, sge, Access::empty());
            data.extend(memory.get(offset, sge.len));
        }
        let immediate = match work.op {
            Op::Read(at) => {
                let (memory, offset) = self.remote(target, at, data.len(), Access::REMOTE_READ)?;
                return Ok(Answer::Read(work.sges, memory.get(offset, data.len() as u32)));
            }
            Op::Atomic(at, _) if !at.addr.is_multiple_of(8) => {
                return Err(Status::REMOTE_INVALID_REQUEST);
            }
            Op::Atomic(at, atomic) => {
                let (memory, offset) = self.remote(target, at, 8, Access::REMOTE_ATOMIC)?;
                return Ok(Answer::Atomic(memory.atomic(offset, atomic)));
            }
            Op::Write(at) | Op::WriteImm(at, _) => {
                let (memory, offset) = self.remote(target, at, data.len(), Access::REMOTE_WRITE)?;
                memory.place(offset, &data);
                let Op::WriteImm(_, immediate) = work.op else {
                    return Ok(Answer::Done { lazy: work.lazy });
                };
                Some(immediate)
            }
            Op::SendImm(immediate) => Some(immediate),
            Op::Send => None,
        };
        let send = matches!(work.op, Op::Send | Op::SendImm(_));
        let (seat, token) = (target.fabric, target.spec.token);
        let list = match target.spec.receives {
            Receives::Own(_) => &mut self.qps.get_mut(&target_qpn).unwrap().receives,
            Receives::Shared(srq) => &mut self.srqs.get_mut(&srq.0).unwrap().1,
            Receives::Immediates(_) => {
                let data = immediate.filter(|_| !send).ok_or(Status::REMOTE_INVALID_REQUEST)?;
                self.seats[seat].events.push(Event::Immediate { qp: token, data });
                return Ok(Answer::Done { lazy: work.lazy });
            }
        };
        let (id, sges) = list.pop_front().unwrap();
        let (status, answer) = if !send {
            (Status::SUCCESS, Ok(Answer::Done { lazy: work.lazy }))
        } else if sges.iter().any(|sge| !self.regions.contains_key(&sge.region.0)) {
            (Status::LOCAL_PROTECTION, Err(Status::REMOTE_OPERATION))
        } else if data.len() > sges.iter().map(|sge| sge.len as usize).sum() {
            (Status::LOCAL_LENGTH, Err(Status::REMOTE_INVALID_REQUEST))
        } else {
            self.scatter(&self.qps[&target_qpn], &sges, &data);
            (Status::SUCCESS, Ok(Answer::Done { lazy: work.lazy }))
        };
        let mut flags = CompletionFlags::empty();
        flags.set(CompletionFlags::SOLICITED, work.solicited);
        flags.set(CompletionFlags::IMMEDIATE, send && immediate.is_some());
        let (qp, len) = (token, data.len() as u32);
        self.seats[seat].events.push(Event::Received { qp, id, status, len, immediate, flags });
        answer
    }

    fn answer(&mut self, qpn: u32) {
        let answer = self.qps.get_mut(&qpn).unwrap().answers.pop_front().unwrap();
        match &answer {
            Answer::Failed(status) => return self.stop(qpn, *status),
            Answer::Read(sges, data) => self.scatter(&self.qps[&qpn], sges, data),
            _ => {}
        }
        let qp = self.qps.get_mut(&qpn).unwrap();
        let (token, events) = (qp.spec.token, &mut self.seats[qp.fabric].events);
        qp.held += u32::from(!matches!(answer, Answer::Atomic(_)));
        if matches!(answer, Answer::Done { lazy: true }) && qp.outstanding < qp.spec.send_depth / 2
        {
            return;
        }
        if qp.held > 0 {
            events.push(Event::Done { qp: token, count: qp.held });
            qp.outstanding -= std::mem::take(&mut qp.held);
        }
        if let Answer::Atomic(value) = answer {
            events.push(Event::AtomicDone { qp: token, value });
            qp.outstanding -= 1;
        }
    }
}
