//! `mpxyd doctor --to`: tries each thing that a connection with another daemon needs, in turn.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use mcm_proto::{Dialect, PortId, Target, Tenant};
use mio::{Events, Poll, Token};
use mix_client::ToTarget;
use nix::sys::socket::{getsockopt, sockopt};
use proxy_io::NetworkEvent;
use proxy_io::fabric::Options;
use proxy_io::gateway::{Carrier, Gateway, Origin, Sizes};

use super::report::{Level, Report};
use crate::config::Config;

const PATIENCE: Duration = Duration::from_secs(3);
/// A full TCP segment has 32 bytes of header, with its timestamps, where a datagram has 8.
const HEADER_DIFFERENCE: u32 = 24;

/// A gateway like the daemon's, on a port of its own, and the daemon that it asks.
struct Probe {
    gateway: Gateway,
    poll: Poll,
    to: SocketAddr,
}

/// How a query ended.
enum Outcome {
    Answered,
    /// The peer's daemon turned it down, or its host did, for this cause.
    Refused(String),
    Silence,
}

impl Probe {
    fn open(host: &str, config: &Config, carrier: Carrier) -> anyhow::Result<Self> {
        let (poll, mut listen) = (Poll::new()?, config.listen);
        listen.set_port(0);
        let options = Options { listen, ..config.fabric_options()? };
        let gateway = Gateway::open(&options, carrier, poll.registry(), Token(0))?;
        let located = host.to_targets()?.into_iter().map(|mut target| {
            // No port means the daemon's, which is not the probe's.
            if let Target::Ip(to) = &mut target
                && to.port() == 0
            {
                if config.listen.port() == 0 {
                    return Err("`listen` has no fixed port, so give the peer's".into());
                }
                to.set_port(config.listen.port());
            }
            gateway.locate(target)
        });
        let to = located.reduce(Result::or).unwrap_or(Err("it has no address".into()));
        Ok(Self { to: to.map_err(anyhow::Error::msg)?, gateway, poll })
    }

    fn ask(&mut self, sizes: Sizes) -> Outcome {
        let (deadline, mut events) = (Instant::now() + PATIENCE, Vec::new());
        self.gateway.query(
            0,
            PortId(0),
            Dialect::Mcm,
            Target::Ip(self.to),
            Tenant::default(),
            sizes,
        );
        loop {
            self.gateway.ready();
            let now = Instant::now();
            let due = self.gateway.poll(now, &mut events).map_or(deadline, |due| due.min(deadline));
            for event in events.drain(..) {
                if let NetworkEvent::Resolved { result, .. } = event {
                    return result.map_or_else(Outcome::Refused, |_| Outcome::Answered);
                }
            }
            if now >= deadline {
                self.gateway.cancel(0);
                return Outcome::Silence;
            }
            // An interrupted wait only makes for one more round.
            let _ = self
                .poll
                .poll(&mut Events::with_capacity(2), Some(due.saturating_duration_since(now)));
        }
    }
}

/// Reports on the way to the daemon at `host`, up to the first thing that fails.
pub fn examine(host: &str, config: &Config, verbs: bool, report: &mut Report) {
    let carrier = if verbs { Carrier::Verbs } else { Carrier::Tcp };
    let mut probe = match Probe::open(host, config, carrier) {
        Ok(probe) => probe,
        Err(error) => {
            return report.say(Level::Fail, "peer", format!("cannot try {host:?}: {error:#}"));
        }
    };
    let (to, port) = (probe.to, probe.to.port());
    let outcome = probe.ask(Sizes::default());
    let stream = (!verbs).then(|| TcpStream::connect_timeout(&to, PATIENCE));

    if !probe.gateway.has_heard() {
        let text = match outcome {
            Outcome::Refused(cause) => cause,
            _ => format!("no answer from {to} within {PATIENCE:?}"),
        };
        let fix = match stream {
            Some(Ok(_)) => format!("TCP gets through: open or map UDP port {port} too, both ways"),
            _ => format!(
                "see that mpxyd runs there and listens on that address, and open port {port}"
            ),
        };
        return report.advise(Level::Fail, "UDP", text, fix);
    }
    report.say(Level::Ok, "UDP", format!("{to} answers"));

    let segment = match stream
        .map(|stream| -> io::Result<u32> { Ok(getsockopt(&stream?, sockopt::TcpMaxSeg)?) })
    {
        None => None,
        Some(Ok(segment)) => {
            report.say(Level::Ok, "TCP", format!("{to} takes connections"));
            Some(segment)
        }
        // A daemon on verbs has no TCP port, and the refusal below says which fabric it uses.
        Some(Err(_)) if matches!(outcome, Outcome::Refused(_)) => None,
        Some(Err(error)) => {
            let fix = format!("UDP gets through: open or map TCP port {port} too");
            return report.advise(
                Level::Fail,
                "TCP",
                format!("cannot connect to {to}: {error}"),
                fix,
            );
        }
    };

    match outcome {
        Outcome::Answered => report.say(
            Level::Ok,
            "peer",
            format!("its key, version and fabric ({carrier}) agree with ours"),
        ),
        Outcome::Refused(cause) if probe.gateway.keyring().keys("").origin() == Origin::User => {
            let fix = "if that is about the key: without a `key_file` this tries your own, so run it \
                 as the daemon's user";
            return report.advise(Level::Fail, "peer", cause, fix);
        }
        Outcome::Refused(cause) => return report.say(Level::Fail, "peer", cause),
        Outcome::Silence => {
            return report.say(
                Level::Fail,
                "peer",
                format!("{to} began a handshake, and did not finish it"),
            );
        }
    }

    // As long as the longest packet that a stream would send.
    let Some(size) =
        segment.map(|size| u16::try_from(size + HEADER_DIFFERENCE).unwrap_or(u16::MAX))
    else {
        return;
    };
    for (way, sizes) in
        [("to", Sizes { query: size, answer: 0 }), ("from", Sizes { query: 0, answer: size })]
    {
        let text = format!("a datagram of {size} bytes {way} {to}");
        if !matches!(probe.ask(sizes), Outcome::Answered) {
            let fix = "something on the path has a smaller MTU and does not say so; lower the MTU of both hosts";
            return report.advise(
                Level::Fail,
                "MTU",
                format!("{text} is lost, though small ones pass"),
                fix,
            );
        }
        report.say(Level::Ok, "MTU", format!("{text} arrives"));
    }
}
