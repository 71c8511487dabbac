//! Names the shared library by its ABI version, and keeps it loaded after `dlclose`, since adoption
//! may have left a signal handler in it.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libmpxy.so.1,-z,nodelete");
}
