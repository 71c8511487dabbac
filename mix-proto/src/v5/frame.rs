//! Finding and decoding the messages in a stream.

use mcm_proto::mcm::Message;
use zerocopy::{FromBytes, IntoBytes};

use super::{
    Attributes, Cm, CmEvent, Completions, Cq, DeviceAttributes, Header, Listen, Mmap, Mr, OldMr,
    Op, Open, PortAttributes, Pz, Qp, Work, flag,
};
use crate::model::MAX_INLINE;

/// A version of plain MIX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// Shorter CM and MR_CREATE messages, and no proxy-in.
    V4 = 4,
    /// That of uDAPL 2.1.10.
    V5 = 5,
}

impl Version {
    /// The version with this number, if we speak it.
    pub fn from_wire(number: u8) -> Option<Self> {
        [Self::V4, Self::V5].into_iter().find(|version| *version as u8 == number)
    }

    /// The size of a [`Cm`] message.
    pub fn cm_size(self) -> usize {
        match self {
            Self::V4 => size_of::<Cm>() - Message::LEN + Message::COMPAT_LEN,
            Self::V5 => size_of::<Cm>(),
        }
    }
}

/// Why a stream cannot be followed any further.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Malformed {
    #[error("it speaks MIX version {0}, and only 4 and 5 are known")]
    Version(u8),
    #[error("it sent op {0}, which is no request of plain MIX")]
    Op(u8),
    #[error("it sent {0} bytes inline, and the most is 256")]
    Inline(u32),
}

/// A message from a client. Those with only a header have their argument in `req_id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum FromClient {
    Open(Open),
    ProviderAttributes(Header),
    QueryDevice(Header),
    QueryPort(Header),
    PzCreate(Pz),
    PzFree(Pz),
    MrCreate(Mr),
    OldMrCreate(OldMr),
    MrFree(Mr),
    CqCreate(Cq),
    CqFree(Header),
    QpCreate(Qp),
    QpFree(Header),
    Listen(Listen),
    ListenFree(Header),
    Connect(Cm),
    Accept(Cm),
    Reject(Cm),
    Rtu(Cm),
    Disconnect(Cm),
    /// Inline data is the rest of the message.
    Send(Work),
    Receive(Work),
    MmapAlloc(Mmap),
    MmapFree(Mmap),
    /// QP_MODIFY or CQ_POLL, which have no meaning and no reply.
    Nothing,
}

/// Reads a `T` from the front. What `bytes` lacks reads as zero.
fn read<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let len = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..len].copy_from_slice(&bytes[..len]);
    value
}

impl FromClient {
    /// The op and size of the message that `bytes` starts with; `None` until all of it is there.
    pub fn frame(bytes: &[u8]) -> Result<Option<(Op, usize)>, Malformed> {
        let Ok((header, _)) = Header::ref_from_prefix(bytes) else { return Ok(None) };
        let version = Version::from_wire(header.ver).ok_or(Malformed::Version(header.ver))?;
        let op = Op::from_wire(header.op).ok_or(Malformed::Op(header.op))?;
        let size = match op {
            Op::Open => size_of::<Open>(),
            Op::Listen => size_of::<Listen>(),
            Op::MrCreate if version == Version::V4 => size_of::<OldMr>(),
            Op::MrCreate | Op::MrFree => size_of::<Mr>(),
            Op::QpCreate => size_of::<Qp>(),
            Op::CqCreate => size_of::<Cq>(),
            Op::PzCreate | Op::PzFree => size_of::<Pz>(),
            Op::MmapAlloc | Op::MmapFree => size_of::<Mmap>(),
            Op::ProviderAttributes if header.flags & flag::SET != 0 => size_of::<Attributes>(),
            Op::ProviderAttributes | Op::QueryDevice | Op::QueryPort => size_of::<Header>(),
            Op::ListenFree | Op::QpFree | Op::CqFree => size_of::<Header>(),
            Op::QpModify | Op::CqPoll => size_of::<Header>(),
            Op::CmRequest | Op::CmReply | Op::CmAccept | Op::CmReject => version.cm_size(),
            Op::CmRtu | Op::CmEstablished | Op::CmDisconnect => version.cm_size(),
            Op::Send if header.flags & flag::INLINE != 0 => {
                let Ok((work, _)) = Work::ref_from_prefix(bytes) else { return Ok(None) };
                match work.len.get() {
                    len if len as usize > MAX_INLINE => return Err(Malformed::Inline(len)),
                    len => size_of::<Work>() + len as usize,
                }
            }
            Op::Send | Op::Receive => size_of::<Work>(),
            Op::CmEvent | Op::DtoEvent | Op::CmRejectUser => return Err(Malformed::Op(header.op)),
        };
        Ok((size <= bytes.len()).then_some((op, size)))
    }

    /// Decodes the message that `bytes` starts with, and gives its size; `None` until all of it is
    /// there.
    pub fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>, Malformed> {
        let Some((op, size)) = Self::frame(bytes)? else { return Ok(None) };
        let bytes = &bytes[..size];
        let message = match op {
            Op::Open => Self::Open(read(bytes)),
            Op::ProviderAttributes => Self::ProviderAttributes(read(bytes)),
            Op::QueryDevice => Self::QueryDevice(read(bytes)),
            Op::QueryPort => Self::QueryPort(read(bytes)),
            Op::PzCreate => Self::PzCreate(read(bytes)),
            Op::PzFree => Self::PzFree(read(bytes)),
            Op::MrCreate if size == size_of::<OldMr>() => Self::OldMrCreate(read(bytes)),
            Op::MrCreate => Self::MrCreate(read(bytes)),
            Op::MrFree => Self::MrFree(read(bytes)),
            Op::CqCreate => Self::CqCreate(read(bytes)),
            Op::CqFree => Self::CqFree(read(bytes)),
            Op::QpCreate => Self::QpCreate(read(bytes)),
            Op::QpFree => Self::QpFree(read(bytes)),
            Op::Listen => Self::Listen(read(bytes)),
            Op::ListenFree => Self::ListenFree(read(bytes)),
            Op::CmRequest => Self::Connect(read(bytes)),
            Op::CmReply | Op::CmAccept => Self::Accept(read(bytes)),
            Op::CmReject => Self::Reject(read(bytes)),
            Op::CmRtu | Op::CmEstablished => Self::Rtu(read(bytes)),
            Op::CmDisconnect => Self::Disconnect(read(bytes)),
            Op::Send => Self::Send(read(bytes)),
            Op::Receive => Self::Receive(read(bytes)),
            Op::MmapAlloc => Self::MmapAlloc(read(bytes)),
            Op::MmapFree => Self::MmapFree(read(bytes)),
            Op::QpModify | Op::CqPoll => Self::Nothing,
            Op::CmEvent | Op::DtoEvent | Op::CmRejectUser => return Err(Malformed::Op(op as u8)),
        };
        Ok(Some((message, size)))
    }
}

/// The size of the reply or event that starts with `header`; `None` if a daemon sends no such thing.
pub fn size_to_client(header: &Header) -> Option<usize> {
    let version = Version::from_wire(header.ver)?;
    Some(match Op::from_wire(header.op)? {
        Op::Open => size_of::<Open>(),
        Op::ProviderAttributes if header.status != 0 => size_of::<Header>(),
        Op::ProviderAttributes => size_of::<Attributes>(),
        Op::QueryDevice => size_of::<DeviceAttributes>(),
        Op::QueryPort => size_of::<PortAttributes>(),
        Op::PzCreate | Op::PzFree => size_of::<Pz>(),
        Op::MrCreate if version == Version::V4 => size_of::<OldMr>(),
        Op::MrCreate => size_of::<Mr>(),
        Op::CqCreate => size_of::<Cq>(),
        Op::QpCreate => size_of::<Qp>(),
        Op::Listen => size_of::<Listen>(),
        Op::MrFree | Op::CqFree | Op::QpFree | Op::ListenFree => size_of::<Header>(),
        Op::MmapAlloc | Op::MmapFree => size_of::<Mmap>(),
        Op::CmRequest | Op::CmReply | Op::CmRtu => version.cm_size(),
        Op::CmReject | Op::CmRejectUser => version.cm_size(),
        Op::CmEvent => size_of::<CmEvent>(),
        Op::DtoEvent => size_of::<Completions>(),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_recorded_message_is_framed_exactly() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/vectors");
        let mut seen = 0;
        for file in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
            if !file.file_name().to_string_lossy().starts_with("mix-transcript") {
                continue;
            }
            for line in std::fs::read_to_string(file.path()).unwrap().lines() {
                let row: Vec<_> = line.split('\t').collect();
                if !row[4].starts_with("MIX_") {
                    continue;
                }
                let bytes = hex::decode(row[5]).unwrap();
                if row[3] == "to-daemon" {
                    assert_eq!(FromClient::decode(&bytes).unwrap().unwrap().1, bytes.len());
                    assert!((0..bytes.len()).all(|n| FromClient::decode(&bytes[..n]) == Ok(None)));
                } else {
                    assert_eq!(size_to_client(&read(&bytes)), Some(bytes.len()), "{line}");
                }
                seen += 1;
            }
        }
        assert!(seen > 800, "only {seen} messages");
    }

    #[test]
    fn what_cannot_be_sized_is_refused() {
        assert_eq!(FromClient::decode(&[6, 2, 1, 0, 0, 0, 0, 0]), Err(Malformed::Version(6)));
        for op in [0, 3, 14, 22, 23, 24, 26, 29, 36] {
            assert_eq!(FromClient::decode(&[5, op, 1, 0, 0, 0, 0, 0]), Err(Malformed::Op(op)));
        }
        let mut work = Work { hdr: Header::request(Version::V5, Op::Send), ..Work::default() };
        work.hdr.flags |= flag::INLINE;
        work.len = 257.into();
        assert_eq!(FromClient::decode(work.as_bytes()), Err(Malformed::Inline(257)));
    }

    #[test]
    fn version_4_has_shorter_messages() {
        let mut bytes = [0xff; 300];
        bytes[..2].copy_from_slice(&[4, Op::CmRequest as u8]);
        let Ok(Some((FromClient::Connect(cm), 240))) = FromClient::decode(&bytes) else { panic!() };
        assert_eq!((cm.msg.p_data, cm.msg.sys_guid), ([0xff; 64], [0; 8]));
        bytes[1] = Op::MrCreate as u8;
        assert!(matches!(FromClient::decode(&bytes), Ok(Some((FromClient::OldMrCreate(_), 32)))));
    }
}
