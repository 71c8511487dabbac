//! Two of our daemons, in each dialect.

use std::net::SocketAddr;

use mix_client::{
    ConnectOptions, ConnectionOptions, Dialect, Landing, ListenOptions, MemoryKind, Outcome, Work,
};

use super::{DIALECTS, Host, disconnected, domain};
use crate::harness::{Daemon, Netns, patience};

fn pair() -> (Host, Host) {
    (Host::with(Daemon::builder()), Host::with(Daemon::builder()))
}

#[test]
fn private_data_a_message_and_a_disconnect_from_either_side() {
    let (a, b) = pair();
    for (dialect, caller_leaves) in DIALECTS.into_iter().flat_map(|d| [(d, true), (d, false)]) {
        let (listener, service) = b.listen(dialect);
        let [asked, answered] = [1, 2].map(|byte| vec![byte; dialect.max_private_data()]);
        let (caller, callee) =
            (a.start_connect(dialect, b.daemon.listen(), service, &asked), b.connection());
        callee.receive(0, b.domain.buffer(64, MemoryKind::Shared).unwrap()).unwrap();
        let peer = listener.wait(patience()).unwrap().accept(&callee, &answered).unwrap();
        assert_eq!((peer.dialect, &peer.private[..]), (dialect, &asked[..]));
        assert_eq!(caller.wait_connected(patience()).unwrap().private[..], answered);

        caller.post(Work::send(b"hello")).unwrap();
        caller.wait(patience()).unwrap().ok().unwrap();
        assert_eq!(callee.wait(patience()).unwrap().data(), b"hello");
        let (leaver, stayer) = if caller_leaves { (caller, callee) } else { (callee, caller) };
        leaver.disconnect().unwrap();
        disconnected(&stayer);
    }
    assert_eq!([&a, &b].map(|host| host.daemon.counter("cm_failures")), [0, 0]);
}

#[test]
fn only_the_consumers_reject_is_a_user_reject() {
    let (a, b) = pair();
    for dialect in DIALECTS {
        let (listener, service) = b.listen(dialect);
        let outcome = |connection: mix_client::Connection| {
            let error = connection.wait_connected(patience()).unwrap_err();
            let failure = error.connect_error().unwrap();
            assert!(
                failure.peer.contains(&format!("{} service {service}", dialect.name())),
                "{error}"
            );
            (failure.outcome, failure.private.to_vec())
        };
        let call = || a.start_connect(dialect, b.daemon.listen(), service, b"");
        let connection = call();
        listener.wait(patience()).unwrap().reject(b"not now").unwrap();
        assert_eq!(outcome(connection), (Outcome::PeerRejected, b"not now".to_vec()));

        // The daemon refuses an accept on a connection that is in use, and then the peer.
        let (first, callee) = (call(), b.connection());
        listener.wait(patience()).unwrap().accept(&callee, b"").unwrap();
        let connection = call();
        listener.wait(patience()).unwrap().accept(&callee, b"").unwrap_err();
        assert_eq!(outcome(connection), (Outcome::NonPeerRejected, vec![]));
        drop(first);
    }
    assert_eq!(a.logged(&["REJ_CM"]), 3);
}

#[test]
fn a_staged_domain_is_told_that_scm_and_ucm_need_a_direct_one() {
    let daemon = Daemon::start();
    let staged = domain(&daemon, Landing::Staged);
    for dialect in [Dialect::Scm, Dialect::Ucm] {
        let listening = staged.listen(5, &ListenOptions::default().dialect(dialect)).unwrap_err();
        let connection = staged.connection(&ConnectionOptions::default()).unwrap();
        let options = ConnectOptions::default().dialect(dialect);
        let connecting = connection.connect(daemon.listen(), 5, &options).unwrap_err();
        for error in [listening, connecting] {
            assert!(error.to_string().contains("direct domain"), "{error}");
        }
    }
}

#[test]
fn scm_listens_off_loopback_only_when_allowed_and_only_on_the_daemons_address() {
    let Some((here, _there)) = Netns::pair() else { return };
    let options = ListenOptions::default().dialect(Dialect::Scm);
    let closed = Daemon::builder().on(&here).start();
    let error = domain(&closed, Landing::Direct).listen(5, &options).unwrap_err();
    assert!(error.to_string().contains("allow_scm"), "{error}");

    let open = Host::with(Daemon::builder().on(&here));
    let _listener = open.domain.listen(5, &options).unwrap();
    let reaches = |ip| here.enter(|| std::net::TcpStream::connect((ip, 1005)).is_ok());
    assert!(reaches(here.ip()) && !reaches([127, 0, 0, 1].into()));
}

#[test]
fn daemons_on_one_port_of_different_addresses_tell_each_other_apart() {
    let Some(netns) = Netns::new() else { return };
    let [a, b] = ["127.0.0.2:7468", "127.0.0.1:7468"]
        .map(|listen| Host::with(Daemon::builder().on(&netns).set("listen", listen)));
    for (dialect, to) in DIALECTS.into_iter().flat_map(|dialect| [(dialect, &b), (dialect, &a)]) {
        let listener = to.domain.listen(5, &ListenOptions::default().dialect(dialect)).unwrap();
        let (caller, callee) =
            (a.start_connect(dialect, to.daemon.listen(), 5, b""), to.connection());
        callee.receive(0, to.domain.buffer(64, MemoryKind::Shared).unwrap()).unwrap();
        let peer = listener.wait(patience()).unwrap().accept(&callee, b"").unwrap();
        assert!(peer.name.starts_with("127.0.0.2:"), "{}", peer.name);
        caller.wait_connected(patience()).unwrap();
        caller.post(Work::send(b"hello")).unwrap();
        assert_eq!(callee.wait(patience()).unwrap().data(), b"hello");
    }
}

#[test]
fn the_tools_move_a_file_in_each_dialect() {
    // SCM's port is fixed by the service, so the receiver gets an address of this process's own.
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    let listen = SocketAddr::from(([127, high + 1, middle, low], 0));
    let (from, to) = (Host::scripted().start(), Host::scripted().set("listen", listen).start());
    for dialect in DIALECTS {
        from.transfer(&to, 23_456, &["--cm", dialect.name()], 3 << 20);
    }
}
