//! Temporary folders and checkable contents.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// `len` bytes that depend on `seed` and never repeat.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// Requires that two files hold the same bytes.
#[track_caller]
pub fn assert_same_file(expected: &Path, found: &Path) {
    let open = |path: &Path| {
        let file = File::open(path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
        (file.metadata().unwrap().len(), BufReader::with_capacity(1 << 20, file))
    };
    let ((len, mut left), (found_len, mut right)) = (open(expected), open(found));
    assert_eq!(len, found_len, "the length of {found:?}");
    let mut offset = 0;
    while offset < len {
        let (a, b) = (left.fill_buf().unwrap(), right.fill_buf().unwrap());
        let n = a.len().min(b.len());
        assert!(n > 0 && a[..n] == b[..n], "{found:?} differs within {n} bytes of {offset}");
        left.consume(n);
        right.consume(n);
        offset += n as u64;
    }
}

/// A temporary folder that every user can enter. It is removed when dropped.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    /// Makes an empty one.
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("mpxyd-test-").tempdir().unwrap();
        fs::set_permissions(folder.path(), Permissions::from_mode(0o755)).unwrap();
        Self(folder)
    }

    /// The folder itself.
    pub fn root(&self) -> &Path {
        self.0.path()
    }

    /// A name in it.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// Writes a file of `len` bytes of [`pattern`].
    pub fn file(&self, name: &str, len: usize) -> PathBuf {
        let path = self.path(name);
        fs::write(&path, pattern(len as u64, len)).unwrap();
        path
    }

    /// The names in it, sorted.
    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.root()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}
