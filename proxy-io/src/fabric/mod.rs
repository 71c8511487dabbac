//! The fabrics.

#[doc(hidden)]
pub mod conformance;
pub mod host;
mod options;
pub mod tcp;
pub mod verbs;

pub use host::verbs_adapter_present;
pub use options::Options;
