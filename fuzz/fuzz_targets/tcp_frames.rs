//! Arbitrary frame headers: what parses is written back the same, and no prefix of it parses.
#![no_main]

use proxy_io::fabric::tcp::frame::{Header, MAX_HEADER};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    match Header::parse(input) {
        Ok(Some((header, size))) => {
            let mut again = Vec::new();
            header.put(&mut again);
            assert_eq!(Header::parse(&again), Ok(Some((header, again.len()))));
            assert!((0..size).all(|len| Header::parse(&input[..len]) == Ok(None)));
        }
        Ok(None) => assert!(input.len() < MAX_HEADER),
        Err(_) => {}
    }
});
