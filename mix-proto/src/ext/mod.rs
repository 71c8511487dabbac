//! The local link's greeting and the ring extension, as `docs/protocol.md` describes them.
//!
//! Requests travel on the op stream, where descriptors can go with them. Everything else is a
//! record in a shared ring, made of 64-bit words in the machine's byte order.

mod greeting;
mod notice;
mod record;
mod request;
#[cfg(test)]
mod tests;
mod wire;

pub use greeting::{Extent, Hello, Layout, Role, VERSION, Welcome, control};
pub use notice::{
    MAX_NOTICE_WORDS, Notice, encode_completion, encode_delivery, encode_event, encode_reply,
    notice_words,
};
pub use record::{
    JOB_WORDS, MAX_DATAGRAM_WORDS, MAX_SUBMISSION_WORDS, Scratch, Submission, carrying_words,
    decode_datagram, decode_job, decode_result, encode_carrying, encode_datagram, encode_job,
    encode_post, encode_receive, encode_result, record_words,
};
pub use request::{Header, MAX_PIECES, WireRequest, decode_request, encode_request};
pub use wire::{MAX_BODY, Malformed};
