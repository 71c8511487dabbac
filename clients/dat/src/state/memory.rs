//! Protection zones and local memory regions. An LMR's context is the library's region.

use mix_client::Access;
use mix_client::raw::{Client, Segment};
use mix_proto::model::Segments;

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{LmrParam, LmrTriplet};
use crate::attributes::SEGMENTS;
use crate::error::{Code, Result};
use crate::handle::{Header, Pool};

pub struct Pz {
    pub domain: u32,
}

pub struct Memory {
    client: Client,
    pub pzs: Pool<Pz>,
    pub lmrs: Pool<LmrParam>,
}

impl Memory {
    pub fn new(pattern: &Header, client: Client) -> Self {
        Self {
            client,
            pzs: Pool::new(pattern, HANDLE_TYPE_PZ, INVALID_HANDLE_PZ),
            lmrs: Pool::new(pattern, HANDLE_TYPE_LMR, INVALID_HANDLE_LMR),
        }
    }

    /// Checks that `triplet` lies in a region of `pz` that has the `needed` rights.
    fn segment(&self, pz: Handle, triplet: &LmrTriplet, needed: Access) -> Result<Segment> {
        let (region, len) = (triplet.lmr_context, triplet.segment_length);
        let info = self.client.region_info(region).ok().filter(|info| info.access.contains(needed));
        let info = info.ok_or(Code::new(PRIVILEGES_VIOLATION, 0))?;
        if !self.pzs.get(pz).is_ok_and(|pz| pz.domain == info.domain) {
            return Err(Code::new(PROTECTION_VIOLATION, 0));
        }
        let offset = triplet.virtual_address.wrapping_sub(info.iova);
        match offset.checked_add(len.into()) {
            Some(end) if end <= info.len => Ok(Segment { region, len, offset }),
            _ => Err(Code::argument(3)),
        }
    }

    /// The same for a list, whose empty entries need no region.
    pub fn segments(&self, pz: Handle, list: &[LmrTriplet], needed: Access) -> Result<Segments> {
        let mut segments = Segments::new();
        for triplet in list.iter().filter(|triplet| triplet.segment_length > 0) {
            if segments.len() == SEGMENTS as usize {
                return Err(Code::argument(2));
            }
            segments.push(self.segment(pz, triplet, needed)?);
        }
        Ok(segments)
    }
}
