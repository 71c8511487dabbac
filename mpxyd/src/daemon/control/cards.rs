//! Clients on coprocessor cards, and what plain MIX clients on either link are told.

use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::Registry;
use proxy_core::Settings;
use proxy_io::Network;
use proxy_io::link::plain::Profile;
use proxy_io::link::scif::{Arrival, Listener, OpenError, Options};
use tracing::{info, warn};

use super::tokens;
use crate::config::Config;

pub struct Cards {
    pub profile: Arc<Profile>,
    settings: Arc<Settings>,
    listener: Option<Listener>,
    ready: bool,
}

impl Cards {
    /// One that does not listen yet.
    pub fn new(config: &Config, settings: &Arc<Settings>, network: &dyn Network) -> Self {
        let profile = Arc::new(Profile {
            any_device: network.name() == "tcp",
            proxy_in: config.mcm_proxy_in,
            same_socket: [config.mcm_mic0_mss, config.mcm_mic1_mss],
            retries: config.mcm_retry_count,
            request_timeout: Duration::from_millis(config.mcm_req_timeout_ms.into()),
            reply_timeout: Duration::from_millis(config.mcm_rep_timeout_ms.into()),
            cpu: cpu(),
        });
        Self { profile, settings: settings.clone(), listener: None, ready: false }
    }

    /// Listens on SCIF, if this host has it. Its other clients do not depend on that.
    pub fn listen(&mut self, config: &Config, registry: &Registry) {
        let options = Options {
            port: config.scif_port_id,
            backlog: config.scif_listen_qlen,
            post_ring: config.mcm_op_poll,
            timeout: config.hello_timeout(),
        };
        let listener = Listener::open(
            options,
            self.settings.clone(),
            self.profile.clone(),
            registry,
            tokens::SCIF,
        );
        match &listener {
            Ok(listener) => info!(target: "life", "listening on SCIF port {}", listener.port()),
            Err(OpenError::Absent(why)) => info!(target: "life", "the SCIF link is off: {why}"),
            Err(error) => warn!("the SCIF link is off: {error}"),
        }
        self.listener = listener.ok();
    }

    pub fn ready(&mut self) {
        self.ready = true;
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.listener.as_ref()?.deadline()
    }

    /// The clients that have arrived.
    pub fn poll(&mut self, now: Instant, registry: &Registry) -> Vec<Arrival> {
        let due = std::mem::take(&mut self.ready) || self.deadline().is_some_and(|due| due <= now);
        let listener = self.listener.as_mut().filter(|_| due);
        listener.map(|listener| listener.poll(now, registry)).unwrap_or_default()
    }
}

/// The host's CPU family and model. A client shows them as provider attributes.
fn cpu() -> (u32, u32) {
    let Ok(file) = std::fs::File::open("/proc/cpuinfo") else { return (0, 0) };
    let first: Vec<_> = BufReader::new(file).lines().map_while(Result::ok).take(10).collect();
    let field = |name: &str| {
        let mut pairs = first.iter().filter_map(|line| line.split_once(':'));
        pairs.find(|(key, _)| key.trim() == name).and_then(|(_, value)| value.trim().parse().ok())
    };
    (field("cpu family").unwrap_or(0), field("model").unwrap_or(0))
}
