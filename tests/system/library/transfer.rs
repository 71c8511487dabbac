//! The `transfer` module from Rust, and against a peer that breaks its protocol. The Python
//! package's tests cover the rest of it.

use mix_client::transfer::{Block, Endpoint, Error, Memory, Peer, PeerUser, Token};
use mix_client::{Connection, Domain, Landing, MemoryKind, Work};

use super::{domain, new_service, options, patient};
use crate::harness::{Daemon, patience};

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

#[test]
fn a_message_and_a_list_exceed_the_daemons_limits() {
    let (near, far) = (Daemon::start(), Daemon::builder().set("max_message_mb", 1).start());
    let [ours, theirs] = [&near, &far].map(|daemon| Endpoint::open(&options(daemon)).unwrap());
    let listener = theirs.listen(1, &PeerUser::Same).unwrap();
    let active = ours.connect(far.listen(), 1, &PeerUser::Same, patience()).unwrap();
    active.established().wait(patience()).unwrap();
    let passive = listener.accept(patience()).unwrap();

    let data = Memory::from(pattern(3 << 20));
    let sending = active.send(b"label", data.clone()).unwrap();
    let envelope = passive.next_message(patience()).unwrap();
    assert_eq!((&envelope.label[..], envelope.len), (&b"label"[..], 3 << 20));
    let copy = Memory::shared(3 << 20).unwrap();
    passive.receive(envelope.id, copy.clone()).unwrap().wait(patience()).unwrap();
    sending.wait(patience()).unwrap();
    assert!(copy.to_vec() == data.to_vec());

    let exposure = theirs.expose(&copy, false).unwrap();
    let token = Token::from_bytes(&exposure.token().to_bytes()).unwrap();
    let blocks: Vec<_> = (0..3000).map(|n| Block { local: n, remote: 2999 - n, len: 1 }).collect();
    let reversed = Memory::from(vec![0; 3000]);
    let reading = active.read(reversed.clone(), &token, &blocks, Some(b"read")).unwrap();
    assert_eq!(passive.next_notice(patience()).unwrap(), b"read");
    reading.wait(patience()).unwrap();
    assert!(reversed.to_vec().into_iter().rev().eq(pattern(3000)));

    drop(active);
    assert_eq!(passive.next_message(patience()), Err(Error::PeerClosed));
    drop((passive, listener, exposure, sending, reading, ours, theirs));
    near.wait_for_clients(0);
    far.wait_for_clients(0);
}

/// A peer, and the three bare connections that it takes for another.
fn impostor(daemon: &Daemon) -> (Peer, [Connection; 3], Domain) {
    let (service, domain) = (new_service(), domain(daemon, Landing::Direct));
    let listener = Endpoint::open(&options(daemon)).unwrap().listen(service, &PeerUser::Same);
    let connections = [0, 1, 2].map(|index| {
        let greeting = [&b"mpxy-tr1"[..], &[7; 8], &(1u32 << 20).to_le_bytes(), &[index]].concat();
        let connection = domain.connection(&Default::default()).unwrap();
        connection.start_connect(daemon.listen(), service, &patient().private(&greeting)).unwrap();
        connection
    });
    (listener.unwrap().accept(patience()).unwrap(), connections, domain)
}

fn say(stream: &Connection, words: [u64; 3]) {
    stream.post(Work::send(words.map(u64::to_le_bytes).as_flattened()).unsignaled()).unwrap();
}

/// The next frame, which has no body.
fn hear(stream: &Connection, domain: &Domain) -> [u64; 3] {
    stream.receive(0, domain.buffer(24, MemoryKind::Shared).unwrap()).unwrap();
    let frame = stream.wait(patience()).unwrap().ok().unwrap();
    std::array::from_fn(|at| u64::from_le_bytes(frame.data().as_chunks().0[at]))
}

#[test]
fn a_peer_that_breaks_the_protocol_loses_its_connection() {
    let daemon = Daemon::start();
    for (words, complaint) in [
        ([99, 0, 0], "no known kind"),
        ([1 | u64::MAX << 32, 0, 0], "length"),
        ([3, 0, 0], "offer that was not made"),
        ([9, 0, 1], "not asked for"),
        ([1, u64::MAX, 0], "id again"),
        ([7, 1, 0], "credit that was never used"),
    ] {
        let (peer, [stream, _shared, _ordinary], _) = impostor(&daemon);
        say(&stream, words);
        let error = peer.next_message(patience()).unwrap_err();
        assert!(matches!(error, Error::Protocol(why) if why.contains(complaint)), "{error}");
    }
}

#[test]
fn a_message_that_falls_short_of_its_offer_is_not_delivered() {
    let daemon = Daemon::start();
    let (peer, [stream, shared, _ordinary], domain) = impostor(&daemon);
    say(&stream, [2, 5, 200_000]);
    let envelope = peer.next_message(patience()).unwrap();
    let receiving = peer.receive(envelope.id, Memory::shared(200_000).unwrap()).unwrap();
    shared.post(Work::send(b"too few")).unwrap();
    assert_eq!(hear(&stream, &domain), [3, 5, 1]);
    say(&stream, [9, 5, 1]);
    assert!(matches!(receiving.wait(patience()), Err(Error::Protocol(_))));
}

#[test]
fn a_whole_message_is_not_delivered_if_its_sender_gave_up() {
    let daemon = Daemon::start();
    let (peer, [stream, shared, _ordinary], domain) = impostor(&daemon);
    say(&stream, [2, 5, 200_000]);
    let envelope = peer.next_message(patience()).unwrap();
    let receiving = peer.receive(envelope.id, Memory::shared(200_000).unwrap()).unwrap();
    shared.post(Work::send(domain.buffer(200_000, MemoryKind::Shared).unwrap())).unwrap();
    assert_eq!(hear(&stream, &domain), [3, 5, 1]);
    shared.wait(patience()).unwrap().ok().unwrap();
    say(&stream, [9, 5, 0]);
    assert_eq!(receiving.wait(patience()), Err(Error::Withdrawn));
}

#[test]
fn a_send_that_is_withdrawn_half_way_says_so_after_its_data() {
    let daemon = Daemon::start();
    let (peer, [stream, shared, _ordinary], domain) = impostor(&daemon);
    let sending = peer.send(b"", Memory::shared(200_000).unwrap()).unwrap();
    assert_eq!(hear(&stream, &domain), [10, 0, 200_000]);
    // With no receive posted, the data stalls. The notice shows that `Ready` has been handled.
    say(&stream, [3, 0, 1]);
    say(&stream, [6, 0, 0]);
    peer.next_notice(patience()).unwrap();
    assert_eq!(peer.withdraw(&sending), Ok(true));
    shared.receive(0, domain.buffer(200_000, MemoryKind::Shared).unwrap()).unwrap();
    assert_eq!(hear(&stream, &domain), [9, 0, 0]);
    assert_eq!(sending.wait(patience()), Err(Error::Withdrawn));
}
