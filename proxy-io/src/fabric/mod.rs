//! The fabrics.

pub mod host;
mod loopback;
mod options;
mod soft;
pub mod tcp;

pub use host::verbs_adapter_present;
pub use options::Options;
