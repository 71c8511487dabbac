//! Event dispatchers.

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{EvdParam, Event};
use crate::argument::{In, Out};
use crate::error::{Code, Result};
use crate::ia::{Ia, duration};
use crate::state::events::{Evd, checked_qlen, event};

pub fn create(ia: Handle, qlen: i32, cno: Handle, flags: u32, out: Out<Handle>) -> Result {
    out.require(5)?;
    let ia = Ia::named_by(ia)?;
    let mut state = ia.lock();
    cno.given().map(|cno| state.events.cnos.get(cno)).transpose()?;
    let evd = state.events.evds.insert(Evd::new(qlen, flags)?)?;
    state.events.attach(evd, cno)?;
    if flags & EVD_ASYNC_FLAG != 0 && state.events.async_evd == Handle::NULL {
        state.events.async_evd = evd;
    }
    out.put(5, evd)
}

pub fn query(handle: Handle, _mask: u32, out: Out<EvdParam>) -> Result {
    let ia = Ia::of(handle)?;
    let state = ia.lock();
    let evd = state.events.evds.get(handle)?;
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
    let ia = Ia::of(handle)?;
    ia.lock().events.attach(handle, cno)
}

/// Changes a setting, and lets its waiter and its CNO see that.
fn adjust(handle: Handle, change: impl FnOnce(&mut Evd)) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    let evd = state.events.evds.get_mut(handle)?;
    change(evd);
    let cno = evd.cno;
    state.events.waiters.wake(handle);
    state.events.trigger_afresh(cno);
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
    let (ia, qlen) = (Ia::of(handle)?, checked_qlen(qlen)?);
    let mut state = ia.lock();
    let evd = state.events.evds.get_mut(handle)?;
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
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    let possible = 1..=state.events.evds.get(handle)?.qlen;
    let threshold = usize::try_from(threshold).ok().filter(|count| possible.contains(count));
    let threshold = threshold.ok_or(Code::argument(3))?;
    if state.events.waiters.has(handle) {
        return Err(Code::state(INVALID_STATE_EVD_WAITER));
    }
    let event = ia.wait(&mut state, handle, duration(timeout), |state| {
        match state.events.evds.get(handle)? {
            evd if !evd.waitable => Err(Code::state(INVALID_STATE_EVD_UNWAITABLE)),
            evd if evd.events.len() < threshold => Ok(None),
            _ => state.events.next(handle),
        }
    })?;
    more.set(state.events.evds.get(handle)?.events.len() as i32);
    out.put(4, event.ok_or(Code::new(TIMEOUT_EXPIRED, 0))?)
}

pub fn dequeue(handle: Handle, out: Out<Event>) -> Result {
    out.require(2)?;
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    if state.events.evds.get(handle)?.events.is_empty() {
        state.dispatch();
    }
    if let Some(event) = state.events.next(handle)? {
        mix_shm::poll_succeeded();
        return out.put(2, event);
    }
    drop(state);
    mix_shm::poll_missed();
    Err(Code::EMPTY)
}

pub fn post_se(handle: Handle, posted: In<Event>) -> Result {
    let (ia, posted) = (Ia::of(handle)?, posted.get(2)?);
    let mut state = ia.lock();
    state.events.check(handle, EVD_SOFTWARE_FLAG, INVALID_HANDLE1)?;
    if posted.event_number != SOFTWARE_EVENT {
        return Err(Code::argument(2));
    }
    let evd = state.events.evds.get(handle)?;
    if evd.events.len() >= evd.qlen {
        return Err(Code::new(QUEUE_FULL, 0));
    }
    state.events.deliver(handle, event(SOFTWARE_EVENT, posted.event_data));
    Ok(())
}

pub fn free(handle: Handle) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    match state.events.evds.get(handle)? {
        evd if evd.users > 0 => return Err(Code::state(INVALID_STATE_EVD_IN_USE)),
        _ if state.events.waiters.has(handle) => return Err(Code::state(INVALID_STATE_EVD_WAITER)),
        _ if handle == state.events.async_evd => state.events.async_evd = Handle::NULL,
        _ => {}
    }
    state.events.attach(handle, Handle::NULL)?;
    state.events.evds.remove(handle).map(drop)
}
