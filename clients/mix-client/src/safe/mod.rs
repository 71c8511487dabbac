//! The safe API. Each handle keeps what it needs alive, so they can be dropped in any order.

mod connection;
mod datagram;
mod domain;
mod listener;
mod memory;
mod protection;
mod queue;
mod work;

pub use connection::{Batch, Connection, ConnectionOptions, SharedReceives};
pub use datagram::DatagramEndpoint;
pub use domain::{Client, Domain};
pub use listener::{Incoming, Listener};
pub use memory::{Buffer, Region, Slice};
pub use queue::{Completion, Event, Queue};
pub use work::{Local, Refused, Work};

/// Every handle can cross threads.
const _: () = {
    const fn shareable<T: Send + Sync + 'static>() {}
    shareable::<(Client, Domain, Buffer, Region, Connection, SharedReceives)>();
    shareable::<(Queue, Event, Listener, Incoming, Refused, DatagramEndpoint)>();
};
