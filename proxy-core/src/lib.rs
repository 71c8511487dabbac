//! The engines of mpxyd: clients, their queue pairs and connections, proxy-out, proxy-in, staging
//! and budgets.
//!
//! Nothing here does I/O or reads a clock. The world is reached through [`Fabric`], [`Link`] and
//! [`Memory`], so the same code runs in the daemon and in a seeded simulation.
//!
//! From the top down, each layer using only those after it:
//!
//! | Modules | Job |
//! | --- | --- |
//! | `worker`, `handover` | Takes clients in turn, routes events to them, and saves them for an upgrade |
//! | `client` | One client's requests and objects |
//! | `datagrams` | Carries datagrams over reliable connections |
//! | `cm` | Drives queue pairs through handshakes, by listener or by number |
//! | `qp` | A queue pair, and the data path of its connection |
//! | `proxy_out`, `proxy_in` | The two engines |
//! | `send_queue`, `receive_queue`, `rings`, `mailbox`, `bypass`, `pacer` | The parts of a queue pair |
//! | `context`, `regions`, `staging`, `srq`, `channel` | What a client's queue pairs share |
//! | `env`, `shared`, `budget` | What a worker's clients, and a daemon's workers, share |
#![forbid(unsafe_code)]

mod budget;
mod bypass;
mod carried;
mod channel;
mod client;
mod cm;
mod context;
mod datagrams;
mod domain;
mod env;
pub mod fabric;
mod fabric_qp;
mod fair_share;
pub mod handover;
mod link;
mod locked_memory;
mod mailbox;
mod memory;
mod pacer;
mod posted_receive;
mod proxy_in;
mod proxy_out;
mod qp;
mod qp_numbers;
mod receive_queue;
mod regions;
mod rings;
mod send_queue;
mod settings;
mod shared;
mod srq;
mod staging;
pub mod status;
mod table;
mod traffic;
mod worker;

pub use budget::{Budget, Caps, Level, Receipt, Resource};
pub use env::Output;
pub use fabric::Fabric;
pub use link::{Incoming, Link};
pub use memory::Memory;
pub use settings::{Identity, Limits, Settings};
pub use shared::Shared;
pub use worker::Worker;
