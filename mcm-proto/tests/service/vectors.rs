//! The bytes that the original programs sent.

/// The rows of a file in `tests/vectors`, without its heading.
pub fn rows(file: &str) -> Vec<Vec<String>> {
    let path = format!("{}/../tests/vectors/{file}", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).unwrap();
    text.lines().skip(1).map(|line| line.split('\t').map(String::from).collect()).collect()
}

/// The messages of one scenario of `scm.tsv` or `ucm.tsv`, in order.
pub fn scenario(file: &str, name: &str) -> Vec<Vec<u8>> {
    let rows = rows(file).into_iter().filter(|row| row[0] == name);
    let messages: Vec<_> = rows.map(|row| hex::decode(&row[3]).unwrap()).collect();
    assert!(!messages.is_empty(), "no scenario {name} in {file}");
    messages
}

/// `bytes` with `patch` written at `offset`.
pub fn patched(bytes: &[u8], offset: usize, patch: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[offset..offset + patch.len()].copy_from_slice(patch);
    bytes
}
