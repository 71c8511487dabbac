//! rdma_cm.
//!
//! A connection is an exchange of messages between two of the daemon's bare connection ids. Each
//! message has a [`header`] that names a queue pair, and the queue pairs then connect by number, as
//! any others do. So an id may own a queue pair or leave that to the program.
//!
//! The [`manager`] turns the daemon's events into notices on the ids' channels. A notice takes
//! effect, and becomes the program's event, when the program takes it ([`event`]).

mod address;
mod connect;
mod endpoint;
mod event;
mod handshake;
mod header;
mod id;
mod manager;
mod queues;
mod route;
mod sockaddr;
