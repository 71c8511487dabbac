//! DAT's return codes, and the lines that explain them.

use std::fmt::Display;
use std::io::Write;
use std::sync::LazyLock;

use mix_client::{Error, ErrorKind};

use crate::abi::constants::*;

pub type Result<T = ()> = std::result::Result<T, Code>;

/// A `DAT_RETURN` other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub u32);

impl Code {
    /// Without the error class, since programs compare it with `==`.
    pub const EMPTY: Self = Self(QUEUE_EMPTY);

    pub const fn new(kind: u32, subtype: u32) -> Self {
        Self(CLASS_ERROR | kind | subtype)
    }

    /// The argument at `position`, from 1, is wrong.
    pub const fn argument(position: u32) -> Self {
        Self::new(INVALID_PARAMETER, INVALID_ARG1 + position - 1)
    }

    pub const fn state(subtype: u32) -> Self {
        Self::new(INVALID_STATE, subtype)
    }
}

impl From<Error> for Code {
    fn from(error: Error) -> Self {
        let (kind, subtype) = match error.kind() {
            ErrorKind::Invalid | ErrorKind::UnservableMemory => (INVALID_PARAMETER, 0),
            ErrorKind::InUse => (CONN_QUAL_IN_USE, 0),
            ErrorKind::Busy | ErrorKind::Broken | ErrorKind::Disconnected => (INVALID_STATE, 0),
            ErrorKind::Limit | ErrorKind::NoResources | ErrorKind::QueueFull => {
                (INSUFFICIENT_RESOURCES, 0)
            }
            ErrorKind::NoDaemon | ErrorKind::NoDevice | ErrorKind::ShuttingDown => {
                (INSUFFICIENT_RESOURCES, RESOURCE_DEVICE)
            }
            ErrorKind::Unsupported => (MODEL_NOT_SUPPORTED, 0),
            ErrorKind::Denied => (PRIVILEGES_VIOLATION, 0),
            ErrorKind::TooLong => (LENGTH_ERROR, 0),
            ErrorKind::TimedOut => (TIMEOUT_EXPIRED, 0),
            ErrorKind::DaemonGone | ErrorKind::Forked => (ABORT, 0),
            _ => (INTERNAL_ERROR, 0),
        };
        explain(error);
        Self::new(kind, subtype)
    }
}

/// For freeing: what the daemon held has gone with it, and a forked child never owned it.
pub fn freed(result: mix_client::Result<()>) -> mix_client::Result<()> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::DaemonGone | ErrorKind::Forked) => Ok(()),
        other => other,
    }
}

/// Prints what a return code cannot say and the user has to know.
pub fn report(what: impl Display) {
    let _ = std::io::stderr().write_all(format!("libdaplompxy: {what}\n").as_bytes());
}

/// Prints the cause of a failure, if `DAPL_DBG_TYPE` asks for that.
pub fn explain(what: impl Display) {
    static WANTED: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("DAPL_DBG_TYPE").is_some_and(|level| level != "0"));
    if *WANTED {
        report(what);
    }
}
