//! What clients leave with the daemon, counted against their user so that nobody else pays for it.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use mix_shm::spawn_helper;
use parking_lot::Mutex;

/// With this many of a user's files still closing, no more descriptors are taken from that user.
const MOST_CLOSING: usize = 64;

/// A socket that is kept open until its other end has read what we sent.
pub(super) trait Unread: std::fmt::Debug + Send {
    /// Whether the other end is open, and holds something that we sent.
    fn has_unread_output(&self) -> bool;
}

#[derive(Debug, Default)]
struct Account {
    /// Files whose close has not returned.
    closing: usize,
    /// The sockets of clients that are gone, but have not read the descriptors of their Welcome.
    unread: Vec<Box<dyn Unread>>,
}

impl Account {
    fn sweep(&mut self) {
        self.unread.retain(|socket| socket.has_unread_output());
    }
}

/// The accounts of all users. Clones share them.
///
/// The kernel limits the descriptors that a user has in flight, and a Welcome's count against the
/// daemon's user until they are read. Without this, clients that come and go could use them up.
#[derive(Clone, Debug, Default)]
pub struct Leftovers(Arc<Mutex<HashMap<u32, Account>>>);

impl Leftovers {
    /// The former clients of `uid` that still keep descriptors of ours in flight.
    pub fn unread(&self, uid: u32) -> usize {
        self.0.lock().get_mut(&uid).map_or(0, |account| {
            account.sweep();
            account.unread.len()
        })
    }

    /// Closes the sockets that have been read or closed since. Returns whether any is left.
    pub fn sweep(&self) -> bool {
        let mut accounts = self.0.lock();
        accounts.values_mut().for_each(Account::sweep);
        accounts.retain(|_, account| account.closing > 0 || !account.unread.is_empty());
        accounts.values().any(|account| !account.unread.is_empty())
    }

    pub(super) fn keep_unread(&self, uid: u32, socket: Box<dyn Unread>) {
        self.0.lock().entry(uid).or_default().unread.push(socket);
    }

    pub(super) fn takes_files_from(&self, uid: u32) -> bool {
        self.0.lock().get(&uid).is_none_or(|account| account.closing < MOST_CLOSING)
    }

    /// Closes `files` on a thread of their own: a FUSE server can hold a close up for ever, and no
    /// signal ends that.
    pub(super) fn close_aside(&self, uid: u32, files: Vec<OwnedFd>) {
        let (accounts, count) = (self.0.clone(), files.len());
        accounts.lock().entry(uid).or_default().closing += count;
        // If no thread can be had, they stay open and stay counted.
        let files = std::mem::ManuallyDrop::new(files);
        let _ = spawn_helper("close", move || {
            drop(std::mem::ManuallyDrop::into_inner(files));
            accounts.lock().entry(uid).or_default().closing -= count;
        });
    }
}
