//! What both ends of the local link need: shared memory, rings, wake-ups and placing data.

mod area;
mod attach;
mod cells;
mod engine;
mod mapping;
mod place;
mod ring;
mod socket;
mod spin;
mod windows;

pub use area::Area;
pub use attach::{AttachError, Attachment, SYSTEM_SOCKET, dial, find_socket, user_socket};
pub use engine::CopyEngine;
pub use mapping::{Mapping, PAGE, Piece, prefer_huge_pages, sealed_memfd};
pub use place::{apply_atomic, place};
pub use ring::{Consumer, Producer, Ring, SleepFlag};
pub use socket::{Received, ring_bell, send_all, silence_bell};
pub use spin::{Patience, Spin, spawn_helper};
