//! Random runs, one test for each workload. `SIM_RUNS` says how many, `SIM_SEED` where to start.
//! With `SIM_KEEP_GOING=1` a failed run does not end the test.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use mpxy_sim::random::{self, Tally};
use mpxy_sim::upgrade;

type Workload = fn(&mut Rng) -> Tally;

fn number(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

/// Runs the seeds on every core, and names those that fail.
fn run_all(workload: Workload, seeds: std::ops::Range<u64>) -> Tally {
    let next = AtomicU64::new(seeds.start);
    let (keep_going, failed) = (number("SIM_KEEP_GOING") == Some(1), Mutex::new(Vec::new()));
    let work = || {
        let mut tally = Tally::default();
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= seeds.end {
                return tally;
            }
            match std::panic::catch_unwind(|| workload(&mut Rng::with_seed(seed))) {
                Ok(one) => tally += one,
                Err(_) => {
                    eprintln!("replay this with SIM_SEED={seed}");
                    failed.lock().unwrap().push(seed);
                    if !keep_going {
                        next.store(seeds.end, Ordering::Relaxed);
                    }
                }
            }
        }
    };
    let mut tally = Tally::default();
    std::thread::scope(|scope| {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        running.into_iter().for_each(|thread| tally += thread.join().unwrap());
    });
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "{} runs failed, such as SIM_SEED={}", failed.len(), failed[0]);
    tally
}

/// Runs a workload, and requires that what `counts` picks out has happened often.
fn holds(workload: Workload, counts: fn(Tally) -> Vec<u64>) {
    let first = number("SIM_SEED");
    let count = number("SIM_RUNS").unwrap_or(if first.is_some() { 1 } else { 400 });
    if count == 1 {
        let log = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
        // The first test of the process installs it.
        drop(log.with_test_writer().try_init());
    }
    let first = first.unwrap_or(0);
    let tally = run_all(workload, first..first + count);
    println!("{tally:?}");
    if count >= 100 {
        assert!(counts(tally).iter().all(|n| *n > count / 20), "the runs are too tame");
        for seed in first..first + 10 {
            let [once, again] = [(); 2].map(|()| workload(&mut Rng::with_seed(seed)));
            assert_eq!(once, again, "seed {seed} does not replay its run");
        }
    }
}

#[test]
fn mixed() {
    holds(random::mixed::run, |all| {
        vec![all.succeeded, all.failed, all.paused, all.stalls, all.soft_runs]
    });
}

/// In each of these runs a daemon lacks a resource while it connects a queue pair by number.
#[test]
fn a_queue_pair_that_cannot_be_set_up_fails() {
    for seed in [952, 6884, 49394, 73376, 106152, 111648, 116303] {
        random::mixed::run(&mut Rng::with_seed(seed));
    }
}

/// In these the fabric breaks during the handshake, and neither program posts a send.
#[test]
fn a_queue_pair_whose_fabric_breaks_in_the_handshake_fails() {
    for seed in [46465, 91624] {
        random::mixed::run(&mut Rng::with_seed(seed));
    }
}

/// In this one both ends leave, and one's DREQ overtakes what the other had posted first.
#[test]
fn a_disconnect_that_the_peers_has_overtaken_is_not_orderly() {
    random::mixed::run(&mut Rng::with_seed(50634));
}

/// In these a client stops while it copies a whole message into locked memory.
#[test]
fn a_stopped_client_keeps_no_locked_memory_from_others() {
    for seed in [9408, 16125, 19595, 21907, 43419] {
        random::progress::run(&mut Rng::with_seed(seed));
    }
}

#[test]
fn progress() {
    holds(random::progress::run, |all| vec![all.succeeded, all.stalls]);
}

#[test]
fn turns() {
    holds(random::turns::run, |all| vec![all.succeeded]);
}

#[test]
fn endings() {
    holds(random::endings::run, |all| vec![all.succeeded, all.failed]);
}

#[test]
fn lengths() {
    holds(random::lengths::run, |all| vec![all.succeeded]);
}

#[test]
fn numbers() {
    holds(random::numbers::run, |all| vec![all.succeeded, all.failed]);
}

#[test]
fn datagrams() {
    holds(random::datagrams::run, |all| vec![all.steps]);
}

#[test]
fn ids() {
    holds(random::ids::run, |all| vec![all.steps]);
}

/// The same workloads and checks, while daemons are upgraded at random moments.
mod upgrading {
    use super::*;

    macro_rules! under_upgrades {
        ($($name:ident),*) => {$(
            #[test]
            fn $name() {
                holds(|rng| upgrade::at_random(|| random::$name::run(rng)), |all| vec![all.upgrades]);
            }
        )*};
    }

    under_upgrades!(mixed, numbers, datagrams, ids);

    /// In these a direct domain has a shared queue whose receives differ, or messages that overtook
    /// the RTU of a connection that then ends in its pause.
    #[test]
    fn a_direct_domains_receives_keep_their_order_and_their_messages() {
        for seed in [
            2933, 5678, 7622, 16408, 18096, 18535, 21474, 23366, 30705, 30916, 39829, 40476, 44433,
            44818, 45361, 45481, 47326, 47729, 48555, 50824, 51838, 54596, 55775, 60575, 61068,
            64938, 68377, 74238, 75116, 76984, 77293, 78105, 79714,
        ] {
            upgrade::at_random(|| random::mixed::run(&mut Rng::with_seed(seed)));
        }
    }
}
