//! The tenants: their names, their sockets, and what makes a set of them sound.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{bail, ensure};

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

/// The tenants' settings that are not the default, each as `key value`.
pub(super) fn lines(config: &Config) -> impl Iterator<Item = String> {
    config.tenants.iter().flat_map(|(name, tenant)| {
        TENANT_KEYS.iter().filter_map(move |key| {
            let value = Some((key.show)(tenant)).filter(|value| value != key.default)?;
            Some(format!("tenant.{name}.{} {}", key.name, syntax::quote(value)))
        })
    })
}

/// Checks what no single key of a tenant can tell.
pub(super) fn validate(config: &Config) -> anyhow::Result<()> {
    for (name, tenant) in &config.tenants {
        let Tenant { socket_path, socket_group, socket_mode, key_file, .. } = tenant;
        if name == DEFAULT_TENANT {
            ensure!(
                (socket_path, socket_group, socket_mode, key_file) == (&None, &None, &None, &None),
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
    for socket in config.tenant_sockets().chain([config.main_socket()]) {
        if let Some(other) = owners.insert(socket.path.clone(), socket.tenant.clone()) {
            let (path, name) = (socket.path.display(), tenant_label(&socket.tenant));
            bail!("the tenants {other} and {name} have the same socket, {path}");
        }
    }
    Ok(())
}
