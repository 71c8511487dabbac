//! Why a client is dropped.

use mix_proto::model::Error;
use mix_proto::v5::Malformed;

/// Plain MIX has no room for a cause, so these words reach only the daemon's log.
#[derive(Debug, thiserror::Error)]
pub enum Violation {
    #[error("{0}")]
    Malformed(#[from] Malformed),
    #[error("it did not begin with IA_OPEN and await the reply")]
    NotOpen,
    #[error("its IA_OPEN failed: {0}")]
    OpenFailed(Error),
    #[error("it sent a second IA_OPEN")]
    SecondOpen,
    #[error("it changed to MIX version {0} after its IA_OPEN")]
    VersionChanged(u8),
    #[error("it posted a receive, which an MSS client does on its own")]
    ReceiveFromMss,
    #[error("it posted opcode {0}, which plain MIX lacks")]
    Opcode(u32),
    #[error("it posted to queue pair {0}, which it does not have")]
    UnknownQp(u32),
    #[error("it posted {count} segments, and the most is {most}")]
    Segments { count: usize, most: usize },
}
