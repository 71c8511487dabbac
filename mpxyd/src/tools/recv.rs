//! `mpxyd recv`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mix_client::{Access, Client, Incoming, ListenOptions, Listener, Region};
use zerocopy::IntoBytes;

use super::channel::{Arrival, Channel, Note};
use super::destination::Destination;
use super::endpoint::{Endpoint, parse_seconds, parse_service, say};
use super::peer_user;
use super::transfer::{DEPTH, Offer, Progress, SLOT_SIZE, SLOTS, Window, slot_offset};

/// The command line.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The number to listen on
    #[arg(long, value_name = "N", value_parser = parse_service)]
    service: u16,
    #[command(flatten)]
    endpoint: Endpoint,
    /// Give up if a sender's handshake, once begun, takes longer than this
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    timeout: Duration,
    /// Print nothing but errors
    #[arg(short, long)]
    quiet: bool,
    /// The file to write, or - for standard output
    file: PathBuf,
}

/// Waits for one sender, and returns once its file is in place.
pub fn run(args: &Args) -> Result<()> {
    let destination =
        Destination::open(&args.file).with_context(|| format!("cannot write {:?}", args.file))?;
    let endpoint = &args.endpoint;
    let client = endpoint.open("mpxyd recv")?;
    let domain = client.domain(endpoint.landing())?;
    let memory = endpoint.inbound_memory();
    if memory != endpoint.memory {
        say(args.quiet, "receiving into shared memory, since this connection manager needs it");
    }
    let ring = domain.region(SLOTS * SLOT_SIZE, memory.into(), Access::REMOTE_WRITE)?;
    let channel = Channel::new(&domain, DEPTH, "sender")?;
    channel.expect_notes(&domain, memory, 2 * SLOTS)?;

    let options = ListenOptions::default().dialect(endpoint.cm.into());
    let listener = domain.listen(args.service, &options)?;
    say(
        args.quiet,
        &format!("listening on service {} behind {}", args.service, client.info().listen),
    );
    let (incoming, offer) = first_sender(endpoint, &client, &listener)?;
    let peer = incoming.peer().name.clone();
    incoming.start_accept(&channel.connection, Window::new(ring.remote(0)).as_bytes())?;
    drop(listener);
    let connected = channel.connection.wait_connected(args.timeout);
    connected.with_context(|| format!("the handshake with {peer} did not finish"))?;
    say(args.quiet, &format!("connected to {peer}"));

    let mut progress = Progress::new(offer.size(), args.quiet);
    channel.reporting(receive(&channel, &ring, destination, &mut progress))?;
    let summary = progress.finish();
    channel.send_last(&Note::Good);
    say(args.quiet, &format!("received {summary}"));
    Ok(())
}

/// Turns away whatever is not `mpxyd send`, run by the user that we want.
fn first_sender(
    endpoint: &Endpoint,
    client: &Client,
    listener: &Listener,
) -> Result<(Incoming, Offer)> {
    loop {
        let Some(incoming) = peer_user::screen(endpoint, client, listener.wait(None)?)? else {
            continue;
        };
        match Offer::parse(&incoming.peer().private) {
            Some(offer) => return Ok((incoming, offer)),
            None => incoming.reject(b"this service is `mpxyd recv`")?,
        }
    }
}

fn receive(
    channel: &Channel,
    ring: &Region,
    mut destination: Destination,
    progress: &mut Progress,
) -> Result<()> {
    // The sender can write the ring at any time, so what is checked and stored is a copy.
    let mut copy = vec![0; SLOT_SIZE];
    for piece in 0.. {
        match channel.wait()? {
            Arrival::Written(len) => {
                let copy =
                    copy.get_mut(..len as usize).context("a piece is longer than its slot")?;
                ring.read(slot_offset(piece), copy);
                channel.tell(&Note::Credit)?;
                progress.add(copy);
                destination.write(copy).context("cannot write the file")?;
            }
            Arrival::Note(Note::End { bytes, checksum }) => {
                let (got, ours) = progress.total();
                ensure!(got == bytes, "{got} bytes arrived, but {bytes} were sent");
                ensure!(ours == checksum, "the data was damaged on the way: the checksums differ");
                break;
            }
            other => bail!("the sender sent {other:?} out of turn"),
        }
    }
    destination.commit().context("cannot write the file")
}
