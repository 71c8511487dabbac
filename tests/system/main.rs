//! Whole-system tests: real daemons and real client processes.

mod doctor;
pub mod harness;
mod plain;
