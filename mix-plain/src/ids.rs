//! The ids by which a client knows its objects.

use mix_proto::v5::status;

/// Ids of one kind, counted from 1 and never used twice.
#[derive(Default)]
pub struct Ids(u32);

impl Ids {
    /// The next, while there is one.
    pub fn take(&mut self) -> Option<u32> {
        self.0 = self.0.checked_add(1)?;
        Some(self.0)
    }

    /// The next and the status to report it with, if `held` is below `most`; otherwise 0.
    pub fn within(&mut self, held: usize, most: u32) -> (u32, u8) {
        let id = self.take().filter(|_| held < most as usize);
        id.map_or((0, status::NO_MEMORY), |id| (id, status::SUCCESS))
    }
}
