//! The three connection dialects in real daemons: against scripted peers, and against each other.

mod lossy;
mod scm_callers;
mod scm_servers;
mod script;
mod siblings;
mod ucm_peers;

use std::net::{SocketAddr, TcpListener};

use mix_client::{
    Client, ConnectError, ConnectOptions, Connection, ConnectionOptions, Dialect, Domain,
    ErrorKind, Landing, ListenOptions, Listener, OpenOptions, Outcome, Phase, Result,
};

use crate::harness::{Builder, Daemon, patience, wait_for};

const DIALECTS: [Dialect; 3] = [Dialect::Mcm, Dialect::Scm, Dialect::Ucm];

/// A daemon, and a client of it with a direct domain.
struct Host {
    domain: Domain,
    daemon: Daemon,
}

impl Host {
    fn with(builder: Builder) -> Self {
        let daemon = builder.set("allow_scm", 1).start();
        Self { domain: domain(&daemon, Landing::Direct), daemon }
    }

    /// Settings for facing scripts, which have no queue pairs that an adapter would accept.
    fn scripted() -> Builder {
        Daemon::builder().set("fabric", "tcp").set("listen", "127.0.0.1:0")
    }

    fn new() -> Self {
        Self::with(Self::scripted())
    }

    fn connection(&self) -> Connection {
        self.domain.connection(&ConnectionOptions::default()).unwrap()
    }

    /// Listens on a service whose TCP port is free, and returns that service too.
    fn listen(&self, dialect: Dialect) -> (Listener, u16) {
        wait_for("a free service", || {
            let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
            let options = ListenOptions::default().dialect(dialect);
            match self.domain.listen(service_at(free), &options) {
                Err(error) if error.kind() == ErrorKind::InUse => None,
                result => Some((result.unwrap(), service_at(free))),
            }
        })
    }

    fn start_connect(
        &self,
        dialect: Dialect,
        to: SocketAddr,
        service: u16,
        data: &[u8],
    ) -> Connection {
        let connection = self.connection();
        let options = ConnectOptions::default().dialect(dialect).private(data).timeout(patience());
        connection.start_connect(to, service, &options).unwrap();
        connection
    }

    /// Waits for a log line that holds all of `parts`, and says how many there are.
    #[track_caller]
    fn logged(&self, parts: &[&str]) -> usize {
        wait_for(&format!("{parts:?} in the log"), || {
            let holds = |line: &&str| parts.iter().all(|part| line.contains(part));
            Some(self.daemon.log().lines().filter(holds).count()).filter(|count| *count > 0)
        })
    }
}

fn domain(daemon: &Daemon, landing: Landing) -> Domain {
    let client = Client::open_with(&OpenOptions::default().socket(daemon.socket())).unwrap();
    client.domain(landing).unwrap()
}

/// The SCM service whose socket is at `address`.
fn service_at(address: SocketAddr) -> u16 {
    address.port().wrapping_sub(1000)
}

/// The failure that `result` must be.
#[track_caller]
fn failure<T: std::fmt::Debug>(result: Result<T>, outcome: Outcome, phase: Phase) -> ConnectError {
    let error = result.unwrap_err();
    let failure = error.connect_error().unwrap_or_else(|| panic!("{error}")).clone();
    assert_eq!((failure.outcome, failure.phase), (outcome, phase), "{error}");
    assert!(error.to_string().contains(&failure.to_string()), "{error}");
    failure
}

/// Waits for the orderly end of a connection.
#[track_caller]
fn disconnected(connection: &Connection) {
    let end = connection.wait(patience()).unwrap_err();
    assert_eq!(end.kind(), ErrorKind::Disconnected, "{end}");
}
