//! What the fuzz targets share. An input is a list of steps: a kind, a 16-bit length, and bytes.

use std::time::Duration;

use mcm_proto::{Dialect, Kind};
use mix_proto::model::{Event, Request};
use mpxy_sim::endpoint::{Client, Setup};
use mpxy_sim::link::Heard;
use mpxy_sim::world::{World, port_of};
use proxy_core::Settings;

/// The service that the recorded peers ask for.
pub const SERVICE: u16 = 45248;

/// The kind and the bytes of each step.
pub fn steps(mut input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (&[kind, low, high], rest) = input.split_first_chunk()?;
        let len = usize::from(u16::from_le_bytes([low, high])).min(rest.len());
        input = &rest[len..];
        Some((kind, &rest[..len]))
    })
}

/// Little-endian words.
pub fn words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect()
}

/// Settings under which a run is quick, and queues fill.
pub fn small() -> Settings {
    Settings {
        max_message: 16 << 10,
        pool_size: 16 << 10,
        segment_size: 4096,
        ring_slots: 8,
        tx_depth: 16,
        ..Settings::default()
    }
}

/// Sends arbitrary datagrams to a daemon whose client has connected to a stranger, and accepts
/// whatever comes. Nothing may panic or leak.
pub fn datagrams(dialect: Dialect, input: &[u8]) {
    let mut world = World::new(0, &[small()]);
    let staged = dialect == Dialect::Mcm && input.len().is_multiple_of(2);
    let kind = if staged { Kind::FullOffload } else { Kind::Host };
    let client = Client::open(&mut world, 0, Setup { window: 8, ..Setup::of(kind) });
    client.listen(&mut world, dialect, SERVICE);
    let qp = client.create_qp(&mut world, None, None);
    client.connect(&world, qp, dialect, 5, SERVICE);
    world.settle();
    let request = world.withheld[0].bytes.clone();
    let route = port_of(0).route(dialect);
    for (kind, bytes) in steps(input).take(16) {
        let mut datagram = bytes.to_vec();
        match datagram.get_mut(4..16) {
            // As an answer to our request: its ports and queue pairs, mirrored.
            Some(ends) if kind & 1 == 1 => {
                ends.copy_from_slice(
                    &[&request[6..8], &request[4..6], &request[12..16], &request[8..12]].concat(),
                );
            }
            Some(ends) if kind & 2 == 0 => ends[8..].copy_from_slice(&route.qpn.to_be_bytes()),
            _ => {}
        }
        world.send(dialect, route, &datagram);
        world.run_for(Duration::from_millis(1 << (kind >> 4)));
        for heard in client.heard(&world) {
            if let Heard::Event(Event::Request { request, .. }) = heard {
                let (qp, private) = (client.create_qp(&mut world, None, None), Default::default());
                drop(
                    world.request(
                        client.id,
                        Request::Accept { request, qp, private, card_qp: None },
                    ),
                );
            }
        }
    }
    world.close_and_check_for_leaks();
}
