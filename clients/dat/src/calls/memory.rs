//! Protection zones and local memory regions.

use std::time::{Duration, Instant};

use mix_client::raw::Registered;
use mix_client::{Access, ErrorKind, Landing};

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{LmrParam, PzParam, RegionDescription};
use crate::argument::Out;
use crate::error::{Code, Result, freed, report};
use crate::ia::Ia;
use crate::state::memory::Pz;

/// How long freeing a region waits for requests that use it. A program that suppressed their
/// completions cannot know when they end.
const FREE_PATIENCE: Duration = Duration::from_secs(2);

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

fn register(ia: &Ia, domain: u32, (addr, len): (u64, u64), access: Access) -> Result<Registered> {
    if ia.landing() == Landing::Staged || access.is_empty() {
        // SAFETY: DAT has the consumer keep a region's memory until it has freed the region.
        return Ok(unsafe { ia.client.register(domain, addr as _, len as usize, access) }?);
    }
    // SAFETY: as above.
    unsafe { ia.client.adopt(domain, addr as _, len as usize, access) }.map_err(|error| {
        report(format_args!("cannot register {len} bytes at {addr:#x}: {error}"));
        if error.kind() == ErrorKind::UnservableMemory { Code::argument(3) } else { error.into() }
    })
}

/// Runs without the lock, since it waits for the peers' operations in flight.
fn deregister(ia: &Ia, region: u32) -> Result {
    let started = Instant::now();
    loop {
        match freed(ia.client.deregister(region)) {
            Err(error) if error.kind() == ErrorKind::Busy => {}
            done => return Ok(done?),
        }
        if started.elapsed() > FREE_PATIENCE {
            return Err(Code::state(INVALID_STATE_LMR_IN_USE));
        }
        if !ia.lock().withdraw_receives(region)? {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

pub fn pz_create(ia: Handle, out: Out<Handle>) -> Result {
    out.require(2)?;
    let ia = Ia::named_by(ia)?;
    let domain = ia.client.create_domain(ia.landing())?;
    out.put(2, ia.lock().memory.pzs.insert(Pz { domain })?)
}

pub fn pz_query(handle: Handle, _mask: u32, out: Out<PzParam>) -> Result {
    let ia = Ia::of(handle)?;
    ia.lock().memory.pzs.get(handle)?;
    out.put(3, PzParam { ia_handle: ia.consumer_handle() })
}

pub fn pz_free(handle: Handle) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    let domain = state.memory.pzs.get(handle)?.domain;
    if state.memory.lmrs.any(|lmr| lmr.pz_handle == handle)
        || state.endpoints.eps.any(|ep| ep.param.pz_handle == handle)
        || state.endpoints.srqs.any(|srq| srq.pz == handle)
    {
        return Err(Code::state(INVALID_STATE_PZ_IN_USE));
    }
    freed(ia.client.destroy_domain(domain))?;
    state.memory.pzs.remove(handle).map(drop)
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
    let domain = ia.lock().memory.pzs.get(pz_handle)?.domain;
    let range = match (mem_type, va_type) {
        (MEM_TYPE_VIRTUAL, VA_TYPE_VA) if length == 0 => return Err(Code::argument(4)),
        (MEM_TYPE_VIRTUAL, VA_TYPE_VA) => (region_desc.virtual_address as u64, length),
        (MEM_TYPE_LMR, VA_TYPE_VA) => {
            let other = ia.lock().memory.lmrs.get(Handle(region_desc.virtual_address)).copied()?;
            (other.registered_address, other.registered_size)
        }
        _ => return Err(Code::new(NOT_IMPLEMENTED, 0)),
    };
    let access = access(mem_priv);
    let Registered { region, key } = register(&ia, domain, range, access)?;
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
    let lmr = ia.lock().memory.lmrs.insert(param)?;
    lmr_context.set(region);
    rmr_context.set(key);
    size.set(range.1);
    address.set(range.0);
    out.put(8, lmr)
}

pub fn lmr_query(handle: Handle, _mask: u32, out: Out<LmrParam>) -> Result {
    let ia = Ia::of(handle)?;
    let param = ia.lock().memory.lmrs.get(handle).copied()?;
    out.put(3, LmrParam { ia_handle: ia.consumer_handle(), ..param })
}

pub fn lmr_free(handle: Handle) -> Result {
    let ia = Ia::of(handle)?;
    let region = ia.lock().memory.lmrs.get(handle)?.lmr_context;
    deregister(&ia, region)?;
    ia.lock().memory.lmrs.remove(handle).map(drop)
}

/// Memory is always coherent.
pub fn sync(ia: Handle) -> Result {
    Ia::named_by(ia).map(drop)
}
