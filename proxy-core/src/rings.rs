//! The memory that the peer's daemon writes into on one connection.
//!
//! One registration holds, in this order: the WC ring, the mailbox, and where proxy-in serves the
//! connection, the WR ring and the eager buffer. Only the rings are advertised; our own peers find
//! the other two behind them.

use mcm_proto::RingInfo;
use mcm_proto::ring::{WC_STRIDE, WR_HEADER, WR_STRIDE, WcEntry, WrEntry};
use mix_proto::model::{Access, Error, Remote};
use zerocopy::{FromZeros, IntoBytes};

use crate::budget::{Budget, Receipt, Resource};
use crate::env::{Env, PeerWindow, Platform};
use crate::fabric::{DomainId, Fabric, Sge};
use crate::memory::Memory;

/// Bytes of the mailbox; see [`crate::mailbox`].
pub const MAILBOX_LEN: u64 = 4096;
/// The slots that a connection gets once the daemon's memory is in demand.
const LEAN_SLOTS: u32 = 64;

/// The end of a ring, where the next part begins.
pub fn behind(ring: RingInfo) -> Remote {
    let len = (u64::from(ring.end) + 1) * u64::from(ring.stride);
    Remote { addr: ring.addr, key: ring.key }.plus(len)
}

/// Bytes of the eager buffer behind a WR ring with `end + 1` slots.
pub fn eager_len(end: u16) -> u32 {
    (u32::from(end) + 1) * 128
}

/// The peer can write all of it at any time, so each entry is copied out once.
pub struct Rings<M> {
    pub memory: M,
    window: PeerWindow,
    /// The number of slots less one.
    pub end: u16,
    pub has_wr: bool,
    pub has_eager: bool,
    _receipt: Receipt,
}

impl<M: Memory> Rings<M> {
    pub fn create<P: Platform<Memory = M>>(
        env: &mut Env<P>,
        budget: &Budget,
        domain: DomainId,
        has_wr: bool,
    ) -> Result<Self, Error> {
        let most = if budget.is_in_demand(Resource::Memory) { LEAN_SLOTS } else { 1 << 16 };
        let end = (env.settings.ring_slots.clamp(2, most).next_power_of_two() - 1) as u16;
        // Locked memory, where it is scarce, is better spent on more connections.
        let has_eager = has_wr && env.settings.staging_budget.is_none();
        let len = (u64::from(end) + 1) * u64::from(WC_STRIDE + if has_wr { WR_STRIDE } else { 0 })
            + MAILBOX_LEN
            + if has_eager { eager_len(end).into() } else { 0 };
        let _receipt = budget.take(Resource::Memory, len)?;
        let memory = env.fabric.allocate(len)?;
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        let window = env.open_window(domain, &memory, (0, len), access)?;
        Ok(Self { memory, window, end, has_wr, has_eager, _receipt })
    }

    pub fn destroy<F: Fabric + ?Sized>(self, fabric: &mut F) {
        fabric.deregister(self.window.id);
    }

    #[inline]
    pub fn mailbox_offset(&self) -> u64 {
        (u64::from(self.end) + 1) * u64::from(WC_STRIDE)
    }

    #[inline]
    fn wr_offset(&self, slot: u64) -> u64 {
        self.mailbox_offset() + MAILBOX_LEN + slot * u64::from(WR_STRIDE)
    }

    pub fn sge(&self, offset: u64, len: u32) -> Sge {
        Sge { region: self.window.id, len, offset }
    }

    pub fn wc_info(&self) -> RingInfo {
        let Remote { addr, key } = self.window.remote;
        RingInfo { addr, key, stride: WC_STRIDE, end: self.end }
    }

    pub fn wr_info(&self) -> Option<RingInfo> {
        let addr = self.window.remote.addr + self.wr_offset(0);
        self.has_wr.then(|| RingInfo { addr, stride: WR_STRIDE, ..self.wc_info() })
    }

    /// The entry in `slot`, without its inline data.
    #[inline]
    pub fn wr(&self, slot: u16) -> WrEntry {
        let mut entry = WrEntry::new_zeroed();
        self.memory.read(self.wr_offset(slot.into()), &mut entry.as_mut_bytes()[..WR_HEADER]);
        entry
    }

    /// Where that data is in `memory`.
    #[inline]
    pub fn inline_offset(&self, slot: u16) -> u64 {
        self.wr_offset(slot.into()) + WR_HEADER as u64
    }

    /// Where the `len` bytes from `offset` of the eager buffer are in `memory`, if it has them.
    #[inline]
    pub fn eager_offset(&self, offset: u64, len: u32) -> Option<u64> {
        let room = u64::from(eager_len(self.end)).checked_sub(offset)?;
        (self.has_eager && u64::from(len) <= room)
            .then(|| self.wr_offset(u64::from(self.end) + 1) + offset)
    }

    #[inline]
    pub fn wc(&self, slot: u16) -> WcEntry {
        let mut entry = WcEntry::new_zeroed();
        self.memory.read(u64::from(slot) * u64::from(WC_STRIDE), entry.as_mut_bytes());
        entry
    }
}
