//! What both ends of the local link need: shared memory, rings, wake-ups and placing data.

mod attach;
mod mapping;
mod place;

pub use attach::*;
pub use mapping::{Mapping, PAGE, Piece, sealed_memfd};
pub use place::{apply_atomic, place};
