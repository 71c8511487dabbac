//! Event dispatchers. One never overflows: it grows, and at [`MAX_EVENTS`] it refuses new work.

use std::collections::VecDeque;

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{EvdParam, Event, EventData};
use crate::argument::{In, Out};
use crate::dispatch::duration;
use crate::error::{Code, Result};
use crate::ia::{Ia, State};

pub const MAX_EVENTS: usize = 1 << 20;

/// A program that polls may be keeping the daemon, which it waits for, off the processor.
const MISSES_PER_YIELD: u8 = 16;

pub struct Evd {
    pub events: VecDeque<Event>,
    qlen: usize,
    flags: u32,
    pub cno: Handle,
    /// Whether it triggers its CNO.
    pub enabled: bool,
    waitable: bool,
    /// The endpoints and service points that report to it.
    pub users: usize,
    misses: u8,
}

fn checked_qlen(qlen: i32) -> Result<usize> {
    usize::try_from(qlen)
        .ok()
        .filter(|qlen| (1..=MAX_EVENTS).contains(qlen))
        .ok_or(Code::argument(2))
}

impl Evd {
    pub fn new(qlen: i32, flags: u32) -> Result<Self> {
        let (qlen, events, cno) = (checked_qlen(qlen)?, VecDeque::new(), Handle::NULL);
        Ok(Self { events, qlen, flags, cno, enabled: true, waitable: true, users: 0, misses: 0 })
    }
}

pub fn event(event_number: u32, event_data: EventData) -> Event {
    Event { event_number, event_data, ..Event::default() }
}

impl State {
    /// Checks that `evd` takes the events of `flag`. `subtype` names its role.
    pub fn check_evd(&self, evd: Handle, flag: u32, subtype: u32) -> Result {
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
}

impl Ia {
    /// Queues `event`, unless `to` is null.
    pub fn deliver(&self, state: &mut State, to: Handle, event: Event) {
        let Ok(evd) = state.evds.get_mut(to) else { return };
        evd.events.push_back(Event { evd_handle: to, ..event });
        if state.waiters.has(to) {
            state.waiters.wake(&self.client, to);
        } else {
            self.trigger(state, to);
        }
    }

    fn next_event(&self, state: &mut State, from: Handle) -> Result<Option<Event>> {
        let evd = state.evds.get_mut(from)?;
        let (event, cno) = (evd.events.pop_front(), evd.cno);
        if event.is_some() {
            self.trigger_afresh(state, cno);
        }
        Ok(event)
    }
}

pub fn create(ia: Handle, qlen: i32, cno: Handle, flags: u32, out: Out<Handle>) -> Result {
    out.require(5)?;
    let ia = Ia::named_by(ia)?;
    let mut state = ia.lock();
    cno.given().map(|cno| state.cnos.get(cno)).transpose()?;
    let evd = state.evds.insert(Evd::new(qlen, flags)?)?;
    ia.attach(&mut state, evd, cno)?;
    if flags & EVD_ASYNC_FLAG != 0 && state.async_evd == Handle::NULL {
        state.async_evd = evd;
    }
    out.put(5, evd)
}

pub fn query(handle: Handle, _mask: u32, out: Out<EvdParam>) -> Result {
    let ia = handle.ia()?;
    let state = ia.lock();
    let evd = state.evds.get(handle)?;
    let enabled = if evd.enabled { EVD_STATE_ENABLED } else { EVD_STATE_DISABLED };
    let waitable = if evd.waitable { EVD_STATE_WAITABLE } else { EVD_STATE_UNWAITABLE };
    let param = EvdParam {
        ia_handle: ia.consumer_handle(),
        evd_qlen: evd.qlen as i32,
        evd_state: enabled | waitable,
        cno_handle: evd.cno,
        evd_flags: evd.flags,
    };
    out.put(3, param)
}

pub fn modify_cno(handle: Handle, cno: Handle) -> Result {
    let ia = handle.ia()?;
    ia.attach(&mut ia.lock(), handle, cno)
}

/// Changes a setting, and lets its waiter and its CNO see that.
fn adjust(handle: Handle, change: impl FnOnce(&mut Evd)) -> Result {
    let ia = handle.ia()?;
    let mut state = ia.lock();
    let evd = state.evds.get_mut(handle)?;
    change(evd);
    let cno = evd.cno;
    state.waiters.wake(&ia.client, handle);
    ia.trigger_afresh(&mut state, cno);
    Ok(())
}

pub fn enable(handle: Handle) -> Result {
    adjust(handle, |evd| evd.enabled = true)
}

pub fn disable(handle: Handle) -> Result {
    adjust(handle, |evd| evd.enabled = false)
}

pub fn set_unwaitable(handle: Handle) -> Result {
    adjust(handle, |evd| evd.waitable = false)
}

pub fn clear_unwaitable(handle: Handle) -> Result {
    adjust(handle, |evd| evd.waitable = true)
}

pub fn resize(handle: Handle, qlen: i32) -> Result {
    let (ia, qlen) = (handle.ia()?, checked_qlen(qlen)?);
    let mut state = ia.lock();
    let evd = state.evds.get_mut(handle)?;
    if evd.events.len() > qlen {
        return Err(Code::state(0));
    }
    evd.qlen = qlen;
    Ok(())
}

pub fn wait(
    handle: Handle,
    timeout: u32,
    threshold: i32,
    out: Out<Event>,
    more: Out<i32>,
) -> Result {
    out.require(4)?;
    let ia = handle.ia()?;
    let mut state = ia.lock();
    let possible = 1..=state.evds.get(handle)?.qlen;
    let threshold = usize::try_from(threshold).ok().filter(|count| possible.contains(count));
    let threshold = threshold.ok_or(Code::argument(3))?;
    if state.waiters.has(handle) {
        return Err(Code::state(INVALID_STATE_EVD_WAITER));
    }
    let event =
        ia.wait(&mut state, handle, duration(timeout), |state| match state.evds.get(handle)? {
            evd if !evd.waitable => Err(Code::state(INVALID_STATE_EVD_UNWAITABLE)),
            evd if evd.events.len() < threshold => Ok(None),
            _ => ia.next_event(state, handle),
        })?;
    more.set(state.evds.get(handle)?.events.len() as i32);
    out.put(4, event.ok_or(Code::new(TIMEOUT_EXPIRED, 0))?)
}

pub fn dequeue(handle: Handle, out: Out<Event>) -> Result {
    out.require(2)?;
    let ia = handle.ia()?;
    let mut state = ia.lock();
    if state.evds.get(handle)?.events.is_empty() {
        ia.dispatch(&mut state);
    }
    if let Some(event) = ia.next_event(&mut state, handle)? {
        return out.put(2, event);
    }
    let evd = state.evds.get_mut(handle)?;
    evd.misses = (evd.misses + 1) % MISSES_PER_YIELD;
    if evd.misses == 0 {
        drop(state);
        std::thread::yield_now();
    }
    Err(Code::EMPTY)
}

pub fn post_se(handle: Handle, posted: In<Event>) -> Result {
    let (ia, posted) = (handle.ia()?, posted.get(2)?);
    let mut state = ia.lock();
    state.check_evd(handle, EVD_SOFTWARE_FLAG, INVALID_HANDLE1)?;
    if posted.event_number != SOFTWARE_EVENT {
        return Err(Code::argument(2));
    }
    let evd = state.evds.get(handle)?;
    if evd.events.len() >= evd.qlen {
        return Err(Code::new(QUEUE_FULL, 0));
    }
    ia.deliver(&mut state, handle, event(SOFTWARE_EVENT, posted.event_data));
    Ok(())
}

pub fn free(handle: Handle) -> Result {
    let ia = handle.ia()?;
    let mut state = ia.lock();
    match state.evds.get(handle)? {
        evd if evd.users > 0 => return Err(Code::state(INVALID_STATE_EVD_IN_USE)),
        _ if state.waiters.has(handle) => return Err(Code::state(INVALID_STATE_EVD_WAITER)),
        _ if handle == state.async_evd => state.async_evd = Handle::NULL,
        _ => {}
    }
    ia.attach(&mut state, handle, Handle::NULL)?;
    state.evds.remove(handle).map(drop)
}
