//! The connection service, driven through its public interface on a clock of its own.

mod crowds;
mod datagram_states;
mod datagram_timers;
mod extensions;
mod garbage;
mod layouts;
mod matching;
mod mcm_transcript;
mod rig;
mod scm;
mod scm_active;
mod scm_passive;
mod strangers;
mod ucm;
mod vectors;
