//! Arbitrary config files: no panic, and every message is one line of plain text.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let messages = match mpxyd::config::parse("fuzz.conf", input, &[]) {
        Ok(loaded) => loaded.warnings,
        Err(invalid) => invalid.0,
    };
    assert!(messages.iter().all(|text| !text.contains(char::is_control)), "{messages:?}");
});
