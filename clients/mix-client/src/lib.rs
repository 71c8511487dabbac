//! RDMA through mpxyd, for processes without an adapter.
#![allow(missing_docs, unused)]

mod error;
mod options;
pub mod raw;
mod safe;

pub use error::{Error, ErrorKind, Result};
pub use mix_proto::model::{Access, Opcode, Opened, PathOptions, PeerInfo, Remote, Status};
pub use mix_proto::{Addr, ConnectError, Dialect, Outcome, Phase, Target};
pub use options::{ConnectOptions, Landing, ListenOptions, MemoryKind, OpenOptions};
pub use safe::*;

pub mod adopt;
