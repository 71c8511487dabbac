//! Address handles, and the peer that an address names.

use std::ffi::c_int;

use mix_proto::{Gid, QpAddr};
use verbs_sys::*;

use crate::export::{Result, minus_one, pointer, require};
use crate::memory::Domain;
use crate::query::{PORT, check_gid};

#[repr(C)]
pub struct AddressHandle {
    c: ibv_ah,
    pub daemon: QpAddr,
}

/// The daemon that an address names. With a GID the LID is ignored: UCX puts a UDP port there.
pub fn daemon_at(address: &ibv_ah_attr) -> Result<QpAddr> {
    require(address.port_num == PORT)?;
    let daemon = if address.is_global == 0 {
        QpAddr { lid: address.dlid, ..Default::default() }
    } else {
        check_gid(PORT.into(), address.grh.sgid_index.into())?;
        QpAddr { gid: Gid(address.grh.dgid.raw), ..Default::default() }
    };
    require(daemon != QpAddr::default() && !daemon.gid.ip().is_multicast())?;
    Ok(daemon)
}

pub fn address_of(daemon: ibv_gid) -> ibv_ah_attr {
    let grh = ibv_global_route { dgid: daemon, hop_limit: 255, ..Default::default() };
    ibv_ah_attr { grh, is_global: 1, port_num: PORT, ..Default::default() }
}

export! {
    "IBVERBS_1.1" fn ibv_create_ah(domain: &Domain, address: &ibv_ah_attr) -> *mut AddressHandle {
        pointer(|| {
            let daemon = daemon_at(address)?;
            let c = ibv_ah { context: domain.c.context, pd: domain.as_c(), handle: 0 };
            Ok(Box::into_raw(Box::new(AddressHandle { c, daemon })))
        })
    }

    "IBVERBS_1.1" fn ibv_destroy_ah(handle: *mut AddressHandle) -> c_int {
        drop(Box::from_raw(handle));
        0
    }

    "IBVERBS_1.1" fn ibv_init_ah_from_wc(
        _: *mut ibv_context,
        port: u8,
        completion: &ibv_wc,
        header: *const ibv_grh,
        to: *mut ibv_ah_attr,
    ) -> c_int {
        minus_one(|| {
            require(port == PORT)?;
            to.write(if completion.wc_flags & IBV_WC_GRH == 0 || header.is_null() {
                ibv_ah_attr { dlid: completion.slid, port_num: PORT, ..Default::default() }
            } else {
                address_of(header.read_unaligned().sgid)
            });
            Ok(())
        })
    }

    "IBVERBS_1.1" fn ibv_create_ah_from_wc(
        domain: &Domain,
        completion: &ibv_wc,
        header: *const ibv_grh,
        port: u8,
    ) -> *mut AddressHandle {
        let mut address = ibv_ah_attr::default();
        match ibv_init_ah_from_wc(domain.c.context, port, completion, header, &mut address) {
            0 => ibv_create_ah(domain, &address),
            _ => std::ptr::null_mut(),
        }
    }
}
