//! The links to clients.
pub mod local;
