//! Whole-system tests: real daemons and real client processes.

pub mod harness;
mod plain;
