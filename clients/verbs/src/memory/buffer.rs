//! Memory that a program has the library allocate, as the newest rdma-core offers.

use std::alloc::Layout;
use std::ffi::c_void;

use super::{Domain, Region, ibv_reg_mr};
use crate::export::{Errno, pointer, require};

const PAGE: usize = 4096;

/// What `struct ibv_buf` stands for.
pub struct Buffer {
    domain: *const Domain,
    start: *mut u8,
    layout: Layout,
}

export! {
    "IBVERBS_1.17" fn ibv_alloc_buf(domain: &Domain, size: usize, made: *mut *mut Buffer) -> *mut u8 {
        pointer(|| {
            let layout = Layout::from_size_align(size.max(1), PAGE).map_err(|_| Errno::ENOMEM)?;
            let start = std::alloc::alloc(layout);
            if start.is_null() {
                return Err(Errno::ENOMEM.into());
            }
            made.write(Box::into_raw(Box::new(Buffer { domain, start, layout })));
            Ok(start)
        })
    }

    "IBVERBS_1.17" fn ibv_free_buf(buffer: *mut Buffer) {
        let Buffer { start, layout, .. } = *Box::from_raw(buffer);
        std::alloc::dealloc(start, layout);
    }

    "IBVERBS_1.17" fn ibv_reg_buf_mr(
        domain: &Domain,
        buffer: &Buffer,
        addr: *mut c_void,
        length: usize,
        flags: u32,
    ) -> *mut Region {
        pointer(|| {
            let offset = addr.addr().wrapping_sub(buffer.start.addr());
            let fits = buffer.layout.size().checked_sub(offset).is_some_and(|room| length <= room);
            require(fits && std::ptr::eq(domain, buffer.domain))?;
            crate::export::made(ibv_reg_mr(domain, addr, length, flags))
        })
    }
}
