//! The files that C programs build against say what the Rust source does.

use std::path::Path;

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    let header = root.join("include/mpxy.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    let current = std::fs::read(header).unwrap() == generated;
    assert!(current, "mpxy.h is out of date: run `UPDATE_HEADER=1 cargo test -p mpxy`");
}

#[test]
fn the_pkg_config_file_has_the_version() {
    let line = concat!("Version: ", env!("CARGO_PKG_VERSION"));
    assert!(include_str!("../mpxy.pc").lines().any(|other| other == line));
}
