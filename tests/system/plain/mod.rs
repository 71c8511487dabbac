//! Plain MIX clients of a real daemon: through our libscif, and through the SCIF emulator.
//!
//! Both libraries are set up by the environment, so each test runs in a process of its own.

mod client;
mod library;
mod replay;
mod scenarios;

use std::process::Command;

use crate::harness::{Daemon, Scratch, respawn, role, run};
use library::Scif;

/// How clients reach a daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    /// Our libscif.
    Shim,
    /// The emulator, with SENDs on `op`.
    Card,
    /// The emulator, with SENDs in the post ring.
    CardWithRing,
}

/// A daemon, and the library for reaching it.
struct Host {
    daemon: Daemon,
    scif: &'static Scif,
    scif_port: u16,
}

/// What one test's daemons and clients share.
struct World {
    way: Way,
    scif: &'static Scif,
    folder: Scratch,
    hosts: std::cell::Cell<u16>,
}

fn set_variable(name: &str, value: impl AsRef<std::ffi::OsStr>) {
    // SAFETY: the process runs one test, and only this thread reads the environment from C.
    unsafe { std::env::set_var(name, value) }
}

impl World {
    fn new(way: Way) -> Self {
        let folder = Scratch::new();
        let library = folder.path("libscif.so.0");
        if way == Way::Shim {
            let built = std::env::current_exe().unwrap().with_file_name("libmpxy_scif.so");
            std::os::unix::fs::symlink(built, &library).unwrap();
        } else {
            let mut cc = Command::new("cc");
            cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/scif"));
            cc.args("-Wall -Wextra -Werror -shared -fPIC -pthread -o".split(' ')).arg(&library);
            run(cc.args(["endpoints.c", "windows.c", "dma.c"])).succeeds();
            set_variable("SCIF_EMULATOR_NET", folder.root().file_name().unwrap());
            set_variable("SCIF_EMULATOR_NODE", "1");
        }
        Self { way, scif: Scif::load(&library), folder, hosts: 0.into() }
    }

    /// Starts a daemon that finds this world's library as its libscif.
    fn host_with(&self, settings: &[(&str, &str)]) -> Host {
        let scif_port = 68 + self.hosts.replace(self.hosts.get() + 1);
        let folder = self.folder.root().to_owned();
        let mut builder = Daemon::builder()
            .set("scif_port_id", scif_port)
            .set("mcm_op_poll", u8::from(self.way == Way::CardWithRing))
            .prepare(move |command| {
                command.env("LD_LIBRARY_PATH", &folder).env("SCIF_EMULATOR_NODE", "0");
            });
        for (key, value) in settings {
            builder = builder.set(key, value);
        }
        Host { daemon: builder.start(), scif: self.scif, scif_port }
    }

    fn host(&self) -> Host {
        self.host_with(&[])
    }
}

fn isolated(way: Way, test: fn(&World)) {
    match role() {
        Some(_) => test(&World::new(way)),
        None => drop(run(&mut respawn("plain")).succeeds()),
    }
}

macro_rules! tests {
    ($($group:ident: $way:ident { $($module:ident::$test:ident,)* })*) => {$(
        mod $group {$(
            #[test]
            fn $test() {
                super::isolated(super::Way::$way, super::$module::$test);
            }
        )*}
    )*};
}

tests! {
    shim: Shim {
        replay::recorded_runs_play_through,
        scenarios::all_operations_cross_two_daemons,
        scenarios::connections_end_in_events_that_the_client_knows,
        scenarios::a_bad_window_fails_its_request_only,
        scenarios::the_library_keeps_libscifs_promises,
    }
    card: Card {
        replay::recorded_runs_play_through,
        scenarios::all_operations_cross_two_daemons,
        scenarios::a_bad_window_fails_its_request_only,
        scenarios::the_last_byte_of_a_write_lands_last,
        scenarios::a_silent_or_broken_client_holds_nobody_up,
        scenarios::version_4_is_served_where_it_has_an_adapter,
    }
    post_ring: CardWithRing {
        scenarios::all_operations_cross_two_daemons,
        scenarios::connections_end_in_events_that_the_client_knows,
        scenarios::a_client_can_go_back_from_the_ring_to_the_stream,
    }
}
