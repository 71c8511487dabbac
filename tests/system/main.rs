//! Whole-system tests: real daemons and real client processes.

mod doctor;
pub mod harness;
mod lifecycle;
pub mod doctor;
mod harness;
mod dialects;
pub mod harness;
mod plain;
mod service;
mod visibility;
