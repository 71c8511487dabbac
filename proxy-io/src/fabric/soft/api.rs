//! The core's view of the software fabric.

use std::collections::VecDeque;

use mcm_proto::PortId;
use mix_proto::model::{Error, ErrorCode};
use mix_shm::Mapping;
use proxy_core::Fabric;
use proxy_core::fabric::{
    DomainId, Event, Path, PathError, QpId, QpSpec, Receives, RegionId, Registered, Registration,
    Sge, SrqId, Work,
};

use super::qp::{Context, Qp, Receive, Sges, Srq, Step};
use super::{MAX_QPS, NUMBER_BITS, SoftFabric};
use crate::Mem;

fn invalid(why: &str) -> Error {
    Error::new(ErrorCode::Invalid, why)
}

impl SoftFabric {
    /// Gives work to a queue pair that has not stopped, to be sent at the next flush.
    #[inline]
    fn give(&mut self, qp: QpId, work: impl FnOnce(&mut Qp, &mut Context) -> Step) {
        let slot = qp.0 as usize;
        let Some(qp) = self.qps.get_mut(slot).filter(|qp| !qp.is_stopped()) else { return };
        match work(qp, &mut self.cx) {
            Ok(()) => self.writers.ready(slot),
            Err(end) => self.stop(slot, end),
        }
    }

    fn retire(&mut self, region: RegionId, token: Option<u64>) {
        if self.cx.regions.deregister(region, token, &mut self.cx.events)
            && let Some(key) = self.cx.regions.key_of(region)
        {
            let deadline = self.clock() + self.site.peer_timeout;
            self.retiring.push_back((deadline, region, key));
            self.retimed = true;
        }
    }

    /// Promises a shared queue's free receives to the peers that want them, one each in turn.
    pub(super) fn share(&mut self, srq: SrqId) {
        let srq = &mut self.cx.srqs[srq.0 as usize];
        while (srq.promised as usize) < srq.receives.len()
            && let Some(slot) = srq.waiting.pop_front()
        {
            let qp = &mut self.qps[slot];
            srq.promised += 1;
            qp.acks.owed.credits += 1;
            qp.responder.wanted -= 1;
            qp.responder.in_line = qp.responder.wanted > 0;
            if qp.responder.in_line {
                srq.waiting.push_back(slot);
            }
            self.writers.ready(slot);
        }
    }
}

impl Fabric for SoftFabric {
    type Memory = Mem;

    fn allocate(&mut self, len: u64) -> Result<Mem, Error> {
        Mapping::private(len).map(Mem::from).map_err(|error| {
            Error::new(ErrorCode::NoResources, format!("cannot map {len} bytes: {error}"))
        })
    }

    fn create_domain(&mut self, port: PortId) -> Result<DomainId, Error> {
        if port != PortId(0) {
            return Err(Error::new(ErrorCode::NoDevice, "the tcp fabric has only one port"));
        }
        Ok(self.cx.regions.create_domain())
    }

    fn destroy_domain(&mut self, domain: DomainId) {
        self.cx.regions.destroy_domain(domain);
    }

    fn register(&mut self, what: Registration<Mem>) -> Result<Registered, Error> {
        self.cx.regions.register(what)
    }

    fn deregister(&mut self, region: RegionId) {
        self.retire(region, None);
    }

    fn begin_register(&mut self, token: u64, what: Registration<Mem>) {
        let result = self.register(what);
        self.cx.events.push(Event::Registered { token, result });
    }

    fn begin_deregister(&mut self, token: u64, region: RegionId) {
        self.retire(region, Some(token));
    }

    fn create_srq(&mut self, _domain: DomainId, depth: u32) -> Result<SrqId, Error> {
        let srq = Srq { depth, receives: VecDeque::new(), promised: 0, waiting: VecDeque::new() };
        Ok(SrqId(self.cx.srqs.insert(srq) as u32))
    }

    fn destroy_srq(&mut self, srq: SrqId) {
        self.cx.srqs.try_remove(srq.0 as usize);
    }

    fn post_srq(&mut self, srq: SrqId, id: u64, sges: &[Sge]) -> Result<(), Error> {
        let queue = self.cx.srqs.get_mut(srq.0 as usize);
        let queue = queue.ok_or_else(|| invalid("there is no such shared receive queue"))?;
        let sges = Sges::try_from(sges).map_err(|_| invalid("a receive has too many pieces"))?;
        if queue.receives.len() >= queue.depth as usize {
            return Err(Error::new(ErrorCode::Limit, "the shared receive queue is full"));
        }
        queue.receives.push_back(Receive { id, sges });
        self.share(srq);
        Ok(())
    }

    fn create_qp(&mut self, spec: &QpSpec) -> Result<(QpId, u32), Error> {
        if matches!(spec.receives, Receives::Shared(srq) if !self.cx.srqs.contains(srq.0 as usize))
        {
            return Err(invalid("there is no such shared receive queue"));
        }
        if self.qps.len() >= MAX_QPS as usize {
            let why = format!("a worker of the tcp fabric has at most {MAX_QPS} queue pairs");
            return Err(Error::new(ErrorCode::Limit, why));
        }
        let worker = u32::from(self.index) << NUMBER_BITS;
        let number = worker | self.numbers.draw(|low| self.by_number.contains_key(&(worker | low)));
        let slot = self.qps.insert(Qp::new(spec, number));
        self.by_number.insert(number, slot);
        Ok((QpId(slot as u32), number))
    }

    fn connect_qp(&mut self, qp: QpId, path: &Path) -> Result<(), PathError> {
        let phase = mcm_proto::Phase::MovingToRtr;
        self.connect(qp.0 as usize, path).map_err(|cause| PathError { phase, cause })
    }

    fn post(&mut self, qp: QpId, work: &Work<'_>) {
        self.give(qp, |qp, cx| qp.post(cx, work));
    }

    fn post_receive(&mut self, qp: QpId, id: u64, sges: &[Sge]) {
        self.give(qp, |qp, _| qp.post_receive(id, sges));
    }

    fn stop_qp(&mut self, qp: QpId) {
        self.stop_on_request(qp.0 as usize);
    }

    fn destroy_qp(&mut self, qp: QpId) {
        self.destroy(qp.0 as usize);
    }

    fn unaided_bytes(&self, qp: QpId) -> (u64, u64) {
        self.qps.get(qp.0 as usize).map_or((0, 0), |qp| qp.responder.unaided)
    }

    fn flush(&mut self) {
        self.send_pass();
        self.flushed = true;
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        if !std::mem::take(&mut self.flushed) {
            self.send_pass();
        }
        self.receive_pass();
        let moved = std::mem::take(&mut self.moved) || !self.cx.events.is_empty();
        events.append(&mut self.cx.events);
        moved
    }
}
