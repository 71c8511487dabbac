//! Shares bandwidth between tenants, however many connections each has.
//!
//! The fabric shares by connection. So a tenant that has moved more than another busy one is
//! narrowed, over all its clients and workers, to less in flight than a single connection can have.
//! It is never stopped: a rival on a slow link cannot drag it down to that link's speed. Its
//! connections take turns at what room it has.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How far a tenant may get ahead of a busy rival before it is narrowed.
const LEAD: u64 = 4 << 20;
/// What it may then have in flight.
const NARROW: u64 = 512 << 10;
/// A tenant with nothing in flight is a rival for this long after it last had.
const BUSY: Duration = Duration::from_millis(50);
/// An engine may be stuck for good. One that has been silent for a whole epoch stops counting, so
/// that it neither narrows other tenants nor fills the room of its own.
const EPOCH: Duration = Duration::from_millis(250);

/// What one engine holds of its tenant's share.
#[derive(Debug, Default)]
pub struct Claim {
    bytes: u64,
    /// When `bytes` last changed.
    epoch: u64,
    /// Its place in the line, if it was refused.
    ticket: Option<u64>,
}

impl Claim {
    /// What was admitted and has not finished.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

#[derive(Debug)]
struct Waiter {
    ticket: u64,
    bytes: u64,
    /// When it last asked.
    epoch: u64,
}

#[derive(Debug, Default)]
struct Tenant {
    name: String,
    clients: u32,
    served: u64,
    /// The bytes of the claims of this epoch, and of the one before.
    in_flight: [u64; 2],
    active_at: Option<Instant>,
    /// In the order of their tickets.
    line: VecDeque<Waiter>,
    tickets: u64,
}

impl Tenant {
    fn is_busy(&self, now: Instant) -> bool {
        self.in_flight != [0; 2] || self.active_at.is_some_and(|at| now < at + BUSY)
    }

    /// Makes `claim` one of this `epoch`, for `bytes`.
    fn restate(&mut self, claim: &mut Claim, epoch: u64, bytes: u64) {
        if let Some(counted) = self.in_flight.get_mut((epoch - claim.epoch) as usize) {
            *counted -= claim.bytes;
        }
        (claim.bytes, claim.epoch) = (bytes, epoch);
        self.in_flight[0] += bytes;
    }

    fn place_of(&self, claim: &Claim) -> Option<usize> {
        let ticket = claim.ticket?;
        self.line.binary_search_by_key(&ticket, |waiter| waiter.ticket).ok()
    }

    /// Whether some of `room` is left once all who wait ahead of `claim` have had theirs.
    fn has_turn(&self, claim: &Claim, mut room: u64) -> bool {
        let mut ahead = self.line.iter().take_while(|waiter| Some(waiter.ticket) != claim.ticket);
        room > 0
            && ahead.all(|waiter| {
                room = room.saturating_sub(waiter.bytes);
                room > 0
            })
    }

    fn wait_in_line(&mut self, claim: &mut Claim, epoch: u64, bytes: u64) {
        if let Some(place) = self.place_of(claim) {
            self.line[place].epoch = epoch;
        } else {
            self.tickets += 1;
            claim.ticket = Some(self.tickets);
            self.line.push_back(Waiter { ticket: self.tickets, bytes, epoch });
        }
    }

    fn leave_line(&mut self, claim: &mut Claim) {
        if let Some(place) = self.place_of(claim) {
            self.line.remove(place);
        }
        claim.ticket = None;
    }
}

#[derive(Debug, Default)]
struct Ledger {
    tenants: Vec<Tenant>,
    epoch: u64,
    epoch_ends: Option<Instant>,
}

impl Ledger {
    /// Moves on by one epoch at most, so that a pause of the whole daemon makes nobody look stuck.
    fn advance(&mut self, now: Instant) -> u64 {
        if self.epoch_ends.is_none_or(|end| end <= now) {
            for tenant in &mut self.tenants {
                tenant.in_flight = [0, tenant.in_flight[0]];
                tenant.line.retain(|waiter| waiter.epoch == self.epoch);
            }
            (self.epoch, self.epoch_ends) = (self.epoch + 1, Some(now + EPOCH));
        }
        self.epoch
    }
}

#[derive(Debug, Default)]
pub struct FairShare {
    ledger: Mutex<Ledger>,
    /// Tenants that have clients.
    present: AtomicUsize,
}

/// A tenant's place in a [`FairShare`].
#[derive(Clone, Copy, Debug)]
pub struct TenantId(usize);

impl FairShare {
    /// Counts a client in.
    pub fn join(&self, name: &str) -> TenantId {
        let tenants = &mut self.ledger.lock().tenants;
        let index = tenants.iter().position(|tenant| tenant.name == name).unwrap_or_else(|| {
            tenants.push(Tenant { name: name.into(), ..Tenant::default() });
            tenants.len() - 1
        });
        tenants[index].clients += 1;
        self.present.fetch_add(usize::from(tenants[index].clients == 1), Ordering::Relaxed);
        TenantId(index)
    }

    pub fn leave(&self, TenantId(index): TenantId) {
        let tenant = &mut self.ledger.lock().tenants[index];
        tenant.clients -= 1;
        self.present.fetch_sub(usize::from(tenant.clients == 0), Ordering::Relaxed);
    }

    /// Whether there is anybody to share with.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.present.load(Ordering::Relaxed) > 1
    }

    /// Adds `bytes` to `claim`, or says no. It then has a place in line for as long as it asks again.
    pub fn admit(&self, id: TenantId, claim: &mut Claim, now: Instant, bytes: u64) -> bool {
        let ledger = &mut *self.ledger.lock();
        let epoch = ledger.advance(now);
        let others = ledger.tenants.iter().enumerate().filter(|(index, _)| *index != id.0);
        let rivals = others.filter(|(_, tenant)| tenant.is_busy(now)).map(|(_, t)| t.served);
        let (least, most) = rivals.fold((u64::MAX, 0), |(lo, hi), n| (lo.min(n), hi.max(n)));
        let tenant = &mut ledger.tenants[id.0];
        // Time spent idle, or on a slow link, earns nothing to spend later.
        tenant.served = tenant.served.max(most.saturating_sub(4 * LEAD));
        let earned = least.saturating_add(LEAD).saturating_sub(tenant.served);
        let in_flight = claim.bytes.max(tenant.in_flight.iter().sum());
        let room = earned.max(NARROW.saturating_sub(in_flight));
        if least < u64::MAX && !tenant.has_turn(claim, room) {
            // One that is over the narrow limit by itself would only hold up the line.
            if claim.bytes < NARROW || earned > 0 {
                tenant.wait_in_line(claim, epoch, bytes);
            } else {
                tenant.leave_line(claim);
            }
            return false;
        }
        tenant.leave_line(claim);
        tenant.restate(claim, epoch, claim.bytes + bytes);
        (tenant.served, tenant.active_at) = (tenant.served + bytes, Some(now));
        true
    }

    /// Takes `bytes` off `claim`.
    pub fn finished(&self, id: TenantId, claim: &mut Claim, now: Instant, bytes: u64) {
        let ledger = &mut *self.ledger.lock();
        let epoch = ledger.advance(now);
        let tenant = &mut ledger.tenants[id.0];
        tenant.restate(claim, epoch, claim.bytes - bytes);
        tenant.active_at = Some(now);
    }

    /// Its engine is gone.
    pub fn give_up(&self, id: TenantId, mut claim: Claim) {
        if claim.bytes > 0 || claim.ticket.is_some() {
            let Ledger { tenants, epoch, .. } = &mut *self.ledger.lock();
            tenants[id.0].restate(&mut claim, *epoch, 0);
            tenants[id.0].leave_line(&mut claim);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FRAGMENT: u64 = 128 << 10;
    const STEPS: u64 = 10_000;

    /// A connection that would keep 32 fragments in flight, and can move one every `gap` steps.
    struct Flow {
        tenant: &'static str,
        gap: u64,
    }

    /// The fragments that each has moved through one queue, which moves one in each `step`.
    fn compete(flows: &[Flow], step: Duration) -> Vec<u64> {
        let (share, start) = (FairShare::default(), Instant::now());
        let mut ends: Vec<_> =
            flows.iter().map(|flow| (share.join(flow.tenant), Claim::default())).collect();
        let (mut moved, mut queue) = (vec![0; flows.len()], VecDeque::new());
        for number in 0..STEPS {
            let now = start + step * number as u32;
            for (at, (id, claim)) in ends.iter_mut().enumerate() {
                while claim.bytes < 32 * FRAGMENT && share.admit(*id, claim, now, FRAGMENT) {
                    queue.push_back(at);
                }
            }
            let next = queue.iter().position(|&at| moved[at] < number / flows[at].gap);
            if let Some(at) = next.and_then(|place| queue.remove(place)) {
                let (id, claim) = &mut ends[at];
                share.finished(*id, claim, now, FRAGMENT);
                moved[at] += 1;
            }
        }
        moved
    }

    fn one_beside_64(gap: u64) -> Vec<Flow> {
        let many = (0..64).map(|_| Flow { tenant: "many", gap: 1 });
        [Flow { tenant: "one", gap }].into_iter().chain(many).collect()
    }

    #[test]
    fn many_connections_get_no_more_than_one_and_take_turns() {
        for step in [40, 2000].map(Duration::from_micros) {
            let moved = compete(&one_beside_64(1), step);
            assert!(moved[0].abs_diff(STEPS / 2) < STEPS / 20, "{step:?}: {moved:?}");
            assert!(
                moved[1..].iter().all(|each| *each > STEPS / 2 / 64 / 2),
                "{step:?}: {moved:?}"
            );
        }
    }

    #[test]
    fn a_slow_rival_leaves_the_rest_to_the_other() {
        let moved = compete(&one_beside_64(25), Duration::from_micros(40));
        assert!(moved[0] >= STEPS / 25 - 1 && moved.iter().sum::<u64>() >= STEPS - 1, "{moved:?}");
    }

    #[test]
    fn a_stuck_connection_holds_up_its_tenant_only_at_first() {
        let flows = [("one", 25), ("two", u64::MAX), ("two", 1)];
        let flows = flows.map(|(tenant, gap)| Flow { tenant, gap });
        let moved = compete(&flows, Duration::from_millis(1));
        assert!(moved[2] > STEPS * 8 / 10, "{moved:?}");
    }
}
