//! Shares bandwidth between tenants, however many connections each has.
//!
//! The fabric shares by connection. So a tenant that has moved more than another busy one is
//! narrowed, over all its clients and workers, to less in flight than a single connection can have.
//! It is never stopped: a rival on a slow link cannot drag it down to that link's speed.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How far a tenant may get ahead of a busy rival before it is narrowed.
const LEAD: u64 = 4 << 20;
/// What it may then have in flight.
const NARROW: u64 = 512 << 10;
/// A tenant that has moved nothing for this long is no rival.
const BUSY: Duration = Duration::from_millis(50);
/// What is in flight may be stuck for good, so one more fragment goes this often.
const TRICKLE: Duration = Duration::from_millis(5);

#[derive(Debug)]
struct Tenant {
    name: String,
    clients: u32,
    served: u64,
    in_flight: u64,
    admitted_at: Option<Instant>,
}

impl Tenant {
    fn admitted_within(&self, now: Instant, time: Duration) -> bool {
        self.admitted_at.is_some_and(|at| now < at + time)
    }
}

#[derive(Debug, Default)]
pub struct FairShare {
    tenants: Mutex<Vec<Tenant>>,
    /// Tenants that have clients.
    present: AtomicUsize,
}

/// A tenant's place in a [`FairShare`].
#[derive(Clone, Copy, Debug)]
pub struct TenantId(usize);

impl FairShare {
    /// Counts a client in.
    pub fn join(&self, name: &str) -> TenantId {
        let mut tenants = self.tenants.lock();
        let index = tenants.iter().position(|tenant| tenant.name == name).unwrap_or_else(|| {
            let name = name.into();
            tenants.push(Tenant { name, clients: 0, served: 0, in_flight: 0, admitted_at: None });
            tenants.len() - 1
        });
        tenants[index].clients += 1;
        self.present.fetch_add(usize::from(tenants[index].clients == 1), Ordering::Relaxed);
        TenantId(index)
    }

    pub fn leave(&self, TenantId(index): TenantId) {
        let tenant = &mut self.tenants.lock()[index];
        tenant.clients -= 1;
        self.present.fetch_sub(usize::from(tenant.clients == 0), Ordering::Relaxed);
    }

    /// Whether there is anybody to share with.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.present.load(Ordering::Relaxed) > 1
    }

    /// Lets `bytes` go, to be given back with [`Self::finished`], or says no.
    pub fn admit(&self, TenantId(index): TenantId, now: Instant, bytes: u64) -> bool {
        let mut tenants = self.tenants.lock();
        let rivals = tenants
            .iter()
            .enumerate()
            .filter(|(other, tenant)| *other != index && tenant.admitted_within(now, BUSY));
        let (least, most) =
            rivals.fold((u64::MAX, 0), |(lo, hi), (_, t)| (lo.min(t.served), hi.max(t.served)));
        let tenant = &mut tenants[index];
        // Time spent idle, or on a slow link, earns nothing to spend later.
        tenant.served = tenant.served.max(most.saturating_sub(4 * LEAD));
        let ahead = tenant.served > least.saturating_add(LEAD);
        if ahead && tenant.in_flight >= NARROW && tenant.admitted_within(now, TRICKLE) {
            return false;
        }
        tenant.served += bytes;
        tenant.in_flight += bytes;
        tenant.admitted_at = Some(now);
        true
    }

    pub fn finished(&self, TenantId(index): TenantId, bytes: u64) {
        self.tenants.lock()[index].in_flight -= bytes;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const FRAGMENT: u64 = 128 << 10;

    /// Fragments moved for each tenant through one queue, where `wanted` is how many each would
    /// keep in flight, and the second may add one only every `gap` steps.
    fn compete(wanted: [usize; 2], gap: u32) -> [u32; 2] {
        let share = FairShare::default();
        let ids = ["many", "one"].map(|name| share.join(name));
        let (mut queue, mut moved, start) = (VecDeque::new(), [0; 2], Instant::now());
        for step in 0..20_000 {
            let now = start + Duration::from_micros(40) * step;
            for which in [0, 1].into_iter().filter(|which| *which == 0 || step % gap == 0) {
                let room = queue.iter().filter(|queued| **queued == which).count() < wanted[which];
                for _ in 0..if which == 0 || gap == 1 { 2 } else { 1 } {
                    if room && share.admit(ids[which], now, FRAGMENT) {
                        queue.push_back(which);
                    }
                }
            }
            if let Some(which) = queue.pop_front() {
                share.finished(ids[which], FRAGMENT);
                moved[which] += 1;
            }
        }
        moved
    }

    #[test]
    fn many_connections_get_no_more_than_one() {
        let [many, one] = compete([64 * 32, 32], 1);
        assert!(many.abs_diff(one) < 400, "{many} and {one}");
    }

    #[test]
    fn a_slow_rival_leaves_the_rest_to_the_other() {
        let [many, one] = compete([64 * 32, 32], 25);
        assert!(one >= 795 && many + one == 20_000, "{many} and {one}");
    }
}
