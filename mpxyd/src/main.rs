//! The mpxyd daemon and its tools.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    mpxyd::cli::main()
}
