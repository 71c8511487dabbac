//! Whole-system tests: real daemons and real client processes.

mod dialects;
pub mod doctor;
mod bench;
mod doctor;
mod harness;
pub mod harness;
mod hosts;
mod lifecycle;
mod limits;
mod plain;
mod rogues;
mod service;
mod storms;
mod tool_errors;
mod transfer;
mod visibility;
