//! The binary interface of libibverbs and librdmacm, under the names of their headers.
//!
//! The verbs fabric calls it, and the drop-in library offers it. Nothing here needs the header or
//! the library to build. `tests/suites/verbs-layout.sh` compares every size, offset and constant
//! with the system's header.
//!
//! C enumerations are plain numbers, and every structure's `Default` is all zeros. With the `load`
//! feature, `Library` finds the functions at run time.

// The names are C's, and the manual pages of libibverbs describe them.
#![allow(non_camel_case_types, non_snake_case, missing_docs)]

#[macro_use]
mod declare;

mod attributes;
mod cm;
mod cm_constants;
mod constants;
mod device;
#[cfg(feature = "load")]
mod library;
mod objects;
mod work;

pub use self::attributes::*;
pub use self::cm::*;
pub use self::cm_constants::*;
pub use self::constants::*;
pub use self::device::*;
#[cfg(feature = "load")]
pub use self::library::Library;
pub use self::objects::*;
pub use self::work::*;

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    /// Has the C compiler check that each expression has its value, and returns its complaints.
    fn disagreements(facts: &[(String, i64)]) -> Option<String> {
        let mut source = String::from("#include <stddef.h>\n#include <rdma/rdma_cma.h>\n");
        for (expression, value) in facts {
            source +=
                &format!("_Static_assert(({expression}) == {value}, \"{expression}: {value}\");\n");
        }
        let mut gcc = Command::new("gcc")
            .args(["-fsyntax-only", "-x", "c", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut input = gcc.stdin.take().unwrap();
        let writer = std::thread::spawn(move || input.write_all(source.as_bytes()));
        let output = gcc.wait_with_output().unwrap();
        writer.join().unwrap().unwrap();
        (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned())
    }

    #[test]
    #[ignore = "needs libibverbs-dev; tests/suites/verbs-layout.sh runs it"]
    fn every_declaration_matches_the_header() {
        let mut facts = [
            crate::attributes::facts(),
            crate::cm::facts(),
            crate::cm_constants::facts(),
            crate::constants::facts(),
            crate::device::facts(),
            crate::objects::facts(),
            crate::work::facts(),
        ]
        .concat();
        if let Some(complaints) = disagreements(&facts) {
            panic!("{complaints}");
        }
        facts[0].1 += 1;
        assert!(disagreements(&facts).is_some(), "a wrong size went unnoticed");
    }
}
