//! An end that is reported as orderly has flushed no request, and any other says what it was.
//!
//! A connection ends in the middle of its work, often on a link so slow that one message takes
//! several times `drain_timeout`.

use std::time::Duration;

use fastrand::Rng;
use mix_proto::model::Request;

use super::cluster::{self, MAX_MESSAGE, pick};
use super::connection::{Connection, Plan, Transfer, Verb};
use super::tally::Tally;

/// Bytes a second. The longest message takes 5 s.
const SLOW: u64 = MAX_MESSAGE as u64 / 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    Orderly,
    /// In order, but the peer posts no receive, so the drain must give up.
    Starved,
    Abrupt,
    Destroyed,
    ClientDies,
    DaemonStops,
    DaemonDies,
}

impl Ending {
    /// A word that the peer's error has, and the other ends' errors lack.
    fn word(self) -> Option<&'static str> {
        match self {
            Self::Abrupt | Self::Destroyed => Some("abrupt"),
            Self::ClientDies => Some("died"),
            Self::DaemonStops => Some("stopping"),
            Self::Orderly | Self::Starved | Self::DaemonDies => None,
        }
    }
}

pub fn run(rng: &mut Rng) -> Tally {
    use Ending::*;
    let ending = pick(
        rng,
        &[
            Orderly,
            Orderly,
            Orderly,
            Starved,
            Abrupt,
            Destroyed,
            ClientDies,
            DaemonStops,
            DaemonDies,
        ],
    );
    let medium = cluster::medium(rng);
    let world = &mut cluster::daemons(rng, medium, 2, |_| {});
    let clients = [0, 1].map(|daemon| {
        cluster::client(world, daemon, cluster::kind(rng), 8 * u64::from(MAX_MESSAGE))
    });
    let plans = [(); 2].map(|()| {
        let count = pick(rng, &[0, 0, 1, 3]);
        Plan::random(rng, Verb::ALL, count)
    });
    let mut connection = Connection::new(world, clients, plans);
    let leaver = rng.usize(..2);
    let (client, qp) = (clients[leaver], connection.ends[leaver].qp);
    let starved = ending == Starved
        && connection.ends[leaver].plan.transfers.iter().any(Transfer::uses_receive);
    let ending = if ending == Starved && !starved { Orderly } else { ending };

    world.set_link_rate(rng.bool().then_some(SLOW));
    connection.post_receives(world, leaver);
    if !starved {
        connection.post_receives(world, 1 - leaver);
    }
    connection.post(world);
    // The daemons accept all the work before anything ends.
    while clients.iter().any(|client| !world.channel(client.id).work.is_empty()) {
        world.run_steps(1);
    }
    world.run_steps(pick(rng, &[0, 0, 10, 100]));
    match ending {
        Orderly | Starved => world.ask(client.id, Request::Disconnect { qp, abrupt: false }),
        Abrupt => world.ask(client.id, Request::Disconnect { qp, abrupt: true }),
        Destroyed => world.ask(client.id, Request::DestroyQp { qp }),
        ClientDies => world.kill_client(client.id),
        DaemonStops => world.shut_down(client.daemon),
        DaemonDies => world.kill_daemon(client.daemon),
    }
    world.run_for(Duration::from_secs(200));
    connection.collect(world);

    let (own, peer) = (&connection.ends[leaver], &connection.ends[1 - leaver]);
    let story =
        format!("{ending:?} by end {leaver} at {:?} bytes/s:\n{connection}", world.link_rate());
    let Some(told) = &peer.ended else { panic!("the peer never hears of the end: {story}") };
    // One that ends abruptly knows that it did.
    for end in [own, peer].into_iter().skip(usize::from(matches!(ending, Abrupt | Destroyed))) {
        assert!(
            end.ended != Some(Ok(())) || end.has_succeeded(),
            "an orderly end has cut a request short: {story}"
        );
    }
    match (ending, told) {
        (Orderly, _) => {
            assert!(own.has_succeeded(), "a drain gave up on work that was moving: {story}");
            let clean = own.ended == Some(Ok(())) && told.is_ok();
            assert!(
                clean || !peer.has_succeeded(),
                "an orderly end is reported as a failure: {story}"
            );
        }
        (Destroyed, Ok(())) if own.has_succeeded() => {}
        (_, Ok(())) => panic!("a failure is reported as an orderly end: {story}"),
        (_, Err(error)) => {
            for word in [Abrupt, ClientDies, DaemonStops].map(Ending::word) {
                let said = word.is_some_and(|word| error.message.contains(word));
                assert_eq!(
                    said,
                    word == ending.word(),
                    "the end does not say what it was: {story}"
                );
            }
            assert!(
                !starved || matches!(own.ended, Some(Err(_))),
                "a drain gave up in silence: {story}"
            );
        }
    }
    world.set_link_rate(None);
    Tally::close(world)
}
