//! The core's [`Fabric`] on the pretend adapter. It panics when the core breaks the trait's rules.

use std::cell::RefCell;
use std::rc::Rc;

use mcm_proto::{Phase, PortId};
use mix_proto::model::{Error, ErrorCode};
use proxy_core::Fabric;
use proxy_core::fabric::{
    DomainId, Event, MAX_SGES, Path, PathError, Payload, QpCost, QpId, QpSpec, Receives, RegionId,
    Registered, Registration, Sge, SrqId, Work,
};

use crate::medium::Driver;
use crate::memory::Bytes;
use crate::net::{Logged, Net, Posted, Qp, Seat};

pub struct SimFabric {
    net: Rc<RefCell<Net>>,
    pub seat: usize,
}

impl SimFabric {
    pub fn new(net: &Rc<RefCell<Net>>, machine: usize) -> Self {
        let seats = &mut net.borrow_mut().seats;
        seats.push(Seat { machine, ..Seat::default() });
        Self { net: net.clone(), seat: seats.len() - 1 }
    }

    fn with_qp<T>(&self, qp: QpId, act: impl FnOnce(&mut Qp) -> T) -> T {
        act(self.net.borrow_mut().qps.get_mut(&qp.0).expect("the queue pair is destroyed"))
    }
}

impl Driver for SimFabric {
    fn has_event(&mut self) -> bool {
        !self.net.borrow().seats[self.seat].events.is_empty()
    }
}

impl Fabric for SimFabric {
    type Memory = Bytes;

    fn allocate(&mut self, len: u64) -> Result<Bytes, Error> {
        Ok(Bytes::new(len))
    }

    fn create_domain(&mut self, _: PortId) -> Result<DomainId, Error> {
        let net = &mut *self.net.borrow_mut();
        let id = net.next_id();
        net.domains.insert(id, self.seat);
        Ok(DomainId(id))
    }

    fn destroy_domain(&mut self, domain: DomainId) {
        let net = &mut *self.net.borrow_mut();
        assert!(
            net.regions.values().all(|(_, region)| region.domain != domain),
            "a region outlives its domain"
        );
        assert!(
            net.qps.values().all(|qp| qp.spec.domain != domain),
            "a queue pair outlives its domain"
        );
        net.domains.remove(&domain.0).expect("the domain is destroyed twice");
    }

    fn register(&mut self, what: Registration<Bytes>) -> Result<Registered, Error> {
        let net = &mut *self.net.borrow_mut();
        assert!(
            what.len > 0
                && what.addr % 4096 == what.offset % 4096
                && net.domains.contains_key(&what.domain.0)
        );
        let locked = net.registered_bytes(net.seats[self.seat].machine);
        if net.memlock.is_some_and(|limit| locked + what.len > limit) {
            return Err(Error::new(ErrorCode::NoResources, "the memlock limit is reached"));
        }
        let id = net.next_id();
        net.regions.insert(id, (self.seat, what));
        Ok(Registered { id: RegionId(id), key: id })
    }

    fn deregister(&mut self, region: RegionId) {
        self.net.borrow_mut().regions.remove(&region.0).expect("the region is deregistered twice");
    }

    fn begin_register(&mut self, token: u64, what: Registration<Bytes>) {
        let result = self.register(what);
        self.net.borrow_mut().seats[self.seat].slow.push_back(Event::Registered { token, result });
    }

    fn begin_deregister(&mut self, token: u64, region: RegionId) {
        self.deregister(region);
        self.net.borrow_mut().seats[self.seat].slow.push_back(Event::Deregistered { token });
    }

    fn create_srq(&mut self, _: DomainId, _: u32) -> Result<SrqId, Error> {
        let net = &mut *self.net.borrow_mut();
        let id = net.next_id();
        net.srqs.insert(id, (self.seat, Default::default()));
        Ok(SrqId(id))
    }

    fn destroy_srq(&mut self, srq: SrqId) {
        let net = &mut *self.net.borrow_mut();
        assert!(net.qps.values().all(|qp| qp.spec.receives != Receives::Shared(srq)));
        net.srqs.remove(&srq.0).expect("the shared queue is destroyed twice");
    }

    fn post_srq(&mut self, srq: SrqId, id: u64, sges: &[Sge]) -> Result<(), Error> {
        self.net.borrow_mut().srqs.get_mut(&srq.0).unwrap().1.push_back((id, sges.to_vec()));
        Ok(())
    }

    fn create_qp(&mut self, spec: &QpSpec) -> Result<(QpId, u32), Error> {
        let net = &mut *self.net.borrow_mut();
        let qpn = net.next_id();
        net.qps.insert(qpn, Qp::new(self.seat, *spec));
        Ok((QpId(qpn), qpn))
    }

    fn connect_qp(&mut self, qp: QpId, path: &Path) -> Result<(), PathError> {
        if self.net.borrow().paths_fail {
            return Err(PathError { phase: Phase::MovingToRtr, cause: "no route".into() });
        }
        self.net.borrow_mut().changed = true;
        self.with_qp(qp, |qp| assert!(qp.path.replace(path.clone()).is_none(), "connected twice"));
        Ok(())
    }

    fn post(&mut self, qp: QpId, work: &Work<'_>) {
        let (inline, sges) = match work.payload {
            Payload::Inline(bytes) => (bytes.to_vec(), Vec::new()),
            Payload::Sges(sges) => (Vec::new(), sges.to_vec()),
        };
        assert!(inline.len() <= 256 && sges.len() <= MAX_SGES);
        let machine = self.net.borrow().seats[self.seat].machine;
        if let Some(journal) = &mut self.net.borrow_mut().journal {
            journal.push(Logged { machine, op: work.op, inline: inline.clone() });
        }
        self.with_qp(qp, |qp| {
            qp.outstanding += 1;
            assert!(qp.path.is_some(), "posted before it is connected");
            assert!(qp.stopped || qp.outstanding <= qp.spec.send_depth, "the send queue overflows");
            qp.queue.push_back(Posted {
                op: work.op,
                inline,
                sges,
                solicited: work.solicited,
                lazy: work.lazy,
            });
        });
    }

    fn post_receive(&mut self, qp: QpId, id: u64, sges: &[Sge]) {
        assert!(sges.len() <= MAX_SGES);
        self.with_qp(qp, |qp| {
            qp.receives.push_back((id, sges.to_vec()));
            assert!(matches!(qp.spec.receives, Receives::Own(depth) if qp.receives.len() <= depth as usize));
        });
    }

    fn stop_qp(&mut self, qp: QpId) {
        self.with_qp(qp, |qp| qp.stopping = true);
        self.net.borrow_mut().changed = true;
    }

    fn destroy_qp(&mut self, qp: QpId) {
        let net = &mut *self.net.borrow_mut();
        net.changed = true;
        let token = net.qps.remove(&qp.0).expect("the queue pair is destroyed twice").spec.token;
        net.seats[self.seat].events.retain(|event| match *event {
            Event::Done { qp, .. }
            | Event::AtomicDone { qp, .. }
            | Event::Received { qp, .. }
            | Event::Immediate { qp, .. }
            | Event::Stopped { qp, .. } => qp != token,
            _ => true,
        });
    }

    fn registers_cheaply(&self) -> bool {
        let net = self.net.borrow();
        !net.registers_slowly && net.memlock.is_none()
    }

    fn progress(&mut self, qp: QpId) -> u64 {
        self.net.borrow_mut().progress(qp.0)
    }

    fn qp_cost(&self, _: QpId, _: &Path) -> QpCost {
        QpCost { descriptors: 1, mappings: 1, adapter_queues: 1, memory: 4096 }
    }

    fn flush(&mut self) {}

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        events.append(&mut self.net.borrow_mut().seats[self.seat].events);
        !events.is_empty()
    }
}
