//! Several daemons and their clients in one thread, on the real core and the real connection
//! service, with pretend links, a virtual clock, and a pretend adapter or the real software
//! fabric. A seed decides the order of everything that could happen next, so it replays a run
//! exactly.
//!
//! A worker runs only when a real one would be awake, so a lost wake-up shows as a hang.

mod address;
mod daemon;
mod datagram;
pub mod endpoint;
pub mod fabric;
pub mod host;
pub mod link;
pub mod medium;
pub mod memory;
pub mod net;
pub mod random;
pub mod upgrade;
pub mod world;
