//! Counts the daemons' allocations while they carry every kind of request.

use std::process::Command;

use super::*;
use crate::harness::{Scratch, run};

const ROUND: usize = 300;
const LONG: usize = 200_000;

#[test]
fn a_daemon_in_steady_state_allocates_nothing() {
    let folder = Scratch::new();
    let (library, counter) = (folder.path("count.so"), folder.path("count"));
    let source =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/system/library/count-allocations.c");
    run(Command::new("cc")
        .args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", source, "-o"])
        .arg(&library))
    .succeeds();
    std::fs::write(&counter, [0; 8]).unwrap();
    let count = || u64::from_ne_bytes(std::fs::read(&counter).unwrap().try_into().unwrap());
    let daemons = [(); 2].map(|()| {
        let variables = [("LD_PRELOAD", library.clone()), ("ALLOCATION_COUNT", counter.clone())];
        Daemon::builder().prepare(move |command| _ = command.envs(variables.clone())).start()
    });
    assert!(count() > 0, "the counter does not count");

    for (landing, memory) in TARGETS {
        let (near, far) = (domain(&daemons[0], landing), domain(&daemons[1], landing));
        let depths = ConnectionOptions::default().depths(ROUND as u32, ROUND as u32);
        let [active, passive] = [&near, &far].map(|domain| domain.connection(&depths).unwrap());
        join(&active, &far, &passive);
        let [local, target] =
            [&near, &far].map(|domain| domain.region(LONG, memory, Access::all()).unwrap());
        let allocations_in_a_round = || {
            let before = count();
            for n in 0..ROUND {
                let (data, at) =
                    (local.slice(0..[8, 200, 5000, 8, 8, 8, LONG][n % 7]), target.remote(0));
                let work = match n % 4 {
                    0 => Work::write(data, at),
                    1 => Work::read(data, at),
                    2 => Work::fetch_add(at, 1),
                    _ => passive
                        .receive(0, target.slice(0..LONG))
                        .map(|()| Work::send(data))
                        .unwrap(),
                };
                active.post(work).unwrap();
            }
            (0..ROUND).for_each(|_| _ = active.wait(patience()).unwrap().ok().unwrap());
            (0..ROUND / 4).for_each(|_| _ = passive.wait(patience()).unwrap().ok().unwrap());
            count() - before
        };
        // Queues and staging grow in the first rounds.
        let mut rounds = Vec::new();
        while rounds.last() != Some(&0) {
            assert!(rounds.len() < 100, "{landing:?} {memory:?}: {rounds:?}");
            rounds.push(allocations_in_a_round());
        }
    }
}
