//! The tokens of the control thread. Those from `FABRIC_TOKENS` up are the network's.

use std::ops::Range;

use mio::Token;

pub const MAIL: Token = Token(0);
pub const SIGNALS: Token = Token(1);
pub const METRICS: Token = Token(2);
pub const SCIF: Token = Token(3);
pub const KEEPER: Token = Token(4);
pub const GREETINGS: Range<usize> = 1 << 56..2 << 56;
pub const SESSIONS: Range<usize> = 2 << 56..3 << 56;
pub const SCM: Range<usize> = 3 << 56..4 << 56;
pub const CLIENT_SOCKETS: Range<usize> = 4 << 56..5 << 56;
