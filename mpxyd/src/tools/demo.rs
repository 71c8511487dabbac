//! `mpxyd demo`.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;

use super::bench::{self, Fabric};
use super::endpoint::{rate, word};
use super::rig::{Daemon, PATIENCE, Rig};
use crate::admin;

const SAMPLE_SIZE: usize = 64 << 20;
const SERVICE: &str = "1";

/// The command line.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The daemons' fabric
    #[arg(long, value_enum, default_value_t)]
    fabric: Fabric,
    /// The file to move [default: 64 MiB of random bytes]
    file: Option<PathBuf>,
}

/// Moves a file with each kind of memory, then measures the bare path.
pub fn run(args: &Args) -> Result<()> {
    crate::stdio::output()?;
    let rig = Rig::new()?;
    let source = match &args.file {
        Some(file) => std::path::absolute(file)?,
        None => sample(&rig).context("cannot write a sample file")?,
    };
    let metadata = fs::metadata(&source).with_context(|| format!("cannot read {source:?}"))?;
    ensure!(metadata.is_file(), "{source:?} is not a regular file");

    let fabric = word(&args.fabric);
    let start =
        |name| rig.daemon(name, (Ipv4Addr::LOCALHOST, 0).into(), &[format!("fabric={fabric}")]);
    let (near, far) = (start("near")?, start("far")?);
    writeln!(
        io::stdout(),
        "Two daemons on the {fabric} fabric; neither client touches an RDMA device.\n"
    )?;
    writeln!(io::stdout(), "  send ══ mpxyd {} ══ mpxyd {} ══ recv", near.listen, far.listen)?;

    let paths = [
        ("shared", "the fabric reads and writes the clients' own pages (direct landing)"),
        ("ordinary", "through staging: proxy-out, the WR ring, proxy-in, the WC ring"),
    ];
    for (memory, path) in paths {
        writeln!(io::stdout(), "\n{} from and to {memory} memory", HumanBytes(metadata.len()))?;
        transfer(&rig, [&near, &far], &source, memory, path)?;
    }

    writeln!(io::stdout(), "\nWithout the file system")?;
    let (bulk, ping) = bench::glance(&rig, &near, &far)?;
    writeln!(io::stdout(), "  bandwidth  {} in writes of 1 MiB", rate(bulk))?;
    writeln!(io::stdout(), "  latency    {ping:.1} µs for 8 bytes, half a round trip")?;
    Ok(())
}

fn sample(rig: &Rig) -> io::Result<PathBuf> {
    let (path, mut bytes) = (rig.path("sample"), vec![0; SAMPLE_SIZE]);
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    fs::write(&path, bytes)?;
    Ok(path)
}

fn transfer(rig: &Rig, ends: [&Daemon; 2], source: &Path, memory: &str, path: &str) -> Result<()> {
    let [near, far] = ends;
    let copy = rig.path("copy");
    let before = totals(ends)?;
    let (service, memory) = (format!("--service={SERVICE}"), format!("--memory={memory}"));
    let receiver =
        rig.spawn("receiver", &[&"recv", &"--socket", &far.socket, &service, &memory, &copy])?;
    receiver.expect("listening", PATIENCE)?;
    let to = format!("--to={}", far.listen);
    let sender = rig
        .spawn("sender", &[&"send", &"--socket", &near.socket, &to, &service, &memory, &source])?;
    let peer = sender.expect("connected to ", PATIENCE)?;
    writeln!(io::stdout(), "  handshake  MCM request, reply and RTU with {peer}")?;
    writeln!(io::stdout(), "  path       {path}")?;
    // A large file may take long. A sender that has failed ends, and that ends the wait.
    let sent = sender.expect("sent ", Duration::from_secs(7 * 86_400))?;
    receiver.expect("received ", PATIENCE)?;
    let [entries, staged] = totals(ends)?;
    let (entries, staged) = (entries - before[0], HumanBytes(staged - before[1]));
    writeln!(
        io::stdout(),
        "  counted    {entries} ring entries, {staged} copied in and out of staging"
    )?;
    writeln!(
        io::stdout(),
        "  speed      {}, file to file",
        sent.split(", xxh").next().unwrap_or_default()
    )?;
    ensure!(same_contents(source, &copy)?, "the copy differs from {source:?}");
    writeln!(io::stdout(), "  check      the checksums match, and the copy is identical")?;
    Ok(fs::remove_file(copy)?)
}

/// Both daemons' ring entries sent and bytes staged.
fn totals(daemons: [&Daemon; 2]) -> Result<[u64; 2]> {
    let statuses = [admin::status(&daemons[0].socket)?, admin::status(&daemons[1].socket)?];
    let sum = |name| statuses.iter().filter_map(|status| status.counters.get(name)).sum();
    Ok(["ring_entries_out", "bytes_staged"].map(sum))
}

fn same_contents(a: &Path, b: &Path) -> io::Result<bool> {
    let open = |path| File::open(path).map(|file| BufReader::with_capacity(1 << 20, file));
    let (mut a, mut b) = (open(a)?, open(b)?);
    loop {
        let (left, right) = (a.fill_buf()?, b.fill_buf()?);
        let len = left.len().min(right.len());
        if len == 0 || left[..len] != right[..len] {
            return Ok(left.is_empty() && right.is_empty());
        }
        a.consume(len);
        b.consume(len);
    }
}
