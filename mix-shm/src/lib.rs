//! What both ends of the local link need: shared memory, rings, wake-ups and placing data.

mod area;
mod attach;
mod cells;
mod descriptor;
mod engine;
mod hold;
mod mapping;
mod place;
mod ring;
mod shared_producer;
mod socket;
mod spin;
mod windows;

pub use area::Area;
pub use attach::{AttachError, Attachment, SYSTEM_SOCKET, dial, find_socket, user_socket};
pub use descriptor::{above_stdio, event_fd, wait_readable};
pub use engine::{CopyEngine, NoticeReader};
pub use mapping::{Mapping, PAGE, Piece, file_size_limit, prefer_huge_pages, sealed_memfd};
pub use place::{apply_atomic, copy_racy, place};
pub use ring::{Consumer, Producer, Ring, SleepFlag};
pub use shared_producer::{Pushed, SharedProducer};
pub use socket::{Received, ring_bell, send_all, silence_bell};
pub use spin::{Patience, Spin, poll_missed, poll_succeeded, preempt_when_woken, spawn_helper};
pub use windows::{Accessor, Window, split_window_address};
