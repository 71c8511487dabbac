//! What mpxyd says to its peers: the MCM, SCM and UCM connection protocols, the entries of the
//! peer rings, and the connection state machine. No I/O; time is an argument.
#![forbid(unsafe_code)]

mod action;
mod addr;
mod command;
pub mod dcm;
mod dialect;
mod extension;
mod failure;
mod log_limit;
pub mod mcm;
mod offer;
mod port;
mod relink;
pub mod ring;
mod rules;
mod saved;
mod service;
mod settings;
mod wire;

pub use action::{Action, StreamAction, StreamEvent, StreamId};
pub use addr::{Addr, Gid, Kind, QpAddr, Route, Target};
pub use command::{Command, DisconnectReason, ListenError, Notice, Owner, Refusal, RequestId};
pub use dialect::{mark_request, marked_sender};
pub use extension::{Extension, LongTenant, Reach, Tenant};
pub use failure::{Cause, ConnectError, Outcome, Phase};
pub use log_limit::LogLimit;
pub use offer::{
    Features, MAX_ID_PRIVATE_DATA, Offer, Peer, Principal, PrivateData, Purpose, RingInfo,
};
pub use port::{DeviceLimits, LinkLayer, PortId, PortInfo};
pub use relink::{ATOMICS_IN_DOUBT, RelinkStep, Statement};
pub use rules::{Dialect, MAX_PRIVATE_DATA};
pub use saved::{restore_request, save_request};
pub use service::{Damaged, Service};
pub use settings::{KeyPolicy, Retries, ServiceSettings};
pub use wire::{Malformed, Op, Packet, WireAddr};
