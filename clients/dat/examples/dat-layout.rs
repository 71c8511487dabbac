//! Prints a C file that compiles only if our structs and constants agree with libdapl's headers.

#[path = "../src/abi/mod.rs"]
#[allow(dead_code)]
mod abi;

fn main() {
    println!("#include <netinet/in.h>\n#include <stdarg.h>\n#include <stdint.h>");
    for header in ["udat", "dat_registry", "dat_ib_extensions"] {
        println!("#include <dat2/{header}.h>");
    }
    for (expression, value) in [abi::constants::facts(), abi::structs::facts()].concat() {
        println!("_Static_assert((uint32_t)({expression}) == {value}u, \"{expression}\");");
    }
}
