//! The two sides of a random connection, and how they find each other.

use fastrand::Rng;
use mcm_proto::Dialect;
use mix_proto::model::{QpAttributes, QpState, Request};

use super::side::{Side, State};
use crate::endpoint::Client;
use crate::link::Submission;
use crate::memory::Bytes;
use crate::random::cluster::{DIRECT, STAGED};
use crate::world::{World, address_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The first side connects to the second.
    Listener { dialect: Dialect, service: u16, listener: u32 },
    /// Each names the other's number.
    Numbers { by_gid: bool },
}

pub struct Pair {
    pub sides: [Side; 2],
    pub way: Way,
    /// A fault has touched it, so it may fail.
    pub disturbed: bool,
}

impl Pair {
    /// With `original`, the daemons take each other for uDAPL's.
    pub fn new(
        rng: &mut Rng,
        world: &mut World,
        clients: [Client; 2],
        service: u16,
        original: bool,
    ) -> Self {
        let both = |kind| clients.iter().all(|client| client.kind == kind);
        let way = if both(STAGED) && !original && rng.u8(..4) > 0 {
            Way::Numbers { by_gid: rng.bool() }
        } else {
            let dialect = if both(DIRECT) && clients[0].tenant.is_empty() && rng.bool() {
                Dialect::Ucm
            } else {
                Dialect::Mcm
            };
            Way::Listener { dialect, service, listener: clients[1].listen(world, dialect, service) }
        };
        let extended = !original && !matches!(way, Way::Listener { dialect: Dialect::Ucm, .. });
        let sides = clients.map(|client| Side::new(world, client, extended));
        Self { sides, way, disturbed: false }
    }

    pub fn is_by_number(&self) -> bool {
        matches!(self.way, Way::Numbers { .. })
    }

    /// Whether side `which` is a listener's, and the RTU has not reached its daemon.
    pub fn awaits_rtu(&self, which: usize, world: &World) -> bool {
        matches!(self.way, Way::Listener { service, .. } if which == 1 && !world.rtus.contains(&service))
    }

    /// The request that moves side `which` to `state`.
    pub fn modify(&self, which: usize, state: QpState) -> Request<Bytes> {
        let peer = &self.sides[1 - which];
        let by_gid = self.way == Way::Numbers { by_gid: true };
        let peer = address_of(peer.client.daemon, peer.number, by_gid);
        let attributes = QpAttributes { peer, ..QpAttributes::default() };
        Request::ModifyQp { qp: self.sides[which].qp, state, attributes }
    }

    /// The request with which side `which` leaves.
    pub fn leave(&mut self, which: usize, abrupt: bool, world: &World) -> Request<Bytes> {
        let side = &mut self.sides[which];
        (side.state, side.abrupt) = (State::Leaving, side.abrupt || abrupt);
        // The daemon takes what was posted before it takes this.
        side.accepted.get_or_insert(side.last_id);
        self.note_accepted(world);
        match self.way {
            Way::Listener { .. } => Request::Disconnect { qp: self.sides[which].qp, abrupt },
            Way::Numbers { .. } => self.modify(which, QpState::Error),
        }
    }

    pub fn disturb(&mut self, world: &World) {
        self.disturbed = true;
        self.note_accepted(world);
    }

    /// The end may begin from now on, so what a daemon has not taken yet may come too late.
    fn note_accepted(&mut self, world: &World) {
        for side in &mut self.sides {
            let channel = world.channel(side.client.id);
            let untaken = channel.work.iter().find_map(|submission| match submission {
                Submission::Post(qp, work) if *qp == side.qp => Some(work.id),
                _ => None,
            });
            side.accepted.get_or_insert(untaken.map_or(side.last_id, |id| id - 1));
        }
    }
}
