//! The engines of mpxyd: clients and their resources, proxy-out, proxy-in, staging and quotas.
//!
//! Nothing here does I/O or reads a clock. The world is reached through [`Fabric`], [`Link`] and
//! [`Memory`], so the same code runs in the daemon and in a seeded simulation.
#![forbid(unsafe_code)]

mod budget;
mod client;
mod context;
pub mod fabric;
mod link;
mod memory;
mod proxy_in;
mod proxy_out;
mod qp;
mod quotas;
mod receives;
mod regions;
mod rings;
mod settings;
mod staging;
pub mod status;
mod table;
mod traffic;
mod wire;
mod worker;

pub use budget::{Budget, Caps, Level, Receipt, Resource};
pub use fabric::Fabric;
pub use link::{Incoming, Link};
pub use memory::Memory;
pub use quotas::Quotas;
pub use settings::{Identity, Limits, Settings};
pub use worker::{Output, Worker};
