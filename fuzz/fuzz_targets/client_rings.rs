//! Arbitrary bytes in a real local link: its socket, its control page and its rings.
#![no_main]

use std::io::Write;
use std::time::Duration;

use mio::net::UnixStream;
use mio::{Events, Poll, Token};
use mix_proto::ext::{Layout, VERSION};
use mix_proto::model::{CopyJob, CopyKind, Reply};
use mpxy_fuzz::{small, steps};
use proxy_core::Incoming;
use proxy_io::link::local::{Greeting, Hello, Leftovers, Role, ring_link};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut client, daemon) = UnixStream::pair().unwrap();
    client
        .write_all(&Hello { version: VERSION, role: Role::Rings, name: String::new() }.to_bytes())
        .unwrap();
    let mut greeting = Greeting::new(daemon);
    greeting.read().unwrap().unwrap();
    let channel = greeting.welcome(&small(), &Leftovers::default(), &Default::default()).unwrap();
    let (shared, layout) = (channel.area.rings().clone(), Layout::new(small().staging_size()));
    let (mut link, mut poll, mut events) =
        (ring_link(channel), Poll::new().unwrap(), Events::with_capacity(4));
    link.register(poll.registry(), Token(0)).unwrap();
    for (kind, bytes) in steps(input).take(32) {
        match (usize::from(kind % 8), bytes) {
            (ring @ 0..4, _) => {
                shared.place(layout.rings[ring].offset, &bytes[..bytes.len().min(4096)])
            }
            (4, [line, value @ ..]) => {
                shared.place(u64::from(line % 32) * 64, &value[..value.len().min(8)])
            }
            (5, _) => drop(client.write(bytes)),
            _ => link.copy(0, &CopyJob { kind: CopyKind::Fetch, window: 0, staging: 0, len: 1 }),
        }
        poll.poll(&mut events, Some(Duration::ZERO)).unwrap();
        events.iter().for_each(|event| link.ready(event.token().0, event));
        for _ in 0..64 {
            match link.next() {
                Some(Incoming::Closed(_)) => return,
                Some(Incoming::Request(_)) => link.reply(Ok(Reply::Done)),
                Some(_) => {}
                None => break,
            }
        }
        while link.copied().is_some() {}
        link.flush();
        link.rest();
        link.resume();
    }
});
