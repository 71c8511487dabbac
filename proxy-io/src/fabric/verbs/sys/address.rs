//! Where packets go.

use std::sync::Arc;
use std::{fmt, io};

use mcm_proto::Gid;
use verbs_sys as ffi;

use super::{Domain, Handle, check_destroyed, verbs};

/// The global route header's part of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GlobalRoute {
    pub gid: Gid,
    pub source: Gid,
    pub source_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

/// A path to a remote port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    /// The local port's number.
    pub port: u8,
    /// 0 on RoCE.
    pub lid: u16,
    pub service_level: u8,
    /// Always there on RoCE, and on ports that require it.
    pub global: Option<GlobalRoute>,
}

impl Destination {
    pub(super) fn attributes(&self) -> ffi::ibv_ah_attr {
        let (port_num, dlid, sl) = (self.port, self.lid, self.service_level);
        let mut attributes = ffi::ibv_ah_attr { port_num, dlid, sl, ..Default::default() };
        if let Some(GlobalRoute { gid, source_index, hop_limit, traffic_class, .. }) = self.global {
            let (dgid, sgid_index) = (ffi::ibv_gid { raw: gid.0 }, source_index);
            attributes.is_global = 1;
            attributes.grh =
                ffi::ibv_global_route { dgid, flow_label: 0, sgid_index, hop_limit, traffic_class };
        }
        attributes
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.global {
            Some(route) => {
                let (to, from, index) = (route.gid.ip(), route.source.ip(), route.source_index);
                write!(f, "GID {to} from GID {from} (index {index})")
            }
            None => write!(f, "LID {:#x}", self.lid),
        }
    }
}

/// A destination for datagrams. It must outlive the sends that name it.
pub struct AddressHandle {
    pub(super) handle: Handle<ffi::ibv_ah>,
    _domain: Arc<Domain>,
}

impl AddressHandle {
    /// Creates one. On RoCE this waits for ARP, so for up to a second.
    pub fn new(domain: &Arc<Domain>, to: &Destination) -> io::Result<Self> {
        // SAFETY: the domain exists, and the attributes are only read.
        let create =
            || unsafe { (verbs().ibv_create_ah)(domain.handle.get(), &mut to.attributes()) };
        Ok(Self { handle: Handle::new(create)?, _domain: domain.clone() })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: it exists.
        check_destroyed("address handle", unsafe { (verbs().ibv_destroy_ah)(self.handle.get()) });
    }
}
