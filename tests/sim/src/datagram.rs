//! The datagrams between connection services, and what happens to them on the way.

use std::time::Instant;

use mcm_proto::Dialect;

#[derive(Clone, Debug)]
pub struct Datagram {
    pub due: Instant,
    pub dialect: Dialect,
    /// A LID, which is a machine's number plus one.
    pub to: u16,
    pub bytes: Vec<u8>,
    /// What goes beside it between two of our daemons.
    pub extension: Option<mcm_proto::Extension>,
}

impl Datagram {
    fn word(&self, at: usize) -> u16 {
        self.bytes.get(at..at + 2).map_or(0, |word| u16::from_be_bytes([word[0], word[1]]))
    }

    pub fn is(&self, op: mcm_proto::Op) -> bool {
        self.word(2) == op as u16
    }

    pub fn service(&self) -> u16 {
        self.word(6)
    }
}

/// What happens to datagrams, in percent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub lost: u8,
    pub repeated: u8,
    pub delayed: u8,
    /// Extensions are struck out, so each daemon takes the other for an original.
    pub plain: bool,
    /// This op is put aside, in the world's `withheld`.
    pub withhold: Option<mcm_proto::Op>,
}
