//! What an idle queue pair keeps of the room that its traffic took.

use std::collections::VecDeque;

/// Bytes, for each of its queues.
pub const ROOM: usize = 512;

pub fn trim<T>(queue: &mut VecDeque<T>) {
    queue.shrink_to(ROOM / size_of::<T>());
}
