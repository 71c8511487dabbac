//! The links to clients.
pub mod local;
pub mod plain;
pub mod scif;
