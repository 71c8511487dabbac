//! Why a conversation has ended. Its three connections each report their own end, in any order.

use super::error::Error;
use crate::{ErrorKind, Status};

#[derive(Default)]
pub(super) struct Causes {
    /// The first request that failed by itself.
    pub status: Option<Status>,
    /// The first error, ours or the daemon's.
    pub error: Option<Error>,
    pub peer_said_bye: bool,
}

impl Causes {
    /// The one error that the program is given.
    pub fn verdict(&self) -> Error {
        match (self.status, &self.error) {
            (Some(status), error) => {
                let cause = error.as_ref().map(|error| format!("; {error}")).unwrap_or_default();
                Error::of_kind(ErrorKind::Failed(status), format!("{status}{cause}"))
            }
            (None, Some(Error::Client(_)) | None) if self.peer_said_bye => Error::PeerClosed,
            (None, Some(error)) => error.clone(),
            (None, None) => Error::PeerVanished,
        }
    }
}
