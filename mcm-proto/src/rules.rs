//! The connection protocols, and the rules in which they differ.

/// The most private data in any of uDAPL's dialects.
pub const MAX_PRIVATE_DATA: usize = 68;

/// A connection protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Dialect {
    /// The proxy's own: datagrams, two queue pairs, rings.
    #[default]
    Mcm,
    /// uDAPL's socket manager.
    Scm,
    /// uDAPL's datagram manager.
    Ucm,
}

impl Dialect {
    /// The lower-case name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mcm => "mcm",
            Self::Scm => "scm",
            Self::Ucm => "ucm",
        }
    }

    /// The most private data that one message carries.
    pub fn max_private_data(self) -> usize {
        match self {
            Self::Mcm => 64,
            Self::Scm | Self::Ucm => MAX_PRIVATE_DATA,
        }
    }

    /// The wait after a message's `sends`-th copy is its first wait times two to this power.
    pub(crate) fn doublings(self, sends: u32) -> u32 {
        // UCM's copies leave at 0, T, 2T, 4T; MCM's at 0, T, 3T, 7T.
        sends.saturating_sub(if self == Self::Ucm { 2 } else { 1 })
    }

    /// Whether the last copy of a DREQ is given time to be answered.
    pub(crate) fn awaits_last_dreq(self) -> bool {
        self == Self::Mcm
    }

    /// Whether every peer of this dialect expects a repeated REQ to bring the REP again.
    pub(crate) fn repeats_reply(self) -> bool {
        self == Self::Ucm
    }

    /// Whether peers other than our own give a closed connection's port to the very next one.
    pub(crate) fn reuses_ports(self) -> bool {
        self == Self::Mcm
    }
}
