//! The software fabric's protocol: verbs semantics over one byte stream for each queue pair.
//!
//! Nothing here does I/O or reads a clock. A [`SoftFabric`] is one worker's
//! [`proxy_core::Fabric`], and reaches the world through a [`Transport`] and its [`Stream`]s: TCP
//! and loopback in the daemon, [`pipes`] in tests and in the simulation. `docs/tcp-fabric.md`
//! describes the protocol.
//!
//! Large payloads are *lent*: the stream reads them from the sender's memory for as long as the
//! peer has not taken them. The peer counts them back in its acknowledgements. A region ends, and a
//! queue pair reports that it has stopped, only when its loans are back or its stream is reset.
//!
//! Each module uses only those that follow it here:
//!
//! | Module | Its state |
//! | --- | --- |
//! | `fabric` | A worker's queue pairs |
//! | `queue_pair` | One's life, from its creation until its stream is closed |
//! | `connection` | Joins the next five to a stream |
//! | `input`, `output` | Where the stream stands within its frames |
//! | `requester`, `responder` | Our requests, and the peer's |
//! | `acks` | What the peer has not been told yet |
//! | `credits`, `shared_queue` | Who may use which receive |
//! | `regions` | Registered memory, its keys and its loans |
//! | `schedule`, `timers` | Whose turn it is, and what runs out when |
#![forbid(unsafe_code)]

mod acks;
mod connection;
mod context;
mod credits;
mod fabric;
pub mod frame;
mod idle;
mod input;
mod output;
pub mod pipes;
mod queue_pair;
mod regions;
mod requester;
mod responder;
mod schedule;
mod shared_queue;
mod stop;
mod timers;
mod train;
mod transport;

pub use fabric::{Config, MAX_QPS, MAX_WORKERS, SoftFabric, worker_of};
pub use transport::{MAX_SPANS, Offer, Readiness, Span, Stream, Transport, TransportEvent};
