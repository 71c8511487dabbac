//! The answers to admin requests and metrics scrapes.

use std::time::Instant;

use nix::unistd::geteuid;
use proxy_core::status::Snapshot;
use serde::Serialize;

use super::desk::{Asker, Question};
use super::{Control, State};
use crate::admin::{Answer, Census};
use crate::status::{self, Counter, Status, metrics};

fn line<T: Serialize>(answer: &Answer<T>) -> Vec<u8> {
    let mut line = serde_json::to_vec(answer).unwrap_or_default();
    line.push(b'\n');
    line
}

fn refusal(why: &str) -> Vec<u8> {
    line::<()>(&Answer::Error(why.into()))
}

fn http(status: &str, content_type: &str, body: &str) -> Vec<u8> {
    let length = body.len();
    format!(
        "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {length}\r\n\
         Connection: close\r\n\r\n{body}"
    )
    .into_bytes()
}

/// Whether this user may drain the daemon, and see every client.
fn is_operator(uid: u32) -> bool {
    uid == 0 || uid == geteuid().as_raw()
}

impl Control {
    /// Answers a question, or queues it for the next survey.
    pub(super) fn consider(&mut self, question: Question) {
        let words: Vec<_> = question.line.split([' ', '?']).collect();
        let answer = match (question.asker, words.as_slice()) {
            (Asker::Admin(_), ["status"]) | (Asker::Scraper, ["GET", "/metrics", ..]) => {
                return self.survey.ask(question, |earlier| self.desk.is_open(earlier.token));
            }
            (Asker::Admin(uid), ["drain" | "resume"]) if !is_operator(uid) => {
                refusal("only root and the daemon's user may do that")
            }
            (Asker::Admin(_), ["resume"]) if matches!(self.state, State::Stopping(_)) => {
                refusal("it is stopping")
            }
            (Asker::Admin(_), [request @ ("drain" | "resume" | "count")]) => {
                match (*request, self.state) {
                    ("drain", State::Running) => self.enter(State::Draining),
                    ("resume", State::Draining) => self.enter(State::Running),
                    _ => {}
                }
                let draining = self.state != State::Running;
                line(&Answer::Ok(Census { draining, clients: self.roster.count() }))
            }
            (Asker::Admin(_), _) => refusal("it does not know that request; it may be older"),
            (Asker::Scraper, _) => http("404 Not Found", "text/plain", "try GET /metrics\n"),
        };
        self.desk.answer(question.token, answer);
    }

    /// Answers those who waited for a survey.
    pub(super) fn publish(&mut self, now: Instant, snapshot: Snapshot, questions: Vec<Question>) {
        let counters = self.counters(&snapshot);
        let status = self.status(now, snapshot, &counters);
        for Question { token, asker, .. } in questions {
            let answer = match asker {
                Asker::Admin(uid) if is_operator(uid) => line(&Answer::Ok(&status)),
                Asker::Admin(uid) => line(&Answer::Ok(status.seen_by(uid))),
                Asker::Scraper => {
                    http("200 OK", metrics::CONTENT_TYPE, &metrics::render(&status, &counters))
                }
            };
            self.desk.answer(token, answer);
        }
    }

    fn counters(&self, snapshot: &Snapshot) -> Vec<Counter> {
        let mut counters = vec![
            ("clients_attached", "Clients that attached", self.roster.total()),
            ("clients_refused", "Clients that were not let in", self.refusals),
            ("bad_hellos", "Local connections dropped before a valid Hello", self.lobby.bad_hellos),
        ];
        counters.extend(snapshot.counters.each());
        counters.extend(self.connections.service.counters());
        counters.extend(self.connections.network.counters());
        counters
    }

    fn status(&self, now: Instant, mut snapshot: Snapshot, counters: &[Counter]) -> Status {
        snapshot.clients.sort_by_key(|client| client.id);
        snapshot.connections.sort_by_key(|connection| (connection.client, connection.qp));
        let network = &self.connections.network;
        Status {
            format: status::FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_ms: (now - self.started).as_millis() as u64,
            state: self.state.name().into(),
            fabric: network.name().into(),
            listen: network.listen().to_string(),
            metrics_listen: self.desk.metrics_address().map(|address| address.to_string()),
            workers: self.workers.count() as u16,
            ports: network.ports().iter().map(Into::into).collect(),
            clients: snapshot.clients,
            hidden_clients: 0,
            connections: snapshot.connections,
            counters: counters.iter().map(|(name, _, value)| ((*name).into(), *value)).collect(),
        }
    }
}
