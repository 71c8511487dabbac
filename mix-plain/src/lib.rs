//! Plain MIX, the protocol of uDAPL's MCM provider, as a [`proxy_core::Link`].
//!
//! A [`Session`] turns the client's messages into the core's requests, and keeps what only plain
//! MIX has: completion queues, protection zones and the client's contexts. It does no I/O; the
//! bytes and the copies go through a [`Transport`].
#![forbid(unsafe_code)]

mod call;
mod connections;
mod device;
mod ids;
mod inbox;
mod outbox;
mod profile;
mod resources;
mod session;
#[cfg(test)]
mod tests;
mod transport;
mod violation;
mod work;

pub use profile::{Card, Profile};
pub use session::Session;
pub use transport::{Channel, Transport};
