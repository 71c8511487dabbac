//! The descriptors that go with a saved state.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use saved_state::Descriptor;

/// Those that a state names. Their owners keep them open until they have been sent.
#[derive(Debug, Default)]
pub struct Outgoing(pub BTreeSet<Descriptor>);

impl Outgoing {
    /// Adds one, and returns its name in the state.
    pub fn add(&mut self, fd: &impl AsRawFd) -> Descriptor {
        self.0.insert(fd.as_raw_fd());
        fd.as_raw_fd()
    }
}

/// The same in the process that has received them.
#[derive(Debug, Default)]
pub struct Incoming(pub HashMap<Descriptor, OwnedFd>);

impl Incoming {
    /// Takes the one with this name.
    pub fn take(&mut self, name: Descriptor) -> io::Result<OwnedFd> {
        let missing = || io::Error::other(format!("descriptor {name} did not come with the state"));
        self.0.remove(&name).ok_or_else(missing)
    }
}

/// The sockets at the `listen` address, as an earlier process has bound them.
#[derive(Debug)]
pub struct BoundSockets {
    /// The gateway's.
    pub udp: OwnedFd,
    /// On `tcp`, the listener.
    pub tcp: Option<OwnedFd>,
}
