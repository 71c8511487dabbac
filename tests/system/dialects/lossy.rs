//! A thousand connections between two hosts that lose a fifth of their datagrams.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mix_client::{
    ConnectOptions, Connection, ConnectionOptions, Dialect, Domain, ErrorKind, Event,
    ListenOptions, Listener, MemoryKind, Queue, Work,
};

use super::Host;
use crate::harness::{Daemon, Netns, patience, pattern};

const CONNECTIONS: usize = 1000;
const MESSAGE: usize = 200;
const SERVICE: u16 = 9;

fn host(netns: &Netns) -> Host {
    netns.drop_input("meta l4proto udp numgen random mod 5 == 0");
    let timers = [("mcm_req", 50), ("mcm_rep", 10), ("ucm_req", 50), ("ucm_rep", 20)];
    Host::with(timers.into_iter().fold(Daemon::builder().on(netns), |builder, (key, millis)| {
        builder.set(&format!("{key}_timeout_ms"), millis)
    }))
}

fn connection(domain: &Domain, queue: &Queue) -> Connection {
    domain.connection(&ConnectionOptions::default().depths(2, 2).queue(queue)).unwrap()
}

/// Accepts with the caller's own private data, and sends each caller the message of its number.
fn serve(domain: &Domain, listener: &Listener, done: &AtomicBool, messages: &[u8]) {
    let queue = domain.client().queue().unwrap();
    let mut accepted = HashMap::new();
    while !done.load(Ordering::Relaxed) {
        if let Ok(request) = listener.wait(Duration::from_millis(2)) {
            let (data, connection) = (request.peer().private.to_vec(), connection(domain, &queue));
            if request.start_accept(&connection, &data).is_ok() {
                let number = usize::from_le_bytes(data.try_into().unwrap());
                accepted.insert(connection.id(), (connection, number));
            }
        }
        while let Some(event) = queue.poll().unwrap() {
            if let Event::Established { connection, .. } = event {
                let (connection, number) = &accepted[&connection];
                connection.post(Work::send(&messages[number * MESSAGE..][..MESSAGE])).unwrap();
            }
        }
    }
}

/// Makes all the connections at once. Returns the errors of those that failed.
fn call(host: &Host, to: &Host, dialect: Dialect, messages: &[u8]) -> Vec<mix_client::Error> {
    let queue = host.domain.client().queue().unwrap();
    let buffers =
        host.domain.buffer(messages.len(), MemoryKind::Shared).unwrap().into_chunks(MESSAGE);
    let mut waiting = HashMap::new();
    for (number, buffer) in buffers.into_iter().enumerate() {
        let connection = connection(&host.domain, &queue);
        connection.receive(0, buffer).unwrap();
        let options = ConnectOptions::default().dialect(dialect).private(&number.to_le_bytes());
        connection
            .start_connect(to.daemon.listen(), SERVICE, &options.timeout(patience() / 2))
            .unwrap();
        waiting.insert(connection.id(), (connection, number));
    }
    let (mut errors, mut served) = (Vec::new(), Vec::new());
    while !waiting.is_empty() {
        match queue.wait(patience()).unwrap() {
            Event::Established { connection, peer } => {
                assert_eq!(peer.private[..], waiting[&connection].1.to_le_bytes());
            }
            Event::Completed(done) if done.status.is_ok() => {
                let (connection, number) = waiting.remove(&done.connection).unwrap();
                assert_eq!(done.data(), &messages[number * MESSAGE..][..MESSAGE]);
                served.push(connection);
            }
            Event::Ended { connection, reason } => {
                errors.extend(waiting.remove(&connection).map(|_| reason))
            }
            _ => {}
        }
    }
    errors
}

/// Tells the server to stop, also when the caller panics.
struct Finish<'a>(&'a AtomicBool);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn nearly_all_complete_with_the_right_data_and_the_rest_fail_clearly() {
    let Some((here, there)) = Netns::pair() else { return };
    let (a, b, messages) = (host(&here), host(&there), pattern(1, CONNECTIONS * MESSAGE));
    for dialect in [Dialect::Mcm, Dialect::Ucm] {
        let listener =
            b.domain.listen(SERVICE, &ListenOptions::default().dialect(dialect)).unwrap();
        let (done, retries) = (AtomicBool::new(false), a.daemon.counter("cm_retries"));
        let errors = std::thread::scope(|scope| {
            let _finish = Finish(&done);
            scope.spawn(|| serve(&b.domain, &listener, &done, &messages));
            call(&a, &b, dialect, &messages)
        });
        println!("{}: {} of {CONNECTIONS} failed", dialect.name(), errors.len());
        assert!(errors.len() <= CONNECTIONS / 100, "{errors:?}");
        for error in errors {
            // Where every RTU was lost, this side was connected until the other gave up.
            let given_up = matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::Broken);
            assert!(given_up || error.to_string().contains(&there.ip().to_string()), "{error}");
        }
        assert!(a.daemon.counter("cm_retries") > retries + 100);
    }
    assert!(here.dropped() > 100 && there.dropped() > 100);
}
