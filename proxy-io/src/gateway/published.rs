//! The address that stands for a daemon, and for a wildcard `listen` the watch on it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::errno::Errno;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket,
};

/// Addresses set aside for documentation, which only a default route leads to.
const FAR_V4: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 255);
const FAR_V6: Ipv6Addr = Ipv6Addr::new(0x3fff, 0xfff, 0, 0, 0, 0, 0, 1);

/// The daemon's address, as programs pass it to their peers.
pub struct Published {
    listen: IpAddr,
    address: IpAddr,
    /// Hears of every change to the host's links, addresses and routes.
    changes: Option<OwnedFd>,
}

impl Published {
    /// For a wildcard, changes wake the event loop of `registry` under `token`.
    pub fn new(listen: IpAddr, registry: &Registry, token: Token) -> Self {
        // First, so that no change falls between the look and the watch.
        let changes = listen.is_unspecified().then(|| watch(registry, token)).and_then(|watch| {
            watch
                .inspect_err(|error| {
                    tracing::warn!("changes of this host's address will go unnoticed: {error}")
                })
                .ok()
        });
        Self { listen, address: choose(listen), changes }
    }

    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// Takes the kernel's notifications, and says whether the address has changed.
    pub fn refresh(&mut self) -> bool {
        let Some(changes) = &self.changes else { return false };
        let mut heard = false;
        // What the messages say does not matter, nor that some were dropped.
        while let Ok(_) | Err(Errno::ENOBUFS) =
            recv(changes.as_raw_fd(), &mut [0], MsgFlags::empty())
        {
            heard = true;
        }
        let before = self.address;
        if heard {
            self.address = choose(self.listen);
        }
        self.address != before
    }
}

fn watch(registry: &Registry, token: Token) -> std::io::Result<OwnedFd> {
    use libc::{
        RTMGRP_IPV4_IFADDR, RTMGRP_IPV4_ROUTE, RTMGRP_IPV6_IFADDR, RTMGRP_IPV6_ROUTE, RTMGRP_LINK,
    };
    let groups = RTMGRP_LINK
        | RTMGRP_IPV4_IFADDR
        | RTMGRP_IPV4_ROUTE
        | RTMGRP_IPV6_IFADDR
        | RTMGRP_IPV6_ROUTE;
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let changes = socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkRoute)?;
    bind(changes.as_raw_fd(), &NetlinkAddr::new(0, groups.cast_unsigned()))?;
    registry.register(&mut SourceFd(&changes.as_raw_fd()), token, Interest::READABLE)?;
    Ok(changes)
}

/// `listen`; for a wildcard the source of the default route, or else an address of a link that is
/// up. IPv4 comes first each time, since only it has room for a whole subnet in a LID.
fn choose(listen: IpAddr) -> IpAddr {
    if !listen.is_unspecified() {
        return listen.to_canonical();
    }
    let fits = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => listen.is_ipv6() && !ip.is_loopback() && !ip.is_unicast_link_local(),
    };
    let routed = [
        source_towards(Ipv4Addr::UNSPECIFIED.into(), FAR_V4.into()),
        source_towards(Ipv6Addr::UNSPECIFIED.into(), FAR_V6.into()),
    ];
    routed
        .into_iter()
        .flatten()
        .find(fits)
        .or_else(|| {
            let interfaces = nix::ifaddrs::getifaddrs().ok()?;
            let outward = interfaces.filter_map(|interface| {
                let ip = super::socket::canonical(&interface.address?)?.ip();
                // A bridge with nothing attached, such as an idle docker0, is up but not running.
                let idle = !interface.flags.contains(InterfaceFlags::IFF_RUNNING);
                (interface.flags.contains(InterfaceFlags::IFF_UP) && fits(&ip))
                    .then_some((idle, ip))
            });
            outward.min_by_key(|(idle, ip)| (*idle, ip.is_ipv6())).map(|(_, ip)| ip)
        })
        .unwrap_or(Ipv4Addr::LOCALHOST.into())
}

/// The address that the host would send to `far` from. Connecting a UDP socket sends nothing.
fn source_towards(any: IpAddr, far: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((far, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip()).filter(|ip| !ip.is_unspecified())
}
