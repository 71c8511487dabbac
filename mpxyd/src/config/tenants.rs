//! The tenants: their sockets and their keys.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use proxy_io::gateway::{KeySet, Keys};

use super::{Config, TENANT_KEYS, Tenant, syntax};

/// What settings, the status and the metrics call the tenant of the main socket. Everywhere else
/// its name is empty.
pub const DEFAULT_TENANT: &str = "default";

/// A tenant's name for people.
pub fn tenant_label(name: &str) -> &str {
    if name.is_empty() { DEFAULT_TENANT } else { name }
}

/// A client socket, and who may attach there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct SocketSettings {
    /// Empty for the default tenant.
    pub tenant: String,
    pub path: PathBuf,
    pub group: Option<String>,
    pub mode: u32,
}

impl SocketSettings {
    /// The whole name of one of its keys.
    pub fn key(&self, name: &str) -> String {
        if self.tenant.is_empty() { name.into() } else { format!("tenant.{}.{name}", self.tenant) }
    }
}

impl Default for Tenant {
    fn default() -> Self {
        Self::from_text(|_| None).expect("the defaults are allowed")
    }
}

impl Config {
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

    /// The tenants' settings that are not the default, each as `key value`.
    pub(super) fn tenant_lines(&self) -> impl Iterator<Item = String> {
        self.tenants.iter().flat_map(|(name, tenant)| {
            TENANT_KEYS.iter().filter_map(move |key| {
                let value = Some((key.show)(tenant)).filter(|value| value != key.default)?;
                Some(format!("tenant.{name}.{} {}", key.name, syntax::quote(value)))
            })
        })
    }

    pub(super) fn validate_tenants(&self) -> anyhow::Result<()> {
        for (name, tenant) in &self.tenants {
            let Tenant { socket_path, socket_group, socket_mode, key_file, .. } = tenant;
            if name == DEFAULT_TENANT {
                ensure!(
                    (socket_path, socket_group, socket_mode, key_file)
                        == (&None, &None, &None, &None),
                    "tenant.default takes only limits and rates: its socket and its key are set \
                     by socket_path, socket_group, socket_mode and key_file"
                );
            } else {
                // A misspelt name would otherwise leave the real tenant without its limit.
                ensure!(
                    socket_path.is_some(),
                    "tenant {name} has settings, but no tenant.{name}.socket_path"
                );
            }
        }
        let mut owners = BTreeMap::new();
        for socket in self.tenant_sockets().chain([self.main_socket()]) {
            if let Some(other) = owners.insert(socket.path.clone(), socket.tenant.clone()) {
                let (path, name) = (socket.path.display(), tenant_label(&socket.tenant));
                bail!("the tenants {other} and {name} have the same socket, {path}");
            }
        }
        Ok(())
    }
}
