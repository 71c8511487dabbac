//! Keeps the library loaded: libdat2 unloads a provider at its last close, but adoption may have
//! left a signal handler in it.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
