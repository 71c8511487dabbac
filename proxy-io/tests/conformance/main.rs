//! The conformance cases on `tcp` and on `loopback`, and what only those two must do.

mod soft;

macro_rules! tests {
    ($($module:ident::$case:ident,)*) => {
        $(#[test]
        fn $case() {
            use proxy_io::fabric::{conformance, tcp};
            let subject = conformance::rig::Subject { open: &tcp::open, one_daemon: ONE_DAEMON };
            conformance::$module::$case(subject);
        })*
    };
}

mod tcp {
    const ONE_DAEMON: bool = false;
    proxy_io::with_conformance_cases!(tests);
}

mod loopback {
    const ONE_DAEMON: bool = true;
    proxy_io::with_conformance_cases!(tests);
}
