//! Times round trips. Run `ping_pong` on one host and `ping_pong HOST[:PORT]` on another.

use std::time::{Duration, Instant};

use mix_client::*;

const SERVICE: u16 = 5001;
const ROUNDS: u32 = 1000;

fn main() -> Result<()> {
    let domain = Client::open()?.domain(Landing::Direct)?;
    let connection = domain.connection(&ConnectionOptions::default())?;
    // A second receive stays posted while the first is being answered.
    for buffer in domain.buffer(128, MemoryKind::Shared)?.into_chunks(64) {
        connection.receive(0, buffer)?;
    }
    match std::env::args().nth(1) {
        Some(peer) => ping(&connection, &peer),
        None => pong(&domain, &connection),
    }
}

fn ping(connection: &Connection, peer: &str) -> Result<()> {
    connection.connect(peer, SERVICE, &ConnectOptions::default())?;
    let start = Instant::now();
    for round in 0..ROUNDS {
        connection.post(Work::send(&round.to_le_bytes()).unsignaled())?;
        let answer = connection.wait(Duration::from_secs(60))?.ok()?;
        assert_eq!(answer.data(), round.to_le_bytes());
        connection.receive(0, answer.buffer.expect("a receive returns its buffer"))?;
    }
    println!("{ROUNDS} round trips of {:.1?} each", start.elapsed() / ROUNDS);
    connection.disconnect()
}

fn pong(domain: &Domain, connection: &Connection) -> Result<()> {
    let listener = domain.listen(SERVICE, &ListenOptions::default())?;
    println!("listening");
    listener.wait(None)?.accept(connection, &[])?;
    loop {
        let message = connection.wait(None)?;
        if message.status == Status::FLUSHED {
            // It gives the cause, unless the peer left in order.
            return connection.disconnect();
        }
        let message = message.ok()?;
        connection.post(Work::send(message.data()).unsignaled())?;
        connection.receive(0, message.buffer.expect("a receive returns its buffer"))?;
    }
}
