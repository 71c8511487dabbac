//! Replacing the daemon's process, with its clients and connections kept.
//!
//! | The old process | The new one |
//! | --- | --- |
//! | Starts the program, and sends an introduction | Reads the settings, and checks them against it |
//! | Holds its workers, and sends the state | Restores it, and touches nothing that others can see |
//! | Says go, and ends | Takes the locks, and serves |
//!
//! Until the last row the old one can kill the new one and carry on. Its side of the first two rows
//! is driven by `control::upgrade`.

mod channel;
pub mod keeper;
mod predecessor;
mod program;
mod successor;
mod terms;

pub use predecessor::{Inheritance, Predecessor};
pub use program::{Program, Supervision};
pub use successor::Successor;
pub use terms::introduce;
