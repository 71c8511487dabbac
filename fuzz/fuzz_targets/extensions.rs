//! Two daemons connect by number, by bare ids and for datagrams, while arbitrary bits of their
//! connection messages and extensions are flipped. Nothing may panic or leak.
#![no_main]

use std::time::Duration;

use mcm_proto::{Dialect, Extension, Kind};
use mix_proto::model::{Event, Op, QpAttributes, QpState, Request};
use mpxy_fuzz::{SERVICE, small, steps};
use mpxy_sim::endpoint::{Client, Setup, connect_request};
use mpxy_sim::link::{Heard, Packet, Submission, Work};
use mpxy_sim::world::{Datagram, World, address_of};

/// `changes` are pairs of an offset and the bits to flip.
fn flip(bytes: &mut [u8], changes: &[u8]) {
    for &[offset, bits] in changes.as_chunks().0 {
        bytes[usize::from(offset) % bytes.len()] ^= bits;
    }
}

fn tamper(datagram: &mut Datagram, kind: u8, changes: &[u8]) {
    match &datagram.extension {
        Some(extension) if kind & 1 == 0 => {
            let mut bytes = Vec::new();
            extension.encode(&mut bytes);
            flip(&mut bytes, changes);
            datagram.extension = Extension::decode(&bytes).ok();
        }
        _ => flip(&mut datagram.bytes, changes),
    }
}

/// Accepts every id, and answers every reply.
fn serve(world: &World, client: &Client, spare_ids: &mut Vec<u32>) {
    for heard in client.heard(world) {
        match heard {
            Heard::Event(Event::Request { request, peer, .. }) => {
                let qp = spare_ids.pop().unwrap_or(0);
                world.ask(
                    client.id,
                    Request::Accept { request, qp, private: peer.private, card_qp: None },
                );
            }
            Heard::Event(Event::Replied { qp, .. }) => world.ask(client.id, Request::Ready { qp }),
            _ => {}
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let world = &mut World::new(0, &[small(), small()]);
    let clients = [0, 1].map(|daemon| {
        Client::open(world, daemon, Setup { window: 8, ..Setup::of(Kind::FullOffload) })
    });
    let reliable = clients.map(|Client { id, domain, .. }| {
        world.numbered(
            id,
            Request::CreateQp { domain, send_depth: 4, receive_depth: 4, srq: None, card_qp: None },
        )
    });
    let unreliable = clients.map(|client| world.numbered(client.id, Request::CreateDatagramQp));
    let mut ids = clients.map(|client| {
        (0..3).map(|_| world.handle(client.id, Request::CreateId)).collect::<Vec<_>>()
    });
    world.numbered(clients[1].id, Request::ListenForIds { service: SERVICE, backlog: 2 });

    world.ask(clients[0].id, connect_request(ids[0][0], Dialect::Mcm, 1, SERVICE));
    for (own, other) in [(0, 1), (1, 0)] {
        let (client, qp) = (clients[own], reliable[own].0);
        let attributes =
            QpAttributes { peer: address_of(other, reliable[other].1, true), ..Default::default() };
        for state in [QpState::ReadyToReceive, QpState::ReadyToSend] {
            world.ask(client.id, Request::ModifyQp { qp, state, attributes });
        }
        client.receive(world, qp, 1, &[]);
        client.post(world, qp, Work::inline(2, Op::Send, &[]));
        let (qp, peer) = (unreliable[own].0, address_of(other, unreliable[other].1, false));
        let packet =
            Packet { qp, peer, qkey: 1, immediate: None, solicited: false, bytes: vec![1; 100] };
        world.submit(client.id, Submission::Datagram(packet));
    }
    for (kind, changes) in steps(input).take(24) {
        let until = world.now + Duration::from_millis(1 << (kind >> 4));
        while world.datagrams.is_empty() && world.step(until) {
            clients.iter().zip(&mut ids).for_each(|(client, ids)| serve(world, client, ids));
        }
        let Some(mut datagram) = world.datagrams.last().cloned() else {
            world.kill_client(clients[usize::from(kind & 1)].id);
            continue;
        };
        // The true one may arrive too.
        if kind & 2 == 0 {
            world.datagrams.pop();
        }
        tamper(&mut datagram, kind, changes);
        world.datagrams.push(datagram);
        world.run_steps(usize::from(kind >> 2 & 3) * 4 + 1);
    }
    world.close_and_check_for_leaks();
});
