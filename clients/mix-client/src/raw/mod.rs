//! The client core: a verbs-like layer under every other interface, and for programs that manage
//! memory themselves.
//!
//! Domains, regions, queues, queue pairs, shared receive queues, listeners and connection requests
//! are named by `u32` handles, which are never 0. Any thread may make any call. Nothing keeps a
//! program from touching a buffer in flight; the [safe API](crate) does.
//!
//! A post takes only its queue pair's lock, and a poll only its queue's. Whichever thread finds new
//! notices from the daemon sorts them into their queues, and no poll waits for it.

// Each module uses only those above it.
mod fork;
mod table;
mod wakeups;
mod work_queue;

mod queue;
mod records;
mod region;

mod datagram;

mod qp;

mod objects;

mod notices;

mod session;

mod event_thread;
mod lifecycle;
mod memory;
mod post;

mod queues;

mod owner;

mod choose;

mod client;

pub use mix_proto::model::{
    Atomic, Completion, CompletionFlags, Data, Event, MAX_DATAGRAM, MAX_INLINE, MAX_SEGMENTS, Op,
    Post, QpAttributes, QpState as VerbsState, Receive, ReceiveQueue, SHORT_MESSAGE, Segment,
};
pub use mix_proto::{Gid, MAX_ID_PRIVATE_DATA, QpAddr};
pub use mix_shm::{Accessor, Mapping};

pub use self::client::Client;
pub use self::datagram::{DATAGRAM_HEADER, Destination};
pub use self::memory::{RegionOptions, Registered, SharedPiece, check_servable};
pub use self::objects::Object;
pub(crate) use self::qp::end_reason;
pub use self::qp::{QpOptions, QpState};
pub use self::queue::{Arm, Entry, Item, Notifier, Source};
pub use self::region::RegionInfo;
