//! A connected client that sends arbitrary requests and ring records, through the real decoders.
//! Nothing may panic or leak, and a bystander's write must still arrive.
#![no_main]

use mcm_proto::{Dialect, Kind};
use mix_proto::ext::{self, Scratch, decode_request};
use mix_proto::model::{Access, Backing, Data, KeyChoice, Op, Request};
use mpxy_fuzz::{small, steps, words};
use mpxy_sim::endpoint::{Client, Setup};
use mpxy_sim::link::{Submission, Work};
use mpxy_sim::memory::Bytes;
use mpxy_sim::world::World;

/// The request with memory behind it, unless it needs the sockets that the simulation lacks.
fn request(op: u8, body: &[u8]) -> Option<Request<Bytes>> {
    let wire = decode_request(op, body).ok()?;
    match wire.map_memory(|_| Ok::<_, ()>(Bytes::new(8192))).ok()? {
        Request::Connect { dialect: Dialect::Scm, .. }
        | Request::Listen { dialect: Dialect::Scm, .. } => None,
        request => Some(request),
    }
}

fn submission(record: &[u64]) -> Option<Submission> {
    Some(match ext::Submission::decode(record, &mut Scratch::default()).ok()? {
        ext::Submission::Receive(receive) => {
            Submission::Receive(receive.queue, receive.id, receive.segments.to_vec())
        }
        ext::Submission::Datagram(datagram) => Submission::Datagram((&datagram).into()),
        ext::Submission::Post(post) => {
            let work = match post.data {
                Data::Inline(bytes) => Work::inline(post.id, post.op, bytes),
                Data::Segments(segments) => Work::new(post.id, post.op, segments),
            };
            Submission::Post(
                post.qp,
                Work {
                    signaled: post.signaled,
                    fence: post.fence,
                    solicited: post.solicited,
                    ..work
                },
            )
        }
    })
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut world = World::new(0, &[small()]);
    let kind = [Kind::Host, Kind::FullOffload][input.len() % 2];
    let [wild, calm] = [kind, Kind::FullOffload]
        .map(|kind| Client::open(&mut world, 0, Setup { window: 32 << 10, ..Setup::of(kind) }));
    wild.register(&mut world, true, 8192);
    let (backing, key) = (Backing::Window(0), KeyChoice::Client(7));
    let access = if kind == Kind::Host { Access::LOCAL_WRITE } else { Access::all() };
    world
        .request(
            wild.id,
            Request::Register { domain: wild.domain, addr: 0, len: 32 << 10, access, backing, key },
        )
        .unwrap();
    wild.join(&mut world, &wild);
    world.numbered(wild.id, Request::CreateDatagramQp);
    let (area, qps) = (calm.register(&mut world, false, 16 << 10), calm.join(&mut world, &calm));
    area.put(0, &[7; 8000]);
    calm.post(&world, qps.0, Work::new(1, Op::Write(area.remote(8192)), &[area.segment(0, 8000)]));
    for (kind, bytes) in steps(input).take(64) {
        match kind {
            64.. => {
                request(kind, bytes).into_iter().for_each(|request| world.ask(wild.id, request))
            }
            _ => submission(&words(bytes)).into_iter().for_each(|work| world.submit(wild.id, work)),
        }
        (0..=kind % 64).for_each(|_| _ = world.step(world.now));
    }
    assert!(calm.completion(&mut world).status.is_ok() && area.holds(8192, &[7; 8000]));
    world.close_and_check_for_leaks();
});
