//! The kinds of value that keys take.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use super::Environment;

/// The UDP and TCP port of a daemon, unless it is told otherwise.
pub const DEFAULT_PORT: u16 = 7468;

/// How one kind of value is read, written and described.
pub(super) trait Kind {
    type Value;
    /// Whether a value may hold spaces. If not, words after it are a remark.
    const SPACES: bool = false;

    fn parse(&self, text: &str) -> Option<Self::Value>;
    fn show(&self, value: &Self::Value) -> String;
    /// Completes "the key must be ...".
    fn allowed(&self) -> String;
    /// Spells out what in `text` depends on the host, so that `parse` need not ask it.
    fn expand(&self, text: &str, _environment: &Environment) -> Result<String, String> {
        Ok(text.into())
    }
    /// Whether `text` is accepted, but stands for another value than it says.
    fn adjusts(&self, _text: &str) -> bool {
        false
    }
}

fn digits(text: &str, radix: u32) -> Option<u64> {
    u64::from_str_radix(&text.replace('_', ""), radix).ok()
}

fn hexadecimal(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))
}

fn number(text: &str) -> Option<u64> {
    hexadecimal(text).map_or_else(|| digits(text, 10), |hex| digits(hex, 16))
}

const SIZE_UNITS: [char; 4] = ['k', 'm', 'g', 't'];

/// A number of bytes, such as `4096`, `128k` or `2 GiB`.
fn size(text: &str) -> Option<u64> {
    number(text).or_else(|| {
        let text = text.to_lowercase();
        let text = text.strip_suffix("ib").or_else(|| text.strip_suffix('b')).unwrap_or(&text);
        let power = SIZE_UNITS.iter().position(|unit| text.ends_with(*unit))?;
        digits(text[..text.len() - 1].trim_end(), 10)?.checked_mul(1 << (10 * (power + 1)))
    })
}

/// A whole number within bounds.
pub(super) struct Number<T> {
    min: T,
    max: T,
    bytes: bool,
    adjust: Option<Adjustment<T>>,
}

/// A change to accepted values, and the words for it.
type Adjustment<T> = (fn(T) -> T, &'static str);

pub(super) fn range<T>(min: T, max: T) -> Number<T> {
    Number { min, max, bytes: false, adjust: None }
}

/// The same, where K, M, G and T may follow.
pub(super) fn bytes<T>(min: T, max: T) -> Number<T> {
    Number { bytes: true, ..range(min, max) }
}

impl<T: Copy + PartialOrd + TryFrom<u64>> Number<T> {
    /// Changes accepted values in the way that `words` describe.
    pub fn adjusted(self, adjust: fn(T) -> T, words: &'static str) -> Self {
        Self { adjust: Some((adjust, words)), ..self }
    }

    fn as_written(&self, text: &str) -> Option<T> {
        let value = if self.bytes { size(text) } else { number(text) };
        T::try_from(value?).ok().filter(|value| (self.min..=self.max).contains(value))
    }
}

impl<T: Copy + PartialOrd + TryFrom<u64> + Into<u64>> Kind for Number<T> {
    type Value = T;

    fn parse(&self, text: &str) -> Option<T> {
        self.as_written(text).map(|value| self.adjust.map_or(value, |(adjust, _)| adjust(value)))
    }

    fn show(&self, value: &T) -> String {
        (*value).into().to_string()
    }

    fn allowed(&self) -> String {
        let bound = |value: T| match value.into() {
            value if self.bytes && value >= 1 << 20 && value.is_power_of_two() => {
                let power = (value.ilog2() / 10).min(4);
                let unit = SIZE_UNITS[power as usize - 1].to_ascii_uppercase();
                format!("{}{unit}", value >> (10 * power))
            }
            value => value.to_string(),
        };
        let unit = if self.bytes { " bytes" } else { "" };
        let words = self.adjust.map_or_else(String::new, |(_, words)| format!(", {words}"));
        format!("{} to {}{unit}{words}", bound(self.min), bound(self.max))
    }

    fn adjusts(&self, text: &str) -> bool {
        self.as_written(text) != self.parse(text)
    }
}

/// On or off.
pub(super) struct Flag;

impl Kind for Flag {
    type Value = bool;

    fn parse(&self, text: &str) -> Option<bool> {
        match text.to_lowercase().as_str() {
            "1" | "yes" | "true" | "on" => Some(true),
            "0" | "no" | "false" | "off" => Some(false),
            _ => None,
        }
    }

    fn show(&self, value: &bool) -> String {
        u8::from(*value).to_string()
    }

    fn allowed(&self) -> String {
        "0 or 1".into()
    }
}

/// The same, spelled `on` and `off`.
pub(super) struct Switch;

impl Kind for Switch {
    type Value = bool;

    fn parse(&self, text: &str) -> Option<bool> {
        Flag.parse(text)
    }

    fn show(&self, value: &bool) -> String {
        if *value { "on" } else { "off" }.into()
    }

    fn allowed(&self) -> String {
        "on or off".into()
    }
}

/// An InfiniBand partition key.
pub(super) struct Pkey;

impl Kind for Pkey {
    type Value = u16;

    fn parse(&self, text: &str) -> Option<u16> {
        // Tools print these in hexadecimal, so a bare 8001 could mean either. The top bit only
        // says "full member", and partition 0 is invalid.
        u16::try_from(digits(hexadecimal(text)?, 16)?).ok().filter(|pkey| pkey & 0x7fff != 0)
    }

    fn show(&self, value: &u16) -> String {
        format!("{value:#06x}")
    }

    fn allowed(&self) -> String {
        "0x0001 to 0xffff but for 0x8000, with the 0x".into()
    }
}

/// The `log_level` bits, written as in C.
pub(super) struct Mask;

impl Kind for Mask {
    type Value = u32;

    fn parse(&self, text: &str) -> Option<u32> {
        let octal = text.starts_with('0') && hexadecimal(text).is_none();
        if octal { digits(text, 8) } else { number(text) }?.try_into().ok()
    }

    fn show(&self, value: &u32) -> String {
        value.to_string()
    }

    fn allowed(&self) -> String {
        "0 to 0xffffffff, in decimal, hexadecimal or octal".into()
    }
}

/// File permissions.
pub(super) struct Mode;

impl Kind for Mode {
    type Value = u32;

    fn parse(&self, text: &str) -> Option<u32> {
        let mode = digits(text.strip_prefix("0o").unwrap_or(text), 8)?;
        u32::try_from(mode).ok().filter(|mode| *mode <= 0o777)
    }

    fn show(&self, value: &u32) -> String {
        format!("{value:04o}")
    }

    fn allowed(&self) -> String {
        "0000 to 0777, in octal".into()
    }
}

/// One of a few words.
pub(super) struct Choice<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Kind for Choice<T> {
    type Value = T;

    fn parse(&self, text: &str) -> Option<T> {
        self.0.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|(_, value)| *value)
    }

    fn show(&self, value: &T) -> String {
        self.0.iter().filter(|(_, known)| known == value).map(|(word, _)| *word).collect()
    }

    fn allowed(&self) -> String {
        format!("one of {}", self.0.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", "))
    }
}

/// Another kind, or a word that stands for no value.
pub(super) struct Or<K>(pub &'static str, pub K);

impl<K: Kind> Kind for Or<K> {
    type Value = Option<K::Value>;
    const SPACES: bool = K::SPACES;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        if text.eq_ignore_ascii_case(self.0) { Some(None) } else { self.1.parse(text).map(Some) }
    }

    fn show(&self, value: &Self::Value) -> String {
        value.as_ref().map_or_else(|| self.0.into(), |value| self.1.show(value))
    }

    fn allowed(&self) -> String {
        format!("{}, or {}", self.0, self.1.allowed())
    }

    fn expand(&self, text: &str, environment: &Environment) -> Result<String, String> {
        let is_word = text.eq_ignore_ascii_case(self.0);
        if is_word { Ok(text.into()) } else { self.1.expand(text, environment) }
    }
}

/// A name, described by these words.
pub(super) struct Name(pub &'static str);

impl Kind for Name {
    type Value = String;

    fn parse(&self, text: &str) -> Option<String> {
        let plain = |c: char| c.is_alphanumeric() || "_-.:@$".contains(c);
        text.chars().all(plain).then(|| text.into())
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }

    fn allowed(&self) -> String {
        self.0.into()
    }
}

/// A file. It is made absolute, because a detached daemon leaves its working directory.
pub(super) struct File;

impl Kind for File {
    type Value = PathBuf;
    const SPACES: bool = true;

    fn parse(&self, text: &str) -> Option<PathBuf> {
        if text.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER) {
            return None;
        }
        match text.strip_prefix("~/") {
            Some(rest) => Some(std::env::home_dir()?.join(rest)),
            None => std::path::absolute(text).ok(),
        }
    }

    fn show(&self, value: &PathBuf) -> String {
        value.display().to_string()
    }

    fn allowed(&self) -> String {
        "a path".into()
    }

    fn expand(&self, text: &str, environment: &Environment) -> Result<String, String> {
        if text.starts_with("~/") {
            return Ok(text.into());
        }
        Ok(environment.directory.join(text).display().to_string())
    }
}

/// A file that fits the address of a Unix socket.
pub(super) struct Socket;

impl Kind for Socket {
    type Value = PathBuf;
    const SPACES: bool = true;

    fn parse(&self, text: &str) -> Option<PathBuf> {
        File.parse(text).filter(|path| path.as_os_str().len() <= 107)
    }

    fn show(&self, value: &PathBuf) -> String {
        File.show(value)
    }

    fn allowed(&self) -> String {
        "a path of at most 107 bytes".into()
    }

    fn expand(&self, text: &str, environment: &Environment) -> Result<String, String> {
        File.expand(text, environment)
    }
}

/// Where the log goes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum LogTarget {
    Stdout,
    Stderr,
    Journal,
    File(PathBuf),
}

pub(super) struct Log;

impl Kind for Log {
    type Value = LogTarget;
    const SPACES: bool = true;

    fn parse(&self, text: &str) -> Option<LogTarget> {
        match text.to_lowercase().as_str() {
            "stdout" => Some(LogTarget::Stdout),
            "stderr" => Some(LogTarget::Stderr),
            "journal" => Some(LogTarget::Journal),
            _ => File.parse(text).map(LogTarget::File),
        }
    }

    fn show(&self, value: &LogTarget) -> String {
        match value {
            LogTarget::Stdout => "stdout".into(),
            LogTarget::Stderr => "stderr".into(),
            LogTarget::Journal => "journal".into(),
            LogTarget::File(path) => Path::display(path).to_string(),
        }
    }

    fn allowed(&self) -> String {
        "stdout, stderr, journal or a path".into()
    }

    fn expand(&self, text: &str, environment: &Environment) -> Result<String, String> {
        match self.parse(text) {
            Some(LogTarget::File(_)) => File.expand(text, environment),
            _ => Ok(text.into()),
        }
    }
}

/// A host and a port, which may be left out if there is a default.
pub(super) struct Address(pub Option<u16>);

impl Kind for Address {
    type Value = SocketAddr;

    fn parse(&self, text: &str) -> Option<SocketAddr> {
        text.parse().ok()
    }

    fn show(&self, value: &SocketAddr) -> String {
        value.to_string()
    }

    fn allowed(&self) -> String {
        let form = if self.0.is_some() { "HOST[:PORT]" } else { "HOST:PORT" };
        format!("{form}, with a name or an IP address, and a port from 0 to 65535")
    }

    fn expand(&self, text: &str, environment: &Environment) -> Result<String, String> {
        // Without brackets, the colons of an IPv6 address start no port.
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
                (host, port.parse().ok())
            }
            _ => (text, self.0),
        };
        match port {
            Some(port) => Ok(environment.resolve(host, port)?.to_string()),
            None => Ok(text.into()),
        }
    }
}

/// Pairs of a LID and a host's address.
pub(super) struct LidTable;

impl Kind for LidTable {
    type Value = Vec<(u16, IpAddr)>;
    const SPACES: bool = true;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        let mut table = Self::Value::new();
        if text.eq_ignore_ascii_case("none") {
            return Some(table);
        }
        for entry in text.split([',', ' ', '\t']).filter(|entry| !entry.is_empty()) {
            let (lid, address) = entry.split_once('=')?;
            let (lid, address) = (range(1, u16::MAX).parse(lid)?, address.parse().ok()?);
            if table.iter().any(|known| known.0 == lid) || IpAddr::is_unspecified(&address) {
                return None;
            }
            table.push((lid, address));
        }
        Some(table)
    }

    fn show(&self, table: &Self::Value) -> String {
        let entries: Vec<_> =
            table.iter().map(|(lid, address)| format!("{lid}={address}")).collect();
        if entries.is_empty() { "none".into() } else { entries.join(",") }
    }

    fn allowed(&self) -> String {
        "none, or a list of LID=HOST with commas, each LID from 1 to 65535 and used once".into()
    }

    fn expand(&self, text: &str, environment: &Environment) -> Result<String, String> {
        let expand = |entry: &str| match entry.split_once('=') {
            Some((lid, host)) => Ok(format!("{lid}={}", environment.resolve(host, 0)?.ip())),
            None => Ok(entry.to_owned()),
        };
        Ok(text.split([',', ' ', '\t']).map(expand).collect::<Result<Vec<_>, String>>()?.join(","))
    }
}
