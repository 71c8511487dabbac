//! The system calls behind the gateway.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, TcpListener};
use std::os::fd::{AsRawFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use socket2::{Domain, Socket, Type};

use crate::handover::BoundSockets;

const BUFFER: usize = 16 << 20;
const PORT_TRIES: u32 = 64;

/// The two ends of a datagram. IPv4 addresses are never in their mapped form.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    /// The other daemon.
    pub remote: SocketAddr,
    /// Which of our addresses, if it matters and is known.
    pub local: Option<IpAddr>,
}

/// A non-blocking UDP socket that reports ICMP errors and answers from the address asked.
pub struct Udp {
    socket: Socket,
    listen: SocketAddr,
    control: Vec<u8>,
}

/// Binds the UDP socket, and if asked a TCP listener on the same port.
pub fn bind(listen: SocketAddr, with_tcp: bool) -> io::Result<(Udp, Option<TcpListener>)> {
    let mut tries = if listen.port() == 0 { PORT_TRIES } else { 1 };
    loop {
        let pair = Udp::bind(listen).and_then(|udp| {
            let listener = with_tcp.then(|| listen_tcp(udp.listen)).transpose()?;
            Ok((udp, listener))
        });
        tries -= 1;
        match pair {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries > 0 => {}
            Err(error) => return Err(explain(listen, &error)),
            Ok(pair) => return Ok(pair),
        }
    }
}

/// The same from sockets that are bound already.
pub fn inherit(sockets: &BoundSockets) -> io::Result<(Udp, Option<TcpListener>)> {
    let listener = sockets.tcp.as_ref().map(|tcp| tcp.try_clone()).transpose()?;
    Ok((Udp::new(sockets.udp.try_clone()?.into())?, listener.map(Into::into)))
}

fn explain(listen: SocketAddr, error: &io::Error) -> io::Error {
    let advice = match error.kind() {
        io::ErrorKind::AddrInUse => "; is another mpxyd running? Give `listen` another port",
        io::ErrorKind::AddrNotAvailable => "; `listen` must be an address of this host",
        _ => "",
    };
    io::Error::new(error.kind(), format!("cannot listen on {listen}: {error}{advice}"))
}

fn new_socket(listen: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(listen), kind.nonblocking(), None)?;
    if listen.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    Ok(socket)
}

fn listen_tcp(listen: SocketAddr) -> io::Result<TcpListener> {
    let socket = new_socket(listen, Type::STREAM)?;
    socket.set_reuse_address(true)?;
    socket.bind(&listen.into())?;
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

/// `address`, with IPv4 never in its mapped form, and with the interface only if it is link-local.
pub fn canonical(address: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|v4| SocketAddr::new(v4.ip().into(), v4.port()));
    v4.or(address.as_sockaddr_in6().map(|v6| match v6.ip() {
        ip if ip.is_unicast_link_local() => {
            SocketAddrV6::new(ip, v6.port(), 0, v6.scope_id()).into()
        }
        ip => SocketAddr::new(ip.to_canonical(), v6.port()),
    }))
}

fn mapped(ip: IpAddr) -> Ipv6Addr {
    mcm_proto::Gid::from(ip).0.into()
}

impl Udp {
    fn bind(listen: SocketAddr) -> io::Result<Self> {
        let socket = new_socket(listen, Type::DGRAM)?;
        // Going past the system's cap on buffers needs privilege.
        if setsockopt(&socket, sockopt::RcvBufForce, &BUFFER).is_err() {
            socket.set_recv_buffer_size(BUFFER)?;
        }
        socket.set_send_buffer_size(BUFFER)?;
        setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?;
        if listen.is_ipv6() {
            setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?;
            setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
        } else {
            setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
        }
        socket.bind(&listen.into())?;
        Self::new(socket)
    }

    fn new(socket: Socket) -> io::Result<Self> {
        let listen = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self { socket, listen, control: vec![0; 512] })
    }

    /// The address, as bound.
    pub fn listen(&self) -> SocketAddr {
        self.listen
    }

    /// For the event loop.
    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Sends a datagram.
    pub fn send(&self, ends: Ends, bytes: &[u8]) -> Result<(), Errno> {
        let to = match ends.remote {
            SocketAddr::V4(to) if self.listen.is_ipv6() => {
                (to.ip().to_ipv6_mapped(), to.port()).into()
            }
            to => to,
        };
        let (v4, v6);
        let source = match ends.local.filter(|_| self.listen.ip().is_unspecified()) {
            None => None,
            Some(IpAddr::V4(ip)) if self.listen.is_ipv4() => {
                let ip = libc::in_addr { s_addr: ip.to_bits().to_be() };
                v4 = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: ip, ipi_addr: ip };
                Some(ControlMessage::Ipv4PacketInfo(&v4))
            }
            Some(ip) => {
                let ipi6_addr = libc::in6_addr { s6_addr: mapped(ip).octets() };
                v6 = libc::in6_pktinfo { ipi6_addr, ipi6_ifindex: 0 };
                Some(ControlMessage::Ipv6PacketInfo(&v6))
            }
        };
        let (to, data) = (SockaddrStorage::from(to), [IoSlice::new(bytes)]);
        let send = || sendmsg(self.fd(), &data, source.as_slice(), MsgFlags::empty(), Some(&to));
        // The first failure may only be the ICMP error of an earlier datagram, to anyone.
        send().or_else(|_| send()).map(drop)
    }

    /// Takes a datagram. An error other than `EAGAIN` only says that [`Self::take_error`] has one.
    pub fn receive(&mut self, into: &mut [u8]) -> Result<(usize, Ends), Errno> {
        let (fd, mut data) = (self.fd(), [IoSliceMut::new(into)]);
        let message = recvmsg(fd, &mut data, Some(&mut self.control), MsgFlags::empty())?;
        let remote = message.address.as_ref().and_then(canonical).ok_or(Errno::EPROTO)?;
        let local = message.cmsgs()?.find_map(|control| match control {
            ControlMessageOwned::Ipv4PacketInfo(info) => {
                Some(Ipv4Addr::from(u32::from_be(info.ipi_spec_dst.s_addr)).into())
            }
            ControlMessageOwned::Ipv6PacketInfo(info) => {
                Some(Ipv6Addr::from(info.ipi6_addr.s6_addr).to_canonical())
            }
            _ => None,
        });
        let whole = !message.flags.contains(MsgFlags::MSG_TRUNC);
        Ok((if whole { message.bytes } else { 0 }, Ends { remote, local }))
    }

    /// Takes the report of a datagram that did not arrive: where it was going, and why not.
    pub fn take_error(&mut self) -> Option<(SocketAddr, Errno)> {
        let fd = self.fd();
        loop {
            let flags = MsgFlags::MSG_ERRQUEUE;
            let message = recvmsg(fd, &mut [], Some(&mut self.control), flags).ok()?;
            let cause = message.cmsgs().into_iter().flatten().find_map(|control| match control {
                ControlMessageOwned::Ipv4RecvErr(error, _)
                | ControlMessageOwned::Ipv6RecvErr(error, _) => Some(error.ee_errno),
                _ => None,
            });
            if let Some((to, cause)) = message.address.as_ref().and_then(canonical).zip(cause) {
                return Some((to, Errno::from_raw(cause as i32)));
            }
        }
    }
}
