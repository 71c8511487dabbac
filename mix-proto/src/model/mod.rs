//! The requests, work and events that pass between a client and the daemon, in any encoding.
//!
//! Handles are `u32`, scoped to one client, never 0 and never used twice.

mod control;
mod copy;
mod error;
mod work;

pub use control::*;
pub use copy::*;
pub use error::*;
pub use work::*;
