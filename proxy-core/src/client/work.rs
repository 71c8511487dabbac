//! Taking in work requests and receives.

use mcm_proto::Kind;
use mix_proto::model::{Completion, Opcode, Post, Receive, ReceiveQueue, Status};

use super::{Client, Qps};
use crate::Fabric;
use crate::context::{Cx, Env, World};
use crate::qp::Qp;
use crate::quotas::Pace;
use crate::receives::{Buffer, Srq};
use crate::regions::Regions;
use crate::table::Table;
use crate::traffic::Fault;

/// Whether a client has gone so far past a queue's depth that it must wait. One that keeps to the
/// depth never has, even with eager completion, which lets it run `tx_depth` ahead.
#[inline]
pub fn is_overfull<W: World>(env: &Env<W>, qp: &Qp<W::Memory>) -> bool {
    qp.out.len() > (qp.send_depth + env.settings.tx_depth) as usize
        || qp.receives.len() > 2 * qp.receives.depth as usize + 16
}

/// Work that cannot simply be queued.
pub enum Trouble {
    /// It names no queue.
    Homeless(Completion),
    /// A receive that a shared queue cannot take.
    Unwanted(Buffer),
    /// It is queued, and ends this queue pair's connection.
    Fatal(u32, Fault),
}

/// The parts of a client that take work, while its link is lent out.
pub(super) struct Intake<'a, M> {
    pub qps: &'a mut Qps<M>,
    pub regions: &'a mut Regions<M>,
    pub srqs: &'a mut Table<Srq>,
    pub pending: &'a mut u32,
    pub overfull: &'a mut Option<u32>,
}

fn homeless(qp: u32, id: u64, opcode: Opcode) -> Box<Trouble> {
    Box::new(Trouble::Homeless(Completion {
        id,
        value: 0,
        qp,
        len: 0,
        opcode,
        status: Status::FLUSHED,
        flags: Default::default(),
    }))
}

impl<M: crate::Memory> Intake<'_, M> {
    /// Counts one more request, and says whether that is within the limit.
    #[inline]
    fn admit<W: World>(&mut self, env: &Env<W>) -> bool {
        *self.pending += 1;
        *self.pending <= env.settings.limits.requests_per_client
    }

    #[cold]
    fn over_limit<W: World>(env: &Env<W>, qp: u32) -> Box<Trouble> {
        let limit = env.settings.limits.requests_per_client;
        let detail =
            format!("the daemon's limit of {limit} pending requests per client is reached");
        Box::new(Trouble::Fatal(qp, Fault::new("taking the request", Status::GENERAL, detail)))
    }

    #[inline]
    pub fn post<W: World<Memory = M>>(
        &mut self,
        env: &Env<W>,
        post: &Post,
        paces: &mut [Pace; 2],
    ) -> Result<(), Box<Trouble>> {
        let admitted = self.admit(env);
        let qp =
            self.qps.touch(post.qp).ok_or_else(|| homeless(post.qp, post.id, post.op.opcode()))?;
        let (settings, late) = (&env.settings, qp.is_closing());
        let len = qp.out.push(self.regions, qp.home.domain, settings.max_message, post, late);
        paces[0].spend(env.now, len.into(), settings.limits.bytes_per_second);
        paces[1].spend(env.now, 1, settings.limits.operations_per_second);
        if is_overfull(env, qp) {
            *self.overfull = Some(post.qp);
        }
        if admitted { Ok(()) } else { Err(Self::over_limit(env, post.qp)) }
    }

    #[inline]
    pub fn receive<W: World<Memory = M>>(
        &mut self,
        env: &mut Env<W>,
        receive: &Receive,
    ) -> Result<(), Box<Trouble>> {
        let admitted = self.admit(env);
        let handle = match receive.queue {
            ReceiveQueue::Qp(handle) => handle,
            ReceiveQueue::Shared(handle) => {
                return self.shared_receive(env, handle, receive, admitted);
            }
        };
        let qp =
            self.qps.touch(handle).ok_or_else(|| homeless(handle, receive.id, Opcode::Receive))?;
        let direct = qp.home.kind == Kind::Host;
        let mut buffer =
            Buffer::new(self.regions, qp.home.domain, direct, receive.id, receive.segments);
        let mut why = "its memory is not in a region that this domain can receive into";
        if qp.receives.srq.is_some() || qp.home.kind == Kind::SameSocket {
            (buffer.status, why) =
                (Status::LOCAL_OPERATION, "the queue pair has no receive queue of its own");
        } else if qp.receives.len() >= qp.receives.depth as usize && !qp.is_closing() {
            (buffer.status, why) = (Status::LOCAL_OPERATION, "the receive queue is full");
        }
        let status = buffer.status;
        qp.receives.push(buffer);
        if is_overfull(env, qp) {
            *self.overfull = Some(handle);
        }
        match status {
            Status::SUCCESS if admitted => Ok(()),
            Status::SUCCESS => Err(Self::over_limit(env, handle)),
            _ => {
                Err(Box::new(Trouble::Fatal(handle, Fault::new("checking a receive", status, why))))
            }
        }
    }

    fn shared_receive<W: World>(
        &mut self,
        env: &mut Env<W>,
        handle: u32,
        receive: &Receive,
        admitted: bool,
    ) -> Result<(), Box<Trouble>> {
        let srq =
            self.srqs.get_mut(handle).ok_or_else(|| homeless(0, receive.id, Opcode::Receive))?;
        let mut buffer = Buffer::new(
            self.regions,
            srq.domain,
            srq.fabric.is_some(),
            receive.id,
            receive.segments,
        );
        if srq.buffers.len() >= srq.depth as usize {
            buffer.status = Status::LOCAL_OPERATION;
        }
        let index = srq.buffers.vacant_key();
        let mut post = |id| env.fabric.post_srq(id, index as u64, &buffer.sges()).is_ok();
        if buffer.status.is_ok() && !(admitted && srq.fabric.is_none_or(&mut post)) {
            buffer.status = Status::GENERAL;
        }
        if !buffer.status.is_ok() {
            return Err(Box::new(Trouble::Unwanted(buffer)));
        }
        srq.buffers.insert(buffer);
        if srq.fabric.is_none() {
            srq.order.push_back(index);
            // Any of them may have ended since, so all try again, in the order in which they came.
            for handle in srq.waiting.drain(..) {
                self.qps.touch(handle).into_iter().for_each(|qp| qp.receives.waiting = false);
            }
        }
        Ok(())
    }
}

impl<W: World> Client<W> {
    #[cold]
    pub(super) fn deal_with(&mut self, env: &mut Env<W>, trouble: Trouble) {
        let cx = &mut Cx { env, client: &mut self.holdings };
        match trouble {
            Trouble::Homeless(completion) => cx.complete(&completion, true),
            Trouble::Unwanted(buffer) => buffer.complete(cx, 0),
            Trouble::Fatal(handle, fault) => {
                cx.client.counters.refusals += u64::from(fault.status == Status::GENERAL);
                self.qps.touch(handle).into_iter().for_each(|qp| qp.fail(cx, &fault));
            }
        }
    }
}
