//! Makes the libraries that `mpxyd run` carries, since `cargo install` installs only programs.
//!
//! libibverbs needs a second run of Cargo. A debug build in a checkout saves that time, and takes
//! the library from beside the program.

use std::env::{var, var_os};
use std::error::Error;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn run(command: &mut Command) -> Result<()> {
    let status = command.status().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    if status.success() { Ok(()) } else { Err(format!("{command:?}: {status}").into()) }
}

/// librdmacm has no code. It has its name and version nodes, and leads to libibverbs.
fn make_rdmacm(root: &Path, out: &Path) -> Result<()> {
    let map = root.join("clients/verbs/librdmacm.map");
    println!("cargo::rerun-if-changed={}", map.display());
    fs::copy(map, out.join("librdmacm.map"))?;
    fs::write(out.join("empty.c"), "")?;
    let link = |name: &str, arguments: &[&str]| {
        run(Command::new(var_os("RUSTC_LINKER").unwrap_or("cc".into()))
            .current_dir(out)
            .args(["-shared", "-nostdlib", "empty.c", "-o", name, &format!("-Wl,-soname,{name}")])
            .args(arguments))
    };
    link("libibverbs.so.1", &[])?;
    let options = "-Wl,--version-script=librdmacm.map,--no-as-needed,-rpath,$ORIGIN";
    link("librdmacm.so.1", &[options, "libibverbs.so.1"])
}

fn make_verbs(root: &Path, out: &Path, release: bool) -> Result<PathBuf> {
    // Cargo never looks for changes in its own checkouts, so two must not share a build folder.
    let checkout = BuildHasherDefault::<DefaultHasher>::default().hash_one(root);
    let (target, folder) = (var("TARGET")?, out.join(format!("target-{checkout:x}")));
    run(Command::new(var("CARGO")?)
        .current_dir(root)
        .args(["build", "--quiet", "--package=mpxy-verbs", "--target", &target])
        .args(release.then_some("--release"))
        .arg("--target-dir")
        .arg(&folder)
        // The outer Cargo holds the lock of its own build folder.
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env_remove("RUSTC_WORKSPACE_WRAPPER"))?;
    let library = folder.join(target).join(if release { "release" } else { "debug" });
    let library = library.join("libmpxy_verbs.so");
    // Cargo lists the library's sources beside it, as a rule for make.
    let rule = fs::read_to_string(library.with_extension("d"))?.replace("\\ ", "\0");
    for source in rule.split_whitespace().skip(1).map(|path| path.replace('\0', " ")) {
        if !Path::new(&source).starts_with(out) {
            println!("cargo::rerun-if-changed={source}");
        }
    }
    println!("cargo::rerun-if-changed={}", root.join("Cargo.lock").display());
    Ok(library)
}

fn main() -> Result<()> {
    let (root, out) = (Path::new(&var("CARGO_MANIFEST_DIR")?).join(".."), var("OUT_DIR")?);
    make_rdmacm(&root, out.as_ref())?;

    println!("cargo::rustc-check-cfg=cfg(carries_verbs)");
    let release = var("PROFILE")? == "release";
    // Cargo leaves this mark in the checkouts that `cargo install --git` makes.
    if release || root.join(".cargo-ok").exists() {
        let library = make_verbs(&root, out.as_ref(), release)?;
        println!("cargo::rustc-cfg=carries_verbs");
        println!("cargo::rustc-env=VERBS_LIBRARY={}", library.display());
    }
    Ok(())
}
