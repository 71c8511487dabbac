//! The receives of one queue pair: its own, or those that it has taken from a shared queue.

use std::collections::VecDeque;

use mix_proto::model::Status;

use crate::context::{ClientResources, Context};
use crate::env::Platform;
use crate::fabric::{Fabric, QpId};
use crate::posted_receive::PostedReceive;
use crate::regions::{RegionTable, SPANS_HEAP};
use crate::srq::SharedQueues;

pub struct ReceiveQueue {
    qp: u32,
    pub depth: u32,
    pub srq: Option<u32>,
    posted: VecDeque<PostedReceive>,
    /// How many of `posted` the fabric has.
    handed_over: usize,
    /// Those that a message has claimed, in order.
    pub claimed: VecDeque<PostedReceive>,
    /// It is in its shared queue's line.
    in_line: bool,
    /// Some receive has had more spans than fit in place.
    wide: bool,
}

impl ReceiveQueue {
    pub fn new(qp: u32, depth: u32, srq: Option<u32>) -> Self {
        let (posted, claimed) = Default::default();
        Self { qp, depth, srq, posted, handed_over: 0, claimed, in_line: false, wide: false }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.posted.len()
    }

    /// The most that it holds of the heap.
    #[inline]
    pub fn heap_bytes(&self) -> usize {
        self.posted.capacity() * (size_of::<PostedReceive>() + usize::from(self.wide) * SPANS_HEAP)
    }

    #[inline]
    pub fn push(&mut self, receive: PostedReceive) {
        self.wide |= receive.spans.spilled();
        self.posted.push_back(receive);
    }

    /// Direct landing: gives the fabric the receives that it does not have yet. False if one of
    /// them has lost its region meanwhile.
    #[inline]
    pub fn hand_over<P: Platform>(&mut self, cx: &mut Context<P>, to: QpId) -> bool {
        while let Some(receive) = self.posted.get_mut(self.handed_over).filter(|r| r.status.is_ok())
        {
            if !receive.spans.iter().all(|span| cx.client.regions.is_live(*span)) {
                receive.status = Status::LOCAL_PROTECTION;
                return false;
            }
            cx.env.fabric.post_receive(to, 0, &receive.sges());
            self.handed_over += 1;
        }
        true
    }

    /// Direct landing: how many more messages would find a receive. With none in a shared queue,
    /// the queue pair is driven when one comes.
    pub fn available(&mut self, srqs: &mut SharedQueues) -> u32 {
        let Some(handle) = self.srq else { return self.handed_over as u32 };
        if srqs.table.get(handle).is_some_and(|srq| srq.receives.is_empty()) {
            srqs.join_line(handle, self.qp, &mut self.in_line);
            return 0;
        }
        self.leave_line(srqs);
        // Others draw on it too, so only the next one is counted on.
        1
    }

    /// The fabric's queue pair is gone, and its receives with it.
    pub fn take_back(&mut self) {
        self.handed_over = 0;
        self.claimed.iter_mut().for_each(|receive| receive.reserved = false);
    }

    /// Direct landing: the fabric has used up the receive that it calls `id`.
    #[inline]
    pub fn landed(&mut self, srqs: &mut SharedQueues, id: u64) -> Option<&mut PostedReceive> {
        let receive = match self.srq {
            Some(srq) => srqs.table.get_mut(srq)?.remove(id as usize)?,
            None => {
                self.handed_over = self.handed_over.checked_sub(1)?;
                self.posted.pop_front()?
            }
        };
        self.claimed.push_back(receive);
        self.claimed.back_mut()
    }

    /// Direct landing: the oldest receive whose message has yet to come by the bypass.
    pub fn reserved(&mut self) -> Option<&mut PostedReceive> {
        self.claimed.iter_mut().find(|receive| receive.reserved)
    }

    /// Proxy-in: claims the next receive. If it cannot, the queue pair is driven when it may.
    #[inline]
    pub fn claim(&mut self, srqs: &mut SharedQueues) -> bool {
        let receive = match self.srq {
            Some(srq) => srqs.claim(srq, self.qp, self.claimed.len(), &mut self.in_line),
            None => self.posted.pop_front(),
        };
        receive.map(|receive| self.claimed.push_back(receive)).is_some()
    }

    /// Whether no receive is posted at all, as against its being another's turn.
    pub fn is_exhausted(&self, srqs: &SharedQueues) -> bool {
        match self.srq.and_then(|srq| srqs.table.get(srq)) {
            Some(srq) => srq.receives.is_empty(),
            None => self.posted.is_empty(),
        }
    }

    /// Whether it holds receives of a shared queue for which others wait.
    pub fn holds_up_others(&self, srqs: &SharedQueues) -> bool {
        let srq = self.srq.and_then(|srq| srqs.table.get(srq));
        !self.claimed.is_empty() && srq.is_some_and(|srq| srq.is_starved())
    }

    pub fn leave_line(&mut self, srqs: &mut SharedQueues) {
        if let Some(srq) = self.srq {
            srqs.leave_line(srq, self.qp, &mut self.in_line);
        }
    }

    /// Completes the oldest claimed receive.
    #[inline]
    pub fn complete_oldest<P: Platform>(&mut self, client: &mut ClientResources<P>) {
        if let Some(receive) = self.claimed.front() {
            client.channel.complete(&receive.finish(&mut client.regions, self.qp), true);
            self.claimed.pop_front();
        }
    }

    /// The same, leaving it to the client to store the message at `window`.
    #[inline]
    pub fn deliver_oldest<P: Platform>(
        &mut self,
        client: &mut ClientResources<P>,
        window: u64,
        from: (&P::Memory, u64),
    ) {
        if let Some(receive) = self.claimed.front() {
            client.channel.deliver(&receive.finish(&mut client.regions, self.qp), window, from);
            self.claimed.pop_front();
        }
    }

    /// Posts again the receives whose messages will never finish. Nothing may be writing to them.
    pub fn unclaim(&mut self, srqs: &mut SharedQueues) {
        self.leave_line(srqs);
        while let Some(mut receive) = self.claimed.pop_back() {
            receive.rewind();
            match self.srq {
                Some(srq) => srqs.put_back(srq, receive),
                None => self.posted.push_front(receive),
            }
        }
    }

    /// Whether the fabric has stopped in the middle of a message into a shared receive.
    pub fn was_interrupted(&self) -> bool {
        self.claimed.back().is_some_and(|receive| receive.status == Status::FLUSHED)
    }

    /// Direct landing: gives that receive back to the shared queue, for the message to come again.
    pub fn repost_interrupted<P: Platform>(&mut self, cx: &mut Context<P>) {
        let Some(srq) = self
            .srq
            .filter(|_| self.was_interrupted())
            .and_then(|srq| cx.client.srqs.table.get_mut(srq))
        else {
            return;
        };
        let Some(mut receive) = self.claimed.pop_back() else { return };
        receive.status = Status::SUCCESS;
        if let Err(receive) = srq.repost(&mut *cx.env.fabric, receive) {
            cx.client.channel.complete(&receive.flushed().finish(&mut cx.client.regions, 0), true);
        }
    }

    pub fn save(&self) -> saved_state::ReceiveQueue {
        let save = |receives: &VecDeque<_>| receives.iter().map(PostedReceive::save).collect();
        saved_state::ReceiveQueue {
            depth: self.depth,
            srq: self.srq,
            posted: save(&self.posted),
            claimed: save(&self.claimed),
        }
    }

    pub fn restore<M>(
        qp: u32,
        regions: &mut RegionTable<M>,
        saved: saved_state::ReceiveQueue,
    ) -> Self {
        let mut queue = Self::new(qp, saved.depth, saved.srq);
        let mut restore = |receive| PostedReceive::restore(regions, receive);
        queue.claimed = saved.claimed.into_iter().map(&mut restore).collect();
        saved.posted.into_iter().for_each(|receive| queue.push(restore(receive)));
        queue
    }

    /// Ends them all. Nothing may be writing to them.
    pub fn flush<P: Platform>(&mut self, client: &mut ClientResources<P>) {
        self.handed_over = 0;
        self.leave_line(&mut client.srqs);
        for receive in self.claimed.drain(..).chain(self.posted.drain(..)) {
            client.channel.complete(&receive.flushed().finish(&mut client.regions, self.qp), true);
        }
    }
}
