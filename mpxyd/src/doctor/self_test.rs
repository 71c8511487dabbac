//! `mpxyd doctor --self-test`: the fabric's conformance cases on this host's own adapters.

use std::any::Any;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;

use mcm_proto::{DeviceLimits, PortInfo};
use proxy_io::fabric::conformance::CASES;
use proxy_io::fabric::conformance::rig::{Lacks, Subject};
use proxy_io::fabric::{Options, verbs};

/// Runs the cases whose names contain `filter` on each port that `options` select, and writes a
/// line as each ends. Returns the number of failures.
pub fn run(options: &Options, filter: &str, out: &mut impl Write) -> anyhow::Result<usize> {
    anyhow::ensure!(
        CASES.iter().any(|case| case.0.contains(filter)),
        "no check of the self-test has {filter:?} in its name"
    );
    let system = nix::sys::utsname::uname()?;
    let (kernel, machine) = (system.release().display(), system.machine().display());
    writeln!(
        out,
        "\nself-test of mpxyd {} on Linux {kernel} {machine}",
        env!("CARGO_PKG_VERSION")
    )?;
    let (mut tested, mut failures) = (0, 0);
    for (name, ports) in verbs::try_devices(options)? {
        if let Err(error) = &ports {
            writeln!(out, "skip  {name}: {error}")?;
        }
        for port in ports.unwrap_or_default() {
            match port.problem {
                Some(problem) => writeln!(out, "skip  {name} port {} {problem}", port.info.number)?,
                None => {
                    describe(&port, out)?;
                    failures += test_port(&port, options, filter, out)?;
                    tested += 1;
                }
            }
        }
    }
    if tested == 0 {
        writeln!(out, "FAIL  self-test: there is no RDMA port to run it on")?;
        failures += 1;
    }
    Ok(failures)
}

fn describe(port: &verbs::Port, out: &mut impl Write) -> io::Result<()> {
    let PortInfo { device, number, link_layer, mtu, limits, .. } = &port.info;
    let DeviceLimits { vendor_id, vendor_part_id, firmware, max_qp_wr, max_srq_wr, .. } = limits;
    let yes = |flag| if flag { "yes" } else { "no" };
    writeln!(
        out,
        "{device} port {number}: vendor {vendor_id:#x}, part {vendor_part_id:#x}, firmware \
         {firmware:?}\n  {link_layer:?}, MTU {}, P_Key {:#06x}, GRH required: {}\n  queue depth \
         {max_qp_wr}, shared queue depth {max_srq_wr}, reads {} in and {} out\n  {} bytes inline, \
         atomics: {}, data in order: {}",
        verbs::mtu_bytes(*mtu),
        port.pkey,
        yes(port.grh_required()),
        limits.max_reads_in,
        limits.max_reads_out,
        port.inline_size,
        yes(limits.atomics),
        yes(limits.in_order),
    )
}

fn test_port(
    port: &verbs::Port,
    settings: &Options,
    filter: &str,
    out: &mut impl Write,
) -> io::Result<usize> {
    // The cases listen on loopback, so the GID that goes with the daemon's `listen` is named.
    let open = |case: &Options, registry: &_| {
        let options = Options {
            device: Some(format!("{}:{}", port.info.device, port.info.number)),
            gid_index: port.gid_entry().map(|entry| entry.index),
            listen: case.listen,
            keys: case.keys.clone(),
            peer_timeout: case.peer_timeout,
            ..settings.clone()
        };
        verbs::open(&options, registry)
    };
    let (mut passed, mut skipped, mut failed) = (0, 0, 0);
    for (name, case) in CASES.iter().filter(|case| case.0.contains(filter)) {
        let (name, start) = (name.replace('_', " "), Instant::now());
        match quietly(|| case(Subject { open: &open, one_daemon: false })) {
            Ok(()) => {
                writeln!(out, "ok    {name} ({:.1?})", start.elapsed())?;
                passed += 1;
            }
            Err(payload) => match payload.downcast_ref() {
                Some(Lacks(feature)) => {
                    writeln!(out, "skip  {name}: the device has no {feature}")?;
                    skipped += 1;
                }
                None => {
                    writeln!(
                        out,
                        "FAIL  {name}: {}",
                        message(&*payload).replace('\n', "\n      ")
                    )?;
                    failed += 1;
                }
            },
        }
    }
    writeln!(out, "{passed} passed, {skipped} skipped, {failed} failed")?;
    Ok(failed)
}

/// Runs a case, whose failure belongs in the report and not on standard error.
fn quietly(case: impl FnOnce()) -> std::thread::Result<()> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let result = panic::catch_unwind(AssertUnwindSafe(case));
    panic::set_hook(hook);
    result
}

fn message(payload: &(dyn Any + Send)) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("it failed")
}
