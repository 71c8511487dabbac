//! A worker's registered memory, and which of it posted receives name.

use arrayvec::ArrayVec;
use mix_proto::model::{CompletionFlags, Status};
use proxy_core::fabric::{Event, MAX_SGES, RegionId, Registered, Sge};
use slab::Slab;

use crate::Mem;
use crate::fabric::verbs::sys::{self, Completion};

enum State {
    Registered(sys::Region),
    /// Its device has gone.
    Lost,
    /// Kept only for the receives that name it; see [`sys::Region::blank`].
    Deregistered {
        _blank: Option<Mem>,
    },
}

struct Entry {
    state: State,
    /// The opening of the device that it was made on.
    serial: u64,
    receives: u32,
}

/// A receive that the adapter holds. [`RegionTable::release`] or `complete` must get it back.
pub struct PostedReceive {
    id: u64,
    regions: ArrayVec<RegionId, MAX_SGES>,
}

/// The regions of one worker.
#[derive(Default)]
pub struct RegionTable(Slab<Entry>);

impl RegionTable {
    /// Adds one.
    pub fn insert(&mut self, region: sys::Region, serial: u64) -> Registered {
        let key = region.remote_key;
        let slot = self.0.insert(Entry { state: State::Registered(region), serial, receives: 0 });
        Registered { id: RegionId(slot as u32), key }
    }

    /// Whether posted receives name it.
    pub fn has_receives(&self, id: RegionId) -> bool {
        self.0[id.0 as usize].receives > 0
    }

    /// Takes one out, for the caller to drop.
    pub fn remove(&mut self, id: RegionId) -> Option<sys::Region> {
        let entry = &mut self.0[id.0 as usize];
        let region = match std::mem::replace(&mut entry.state, State::Lost) {
            State::Registered(region) => Some(region),
            State::Lost | State::Deregistered { .. } => None,
        };
        if entry.receives == 0 {
            self.0.remove(id.0 as usize);
        } else {
            entry.state = State::Deregistered { _blank: region.as_ref().map(sys::Region::blank) };
        }
        region
    }

    /// Deregisters all that was made on a device. The ids stay valid.
    pub fn lose(&mut self, serial: u64) {
        for (_, entry) in self.0.iter_mut().filter(|(_, entry)| entry.serial == serial) {
            if let State::Registered(_) = entry.state {
                entry.state = State::Lost;
            }
        }
    }

    /// A list for the adapter, if every region is registered.
    #[inline]
    pub fn translate(&self, sges: &[Sge]) -> Option<ArrayVec<sys::Sge, MAX_SGES>> {
        let translate = |sge: &Sge| match &self.0.get(sge.region.0 as usize)?.state {
            State::Registered(region) => Some(region.sge(sge.offset, sge.len)),
            State::Lost | State::Deregistered { .. } => None,
        };
        sges.iter().map(translate).collect()
    }

    /// Notes that a receive was posted, with a list that `translate` has accepted.
    #[inline]
    pub fn hold(&mut self, id: u64, sges: &[Sge]) -> PostedReceive {
        for sge in sges {
            self.0[sge.region.0 as usize].receives += 1;
        }
        PostedReceive { id, regions: sges.iter().map(|sge| sge.region).collect() }
    }

    /// Notes that the adapter is done with a receive, and says whether its memory was still there.
    #[inline]
    pub fn release(&mut self, receive: PostedReceive) -> bool {
        let mut intact = true;
        for region in receive.regions {
            let entry = &mut self.0[region.0 as usize];
            entry.receives -= 1;
            if let State::Deregistered { .. } = entry.state {
                intact = false;
                if entry.receives == 0 {
                    self.0.remove(region.0 as usize);
                }
            }
        }
        intact
    }

    /// Releases a receive that the queue pair with the token `qp` has used up, and reports it.
    #[inline]
    pub fn complete(
        &mut self,
        receive: PostedReceive,
        qp: u64,
        completion: &Completion,
        events: &mut Vec<Event>,
    ) -> Status {
        let (id, mut status) = (receive.id, completion.status());
        // A small send may seem to succeed, having been copied to the blank pages.
        if !self.release(receive) && !completion.is_write() && status != Status::FLUSHED {
            status = Status::LOCAL_PROTECTION;
        }
        let (mut len, mut immediate, mut flags) = (0, None, CompletionFlags::empty());
        if status.is_ok() {
            (len, immediate) = (completion.0.byte_len, completion.immediate());
            // A completion does not show this flag. A needless wake-up is harmless; a lost one is not.
            flags = CompletionFlags::SOLICITED;
            flags.set(CompletionFlags::IMMEDIATE, immediate.is_some() && !completion.is_write());
        }
        events.push(Event::Received { qp, id, status, len, immediate, flags });
        status
    }
}
