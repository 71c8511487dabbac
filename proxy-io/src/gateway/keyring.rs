//! The keys of a daemon and its tenants, shared by all its threads and replaced on a reload.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;

use super::keys::Keys;

/// All the keys that the settings name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeySet {
    /// Those of `key_file`, or else [`Keys::implicit`].
    pub daemon: Keys,
    /// Those of the tenants that have a `key_file` of their own.
    pub tenants: BTreeMap<String, Keys>,
}

impl KeySet {
    /// The keys that a peer must prove to reach `tenant`. The default tenant's name is empty.
    pub fn keys(&self, tenant: &str) -> &Keys {
        self.tenants.get(tenant).unwrap_or(&self.daemon)
    }

    /// The daemon's keys, then each tenant's.
    pub fn all(&self) -> impl Iterator<Item = &Keys> {
        [&self.daemon].into_iter().chain(self.tenants.values())
    }
}

impl From<Keys> for KeySet {
    fn from(daemon: Keys) -> Self {
        Self { daemon, tenants: BTreeMap::new() }
    }
}

/// A handle on the current [`KeySet`]. Clones share it. Only handshakes read it.
#[derive(Clone, Debug)]
pub struct Keyring(Arc<RwLock<Arc<KeySet>>>);

impl Keyring {
    /// One that holds `keys`.
    pub fn new(keys: impl Into<KeySet>) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(keys.into()))))
    }

    /// Makes new handshakes use `keys`. Connections that exist go on.
    pub fn replace(&self, keys: KeySet) {
        *self.0.write() = Arc::new(keys);
    }

    /// The keys as they are now.
    pub fn current(&self) -> Arc<KeySet> {
        self.0.read().clone()
    }

    /// See [`KeySet::keys`].
    pub fn keys(&self, tenant: &str) -> Keys {
        self.current().keys(tenant).clone()
    }

    /// See [`KeySet::all`].
    pub fn all(&self) -> Vec<Keys> {
        self.current().all().cloned().collect()
    }
}

/// Only the public key.
impl Default for Keyring {
    fn default() -> Self {
        Self::new(Keys::public())
    }
}
