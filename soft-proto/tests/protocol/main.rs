//! The protocol over pipes in memory, with a clock of its own. What every fabric must do is
//! tested on the real transports, by `proxy-io`.

mod answers;
mod looks;
mod receives;
mod rig;
mod shared;
mod stalls;
mod trains;
