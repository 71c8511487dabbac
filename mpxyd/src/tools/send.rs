//! `mpxyd send`.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mix_client::{Buffer, ConnectOptions, Work};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use zerocopy::IntoBytes;

use super::channel::{Arrival, Channel, Note, explain_reject};
use super::endpoint::{Endpoint, parse_seconds, parse_service, say};
use super::peer_user;
use super::transfer::{DEPTH, Offer, Progress, SLOT_SIZE, SLOTS, Window, widen_pipe};

/// The command line.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The receiving daemon: its listen address, or its raw address as mcm:HEX
    #[arg(long, value_name = "HOST[:PORT]")]
    to: String,
    /// The number that the receiver listens on
    #[arg(long, value_name = "N", value_parser = parse_service)]
    service: u16,
    #[command(flatten)]
    endpoint: Endpoint,
    /// Give up if there is no connection after this long
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = parse_seconds)]
    timeout: Duration,
    /// Print nothing but errors
    #[arg(short, long)]
    quiet: bool,
    /// The file, or - for standard input
    file: PathBuf,
}

/// Sends the file, and returns once the receiver has it all.
pub fn run(args: &Args) -> Result<()> {
    let source = Source::open(args).with_context(|| format!("cannot read {:?}", args.file))?;
    let endpoint = &args.endpoint;
    let domain = endpoint.open("mpxyd send")?.domain(endpoint.landing())?;
    let free = domain.buffer(SLOTS * SLOT_SIZE, endpoint.memory.into())?.into_chunks(SLOT_SIZE);
    let channel = Channel::new(&domain, DEPTH, "receiver")?;
    channel.expect_notes(&domain, endpoint.inbound_memory(), 2 * SLOTS)?;

    let options = ConnectOptions::default()
        .dialect(endpoint.cm.into())
        .private(Offer::new(source.size).as_bytes())
        .timeout(args.timeout);
    let began = Instant::now();
    let connected = channel.connection.connect(args.to.as_str(), args.service, &options);
    let peer = connected.map_err(explain_reject)?;
    let Some(window) = Window::parse(&peer.private) else {
        bail!("service {} at {} is not `mpxyd recv`", args.service, args.to);
    };
    channel.reporting(peer_user::check(endpoint, domain.client(), &peer).map_err(Into::into))?;
    let millis = began.elapsed().as_secs_f64() * 1e3;
    say(args.quiet, &format!("connected to {} in {millis:.1} ms", peer.name));

    let progress = Progress::new(source.size, args.quiet);
    let mut sender = Sender { channel: &channel, source, free, credits: SLOTS, progress };
    channel.reporting(sender.stream(&window))?;
    let summary = sender.progress.finish();
    // The file is in place, so a failure to part in order changes nothing.
    let _ = channel.connection.disconnect();
    say(args.quiet, &format!("sent {summary}"));
    Ok(())
}

struct Source {
    file: File,
    /// Known for a regular file, which never keeps a reader waiting.
    size: Option<u64>,
}

impl Source {
    fn open(args: &Args) -> io::Result<Self> {
        let file = match args.file.to_str() {
            Some("-") => crate::stdio::input()?,
            _ => File::open(&args.file)?,
        };
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(Errno::EISDIR.into());
        }
        widen_pipe(&file);
        Ok(Self { file, size: metadata.is_file().then_some(metadata.len()) })
    }
}

struct Sender<'a> {
    channel: &'a Channel,
    source: Source,
    free: Vec<Buffer>,
    credits: usize,
    progress: Progress,
}

impl Sender<'_> {
    fn stream(&mut self, window: &Window) -> Result<()> {
        for piece in 0.. {
            let mut buffer = self.free_slot()?;
            buffer.set_len(SLOT_SIZE);
            let len = self.read(&mut buffer)?;
            if len == 0 {
                break;
            }
            buffer.set_len(len);
            self.progress.add(&buffer);
            self.credits -= 1;
            self.channel.post(Work::write_imm(buffer, window.slot(piece), len as u32))?;
        }
        let (bytes, checksum) = self.progress.total();
        self.channel.tell(&Note::End { bytes, checksum })?;
        loop {
            match self.channel.wait()? {
                Arrival::Note(Note::Good) => return Ok(()),
                other => self.account(other)?,
            }
        }
    }

    /// Waits until there is a buffer here and a slot there.
    fn free_slot(&mut self) -> Result<Buffer> {
        loop {
            if self.credits > 0
                && let Some(buffer) = self.free.pop()
            {
                return Ok(buffer);
            }
            self.account(self.channel.wait()?)?;
        }
    }

    fn account(&mut self, arrival: Arrival) -> Result<()> {
        match arrival {
            Arrival::Completed(completion) => self.free.extend(completion.buffer),
            Arrival::Note(Note::Credit) => self.credits += 1,
            other => bail!("the receiver sent {other:?} out of turn"),
        }
        ensure!(self.credits <= SLOTS, "the receiver gave credit for more than it got");
        Ok(())
    }

    /// Reads what the source has. While a pipe is silent, the connection is still watched.
    fn read(&mut self, into: &mut [u8]) -> Result<usize> {
        loop {
            if self.source.size.is_none() && !self.wait_for_input()? {
                while let Some(arrival) = self.channel.poll()? {
                    self.account(arrival)?;
                }
                continue;
            }
            match self.source.file.read(into) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.context("cannot read the file"),
            }
        }
    }

    /// True once there is input; false if the connection has something first.
    fn wait_for_input(&self) -> Result<bool> {
        let connection = self.channel.connection.descriptor()?;
        let mut both =
            [self.source.file.as_fd(), connection].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match poll(&mut both, PollTimeout::NONE) {
            Ok(_) | Err(Errno::EINTR) => Ok(both[0].any() == Some(true)),
            Err(error) => Err(error).context("cannot wait for input"),
        }
    }
}
