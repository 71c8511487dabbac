//! The shared secret of `key_file`, and proofs of knowing it.
//!
//! The file holds one or two keys, each a line of 64 hexadecimal digits. Blank lines and what
//! follows a `#` are ignored. A proof carries a tag for each key, so two daemons understand each
//! other as long as they have any key in common.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use arrayvec::ArrayVec;

const TAG_LEN: usize = 16;
const MAX_FILE: u64 = 64 << 10;

/// Bytes in a [`Proof`].
pub const PROOF_LEN: usize = 2 * TAG_LEN;

/// Shows that a message comes from someone who has a key. It says nothing about when: the message
/// must hold something fresh from whoever checks it.
pub type Proof = [u8; PROOF_LEN];

/// Why a key file is of no use.
#[derive(Debug, thiserror::Error)]
#[error("key file {}: {problem}", path.display())]
pub struct KeyError {
    path: PathBuf,
    problem: String,
}

/// One key, or two during a rotation.
#[derive(Clone)]
pub struct Keys(ArrayVec<[u8; blake3::KEY_LEN], 2>);

impl Keys {
    /// A new random key.
    pub fn generate() -> io::Result<Self> {
        let mut key = [0; blake3::KEY_LEN];
        getrandom::fill(&mut key).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self([key].into_iter().collect()))
    }

    /// Writes a new key to a new file that only its owner can read. Never replaces a file.
    pub fn create_file(path: &Path) -> Result<Self, KeyError> {
        let create = || {
            let keys = Self::generate()?;
            let mut file =
                OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
            let written = file.write_all(keys.to_text().as_bytes()).and_then(|()| file.sync_all());
            written.map(|()| keys).inspect_err(|_| drop(fs::remove_file(path)))
        };
        create().map_err(|error| {
            let problem = match error.kind() {
                io::ErrorKind::AlreadyExists => "it exists already, and is left as it is".into(),
                _ => format!("cannot write it: {error}"),
            };
            KeyError { path: path.into(), problem }
        })
    }

    /// Reads a key file, and warns if every user may do the same.
    pub fn load(path: &Path) -> Result<Self, KeyError> {
        let fail = |problem| KeyError { path: path.into(), problem };
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| {
            (&file).take(MAX_FILE).read_to_end(&mut bytes)?;
            Ok(file.metadata()?.permissions().mode())
        });
        let mode = read.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => fail("it does not exist; `mpxyd keygen` makes one".into()),
            _ => fail(format!("cannot read it: {error}")),
        })?;
        let keys = Self::parse(&String::from_utf8_lossy(&bytes)).map_err(fail)?;
        if mode & 0o006 != 0 {
            tracing::warn!("key file {} is open to every user; run chmod o= on it", path.display());
        }
        Ok(keys)
    }

    /// Reads the text of a key file. The error never quotes it.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut keys = ArrayVec::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let digits = line.split('#').next().unwrap_or_default().trim();
            if digits.is_empty() {
                continue;
            }
            let mut key = [0; blake3::KEY_LEN];
            hex::decode_to_slice(digits, &mut key).map_err(|_| {
                format!("line {number} is not 64 hexadecimal digits; `mpxyd keygen` makes a key")
            })?;
            keys.try_push(key)
                .map_err(|_| format!("line {number} is a third key; at most two are allowed"))?;
        }
        if keys.is_empty() {
            return Err("it holds no key; `mpxyd keygen` makes one".into());
        }
        Ok(Self(keys))
    }

    /// The text of a key file.
    pub fn to_text(&self) -> String {
        self.0.iter().map(|key| hex::encode(key) + "\n").collect()
    }

    /// How many keys there are.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Proves the message made of `parts`. A proof for one `purpose` is useless for another.
    pub fn prove(&self, purpose: &str, parts: &[&[u8]]) -> Proof {
        let mut proof = [0; PROOF_LEN];
        for (slot, tag) in proof.chunks_mut(TAG_LEN).zip(self.tags(purpose, parts)) {
            slot.copy_from_slice(&tag);
        }
        proof
    }

    /// Whether `proof` was made for the same purpose and parts with one of these keys.
    pub fn verify(&self, purpose: &str, parts: &[&[u8]], proof: &Proof) -> bool {
        // Hashes compare in constant time.
        let widen = |tag: &[u8]| {
            let mut wide = [0; blake3::OUT_LEN];
            wide[..TAG_LEN].copy_from_slice(tag);
            blake3::Hash::from(wide)
        };
        self.tags(purpose, parts)
            .any(|ours| proof.chunks(TAG_LEN).any(|theirs| widen(&ours) == widen(theirs)))
    }

    fn tags(&self, purpose: &str, parts: &[&[u8]]) -> impl Iterator<Item = [u8; TAG_LEN]> {
        self.0.iter().map(move |key| {
            let mut hasher = blake3::Hasher::new_keyed(key);
            for part in [purpose.as_bytes()].iter().chain(parts) {
                hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
            }
            let mut tag = [0; TAG_LEN];
            hasher.finalize_xof().fill(&mut tag);
            tag
        })
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Keys({} hidden)", self.count())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(digits: &str) -> Keys {
        let lines: Vec<_> = digits.chars().map(|digit| digit.to_string().repeat(64)).collect();
        Keys::parse(&lines.join("\n")).unwrap()
    }

    #[test]
    fn any_common_key_is_enough() {
        let accepts = |prover, checker| {
            keys(checker).verify("p", &[b"hello"], &keys(prover).prove("p", &[b"hello"]))
        };
        assert!(accepts("a", "a") && accepts("a", "ba") && accepts("ba", "a"));
        assert!(accepts("ab", "bc"));
        assert!(!accepts("a", "b") && !accepts("ab", "cd"));
    }

    #[test]
    fn a_proof_binds_purpose_and_parts() {
        let keys = keys("a");
        let proof = keys.prove("p", &[b"ab", b"c"]);
        assert!(!keys.verify("q", &[b"ab", b"c"], &proof));
        assert!(!keys.verify("p", &[b"a", b"bc"], &proof));
        assert!(!keys.verify("p", &[b"ab", b"c"], &[0; PROOF_LEN]));
    }

    #[test]
    fn a_new_file_is_private_and_never_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        assert!(Keys::load(&path).unwrap_err().to_string().contains("mpxyd keygen"));
        let made = Keys::create_file(&path).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(Keys::create_file(&path).unwrap_err().to_string().contains("exists already"));
        assert_eq!(Keys::load(&path).unwrap().to_text(), made.to_text());
    }

    #[test]
    fn bad_files_name_the_line_and_keep_the_secret() {
        let key = "1f".repeat(32);
        let typed = format!("\u{feff}# old\r\n\r\n  {key}  # since May\r\n");
        assert_eq!(Keys::parse(&typed).unwrap().count(), 1);
        assert!(Keys::parse("# nothing\n").unwrap_err().contains("no key"));
        assert!(Keys::parse(&format!("{key}\n").repeat(3)).unwrap_err().contains("line 3"));
        let error = Keys::parse(&format!("\n{key}0")).unwrap_err();
        assert!(error.contains("line 2") && !error.contains("1f1f"));
    }
}
