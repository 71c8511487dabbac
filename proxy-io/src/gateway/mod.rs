//! The UDP socket at the `listen` address.

mod keys;
mod lids;

pub use keys::{KeyError, Keys, PROOF_LEN, Proof};
pub use lids::Lids;
