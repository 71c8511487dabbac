//! Gives the library libibverbs' name and symbol versions.
//!
//! rustc passes a version script of its own, and only lld takes more beside it. That is the default
//! linker on x86-64, and comes with rustup's other toolchains.

use std::env::var;
use std::error::Error;
use std::process::Command;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Whether an empty library links with these arguments.
fn links(arguments: &[String]) -> Result<bool> {
    let out = var("OUT_DIR")?;
    std::fs::write(format!("{out}/probe.rs"), "")?;
    let probe = Command::new(var("RUSTC")?)
        .current_dir(&out)
        .args(["--crate-type=cdylib", "probe.rs", "--target", &var("TARGET")?])
        .args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(var("CARGO_ENCODED_RUSTFLAGS")?.split_terminator('\x1f'))
        .args(arguments.iter().map(|argument| format!("-Clink-arg={argument}")))
        .output()?;
    Ok(probe.status.success())
}

fn main() -> Result<()> {
    let (here, out) = (var("CARGO_MANIFEST_DIR")?, var("OUT_DIR")?);
    let glibc =
        if var("CARGO_CFG_TARGET_ARCH")? == "x86_64" { "GLIBC_2.2.5" } else { "GLIBC_2.17" };
    std::fs::write(format!("{out}/glibc.map"), format!("{glibc} {{ }};"))?;
    let scripts = [(&here, "libibverbs"), (&here, "librdmacm"), (&out, "glibc")]
        .map(|(folder, name)| format!("-Wl,--version-script={folder}/{name}.map"));

    let sysroot = Command::new(var("RUSTC")?).arg("--print=sysroot").output()?.stdout;
    let sysroot = String::from_utf8(sysroot)?;
    let tools = format!("-B{}/lib/rustlib/{}/bin/gcc-ld", sysroot.trim(), var("HOST")?);
    let with_lld = [&scripts[..], &[tools, "-fuse-ld=lld".into()]].concat();

    for file in ["build.rs", "libibverbs.map", "librdmacm.map"] {
        println!("cargo::rerun-if-changed={file}");
    }
    println!("cargo::rustc-env=GLIBC_BASE={glibc}");
    println!("cargo::rustc-check-cfg=cfg(symbol_versions)");
    // Its threads and its signal handler may outlive a `dlclose`. Its calls to its own functions
    // must not end up in another copy of libibverbs.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libibverbs.so.1,-z,nodelete,-Bsymbolic");
    for arguments in [&scripts[..], &with_lld] {
        if links(arguments)? {
            println!("cargo::rustc-cfg=symbol_versions");
            for argument in arguments {
                println!("cargo::rustc-link-arg-cdylib={argument}");
            }
            return Ok(());
        }
    }
    println!("cargo::warning=`mpxyd run` will not work: install lld, and build again");
    Ok(())
}
