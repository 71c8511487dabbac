//! The mpxyd daemon and its tools: command line, configuration, threads and status.
//!
//! This is a library only so that tests and fuzzers can reach its parts. Programs that want RDMA
//! use `mix-client`.
#![forbid(unsafe_code)]

pub mod admin;
pub mod cli;
pub mod config;
mod daemon;
mod doctor;
mod manual;
pub mod status;
mod stdio;
mod tools;
