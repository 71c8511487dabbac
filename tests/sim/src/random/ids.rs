//! Bare connection ids exchange their private data whole, stay within their tenant, and both hear
//! of every end.

use std::time::Duration;

use fastrand::Rng;
use mcm_proto::{Dialect, MAX_ID_PRIVATE_DATA, Outcome, PrivateData};
use mix_proto::model::{Event, Request};

use super::cluster::{self, STAGED, pick};
use super::tally::Tally;
use crate::endpoint::{Client, Setup, pattern};
use crate::link::Heard;
use crate::medium::Medium;
use crate::world::{World, target_of};

/// A client and one of its ids.
type Id = (Client, u32);

pub fn run(rng: &mut Rng) -> Tally {
    // Ids use no fabric.
    let world = &mut cluster::daemons(rng, Medium::Adapter, 2, |_| {});
    let tenant = pick(rng, &["", "blue"]);
    let [server, client, stranger] = [tenant, tenant, "other"].map(|tenant| {
        Client::open(world, rng.usize(..2), Setup { window: 0, tenant, ..Setup::of(STAGED) })
    });
    let asked = pick(rng, &[0, 7]);
    let (listener, service) =
        world.numbered(server.id, Request::ListenForIds { service: asked, backlog: 4 });
    let service = u16::try_from(service).unwrap();
    assert!(service != 0 && (asked == 0 || asked == service));
    // Queue pairs have service numbers of their own.
    server.listen(world, Dialect::Mcm, service);
    world.weather = cluster::mild_weather(rng);

    let mut established = Vec::new();
    for _ in 0..rng.usize(1..=3) {
        let caller = if rng.u8(..6) == 0 { stranger } else { client };
        let (active, hello) = (world.handle(caller.id, Request::CreateId), private(rng));
        let (target, private) = (target_of(server.daemon), hello.clone());
        let connect = Request::Connect {
            qp: active,
            dialect: Dialect::Mcm,
            target,
            service,
            private,
            timeout: None,
        };
        world.request(caller.id, connect).unwrap();
        if caller.id == stranger.id {
            let event = caller.event(world);
            assert!(matches!(event, Event::Failed { qp, .. } if qp == active), "{event:?}");
            assert_eq!(server.heard(world), [], "a request crossed tenants");
            continue;
        }
        let event = server.event(world);
        let Event::Request { listener: at, request, peer } = event else { panic!("{event:?}") };
        assert_eq!((at, peer.private), (listener, hello));
        assert_eq!(peer.principal.map(|principal| principal.tenant).as_deref(), Some(tenant));
        established.extend(answer(rng, world, (client, active), server, request));
    }
    while let Some(mut ids) = established.pop() {
        rng.shuffle(&mut ids);
        end(rng, world, ids, established.is_empty());
    }
    Tally::close(world)
}

fn private(rng: &mut Rng) -> PrivateData {
    let any = rng.usize(..MAX_ID_PRIVATE_DATA);
    pattern(rng.u64(..), pick(rng, &[0, 64, 65, any, MAX_ID_PRIVATE_DATA])).into_iter().collect()
}

/// Rejects a request, or accepts it and returns both ids.
fn answer(
    rng: &mut Rng,
    world: &mut World,
    (client, active): Id,
    server: Client,
    request: u32,
) -> Option<[Id; 2]> {
    let data = private(rng);
    if rng.u8(..4) == 0 {
        world
            .request(server.id, Request::Reject { request, user: true, private: data.clone() })
            .unwrap();
        let event = client.event(world);
        let Event::Failed { qp, error, .. } = event else { panic!("{event:?}") };
        assert_eq!((qp, error.outcome, error.private), (active, Outcome::PeerRejected, data));
        return None;
    }
    let passive = world.handle(server.id, Request::CreateId);
    let accept = Request::Accept { request, qp: passive, private: data.clone(), card_qp: None };
    world.request(server.id, accept).unwrap();
    let event = client.event(world);
    let Event::Replied { qp, peer } = event else { panic!("{event:?}") };
    assert_eq!((qp, peer.private), (active, data));
    world.settle();
    assert_eq!(server.heard(world), [], "established before the active side was ready");
    world.request(client.id, Request::Ready { qp }).unwrap();
    let ids = [(client, active), (server, passive)];
    for (client, id) in ids {
        let event = client.event(world);
        assert!(matches!(event, Event::Established { qp, .. } if qp == id), "{event:?}");
    }
    Some(ids)
}

/// The first id leaves. Its client may die only if this is its `last`.
fn end(rng: &mut Rng, world: &mut World, [(leaver, own), (peer, other)]: [Id; 2], last: bool) {
    let disconnect = |qp| Request::Disconnect { qp, abrupt: false };
    let hears_the_end = |world: &mut World, client: Client, id| {
        let event = client.event(world);
        assert!(matches!(event, Event::Disconnected { qp, .. } if qp == id), "{event:?}");
    };
    let way = rng.u8(..if last { 4 } else { 3 });
    match way {
        0 | 1 => drop(world.request(leaver.id, disconnect(own)).unwrap()),
        2 => drop(world.request(leaver.id, Request::DestroyQp { qp: own }).unwrap()),
        _ => world.kill_client(leaver.id),
    }
    hears_the_end(world, peer, other);
    if way == 0 {
        world.request(peer.id, disconnect(other)).unwrap();
    }
    if way < 2 {
        hears_the_end(world, leaver, own);
    }
    world.run_for(Duration::from_secs(20));
    let more: Vec<Heard> = [leaver, peer].iter().flat_map(|client| client.heard(world)).collect();
    assert_eq!(more, [], "an event after the last");
}
