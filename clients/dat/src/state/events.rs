//! Where events wait for the consumer: EVDs, and the CNOs that they trigger.
//!
//! An EVD never overflows: it grows, and at [`MAX_EVENTS`] it refuses new work.

use std::collections::VecDeque;

use nix::sys::eventfd::EventFd;

use super::waiters::Waiters;
use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{Agent, AgentFunction, AsyncData, Event, EventData, Pointer};
use crate::attributes::MAX_EVENTS;
use crate::error::{Code, Result};
use crate::handle::{Header, Pool};
use crate::provider::consumer_handle;

pub struct Evd {
    pub events: VecDeque<Event>,
    pub qlen: usize,
    pub flags: u32,
    pub cno: Handle,
    /// Whether it triggers its CNO.
    pub enabled: bool,
    pub waitable: bool,
    /// The endpoints and service points that report to it.
    pub users: usize,
}

pub fn checked_qlen(qlen: i32) -> Result<usize> {
    usize::try_from(qlen)
        .ok()
        .filter(|qlen| (1..=MAX_EVENTS).contains(qlen))
        .ok_or(Code::argument(2))
}

impl Evd {
    pub fn new(qlen: i32, flags: u32) -> Result<Self> {
        let (qlen, events, cno) = (checked_qlen(qlen)?, VecDeque::new(), Handle::NULL);
        Ok(Self { events, qlen, flags, cno, enabled: true, waitable: true, users: 0 })
    }
}

pub fn event(event_number: u32, event_data: EventData) -> Event {
    Event { event_number, event_data, ..Event::default() }
}

#[derive(Default)]
pub struct Cno {
    pub evds: Vec<Handle>,
    /// Those with events that no waiter has been told of.
    triggered: VecDeque<Handle>,
    /// It is called once, and then has to be set again.
    pub agent: Agent,
    /// Readable while `triggered` holds anything.
    pub descriptor: Option<EventFd>,
}

/// An agent to call, with its arguments.
pub struct Call(pub AgentFunction, pub Pointer, pub Handle);

impl Cno {
    pub fn new(agent: Agent, descriptor: Option<EventFd>) -> Self {
        Self { agent, descriptor, ..Self::default() }
    }

    fn add(&mut self, evd: Handle) {
        if !self.triggered.contains(&evd) {
            self.triggered.push_back(evd);
            let _ = self.descriptor.as_ref().map(|descriptor| descriptor.write(1));
        }
    }

    fn settle_descriptor(&self) {
        if let Some(descriptor) = self.descriptor.as_ref().filter(|_| self.triggered.is_empty()) {
            let _ = descriptor.read();
        }
    }

    pub fn next(&mut self) -> Option<Handle> {
        let evd = self.triggered.pop_front();
        self.settle_descriptor();
        evd
    }
}

pub struct Events {
    ia: Handle,
    pub evds: Pool<Evd>,
    pub cnos: Pool<Cno>,
    pub async_evd: Handle,
    pub waiters: Waiters,
    /// For the thread that calls agents, which waits on the IA's own handle.
    pub calls: Vec<Call>,
}

impl Events {
    pub fn new(ia: Handle, pattern: &Header, waiters: Waiters) -> Self {
        Self {
            ia,
            evds: Pool::new(pattern, HANDLE_TYPE_EVD, INVALID_HANDLE1),
            cnos: Pool::new(pattern, HANDLE_TYPE_CNO, INVALID_HANDLE_CNO),
            async_evd: Handle::NULL,
            waiters,
            calls: Vec::new(),
        }
    }

    /// Whether the consumer has any left to free.
    pub fn is_in_use(&self) -> bool {
        self.cnos.count() > 0 || self.evds.count() > usize::from(self.async_evd.given().is_some())
    }

    /// Checks that `evd` takes the events of `flag`. `subtype` names its role.
    pub fn check(&self, evd: Handle, flag: u32, subtype: u32) -> Result {
        let fits = self.evds.get(evd).is_ok_and(|evd| evd.flags & flag != 0);
        if fits { Ok(()) } else { Err(Code::new(INVALID_HANDLE, subtype)) }
    }

    /// Counts a user of each EVD that is given, or with -1 one less.
    pub fn use_evds(&mut self, evds: &[Handle], change: isize) {
        for evd in evds {
            if let Ok(evd) = self.evds.get_mut(*evd) {
                evd.users = evd.users.saturating_add_signed(change);
            }
        }
    }

    pub fn has_room(&self, evd: Handle) -> Result {
        let full = self.evds.get(evd)?.events.len() >= MAX_EVENTS;
        if full { Err(Code::new(INSUFFICIENT_RESOURCES, RESOURCE_TEVD)) } else { Ok(()) }
    }

    /// Queues `event`, unless `to` is null.
    pub fn deliver(&mut self, to: Handle, event: Event) {
        let Ok(evd) = self.evds.get_mut(to) else { return };
        evd.events.push_back(Event { evd_handle: to, ..event });
        if self.waiters.has(to) {
            self.waiters.wake(to);
        } else {
            self.trigger(to);
        }
    }

    /// Posts an asynchronous event about `object`, or else about the IA.
    pub fn raise(&mut self, number: u32, object: Option<Handle>, reason: u32) {
        let dat_handle = object.unwrap_or_else(|| consumer_handle(self.ia));
        let data = EventData { error: AsyncData { dat_handle, reason } };
        // Many programs never read these, and nothing else bounds them.
        if self.has_room(self.async_evd).is_ok() {
            self.deliver(self.async_evd, event(number, data));
        }
    }

    pub fn next(&mut self, from: Handle) -> Result<Option<Event>> {
        let evd = self.evds.get_mut(from)?;
        let (event, cno) = (evd.events.pop_front(), evd.cno);
        if event.is_some() {
            self.trigger_afresh(cno);
        }
        Ok(event)
    }

    /// Tells the CNO of `evd`, if it has one and has events.
    pub fn trigger(&mut self, evd: Handle) {
        let source = self.evds.get(evd).ok().filter(|evd| evd.enabled && !evd.events.is_empty());
        let Some(handle) = source.and_then(|evd| evd.cno.given()) else { return };
        let Ok(cno) = self.cnos.get_mut(handle) else { return };
        cno.add(evd);
        let agent = std::mem::take(&mut cno.agent);
        if let Some(function) = agent.proxy_agent_func {
            self.calls.push(Call(function, agent.instance_data, evd));
            self.waiters.wake(self.ia);
        }
        self.waiters.wake(handle);
    }

    /// Leaves a CNO triggered by exactly those EVDs that hold events. So a program that takes one
    /// event for each wake-up is woken for all of them.
    pub fn trigger_afresh(&mut self, handle: Handle) {
        let Ok(cno) = self.cnos.get_mut(handle) else { return };
        let active = |evd: &Handle| {
            let ready = |evd: &Evd| evd.enabled && !evd.events.is_empty();
            self.evds.get(*evd).is_ok_and(|evd| evd.cno == handle && ready(evd))
        };
        cno.triggered.retain(active);
        cno.settle_descriptor();
        let evds = std::mem::take(&mut cno.evds);
        evds.iter().for_each(|evd| self.trigger(*evd));
        if let Ok(cno) = self.cnos.get_mut(handle) {
            cno.evds = evds;
        }
    }

    /// Moves `evd` to `cno`, which may be null.
    pub fn attach(&mut self, evd: Handle, cno: Handle) -> Result {
        cno.given().map(|cno| self.cnos.get(cno)).transpose()?;
        let old = std::mem::replace(&mut self.evds.get_mut(evd)?.cno, cno);
        if let Ok(old) = self.cnos.get_mut(old) {
            old.evds.retain(|other| *other != evd);
        }
        if let Ok(new) = self.cnos.get_mut(cno) {
            new.evds.push(evd);
        }
        self.trigger_afresh(old);
        self.trigger(evd);
        Ok(())
    }
}
