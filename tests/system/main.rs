//! Whole-system tests: real daemons and real client processes.

mod doctor;
pub mod harness;
mod lifecycle;
mod plain;
mod service;
mod visibility;
