//! The ring link against a client that the test drives word by word.

use std::io::Write;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use mio::{Events, Poll, Token};
use mix_proto::ext::{MAX_NOTICE_WORDS, Notice, control, encode_request};
use mix_proto::model::*;
use mix_shm::{AttachError, Attachment, Consumer, Producer};
use proxy_core::{Incoming, Settings};

use super::*;
use crate::LinkDriver;

/// Lets a client attach, and gives its greeting to `answer` once the Hello is read.
fn meet<T>(answer: impl FnOnce(Greeting) -> T) -> (T, Result<Attachment, AttachError>) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let listener = UnixListener::bind(&path).unwrap();
    let client = std::thread::spawn(move || Attachment::open(Some(&path), Role::Rings, "test"));
    let stream = listener.accept().unwrap().0;
    let flags = stream.try_clone().unwrap();
    let mut greeting = Greeting::new(mio::net::UnixStream::from_std(stream));
    assert_eq!(greeting.read().unwrap().unwrap().name, "test");
    assert_eq!(greeting.credentials().unwrap().1, std::process::id());
    flags.set_nonblocking(true).unwrap();
    (answer(greeting), client.join().unwrap())
}

struct Pair {
    link: Box<dyn LinkDriver>,
    poll: Poll,
    client: Attachment,
    submissions: Producer,
    notices: Consumer,
}

/// A send of nothing with this id.
fn send(id: u64) -> [u64; 4] {
    [0x0001_0004, id, 0, 0]
}

const DONE: Completion = Completion {
    id: 0,
    value: 0,
    qp: 1,
    len: 0,
    opcode: Opcode::Send,
    status: Status::SUCCESS,
    flags: mix_proto::model::CompletionFlags::empty(),
};

impl Pair {
    fn new() -> Self {
        let (channel, client) = meet(|greeting| {
            greeting
                .welcome(&Settings::default(), &Leftovers::default(), &Default::default())
                .unwrap()
        });
        let (mut link, poll, client) = (ring_link(channel), Poll::new().unwrap(), client.unwrap());
        link.register(poll.registry(), Token(0)).unwrap();
        let submissions = Producer::new(client.area.ring(control::SUBMISSIONS));
        Self {
            link,
            poll,
            submissions,
            notices: Consumer::new(client.area.ring(control::NOTICES)),
            client,
        }
    }

    /// Hands the link its events, of which there must be one.
    fn wake(&mut self) {
        let mut events = Events::with_capacity(4);
        self.poll.poll(&mut events, Some(Duration::from_secs(60))).unwrap();
        assert!(!events.is_empty(), "the daemon was not woken");
        events.iter().for_each(|event| self.link.ready(event.token().0, event));
        self.link.resume();
    }

    fn submit(&mut self, words: &[u64]) {
        assert_eq!(self.submissions.push(words), Ok(true));
        self.submissions.publish();
    }

    fn notices(&mut self) -> Vec<Notice<'static>> {
        let (mut record, mut notices) = ([0; MAX_NOTICE_WORDS], Vec::new());
        self.notices.refresh().unwrap();
        while let Some(record) = self.notices.pop(&mut record).unwrap() {
            notices.push(Notice::decode(record.to_vec().leak()).unwrap());
        }
        notices
    }

    #[track_caller]
    fn assert_dropped(&mut self, why: &str) {
        let next = self.link.next();
        assert!(
            matches!(&next, Some(Incoming::Closed(Some(text))) if text.contains(why)),
            "{next:?}"
        );
    }

    /// A second end of a ring starts from 0, so it can publish any index.
    fn set_tail(&self, words: usize) {
        let mut rogue = Producer::new(self.client.area.ring(control::SUBMISSIONS));
        rogue.push(&vec![0; words]).unwrap();
        rogue.publish();
    }
}

#[test]
fn a_refusal_reaches_the_client_in_words() {
    let ((), client) = meet(|greeting| greeting.refuse(&Error::new(ErrorCode::Limit, "too many")));
    let Err(AttachError::Refused(error)) = client else { panic!("{client:?}") };
    assert!(error.code == ErrorCode::Limit && error.message.ends_with("too many"), "{error:?}");
}

#[test]
fn a_hello_may_come_in_pieces_and_garbage_is_no_hello() {
    let hello = Hello { version: 9, role: Role::Admin, name: "x".into() };
    for (bytes, good) in [(hello.to_bytes(), true), ([b'x'; Hello::LEN], false)] {
        let (ours, mut theirs) = mio::net::UnixStream::pair().unwrap();
        let mut greeting = Greeting::new(ours);
        for byte in bytes {
            assert_eq!(greeting.read().unwrap(), None);
            theirs.write_all(&[byte]).unwrap();
        }
        assert_eq!(greeting.read().ok(), good.then(|| Some(hello.clone())));
    }
}

#[test]
fn work_comes_before_a_later_request_and_requests_come_one_at_a_time() {
    let mut pair = Pair::new();
    pair.submit(&send(1));
    let query = encode_request(&Request::Query).unwrap();
    pair.client.op.write_all(&[&query[..], &[5, 200, 1, 0, 0, 0, 0, 0], &query].concat()).unwrap();
    pair.wake();
    assert!(matches!(pair.link.next(), Some(Incoming::Post(Post { id: 1, .. }))));
    assert!(matches!(pair.link.next(), Some(Incoming::Request(Request::Query))));
    pair.submit(&send(2));
    assert!(matches!(pair.link.next(), Some(Incoming::Post(Post { id: 2, .. }))));
    assert!(pair.link.next().is_none());
    pair.link.reply(Ok(Reply::Done));
    // The link itself refuses the request from the future, and goes on.
    assert!(pair.link.next().is_none() && !pair.link.rest());
    assert!(matches!(pair.link.next(), Some(Incoming::Request(Request::Query))));
    let notices = pair.notices();
    let [Notice::Reply(Ok(_)), Notice::Reply(Err(refusal))] = &notices[..] else {
        panic!("{notices:?}")
    };
    assert_eq!(refusal.code, ErrorCode::Unsupported);
}

#[test]
fn a_client_that_stops_reading_is_congested_and_loses_nothing() {
    let mut pair = Pair::new();
    let mut sent = 0;
    while !pair.link.congested() {
        pair.link.complete(&Completion { id: sent, ..DONE });
        // An odd length makes records run over the ends of the ring and of the backlog.
        (sent % 100 == 0)
            .then(|| pair.link.event(Event::Closing(Error::new(ErrorCode::Busy, "0123456789"))));
        sent += 1;
    }
    assert!(pair.link.next().is_none() && pair.link.backlog() >= 1 << 20);
    let mut seen = 0;
    while seen < sent {
        assert!(pair.link.rest());
        for notice in pair.notices() {
            if let Notice::Completion(done) = notice {
                assert_eq!(done.id, seen);
                seen += 1;
            }
        }
        if pair.notices.release() {
            pair.client.engine.wake_daemon();
            pair.wake();
        }
    }
    assert!(!pair.link.congested() && pair.link.backlog() == 0);
}

#[test]
fn a_client_that_scribbles_is_dropped_with_the_reason() {
    for (words, why) in [
        (&[0][..], "impossible length"),
        (&[0x0001_0005, 0, 0, 0], "impossible length"),
        (&[0x0001_2040; 0x2040], "impossible length"),
        (&[0x0001_0002, 0], "too short"),
        (&[0x0063_0004, 0, 0, 0], "no known type"),
        (&[0x8001_0004, 0, 0, 0], "unknown flags"),
        (&[0x0801_0006, 0, 0, 0, 9, 0], "inline length"),
        (&[0x0007_0024; 0x24], "segments"),
    ] {
        let mut pair = Pair::new();
        pair.submit(words);
        pair.assert_dropped(why);
    }

    let mut pair = Pair::new();
    pair.submit(&send(1));
    assert!(matches!(pair.link.next(), Some(Incoming::Post(_))));
    pair.set_tail(3);
    pair.assert_dropped("tail is out of range");

    let mut pair = Pair::new();
    pair.client.op.write_all(&[5, 64, 1, 0, 0xff, 0xff, 0xff, 0xff]).unwrap();
    pair.wake();
    pair.assert_dropped("too long");
}

#[test]
fn copies_end_once_each_whatever_the_client_answers() {
    let mut pair = Pair::new();
    let job = CopyJob { kind: CopyKind::Fetch, window: 1, staging: 0, len: 1 };
    (0..1000).for_each(|token| pair.link.copy(token, &job));
    // No window is at that address.
    for token in 0..600 {
        pair.link.flush();
        pair.client.engine.catch_up();
        assert_eq!(pair.link.copied(), Some((token, Err(libc::ENXIO))));
    }
    pair.client.engine.stop();
    pair.wake();
    assert!(std::iter::from_fn(|| pair.link.copied()).map(|(token, _)| token).eq(600..1000));
    assert!(pair.link.hung_up() && matches!(pair.link.next(), Some(Incoming::Closed(None))));

    let mut pair = Pair::new();
    pair.link.copy(7, &job);
    pair.link.flush();
    let mut results = Producer::new(pair.client.area.ring(control::RESULTS));
    results.push(&[0x0063_0001]).unwrap();
    results.publish();
    assert_eq!(pair.link.copied(), Some((7, Err(libc::EPROTO))));
    pair.assert_dropped("result");
}

#[test]
fn a_job_waits_for_an_earlier_delivery_that_has_no_room_yet() {
    let mut pair = Pair::new();
    let mut jobs = Consumer::new(pair.client.area.ring(control::JOBS));
    let mut results = Producer::new(pair.client.area.ring(control::RESULTS));
    let mut next_job = || {
        jobs.refresh().unwrap();
        jobs.pop(&mut [0; 32]).unwrap().and_then(mix_proto::ext::decode_job)
    };
    let (mut delivered, memory) = (0, pair.link.staging().clone());
    while pair.link.can_deliver() {
        pair.link.deliver(&Completion { len: 4000, ..DONE }, 1 << 40, (&memory, 0));
        delivered += 1;
    }
    let job = CopyJob { kind: CopyKind::Place, window: 1 << 40, staging: 0, len: 8 };
    pair.link.copy(7, &job);
    pair.link.flush();
    assert_eq!(next_job().map(|prompt| prompt.window), Some(0));
    assert_eq!(next_job(), None);

    assert_eq!(pair.notices().len(), delivered - 1);
    pair.notices.release();
    results.push(&[mix_proto::ext::encode_result(Err(libc::ENXIO))]).unwrap();
    results.publish();
    assert_eq!(pair.link.copied(), None);
    pair.link.flush();
    assert_eq!((pair.notices().len(), next_job()), (1, Some(job)));
}
