//! Someone on the path of the datagram channel between two daemons, who changes, cuts, repeats or
//! reflects any frame. Nothing may panic, and only what was sent may come out, once and for its
//! own tenant.
#![no_main]

use std::time::Instant;

use mcm_proto::{Extension, Tenant};
use mpxy_fuzz::steps;
use proxy_io::gateway::{Carrier, Channels, KeySet, Keyring, Keys, Received};

const MESSAGE: [u8; 500] = [7; 500];

/// A daemon whose tenant `red` has a key for each digit.
fn daemon(digits: &str) -> Channels<usize> {
    let keys = |digits: &str| {
        let lines: Vec<_> = digits.chars().map(|digit| digit.to_string().repeat(64)).collect();
        Keys::parse(&lines.join("\n")).unwrap()
    };
    let keys = KeySet { daemon: keys("a"), tenants: [("red".into(), keys(digits))].into() };
    Channels::new(Keyring::new(keys), Carrier::Tcp, true)
}

/// What is delivered for the frame with this number: copies that the steps for it have damaged,
/// then the frame itself. A step's first byte says where, and the rest flips the bits there.
fn versions(input: &[u8], number: usize, frame: Vec<u8>) -> Vec<Vec<u8>> {
    let steps = steps(input).filter(|(kind, _)| usize::from(kind % 8) == number);
    let damaged = steps.filter_map(|(kind, bytes)| {
        let ((&at, bytes), mut copy) = (bytes.split_first()?, frame.clone());
        let at = usize::from(at) % copy.len();
        if kind & 8 != 0 {
            copy.splice(at.., bytes.iter().copied());
        } else {
            copy[at..].iter_mut().zip(bytes).for_each(|(byte, change)| *byte ^= change);
        }
        Some(copy)
    });
    damaged.chain([frame.clone()]).collect()
}

/// Returns how often the message came through.
fn run(input: &[u8]) -> usize {
    let (mut daemons, now) = ([daemon("bc"), daemon("cd")], Instant::now());
    let red = Tenant::new("red").unwrap();
    let mut wire = vec![(1, daemons[0].dial(now, 1, red).hello.unwrap())];
    let (mut sent, mut arrived) = (false, 0);
    for number in 0..64 {
        let Some((to, frame)) = wire.get(number).cloned() else { break };
        for frame in versions(input, number, frame) {
            let reflected = daemons[1 - to].receive(now, 2, &frame);
            assert!(!matches!(reflected, Received::Message(..)), "a stranger's frame was taken");
            match daemons[to].receive(now, 1 - to, &frame) {
                Received::Answer(answer)
                | Received::Stale(Some(answer))
                | Received::Refusing(_, Some(answer)) => {
                    assert!(answer.len() <= frame.len(), "an answer is longer than its cause");
                    wire.push((1 - to, answer));
                }
                Received::Message(tenant, message) => {
                    assert_eq!((to, tenant, &message[..]), (1, red, &MESSAGE[..]));
                    arrived += 1;
                }
                _ => {}
            }
        }
        if !sent && let Some(frames) = daemons[0].seal(now, 1, red, &MESSAGE, 256) {
            sent = true;
            wire.extend(frames.into_iter().map(|frame| (1, frame)));
        }
    }
    arrived
}

libfuzzer_sys::fuzz_target!(
    init: assert_eq!(run(&[]), 1, "it fails undamaged"),
    |input: &[u8]| {
        assert!(run(input) <= 1, "a message came twice");
        let _ = Extension::decode(input);
    }
);
