//! Queue pairs, and the work that waits in them.

use crate::{Address, PathOptions};

model! {
    pub struct QueuePair {
        pub domain: u32,
        pub port: u16,
        pub path: PathOptions,
        pub number: u32,
        pub state: QpState,
        pub peer: Address,
        pub access: u32,
        pub rnr_retry: u8,
        pub rnr_timer: u8,
        pub draining: bool,
        pub follows_verbs: bool,
        pub sends: SendQueue,
        pub receives: ReceiveQueue,
    }

    #[derive(Copy)]
    pub enum QpState {
        Reset,
        Init,
        ReadyToReceive,
        ReadyToSend,
        Error,
    }

    pub struct SendQueue {
        pub depth: u32,
        pub requests: Vec<WorkRequest>,
    }

    pub struct WorkRequest {
        pub id: u64,
        pub op: Op,
        pub spans: Vec<Span>,
        /// Its data, if that came inside it.
        pub carried: Option<Vec<u8>>,
        pub len: u32,
        pub signaled: bool,
        pub fence: bool,
        pub solicited: bool,
        pub late: bool,
        pub executed: Option<u32>,
        pub status: u8,
        pub value: u64,
    }

    pub enum Op {
        Send { immediate: Option<[u8; 4]> },
        Write { addr: u64, key: u32, immediate: Option<[u8; 4]> },
        Read { addr: u64, key: u32 },
        FetchAdd { addr: u64, key: u32, add: u64 },
        CompareSwap { addr: u64, key: u32, expected: u64, new: u64 },
    }

    /// A region, where in it or in the client's windows, and how many bytes.
    pub struct Span(pub u32, pub u64, pub u32);

    pub struct ReceiveQueue {
        pub depth: u32,
        pub srq: Option<u32>,
        pub posted: Vec<Receive>,
        pub claimed: Vec<Receive>,
    }

    pub struct Srq {
        pub domain: u32,
        pub depth: u32,
        pub users: u32,
        pub follows_verbs: bool,
        pub receives: Vec<Receive>,
    }

    /// There may be millions, so what nearly all leave at its default is not written.
    pub struct Receive {
        pub id: u64,
        pub spans: Vec<Span>,
        #[serde(default, skip_serializing_if = "is_default")]
        pub status: u8,
        #[serde(default, skip_serializing_if = "is_default")]
        pub unusable: bool,
        /// The length, immediate and flags of the message that has claimed it.
        #[serde(default, skip_serializing_if = "is_default")]
        pub message: (u32, Option<[u8; 4]>, u8),
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
