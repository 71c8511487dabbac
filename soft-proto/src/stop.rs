//! Why a queue pair stops.

use mix_proto::model::Status;

/// The result of a step that may stop the queue pair. The box keeps success small.
pub type Step<T = ()> = Result<T, Box<Stop>>;

pub struct Stop {
    /// For our oldest request.
    pub status: Status,
    pub cause: String,
    pub close: Close,
}

/// What becomes of the stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Close {
    /// We tell the peer, with this status for its oldest request.
    Notify(Status),
    /// The peer has stopped on purpose.
    ByPeer,
    /// There is no one to tell.
    Abort,
}

impl Stop {
    #[cold]
    pub fn new(status: Status, cause: impl Into<String>, close: Close) -> Box<Self> {
        Box::new(Self { status, cause: cause.into(), close })
    }

    /// For a reason of our own, which is no fault of the peer's.
    #[cold]
    pub fn local(status: Status, cause: &str) -> Box<Self> {
        Self::new(status, cause, Close::Notify(Status::SUCCESS))
    }

    #[cold]
    pub fn requested() -> Box<Self> {
        Self::local(Status::FLUSHED, "the queue pair was stopped")
    }

    #[cold]
    pub fn lost(cause: impl Into<String>) -> Box<Self> {
        Self::new(Status::RETRIES_EXCEEDED, cause, Close::Abort)
    }

    #[cold]
    pub fn broken_protocol(what: &str) -> Box<Self> {
        let cause = format!("the peer broke the protocol: it sent {what}");
        Self::new(Status::BAD_RESPONSE, cause, Close::Notify(Status::REMOTE_OPERATION))
    }

    /// For the peer's last frame.
    #[cold]
    pub fn closed_by_peer(status: Status) -> Box<Self> {
        match status {
            Status::SUCCESS => {
                let cause = "the peer stopped its queue pair";
                Self::new(Status::RETRIES_EXCEEDED, cause, Close::ByPeer)
            }
            Status::REMOTE_ACCESS | Status::REMOTE_INVALID_REQUEST | Status::REMOTE_OPERATION => {
                Self::new(status, status.to_string(), Close::Abort)
            }
            _ => {
                let cause = format!("the peer gave up: {status}");
                Self::new(Status::REMOTE_OPERATION, cause, Close::Abort)
            }
        }
    }
}
