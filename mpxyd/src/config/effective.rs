//! What `auto` stands for on this host, and the settings in the form that each part takes.

use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use nix::unistd::geteuid;
use proxy_core::{Limits, Settings};

use super::{Config, KEYS, syntax};

/// The socket of the system's daemon.
pub const SYSTEM_SOCKET: &str = "/run/mpxyd/mpxyd.sock";

fn default_socket() -> PathBuf {
    let service = std::env::var_os("RUNTIME_DIRECTORY").is_some_and(|dir| dir == "/run/mpxyd");
    if service || geteuid().is_root() { SYSTEM_SOCKET.into() } else { user_socket_path() }
}

fn user_socket_path() -> PathBuf {
    match std::env::var_os("XDG_RUNTIME_DIR") {
        Some(dir) => Path::new(&dir).join("mpxyd/mpxyd.sock"),
        None => format!("/tmp/mpxyd-{}/mpxyd.sock", geteuid()).into(),
    }
}

fn millis(count: u32) -> Duration {
    Duration::from_millis(count.into())
}

impl Config {
    /// The client socket.
    pub fn socket(&self) -> PathBuf {
        self.socket_path.clone().unwrap_or_else(default_socket)
    }

    /// Its permissions.
    pub fn mode(&self) -> u32 {
        self.socket_mode.unwrap_or_else(|| match self.socket_group {
            Some(_) => 0o660,
            None if self.socket() == Path::new(SYSTEM_SOCKET) => 0o666,
            None => 0o600,
        })
    }

    /// The lock that goes with the socket.
    pub fn socket_lock(&self) -> PathBuf {
        self.socket().with_added_extension("pid")
    }

    /// The log of a detached daemon, if none is named.
    pub fn detached_log(&self) -> PathBuf {
        match self.socket() {
            socket if socket == Path::new(SYSTEM_SOCKET) => "/var/log/mpxyd.log".into(),
            socket => socket.with_added_extension("log"),
        }
    }

    /// The `log_level` bits, with the one that `mcm_perf_profile` stands for.
    pub fn log_bits(&self) -> u32 {
        self.log_level | if self.mcm_perf_profile { 0x10 } else { 0 }
    }

    /// The number of worker threads.
    pub fn worker_count(&self) -> u16 {
        let cpus = || std::thread::available_parallelism().map_or(1, usize::from);
        self.workers.unwrap_or_else(|| (cpus() / 8).clamp(1, 8) as u16)
    }

    /// `hello_timeout_ms`.
    pub fn hello_timeout(&self) -> Duration {
        millis(self.hello_timeout_ms)
    }

    /// Checks what no single key can tell.
    pub fn validate(&self) -> anyhow::Result<()> {
        ensure!(
            self.listen.ip().to_canonical().is_loopback()
                || self.key_file.is_some()
                || self.allow_unauthenticated,
            "listen {} can be reached from other hosts: set key_file (`mpxyd keygen FILE` makes \
             one), or set allow_unauthenticated 1",
            self.listen
        );
        Ok(())
    }

    /// The settings of the workers.
    pub fn core_settings(&self, listen: SocketAddr, staging_budget: Option<u64>) -> Settings {
        Settings {
            listen,
            max_message: self.max_message_mb << 20,
            pool_size: u64::from(self.buffer_pool_mb) << 20,
            segment_size: self.buffer_segment_size,
            inline_threshold: self.buffer_inline_threshold,
            tx_depth: self.proxy_tx_depth,
            ring_slots: self.proxy_rx_depth,
            max_pending_reads: self.mcm_rr_max_pending,
            eager_completion: self.mcm_eager_completion,
            log_counters: self.mcm_counters,
            traffic_class: self.traffic_class,
            service_level: self.service_level,
            mtu: self.mtu,
            drain_timeout: millis(self.disconnect_timeout_ms),
            staging_budget,
            limits: Limits {
                pinned_per_user: self.max_pinned_per_user,
                pinned_total: self.max_pinned_total,
                memory_per_client: self.max_memory_per_client,
                regions_per_client: self.max_regions_per_client,
                qps_per_client: self.max_qps_per_client,
                requests_per_client: self.max_requests_per_client,
                bytes_per_second: self.max_bytes_per_second,
                operations_per_second: self.max_operations_per_second,
            },
        }
    }
}

/// The effective settings, sorted, `key value` a line. It reads back as a configuration file.
impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let effective = Self {
            socket_path: Some(self.socket()),
            socket_mode: Some(self.mode()),
            lock_file: self.lock_file.clone().or_else(|| Some(self.socket_lock())),
            workers: Some(self.worker_count()),
            ..self.clone()
        };
        let mut keys: Vec<_> = KEYS.iter().collect();
        keys.sort_by_key(|key| key.name);
        keys.iter().try_for_each(|key| {
            writeln!(f, "{} {}", key.name, syntax::quote((key.show)(&effective)))
        })
    }
}
