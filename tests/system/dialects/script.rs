//! A peer that says exactly what a test tells it to, written from the format alone.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use proxy_io::fabric::tcp::handshake::{Ends, Opening, Responder};
use proxy_io::gateway::Keys;
use socket2::SockRef;
use zerocopy::{FromZeros, IntoBytes};

use crate::harness::{patience, wait_for};

pub const REQ: u8 = 1;
pub const REP: u8 = 2;
pub const REJ_USER: u8 = 3;
pub const REJ_CM: u8 = 4;
pub const RTU: [u8; 4] = [0, 9, 0, 5];
pub const DISC: [u8; 4] = [0, 0, 0xde, 0xad];

/// Offsets in the header.
pub const RD_IN: usize = 28;
pub const MTU: usize = 32;
pub const QP_TYPE: usize = 63;
pub const HEADER: usize = 148;

/// The header's size in SCM of this version.
pub fn header_len(version: u8) -> usize {
    if version < 8 { HEADER + 2 } else { HEADER }
}

/// Stands for the scripted peer's daemon. It opens the fabric's streams, and says nothing on them.
pub struct Script {
    listener: TcpListener,
}

impl Script {
    pub fn new() -> Self {
        Self::at(TcpListener::bind("127.0.0.1:0").unwrap())
    }

    pub fn at(listener: TcpListener) -> Self {
        listener.set_nonblocking(false).unwrap();
        let (streams, keys) =
            (listener.try_clone().unwrap(), Keys::implicit(false).unwrap().into());
        std::thread::spawn(move || {
            let mut open = Vec::new();
            while let Ok((mut stream, dialer)) = streams.accept() {
                let ends = Ends { dialer, listener: streams.local_addr().unwrap() };
                let mut opening = Opening::new_zeroed();
                if stream.read_exact(opening.as_mut_bytes()).is_ok() {
                    let (reply, _) = Responder::new(&keys, true, &opening, ends);
                    open.extend(stream.write_all(reply.as_bytes()).map(|()| stream));
                }
            }
        });
        Self { listener }
    }

    /// An SCM message from a peer of `version`.
    pub fn message(&self, version: u8, op: u8, data: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; header_len(version)];
        (bytes[1], bytes[3], bytes[17]) = (version, op, data.len() as u8);
        bytes[10..12].copy_from_slice(&self.listener.local_addr().unwrap().port().to_be_bytes());
        (bytes[RD_IN], bytes[MTU], bytes[43], bytes[QP_TYPE]) = (2, 3, 0x42, 2);
        bytes[54..60].copy_from_slice(&[0xff, 0xff, 127, 0, 0, 1]);
        [&bytes, data].concat()
    }
}

impl Drop for Script {
    /// Fails the thread's `accept`, which ends it.
    fn drop(&mut self) {
        let _ = SockRef::from(&self.listener).shutdown(std::net::Shutdown::Both);
    }
}

/// One SCM socket.
pub struct Line(TcpStream);

impl Line {
    fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(patience())).unwrap();
        Self(stream)
    }

    pub fn to(service: u16) -> Self {
        Self::new(TcpStream::connect(("127.0.0.1", service + 1000)).unwrap())
    }

    pub fn local(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub fn say(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    /// Sends `bytes` in pieces, with pauses that mostly keep the pieces apart.
    pub fn stammer(&mut self, bytes: &[u8], piece: usize) {
        for piece in bytes.chunks(piece) {
            self.say(piece);
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// What one read gives. As for a stock peer, that must be a whole message.
    #[track_caller]
    pub fn hear(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; 1024];
        let len = self.0.read(&mut bytes).unwrap();
        bytes.truncate(len);
        bytes
    }

    /// Hears a version 9 message with this op, header size and private data.
    #[track_caller]
    pub fn expect(&mut self, op: u8, header: usize, data: &[u8]) -> Vec<u8> {
        let bytes = self.hear();
        assert_eq!(bytes.len(), header + data.len(), "{bytes:?}");
        assert_eq!((&bytes[..4], &bytes[16..18]), (&[0, 9, 0, op][..], &[0, data.len() as u8][..]));
        assert_eq!(&bytes[header..], data);
        bytes
    }

    /// Hears that the other side has closed, and nothing before that.
    #[track_caller]
    pub fn expect_close(mut self) {
        let result = self.0.read(&mut [0; 1]).map_err(|error| error.kind());
        assert!(matches!(result, Ok(0) | Err(ErrorKind::ConnectionReset)), "{result:?}");
    }

    /// Closes in good order. A child of another test may hold the descriptor for a moment.
    pub fn close(self) {
        self.0.shutdown(std::net::Shutdown::Both).unwrap();
    }

    pub fn reset(self) {
        SockRef::from(&self.0).set_linger(Some(Duration::ZERO)).unwrap();
    }
}

/// An SCM server's listening socket.
pub struct Server(TcpListener);

impl Server {
    pub fn new() -> Self {
        Self::from(TcpListener::bind("127.0.0.1:0").unwrap())
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    #[track_caller]
    pub fn answer(&self) -> Line {
        Line::new(wait_for("a connect", || self.0.accept().ok()).0)
    }

    /// Whether a connect waits to be answered.
    pub fn is_called(&self) -> bool {
        self.0.accept().is_ok()
    }
}

impl From<TcpListener> for Server {
    fn from(listener: TcpListener) -> Self {
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }
}
