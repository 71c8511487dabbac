//! What the tests of both SCM sides share.

use std::io::{self, ErrorKind};

use mcm_proto::dcm::Header;
use mcm_proto::*;

use crate::rig::*;
use crate::vectors::patched;

pub const RTU: [u8; 4] = [0, 9, 0, 5];
pub const DISC: [u8; 4] = [0, 0, 0xde, 0xad];

/// The offer in a message whose header is not padded.
pub fn offered(bytes: &[u8]) -> Offer {
    Header::parse(bytes).unwrap().0.offer(data(&bytes[Header::LEN..]))
}

/// The socket address that a message's sender gave as its own.
pub fn own_end(bytes: &[u8]) -> std::net::SocketAddr {
    ([bytes[68], bytes[69], bytes[70], bytes[71]], u16::from_be_bytes([bytes[66], bytes[67]]))
        .into()
}

/// A message as a peer of `version` would send it.
pub fn in_version(bytes: &[u8], version: u8) -> Vec<u8> {
    let bytes = patched(bytes, 1, &[version]);
    if version < 8 { padded(&bytes) } else { bytes }
}

pub fn padded(bytes: &[u8]) -> Vec<u8> {
    [&bytes[..Header::LEN], &[0, 0], &bytes[Header::LEN..]].concat()
}

impl Node {
    pub fn feed(&mut self, stream: StreamId, bytes: &[u8]) {
        self.stream(StreamEvent::Data { stream, bytes: bytes.to_vec() });
    }

    pub fn break_stream(&mut self, stream: StreamId, kind: ErrorKind) {
        let cause = io::Error::from(kind).to_string();
        self.stream(StreamEvent::Failed { stream, phase: None, kind, cause });
    }

    /// The bytes of the first stream action, which must be a write.
    #[track_caller]
    pub fn written(&mut self) -> Vec<u8> {
        match self.streams.remove(0) {
            StreamAction::Send { bytes, .. } => bytes,
            other => panic!("{other:?}"),
        }
    }

    /// The only stream action left is to close `stream`.
    #[track_caller]
    pub fn closed(&mut self, stream: StreamId) {
        assert_eq!(std::mem::take(&mut self.streams), [StreamAction::Close { stream }]);
    }
}
