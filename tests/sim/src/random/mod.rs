//! Random runs. A seed makes one run of each workload, and each panics if the daemons break a
//! promise. All end with a check that nothing has leaked.

pub(crate) mod cluster;
mod connection;
mod crowd;
pub mod datagrams;
pub mod endings;
pub mod ids;
pub mod lengths;
pub mod mixed;
pub mod numbers;
pub mod progress;
mod tally;
pub mod turns;

pub use tally::Tally;
