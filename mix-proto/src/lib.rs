//! What mpxyd and its clients say to each other. [`model`] is the meaning; MIX version 5 and its
//! extensions are codecs for it.
#![forbid(unsafe_code)]

pub mod ext;
pub mod model;
pub mod v5;

pub use mcm_proto::{
    Addr, ConnectError, DeviceLimits, Dialect, Gid, Kind, LinkLayer, MAX_ID_PRIVATE_DATA,
    MAX_PRIVATE_DATA, Outcome, Phase, PortId, PortInfo, Principal, PrivateData, QpAddr, Target,
};
