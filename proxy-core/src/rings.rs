//! The memory of our own WR and WC rings on one connection.

use mcm_proto::RingInfo;
use mcm_proto::ring::{WC_STRIDE, WR_STRIDE, WcEntry, WrEntry};
use mix_proto::model::{Access, Error};
use zerocopy::{FromZeros, IntoBytes};

use crate::fabric::{DomainId, Registered, Registration};
use crate::{Fabric, Memory};

/// What peers call the first byte.
const BASE: u64 = 1 << 45;

/// The WC ring, followed by the WR ring if there is one. The peer can write both at any time, so
/// each entry is copied out once.
pub struct Rings<M> {
    memory: M,
    registered: Registered,
    /// The number of slots less one.
    pub end: u16,
    has_wr: bool,
}

impl<M: Memory> Rings<M> {
    pub fn create<F: Fabric<Memory = M> + ?Sized>(
        fabric: &mut F,
        domain: DomainId,
        slots: u32,
        has_wr: bool,
    ) -> Result<Self, Error> {
        let slots = slots.clamp(2, 1 << 16).next_power_of_two();
        let len = u64::from(slots) * u64::from(WC_STRIDE + if has_wr { WR_STRIDE } else { 0 });
        let memory = fabric.allocate(len)?;
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let what =
            Registration { domain, memory: memory.clone(), offset: 0, len, addr: BASE, access };
        Ok(Self { memory, registered: fabric.register(what)?, end: (slots - 1) as u16, has_wr })
    }

    pub fn destroy<F: Fabric + ?Sized>(self, fabric: &mut F) {
        fabric.deregister(self.registered.id);
    }

    fn wr_offset(&self) -> u64 {
        (u64::from(self.end) + 1) * u64::from(WC_STRIDE)
    }

    pub fn wc_info(&self) -> RingInfo {
        RingInfo { addr: BASE, key: self.registered.key, stride: WC_STRIDE, end: self.end }
    }

    pub fn wr_info(&self) -> Option<RingInfo> {
        let addr = BASE + self.wr_offset();
        self.has_wr.then(|| RingInfo { addr, stride: WR_STRIDE, ..self.wc_info() })
    }

    #[inline]
    pub fn wr(&self, slot: u16) -> WrEntry {
        let mut entry = WrEntry::new_zeroed();
        let offset = self.wr_offset() + u64::from(slot) * u64::from(WR_STRIDE);
        self.memory.read(offset, entry.as_mut_bytes());
        entry
    }

    #[inline]
    pub fn wc(&self, slot: u16) -> WcEntry {
        let mut entry = WcEntry::new_zeroed();
        self.memory.read(u64::from(slot) * u64::from(WC_STRIDE), entry.as_mut_bytes());
        entry
    }
}
