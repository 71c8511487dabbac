//! The engines of mpxyd: clients and their resources, proxy-out, proxy-in, staging and quotas.
//!
//! Nothing here does I/O or reads a clock. The world is reached through [`Fabric`], [`Link`] and
//! [`Memory`], so the same code runs in the daemon and in a seeded simulation.
#![forbid(unsafe_code)]

pub mod fabric;
mod link;
mod memory;
pub mod plain;
mod settings;
pub mod status;

pub use fabric::Fabric;
pub use link::{Incoming, Link};
pub use memory::Memory;
pub use settings::{Identity, Limits, Settings};
