//! The configuration: its keys, its file, and what follows from them.

mod effective;
mod environment;
mod keys;
mod kinds;
mod limits;
mod reader;
mod reload;
mod syntax;
mod tenants;
#[cfg(test)]
mod tests;

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

pub use environment::Environment;
pub use keys::{Config, FabricChoice, KEYS, Key, TENANT_KEYS, Tenant};
pub use kinds::{DEFAULT_PORT, LogTarget};
pub use limits::{HostLimits, TenantLimits, daemon_caps, tenant_limits};
pub use reader::{Invalid, Loaded, parse};
pub use reload::{needing_restart, reloaded};
pub use tenants::{DEFAULT_TENANT, SocketSettings, tenant_label};

const DEFAULT_FILE: &str = "/etc/mpxyd.conf";
const MAX_FILE_SIZE: u64 = 16 << 20;

/// Where the settings come from.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct ConfigArgs {
    /// Read the settings from FILE instead of /etc/mpxyd.conf
    #[arg(short = 'O', long = "config", value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// Override one setting; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

impl ConfigArgs {
    /// The file to read.
    pub fn path(&self) -> &Path {
        self.file.as_deref().unwrap_or(Path::new(DEFAULT_FILE))
    }

    /// Reads the settings. Only the default file may be missing.
    pub fn read(&self) -> anyhow::Result<Loaded> {
        self.read_in(&Environment::current())
    }

    /// The same, with the paths and host names of `environment`.
    pub fn read_in(&self, environment: &Environment) -> anyhow::Result<Loaded> {
        let path = self.path();
        let mut contents = Vec::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut contents));
        match read {
            Err(error) if error.kind() == ErrorKind::NotFound && self.file.is_none() => {}
            read => {
                let size = read.with_context(|| format!("cannot read {}", path.display()))?;
                ensure!(size as u64 <= MAX_FILE_SIZE, "{} is over 16 MiB", path.display());
            }
        }
        let name = path.display().to_string();
        let mut loaded = reader::parse_in(environment, &name, &contents, &self.set)?;
        loaded.config.socket_path = loaded.config.socket_path.or(environment.socket.clone());
        Ok(loaded)
    }

    /// The same, with the warnings on standard error.
    pub fn load(&self) -> anyhow::Result<Config> {
        let Loaded { config, warnings } = self.read()?;
        for warning in warnings {
            eprintln!("mpxyd: warning: {warning}");
        }
        Ok(config)
    }
}
