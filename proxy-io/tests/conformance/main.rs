//! What every fabric must do, run on `tcp` and on `loopback`. `verbs.rs` runs the same on verbs.

#[macro_use]
mod cases;
mod control;
mod data;
mod faults;
mod rig;
mod soft;

macro_rules! tests {
    ($($module:ident::$case:ident,)*) => {
        $(#[test]
        fn $case() {
            let open = proxy_io::fabric::tcp::open;
            crate::$module::$case(crate::rig::Subject { open, one_daemon: ONE_DAEMON, inline_size: 256 });
        })*
    };
}

mod tcp {
    const ONE_DAEMON: bool = false;
    with_cases!(tests);
}

mod loopback {
    const ONE_DAEMON: bool = true;
    with_cases!(tests);
}
