//! libibverbs and librdmacm over mpxyd, for programs that were written for an adapter.
//!
//! One library holds both interfaces, and translates their calls into those of
//! [`mix_client::raw`]. Each open device is a client of the daemon. Every object is a Rust
//! structure that starts with the one that C knows, so a program's pointer leads to both.
//!
//! `mpxyd run` preloads it into a program and all its children, so it does nothing until it is
//! called.

#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

#[macro_use]
mod export;

mod address;
mod channel;
mod cm;
mod context;
mod cq;
mod device;
mod exit;
mod memory;
mod names;
mod post;
mod private;
mod qp;
mod query;
mod report;
mod srq;
mod unsupported;
