//! What `auto` stands for on this host, and the settings in the form that each part takes.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use mcm_proto::{Retries, ServiceSettings};
use mix_shm::{SYSTEM_SOCKET, user_socket};
use proxy_core::Settings;
use proxy_io::fabric::Options;
use proxy_io::gateway::{KeySet, Keyring, Keys, Lids};

use super::{Config, HostLimits, KEYS, SocketSettings, limits, syntax, tenants};

fn default_socket() -> PathBuf {
    let service = std::env::var_os("RUNTIME_DIRECTORY").is_some_and(|dir| dir == "/run/mpxyd");
    if service { SYSTEM_SOCKET.into() } else { user_socket() }
}

fn millis(count: u32) -> Duration {
    Duration::from_millis(count.into())
}

// The table in `keys` generates the struct. Beside it, these would make a circle with `tenants`.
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

    /// The main socket.
    pub fn main_socket(&self) -> SocketSettings {
        let (path, group) = (self.socket(), self.socket_group.clone());
        SocketSettings { tenant: String::new(), path, group, mode: self.mode() }
    }

    /// The sockets of the tenants that have names.
    pub fn tenant_sockets(&self) -> impl Iterator<Item = SocketSettings> {
        self.tenants.iter().filter_map(|(name, tenant)| {
            let automatic = if tenant.socket_group.is_some() { 0o660 } else { 0o600 };
            Some(SocketSettings {
                tenant: name.clone(),
                path: tenant.socket_path.clone()?,
                group: tenant.socket_group.clone(),
                mode: tenant.socket_mode.unwrap_or(automatic),
            })
        })
    }

    /// Reads the daemon's `key_file`, and those of its tenants.
    pub fn keys(&self) -> anyhow::Result<KeySet> {
        let daemon = match &self.key_file {
            Some(path) => Keys::load(path)?,
            None => Keys::implicit(self.allow_unauthenticated)?,
        };
        let mut tenants = BTreeMap::new();
        for (name, tenant) in &self.tenants {
            if let Some(path) = &tenant.key_file {
                let keys = Keys::load(path).with_context(|| format!("tenant.{name}.key_file"))?;
                tenants.insert(name.clone(), keys);
            }
        }
        Ok(KeySet { daemon, tenants })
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

    /// The settings that differ from the defaults, each as a line of a file.
    pub fn changed_lines(&self) -> Vec<String> {
        let changed = KEYS.iter().filter_map(|key| {
            let (value, (default, _)) = ((key.show)(self), (key.check)(key.default)?);
            (value != default).then(|| format!("{} {}", key.name, syntax::quote(value)))
        });
        changed.chain(tenants::lines(self)).collect()
    }

    /// The same, on one line.
    pub fn changes(&self) -> String {
        let lines = self.changed_lines();
        if lines.is_empty() { "none".into() } else { lines.join(", ") }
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
        tenants::validate(self)
    }

    /// The settings of the fabric. Reads `key_file`.
    pub fn fabric_options(&self) -> anyhow::Result<Options> {
        Ok(Options {
            listen: self.listen,
            inherited: None,
            keys: Keyring::new(self.keys()?),
            encrypt: self.encryption,
            lids: Lids(self.lid_table.clone()),
            device: self.device.clone(),
            gid_index: self.gid_index,
            pkey: self.pkey,
            service_level: self.service_level.unwrap_or(0),
            traffic_class: self.traffic_class.unwrap_or(0),
            inline_size: self.mcm_ib_inline,
            cm_depth: self.mcm_depth,
            signal_rate: self.mcm_rw_signal_rate,
            peer_timeout: millis(self.peer_timeout_ms),
            half_open_limit: self.max_half_open as usize,
        })
    }

    /// The settings of the connection service.
    pub fn service_settings(&self, listen: SocketAddr) -> ServiceSettings {
        let fixed = ServiceSettings::default();
        ServiceSettings {
            listen,
            allow_scm: self.allow_scm,
            mcm: Retries {
                request: millis(self.mcm_req_timeout_ms),
                reply: millis(self.mcm_rep_timeout_ms),
                sends: self.mcm_retry_count,
                disconnect: millis(self.cm_disconnect_timeout_ms),
                ..fixed.mcm
            },
            ucm: Retries {
                request: millis(self.ucm_req_timeout_ms),
                reply: millis(self.ucm_rep_timeout_ms),
                sends: self.ucm_retry_count,
                ..fixed.ucm
            },
            step_timeout: millis(self.cm_step_timeout_ms),
            answer_timeout: millis(self.cm_answer_timeout_ms),
            linger: millis(self.cm_linger_ms),
            max_half_open: self.max_half_open as usize,
            max_lingering: self.cm_max_lingering as usize,
            window: self.cm_window as usize,
            workers: self.worker_count(),
        }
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
            drain_timeout: millis(self.drain_timeout_ms),
            peer_timeout: millis(self.peer_timeout_ms),
            workers: self.worker_count(),
            staging_budget,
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
            ..limits::sized_for(self, &HostLimits::measure(0))
        };
        let line =
            |key: &super::Key| format!("{} {}", key.name, syntax::quote((key.show)(&effective)));
        let mut lines: Vec<_> = KEYS.iter().map(line).chain(tenants::lines(self)).collect();
        lines.sort();
        lines.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}
