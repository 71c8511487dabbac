//! Deregistering a region that posted requests still name.

use mcm_proto::Kind;
use mix_proto::model::{Event, Op, Request, Status};
use mpxy_sim::endpoint::{Area, Setup};
use mpxy_sim::link::Work;
use mpxy_sim::medium::Medium;
use mpxy_sim::world::World;
use proxy_core::Settings;

use crate::{End, endings};

/// Plays a scenario on each fabric and in each kind of domain. The area is the first end's.
fn play(shared: bool, scenario: impl Fn(&mut World, End, End, Area)) {
    for medium in Medium::ALL {
        for own in [Kind::FullOffload, Kind::Host] {
            for peer in [Kind::FullOffload, Kind::Host] {
                println!("{medium:?}, {own:?} to {peer:?}");
                let world = &mut World::on(medium, 1, &[Settings::default(), Settings::default()]);
                let (a, b) = End::pair(world, [own, peer].map(Setup::of));
                let area = a.client.register(world, shared || own == Kind::Host, 300_000);
                scenario(world, a, b, area);
                world.close_and_check_for_leaks();
            }
        }
    }
}

fn deregister(world: &mut World, end: &End, area: &Area) {
    world.request(end.client.id, Request::Deregister { region: area.region, force: true }).unwrap();
}

#[test]
fn a_receive_fails_only_when_a_message_claims_it() {
    for shared in [false, true] {
        play(shared, |world, a, b, area| {
            a.receive(world, 1, 0, 1000);
            a.client.receive(world, a.qp, 2, &[area.segment(0, 1000)]);
            deregister(world, &a, &area);
            b.post(world, 1, Op::Send, 0, 1000);
            a.succeeds(world, 1);
            b.succeeds(world, 1);
            world.settle();
            assert_eq!(a.client.heard(world), []);

            b.post(world, 2, Op::Send, 0, 1000);
            assert_eq!(a.client.completion(world).status, Status::LOCAL_PROTECTION);
            assert!(!b.client.completion(world).status.is_ok());
            assert!(area.is_untouched());
        });
    }
}

#[test]
fn a_send_that_waits_fails_before_the_reply_and_ends_its_connection() {
    for shared in [false, true] {
        play(shared, |world, a, b, area| {
            a.client.post(world, a.qp, Work::new(1, Op::Send, &[area.segment(0, 300_000)]));
            a.post(world, 2, Op::Send, 0, 10);
            world.settle();
            deregister(world, &a, &area);
            let early = endings(world.channel(a.client.id).heard.make_contiguous());
            assert_eq!(early.first(), Some(&(1, Status::LOCAL_PROTECTION)));
            let event = a.client.event(world);
            assert!(matches!(event, Event::Disconnected { error: Some(_), .. }), "{event:?}");
            let ended = endings(&a.client.heard(world));
            assert_eq!(ended, [(1, Status::LOCAL_PROTECTION), (2, Status::FLUSHED)]);
            b.receive(world, 1, 0, 300_000);
            assert_eq!(b.client.completion(world).status, Status::FLUSHED);
        });
    }
}

#[test]
fn other_connections_go_on() {
    play(true, |world, a, b, area| {
        let other = a.client.join(world, &b.client).0;
        a.client.post(world, other, Work::new(1, Op::Send, &[area.segment(0, 10)]));
        a.post(world, 2, Op::Send, 0, 10);
        deregister(world, &a, &area);
        assert_eq!(a.client.completion(world).status, Status::LOCAL_PROTECTION);
        b.receive(world, 2, 0, 10);
        a.succeeds(world, 2);
    });
}
