//! Whole-system tests: real daemons and real client processes.

mod bench;
mod descriptors;
mod dialects;
mod doctor;
mod garbage;
pub mod harness;
mod hosts;
mod library;
mod lifecycle;
mod limits;
mod plain;
mod rogues;
mod scale;
mod service;
mod storms;
mod tool_errors;
mod transfer;
mod visibility;
