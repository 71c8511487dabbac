//! The account of everything finite that a client can make the daemon hold.
//!
//! Budgets nest: daemon, tenant, user, client. Taking from one takes from all above it, and gives a
//! [`Receipt`] that returns the amount when it is dropped, so nothing is held uncounted or leaked.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use mix_proto::model::{Error, ErrorCode};
use parking_lot::Mutex;

/// Something finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// Bytes of clients' shared memory that are registered.
    Pinned,
    /// Bytes of the daemon's own memory: rings, queues, posted requests, staging.
    Memory,
    /// Entries of the daemon's memory map.
    Mappings,
    /// Open files and sockets.
    Descriptors,
    /// Queue pairs and shared queues of an adapter.
    AdapterQueues,
}

const RESOURCES: usize = Resource::AdapterQueues as usize + 1;

impl Resource {
    /// Every one.
    pub const ALL: [Self; RESOURCES] =
        [Self::Pinned, Self::Memory, Self::Mappings, Self::Descriptors, Self::AdapterQueues];

    /// What an amount of it is, for people.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Pinned => "bytes of shared memory",
            Self::Memory => "bytes of the daemon's memory",
            Self::Mappings => "memory mappings",
            Self::Descriptors => "file descriptors",
            Self::AdapterQueues => "adapter queues",
        }
    }

    /// What an operator can raise to get more of it at `level`.
    fn set_by(self, level: Level) -> &'static str {
        match (self, level) {
            (Self::Pinned, Level::Daemon | Level::Tenant) => "max_pinned_total",
            (Self::Pinned, Level::User) => "max_pinned_per_user",
            (Self::Pinned, Level::Client) => "max_memory_per_client",
            (Self::Memory, _) => "max_daemon_memory",
            (Self::Mappings, _) => "vm.max_map_count",
            (Self::Descriptors, _) => "its `ulimit -n` or LimitNOFILE",
            (Self::AdapterQueues, _) => "the adapter's limit",
        }
    }
}

/// Whose budget it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Level {
    Daemon,
    Tenant,
    User,
    Client,
}

impl Level {
    fn scope(self) -> &'static str {
        match self {
            Self::Daemon => "in all",
            Self::Tenant => "per tenant",
            Self::User => "per user",
            Self::Client => "per client",
        }
    }

    /// How many times what is still free above it one holder may have. One that is alone gets
    /// most, and however many are greedy, something is left for the next.
    fn share(self) -> u64 {
        match self {
            Self::Daemon | Self::Tenant => 31,
            Self::User => 15,
            Self::Client => 3,
        }
    }
}

/// The bounds of one budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caps {
    amounts: [u64; RESOURCES],
    /// Bytes a second that its clients may post or serve to peers' reads; 0 for no limit.
    pub bytes_per_second: u64,
    /// The same for requests.
    pub operations_per_second: u64,
}

impl Caps {
    /// No bound of its own.
    pub const NONE: Self =
        Self { amounts: [u64::MAX; RESOURCES], bytes_per_second: 0, operations_per_second: 0 };

    /// The same, with at most `amount` of `resource`.
    #[must_use]
    pub const fn with(mut self, resource: Resource, amount: u64) -> Self {
        self.amounts[resource as usize] = amount;
        self
    }

    /// The same, with these rates.
    #[must_use]
    pub const fn with_rates(self, bytes_per_second: u64, operations_per_second: u64) -> Self {
        Self { bytes_per_second, operations_per_second, ..self }
    }

    /// The bound on `resource`.
    pub fn of(&self, resource: Resource) -> u64 {
        self.amounts[resource as usize]
    }

    fn has_rates(&self) -> bool {
        self.bytes_per_second > 0 || self.operations_per_second > 0
    }
}

#[derive(Debug)]
struct Node {
    level: Level,
    parent: Option<Budget>,
    /// Lets the data path skip the lock.
    has_rates: AtomicBool,
    account: Mutex<Account>,
}

#[derive(Debug)]
struct Account {
    caps: Caps,
    held: [u64; RESOURCES],
    /// When the bytes, and the requests, that have been spent will have been paid for.
    paid_until: [Option<Instant>; 2],
}

/// A handle to one budget. Clones share it.
#[derive(Clone, Debug)]
pub struct Budget(Arc<Node>);

impl Default for Budget {
    fn default() -> Self {
        Self::new(Caps::NONE)
    }
}

impl Budget {
    /// How far ahead of its rate a budget may run.
    const BURST: Duration = Duration::from_millis(100);

    /// The daemon's.
    pub fn new(caps: Caps) -> Self {
        Self::node(Level::Daemon, None, caps)
    }

    /// One within this one.
    #[must_use]
    pub fn child(&self, level: Level, caps: Caps) -> Self {
        Self::node(level, Some(self.clone()), caps)
    }

    fn node(level: Level, parent: Option<Self>, caps: Caps) -> Self {
        let account = Mutex::new(Account { caps, held: [0; RESOURCES], paid_until: [None; 2] });
        Self(Arc::new(Node { level, parent, has_rates: caps.has_rates().into(), account }))
    }

    /// Changes its bounds. What is held stays held.
    pub fn set_caps(&self, caps: Caps) {
        self.0.account.lock().caps = caps;
        self.0.has_rates.store(caps.has_rates(), Ordering::Relaxed);
    }

    /// Its bounds.
    pub fn caps(&self) -> Caps {
        self.0.account.lock().caps
    }

    /// How much of `resource` is held within it.
    pub fn held(&self, resource: Resource) -> u64 {
        self.0.account.lock().held[resource as usize]
    }

    /// Whether more than an eighth of some cap on `resource`, here or above, is held.
    pub fn is_in_demand(&self, resource: Resource) -> bool {
        self.chain().any(|node| {
            let account = node.account.lock();
            account.held[resource as usize] > account.caps.of(resource) / 8
        })
    }

    /// This one, and those above it.
    #[inline]
    fn chain(&self) -> impl Iterator<Item = &Node> {
        std::iter::successors(Some(&*self.0), |node| node.parent.as_ref().map(|up| &*up.0))
    }

    /// Takes `amount`, unless that passes a cap, or leaves others too little.
    pub fn take(&self, resource: Resource, amount: u64) -> Result<Receipt, Error> {
        let mut receipt = self.nothing(resource);
        receipt.grow(amount)?;
        Ok(receipt)
    }

    /// An empty receipt, to be grown.
    pub fn nothing(&self, resource: Resource) -> Receipt {
        Receipt { budget: self.clone(), resource, amount: 0 }
    }

    fn charge(&self, resource: Resource, amount: u64) -> Result<(), Error> {
        // Every thread locks from the leaf up, so no two wait for each other.
        let mut accounts: Vec<_> =
            self.chain().map(|node| (node.level, node.account.lock())).collect();
        let (mut free_above, unit) = (u64::MAX, resource.unit());
        for (level, account) in accounts.iter().rev() {
            let (held, cap) = (account.held[resource as usize], account.caps.of(resource));
            let (wanted, scope) = (held.saturating_add(amount), level.scope());
            // Pinned memory has a configured cap at each level, in place of a share.
            let share = match resource {
                Resource::Pinned => u64::MAX,
                _ => free_above.saturating_mul(level.share()),
            };
            let why = if wanted > cap {
                format!("the daemon's limit {scope} is {cap}")
            } else if wanted > share {
                format!("that is the daemon's share {scope} while {free_above} more are free")
            } else {
                free_above = free_above.min(cap - wanted);
                continue;
            };
            let text = format!(
                "cannot take {amount} more {unit}: {held} are held, and {why}; for more, raise {}",
                resource.set_by(*level)
            );
            return Err(Error::new(ErrorCode::Limit, text));
        }
        for (_, account) in &mut accounts {
            account.held[resource as usize] += amount;
        }
        Ok(())
    }

    /// Whether a rate applies to it.
    #[inline]
    pub fn has_rates(&self) -> bool {
        self.chain().any(|node| node.has_rates.load(Ordering::Relaxed))
    }

    /// Whether a rate of bytes does.
    pub fn has_byte_rate(&self) -> bool {
        self.chain().any(|node| node.account.lock().caps.bytes_per_second > 0)
    }

    /// Counts work against its rates, and says when more may start, if not now.
    pub fn spend(&self, now: Instant, bytes: u64, operations: u64) -> Option<Instant> {
        let mut latest = now;
        for node in self.chain().filter(|node| node.has_rates.load(Ordering::Relaxed)) {
            let Account { caps, paid_until, .. } = &mut *node.account.lock();
            let spent = [(bytes, caps.bytes_per_second), (operations, caps.operations_per_second)];
            for (until, (amount, rate)) in paid_until.iter_mut().zip(spent) {
                if rate > 0 {
                    let from = until.map_or(now, |until| until.max(now));
                    let paid = from + Duration::from_secs_f64(amount as f64 / rate as f64);
                    latest = latest.max(*until.insert(paid));
                }
            }
        }
        (latest > now + Self::BURST).then(|| latest - Self::BURST)
    }
}

/// An amount that is held until this is dropped.
#[derive(Debug)]
#[must_use]
pub struct Receipt {
    budget: Budget,
    resource: Resource,
    amount: u64,
}

impl Receipt {
    /// How much it is for.
    pub fn amount(&self) -> u64 {
        self.amount
    }

    /// Takes `more`.
    pub fn grow(&mut self, more: u64) -> Result<(), Error> {
        if more > 0 {
            self.budget.charge(self.resource, more)?;
            self.amount += more;
        }
        Ok(())
    }

    /// Counts `more` that is held already, even beyond a cap. Says whether it was within them.
    pub fn overdraw(&mut self, more: u64) -> bool {
        let within = self.grow(more).is_ok();
        if !within {
            self.amount += more;
            for node in self.budget.chain() {
                node.account.lock().held[self.resource as usize] += more;
            }
        }
        within
    }

    /// Gives back all above `amount`.
    pub fn shrink_to(&mut self, amount: u64) {
        let surplus = self.amount.saturating_sub(amount);
        if surplus > 0 {
            self.amount = amount;
            for node in self.budget.chain() {
                node.account.lock().held[self.resource as usize] -= surplus;
            }
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hoard(budget: &Budget) -> Vec<Receipt> {
        std::iter::from_fn(|| budget.take(Resource::Descriptors, 1).ok()).collect()
    }

    #[test]
    fn greedy_clients_and_users_leave_room_for_the_next() {
        let daemon = Budget::new(Caps::NONE.with(Resource::Descriptors, 1024));
        let user = daemon.child(Level::User, Caps::NONE);
        let hoards: Vec<_> =
            (0..50).map(|_| hoard(&user.child(Level::Client, Caps::NONE))).collect();
        assert_eq!(hoards[0].len(), 768);
        assert_eq!(user.held(Resource::Descriptors), 960);
        let other = daemon.child(Level::User, Caps::NONE).child(Level::Client, Caps::NONE);
        assert_eq!(hoard(&other).len(), 48);
        drop(hoards);
        assert_eq!(daemon.held(Resource::Descriptors), 0);
    }

    #[test]
    fn a_refusal_names_the_level_and_takes_nothing() {
        let daemon = Budget::default();
        let user = daemon.child(Level::User, Caps::NONE.with(Resource::Pinned, 100));
        let client = user.child(Level::Client, Caps::NONE);
        let _all = client.take(Resource::Pinned, 100).unwrap();
        let refusal = client.take(Resource::Pinned, 1).unwrap_err();
        assert!(
            refusal.message.ends_with("per user is 100; for more, raise max_pinned_per_user"),
            "{refusal}"
        );
        assert_eq!(daemon.held(Resource::Pinned), 100);
    }

    #[test]
    fn a_rate_covers_all_clients_together() {
        let tenant = Budget::new(Caps { bytes_per_second: 1000, ..Caps::NONE });
        let [a, b] = [(); 2].map(|()| tenant.child(Level::Client, Caps::NONE));
        let now = Instant::now();
        assert_eq!(a.spend(now, 100, 1), None);
        assert_eq!(b.spend(now, 1000, 1), Some(now + Duration::from_secs(1)));
    }
}
