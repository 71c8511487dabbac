//! `libmpxy`: the C interface to the client library's `raw` layer.
//!
//! `include/mpxy.h` is generated from these modules, and opens with the rules that all calls share.
//! Every pointer that C passes must be null or valid for the length of the call: that is the safety
//! contract of each function here, and "the caller's contract" in the comments.
#![allow(non_camel_case_types, reason = "the types have their C names")]
#![allow(missing_docs, reason = "one comment covers a run of constants in the header")]
#![allow(clippy::missing_safety_doc, reason = "all share the contract above")]

mod address;
mod client;
mod connection;
mod edge;
mod error;
mod memory;
mod qp;
mod queue;
mod work;

pub use {address::*, client::*, connection::*, error::*, memory::*, qp::*, queue::*, work::*};
