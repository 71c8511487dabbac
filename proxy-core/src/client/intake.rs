//! Taking in work requests and receives.

use mix_proto::model::{
    Completion, CompletionFlags, MAX_DIRECT_SEGMENTS, Opcode, Post, Receive, ReceiveQueue, Status,
};

use super::endpoints::Endpoints;
use crate::carried::LongBuffer;
use crate::context::Context;
use crate::env::{Env, Platform};
use crate::fabric::Fabric;
use crate::posted_receive::PostedReceive;
use crate::regions::RegionTable;
use crate::srq::SharedQueues;
use crate::traffic::{Fault, Stage};

/// Work that cannot simply be queued.
pub enum Rejected {
    /// It has no queue, or a shared one cannot take it. It ends with this, and harms nothing else.
    Alone(Completion),
    /// It is queued, and ends this queue pair's connection.
    Fatal(u32, Fault),
}

impl Rejected {
    fn unknown_queue(qp: u32, id: u64, opcode: Opcode) -> Box<Self> {
        let (status, flags) = (Status::FLUSHED, CompletionFlags::empty());
        Box::new(Self::Alone(Completion { id, value: 0, qp, len: 0, opcode, status, flags }))
    }

    #[cold]
    pub fn apply<P: Platform>(self, cx: &mut Context<P>, endpoints: &mut Endpoints<P>) {
        match self {
            Self::Alone(completion) => cx.client.channel.complete(&completion, true),
            Self::Fatal(handle, fault) => {
                cx.client.channel.counters.refusals +=
                    u64::from(fault.stage == Stage::TakingRequest);
                if let Some(reliable) = endpoints.touch_reliable(handle) {
                    reliable.fail(cx, &fault);
                }
            }
        }
    }
}

/// The parts of a client that take work, while its link is lent out.
pub struct Intake<'a, P: Platform> {
    pub endpoints: &'a mut Endpoints<P>,
    pub regions: &'a mut RegionTable<P::Memory>,
    pub srqs: &'a mut SharedQueues,
    pub long_buffer: &'a mut LongBuffer,
    pub outstanding: &'a mut u32,
    pub limit: u32,
    /// Set to a queue pair that is now over its depth.
    pub overfull: &'a mut Option<u32>,
}

impl<P: Platform> Intake<'_, P> {
    /// Counts one more request, and checks that against the limit.
    #[inline]
    fn admit(&mut self) -> Result<(), Fault> {
        *self.outstanding += 1;
        if *self.outstanding <= self.limit {
            return Ok(());
        }
        let detail =
            format!("the daemon's limit of {} pending requests per client is reached", self.limit);
        Err(Fault::new(Stage::TakingRequest, Status::GENERAL, detail))
    }

    #[inline]
    pub fn post(&mut self, env: &Env<P>, post: &Post) -> Result<(), Box<Rejected>> {
        let admitted = self.admit();
        let unknown = || Rejected::unknown_queue(post.qp, post.id, post.op.opcode());
        let qp = &mut self.endpoints.touch_reliable(post.qp).ok_or_else(unknown)?.qp;
        let queued = qp.post(env, self.regions, self.long_buffer, post);
        if qp.is_overfull(env) {
            *self.overfull = Some(post.qp);
        }
        queued.and(admitted).map_err(|fault| Box::new(Rejected::Fatal(post.qp, fault)))
    }

    #[inline]
    pub fn receive(&mut self, env: &mut Env<P>, receive: &Receive) -> Result<(), Box<Rejected>> {
        let admitted = self.admit();
        let handle = match receive.queue {
            ReceiveQueue::Qp(handle) => handle,
            ReceiveQueue::Shared(handle) => {
                return self.shared_receive(env, handle, receive, admitted.is_ok());
            }
        };
        let unknown = || Rejected::unknown_queue(handle, receive.id, Opcode::Receive);
        let qp = &mut self.endpoints.touch_reliable(handle).ok_or_else(unknown)?.qp;
        let queued = qp.post_receive(self.regions, receive);
        if qp.is_overfull(env) {
            *self.overfull = Some(handle);
        }
        queued.and(admitted).map_err(|fault| Box::new(Rejected::Fatal(handle, fault)))
    }

    fn shared_receive(
        &mut self,
        env: &mut Env<P>,
        handle: u32,
        receive: &Receive,
        admitted: bool,
    ) -> Result<(), Box<Rejected>> {
        let unknown = || Rejected::unknown_queue(0, receive.id, Opcode::Receive);
        let srq = self.srqs.table.get_mut(handle).ok_or_else(unknown)?;
        let direct = srq.fabric.map(|_| MAX_DIRECT_SEGMENTS);
        let mut posted = PostedReceive::new(self.regions, srq.domain, direct, receive);
        if srq.follows_verbs && posted.status == Status::LOCAL_PROTECTION {
            (posted.status, posted.unusable) = (Status::SUCCESS, true);
        }
        if srq.receives.len() >= srq.depth as usize {
            posted.status = Status::LOCAL_OPERATION;
        }
        let index = srq.receives.vacant_key() as u64;
        let mut hand_over = |id| env.fabric.post_srq(id, index, &posted.sges()).is_ok();
        if posted.status.is_ok()
            && !(admitted && srq.charge(&posted) && srq.fabric.is_none_or(&mut hand_over))
        {
            posted.status = Status::GENERAL;
        }
        if !posted.status.is_ok() {
            return Err(Box::new(Rejected::Alone(posted.finish(self.regions, 0))));
        }
        self.srqs.post(handle, posted);
        Ok(())
    }
}
