//! Naming a queue pair by its number.

use mix_client::{Gid, QpAddr};

/// A queue pair and its daemon. Hand it to a peer by any means. This struct will not grow.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct mpxy_address {
    /// The daemon's IP address, IPv4 as `::ffff:a.b.c.d`.
    gid: [u8; 16],
    /// The queue pair's 24-bit number.
    number: u32,
    /// It names the daemon where `gid` is zero.
    lid: u16,
    reserved: u16,
}

impl From<QpAddr> for mpxy_address {
    fn from(QpAddr { lid, gid, qpn }: QpAddr) -> Self {
        Self { gid: gid.0, number: qpn, lid, reserved: 0 }
    }
}

impl From<mpxy_address> for QpAddr {
    fn from(mpxy_address { gid, number, lid, .. }: mpxy_address) -> Self {
        Self { lid, gid: Gid(gid), qpn: number }
    }
}
