//! Someone on the path of a keyed stream between two hosts, who changes or replaces any message of
//! its handshake and any of its records. Nothing may panic, no stream may open unencrypted or for
//! another request, and only a prefix of what was sent may come out.
#![no_main]

use mpxy_fuzz::steps;
use proxy_io::Mem;
use proxy_io::fabric::tcp::handshake::{Ends, Initiator, Request, Responder, check_start};
use proxy_io::fabric::tcp::records::Records;
use proxy_io::gateway::{KeySet, Keys};
use soft_proto::Span;
use zerocopy::IntoBytes;

const NOTHING: Option<Span<'_, Mem>> = None;
const MESSAGES: [&[u8]; 3] = [b"first", &[7; 3000], b"last"];

/// A key for each digit.
fn keys(digits: &str) -> Keys {
    let lines: Vec<_> = digits.chars().map(|digit| digit.to_string().repeat(64)).collect();
    Keys::parse(&lines.join("\n")).unwrap()
}

/// Applies the steps whose kind names `stage` in its low two bits. A step's first two bytes say
/// where, and its next bit whether the rest is written there or flips the bits there.
fn damage(input: &[u8], stage: u8, message: &mut [u8]) {
    for (kind, bytes) in steps(input).filter(|(kind, _)| kind % 4 == stage) {
        let Some((at, bytes)) = bytes.split_first_chunk() else { continue };
        let at = usize::from(u16::from_le_bytes(*at)) % message.len();
        for (byte, change) in message[at..].iter_mut().zip(bytes) {
            *byte = if kind & 4 == 0 { *byte ^ change } else { *change };
        }
    }
    let _ = check_start(&message[..input.len() % message.len()]);
}

/// Returns whether everything came through.
fn run(input: &[u8]) -> Option<bool> {
    let mut listener = KeySet::from(keys("ab"));
    listener.tenants.insert("red".into(), keys("cd"));
    let request = Request { from: 1, to: 2, tenant: "red".into() };
    let ends = Ends { dialer: ([10, 0, 0, 1], 1).into(), listener: ([10, 0, 0, 2], 2).into() };

    let (initiator, mut opening) = Initiator::new(&keys("ed"), true, &request, ends);
    damage(input, 0, opening.as_mut_bytes());
    let (mut reply, responder) = Responder::new(&listener, true, &opening, ends);
    damage(input, 1, reply.as_mut_bytes());
    let dialed = initiator.finish(&reply).ok();
    let mut confirmation = dialed.as_ref().map(|dialed| dialed.0).unwrap_or_default();
    damage(input, 2, &mut confirmation);
    let accepted = responder.and_then(|responder| responder.finish(&confirmation)).ok();
    assert!(dialed.is_some() || accepted.is_none(), "the listener took a forged confirmation");
    let mut near = Records::new(dialed?.1.expect("the dialer was downgraded"));
    let (granted, far) = accepted?;
    assert_eq!(granted, request);
    let mut far = Records::new(far.expect("the listener was downgraded"));

    let mut wire = Vec::new();
    for message in MESSAGES {
        assert_eq!(near.send(&mut wire, message, NOTHING).unwrap(), message.len());
    }
    near.flush(&mut wire).unwrap();
    damage(input, 3, &mut wire);
    let (mut wire, mut plain, mut scratch) = (&wire[..], Vec::new(), [0; 700]);
    while let Ok((len @ 1.., _)) = far.receive(&mut wire, NOTHING, &mut scratch) {
        plain.extend_from_slice(&scratch[..len]);
    }
    assert!(MESSAGES.concat().starts_with(&plain), "bytes came out that did not go in");
    Some(plain == MESSAGES.concat())
}

libfuzzer_sys::fuzz_target!(
    init: assert_eq!(run(&[]), Some(true), "it fails undamaged"),
    |input: &[u8]| {
        run(input);
    }
);
