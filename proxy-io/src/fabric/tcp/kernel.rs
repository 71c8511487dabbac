//! What the kernel can tell about a TCP socket.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use socket2::{Domain, Protocol, Socket, Type};
use zerocopy::network_endian::U16;
use zerocopy::{FromZeros, Immutable, IntoBytes};

/// Bytes that have been written and that the peer's host has not confirmed.
pub fn unconfirmed(socket: &Socket) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one integer, or fails and leaves it 0.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    u64::try_from(bytes).unwrap_or(0)
}

/// What `ss -ti` shows; zeros if the kernel does not say.
pub fn tcp_info(socket: &Socket) -> libc::tcp_info {
    // SAFETY: the struct is plain integers, and the kernel writes at most `size` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (fd, mut size) = (socket.as_raw_fd(), size_of_val(&info) as libc::socklen_t);
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut size);
        info
    }
}

/// Sets an option that the stream also works without.
pub fn prefer(socket: &Socket, level: libc::c_int, option: libc::c_int, value: libc::c_int) {
    let (fd, size) = (socket.as_raw_fd(), size_of_val(&value) as _);
    // SAFETY: the value is an integer of the stated size.
    unsafe { libc::setsockopt(fd, level, option, (&raw const value).cast(), size) };
}

/// For a stream that stays on this host. It meets no congestion, so pacing it, as BBR does, only
/// costs timers. Reno is always built in and allowed. A socket that has connected under BBR stays
/// paced, though less, so this is best done before.
pub fn prefer_reno(socket: &Socket) {
    let _ = socket.set_tcp_congestion(b"reno");
}

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// Where the type of a reply is, and the ports and `idiag_uid` in one of that type.
const REPLY_TYPE: usize = 4;
const REPLY_PORTS: usize = 20;
const REPLY_UID: usize = 80;

/// A `nlmsghdr` and an `inet_diag_req_v2`, as in sock_diag(7).
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct Query {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
    family: u8,
    protocol: u8,
    extensions: [u8; 2],
    states: u32,
    ports: [U16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// The user who owns the socket of this host that is connected from `local` to `remote`.
pub fn owner(local: SocketAddr, remote: SocketAddr) -> io::Result<u32> {
    let mut query = Query {
        len: size_of::<Query>() as u32,
        kind: SOCK_DIAG_BY_FAMILY,
        flags: libc::NLM_F_REQUEST as u16,
        protocol: libc::IPPROTO_TCP as u8,
        states: u32::MAX,
        ports: [local, remote].map(|end| end.port().into()),
        cookie: [u32::MAX; 2],
        ..Query::new_zeroed()
    };
    for (field, end) in query.addresses.iter_mut().zip([local, remote]) {
        query.family = match end.ip().to_canonical() {
            IpAddr::V4(ip) => {
                field[..4].copy_from_slice(&ip.octets());
                libc::AF_INET as u8
            }
            IpAddr::V6(ip) => {
                *field = ip.octets();
                libc::AF_INET6 as u8
            }
        };
    }
    let (domain, protocol) =
        (Domain::from(libc::AF_NETLINK), Protocol::from(libc::NETLINK_SOCK_DIAG));
    let mut netlink = Socket::new(domain, Type::DGRAM.nonblocking(), Some(protocol))?;
    // The kernel answers before this returns.
    netlink.send(query.as_bytes())?;
    let mut reply = [0; 512];
    let len = netlink.read(&mut reply)?;
    // With no such connection it finds a listener on that port, which has no remote port.
    let found = reply[REPLY_TYPE..].starts_with(&SOCK_DIAG_BY_FAMILY.to_ne_bytes())
        && reply[REPLY_PORTS..].starts_with(query.ports.as_bytes());
    let uid = reply[..len].get(REPLY_UID..).and_then(|rest| rest.first_chunk()).filter(|_| found);
    uid.map(|uid| u32::from_ne_bytes(*uid)).ok_or_else(|| io::ErrorKind::NotFound.into())
}
