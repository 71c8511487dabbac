//! `libdaplompxy.so`: a DAT 2.0 provider on the client library, for unmodified uDAPL programs.
//!
//! libdat2 loads it through [`dat_provider_init`] and then calls the functions in `table`. Each
//! open IA is one client of the daemon, with one lock and one library queue. Whichever thread asks
//! for an event sorts that queue into the EVDs (`dispatch`), so no thread of ours stands between a
//! completion and the program.

mod abi;
mod address;
mod argument;
mod attributes;
mod cno;
mod connect;
mod dispatch;
mod ep;
mod error;
mod evd;
mod extension;
mod handle;
mod ia;
mod listen;
mod memory;
mod post;
mod provider;
mod receive;
mod srq;
mod table;

use abi::structs::ProviderInfo;
use argument::{In, Text};

/// Called by libdat2 before the first open of an IA, with the parameters from `dat.conf`.
#[unsafe(no_mangle)]
extern "C" fn dat_provider_init(info: In<ProviderInfo>, parameters: Text) {
    table::guard(|| provider::register(info.get(1)?, parameters.get().unwrap_or_default()));
}

/// Called by libdat2 after its last close.
#[unsafe(no_mangle)]
extern "C" fn dat_provider_fini(info: In<ProviderInfo>) {
    table::guard(|| provider::unregister(&info.get(1)?));
}
