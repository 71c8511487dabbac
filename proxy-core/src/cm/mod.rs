//! Connection management, as a worker sees it: what its clients' objects ask of the connection
//! service, and what they do with its answers.

mod bare_id;
mod connection;
mod drain;
mod ending;
mod handshake;
mod listeners;
mod peers;
mod relink;
mod rendezvous;
mod state;
mod teardown;

pub use bare_id::BareId;
pub use connection::{Connection, Step};
pub use ending::Ending;
pub use handshake::Dial;
pub use listeners::{Listen, Listeners};
pub use peers::{HostName, check_dialect};
pub use rendezvous::Rendezvous;
