//! Protection domains.

use std::io;
use std::sync::Arc;

use verbs_sys as ffi;

use super::{Context, Handle, check_destroyed, explain, verbs};

/// A protection domain.
pub struct Domain {
    pub(super) handle: Handle<ffi::ibv_pd>,
    pub context: Arc<Context>,
}

impl Domain {
    /// Creates one.
    pub fn new(context: &Arc<Context>) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let handle = Handle::new(|| unsafe { (verbs().ibv_alloc_pd)(context.handle.get()) })
            .map_err(|error| explain("create a protection domain", None, &error))?;
        Ok(Arc::new(Self { handle, context: context.clone() }))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: its children have gone, as each held it.
        check_destroyed("protection domain", unsafe {
            (verbs().ibv_dealloc_pd)(self.handle.get())
        });
    }
}
