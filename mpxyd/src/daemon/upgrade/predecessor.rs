//! The old process, as the new one sees it.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use proxy_io::handover::Incoming;
use saved_state::{Daemon, Introduction, OLDEST_VERSION, VERSION, Verdict};
use serde::Deserialize;

use super::channel::Channel;
use super::terms;
use crate::config::Config;

/// The old process has timeouts of its own, and ends this one. So this is for one that is stuck.
const PATIENCE: Duration = Duration::from_secs(3600);

/// What it has handed over.
pub struct Inheritance {
    pub state: Daemon,
    pub descriptors: Incoming,
}

pub struct Predecessor(Channel);

impl Predecessor {
    /// It is at the other end of standard input.
    pub fn on_stdin() -> io::Result<Self> {
        let stream = io::stdin().as_fd().try_clone_to_owned()?.into();
        Ok(Self(Channel::new(stream, Instant::now() + PATIENCE)))
    }

    /// Checks `config` against its introduction, and settles what that leaves open.
    pub fn agree(&mut self, config: &mut Config) -> anyhow::Result<Introduction> {
        let introduction: serde_json::Value =
            self.0.receive().context("cannot read the introduction")?;
        let version = &introduction["version"];
        ensure!(
            version
                .as_u64()
                .is_some_and(|version| (OLDEST_VERSION.into()..=VERSION.into()).contains(&version)),
            "it reads states of versions {OLDEST_VERSION} to {VERSION}, and the daemon's is of version {version}"
        );
        let introduction =
            Introduction::deserialize(introduction).context("cannot read the introduction")?;
        terms::meet(config, &introduction)?;
        Ok(introduction)
    }

    /// Says that the settings will do, and waits for the state.
    pub fn inherit(&mut self) -> anyhow::Result<Inheritance> {
        self.ready()?;
        let descriptors = self.0.receive_descriptors().context("cannot take the descriptors")?;
        let state = self.0.receive().context("cannot read the state")?;
        Ok(Inheritance { state, descriptors })
    }

    /// Says that the state is restored, and waits until it has agreed and ended.
    pub fn outlive(&mut self) -> anyhow::Result<()> {
        self.ready()?;
        self.0.receive::<String>().context("the daemon has given the upgrade up")?;
        match self.0.receive::<String>() {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset
                ) =>
            {
                Ok(())
            }
            other => bail!("the old process has not ended: {other:?}"),
        }
    }

    fn ready(&mut self) -> io::Result<()> {
        self.0.send(&Verdict::Ready { release: env!("CARGO_PKG_VERSION").into() })
    }

    /// Says why this process cannot replace it, if it still listens.
    pub fn fail(&mut self, why: &anyhow::Error) {
        let _ = self.0.send(&Verdict::Failed { why: format!("{why:#}") });
    }
}
