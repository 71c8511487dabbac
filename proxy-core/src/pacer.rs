//! Keeps one engine within its client's rates and its tenant's share.

use std::time::{Duration, Instant};

use crate::context::Context;
use crate::env::Platform;
use crate::fair_share::Claim;
use crate::traffic::{Blocked, Stall};

/// Smaller fragments never wait for another tenant.
const BULK: u64 = 8 << 10;
/// What one engine may have in flight beside another tenant. What the fabric has been given cannot
/// be taken back, so this bounds how long a tenant that becomes busy waits for its share.
const WINDOW: u64 = 8 << 20;
const RETRY: Duration = Duration::from_millis(1);

/// An engine pays first and then waits its turn, so those that share a rate are served in the order
/// in which they asked.
#[derive(Debug, Default)]
pub struct Pacer {
    /// Bytes and requests that are paid for and not used.
    credit: (u64, u64),
    /// When that credit may be used.
    due: Option<Instant>,
    /// Bytes that the tenant's share has admitted and that are not used yet.
    admitted: u64,
    /// Those, and the ones in flight.
    claim: Claim,
}

impl Pacer {
    /// Lets a fragment of the client's own go. It is the `first` of its request, or not.
    #[inline]
    pub fn admit_outbound<P: Platform>(
        &mut self,
        cx: &Context<P>,
        bytes: u32,
        first: bool,
    ) -> Result<(), Blocked> {
        if cx.client.paced {
            self.pay(cx, bytes.into(), first.into())?;
            self.take_turn(cx, bytes.into())?;
        }
        Ok(())
    }

    /// Lets a fragment of a peer's go. What it reads `from_client` counts as the client's.
    #[inline]
    pub fn admit_inbound<P: Platform>(
        &mut self,
        cx: &Context<P>,
        bytes: u32,
        from_client: bool,
    ) -> Result<(), Blocked> {
        if cx.client.paced {
            self.pay(cx, if from_client { bytes.into() } else { 0 }, 0)?;
            self.take_turn(cx, bytes.into())?;
        }
        Ok(())
    }

    fn pay<P: Platform>(
        &mut self,
        cx: &Context<P>,
        bytes: u64,
        requests: u64,
    ) -> Result<(), Blocked> {
        let owed = (bytes.saturating_sub(self.credit.0), requests.saturating_sub(self.credit.1));
        if owed != (0, 0) {
            self.due = cx.client.identity.budget.spend(cx.env.now, owed.0, owed.1);
            self.credit = (self.credit.0 + owed.0, self.credit.1 + owed.1);
        }
        if self.is_waiting(cx.env.now) {
            Err(Blocked::Stalled(Stall::Rate, self.due))
        } else {
            Ok(())
        }
    }

    fn take_turn<P: Platform>(&mut self, cx: &Context<P>, bytes: u64) -> Result<(), Blocked> {
        let (share, more) = (&cx.env.shared.fair_share, bytes.saturating_sub(self.admitted));
        if bytes > BULK && more > 0 && share.is_shared() {
            if self.claim.bytes() - self.admitted >= WINDOW {
                return Err(Blocked::Busy);
            }
            if !share.admit(cx.client.tenant, &mut self.claim, cx.env.now, more) {
                return Err(Blocked::Stalled(Stall::TenantShare, Some(cx.env.now + RETRY)));
            }
            self.admitted = bytes;
        }
        Ok(())
    }

    /// The fragment has been made, perhaps shorter than was asked for.
    #[inline]
    pub fn used(&mut self, bytes: u32) {
        self.credit = (self.credit.0.saturating_sub(bytes.into()), 0);
        self.admitted = self.admitted.saturating_sub(bytes.into());
    }

    /// A fragment has retired.
    #[inline]
    pub fn finished<P: Platform>(&mut self, cx: &Context<P>, bytes: u32) {
        let bytes = (self.claim.bytes() - self.admitted).min(bytes.into());
        if bytes > 0 {
            cx.env.shared.fair_share.finished(cx.client.tenant, &mut self.claim, cx.env.now, bytes);
        }
    }

    /// Its engine is gone.
    pub fn close<P: Platform>(self, cx: &Context<P>) {
        cx.env.shared.fair_share.give_up(cx.client.tenant, self.claim);
    }

    /// Whether it waits for a rate.
    pub fn is_waiting(&self, now: Instant) -> bool {
        self.due.is_some_and(|due| now < due)
    }
}
