//! The options with which every tool reaches its daemon.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use mix_client::{Client, Dialect, Landing, MemoryKind, OpenOptions};
use serde::{Deserialize, Serialize};

/// A kind of client memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Memory {
    /// Mapped by the daemon too, and never copied on the way
    #[default]
    Shared,
    /// Private to the process, and copied through staging
    Ordinary,
}

impl From<Memory> for MemoryKind {
    fn from(memory: Memory) -> Self {
        match memory {
            Memory::Shared => Self::Shared,
            Memory::Ordinary => Self::Ordinary,
        }
    }
}

/// A connection manager.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cm {
    /// The proxy's own
    #[default]
    Mcm,
    /// uDAPL's socket manager, on the TCP port 1000 above the service
    Scm,
    /// uDAPL's datagram manager
    Ucm,
}

impl From<Cm> for Dialect {
    fn from(cm: Cm) -> Self {
        match cm {
            Cm::Mcm => Self::Mcm,
            Cm::Scm => Self::Scm,
            Cm::Ucm => Self::Ucm,
        }
    }
}

/// One end of a tool's connection.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
pub struct Endpoint {
    /// The daemon's socket [default: $MPXYD_SOCKET, the user's own, then /run/mpxyd/mpxyd.sock]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// The device, and its port [default: the first active one]
    #[arg(long, value_name = "NAME[:PORT]", value_parser = parse_device)]
    pub device: Option<(String, u8)>,
    /// The memory that holds the data
    #[arg(long, value_enum, default_value_t)]
    pub memory: Memory,
    /// The connection manager; both ends need the same
    #[arg(long, value_enum, default_value_t)]
    pub cm: Cm,
    /// The user that the other end must run as: a name, a number or `any` [default: your own]
    #[arg(long, value_name = "NAME|any", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub peer_user: Option<String>,
}

impl Endpoint {
    /// Attaches to the daemon under `name`.
    pub fn open(&self, name: &str) -> mix_client::Result<Client> {
        let (device, port) = self.device.clone().unwrap_or_default();
        let mut options = OpenOptions::default().name(name).device(device, port);
        options.socket.clone_from(&self.socket);
        Client::open_with(&options)
    }

    /// Direct where the memory allows it, or the connection manager demands it.
    pub fn landing(&self) -> Landing {
        match (self.memory, self.cm) {
            (Memory::Ordinary, Cm::Mcm) => Landing::Staged,
            _ => Landing::Direct,
        }
    }

    /// The memory for what arrives: direct landing reaches only shared memory.
    pub fn inbound_memory(&self) -> Memory {
        if self.landing() == Landing::Direct { Memory::Shared } else { self.memory }
    }
}

fn parse_device(text: &str) -> Result<(String, u8), String> {
    let (name, port) = text.split_once(':').unwrap_or((text, "0"));
    Ok((name.into(), port.parse().map_err(|_| "the port must be a number up to 255")?))
}

/// Reads a service number.
pub fn parse_service(text: &str) -> Result<u16, &'static str> {
    text.parse().ok().filter(|service| *service > 0).ok_or("services run from 1 to 65535")
}

/// Reads a positive number of seconds, with or without a fraction.
pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(seconds @ 0.001..=1e6) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected 0.001 to 1000000 seconds".into()),
    }
}

/// The word for `value` on the command line.
pub fn word(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// A rate in bytes a second, for people.
pub fn rate(bytes_per_second: f64) -> String {
    match bytes_per_second {
        rate if rate >= 1e9 => format!("{:.2} GB/s", rate / 1e9),
        rate if rate >= 1e6 => format!("{:.1} MB/s", rate / 1e6),
        rate => format!("{:.1} kB/s", rate / 1e3),
    }
}

/// Tells the user on standard error. A reader that has left is no reason to fail a transfer.
pub fn say(quiet: bool, words: &str) {
    if !quiet {
        let _ = io::stderr().write_all(format!("{words}\n").as_bytes());
    }
}
