//! The fabrics.

pub mod host;
mod options;

pub use host::verbs_adapter_present;
pub use options::Options;
