//! A connection's one outgoing message, with its extension.

use crate::dialect::Draft;
use crate::{Extension, Offer, Op, Packet, PrivateData, Purpose};

#[derive(Clone, Debug)]
pub(super) struct Outgoing {
    pub draft: Draft,
    pub extension: Extension,
}

impl Outgoing {
    /// Puts our offer in. See [`Draft::state`] for `keep_lid`.
    pub fn state(&mut self, offer: &Offer, keep_lid: bool) {
        self.draft.state(offer, keep_lid);
        self.set_private(&offer.private);
        if let Some(principal) = &offer.principal {
            (self.extension.uid, self.extension.user) = (principal.uid, principal.user.clone());
        }
    }

    pub fn set_private(&mut self, data: &PrivateData) {
        if self.extension.purpose == Purpose::Id {
            self.extension.private.clone_from(data);
            self.draft.set_private(&[]);
        } else {
            self.draft.set_private(data);
        }
    }

    /// The datagram for `op`, with only what that op carries.
    pub fn encode(&self, op: Op) -> (Packet, Extension) {
        let mut extension = self.extension.clone();
        if !op.has_data() {
            extension.private.clear();
        }
        if !matches!(op, Op::Req | Op::Rep) {
            (extension.uid, extension.user) = Default::default();
        }
        (self.draft.encode(op), extension)
    }
}
