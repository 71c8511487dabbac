//! Two daemons' channels, with the test on the path between them.

use proptest::prelude::*;

use super::*;
use crate::gateway::keys::{Keys, Origin};

const SECRET: &[u8] = b"a client's private data";
const A: u8 = 1;
const B: u8 = 2;

fn keys(digits: &str) -> Keys {
    Keys::parse(&digits.chars().map(|d| d.to_string().repeat(64) + "\n").collect::<String>())
        .unwrap()
}

fn tenant(name: &str) -> Tenant {
    Tenant::new(name).unwrap()
}

fn daemon(digits: &str) -> Channels<u8> {
    Channels::new(Keyring::new(keys(digits)), Carrier::Tcp, true)
}

fn with_red(digits: &str, red: &str) -> Channels<u8> {
    let set = KeySet { daemon: keys(digits), tenants: [("red".into(), keys(red))].into() };
    Channels::new(Keyring::new(set), Carrier::Tcp, true)
}

/// Has `a` open a channel to `b`. The error is what each of them concludes.
fn connect(
    a: &mut Channels<u8>,
    b: &mut Channels<u8>,
    name: &str,
    now: Instant,
) -> Result<(), [Mismatch; 2]> {
    let hello = a.dial(now, B, tenant(name)).hello.unwrap();
    let (answer, theirs) = match b.receive(now, A, &hello) {
        Received::Answer(answer) => (answer, None),
        Received::Refusing(why, Some(answer)) => (answer, Some(why)),
        other => panic!("{other:?}"),
    };
    assert!(answer.len() <= hello.len());
    match a.receive(now, B, &answer) {
        Received::Changed(_) => Ok(()),
        Received::Refused(_, ours) => Err([ours, theirs.unwrap()]),
        other => panic!("{other:?}"),
    }
}

fn pair(now: Instant) -> (Channels<u8>, Channels<u8>) {
    let (mut a, mut b) = (daemon("a"), daemon("a"));
    connect(&mut a, &mut b, "", now).unwrap();
    (a, b)
}

fn sealed(from: &mut Channels<u8>, to: u8, now: Instant) -> Option<Vec<u8>> {
    from.seal(now, to, tenant(""), SECRET, 1000)?.pop()
}

fn message() -> Received {
    Received::Message(tenant(""), SECRET.into())
}

#[test]
fn a_message_is_hidden_and_the_responder_speaks_only_after_the_initiator() {
    let now = Instant::now();
    let (mut a, mut b) = pair(now);
    assert_eq!(sealed(&mut b, A, now), None);
    let frame = sealed(&mut a, B, now).unwrap();
    assert!(!frame.windows(7).any(|part| part == b"private"));
    assert_eq!(b.receive(now, A, &frame), message());
    assert_eq!(a.receive(now, B, &sealed(&mut b, A, now).unwrap()), message());
}

#[test]
fn no_altered_cut_replayed_reflected_or_diverted_frame_is_taken() {
    let now = Instant::now();
    let (mut a, mut b) = pair(now);
    let frame = sealed(&mut a, B, now).unwrap();
    let taken = |received| matches!(received, Received::Message(..));
    for index in 0..frame.len() {
        assert!(!taken(b.receive(now, A, &frame[..index])));
        for bit in 0..8 {
            let mut altered = frame.clone();
            altered[index] ^= 1 << bit;
            assert!(!taken(b.receive(now, A, &altered)));
        }
    }
    assert!(!taken(a.receive(now, B, &frame)) && !taken(b.receive(now, 3, &frame)));
    assert_eq!(b.receive(now, A, &frame), message());
    assert_eq!(b.receive(now, A, &frame), Received::Stale(None));
}

#[test]
fn a_recorded_exchange_is_of_no_use_against_a_restarted_daemon() {
    let (mut a, mut b, now) = (daemon("a"), daemon("a"), Instant::now());
    let hello = a.dial(now, B, tenant("")).hello.unwrap();
    let Received::Answer(welcome) = b.receive(now, A, &hello) else { panic!() };
    assert_eq!(b.receive(now, A, &hello), Received::Answer(welcome.clone()));
    a.receive(now, B, &welcome);
    let frame = sealed(&mut a, B, now).unwrap();

    let mut restarted = daemon("a");
    assert!(matches!(restarted.receive(now, A, &hello), Received::Answer(_)));
    let Received::Stale(Some(reset)) = restarted.receive(now, A, &frame) else { panic!() };
    assert_eq!(sealed(&mut restarted, A, now), None);
    // The true sender, told so, starts again.
    assert_eq!(a.receive(now, B, &reset), Received::Reset(tenant("")));
    assert_eq!(sealed(&mut a, B, now), None);
    connect(&mut a, &mut restarted, "", now).unwrap();
    assert_eq!(restarted.receive(now, A, &sealed(&mut a, B, now).unwrap()), message());
}

#[test]
fn nobody_on_the_path_can_change_a_handshake() {
    let (mut a, mut b, now) = (daemon("a"), daemon("a"), Instant::now());
    let hello = a.dial(now, B, tenant("")).hello.unwrap();
    for (index, bit) in (0..hello.len()).flat_map(|index| [(index, 1), (index, 4)]) {
        let mut altered = hello.clone();
        altered[index] ^= bit;
        assert!(!matches!(b.receive(now, A, &altered), Received::Answer(_)), "byte {index}");
    }
    let Received::Answer(welcome) = b.receive(now, A, &hello) else { panic!() };
    for index in Header::LEN..welcome.len() {
        let mut altered = welcome.clone();
        altered[index] ^= 1;
        assert_eq!(a.receive(now, B, &altered), Received::Stale(None));
    }
    assert_eq!(a.receive(now, 3, &welcome), Received::Stale(None));
    assert_eq!(a.receive(now, B, &welcome), Received::Changed(tenant("")));
    assert_eq!(b.receive(now, A, &sealed(&mut a, B, now).unwrap()), message());
}

#[test]
fn any_common_key_is_enough_and_both_sides_name_each_mismatch() {
    let now = Instant::now();
    let try_with = |mut a, mut b| connect(&mut a, &mut b, "", now);
    for (ours, theirs) in [("a", "ba"), ("ba", "a"), ("ab", "bc")] {
        assert_eq!(try_with(daemon(ours), daemon(theirs)), Ok(()));
    }
    let key = |ours, theirs| Mismatch::Key { ours, theirs };
    assert_eq!(try_with(daemon("ab"), daemon("cd")), Err([key(Origin::File, Origin::File); 2]));
    let open = Channels::new(Keyring::default(), Carrier::Tcp, true);
    assert_eq!(
        try_with(daemon("a"), open),
        Err([key(Origin::File, Origin::Open), key(Origin::Open, Origin::File)])
    );
    let set_up = |carrier, encrypts| Channels::new(Keyring::new(keys("a")), carrier, encrypts);
    assert_eq!(
        try_with(daemon("a"), set_up(Carrier::Tcp, false)),
        Err([true, false].map(|ours| Mismatch::Encryption { ours }))
    );
    assert_eq!(try_with(set_up(Carrier::Verbs, true), set_up(Carrier::Verbs, false)), Ok(()));
    let verdict = try_with(daemon("a"), set_up(Carrier::Verbs, true));
    assert!(matches!(verdict, Err([Mismatch::Fabric { .. }, Mismatch::Fabric { .. }])));

    let mut later = daemon("a").dial(now, B, tenant("")).hello.unwrap();
    later[4] = 3;
    let verdict = daemon("a").receive(now, A, &later);
    assert!(matches!(verdict, Received::Refusing(Mismatch::Version { theirs: 3 }, Some(_))));
}

#[test]
fn a_tenants_key_opens_that_tenant_and_no_other() {
    let now = Instant::now();
    let opens = |mut a, name| connect(&mut a, &mut with_red("a", "b"), name, now).is_ok();
    assert!(opens(with_red("c", "b"), "red") && !opens(with_red("c", "b"), ""));
    assert!(opens(daemon("a"), "") && opens(daemon("a"), "blue") && !opens(daemon("a"), "red"));
    assert!(!opens(daemon("b"), "") && !opens(daemon("b"), "blue"));
}

#[test]
fn a_reload_ends_the_sessions_of_a_key_that_is_gone_and_no_others() {
    let now = Instant::now();
    let (mut a, mut b) = pair(now);
    b.keyring.replace(keys("ba").into());
    assert_eq!(b.receive(now, A, &sealed(&mut a, B, now).unwrap()), message());
    b.keyring.replace(keys("b").into());
    assert!(matches!(b.receive(now, A, &sealed(&mut a, B, now).unwrap()), Received::Stale(_)));
    assert_eq!(sealed(&mut b, A, now), None);
}

#[test]
fn a_sessions_keys_last_three_minutes() {
    let now = Instant::now();
    let (mut a, mut b) = pair(now);
    let frame = sealed(&mut a, B, now).unwrap();
    assert_eq!(sealed(&mut a, B, now + SEND_FOR), None);
    assert_eq!(b.expire(now), Some(now + KEEP_FOR));
    assert_eq!(b.expire(now + KEEP_FOR), None);
    assert!(b.sessions.by_number.is_empty() && b.sessions.by_ephemeral.is_empty());
    assert!(matches!(b.receive(now, A, &frame), Received::Stale(Some(_))));
}

#[test]
fn a_long_message_arrives_whole_or_not_at_all() {
    let now = Instant::now();
    let (mut a, mut b) = pair(now);
    let long: Vec<u8> = (0..=255).cycle().take(700).collect();
    let mut deliver = |order: &[usize]| {
        let frames = a.seal(now, B, tenant(""), &long, 256).unwrap();
        assert!(frames.len() == 4 && frames.iter().all(|frame| frame.len() <= 256));
        order
            .iter()
            .map(|index| b.receive(now, A, &frames[*index]))
            .find(|got| *got != Received::Nothing)
    };
    for order in [&[0, 1, 3][..], &[0, 1], &[2, 3], &[1, 0, 2, 3]] {
        assert_eq!(deliver(order), None);
    }
    assert_eq!(deliver(&[0, 1, 2, 3]), Some(Received::Message(tenant(""), long.clone())));
}

#[test]
fn strangers_get_a_thousand_short_answers_a_second_and_crowd_nobody_out() {
    let (mut b, now) = (daemon("a"), Instant::now());
    let hello = daemon("b").dial(now, B, tenant("")).hello.unwrap();
    let answered = |_: &u32| matches!(b.receive(now, 3, &hello), Received::Refusing(_, Some(_)));
    assert_eq!((0..3000).filter(answered).count(), 1000);
    assert!(b.sessions.by_number.is_empty());
    assert_eq!(connect(&mut daemon("a"), &mut b, "", now), Ok(()));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn without_the_key_nothing_gets_in(body in proptest::collection::vec(any::<u8>(), 0..200), kind in 0..8u8) {
        let now = Instant::now();
        let (mut a, mut b) = pair(now);
        let mut frame = [&sealed(&mut a, B, now).unwrap()[..Header::LEN], &body].concat();
        frame[5] = kind;
        prop_assert!(!matches!(b.receive(now, A, &frame), Received::Message(..) | Received::Answer(_)));
    }
}
