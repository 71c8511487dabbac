//! Gives the shared library libscif's name and, where the linker allows, its symbol version.
//!
//! rustc passes a version script of its own. lld, the default on x86-64, takes a second one beside
//! it; GNU ld does not, and there `link.sh` must make the library.

use std::env::var;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let out = var("OUT_DIR")?;
    std::fs::write(format!("{out}/version.map"), "SCIF_0.0 { };")?;
    std::fs::write(format!("{out}/probe.rs"), "")?;
    let script = format!("-Wl,--version-script={out}/version.map");
    let probe = Command::new(var("RUSTC")?)
        .current_dir(&out)
        .args(["--crate-type=cdylib", "probe.rs", "--target", &var("TARGET")?])
        .args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(var("CARGO_ENCODED_RUSTFLAGS")?.split_terminator('\x1f'))
        .arg(format!("-Clink-arg={script}"))
        .output()?;

    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(symbol_versions)");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libscif.so.0,-z,nodelete");
    if probe.status.success() {
        println!("cargo::rustc-cfg=symbol_versions");
        println!("cargo::rustc-link-arg-cdylib={script}");
    }
    Ok(())
}
