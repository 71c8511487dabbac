//! The new process, as the old one sees it.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use proxy_io::handover::Outgoing;
use saved_state::{Daemon, Introduction, Verdict};

use super::channel::Channel;
use super::program::Program;

/// It is killed when this is dropped.
#[derive(Debug)]
pub struct Successor {
    child: Child,
    channel: Channel,
    /// For each step.
    timeout: Duration,
    pub release: String,
}

impl Successor {
    /// Starts it, and waits until it has accepted the settings.
    pub fn start(
        program: &Program,
        own_group: bool,
        introduction: &Introduction,
        timeout: Duration,
    ) -> anyhow::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = program
            .spawn(theirs.into(), own_group)
            .with_context(|| format!("cannot start {}", program.path.display()))?;
        let channel = Channel::new(ours, Instant::now());
        let mut successor = Self { child, channel, timeout, release: String::new() };
        successor.step("checking the settings", |channel| channel.send(introduction))?;
        Ok(successor)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Gives it the state, and waits until it has restored that.
    pub fn hand_over(&mut self, state: &Daemon, descriptors: &Outgoing) -> anyhow::Result<()> {
        self.step("taking over the state", |channel| {
            channel.send_descriptors(descriptors)?;
            channel.send(state)
        })
    }

    /// Tells it to serve as soon as this process has ended. There is no way back from success.
    pub fn go(&mut self) -> anyhow::Result<()> {
        let sent = self.channel.send(&"go");
        sent.map_err(|error| self.explain("about to serve", error))
    }

    fn step(
        &mut self,
        what: &str,
        send: impl FnOnce(&mut Channel) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        self.channel.deadline = Instant::now() + self.timeout;
        // One that has failed may have said why, and left before it had read everything.
        let sent = send(&mut self.channel);
        match (self.channel.receive(), sent) {
            (Ok(Verdict::Failed { why }), _) => {
                Err(anyhow!("the new process failed while {what}: {why}"))
            }
            (_, Err(error)) | (Err(error), _) => Err(self.explain(what, error)),
            (Ok(Verdict::Ready { release }), Ok(())) => {
                self.release = release;
                Ok(())
            }
        }
    }

    fn explain(&mut self, what: &str, error: io::Error) -> anyhow::Error {
        match error.kind() {
            ErrorKind::TimedOut => {
                anyhow!("the new process did not finish {what} in {:?}", self.timeout)
            }
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
                // Its socket closes a moment before it can be waited for, and then this changes nothing.
                let _ = self.child.kill();
                let status = self
                    .child
                    .wait()
                    .map_or_else(|error| error.to_string(), |status| status.to_string());
                anyhow!("the new process ended while {what} ({status})")
            }
            _ => anyhow!("cannot talk to the new process, which was {what}: {error}"),
        }
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
