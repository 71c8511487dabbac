//! What mpxyd and its clients say to each other. [`model`] is the meaning; MIX version 5 and its
//! extensions are codecs for it.
#![forbid(unsafe_code)]

pub mod ext;
pub mod model;
pub mod v5;

pub use mcm_proto::{
    Addr, ConnectError, DeviceLimits, Dialect, Gid, Kind, LinkLayer, MAX_PRIVATE_DATA, Outcome,
    Phase, PortId, PortInfo, PrivateData, QpAddr, Target,
};
