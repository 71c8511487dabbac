//! What the bench tells each process that it starts.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::plan::Plan;
use crate::tools::endpoint::Endpoint;

/// What a process of the bench does.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Role {
    Target,
    Busy(Duration),
    Idle(usize),
}

/// The orders of one process.
#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub role: Role,
    pub endpoint: Endpoint,
    pub to: String,
    pub service: u16,
    pub timeout: Duration,
    pub plan: Plan,
}
