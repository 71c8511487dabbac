//! Protection zones and local memory regions.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use mix_client::adopt::Adoption;
use mix_client::raw::{Registered, Segment, SharedPiece};
use mix_client::{Access, ErrorKind, Landing};
use mix_proto::model::Segments;

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{LmrParam, LmrTriplet, PzParam, RegionDescription};
use crate::argument::Out;
use crate::error::{Code, Result, freed, report};
use crate::ia::{Ia, State};

/// How long freeing a region waits for requests that use it. A program that suppressed their
/// completions cannot know when they end.
const FREE_PATIENCE: Duration = Duration::from_secs(2);

pub struct Pz {
    pub domain: u32,
}

pub struct Lmr {
    /// Its `lmr_context` is the library's region.
    param: LmrParam,
    access: Access,
    _adoption: Option<Adoption>,
}

fn access(privileges: u32) -> Access {
    let write = Access::LOCAL_WRITE;
    let rights = [
        (MEM_PRIV_LOCAL_WRITE_FLAG, write),
        (MEM_PRIV_REMOTE_READ_FLAG, Access::REMOTE_READ),
        // Programs expect remote write to include atomics.
        (MEM_PRIV_REMOTE_WRITE_FLAG, write | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC),
        (IB_MEM_PRIV_REMOTE_ATOMIC, write | Access::REMOTE_ATOMIC),
    ];
    rights.into_iter().filter(|(flag, _)| privileges & flag != 0).map(|(_, right)| right).collect()
}

impl State {
    /// Checks that `triplet` lies in a region of `pz` that has the `needed` rights.
    pub fn segment(&self, pz: Handle, triplet: &LmrTriplet, needed: Access) -> Result<Segment> {
        let (region, len) = (triplet.lmr_context, triplet.segment_length);
        let lmr = self.by_region.get(&region).and_then(|lmr| self.lmrs.get(*lmr).ok());
        let lmr = lmr.filter(|lmr| lmr.access.contains(needed));
        let param = &lmr.ok_or(Code::new(PRIVILEGES_VIOLATION, 0))?.param;
        if param.pz_handle != pz {
            return Err(Code::new(PROTECTION_VIOLATION, 0));
        }
        let offset = triplet.virtual_address.wrapping_sub(param.registered_address);
        match offset.checked_add(len.into()) {
            Some(end) if end <= param.registered_size => Ok(Segment { region, len, offset }),
            _ => Err(Code::argument(3)),
        }
    }

    /// The same for a list, whose empty entries need no region.
    pub fn segments(&self, pz: Handle, list: &[LmrTriplet], needed: Access) -> Result<Segments> {
        let mut segments = Segments::new();
        for triplet in list.iter().filter(|triplet| triplet.segment_length > 0) {
            segments.try_push(self.segment(pz, triplet, needed)?).map_err(|_| Code::argument(2))?;
        }
        Ok(segments)
    }
}

impl Ia {
    fn register(
        &self,
        domain: u32,
        (addr, len): (u64, u64),
        access: Access,
    ) -> Result<(Registered, Option<Adoption>)> {
        if self.landing() == Landing::Staged || access.is_empty() {
            // SAFETY: DAT has the consumer keep a region's memory until it has freed the region.
            let region = unsafe { self.client.register(domain, addr as _, len as usize, access) }?;
            return Ok((region, None));
        }
        // SAFETY: as above.
        let adoption = unsafe { Adoption::new(addr as _, len as usize) };
        let (piece, adoption) = adoption.and_then(|it| Ok((it.piece()?, it))).map_err(|error| {
            report(format_args!("cannot register {len} bytes at {addr:#x}: {error}"));
            match error.kind() {
                std::io::ErrorKind::InvalidInput => Code::argument(3),
                _ => Code::new(INSUFFICIENT_RESOURCES, 0),
            }
        })?;
        let pieces = [SharedPiece { fd: piece.fd.as_fd(), offset: piece.offset, len: piece.len }];
        let offset = adoption.offset();
        Ok((
            self.client.register_shared(domain, addr, len, access, &pieces, offset)?,
            Some(adoption),
        ))
    }

    /// Runs without the lock, since it waits for the peers' operations in flight.
    fn deregister(&self, region: u32) -> Result {
        let started = Instant::now();
        loop {
            match freed(self.client.deregister(region)) {
                Err(error) if error.kind() == ErrorKind::Busy => {}
                done => return Ok(done?),
            }
            if started.elapsed() > FREE_PATIENCE {
                return Err(Code::state(INVALID_STATE_LMR_IN_USE));
            }
            if !self.withdraw_receives(&mut self.lock(), region)? {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

pub fn pz_create(ia: Handle, out: Out<Handle>) -> Result {
    out.require(2)?;
    let ia = Ia::named_by(ia)?;
    let domain = ia.client.create_domain(ia.landing())?;
    out.put(2, ia.lock().pzs.insert(Pz { domain })?)
}

pub fn pz_query(handle: Handle, _mask: u32, out: Out<PzParam>) -> Result {
    let ia = handle.ia()?;
    ia.lock().pzs.get(handle)?;
    out.put(3, PzParam { ia_handle: ia.consumer_handle() })
}

pub fn pz_free(handle: Handle) -> Result {
    let ia = handle.ia()?;
    let mut state = ia.lock();
    let domain = state.pzs.get(handle)?.domain;
    if state.lmrs.any(|lmr| lmr.param.pz_handle == handle)
        || state.eps.any(|ep| ep.param.pz_handle == handle)
        || state.srqs.any(|srq| srq.pz == handle)
    {
        return Err(Code::state(INVALID_STATE_PZ_IN_USE));
    }
    freed(ia.client.destroy_domain(domain))?;
    state.pzs.remove(handle).map(drop)
}

#[allow(clippy::too_many_arguments, reason = "DAT's signature")]
pub fn lmr_create(
    ia: Handle,
    mem_type: u32,
    region_desc: RegionDescription,
    length: u64,
    pz_handle: Handle,
    mem_priv: u32,
    va_type: u32,
    out: Out<Handle>,
    lmr_context: Out<u32>,
    rmr_context: Out<u32>,
    size: Out<u64>,
    address: Out<u64>,
) -> Result {
    out.require(8)?;
    let ia = Ia::named_by(ia)?;
    let domain = ia.lock().pzs.get(pz_handle)?.domain;
    let range = match (mem_type, va_type) {
        (MEM_TYPE_VIRTUAL, VA_TYPE_VA) if length == 0 => return Err(Code::argument(4)),
        (MEM_TYPE_VIRTUAL, VA_TYPE_VA) => (region_desc.virtual_address as u64, length),
        (MEM_TYPE_LMR, VA_TYPE_VA) => {
            let other = ia.lock().lmrs.get(Handle(region_desc.virtual_address))?.param;
            (other.registered_address, other.registered_size)
        }
        _ => return Err(Code::new(NOT_IMPLEMENTED, 0)),
    };
    let access = access(mem_priv);
    let (Registered { region, key, .. }, adoption) = ia.register(domain, range, access)?;
    let param = LmrParam {
        ia_handle: Handle::NULL,
        mem_type,
        region_desc,
        length: range.1,
        pz_handle,
        mem_priv,
        va_type,
        lmr_context: region,
        rmr_context: key,
        registered_size: range.1,
        registered_address: range.0,
    };
    let mut state = ia.lock();
    let lmr = state.lmrs.insert(Lmr { param, access, _adoption: adoption })?;
    state.by_region.insert(region, lmr);
    lmr_context.set(region);
    rmr_context.set(key);
    size.set(range.1);
    address.set(range.0);
    out.put(8, lmr)
}

pub fn lmr_query(handle: Handle, _mask: u32, out: Out<LmrParam>) -> Result {
    let ia = handle.ia()?;
    let param = ia.lock().lmrs.get(handle)?.param;
    out.put(3, LmrParam { ia_handle: ia.consumer_handle(), ..param })
}

pub fn lmr_free(handle: Handle) -> Result {
    let ia = handle.ia()?;
    let region = ia.lock().lmrs.get(handle)?.param.lmr_context;
    ia.deregister(region)?;
    let mut state = ia.lock();
    state.by_region.remove(&region);
    let lmr = state.lmrs.remove(handle);
    // Adopted pages move back without the lock.
    drop(state);
    lmr.map(drop)
}

/// Memory is always coherent.
pub fn sync(ia: Handle) -> Result {
    Ia::named_by(ia).map(drop)
}
