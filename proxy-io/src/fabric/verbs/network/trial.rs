//! What a device tells only by being tried.

use std::io;
use std::sync::Arc;

use mcm_proto::Dialect;
use mix_proto::model::{MAX_INLINE, PathOptions};

use crate::fabric::verbs::port::Port;
use crate::fabric::verbs::sys::{
    AddressHandle, Channel, CompletionQueue, Destination, Domain, PathAttributes, QpAttributes,
    QpSize, QueuePair, Transport,
};

/// Inline sizes are tried in steps of this.
const INLINE_STEP: u32 = 16;

fn smallest_qp(domain: &Arc<Domain>, inline: u32) -> io::Result<QueuePair> {
    let completions = &CompletionQueue::new(&Channel::new(&domain.context)?, 4, 0)?;
    let sges = domain.context.max_sges;
    let size = QpSize { sends: 2, send_sges: sges, receives: 2, receive_sges: sges, inline };
    let transport = Transport::Reliable;
    QueuePair::new(domain, &QpAttributes { transport, key: 0, completions, shared: None, size })
}

/// The inline data, up to `wanted`, that a reliable queue pair gets. Devices do not say how much
/// they can take: some grant less, and the others refuse with `EINVAL`.
pub fn inline_size(domain: &Arc<Domain>, wanted: u32) -> io::Result<u32> {
    let mut inline = wanted.min(MAX_INLINE as u32);
    loop {
        match smallest_qp(domain, inline) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput && inline > 0 => {
                inline = (inline - 1) / INLINE_STEP * INLINE_STEP;
            }
            result => return result.map(|pair| pair.size.inline),
        }
    }
}

fn to_itself(port: &Port) -> io::Result<Destination> {
    let own = port.info.route(Dialect::Mcm);
    port.destination(own, own.gid, &PathOptions::default()).map_err(io::Error::other)
}

/// Whether an active port stores each message's bytes in order. Only a connected queue pair can be
/// asked, so one is connected to itself.
pub fn stores_in_order(domain: &Arc<Domain>, port: &Port) -> io::Result<bool> {
    let pair = smallest_qp(domain, 0)?;
    pair.bind(port.info.number, port.pkey_index)?;
    let (to, qpn, mtu, timers) =
        (to_itself(port)?, pair.number, port.info.mtu, PathOptions::default());
    let path = PathAttributes { to, qpn, mtu, reads_in: 1, reads_out: 1, timers };
    pair.ready_to_receive(&path)?;
    pair.ready_to_send(&path)?;
    Ok(pair.stores_in_order())
}

/// Sees whether an active port can address a datagram, which the first hns devices cannot.
pub fn address_datagram(domain: &Arc<Domain>, port: &Port) -> io::Result<()> {
    let to = to_itself(port)?;
    AddressHandle::new(domain, &to).map(drop).map_err(|error| {
        let message = format!("port {} cannot address a datagram to {to}: {error}", to.port);
        io::Error::new(error.kind(), message)
    })
}
