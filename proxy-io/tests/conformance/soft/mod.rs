//! What the software fabric promises beyond the common cases.

mod cost;
mod encryption;
mod loans;
mod strangers;

use std::time::Duration;

use mix_proto::model::Op;
use proxy_core::fabric::{Payload, QpId};

use proxy_io::fabric::conformance::rig::{A, Rig, Subject};

const TCP: Subject = Subject { open: &proxy_io::fabric::tcp::open, one_daemon: false };
const BOTH: [Subject; 2] = [TCP, Subject { one_daemon: true, ..TCP }];

/// A connection whose stream is open, and on which nothing is under way.
fn settled(rig: &mut Rig) -> (QpId, QpId) {
    let (a, b) = rig.connect();
    rig.a().post(a, Op::Write(Default::default()), Payload::Inline(&[]));
    rig.expect_done(A, 1);
    (a, b)
}

/// Runs one side alone, as if the other's daemon were stopped, until `done` says so.
#[track_caller]
fn alone(rig: &mut Rig, side: usize, mut done: impl FnMut(&mut Rig) -> bool) {
    let deadline = std::time::Instant::now() + proxy_io::fabric::conformance::rig::PATIENCE;
    while !done(rig) {
        assert!(std::time::Instant::now() < deadline, "waited in vain");
        rig.sides[side].step(Duration::from_millis(1));
    }
}

/// The same for a time.
fn alone_for(rig: &mut Rig, side: usize, time: Duration) {
    let end = std::time::Instant::now() + time;
    alone(rig, side, |_| std::time::Instant::now() > end);
}
