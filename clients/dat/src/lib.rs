//! `libdaplompxy.so`: a DAT 2.0 provider on the client library, for unmodified uDAPL programs.
//!
//! libdat2 loads it through [`dat_provider_init`] and then calls the functions in `table`. Each
//! open IA is one client of the daemon, with one lock and one library queue. Whichever thread asks
//! for an event sorts that queue into the EVDs, so no thread of ours stands between a completion
//! and the program.
//!
//! `calls` check arguments and lock the `ia`, whose `state` is made of parts that can each be
//! understood alone.

mod abi;
mod address;
mod argument;
mod attributes;
mod calls;
mod error;
mod handle;
mod ia;
mod provider;
mod state;
mod table;

use abi::structs::ProviderInfo;
use argument::{In, Text};

/// Called by libdat2 before the first open of an IA, with the parameters from `dat.conf`.
#[unsafe(no_mangle)]
extern "C" fn dat_provider_init(info: In<ProviderInfo>, parameters: Text) {
    table::guard(|| {
        provider::register(info.get(1)?, parameters.get().unwrap_or_default(), table::table)
    });
}

/// Called by libdat2 after its last close.
#[unsafe(no_mangle)]
extern "C" fn dat_provider_fini(info: In<ProviderInfo>) {
    table::guard(|| provider::unregister(&info.get(1)?));
}
