//! Consumer notification objects: waiting on several EVDs, by a call, an agent or a descriptor.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{Agent, AgentFunction, CnoParam, Pointer, Proxy};
use crate::argument::Out;
use crate::dispatch::duration;
use crate::error::{Code, Result};
use crate::ia::{Ia, State};

const NO_RESOURCES: Code = Code::new(INSUFFICIENT_RESOURCES, 0);

#[derive(Default)]
pub struct Cno {
    evds: Vec<Handle>,
    /// Those with events that no waiter has been told of.
    triggered: VecDeque<Handle>,
    /// It is called once, and then has to be set again.
    agent: Agent,
    /// Readable while `triggered` holds anything.
    descriptor: Option<EventFd>,
}

/// An agent to call, with its arguments.
pub struct Call(AgentFunction, Pointer, Handle);

impl Cno {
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

    fn next(&mut self) -> Option<Handle> {
        let evd = self.triggered.pop_front();
        self.settle_descriptor();
        evd
    }
}

impl Ia {
    /// Tells the CNO of `evd`, if it has one and has events.
    pub fn trigger(&self, state: &mut State, evd: Handle) {
        let source = state.evds.get(evd).ok().filter(|evd| evd.enabled && !evd.events.is_empty());
        let Some(handle) = source.and_then(|evd| evd.cno.given()) else { return };
        let Ok(cno) = state.cnos.get_mut(handle) else { return };
        cno.add(evd);
        let agent = std::mem::take(&mut cno.agent);
        if let Some(function) = agent.proxy_agent_func {
            state.calls.push(Call(function, agent.instance_data, evd));
            state.waiters.wake(&self.client, self.handle());
        }
        state.waiters.wake(&self.client, handle);
    }

    /// Leaves a CNO triggered by exactly those EVDs that hold events. So a program that takes one
    /// event for each wake-up is woken for all of them.
    pub fn trigger_afresh(&self, state: &mut State, handle: Handle) {
        let Ok(cno) = state.cnos.get_mut(handle) else { return };
        let active = |evd: &Handle| {
            let ready = |evd: &crate::evd::Evd| evd.enabled && !evd.events.is_empty();
            state.evds.get(*evd).is_ok_and(|evd| evd.cno == handle && ready(evd))
        };
        cno.triggered.retain(active);
        cno.settle_descriptor();
        let evds = std::mem::take(&mut cno.evds);
        evds.iter().for_each(|evd| self.trigger(state, *evd));
        if let Ok(cno) = state.cnos.get_mut(handle) {
            cno.evds = evds;
        }
    }

    /// Moves `evd` to `cno`, which may be null.
    pub fn attach(&self, state: &mut State, evd: Handle, cno: Handle) -> Result {
        cno.given().map(|cno| state.cnos.get(cno)).transpose()?;
        let old = std::mem::replace(&mut state.evds.get_mut(evd)?.cno, cno);
        if let Ok(old) = state.cnos.get_mut(old) {
            old.evds.retain(|other| *other != evd);
        }
        if let Ok(new) = state.cnos.get_mut(cno) {
            new.evds.push(evd);
        }
        self.trigger_afresh(state, old);
        self.trigger(state, evd);
        Ok(())
    }

    /// Agents and descriptors must fire while the program makes no call, which takes a thread.
    fn start_notifier(self: &Arc<Self>, state: &mut State) -> Result {
        if state.notifier.is_none() {
            let ia = Arc::clone(self);
            let thread = mix_shm::spawn_helper("mpxy-cno", move || ia.notify());
            state.notifier = Some(thread.map_err(|_| NO_RESOURCES)?);
        }
        Ok(())
    }

    fn notify(&self) {
        let pending = |state: &mut State| Ok(state.calls.pop());
        loop {
            let call = self.wait(&mut self.lock(), self.handle(), None, pending);
            let Ok(Some(Call(function, data, evd))) = call else { return };
            function(data, evd);
        }
    }
}

pub fn create(ia: Handle, agent: Agent, out: Out<Handle>) -> Result {
    out.require(3)?;
    let ia = Ia::named_by(ia)?;
    let mut state = ia.lock();
    if agent.proxy_agent_func.is_some() {
        ia.start_notifier(&mut state)?;
    }
    out.put(3, state.cnos.insert(Cno { agent, ..Cno::default() })?)
}

pub fn fd_create(ia: Handle, fd: Out<i32>, out: Out<Handle>) -> Result {
    out.require(3)?;
    let ia = Ia::named_by(ia)?;
    let descriptor = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
    let descriptor = descriptor.map_err(|_| NO_RESOURCES)?;
    fd.put(2, descriptor.as_raw_fd())?;
    let mut state = ia.lock();
    ia.start_notifier(&mut state)?;
    out.put(3, state.cnos.insert(Cno { descriptor: Some(descriptor), ..Cno::default() })?)
}

pub fn modify_agent(handle: Handle, agent: Agent) -> Result {
    let ia = handle.ia()?;
    let mut state = ia.lock();
    if agent.proxy_agent_func.is_some() {
        ia.start_notifier(&mut state)?;
    }
    state.cnos.get_mut(handle)?.agent = agent;
    Ok(())
}

pub fn query(handle: Handle, _mask: u32, out: Out<CnoParam>) -> Result {
    let ia = handle.ia()?;
    let (proxy_type, proxy) = match ia.lock().cnos.get(handle)? {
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
    let ia = handle.ia()?;
    let next = |state: &mut State| Ok(state.cnos.get_mut(handle)?.next());
    let evd = ia.wait(&mut ia.lock(), handle, duration(timeout), next)?;
    out.put(3, evd.ok_or(Code::EMPTY)?)
}

/// Says which EVD made the descriptor readable.
pub fn trigger(handle: Handle, out: Out<Handle>) -> Result {
    out.require(2)?;
    wait(handle, 0, out)
}

pub fn free(handle: Handle) -> Result {
    let ia = handle.ia()?;
    let mut state = ia.lock();
    if !state.cnos.get(handle)?.evds.is_empty() || state.waiters.has(handle) {
        return Err(Code::state(INVALID_STATE_CNO_IN_USE));
    }
    state.cnos.remove(handle).map(drop)
}
