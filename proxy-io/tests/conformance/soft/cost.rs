//! What traffic costs, counted in packets and allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::{Duration, Instant};

use mix_proto::model::{Atomic, Op};
use proxy_core::fabric::{Event, Payload, Receives, Work};

use super::{BOTH, alone, settled};
use proxy_io::fabric::conformance::rig::{A, B, Rig};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    static HELD: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HELD.set(HELD.get() + layout.size() as isize);
        // SAFETY: as the caller vouches.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: as the caller vouches.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Sets the fabrics' clocks ahead, so that no time seems to pass for them.
fn freeze(rig: &mut Rig) -> Instant {
    let later = Instant::now() + Duration::from_secs(3600);
    rig.sides.iter_mut().for_each(|side| _ = side.fabric.tick(later));
    later
}

#[test]
fn in_a_ping_pong_the_acknowledgement_rides_on_the_reply() {
    for subject in BOTH {
        let mut rig = Rig::new(subject);
        let (a, b) = settled(&mut rig);
        let now = freeze(&mut rig);
        // Sends a message, and says whether it completed before any reply.
        let pass = |rig: &mut Rig, from: usize| {
            let (to, qps) = (1 - from, [a, b]);
            rig.sides[to].fabric.post_receive(qps[to], 0, &[]);
            rig.sides[to].fabric.post_receive(qps[to], 0, &[]);
            rig.sides[from].post(qps[from], Op::Send, Payload::Inline(&[]));
            rig.until(|rig| {
                rig.sides[to].events.pop_front().filter(|e| matches!(e, Event::Received { .. }))
            });
            rig.idle(Duration::from_millis(2));
            rig.sides[from].events.pop_front().is_some()
        };
        let bare: Vec<_> = (0..16).map(|turn| pass(&mut rig, turn % 2)).collect();
        assert_eq!(bare[8..], [false; 8]);

        assert!(!pass(&mut rig, A));
        rig.b().fabric.rest();
        alone(&mut rig, A, |rig| !rig.a().events.is_empty());
        rig.expect_done(A, 1);

        assert!(!pass(&mut rig, B));
        rig.a().fabric.tick(now + Duration::from_millis(1));
        rig.expect_done(B, 1);
    }
}

#[test]
fn in_steady_state_nothing_is_allocated() {
    for subject in BOTH {
        let mut rig = Rig::new(subject);
        let (a, b) = settled(&mut rig);
        let (near, far) = (rig.a().area(1 << 20), rig.b().area(1 << 20));
        freeze(&mut rig);
        let (mut events, mut ready) = (Vec::with_capacity(64), mio::Events::with_capacity(8));
        let mut round = |rig: &mut Rig| {
            let before = ALLOCATIONS.get();
            let atomic = Op::Atomic(far.at(0), Atomic::FetchAdd(1));
            let mut left = 0;
            for len in [8, 4096, 200_000] {
                let sges = [near.sge(0, len)];
                for op in [Op::Send, Op::Write(far.at(0)), Op::Read(far.at(0)), atomic] {
                    let inline = Payload::Inline(&[]);
                    let payload = if op == atomic { inline } else { Payload::Sges(&sges) };
                    rig.a().fabric.post(a, &Work { op, payload, solicited: false, lazy: false });
                    left += 1;
                }
                rig.b().fabric.post_receive(b, 0, &[far.sge(0, len)]);
            }
            while left > 0 {
                for side in &mut rig.sides {
                    side.poll.poll(&mut ready, Some(Duration::ZERO)).unwrap();
                    ready.iter().for_each(|event| side.fabric.ready(event));
                    side.fabric.poll(&mut events);
                    side.fabric.flush();
                }
                for event in events.drain(..) {
                    left -= match event {
                        Event::Done { count, .. } => count,
                        Event::AtomicDone { .. } => 1,
                        Event::Received { .. } => 0,
                        other => panic!("{other:?}"),
                    };
                }
            }
            ALLOCATIONS.get() - before
        };
        // Buffers grow until they have met the largest batch.
        let mut clean = 0;
        for _ in 0..2000 {
            clean = if round(&mut rig) == 0 { clean + 1 } else { 0 };
            if clean == 100 {
                break;
            }
        }
        assert_eq!(clean, 100);
    }
}

#[test]
fn an_idle_queue_pair_keeps_little_memory_and_no_timer() {
    const PAIRS: u32 = 64;
    for subject in BOTH {
        let mut rig = Rig::new(subject);
        let (near, far) = (rig.a().area(1 << 16), rig.b().area(1 << 16));
        let before = HELD.get();
        for token in 0..PAIRS {
            let (a, _) = rig.connect_with(token.into(), Receives::Own(64));
            for _ in 0..32 {
                rig.a().post(a, Op::Write(far.at(0)), Payload::Sges(&[near.sge(0, 1000)]));
            }
            rig.expect_done(A, 32);
        }
        let mut now = Instant::now();
        rig.until(|rig| {
            now += Duration::from_secs(1);
            rig.sides.iter_mut().all(|side| side.fabric.tick(now).is_none()).then_some(())
        });
        let each = (HELD.get() - before) as u32 / (2 * PAIRS);
        assert!(each < 6 << 10, "{each} bytes");
    }
}
