//! The daemon's side of the local link: a Unix socket, and shared memory passed over it.
//!
//! The control thread reads a [`Greeting`] and turns it into a [`Channel`], on which either the
//! ring extension or plain MIX runs in a worker.

mod copier;
mod greeting;
mod interrupt;
mod leftovers;
mod namespace;
mod requests;
mod rings;
mod shared_memory;
mod socket;
#[cfg(test)]
mod tests;

pub use copier::Copier;
pub use greeting::{Channel, Greeting, charge_for_link};
pub use leftovers::Leftovers;
pub use mix_proto::ext::{Hello, Role};
pub use namespace::NetworkNamespace;
pub use rings::{import, ring_link};
pub use socket::ClientSocket;
