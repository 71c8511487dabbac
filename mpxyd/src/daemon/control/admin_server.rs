//! Connections that ask one question and get one answer: admin requests and metrics scrapes.

use std::io::{self, ErrorKind, Read, Write};

use std::net::SocketAddr;
use std::time::Instant;

use mio::event::Source;
use mio::net::TcpListener;
use mio::{Interest, Registry, Token};

use super::acceptor::ACCEPT_RETRY;
use super::pending::PendingTable;
use super::tokens;
use crate::admin::TIMEOUT;

/// The most sessions that are open at once.
pub const MAX_SESSIONS: usize = 64;
const MAX_QUESTION: usize = 8192;

/// Who asks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Asker {
    /// This user, on this tenant's socket.
    Admin { uid: u32, tenant: String },
    /// Anyone, by HTTP.
    Scraper,
}

/// A question that awaits [`AdminServer::answer`].
#[derive(Debug)]
pub struct Question {
    pub token: Token,
    pub asker: Asker,
    /// Its first line.
    pub line: String,
}

pub trait Stream: Read + Write + Source {}

impl<T: Read + Write + Source> Stream for T {}

enum Stage {
    Asking(Vec<u8>),
    Waiting,
    Answering(Vec<u8>, usize),
}

struct Session {
    stream: Box<dyn Stream>,
    asker: Asker,
    stage: Stage,
}

impl Session {
    /// Reads or writes as far as it can, and returns the question once it is whole. Any error but
    /// `WouldBlock` ends the session, as does a finished answer.
    fn advance(&mut self) -> io::Result<String> {
        loop {
            match &mut self.stage {
                Stage::Asking(text) => {
                    let mut chunk = [0; 1024];
                    let len = self.stream.read(&mut chunk)?;
                    text.extend_from_slice(&chunk[..len]);
                    if len == 0 || text.len() > MAX_QUESTION {
                        return Err(ErrorKind::InvalidData.into());
                    }
                    let text = String::from_utf8_lossy(text).replace('\r', "");
                    if text.contains(if self.asker == Asker::Scraper { "\n\n" } else { "\n" }) {
                        self.stage = Stage::Waiting;
                        return Ok(text.lines().next().unwrap_or("").into());
                    }
                }
                Stage::Waiting => return Err(ErrorKind::WouldBlock.into()),
                Stage::Answering(bytes, sent) => match self.stream.write(&bytes[*sent..])? {
                    0 => return Err(ErrorKind::WriteZero.into()),
                    len => *sent += len,
                },
            }
        }
    }
}

/// The open sessions, and the metrics port.
pub struct AdminServer {
    sessions: PendingTable<Session>,
    pub metrics: Option<TcpListener>,
    accept_at: Option<Instant>,
    /// As [`Acceptor::paused`](super::acceptor::Acceptor::paused).
    pub paused: bool,
    questions: Vec<Question>,
}

impl AdminServer {
    pub fn new(mut metrics: Option<TcpListener>, registry: &Registry) -> io::Result<Self> {
        if let Some(listener) = &mut metrics {
            registry.register(listener, tokens::METRICS, Interest::READABLE)?;
        }
        let sessions = PendingTable::new(tokens::SESSIONS.start, MAX_SESSIONS, TIMEOUT);
        Ok(Self { sessions, metrics, accept_at: None, paused: false, questions: Vec::new() })
    }

    /// The metrics port, as bound.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.metrics.as_ref()?.local_addr().ok()
    }

    /// Begins a session.
    pub fn open(
        &mut self,
        now: Instant,
        registry: &Registry,
        asker: Asker,
        stream: Box<dyn Stream>,
    ) {
        let user = if let Asker::Admin { uid, .. } = asker { Some(uid) } else { None };
        let session = Session { stream, asker, stage: Stage::Asking(Vec::new()) };
        let (token, session) = self.sessions.insert(now, user, session);
        let both = Interest::READABLE | Interest::WRITABLE;
        if registry.register(&mut session.stream, token, both).is_err() {
            self.sessions.remove(token);
        }
    }

    /// Serves an event of the metrics port or of a session.
    pub fn ready(&mut self, now: Instant, token: Token) {
        if token == tokens::METRICS {
            self.accept_at.get_or_insert(now);
        } else {
            self.advance(token);
        }
    }

    fn advance(&mut self, token: Token) {
        let Some(session) = self.sessions.get_mut(token) else { return };
        match session.advance() {
            Ok(line) => self.questions.push(Question { token, asker: session.asker.clone(), line }),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => drop(self.sessions.remove(token)),
        }
    }

    /// Accepts and times out, and returns the new questions.
    pub fn poll(&mut self, now: Instant, registry: &Registry) -> Vec<Question> {
        while self.sessions.pop_expired(now).is_some() {}
        for _ in 0..MAX_SESSIONS / 4 {
            let due = self.accept_at.is_some_and(|at| at <= now) && !self.paused;
            let Some(listener) = self.metrics.as_ref().filter(|_| due) else { break };
            match listener.accept() {
                Ok((stream, _)) => self.open(now, registry, Asker::Scraper, Box::new(stream)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.accept_at = None,
                Err(_) => self.accept_at = Some(now + ACCEPT_RETRY),
            }
        }
        std::mem::take(&mut self.questions)
    }

    /// When `poll` is next due.
    pub fn deadline(&self) -> Option<Instant> {
        self.accept_at.filter(|_| !self.paused).into_iter().chain(self.sessions.deadline()).min()
    }

    pub fn is_idle(&self) -> bool {
        self.sessions.is_empty()
    }

    /// Gives away a session whose answer may take longer than a session lasts.
    pub fn take(&mut self, token: Token) -> Option<Box<dyn Stream>> {
        self.sessions.remove(token).map(|session| session.stream)
    }

    /// Whether the session is still there.
    pub fn is_open(&mut self, token: Token) -> bool {
        self.sessions.get_mut(token).is_some()
    }

    /// Sends the answer, and closes the session once it is out.
    pub fn answer(&mut self, token: Token, bytes: Vec<u8>) {
        if let Some(session) = self.sessions.get_mut(token) {
            session.stage = Stage::Answering(bytes, 0);
            self.advance(token);
        }
    }
}
