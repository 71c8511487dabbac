//! The daemon's side of the local link: a Unix socket, and shared memory passed over it.
//!
//! The control thread reads a [`Greeting`] and turns it into a [`Channel`], on which either the
//! ring extension or plain MIX runs in a worker.

mod copier;
mod greeting;
mod hurry;
mod leftovers;
mod regions;
mod requests;
mod rings;
mod socket;
#[cfg(test)]
mod tests;

pub use copier::Copier;
pub use greeting::{Channel, Greeting};
pub use leftovers::Leftovers;
pub use mix_proto::ext::{Hello, Role};
pub use socket::ClientSocket;
