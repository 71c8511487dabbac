//! A fabric queue pair, and who owns each request that is outstanding on it.

use std::collections::VecDeque;

use mix_proto::model::Error;

use crate::Fabric;
use crate::fabric::{QpId, QpSpec, Work};

/// Which of a connection's two queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// QP1.
    Rx,
    /// QP2.
    Tx,
}

/// Names a fabric queue pair in events.
#[derive(Clone, Copy, Debug)]
pub struct WireToken {
    pub slot: usize,
    pub qp: u32,
    pub role: Role,
}

impl WireToken {
    pub fn pack(self) -> u64 {
        (self.slot as u64) << 33 | (self.role as u64) << 32 | u64::from(self.qp)
    }

    #[inline]
    pub fn unpack(token: u64) -> Self {
        let role = if token >> 32 & 1 == 0 { Role::Rx } else { Role::Tx };
        Self { slot: (token >> 33) as usize, qp: token as u32, role }
    }
}

/// Who posted a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Poster {
    /// Proxy-out, and its completion is the delivery.
    Direct,
    /// Proxy-out, and the peer's WC entry is the delivery.
    Ring,
    ProxyIn,
}

pub struct Wire {
    pub id: QpId,
    pub qpn: u32,
    pub stopped: bool,
    depth: u32,
    outstanding: u32,
    runs: VecDeque<(Poster, u32)>,
}

impl Wire {
    pub fn create<F: Fabric + ?Sized>(fabric: &mut F, spec: &QpSpec) -> Result<Self, Error> {
        let (id, qpn) = fabric.create_qp(spec)?;
        let depth = spec.send_depth;
        Ok(Self { id, qpn, stopped: false, depth, outstanding: 0, runs: VecDeque::new() })
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.outstanding < self.depth && !self.stopped
    }

    pub fn outstanding(&self) -> u32 {
        self.outstanding
    }

    #[inline]
    pub fn post<F: Fabric + ?Sized>(&mut self, fabric: &mut F, poster: Poster, work: &Work) {
        self.outstanding += 1;
        match self.runs.back_mut() {
            Some((last, count)) if *last == poster => *count += 1,
            _ => self.runs.push_back((poster, 1)),
        }
        fabric.post(self.id, work);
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
