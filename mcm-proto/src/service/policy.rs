//! Who may deal with a peer that has proved no key.
//!
//! A client may have no network of its own. It must not borrow the daemon's to send bytes of its
//! choice to an arbitrary address, nor be reached by strangers, unless the operator says so.

use super::listeners::Space;
use crate::{Dialect, KeyPolicy, Principal, Purpose, ServiceSettings};

/// Why a space's dialect cannot serve its purpose or its tenant, if it cannot.
pub(super) fn misfit(space: Space) -> Option<&'static str> {
    if space.dialect != Dialect::Mcm && space.purpose != Purpose::Service {
        Some("only MCM connects bare ids and numbered queue pairs")
    } else if space.dialect == Dialect::Scm && !space.tenant.is_default() {
        Some("SCM cannot keep tenants apart, so only the default tenant may use it")
    } else {
        None
    }
}

/// Why a client may not use SCM, if it may not.
pub(super) fn bars_scm(settings: &ServiceSettings, client: &Principal) -> Option<&'static str> {
    (!settings.allow_scm && !client.local).then_some(
        "SCM has no authentication, so a client that is not the daemon's own user, in the daemon's \
         network namespace, may use it only with `allow_scm 1` in the daemon's configuration",
    )
}

/// Whether a client's request may go to a peer on an adapter that proves no key.
pub(super) fn may_call_strangers(keys: KeyPolicy, client: &Principal) -> bool {
    keys.allow_unauthenticated || client.local
}

/// Why a request from such a peer may not reach a listener, if it may not. `plain` says whether the
/// listener's client speaks plain MIX.
pub(super) fn bars_stranger(keys: KeyPolicy, plain: bool) -> Option<&'static str> {
    match (keys.allow_unauthenticated, keys.keyed, plain) {
        (true, _, _) | (false, false, true) => None,
        (false, true, _) => Some("it has not proved the key (see `allow_unauthenticated`)"),
        (false, false, false) => Some(
            "without a `key_file`, the fabric reaches only plain MIX clients (see \
             `allow_unauthenticated`)",
        ),
    }
}
