//! The `verbs` fabric: InfiniBand and RoCE through libibverbs.
//!
//! The control thread watches devices and owns the datagram queue pairs of the connection
//! managers. Each worker opens the devices again for itself, so workers share no queue, doorbell or
//! lock, and each gets the asynchronous events of its own queue pairs.

mod network;
mod port;
mod side;
mod sys;
mod worker;

use std::io;

use mio::Registry;

use super::Options;
use crate::Network;

/// Opens the fabric. It needs no device yet: ports appear as their devices do.
pub fn open(options: &Options, registry: &Registry) -> io::Result<Box<dyn Network>> {
    Ok(Box::new(network::VerbsNetwork::open(options, registry)?))
}

/// Opens a device and creates the smallest things that the fabric needs, to see whether it can.
pub fn try_device(name: &str) -> io::Result<()> {
    let context = sys::Context::open(name)?;
    sys::CompletionQueue::new(&sys::Channel::new(&context)?, 1, 0)?;
    sys::Buffer::new(&sys::Domain::new(&context)?, mix_shm::PAGE).map(drop)
}
