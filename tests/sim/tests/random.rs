//! Random runs. `SIM_RUNS` says how many, `SIM_SEED` where to start.

use std::sync::atomic::{AtomicU64, Ordering};

use mpxy_sim::random::{Tally, run};

fn number(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

#[test]
fn every_promise_holds() {
    let first = number("SIM_SEED");
    let count = number("SIM_RUNS").unwrap_or(if first.is_some() { 1 } else { 400 });
    if count == 1 {
        tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_test_writer().init();
    }
    let (next, end) = (AtomicU64::new(first.unwrap_or(0)), first.unwrap_or(0) + count);
    let work = || {
        let mut tally = Tally::default();
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| *seed < end)
        {
            tally += std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| {
                next.store(end, Ordering::Relaxed);
                panic!("replay this with SIM_SEED={seed}")
            });
        }
        tally
    };
    let mut tally = Tally::default();
    std::thread::scope(|scope| {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        running.into_iter().for_each(|thread| tally += thread.join().expect("a run failed"));
    });
    println!("{count} runs: {tally:?}");
    let Tally { succeeded, failed, paused, stalls, .. } = tally;
    assert!(
        count < 100 || [succeeded, failed, paused, stalls].iter().all(|n| *n > count / 20),
        "the runs are too tame"
    );
}

#[test]
fn a_seed_replays_its_run() {
    for seed in 0..10 {
        assert_eq!(run(seed), run(seed));
    }
}
