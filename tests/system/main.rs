//! Whole-system tests: real daemons and real client processes.

mod bench;
mod budgets;
mod descriptors;
mod dialects;
mod doctor;
mod environment;
mod garbage;
pub mod harness;
mod hosts;
mod library;
mod lifecycle;
mod limits;
mod peer_users;
mod plain;
mod rogues;
mod scale;
mod service;
mod stalls;
mod storms;
mod streams;
mod tenants;
mod tool_errors;
mod transfer;
mod upgrade;
mod visibility;
