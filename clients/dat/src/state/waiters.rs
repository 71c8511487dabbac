//! The threads that sleep in the library. Each also watches a queue of its own, its bell, since
//! another thread may take the item that it waits for.

use mix_client::raw::Client;

use crate::abi::Handle;
use crate::error::Result;

pub struct Waiters {
    client: Client,
    asleep: Vec<Waiter>,
    spare_bells: Vec<u32>,
}

struct Waiter {
    on: Handle,
    bell: u32,
    rung: bool,
}

impl Waiters {
    pub fn new(client: Client) -> Self {
        Self { client, asleep: Vec::new(), spare_bells: Vec::new() }
    }

    /// Notes a thread that is about to sleep, and returns its bell.
    pub fn enter(&mut self, on: Handle) -> Result<u32> {
        let bell = self.spare_bells.pop().map_or_else(|| self.client.create_queue(), Ok)?;
        self.asleep.push(Waiter { on, bell, rung: false });
        Ok(bell)
    }

    pub fn leave(&mut self, bell: u32) {
        if self.asleep.extract_if(.., |waiter| waiter.bell == bell).any(|waiter| waiter.rung) {
            let _ = self.client.poll(bell);
        }
        self.spare_bells.push(bell);
    }

    pub fn has(&self, on: Handle) -> bool {
        self.asleep.iter().any(|waiter| waiter.on == on)
    }

    pub fn wake(&mut self, on: Handle) {
        self.ring(|waiter| waiter.on == on);
    }

    pub fn wake_all(&mut self) {
        self.ring(|_| true);
    }

    fn ring(&mut self, wanted: impl Fn(&Waiter) -> bool) {
        for waiter in self.asleep.iter_mut().filter(|waiter| !waiter.rung && wanted(waiter)) {
            waiter.rung = self.client.notify(waiter.bell, 0).is_ok();
        }
    }
}
