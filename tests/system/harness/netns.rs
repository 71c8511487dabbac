//! Network namespaces as test hosts. They have no names, so none outlives the test.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use nix::sched::{CloneFlags, setns, unshare};

use super::{need_programs, run, skip, which};

/// A host of its own: `lo` and, in a [pair](Self::pair), `eth0`.
#[derive(Clone)]
pub struct Netns {
    handle: Arc<File>,
    ip: IpAddr,
}

impl Netns {
    /// A host with only loopback. `None`, after a [skip], without the rights, `ip` or `nft`.
    #[track_caller]
    pub fn new() -> Option<Self> {
        if !need_programs(&["ip", "nft"]) {
            return None;
        }
        let made = std::thread::spawn(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            File::open("/proc/thread-self/ns/net")
        });
        match made.join().unwrap() {
            Ok(handle) => {
                let host = Self { handle: Arc::new(handle), ip: Ipv4Addr::LOCALHOST.into() };
                host.run_ip("link set lo up");
                Some(host)
            }
            Err(error) => {
                skip(&format!("it needs root, to make a network namespace: {error}"));
                None
            }
        }
    }

    /// Two hosts, 192.0.2.1 and 192.0.2.2, joined by their `eth0`.
    #[track_caller]
    pub fn pair() -> Option<(Self, Self)> {
        let (mut a, mut b) = (Self::new()?, Self::new()?);
        let other = format!("/proc/{}/fd/{}", std::process::id(), b.handle.as_raw_fd());
        a.run_ip(&format!("link add eth0 type veth peer name eth0 netns {other}"));
        for (host, number) in [(&mut a, 1), (&mut b, 2)] {
            host.ip = Ipv4Addr::new(192, 0, 2, number).into();
            host.run_ip(&format!("addr add {}/24 dev eth0", host.ip));
            host.run_ip("link set eth0 up");
        }
        Some((a, b))
    }

    /// Its address.
    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    /// Makes `command` run on this host.
    pub fn place<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let handle = self.handle.clone();
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(move || Ok(setns(&*handle, CloneFlags::CLONE_NEWNET)?)) }
    }

    /// Runs `work` on this host. The sockets that it opens stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                setns(&*self.handle, CloneFlags::CLONE_NEWNET).unwrap();
                work()
            });
            thread.join().unwrap()
        })
    }

    /// Runs `ip` with these words.
    #[track_caller]
    pub fn run_ip(&self, words: &str) {
        run(self.place(Command::new(which("ip").unwrap()).args(words.split(' ')))).succeeds();
    }

    /// Runs an `nft` script, and returns its output.
    #[track_caller]
    pub fn nft(&self, script: &str) -> String {
        run(self.place(Command::new(which("nft").unwrap()).arg(script))).succeeds().stdout
    }

    /// Silently drops the arriving packets that an nftables expression matches, such as
    /// `meta l4proto udp numgen random mod 5 == 0`.
    #[track_caller]
    pub fn drop_input(&self, matching: &str) {
        self.nft(&format!(
            "add table inet test; \
             add chain inet test input {{ type filter hook input priority 0; }}; \
             add rule inet test input {matching} counter drop"
        ));
    }

    /// How many packets the rules have dropped.
    #[track_caller]
    pub fn dropped(&self) -> u64 {
        let rules = self.nft("list ruleset");
        let counts = rules.split("counter packets ").skip(1);
        counts.map(|rest| rest.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    /// Stops dropping packets.
    #[track_caller]
    pub fn heal(&self) {
        self.nft("flush ruleset");
    }
}
