//! What admin requests and metrics scrapes ask, who may ask it, and the form of the answers.

use std::time::Duration;

use nix::unistd::geteuid;
use serde::Serialize;

use super::admin_server::{Asker, Question};
use crate::admin::{Answer, LONGEST_UPGRADE_STEP};
use crate::status::metrics::{self, CONTENT_TYPE};
use crate::status::{Overview, Viewer};

/// What a question asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// The status or the metrics, which take a word from every worker.
    Report,
    /// Whether every worker answers; with `ready`, also whether new clients can work.
    Probe {
        ready: bool,
    },
    Settings,
    Drain,
    Resume,
    Count,
    /// With the time that each step may take.
    Upgrade {
        force: bool,
        timeout: Duration,
    },
}

fn line<T: Serialize>(answer: &Answer<T>) -> Vec<u8> {
    let mut line = serde_json::to_vec(answer).unwrap_or_default();
    line.push(b'\n');
    line
}

/// The answer to an admin request that was served.
pub fn ok(value: impl Serialize) -> Vec<u8> {
    line(&Answer::Ok(value))
}

/// The answer to one that was not.
pub fn refusal(why: &str) -> Vec<u8> {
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

/// The answer to a probe: all is well, or this is what is not.
pub fn probe(problem: Option<&str>) -> Vec<u8> {
    match problem {
        None => http("200 OK", "text/plain", "ok\n"),
        Some(why) => http("503 Service Unavailable", "text/plain", &format!("{why}\n")),
    }
}

/// Whether this user may drain the daemon, and see other users' clients.
fn is_operator(uid: u32) -> bool {
    uid == 0 || uid == geteuid().as_raw()
}

/// What `question` asks for, or else the answer that says why it is not served.
pub fn understand(question: &Question) -> Result<Request, Vec<u8>> {
    let words: Vec<_> = question.line.split([' ', '?']).collect();
    let Asker::Admin { uid, tenant } = &question.asker else {
        return match words[..] {
            ["GET", "/metrics", ..] => Ok(Request::Report),
            ["GET", "/healthz", ..] => Ok(Request::Probe { ready: false }),
            ["GET", "/readyz", ..] => Ok(Request::Probe { ready: true }),
            _ => {
                Err(http("404 Not Found", "text/plain", "try GET /metrics, /healthz or /readyz\n"))
            }
        };
    };
    match words[..] {
        ["status"] => Ok(Request::Report),
        // Root in a tenant's container is root here too.
        ["drain" | "resume" | "count" | "settings" | "upgrade", ..] if !tenant.is_empty() => {
            Err(refusal("that concerns all tenants, so it takes the main socket"))
        }
        ["drain" | "resume" | "settings" | "upgrade", ..] if !is_operator(*uid) => {
            Err(refusal("only root and the daemon's user may do that"))
        }
        ["drain"] => Ok(Request::Drain),
        ["resume"] => Ok(Request::Resume),
        ["upgrade", how @ ("force" | "gently"), millis] if let Ok(millis) = millis.parse() => {
            let timeout = Duration::from_millis(millis).min(LONGEST_UPGRADE_STEP);
            Ok(Request::Upgrade { force: how == "force", timeout })
        }
        ["count"] => Ok(Request::Count),
        ["settings"] => Ok(Request::Settings),
        _ => Err(refusal("it does not know that request; it may be older")),
    }
}

/// The status or the metrics, as `asker` may see them.
pub fn report(overview: &Overview, asker: &Asker) -> Vec<u8> {
    match asker {
        Asker::Scraper => http("200 OK", CONTENT_TYPE, &metrics::render(overview)),
        Asker::Admin { uid, tenant } => {
            let user = (!is_operator(*uid)).then_some(*uid);
            ok(overview.seen_by(&Viewer { tenant, user }))
        }
    }
}
