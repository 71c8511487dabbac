//! Socket addresses, to and from C.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use libc::{sockaddr, sockaddr_storage};
use nix::sys::socket::{
    AddressFamily, SockFlag, SockType, SockaddrLike, SockaddrStorage, bind, setsockopt, socket,
    sockopt,
};

use crate::export::{Errno, INVALID, Result};

fn convert(address: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|address| SocketAddr::V4((*address).into()));
    v4.or_else(|| address.as_sockaddr_in6().map(|address| SocketAddr::V6((*address).into())))
}

/// # Safety
/// It is null, or as long as its family says.
pub unsafe fn read(address: *const sockaddr) -> Result<SocketAddr> {
    if address.is_null() {
        return Err(INVALID);
    }
    // SAFETY: as the caller promises.
    let address = unsafe { SockaddrStorage::from_raw(address, None) };
    address.as_ref().and_then(convert).ok_or(Errno::EAFNOSUPPORT.into())
}

/// With its length.
pub fn storage(address: SocketAddr) -> (sockaddr_storage, libc::socklen_t) {
    let address = SockaddrStorage::from(address);
    // SAFETY: all zeros is a `sockaddr_storage`, and that has room for any address.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        (&raw mut storage).cast::<u8>().copy_from(address.as_ptr().cast(), address.len() as usize);
        (storage, address.len())
    }
}

/// Whether the address is one of this network namespace.
pub fn is_own(ip: IpAddr) -> bool {
    ip.is_loopback()
        || nix::ifaddrs::getifaddrs().is_ok_and(|interfaces| {
            interfaces
                .filter_map(|interface| convert(&interface.address?))
                .any(|own| own.ip() == ip)
        })
}

/// Whether a UDP socket of this namespace has the address.
pub fn is_taken(address: SocketAddr) -> bool {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let probe =
        socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None).and_then(|probe| {
            // Probes are not to find each other.
            setsockopt(&probe, sockopt::ReuseAddr, &true)?;
            bind(probe.as_raw_fd(), &SockaddrStorage::from(address))
        });
    probe == Err(Errno::EADDRINUSE)
}
