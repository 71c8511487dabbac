//! Arbitrary frames on an open stream of the software fabric, between requests of its own. Nothing
//! may panic, hang or leak, or touch memory outside the one region.
#![no_main]

use std::time::{Duration, Instant};

use mcm_proto::{Dialect, PortId, QpAddr};
use mix_proto::model::{Access, Atomic, Op, PathOptions, Remote};
use mpxy_fuzz::steps;
use mpxy_sim::memory::Bytes;
use mpxy_sim::world::port_of;
use proxy_core::Fabric;
use proxy_core::fabric::{Event, Path, Payload, QpId, QpSpec, Receives, Registration, Sge, Work};
use soft_proto::frame::{Header, MAX_HEADER};
use soft_proto::pipes::{Network, Port};
use soft_proto::{SoftFabric, Stream, Transport, TransportEvent};

const PAGE: u64 = 4096;
const REGION: u64 = 9 * PAGE;
/// Stands for the region's key, which is random.
const KEY: &[u8; 4] = b"KEY!";
const PEER_NUMBER: u32 = 77;
const PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// What parses is written back the same, and no prefix of it parses.
fn check_header(bytes: &[u8]) {
    match Header::parse(bytes) {
        Ok(Some((header, size))) => {
            let mut again = Vec::new();
            header.put(&mut again);
            assert_eq!(Header::parse(&again), Ok(Some((header, again.len()))));
            assert!((0..size).all(|len| Header::parse(&bytes[..len]) == Ok(None)));
        }
        Ok(None) => assert!(bytes.len() < MAX_HEADER),
        Err(_) => {}
    }
}

fn path(qpn: u32, active: bool) -> Path {
    let route = port_of(0).route(Dialect::Mcm);
    let (tenant, remote, local_gid) = (String::new(), QpAddr { qpn, ..route }, route.gid);
    Path { tenant, remote, route, local_gid, active, mtu: 5, reads_in: 4, reads_out: 4 }
}

struct Worker {
    network: Network<Bytes>,
    fabric: SoftFabric<Port<Bytes>>,
    now: Instant,
    events: Vec<Event>,
}

impl Worker {
    /// Lets time pass, and runs until it would sleep.
    fn run(&mut self, after: Duration) {
        self.now += after;
        for _ in 0..1000 {
            let delivered = self.network.deliver_all();
            self.fabric.tick(self.now);
            let moved = self.fabric.poll(&mut self.events);
            self.fabric.flush();
            if !delivered && !moved && self.fabric.rest() {
                return;
            }
        }
        panic!("it spins");
    }

    fn post(&mut self, qp: QpId, op: Op, payload: Payload<'_>) {
        self.fabric.post(qp, &Work { op, payload, solicited: false, lazy: false });
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (network, now) = (Network::new(0, Bytes::new), Instant::now());
    let (mut fabric, mut peer) = (network.fabric(0, PEER_TIMEOUT, now), network.port(1));
    let (domain, memory) =
        (fabric.create_domain(PortId(0)).unwrap(), Bytes::new(REGION + 2 * PAGE));
    let what = Registration {
        domain,
        memory: memory.clone(),
        offset: PAGE,
        len: REGION,
        addr: 0,
        access: Access::all(),
    };
    let registered = fabric.register(what).unwrap();
    if input.len() % 2 == 1 {
        fabric.relax_order(registered.id);
    }
    let sge = |offset, len| Sge { region: registered.id, offset, len };
    let srq = (input.len() % 3 == 1).then(|| fabric.create_srq(domain, 8).unwrap());
    let (receives, options) =
        (srq.map_or(Receives::Own(8), Receives::Shared), PathOptions::default());
    let (qp, number) =
        fabric.create_qp(&QpSpec { token: 9, domain, send_depth: 64, receives, options }).unwrap();
    fabric.connect_qp(qp, &path(PEER_NUMBER, false)).unwrap();
    let buffer = [sge(REGION - 96, 96), sge(0, 300)];
    match srq {
        Some(srq) => fabric.post_srq(srq, 0, &buffer).unwrap(),
        None => fabric.post_receive(qp, 0, &buffer),
    }
    peer.dial(QpId(0), PEER_NUMBER, &path(number, true)).unwrap();
    let Some(TransportEvent::Dialed(_, Ok(mut stream))) = peer.poll_event() else {
        panic!("no stream")
    };
    let mut worker = Worker { network: network.clone(), fabric, now, events: Vec::new() };
    let theirs = Remote::default();
    worker.post(qp, Op::Write(theirs), Payload::Inline(&[1]));
    worker.run(Duration::ZERO);

    for (kind, bytes) in steps(input).take(12) {
        check_header(bytes);
        let (len, mut pause) = (1 << (kind >> 4), Duration::ZERO);
        let sges = [sge(REGION - u64::from(len), len)];
        match kind % 16 {
            0..8 => {
                let mut bytes = bytes.to_vec();
                for at in 0..bytes.len() {
                    if bytes[at..].starts_with(KEY) {
                        bytes[at..][..4].copy_from_slice(&registered.key.to_le_bytes());
                    }
                }
                // It may have been closed for an earlier frame.
                _ = stream.send(&bytes, &[]);
            }
            8 => worker.post(qp, Op::Read(theirs), Payload::Sges(&sges)),
            9 => worker.post(qp, Op::Send, Payload::Sges(&sges)),
            10 => worker.post(qp, Op::Write(theirs), Payload::Sges(&sges)),
            11 => worker.post(qp, Op::Atomic(theirs, Atomic::FetchAdd(1)), Payload::Inline(&[])),
            12 => _ = stream.receive(&[], &mut vec![0; len as usize]),
            _ => pause = Duration::from_millis(len.into()),
        }
        worker.run(pause);
    }

    drop(stream);
    worker.fabric.stop_qp(qp);
    worker.run(Duration::ZERO);
    worker.run(PEER_TIMEOUT);
    let stops = worker.events.iter().filter(|event| matches!(event, Event::Stopped { .. }));
    assert_eq!(stops.count(), 1);
    worker.fabric.destroy_qp(qp);
    (0..3).for_each(|_| worker.run(PEER_TIMEOUT));
    assert_eq!(network.open_streams(), 0, "the stream has leaked");
    for outside in [0, PAGE + REGION] {
        assert!(
            memory.holds(outside, &[0; PAGE as usize]),
            "memory outside the region was written"
        );
    }
});
