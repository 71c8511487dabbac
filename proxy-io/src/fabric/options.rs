//! What a fabric needs from the configuration.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use crate::gateway::{Keyring, Lids};
use crate::handover::BoundSockets;

/// The settings that either fabric is opened with.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where peers find this daemon. Port 0 picks one that is free for both UDP and TCP.
    pub listen: SocketAddr,
    /// The sockets there, after an upgrade.
    pub inherited: Option<Arc<BoundSockets>>,
    /// What peers must prove at `listen`. The default lets anyone in.
    pub keys: Keyring,
    /// On tcp, whether streams that leave the host are encrypted, given a `key_file`.
    pub encrypt: bool,
    /// Synthetic LIDs that do not follow from an address.
    pub lids: Lids,
    /// On verbs, the only device to serve, as `name` or `name:port`.
    pub device: Option<String>,
    /// On verbs, the GID to use in place of the best one.
    pub gid_index: Option<u8>,
    /// On verbs, the partition of all traffic. `None` is the port's first, or the client's choice.
    pub pkey: Option<u16>,
    /// On verbs, that of CM datagrams, and of connections whose client names none.
    pub service_level: u8,
    /// Likewise.
    pub traffic_class: u8,
    /// On verbs, the inline size to ask of the adapter; 0 turns inline data off.
    pub inline_size: u32,
    /// On verbs, the CM datagrams that each port and dialect can receive at once.
    pub cm_depth: u32,
    /// On verbs, the most requests in a batch that share one completion.
    pub signal_rate: u32,
    /// A peer that has vanished is noticed within this time.
    pub peer_timeout: Duration,
    /// On tcp, the streams that may be waiting to say who they are.
    pub half_open_limit: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7468).into(),
            inherited: None,
            keys: Keyring::default(),
            encrypt: true,
            lids: Lids::default(),
            device: None,
            gid_index: None,
            pkey: None,
            service_level: 0,
            traffic_class: 0,
            inline_size: 256,
            cm_depth: 500,
            signal_rate: 16,
            peer_timeout: Duration::from_secs(30),
            half_open_limit: 16384,
        }
    }
}
