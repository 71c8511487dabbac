//! The fabrics and client links of mpxyd: what [`proxy_core`]'s traits do in the real world.

mod driver;
pub mod fabric;
pub mod gateway;
pub mod handover;
pub mod link;
mod mem;
mod pool;
pub mod scm;
mod stdio;

pub use driver::{FABRIC_TOKENS, FabricDriver, LinkDriver, Network, NetworkEvent, TOKENS_PER_LINK};
pub use mem::Mem;
pub use stdio::was_closed_at_start;
