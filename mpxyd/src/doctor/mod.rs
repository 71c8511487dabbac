//! `mpxyd doctor`: what this host has and lacks, and how to mend it.

mod adapters;
mod peer;
mod report;
mod self_test;
mod service;
mod sysfs;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use proxy_io::fabric::host::SYSFS_DEVICES;
use proxy_io::fabric::{Options, verbs};

use self::report::Report;
use crate::config::{Config, ConfigArgs};

/// `mpxyd doctor`.
#[derive(Debug, clap::Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// The daemon's socket [default: MPXYD_SOCKET, then the one that the settings name]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Also try the way to another host's daemon: UDP, TCP, the key, version and fabric, and a
    /// large packet each way
    #[arg(long, value_name = "HOST[:PORT]")]
    to: Option<String>,
    /// Also move data through this host's RDMA adapters, and check every kind of request. Give
    /// TEXT to run only the checks that have it in their names
    #[arg(long, value_name = "TEXT", num_args = 0..=1, default_missing_value = "")]
    self_test: Option<String>,
}

/// The settings that bear on an adapter. The key, which this user may not read, is not among them.
fn adapter_options(config: &Config) -> Options {
    Options {
        listen: config.listen,
        device: config.device.clone(),
        gid_index: config.gid_index,
        pkey: config.pkey,
        service_level: config.service_level.unwrap_or(0),
        traffic_class: config.traffic_class.unwrap_or(0),
        inline_size: config.mcm_ib_inline,
        cm_depth: config.mcm_depth,
        signal_rate: config.mcm_rw_signal_rate,
        ..Options::default()
    }
}

impl DoctorArgs {
    /// Runs the command. It fails if any finding does.
    pub fn run(self) -> anyhow::Result<()> {
        let mut report = Report::default();
        let mut config = service::settings(&self.config, &mut report)?;
        let named = self.socket.or(std::env::var_os("MPXYD_SOCKET").map(PathBuf::from));
        let socket = named.filter(|path| !path.as_os_str().is_empty());
        let daemon = service::daemon(&mut config, socket, &mut report);
        let options = adapter_options(&config);
        let host = adapters::Host {
            devices: sysfs::devices(Path::new(SYSFS_DEVICES)),
            open: &|name| verbs::try_device(name, &options).map(drop),
            find_port: &|| verbs::find_usable_port(&options),
            running: daemon.as_ref().map(|status| status.fabric.clone()),
        };
        let verbs = adapters::examine(&config, &host, &mut report);
        service::memlock(daemon.as_ref(), verbs, &mut report);
        service::scif(&mut report);
        if let Some(host) = &self.to {
            peer::examine(host, &config, verbs, &mut report);
        }
        write!(io::stdout(), "{report}")?;
        let mut failures = report.failures();
        if let Some(filter) = self.self_test {
            failures += self_test::run(&options, &filter.replace(' ', "_"), &mut io::stdout())?;
        }
        match failures {
            0 => Ok(()),
            1 => anyhow::bail!("1 problem needs mending"),
            count => anyhow::bail!("{count} problems need mending"),
        }
    }
}
