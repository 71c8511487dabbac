//! The secrets that daemons share: those of `key_file`, and those that stand in for it.
//!
//! A key file holds one or two keys, each a line of 64 hexadecimal digits. Blank lines and what
//! follows a `#` are ignored. Two daemons understand each other if they have any key in common.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use arrayvec::ArrayVec;
use nix::unistd::geteuid;

const MAX_FILE: u64 = 64 << 10;
/// The key that everybody knows, with which `allow_unauthenticated` lets anyone in.
const PUBLIC: Key = [0; blake3::KEY_LEN];

type Key = [u8; blake3::KEY_LEN];

/// Why a key file is of no use.
#[derive(Debug, thiserror::Error)]
#[error("key file {}: {problem}", path.display())]
pub struct KeyError {
    path: PathBuf,
    problem: String,
}

/// Where keys come from. The numbers are part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A `key_file`.
    File = 1,
    /// No `key_file`: the key that all daemons of this user on this host share.
    User = 2,
    /// No `key_file`, and `allow_unauthenticated`: the user's key, then one that everybody knows.
    Open = 3,
}

impl Origin {
    /// The origin with this number.
    pub fn from_wire(number: u8) -> Option<Self> {
        [Self::File, Self::User, Self::Open].into_iter().find(|origin| *origin as u8 == number)
    }

    /// Why a daemon whose keys are from `theirs` has none in common with us. It follows the
    /// daemon's name in a sentence.
    pub fn mismatch(self, theirs: Self) -> &'static str {
        match (self, theirs) {
            (Self::File, Self::File) => "has another key than ours; give both the same `key_file`",
            (Self::File, _) => "has no key and ours has one; give both the same `key_file`",
            (_, Self::File) => "has a key and ours has none; give both the same `key_file`",
            _ => {
                "is another user's or on another host, and neither has a key; give both the same \
                 `key_file`, or both `allow_unauthenticated 1`"
            }
        }
    }
}

/// One key, or two during a rotation.
#[derive(Clone, PartialEq, Eq)]
pub struct Keys {
    keys: ArrayVec<Key, 2>,
    origin: Origin,
}

impl Keys {
    /// A new random key.
    pub fn generate() -> io::Result<Self> {
        let mut key = [0; blake3::KEY_LEN];
        getrandom::fill(&mut key).map_err(io::Error::other)?;
        Ok(Self { keys: [key].into_iter().collect(), origin: Origin::File })
    }

    /// The keys of a daemon without a `key_file`. With `open`, they let anyone in.
    ///
    /// The user's key is made by the first daemon that needs it. Its place depends on no variable
    /// of the environment, so that daemons started in different ways find the same one, and is not
    /// the socket's directory, which containers mount.
    pub fn implicit(open: bool) -> io::Result<Self> {
        let path = PathBuf::from(format!("/tmp/mpxyd-{}.key", geteuid()));
        let mut keys = match Self::of_user(&path) {
            Ok(keys) => keys.keys,
            // Failing to start would let any user stop another's daemon, by taking the name.
            Err(error) => {
                if !open {
                    tracing::warn!("{error}; until that is mended, this daemon reaches no other");
                }
                Self::generate()?.keys
            }
        };
        keys.truncate(1);
        keys.extend(open.then_some(PUBLIC));
        Ok(Self { keys, origin: if open { Origin::Open } else { Origin::User } })
    }

    /// Only the key that everybody knows.
    pub fn public() -> Self {
        Self { keys: [PUBLIC].into_iter().collect(), origin: Origin::Open }
    }

    /// Reads the key at `path`, which must be private to this user, and makes it if there is none.
    fn of_user(path: &Path) -> Result<Self, KeyError> {
        let fail = |problem| KeyError { path: path.into(), problem };
        if path.symlink_metadata().is_err() {
            // A link appears whole or not at all, so of two daemons that race, both get one key.
            let draft = path.with_added_extension(format!("{:016x}", fastrand::u64(..)));
            Self::create_file(&draft).map_err(|error| fail(error.problem))?;
            // The sticky bit keeps systemd-tmpfiles from removing it for its age.
            let linked = fs::set_permissions(&draft, fs::Permissions::from_mode(0o1600))
                .and_then(|()| fs::hard_link(&draft, path));
            let _ = fs::remove_file(&draft);
            if let Err(error) = linked
                && error.kind() != io::ErrorKind::AlreadyExists
            {
                return Err(fail(format!("cannot write it: {error}")));
            }
        }
        let unreadable = |error| fail(format!("cannot read it: {error}"));
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file =
            OpenOptions::new().read(true).custom_flags(flags).open(path).map_err(unreadable)?;
        let found = file.metadata().map_err(unreadable)?;
        if !found.is_file() || found.uid() != geteuid().as_raw() || found.mode() & 0o077 != 0 {
            return Err(fail("it is not a file that belongs to this user alone".into()));
        }
        Self::read(&file).map_err(fail)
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
        let file = File::open(path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => fail("it does not exist; `mpxyd keygen` makes one".into()),
            _ => fail(format!("cannot read it: {error}")),
        })?;
        let keys = Self::read(&file).map_err(fail)?;
        if file.metadata().is_ok_and(|found| found.mode() & 0o006 != 0) {
            tracing::warn!("key file {} is open to every user; run chmod o= on it", path.display());
        }
        Ok(keys)
    }

    fn read(file: &File) -> Result<Self, String> {
        let mut bytes = Vec::new();
        let read = file.take(MAX_FILE).read_to_end(&mut bytes);
        read.map_err(|error| format!("cannot read it: {error}"))?;
        Self::parse(&encoding_rs::UTF_8.decode(&bytes).0)
    }

    /// Reads the text of a key file. The error never quotes it.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut keys = ArrayVec::new();
        for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
            let digits = line.split('#').next().unwrap_or_default().trim();
            if digits.is_empty() {
                continue;
            }
            let mut key = [0; blake3::KEY_LEN];
            hex::decode_to_slice(digits, &mut key).map_err(|_| {
                format!("line {number} is not 64 hexadecimal digits; `mpxyd keygen` makes a key")
            })?;
            if key == PUBLIC {
                return Err(format!("line {number} is all zeros; `mpxyd keygen` makes a key"));
            }
            keys.try_push(key)
                .map_err(|_| format!("line {number} is a third key; at most two are allowed"))?;
        }
        if keys.is_empty() {
            return Err("it holds no key; `mpxyd keygen` makes one".into());
        }
        Ok(Self { keys, origin: Origin::File })
    }

    /// The text of a key file.
    pub fn to_text(&self) -> String {
        self.keys.iter().map(|key| hex::encode(key) + "\n").collect()
    }

    /// How many keys there are.
    pub fn count(&self) -> usize {
        self.keys.len()
    }

    /// Where they come from.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// A secret for each key, in order. Those for one `purpose` say nothing of those for another.
    pub fn secrets(&self, purpose: &str) -> impl Iterator<Item = [u8; 32]> {
        self.keys.iter().map(move |key| blake3::derive_key(purpose, key))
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
    fn each_key_and_each_purpose_has_its_own_secret() {
        let secrets = |digits, purpose| keys(digits).secrets(purpose).collect::<Vec<_>>();
        assert_eq!(secrets("ab", "p"), [secrets("a", "p"), secrets("b", "p")].concat());
        assert!(secrets("a", "p") != secrets("b", "p") && secrets("a", "p") != secrets("a", "q"));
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
    fn the_users_key_is_made_once_and_only_a_private_one_is_used() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        let found: Vec<_> = std::thread::scope(|scope| {
            let racers = [(); 4].map(|()| scope.spawn(|| Keys::of_user(&path).unwrap()));
            racers.map(|racer| racer.join().unwrap()).into()
        });
        assert!(found.iter().all(|keys| *keys == found[0]));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);

        let link = folder.path().join("link");
        std::os::unix::fs::symlink(&path, &link).unwrap();
        assert!(Keys::of_user(&link).is_err());
        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
        assert!(Keys::of_user(&path).unwrap_err().to_string().contains("this user alone"));
    }

    #[test]
    fn bad_files_name_the_line_and_keep_the_secret() {
        let key = "1f".repeat(32);
        let typed = format!("\u{feff}# old\r\n\r\n  {key}  # since May\r\n");
        let file = tempfile::NamedTempFile::new().unwrap();
        for bytes in [typed.encode_utf16().flat_map(u16::to_le_bytes).collect(), typed.into_bytes()]
        {
            fs::write(&file, bytes).unwrap();
            assert_eq!(Keys::load(file.path()).unwrap().to_text(), format!("{key}\n"));
        }
        assert_eq!(Keys::parse(&format!("{key} # old\r{key}\r")).unwrap().count(), 2);
        assert!(Keys::parse("# nothing\n").unwrap_err().contains("no key"));
        assert!(Keys::parse(&format!("{key}\n").repeat(3)).unwrap_err().contains("line 3"));
        assert!(Keys::parse(&"0".repeat(64)).unwrap_err().contains("all zeros"));
        let error = Keys::parse(&format!("\n{key}0")).unwrap_err();
        assert!(error.contains("line 2") && !error.contains("1f1f"));
    }
}
