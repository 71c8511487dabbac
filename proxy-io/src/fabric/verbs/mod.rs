//! The `verbs` fabric: InfiniBand and RoCE through libibverbs.
//!
//! The control thread watches devices and owns the datagram queue pairs of the connection
//! managers. Each worker opens the devices again for itself, so workers share no queue, doorbell or
//! lock, and each gets the asynchronous events of its own queue pairs.

mod network;
mod port;
mod sys;
mod threads;
mod worker;

use std::io;

use mio::Registry;

pub use self::network::try_device;
pub use self::port::{Port, PortProblem, mtu_bytes};
use super::Options;
use super::host::is_selected;
use crate::Network;

/// Opens the fabric. It needs no device yet: ports appear as their devices do.
pub fn open(options: &Options, registry: &Registry) -> io::Result<Box<dyn Network>> {
    Ok(Box::new(network::VerbsNetwork::open(options, registry)?))
}

/// Tries each device that the options select, and gives its name with its ports or its failure.
pub fn try_devices(options: &Options) -> io::Result<Vec<(String, io::Result<Vec<Port>>)>> {
    let mut names = sys::device_names()?;
    names.retain(|name| is_selected(options.device.as_deref(), name, None));
    Ok(names.into_iter().map(|name| (name.clone(), try_device(&name, options))).collect())
}

/// Why no port can be used.
#[derive(Debug, thiserror::Error)]
pub enum NoUsablePort {
    /// The library is missing, or cannot list the devices.
    #[error("{0}")]
    Library(io::Error),
    /// It lists no InfiniBand or RoCE device.
    #[error(
        "libibverbs lists no device: it needs the adapter's provider (ibverbs-providers), the \
         module ib_uverbs and /dev/infiniband"
    )]
    NoDevice,
    /// What is wrong with each device or port.
    #[error("{}", .0.join("; "))]
    Faults(Vec<String>),
}

/// Sees whether the fabric would have a port to work with. One that only waits for a subnet manager
/// counts, as every InfiniBand port does for a while after its host has started.
pub fn find_usable_port(options: &Options) -> Result<(), NoUsablePort> {
    let mut faults = Vec::new();
    for (name, ports) in try_devices(options).map_err(NoUsablePort::Library)? {
        match ports {
            Err(error) => faults.push(format!("{name}: {error}")),
            Ok(ports) => {
                for Port { problem, info, .. } in ports {
                    match problem {
                        None | Some(PortProblem::Initialising) => return Ok(()),
                        Some(problem) => {
                            faults.push(format!("{name} port {} {problem}", info.number))
                        }
                    }
                }
            }
        }
    }
    Err(if faults.is_empty() { NoUsablePort::NoDevice } else { NoUsablePort::Faults(faults) })
}
