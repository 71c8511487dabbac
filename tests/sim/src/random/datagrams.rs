//! Datagrams arrive whole, once, in order, with their sender's address, and only in its tenant.
//! Those for nobody are dropped, and hold up no others.

use std::time::Duration;

use fastrand::Rng;
use mcm_proto::QpAddr;
use mix_proto::model::{MAX_DATAGRAM, Reply, Request};

use super::cluster::{self, STAGED, pick};
use super::tally::Tally;
use crate::endpoint::{Client, Setup, pattern};
use crate::link::{Heard, Packet, Submission};
use crate::world::{World, address_of, port_of};

struct Socket {
    client: usize,
    daemon: usize,
    tenant: &'static str,
    qp: u32,
    number: u32,
    closed: bool,
}

/// A datagram, whose Q_Key is its place among all that were sent.
struct Sent {
    from: usize,
    /// `None` if nobody may get it.
    to: Option<usize>,
    packet: Packet,
    arrived: bool,
}

pub fn run(rng: &mut Rng) -> Tally {
    let (medium, daemons) = (cluster::medium(rng), rng.usize(1..=3));
    let world = &mut cluster::daemons(rng, medium, daemons, |_| {});
    let mut sockets = Vec::new();
    for _ in 0..rng.usize(1..=3) {
        let (daemon, tenant) = (rng.usize(..daemons), pick(rng, &["", "", "", "other"]));
        let client =
            Client::open(world, daemon, Setup { window: 0, tenant, ..Setup::of(STAGED) }).id;
        for _ in 0..rng.usize(1..=2) {
            let (qp, number) = world.numbered(client, Request::CreateDatagramQp);
            sockets.push(Socket { client, daemon, tenant, qp, number, closed: false });
        }
    }
    world.weather = cluster::mild_weather(rng);

    let mut sent = Vec::new();
    for _ in 0..pick(rng, &[1, 8, 24]) {
        let from = rng.usize(..sockets.len());
        if sockets[from].closed {
            continue;
        }
        let Socket { client, qp, .. } = sockets[from];
        match rng.u8(..40) {
            0 => {
                world.ask(client, Request::DestroyQp { qp });
                sockets[from].closed = true;
            }
            1 => {
                world.kill_client(client);
                sockets.iter_mut().for_each(|socket| socket.closed |= socket.client == client);
            }
            _ => {
                let datagram = compose(rng, &sockets, from, sent.len() as u32);
                world.submit(client, Submission::Datagram(datagram.packet.clone()));
                sent.push(datagram);
            }
        }
        match rng.u8(..16) {
            // Long enough for an idle connection to be given up.
            0 => world.run_for(Duration::from_secs(300)),
            _ => world.run_steps(pick(rng, &[0, 0, 5, 50])),
        }
    }
    world.run_for(Duration::from_secs(100));
    check(world, &sockets, &mut sent);
    Tally::close(world)
}

fn compose(rng: &mut Rng, sockets: &[Socket], from: usize, qkey: u32) -> Sent {
    let to = rng.usize(..sockets.len());
    let Socket { daemon, number, tenant, .. } = sockets[to];
    let (peer, reaches) = match rng.u8(..12) {
        0 => (address_of(daemon, 0xff_fff0, rng.bool()), false),
        1 => (address_of(7, number, rng.bool()), false),
        _ => (address_of(daemon, number, rng.bool()), tenant == sockets[from].tenant),
    };
    let any = rng.usize(..MAX_DATAGRAM);
    let packet = Packet {
        qp: sockets[from].qp,
        peer,
        qkey,
        immediate: rng.bool().then(|| rng.u32(..).to_le_bytes()),
        solicited: rng.bool(),
        bytes: pattern(rng.u64(..), pick(rng, &[0, 1, 60, any, MAX_DATAGRAM])),
    };
    Sent { from, to: reaches.then_some(to), packet, arrived: false }
}

fn check(world: &World, sockets: &[Socket], sent: &mut [Sent]) {
    for client in 0..world.clients.len() {
        for heard in std::mem::take(&mut world.channel(client).heard) {
            let packet = match heard {
                Heard::Datagram(packet) => packet,
                Heard::Reply(Ok(Reply::Done)) => continue,
                other => panic!("unexpected {other:?}"),
            };
            let (datagram, later) = sent[packet.qkey as usize..].split_first_mut().unwrap();
            let (from, to) = (&sockets[datagram.from], datagram.to.map(|to| &sockets[to]));
            let to = to.filter(|to| to.client == client).expect("a datagram reached a stranger");
            let port = port_of(from.daemon);
            let peer = QpAddr { gid: port.host, lid: port.lid, qpn: from.number };
            assert_eq!(packet, Packet { qp: to.qp, peer, ..datagram.packet.clone() });
            assert!(!std::mem::replace(&mut datagram.arrived, true), "a datagram arrived twice");
            // A GID and a LID may lead along different connections.
            let overtook = |other: &Sent| {
                other.arrived
                    && (other.from, other.packet.peer) == (datagram.from, datagram.packet.peer)
            };
            assert!(!later.iter().any(overtook), "datagrams arrived out of order");
        }
    }
    for Sent { from, to, packet, arrived } in sent {
        let due = !sockets[*from].closed && to.is_some_and(|to| !sockets[to].closed);
        assert!(*arrived || !due, "datagram {} to {:?} was lost", packet.qkey, packet.peer);
    }
}
