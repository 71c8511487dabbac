//! Arbitrary UCM datagrams.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| mpxy_fuzz::datagrams(mcm_proto::Dialect::Ucm, input));
