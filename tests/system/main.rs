//! Whole-system tests: real daemons and real client processes.

pub mod doctor;
mod harness;
mod plain;
