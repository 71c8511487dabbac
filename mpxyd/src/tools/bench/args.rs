//! The command line of `mpxyd bench`.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::plan::{Op, Pace, Plan};
use crate::config::Environment;
use crate::tools::endpoint::{Cm, Endpoint, Memory, parse_seconds, parse_service};

/// Bytes in flight by default: enough to fill the pipeline, and within an 8 MiB memlock limit.
const IN_FLIGHT: usize = 4 << 20;

/// A fabric for the daemons that a tool starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Fabric {
    /// The embedded fabric
    #[default]
    Tcp,
    /// This host's adapter
    Verbs,
}

/// The command line.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The operation
    #[arg(long, value_enum, default_value_t)]
    op: Op,
    /// Bytes in a message, or K or M of them [default: 1M; 8 with --latency or fetch-add]
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    size: Option<usize>,
    /// Time one request at a time: a ping-pong, or the round trip of a read or an atomic
    #[arg(long)]
    latency: bool,
    /// How long to measure
    #[arg(long, value_name = "N", default_value = "3", value_parser = parse_seconds)]
    pub seconds: Duration,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub endpoint: Endpoint,
    /// Land through the daemon even with shared memory
    #[arg(long)]
    staged: bool,
    /// Requests in flight, rounded down to a power of two [default: 4 MiB of them, 2 to 4096]
    #[arg(long, value_name = "N", conflicts_with = "latency")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=65536))]
    depth: Option<u32>,
    /// Busy client processes, each with a connection
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(..=256))]
    pub clients: u16,
    /// Also attach N clients with a silent connection each
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub idle: u16,
    /// Measure beside another client's stream of 1 MiB writes
    #[arg(long, requires = "latency")]
    pub beside_bulk: bool,

    /// The daemons' fabric
    #[arg(long, value_enum, default_value_t, help_heading = "With daemons of its own")]
    pub fabric: Fabric,
    /// Put both ends behind one daemon
    #[arg(long, help_heading = "With daemons of its own")]
    pub same_host: bool,
    /// The daemons' address; on RoCE it chooses the GID
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1", value_parser = parse_host)]
    #[arg(help_heading = "With daemons of its own")]
    pub listen: SocketAddr,
    /// A setting for the daemons; may be repeated
    #[arg(long, value_name = "KEY=VALUE", help_heading = "With daemons of its own")]
    pub set: Vec<String>,

    /// Be the target of other hosts' benches, until interrupted
    #[arg(long, help_heading = "Through running daemons")]
    #[arg(conflicts_with_all = ["to", "fabric", "same_host", "listen", "set"])]
    pub serve: bool,
    /// Measure against `bench --serve` behind this daemon
    #[arg(long, value_name = "HOST[:PORT]", help_heading = "Through running daemons")]
    #[arg(conflicts_with_all = ["fabric", "same_host", "listen", "set"])]
    pub to: Option<String>,
    /// The number that the target listens on
    #[arg(long, value_name = "N", default_value_t = 7469, value_parser = parse_service)]
    #[arg(help_heading = "Through running daemons")]
    pub service: u16,
    /// Give up if there is no connection after this long
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = parse_seconds)]
    #[arg(help_heading = "Through running daemons")]
    pub timeout: Duration,
}

impl Args {
    /// The work of each busy client.
    pub fn plan(&self) -> Result<Plan> {
        let Endpoint { memory, cm, .. } = self.endpoint;
        let staged = self.staged || memory == Memory::Ordinary;
        ensure!(
            !staged || cm == Cm::Mcm,
            "this connection manager needs direct landing: use --memory shared, without --staged"
        );
        let small = self.latency || self.op == Op::FetchAdd;
        let size = self.size.unwrap_or(if small { 8 } else { 1 << 20 });
        ensure!(self.op != Op::FetchAdd || size == 8, "fetch-add works on 8 bytes");
        ensure!(self.clients > 0 || self.idle > 0, "--clients 0 needs --idle");
        let (pace, slots) = match self.depth {
            _ if self.latency => (Pace::PingPong, 1),
            Some(depth) => (Pace::Stream, depth as usize),
            None => (Pace::Stream, (IN_FLIGHT / size).clamp(2, 4096)),
        };
        Ok(Plan { op: self.op, pace, memory, staged, size, slots: 1 << slots.ilog2() })
    }
}

/// A stream of 1 MiB writes between shared memory.
pub const BULK: Plan = Plan {
    op: Op::Write,
    pace: Pace::Stream,
    memory: Memory::Shared,
    staged: false,
    size: 1 << 20,
    slots: IN_FLIGHT >> 20,
};

fn parse_host(text: &str) -> Result<SocketAddr, String> {
    Environment::current().resolve(text, 0)
}

fn parse_size(text: &str) -> Result<usize, String> {
    let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.to_ascii_lowercase().as_str() {
        "" => Some(1),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        _ => None,
    };
    let size = digits.parse::<usize>().ok().zip(unit).and_then(|(n, unit)| n.checked_mul(unit));
    size.filter(|size| (1..=1 << 30).contains(size))
        .ok_or_else(|| "expected 1 to 1073741824 bytes, such as 8, 64K or 1M".into())
}
