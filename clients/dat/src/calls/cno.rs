//! Consumer notification objects: waiting on several EVDs, by a call, an agent or a descriptor.

use std::os::fd::AsRawFd;

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{Agent, CnoParam, Proxy};
use crate::argument::Out;
use crate::error::{Code, Result};
use crate::ia::{Ia, duration};
use crate::state::State;
use crate::state::events::Cno;

pub fn create(ia: Handle, agent: Agent, out: Out<Handle>) -> Result {
    out.require(3)?;
    let ia = Ia::named_by(ia)?;
    let mut state = ia.lock();
    if agent.proxy_agent_func.is_some() {
        ia.start_notifier()?;
    }
    out.put(3, state.events.cnos.insert(Cno::new(agent, None))?)
}

pub fn fd_create(ia: Handle, fd: Out<i32>, out: Out<Handle>) -> Result {
    out.require(3)?;
    let ia = Ia::named_by(ia)?;
    let descriptor = mix_shm::event_fd().map_err(|_| Code::new(INSUFFICIENT_RESOURCES, 0))?;
    fd.put(2, descriptor.as_raw_fd())?;
    let mut state = ia.lock();
    ia.start_notifier()?;
    out.put(3, state.events.cnos.insert(Cno::new(Agent::default(), Some(descriptor)))?)
}

pub fn modify_agent(handle: Handle, agent: Agent) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    if agent.proxy_agent_func.is_some() {
        ia.start_notifier()?;
    }
    state.events.cnos.get_mut(handle)?.agent = agent;
    Ok(())
}

pub fn query(handle: Handle, _mask: u32, out: Out<CnoParam>) -> Result {
    let ia = Ia::of(handle)?;
    let (proxy_type, proxy) = match ia.lock().events.cnos.get(handle)? {
        Cno { descriptor: Some(fd), .. } => (PROXY_TYPE_FD, Proxy { fd: fd.as_raw_fd() }),
        Cno { agent, .. } if agent.proxy_agent_func.is_some() => {
            (PROXY_TYPE_AGENT, Proxy { agent: *agent })
        }
        _ => Default::default(),
    };
    out.put(3, CnoParam { ia_handle: ia.consumer_handle(), proxy_type, proxy })
}

pub fn wait(handle: Handle, timeout: u32, out: Out<Handle>) -> Result {
    out.put(3, Handle::NULL)?;
    let ia = Ia::of(handle)?;
    let next = |state: &mut State| Ok(state.events.cnos.get_mut(handle)?.next());
    let evd = ia.wait(&mut ia.lock(), handle, duration(timeout), next)?;
    out.put(3, evd.ok_or(Code::EMPTY)?)
}

/// Says which EVD made the descriptor readable.
pub fn trigger(handle: Handle, out: Out<Handle>) -> Result {
    out.require(2)?;
    wait(handle, 0, out)
}

pub fn free(handle: Handle) -> Result {
    let ia = Ia::of(handle)?;
    let mut state = ia.lock();
    if !state.events.cnos.get(handle)?.evds.is_empty() || state.events.waiters.has(handle) {
        return Err(Code::state(INVALID_STATE_CNO_IN_USE));
    }
    state.events.cnos.remove(handle).map(drop)
}
