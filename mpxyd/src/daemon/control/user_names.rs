//! The names of users, looked up where a slow directory service holds up nobody else.

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use nix::unistd::{Uid, User, geteuid};

use crate::daemon::mail::{Outbox, Report};

/// The longest name that handshakes carry. A user with a longer one is known by number.
const MAX_NAME: usize = 32;
/// How long a name is used before it is looked up again.
const LIFETIME: Duration = Duration::from_secs(60);

/// Empty if the user has none.
fn look_up(uid: u32) -> String {
    let name = User::from_uid(Uid::from_raw(uid)).ok().flatten().map(|user| user.name);
    name.filter(|name| name.len() <= MAX_NAME).unwrap_or_default()
}

/// Known names, and the `T`s that wait for others.
pub struct UserNames<T> {
    own: (u32, String),
    known: HashMap<u32, (String, Instant)>,
    waiting: HashMap<u32, Vec<T>>,
    reports: Outbox<Report>,
}

impl<T> UserNames<T> {
    /// Answers come to `reports`, as [`Report::UserName`].
    pub fn new(reports: Outbox<Report>) -> Self {
        let uid = geteuid().as_raw();
        Self { own: (uid, look_up(uid)), known: HashMap::new(), waiting: HashMap::new(), reports }
    }

    /// The number and name of the daemon's own user.
    pub fn own(&self) -> (u32, String) {
        self.own.clone()
    }

    /// The name of `uid`, if it is known.
    pub fn get(&self, now: Instant, uid: u32) -> Option<String> {
        if uid == self.own.0 {
            return Some(self.own.1.clone());
        }
        self.known.get(&uid).filter(|(_, until)| now < *until).map(|(name, _)| name.clone())
    }

    /// Keeps `waiter` until the name of `uid` is [learnt](Self::learn). Gives it back if no thread
    /// can be had for the lookup.
    pub fn wait(&mut self, uid: u32, waiter: T) -> Result<(), T> {
        if !self.waiting.contains_key(&uid) {
            let reports = self.reports.another();
            let work = move || reports.deliver(Report::UserName(uid, look_up(uid)));
            if thread::Builder::new().name("user-name".into()).spawn(work).is_err() {
                return Err(waiter);
            }
        }
        self.waiting.entry(uid).or_default().push(waiter);
        Ok(())
    }

    /// Notes a name, and returns those who waited for it.
    pub fn learn(&mut self, now: Instant, uid: u32, name: String) -> Vec<T> {
        self.known.retain(|_, (_, until)| now < *until);
        self.known.insert(uid, (name, now + LIFETIME));
        self.waiting.remove(&uid).unwrap_or_default()
    }
}
