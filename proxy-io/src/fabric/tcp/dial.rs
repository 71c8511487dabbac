//! The active side of the handshake, run by the worker that owns the queue pair.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::{Registry, Token};
use socket2::{Domain, Type};
use zerocopy::{FromZeros, IntoBytes};

use super::handshake::{Challenge, Hello};
use super::{Site, Socket};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// How far a dial has come.
pub(crate) enum Progress {
    Waiting,
    /// A busy listener has dropped the stream; call [`Dial::again`] after this pause.
    Retry(Duration),
    Done(Socket),
    Failed(String),
}

struct Attempt {
    socket: Socket,
    hello: Hello,
    greeted: bool,
    challenge: Challenge,
    filled: usize,
}

impl Attempt {
    /// Greets the listener and reads its challenge, as far as the socket allows.
    fn exchange(&mut self) -> io::Result<()> {
        if !self.greeted {
            self.socket.send_whole(self.hello.as_bytes())?;
            self.greeted = true;
        }
        self.socket.fill(self.challenge.as_mut_bytes(), &mut self.filled)
    }
}

pub(crate) struct Dial {
    address: SocketAddr,
    from: u32,
    to: u32,
    began: Instant,
    pause: Duration,
    attempt: Option<Attempt>,
}

impl Dial {
    /// For joining our queue pair `from` to queue pair `to` of the daemon at `address`.
    pub fn new(address: SocketAddr, from: u32, to: u32, now: Instant) -> Self {
        Self { address, from, to, began: now, pause: FIRST_PAUSE, attempt: None }
    }

    fn failure(&self, why: impl std::fmt::Display) -> String {
        format!("cannot open a TCP stream to {}: {why}", self.address)
    }

    /// Opens a socket, whose events come under `token`.
    pub fn start(&mut self, site: &Site, registry: &Registry, token: Token) -> Result<(), String> {
        let connect = || -> io::Result<Attempt> {
            let domain = Domain::for_address(self.address);
            let socket =
                Socket::new(socket2::Socket::new(domain, Type::STREAM.nonblocking(), None)?);
            socket.configure(site.peer_timeout)?;
            match socket.inner().connect(&self.address.into()) {
                Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
                _ => socket.register(registry, token)?,
            }
            let hello = Hello::new(self.from, self.to, site.keys.as_ref())?;
            Ok(Attempt {
                socket,
                hello,
                greeted: false,
                challenge: Challenge::new_zeroed(),
                filled: 0,
            })
        };
        self.attempt = Some(connect().map_err(|error| self.failure(error))?);
        Ok(())
    }

    /// Tries again after a pause, and returns the time that is left. Fails if none is.
    pub fn again(
        &mut self,
        site: &Site,
        registry: &Registry,
        token: Token,
        now: Instant,
    ) -> Result<Duration, String> {
        let left = (self.began + site.peer_timeout).saturating_duration_since(now);
        if left.is_zero() || self.attempt.is_some() {
            let limit = site.peer_timeout;
            return Err(self.failure(format!("no answer within {limit:?}; is that TCP port open?")));
        }
        self.start(site, registry, token).map(|()| left)
    }

    /// Goes on after an event.
    pub fn advance(&mut self, site: &Site) -> Progress {
        let Some(mut attempt) = self.attempt.take() else { return Progress::Waiting };
        let keys = site.keys.as_ref();
        let answered = attempt.exchange().and_then(|()| {
            let verdict = attempt.challenge.check(&attempt.hello, keys);
            // A listener that has not proved itself gets no proof, only the news that it failed.
            let answer = verdict.map(|()| attempt.challenge.answer(&attempt.hello, keys));
            let sent = attempt.socket.send_whole(&answer.unwrap_or_default());
            if verdict.is_ok() { sent.map(|()| verdict) } else { Ok(verdict) }
        });
        match answered {
            Ok(Ok(())) => {
                attempt.socket.unpace_if_local();
                Progress::Done(attempt.socket)
            }
            Ok(Err(mismatch)) => Progress::Failed(self.failure(mismatch)),
            Err(error) => match error.kind() {
                io::ErrorKind::WouldBlock => {
                    self.attempt = Some(attempt);
                    Progress::Waiting
                }
                io::ErrorKind::UnexpectedEof
                | io::ErrorKind::ConnectionReset
                | io::ErrorKind::BrokenPipe => {
                    let pause = self.pause.mul_f32(0.5 + fastrand::f32());
                    self.pause = (self.pause * 2).min(LONGEST_PAUSE);
                    Progress::Retry(pause)
                }
                _ => Progress::Failed(self.failure(error)),
            },
        }
    }
}
