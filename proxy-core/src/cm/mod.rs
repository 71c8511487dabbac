//! Connection management, as a worker sees it: what its clients' objects ask of the connection
//! service, and what they do with its answers.

mod bare_id;
mod connection;
mod drain;
mod listeners;
mod peers;
mod relink;
mod rendezvous;
mod state;

pub use bare_id::BareId;
pub use connection::{Connection, Dial, Step};
pub use listeners::{Listen, Listeners};
pub use peers::{HostName, check_dialect};
pub use rendezvous::Rendezvous;
pub use state::Ending;
