//! The requests that a queue pair collects between `ibv_wr_start` and `ibv_wr_complete`.

use std::ops::Range;

use verbs_sys::{ibv_send_wr, ibv_sge};

/// Its vectors keep their room between batches.
#[derive(Default)]
pub struct Batch {
    /// Each with its part of `segments`.
    pub requests: Vec<(ibv_send_wr, Range<usize>)>,
    /// The address of one with inline data is its place in `bytes`, until the batch is complete.
    pub segments: Vec<ibv_sge>,
    pub bytes: Vec<u8>,
    pub invalid: bool,
}

impl Batch {
    pub fn set_data(&mut self, list: &[ibv_sge], flags: u32) {
        let Some((request, range)) = self.requests.last_mut() else { return self.invalid = true };
        request.send_flags |= flags;
        *range = self.segments.len()..self.segments.len() + list.len();
        self.segments.extend_from_slice(list);
    }

    pub fn clear(&mut self) {
        self.requests.clear();
        self.segments.clear();
        self.bytes.clear();
        self.invalid = false;
    }
}
