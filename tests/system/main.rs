//! Whole-system tests: real daemons and real client processes.

mod dialects;
pub mod doctor;
mod doctor;
mod harness;
pub mod harness;
mod lifecycle;
mod plain;
mod service;
mod visibility;
