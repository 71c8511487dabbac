//! The connection service.
#![allow(missing_docs, unused_variables)]

use std::time::Instant;

use crate::{Action, Command, Dialect, PortId, PortInfo, Route, ServiceSettings, StreamEvent};

/// The connection service.
#[derive(Debug)]
pub struct Service {}

impl Service {
    pub fn new(settings: ServiceSettings, seed: u64) -> Self {
        Self {}
    }
    pub fn set_ports(&mut self, ports: Vec<PortInfo>) {}
    pub fn handle_command(&mut self, now: Instant, command: Command) {}
    pub fn handle_datagram(
        &mut self,
        now: Instant,
        port: PortId,
        dialect: Dialect,
        from: Option<Route>,
        bytes: &[u8],
    ) {
    }
    pub fn handle_resolved(&mut self, now: Instant, token: u64, result: Result<Route, String>) {}
    pub fn handle_unreachable(&mut self, now: Instant, route: Route, cause: &str) {}
    pub fn handle_stream(&mut self, now: Instant, event: StreamEvent) {}
    pub fn handle_timeout(&mut self, now: Instant) {}
    pub fn poll_action(&mut self) -> Option<Action> {
        None
    }
    pub fn poll_deadline(&self) -> Option<Instant> {
        None
    }
    /// Each counter's name, meaning and value.
    pub fn counters(&self) -> Vec<(&'static str, &'static str, u64)> {
        Vec::new()
    }
}
