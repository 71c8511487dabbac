//! A bare encrypted TCP stream between two processes, for the benchmark to compare with.
//!
//! It has the cipher, the crate and the record size of the tcp fabric, and nothing else: no frames,
//! no acknowledgements, no client. Each side goes through a buffer of 1 MiB again and again.
//!
//! ```text
//! noise-stream receive ADDRESS          serves one sender, and prints its bytes per second
//! noise-stream send ADDRESS SECONDS
//! ```

use std::error::Error;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use proxy_io::fabric::tcp::handshake::NOISE;
use snow::TransportState;
use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const RECORD: usize = u16::MAX as usize;
const PLAIN: usize = RECORD - 16;
/// Records in a buffer, and in one system call.
const PER_BUFFER: usize = 16;
const PER_CALL: usize = 4;

fn shake_hands(stream: &mut TcpStream, initiator: bool) -> Result<TransportState> {
    stream.set_nodelay(true)?;
    // The fabric does the same between two daemons of one host.
    if stream.peer_addr()?.ip().is_loopback() {
        socket2::SockRef::from(&*stream).set_tcp_congestion(b"reno")?;
    }
    let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
    // Only a fixed pattern is sent, so the key need not be secret.
    let builder =
        snow::Builder::with_resolver(NOISE.parse()?, Box::new(resolver)).psk(0, &[1; 32])?;
    let mut state =
        if initiator { builder.build_initiator()? } else { builder.build_responder()? };
    let mut message = [0; 48];
    while !state.is_handshake_finished() {
        if state.is_my_turn() {
            state.write_message(&[], &mut message)?;
            stream.write_all(&message)?;
        } else {
            stream.read_exact(&mut message)?;
            state.read_message(&message, &mut [])?;
        }
    }
    Ok(state.into_transport_mode()?)
}

fn send(address: &str, time: Duration) -> Result<()> {
    let mut stream = TcpStream::connect(address)?;
    let mut cipher = shake_hands(&mut stream, true)?;
    let (source, mut sealed) = (vec![1; PER_BUFFER * PLAIN], vec![0; PER_CALL * RECORD]);
    let start = Instant::now();
    while start.elapsed() < time {
        for batch in source.chunks(PER_CALL * PLAIN) {
            for (plain, record) in batch.chunks(PLAIN).zip(sealed.chunks_mut(RECORD)) {
                cipher.write_message(plain, record)?;
            }
            stream.write_all(&sealed)?;
        }
    }
    Ok(())
}

fn receive(address: &str) -> Result<()> {
    let (mut stream, _) = TcpListener::bind(address)?.accept()?;
    let mut cipher = shake_hands(&mut stream, false)?;
    // It buffers only the byte that shows whether more is coming. Larger reads go past it.
    let mut stream = BufReader::with_capacity(1, stream);
    let (mut target, mut sealed) = (vec![0; PER_BUFFER * RECORD], vec![0; PER_CALL * RECORD]);
    let (start, mut bytes) = (Instant::now(), 0);
    while !stream.fill_buf()?.is_empty() {
        for batch in target.chunks_mut(PER_CALL * RECORD) {
            stream.read_exact(&mut sealed)?;
            for (record, plain) in sealed.chunks(RECORD).zip(batch.chunks_mut(RECORD)) {
                bytes += cipher.read_message(record, plain)?;
            }
        }
    }
    println!("{:.0}", bytes as f64 / start.elapsed().as_secs_f64());
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["receive", address] => receive(address),
        ["send", address, seconds] => send(address, Duration::try_from_secs_f64(seconds.parse()?)?),
        _ => Err("usage: noise-stream receive ADDRESS | send ADDRESS SECONDS".into()),
    }
}
