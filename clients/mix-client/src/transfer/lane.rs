//! One data connection: transfers of any length, fed to queues of a fixed depth.

use std::collections::VecDeque;
use std::sync::Arc;

use super::blocks::Block;
use super::error::{Error, Result};
use super::memory::{Memory, Region};
use super::promise::Promise;
use crate::raw::{self, Data, Op, Post, Receive, ReceiveQueue, Segment};
use crate::{MemoryKind, Remote};

/// A completion is asked for after so many bytes, to refill the queue before it runs dry.
const SIGNAL_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// Each of the two names its offer.
    Send(u64),
    Receive(u64),
    Write(Remote),
    Read(Remote),
}

/// One transfer.
pub(super) struct Job {
    pub action: Action,
    /// The kind of memory at the far end, or for a receive at this one. It selects the lane.
    pub target: MemoryKind,
    /// Never empty.
    pub requests: Vec<Block>,
    pub memory: Option<Memory>,
    pub region: Option<Arc<Region>>,
    pub notice: Option<Vec<u8>>,
    pub promise: Promise,
    /// How it ends if all its requests succeed. Once this is an error, a send's remaining requests
    /// go out empty: the peer's receives must still be used up.
    pub outcome: Result<()>,
}

impl Job {
    pub fn new(
        action: Action,
        target: MemoryKind,
        requests: Vec<Block>,
        memory: Option<Memory>,
        promise: Promise,
    ) -> Self {
        Self {
            action,
            target,
            requests,
            memory,
            region: None,
            notice: None,
            promise,
            outcome: Ok(()),
        }
    }

    /// Under `mcm_eager_completion`, a write from ordinary memory completes before it lands. A read
    /// behind it does not, so after one no notice or message can overtake the data.
    fn ends_in_a_read(&self) -> bool {
        let ordinary = |memory: &Memory| memory.kind() == MemoryKind::Ordinary;
        matches!(self.action, Action::Write(_)) && self.memory.as_ref().is_some_and(ordinary)
    }

    fn count(&self) -> usize {
        self.requests.len() + usize::from(self.ends_in_a_read())
    }

    fn segment(&self, request: Block) -> Option<Segment> {
        self.outcome.as_ref().ok()?;
        Some(self.memory.as_ref()?.segment(self.region.as_ref()?, request.local, request.len))
    }
}

/// The jobs of one queue. Their requests are numbered in one run.
struct Pipeline {
    depth: u64,
    /// Each with the number of its first request.
    jobs: VecDeque<(u64, Job)>,
    queued: u64,
    posted: u64,
    completed: u64,
}

impl Pipeline {
    fn new(depth: u32) -> Self {
        Self { depth: depth.into(), jobs: VecDeque::new(), queued: 0, posted: 0, completed: 0 }
    }

    fn push(&mut self, job: Job) {
        let first = self.queued;
        self.queued += job.count() as u64;
        self.jobs.push_back((first, job));
    }

    /// The requests that there is room for, by number, job and index. They count as posted.
    fn due(&mut self) -> impl Iterator<Item = (u64, &Job, usize)> {
        let numbers = self.posted..self.queued.min(self.completed + self.depth);
        self.posted = numbers.end;
        let jobs = &self.jobs;
        numbers.map(move |number| {
            let (first, job) = &jobs[jobs.partition_point(|(first, _)| *first <= number) - 1];
            (number, job, (number - first) as usize)
        })
    }

    /// Requests complete in order, and the last of each job is signaled: at most one job ends.
    fn complete(&mut self, number: u64) -> Option<Job> {
        self.completed = number + 1;
        let ended = |(first, job): &mut (u64, Job)| *first + job.count() as u64 == number + 1;
        self.jobs.pop_front_if(ended).map(|(_, job)| job)
    }
}

pub(super) struct Lane {
    qp: u32,
    sends: Pipeline,
    receives: Pipeline,
    /// One byte for reads whose result does not matter.
    scratch: Segment,
    /// Requests and bytes posted since the last that was signaled.
    unsignaled: (u64, u64),
    /// Whether a read has been posted since the last fence.
    reading: bool,
    /// Bytes that the oldest receive job has got.
    arrived: u64,
}

impl Lane {
    pub fn new(qp: u32, send_depth: u32, receive_depth: u32, scratch: Segment) -> Self {
        let (sends, receives) = (Pipeline::new(send_depth), Pipeline::new(receive_depth));
        Self { qp, sends, receives, scratch, unsignaled: (0, 0), reading: false, arrived: 0 }
    }

    pub fn push(&mut self, job: Job) {
        match job.action {
            Action::Receive(_) => self.receives.push(job),
            _ => self.sends.push(job),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.sends.jobs.is_empty() && self.receives.jobs.is_empty()
    }

    pub fn sends(&mut self) -> impl Iterator<Item = &mut Job> {
        self.sends.jobs.iter_mut().map(|(_, job)| job)
    }

    /// Gives up the jobs that have not ended, once the queue pair is gone.
    pub fn into_jobs(self) -> impl Iterator<Item = Job> {
        self.sends.jobs.into_iter().chain(self.receives.jobs).map(|(_, job)| job)
    }

    /// Posts all that it can.
    pub fn flush(&mut self, client: &raw::Client) -> Result<()> {
        for (id, job, index) in self.receives.due() {
            let (queue, segment) = (ReceiveQueue::Qp(self.qp), job.segment(job.requests[index]));
            client.post_receive(&Receive { queue, id, segments: segment.as_slice() })?;
        }
        let period = (self.sends.depth / 4).max(1);
        let describe = |(id, job, index): (u64, &Job, usize)| {
            let request = job.requests[index.min(job.requests.len() - 1)];
            let (op, segment) = match job.action {
                Action::Write(start) if index == job.requests.len() => {
                    (Op::Read(start.plus(request.remote)), Some(self.scratch))
                }
                Action::Write(start) => {
                    (Op::Write(start.plus(request.remote)), job.segment(request))
                }
                Action::Read(start) => (Op::Read(start.plus(request.remote)), job.segment(request)),
                Action::Send(_) | Action::Receive(_) => (Op::Send, job.segment(request)),
            };
            // Or a write could overtake an earlier read of the same bytes.
            let reads = matches!(job.action, Action::Read(_));
            let fence = std::mem::replace(&mut self.reading, reads) && !reads;
            let (count, bytes) = (self.unsignaled.0 + 1, self.unsignaled.1 + request.len);
            let signaled = index + 1 == job.count() || count >= period || bytes >= SIGNAL_BYTES;
            self.unsignaled = if signaled { (0, 0) } else { (count, bytes) };
            let data = Data::Segments(&[]);
            (Post { qp: self.qp, id, op, data, signaled, fence, solicited: false }, segment)
        };
        let described: Vec<_> = self.sends.due().map(describe).collect();
        if described.is_empty() {
            return Ok(());
        }
        let posts: Vec<_> = described
            .iter()
            .map(|(post, segment)| Post { data: Data::Segments(segment.as_slice()), ..*post })
            .collect();
        client.post_batch(&posts).map_err(|(_, error)| error.into())
    }

    /// The send queue has succeeded up to request `number`. Gives the job that this ends.
    pub fn sent(&mut self, number: u64) -> Option<Job> {
        self.sends.complete(number)
    }

    /// Likewise for a receive that got `len` bytes.
    pub fn received(&mut self, number: u64, len: u32) -> Option<Job> {
        self.arrived += u64::from(len);
        let mut job = self.receives.complete(number)?;
        let expected: u64 = job.requests.iter().map(|request| request.len).sum();
        if std::mem::take(&mut self.arrived) != expected {
            job.outcome = Err(Error::Protocol("a message is shorter than was announced"));
        }
        Some(job)
    }
}
