//! Upgrades at chosen moments, and the state that the last release wrote.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use mcm_proto::Kind;
use mix_proto::model::{Atomic, Op, Status};
use mpxy_sim::endpoint::{Client, Setup};
use mpxy_sim::link::{Channel, SimLink, Work};
use mpxy_sim::medium::Medium;
use mpxy_sim::memory::Bytes;
use mpxy_sim::world::World;
use proxy_core::handover::{Export, Imported};
use proxy_core::{Identity, Settings};
use saved_state as saved;

/// Runs `scenario` on a connection of every pairing that can be carried over. The upgrade that it
/// is given begins after ever more steps, at either daemon.
fn at_every_step(scenario: impl Fn(&mut World, [Client; 2], (u32, u32), &dyn Fn(&mut World))) {
    let (staged, direct) = (Kind::FullOffload, Kind::Host);
    let pairings = [
        (Medium::Adapter, [staged; 2]),
        (Medium::Soft, [staged; 2]),
        (Medium::Soft, [direct; 2]),
        (Medium::Soft, [direct, staged]),
    ];
    for (medium, kinds) in pairings {
        for cut in 0..40 {
            let mut world = World::on(medium, cut, &[Settings::default(), Settings::default()]);
            let clients = [0, 1].map(|at| {
                Client::open(&mut world, at, Setup { window: 4096, ..Setup::of(kinds[at]) })
            });
            let qps = clients[0].join(&mut world, &clients[1]);
            let upgrade = |world: &mut World| {
                world.run_steps(cut as usize / 2);
                assert!(world.upgrade(cut as usize % 2));
                let (now, daemon) = (world.now, &mut world.daemons[cut as usize % 2]);
                daemon.threads.iter_mut().for_each(|thread| _ = thread.worker.run(now));
            };
            scenario(&mut world, clients, qps, &upgrade);
            world.run_for(Duration::from_secs(10));
            assert_eq!(world.upgrades.done, 1);
            world.close_and_check_for_leaks();
        }
    }
}

#[test]
fn atomics_happen_once_and_their_results_arrive() {
    at_every_step(|world, [near, far], (qp, _), upgrade| {
        let counter = far.register(world, far.kind == Kind::Host, 8);
        for id in 0..100 {
            near.post(
                world,
                qp,
                Work::new(id, Op::Atomic(counter.remote(0), Atomic::FetchAdd(1)), &[]),
            );
        }
        upgrade(world);
        for id in 0..100 {
            let done = near.completion(world);
            assert_eq!((done.id, done.status, done.value), (id, Status::SUCCESS, id));
        }
        assert!(counter.holds(0, &100u64.to_ne_bytes()));
    });
}

#[test]
fn a_last_message_succeeds_though_its_receiver_exits_during_the_pause() {
    at_every_step(|world, [near, far], qps, upgrade| {
        let inbox = far.register(world, true, 8);
        far.receive(world, qps.1, 1, &[inbox.segment(0, 8)]);
        near.post(world, qps.0, Work::inline(2, Op::Send, b"farewell"));
        upgrade(world);
        assert_eq!(far.completion(world).status, Status::SUCCESS);
        // Outside a pause, an exit may overtake the answer as it may at any time.
        if world.daemons[far.daemon].upgrade.is_none() || world.upgrades.done > 0 {
            world.run_steps(100);
        }
        world.kill_client(far.id);
        let done = near.completion(world);
        assert_eq!((done.id, done.status), (2, Status::SUCCESS));
    });
}

/// Gives back the links and the memory as they were saved.
#[derive(Default)]
struct AsBefore(VecDeque<saved::Link>, VecDeque<Vec<saved::Piece>>);

impl Export<Bytes, SimLink> for AsBefore {
    fn link(&mut self, _: &SimLink) -> saved::Link {
        self.0.pop_front().unwrap()
    }

    fn memory(&mut self, _: &Bytes) -> Vec<saved::Piece> {
        self.1.pop_front().unwrap()
    }
}

/// The file is what a daemon of 0.2.0 sent to its successor, under the traffic of the whole-system
/// tests. It must never be rewritten: a later version of the state gets a file of its own.
#[test]
fn a_state_of_version_1_is_restored_whole() {
    let (introduction, state): (saved::Introduction, saved::Daemon) =
        serde_json::from_str(include_str!("../state-1.json")).unwrap();
    assert!((saved::OLDEST_VERSION..=saved::VERSION).contains(&introduction.version));
    let mut world = World::on(Medium::Soft, 1, &[Settings::default()]);
    let (now, daemon) = (world.now, &mut world.daemons[0]);
    daemon.service.restore(now, state.service.clone()).unwrap();
    let ids = |service: &saved::Service| {
        service.records.iter().map(|it| (it.id, it.state)).collect::<Vec<_>>()
    };
    assert!(
        state.service.records.len() > 5 && ids(&daemon.service.save(now)) == ids(&state.service)
    );

    for (thread, mut before) in daemon.threads.iter_mut().zip(state.workers) {
        let mut export = AsBefore::default();
        let import = |client: &saved::Client| {
            export.0.push_back(client.link.clone());
            let mut memories = Vec::new();
            for (_, region) in &client.regions.entries {
                if let saved::Store::Shared { pieces, .. } = &region.store {
                    memories.push(Bytes::new(pieces.iter().map(|piece| piece.len).sum()));
                    export.1.push_back(pieces.clone());
                }
            }
            let (principal, name) = (client.principal.clone().into(), client.name.clone());
            let identity =
                Identity { id: client.id, principal, pid: client.pid, name, ..Identity::default() };
            let link = SimLink::new(&Rc::new(RefCell::new(Channel::new(0, 1 << 20))));
            Imported { identity, link: Box::new(link), memories }
        };
        let imported = before.clients.iter().map(import).collect();
        thread.worker.restore(before.clone(), imported).unwrap();
        let mut after = thread.worker.save(&mut export);
        // A later release has more counters.
        for worker in [&mut before, &mut after] {
            let totals = worker.clients.iter_mut().map(|client| &mut client.counters);
            totals
                .chain(worker.departed.values_mut())
                .for_each(|totals| totals.retain(|_, n| *n > 0));
        }
        assert!(!before.clients.is_empty());
        assert_eq!(after, before);
    }
}
