//! Every interleaving of the real ring and wake-up code, on loom's model of the memory order.
//!
//! `LOOM_MAX_PREEMPTIONS` deepens the search, as `tests/suites/loom.sh` does.

use loom::sync::atomic::Ordering::Relaxed;
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

/// Stands in for shared memory.
mod cells {
    use loom::sync::atomic::Ordering::Relaxed;
    pub use loom::sync::atomic::{AtomicU64, fence};
    pub type Cells = std::sync::Arc<[AtomicU64]>;

    pub fn store(cells: &[AtomicU64], words: &[u64]) {
        cells.iter().zip(words).for_each(|(cell, word)| cell.store(*word, Relaxed));
    }

    pub fn load(cells: &[AtomicU64], words: &mut [u64]) {
        cells.iter().zip(words).for_each(|(cell, word)| *word = cell.load(Relaxed));
    }

    pub fn new(words: usize) -> Cells {
        (0..words).map(|_| Default::default()).collect()
    }
}

#[path = "../src/ring.rs"]
#[allow(dead_code)]
mod ring;

#[path = "../src/shared_producer.rs"]
#[allow(dead_code)]
mod shared_producer;

use ring::{Consumer, Producer, Ring, SleepFlag};
use shared_producer::{Pushed, SharedProducer};

fn check(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(model);
}

/// Room for two records, so that a third wraps and waits.
fn ring() -> (Producer, Consumer) {
    let ring = Ring { slots: cells::new(4), tail: cells::new(1), head: cells::new(1) };
    (Producer::new(ring.clone()), Consumer::new(ring))
}

/// One side's flag and doorbell. Loom reports a wake-up that never comes as a deadlock.
#[derive(Clone)]
struct Sleeper(SleepFlag, Arc<(Mutex<bool>, Condvar)>);

impl Sleeper {
    fn new() -> Self {
        Self(SleepFlag(cells::new(1)), Arc::default())
    }

    fn wake(&self) -> bool {
        let claimed = self.0.claim();
        if claimed {
            *self.1.0.lock().unwrap() = true;
            self.1.1.notify_one();
        }
        claimed
    }

    fn sleep(&self) {
        let mut rung = self.1.0.lock().unwrap();
        while !std::mem::take(&mut *rung) {
            rung = self.1.1.wait(rung).unwrap();
        }
    }

    fn wait_until(&self, mut ready: impl FnMut() -> bool) {
        while !ready() {
            self.0.arm();
            if !ready() {
                self.sleep();
            }
            self.0.disarm();
        }
    }
}

#[test]
fn records_arrive_whole_and_in_order_and_neither_side_oversleeps() {
    check(|| {
        let ((mut producer, mut consumer), writer, reader) =
            (ring(), Sleeper::new(), Sleeper::new());
        let sleepers = (writer.clone(), reader.clone());
        let thread = thread::spawn(move || {
            for value in 1..=3 {
                sleepers.0.wait_until(|| producer.has_room(2).unwrap());
                assert_eq!(producer.push(&[2, value]), Ok(true));
                assert!(producer.publish());
                sleepers.1.wake();
            }
        });
        for value in 1..=3 {
            reader.wait_until(|| consumer.has_record().unwrap());
            assert_eq!(consumer.pop(&mut [0; 2]), Ok(Some(&[2, value][..])));
            if consumer.release() {
                writer.wake();
            }
        }
        thread.join().unwrap();
    });
}

/// One thread asks for its record to be shown and the other does not, so either may have to do it.
#[test]
fn records_of_two_threads_arrive_whole_and_the_last_one_out_shows_them() {
    check(|| {
        let ring = Ring { slots: cells::new(4), tail: cells::new(1), head: cells::new(1) };
        let producer = std::sync::Arc::new(SharedProducer::new(ring.clone()));
        let (mut consumer, reader) = (Consumer::new(ring), Sleeper::new());
        let threads = [(1, true), (2, false)].map(|(value, publish)| {
            let (producer, reader) = (producer.clone(), reader.clone());
            thread::spawn(move || match producer.push(&[2, value], publish).unwrap() {
                Pushed::Published => drop(reader.wake()),
                pushed => assert_eq!(pushed, Pushed::Written),
            })
        });
        let mut values = Vec::new();
        while !values.contains(&1) {
            reader.wait_until(|| consumer.has_record().unwrap());
            values.push(consumer.pop(&mut [0; 2]).unwrap().unwrap()[1]);
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(producer.push(&[1], true), Ok(Pushed::Full));
        producer.push(&[], true).unwrap();
        while consumer.has_record().unwrap() {
            values.push(consumer.pop(&mut [0; 2]).unwrap().unwrap()[1]);
        }
        values.sort_unstable();
        assert_eq!(values, [1, 2]);
    });
}

/// The daemon wakes a waiter in place of the copy thread, while that waiter gives up.
#[test]
fn a_job_is_seen_by_the_waiter_that_leaves_or_else_by_the_helper() {
    check(|| {
        let ((mut producer, mut consumer), waiter) = (ring(), Sleeper::new());
        waiter.0.arm();
        let claimed = waiter.clone();
        let daemon = thread::spawn(move || {
            producer.push(&[1]).unwrap();
            producer.publish();
            claimed.0.claim()
        });
        waiter.0.disarm();
        let seen = consumer.has_record().unwrap();
        let helper_was_passed_over = daemon.join().unwrap();
        assert!(seen || !helper_was_passed_over);
    });
}

#[test]
fn a_consumer_stays_in_bounds_while_the_producer_scribbles() {
    check(|| {
        let ring = Ring { slots: cells::new(4), tail: cells::new(1), head: cells::new(1) };
        let mut consumer = Consumer::new(ring.clone());
        let scribbler = thread::spawn(move || {
            for (first, tail) in [(2, 2), (9, 1), (1, 5)] {
                ring.slots[0].store(first, Relaxed);
                ring.tail[0].store(tail, Relaxed);
            }
        });
        if let Ok(end) = consumer.refresh()
            && let Ok(Some(record)) = consumer.pop(&mut [0; 16])
        {
            assert_eq!(record[0], record.len() as u64, "the length was read twice");
            assert!(record[0] <= end && end <= 4);
        }
        scribbler.join().unwrap();
    });
}

/// Shows that the models can fail.
#[test]
#[should_panic(expected = "a wake-up was lost")]
fn without_the_look_after_arming_a_wake_up_is_lost() {
    check(|| {
        let ((mut producer, mut consumer), reader) = (ring(), Sleeper::new());
        let sleeper = reader.clone();
        let writer = thread::spawn(move || {
            producer.push(&[1]).unwrap();
            producer.publish();
            sleeper.0.claim()
        });
        let seen = consumer.has_record().unwrap();
        reader.0.arm();
        assert!(writer.join().unwrap() || seen, "a wake-up was lost");
    });
}
