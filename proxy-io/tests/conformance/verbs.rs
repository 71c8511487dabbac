//! Runs the conformance cases on the first active RDMA port. It is a program and not a test, as it
//! needs a device; `tests/suites/verbs.sh` gives it one.
//!
//! Usage: `verbs-conformance [INLINE_SIZE [PART_OF_A_NAME]]`

use std::process::ExitCode;
use std::time::Instant;

use proxy_io::fabric::conformance::{CASES, rig};
use proxy_io::fabric::{Options, verbs};

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1);
    let inline_size = arguments.next().map_or(256, |size| size.parse().expect("an inline size"));
    let filter = arguments.next().unwrap_or_default();
    let open = |options: &Options, registry: &_| {
        verbs::open(&Options { inline_size, ..options.clone() }, registry)
    };
    let subject = rig::Subject { open: &open, one_daemon: false };
    let (mut passed, mut failed) = (0, 0);
    for (name, case) in CASES.iter().filter(|case| case.0.contains(&filter)) {
        let start = Instant::now();
        let ok = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| case(subject))).is_ok();
        println!("{} {name} ({:.1?})", if ok { "ok" } else { "FAILED" }, start.elapsed());
        *(if ok { &mut passed } else { &mut failed }) += 1;
    }
    println!("{passed} passed, {failed} failed");
    if passed > 0 && failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
