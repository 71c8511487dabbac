//! A queue pair of the fabric, and who owns each request that is outstanding on it.

use std::collections::VecDeque;

use mcm_proto::Phase;
use mix_proto::model::Error;

use crate::budget::{Budget, Receipt, Resource};
use crate::env::ObjectId;
use crate::fabric::{Fabric, Path, PathError, QpId, QpSpec, Work};

/// Which of a connection's fabric queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// QP1.
    Rx,
    /// QP2.
    Tx,
    /// See [`crate::bypass`].
    Bypass,
}

/// Names a fabric queue pair in events.
#[derive(Clone, Copy, Debug)]
pub struct QpToken {
    pub object: ObjectId,
    pub role: Role,
}

impl QpToken {
    pub fn pack(self) -> u64 {
        (self.object.slot as u64) << 34 | (self.role as u64) << 32 | u64::from(self.object.handle)
    }

    #[inline]
    pub fn unpack(token: u64) -> Self {
        let role = match token >> 32 & 3 {
            0 => Role::Rx,
            1 => Role::Tx,
            _ => Role::Bypass,
        };
        Self { object: ObjectId { slot: (token >> 34) as usize, handle: token as u32 }, role }
    }
}

/// Who posted a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Poster {
    /// Proxy-out, and its completion is the delivery.
    Direct,
    /// Proxy-out, and something later is the delivery: the peer's WC entry, or another request.
    Prelude,
    /// Proxy-out, to read how many receives the peer has.
    CreditQuery,
    /// Proxy-out, to reserve a receive of a shared queue.
    Reservation,
    /// Proxy-out, with the send for that receive. Its completion is the delivery.
    Bypass,
    ProxyIn,
}

pub struct FabricQp {
    pub id: QpId,
    pub qpn: u32,
    pub stopped: bool,
    depth: u32,
    outstanding: u32,
    /// The outstanding requests, oldest first, as runs of one poster.
    runs: VecDeque<(Poster, u32)>,
    receipts: Vec<Receipt>,
}

impl FabricQp {
    pub fn create<F: Fabric + ?Sized>(fabric: &mut F, spec: &QpSpec) -> Result<Self, Error> {
        let (id, qpn) = fabric.create_qp(spec)?;
        let (runs, receipts) = Default::default();
        Ok(Self { id, qpn, stopped: false, depth: spec.send_depth, outstanding: 0, runs, receipts })
    }

    /// Charges `budget` with what the path will hold, so that we refuse before the kernel does,
    /// and connects.
    pub fn connect<F: Fabric + ?Sized>(
        &mut self,
        fabric: &mut F,
        budget: &Budget,
        path: &Path,
    ) -> Result<(), PathError> {
        let cost = fabric.qp_cost(self.id, path);
        for (resource, amount) in [
            (Resource::Descriptors, cost.descriptors),
            (Resource::Mappings, cost.mappings),
            (Resource::AdapterQueues, cost.adapter_queues),
            (Resource::Memory, cost.memory),
        ] {
            if amount > 0 {
                let refused =
                    |error: Error| PathError { phase: Phase::MovingToRtr, cause: error.message };
                self.receipts.push(budget.take(resource, amount).map_err(refused)?);
            }
        }
        fabric.connect_qp(self.id, path)
    }

    /// Whether `count` more requests may be posted.
    #[inline]
    pub fn has_room(&self, count: u32) -> bool {
        self.outstanding + count <= self.depth && !self.stopped
    }

    pub fn outstanding(&self) -> u32 {
        self.outstanding
    }

    #[inline]
    pub fn post<F: Fabric + ?Sized>(&mut self, fabric: &mut F, poster: Poster, work: &Work) {
        self.count(poster);
        fabric.post(self.id, work);
    }

    /// The same for an answer of proxy-in's that the client's reply is likely to follow.
    #[inline]
    pub fn post_answer<F: Fabric + ?Sized>(&mut self, fabric: &mut F, work: &Work) {
        self.count(Poster::ProxyIn);
        fabric.post_answer(self.id, work);
    }

    #[inline]
    fn count(&mut self, poster: Poster) {
        self.outstanding += 1;
        match self.runs.back_mut() {
            Some((last, count)) if *last == poster => *count += 1,
            _ => self.runs.push_back((poster, 1)),
        }
    }

    /// Who posted the oldest outstanding request.
    pub fn oldest(&self) -> Option<Poster> {
        self.runs.front().map(|(poster, _)| *poster)
    }

    /// Retires the oldest `count` requests, and says whose they were.
    #[inline]
    pub fn done(&mut self, mut count: u32, mut tell: impl FnMut(Poster, u32)) {
        while let Some((poster, run)) = self.runs.front_mut().filter(|_| count > 0) {
            let taken = count.min(*run);
            tell(*poster, taken);
            (*run, count, self.outstanding) =
                (*run - taken, count - taken, self.outstanding - taken);
            if *run == 0 {
                self.runs.pop_front();
            }
        }
    }
}
