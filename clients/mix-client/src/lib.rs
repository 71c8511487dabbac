//! RDMA through mpxyd, for processes without an adapter: sends, writes, reads and atomics over one
//! Unix socket. It links no RDMA library.
//!
//! ```no_run
//! use mix_client::*;
//!
//! # fn main() -> Result<()> {
//! let domain = Client::open()?.domain(Landing::Staged)?;
//! let connection = domain.connection(&ConnectionOptions::default())?;
//! connection.receive(1, domain.buffer(4096, MemoryKind::Ordinary)?)?;
//! connection.connect("192.0.2.7", 5000, &ConnectOptions::default())?;
//! connection.post(Work::send(b"hello").unsignaled())?;
//! println!("{:?}", connection.wait(None)?.ok()?.data());
//! # Ok(()) }
//! ```
//!
//! A [`Client`] has [`Domain`]s, which make memory ([`Buffer`], [`Region`]), [`Connection`]s and
//! [`Listener`]s. [`Work`] goes in and [`Completion`]s come out, by polling, by blocking with a
//! timeout (a `Duration` or `None`), through a descriptor, or with the feature `tokio` by the
//! `*_async` methods, which are cancel-safe and need the runtime's I/O driver. All handles are
//! `Send` and `Sync`. [`raw`] is the layer underneath, and
//! [`transfer`] one above, for messages of any size and long lists of blocks.

pub mod adopt;
mod error;
mod options;
pub mod raw;
mod safe;
mod target;
pub mod transfer;

pub use error::{Error, ErrorKind, Result};
pub use mix_proto::model::{Access, Opcode, Opened, PathOptions, PeerInfo, Remote, Status};
pub use mix_proto::{Addr, ConnectError, Dialect, Gid, Outcome, Phase, Principal, QpAddr, Target};
pub use options::{ConnectOptions, Landing, ListenOptions, MemoryKind, OpenOptions};
pub use raw::{Destination, QpAttributes};
pub use safe::*;
pub use target::ToTarget;
