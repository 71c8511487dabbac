//! Changes of the host that verbs has no event for.

use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::DirEntryExt;
use std::{fs, io};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket,
};

const SYSFS_VERBS: &str = "/sys/class/infiniband_verbs";

/// The kernel's list of verbs devices. No event announces a new one, or the removal of a software
/// device, which waits until we let go of it.
pub struct DeviceList {
    /// One that is made anew has a new inode.
    listing: Vec<(OsString, u64)>,
    /// Looks that remain after a change; udev makes the device node a little later.
    rescans: u8,
}

fn list_sysfs() -> Vec<(OsString, u64)> {
    let entries = fs::read_dir(SYSFS_VERBS).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name(), entry.ino())).collect()
}

impl DeviceList {
    const RESCANS: u8 = 3;

    /// Lists them.
    pub fn new() -> Self {
        Self { listing: list_sysfs(), rescans: Self::RESCANS }
    }

    /// Has the next few calls of [`Self::is_unsettled`] say yes.
    pub fn unsettle(&mut self) {
        self.rescans = Self::RESCANS;
    }

    /// Lists them again, and says whether libibverbs is worth asking.
    pub fn is_unsettled(&mut self) -> bool {
        let listing = list_sysfs();
        if listing != self.listing {
            self.listing = listing;
            self.unsettle();
        }
        let unsettled = self.rescans > 0;
        self.rescans = self.rescans.saturating_sub(1);
        unsettled
    }
}

/// The kernel's announcements about network interfaces. A RoCE port's MTU, and whether its
/// link-local GID is an address, change with its interface's and raise no verbs event.
pub struct InterfaceEvents(OwnedFd);

impl InterfaceEvents {
    /// Subscribes, and raises `token` for each change.
    pub fn new(registry: &Registry, token: Token) -> io::Result<Self> {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let fd = socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkRoute)?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV6_IFADDR;
        bind(fd.as_raw_fd(), &NetlinkAddr::new(0, groups as u32))?;
        registry.register(&mut SourceFd(&fd.as_raw_fd()), token, Interest::READABLE)?;
        Ok(Self(fd))
    }

    /// Discards the announcements: the ports are queried again whatever they say.
    pub fn drain(&self) {
        // `ENOBUFS` only says that some were lost.
        while let Ok(_) | Err(Errno::ENOBUFS) =
            recv(self.0.as_raw_fd(), &mut [0], MsgFlags::empty())
        {}
    }
}
