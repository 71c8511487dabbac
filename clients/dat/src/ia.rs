//! The interface adapter: one client of the daemon, and the lock on everything made on it.

use std::ffi::CStr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mix_client::raw::Client;
use mix_client::{Dialect, ErrorKind, Landing};
use parking_lot::{Mutex, MutexGuard};

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::Pointer;
use crate::address::Address;
use crate::argument::In;
use crate::attributes::Named;
use crate::error::{Code, Result, report};
use crate::handle::{Header, owner};
use crate::provider::{self, Provider};
use crate::state::State;
use crate::state::events::Call;

/// Every open IA. Handles refer to theirs weakly.
static OPEN: Mutex<Vec<Arc<Ia>>> = Mutex::new(Vec::new());

/// A DAT timeout, which counts microseconds.
pub fn duration(timeout: u32) -> Option<Duration> {
    (timeout != TIMEOUT_INFINITE).then(|| Duration::from_micros(timeout.into()))
}

pub struct Ia {
    /// This and the address are boxed, since the state points to them before the IA has its place.
    header: Box<Header>,
    pub address: Box<Address>,
    pub provider: Arc<Provider>,
    pub dialect: Dialect,
    pub client: Client,
    /// The library's queue that everything reports to.
    pub queue: u32,
    pub named: Named,
    state: Mutex<State>,
    /// The thread that serves CNOs with an agent or a descriptor.
    notifier: Mutex<Option<JoinHandle<()>>>,
}

impl Ia {
    /// Attaches to the daemon that the `dat.conf` line called `name` asks for.
    pub fn open(name: &CStr) -> Result<Arc<Self>> {
        let provider = provider::find(name)?;
        let refuse =
            |why: &dyn std::fmt::Display| report(format_args!("cannot open {name:?}: {why}"));
        let parameters = provider.parameters.as_ref().inspect_err(|why| refuse(why));
        let parameters = parameters.map_err(|_| Code::argument(1))?;
        let client = Client::open(&parameters.options).inspect_err(|why| refuse(why))?;
        let (dialect, queue) = (parameters.dialect, client.create_queue()?);
        client.set_news_queue(Some(queue))?;
        let ia = Arc::<Self>::new_cyclic(|ia| {
            let table = &raw const provider.table as Pointer;
            let header = Box::new(Header::new(table, ia.clone(), HANDLE_TYPE_IA));
            let address = Box::new(Address::local(client.info(), dialect));
            let state = Mutex::new(State::new(&header, &client, queue, address.pointer()));
            let (named, notifier) = (Named::new(client.info(), dialect), Mutex::new(None));
            Self { header, address, provider, dialect, client, queue, named, state, notifier }
        });
        OPEN.lock().push(Arc::clone(&ia));
        Ok(ia)
    }

    /// The IA that `handle` belongs to.
    pub fn of(handle: Handle) -> Result<Arc<Self>> {
        owner(handle)?.downcast().map_err(|_| Code::new(INVALID_HANDLE, INVALID_HANDLE1))
    }

    /// The IA that `handle` is, and not just belongs to.
    pub fn named_by(handle: Handle) -> Result<Arc<Self>> {
        let ia = Self::of(handle).ok().filter(|ia| ia.handle() == handle);
        ia.ok_or(Code::new(INVALID_HANDLE, INVALID_HANDLE_IA))
    }

    pub fn handle(&self) -> Handle {
        self.header.handle()
    }

    pub fn consumer_handle(&self) -> Handle {
        provider::consumer_handle(self.handle())
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Stock SCM and UCM peers write straight into the target.
    pub fn landing(&self) -> Landing {
        if self.dialect == Dialect::Mcm { Landing::Staged } else { Landing::Direct }
    }

    /// Private data from the arguments before and at `position`.
    pub fn private<'a>(&self, size: i32, data: &'a In<u8>, position: u32) -> Result<&'a [u8]> {
        if size > self.dialect.max_private_data() as i32 {
            return Err(Code::argument(position - 1));
        }
        data.slice(size, position)
    }

    /// Dispatches and sleeps until `ready` gives something; `None` if time runs out first.
    /// Whatever may change its answer must wake the waiters `on` that handle.
    pub fn wait<T>(
        &self,
        state: &mut MutexGuard<State>,
        on: Handle,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut State) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if let Some(found) = ready(state)? {
            return Ok(Some(found));
        }
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        loop {
            state.dispatch();
            if let Some(found) = ready(state)? {
                return Ok(Some(found));
            }
            if state.over {
                return Err(Code::new(ABORT, 0));
            }
            match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                Some(Duration::ZERO) => return Ok(None),
                left => self.sleep(state, on, left)?,
            }
        }
    }

    fn sleep(&self, state: &mut MutexGuard<State>, on: Handle, limit: Option<Duration>) -> Result {
        let bell = state.events.waiters.enter(on);
        let woken = bell.map(|bell| {
            let woken =
                MutexGuard::unlocked(state, || self.client.wait_any(&[self.queue, bell], 1, limit));
            state.events.waiters.leave(bell);
            woken
        });
        match woken {
            // The next dispatch reports that the daemon is gone.
            Err(_) if self.client.check().is_err() => Ok(()),
            Err(code) => Err(code),
            Ok(Err(error))
                if !matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::DaemonGone) =>
            {
                Err(error.into())
            }
            Ok(_) => Ok(()),
        }
    }

    /// Agents and descriptors must fire while the program makes no call, which takes a thread.
    pub fn start_notifier(self: &Arc<Self>) -> Result {
        let mut notifier = self.notifier.lock();
        if notifier.is_none() {
            let ia = Arc::clone(self);
            let thread = mix_shm::spawn_helper("mpxy-cno", move || ia.call_agents());
            *notifier = Some(thread.map_err(|_| Code::new(INSUFFICIENT_RESOURCES, 0))?);
        }
        Ok(())
    }

    fn call_agents(&self) {
        let pending = |state: &mut State| Ok(state.events.calls.pop());
        loop {
            let call = self.wait(&mut self.lock(), self.handle(), None, pending);
            let Ok(Some(Call(function, data, evd))) = call else { return };
            function(data, evd);
        }
    }

    /// With `graceful`, only if the consumer has freed everything.
    pub fn close(self: &Arc<Self>, graceful: bool) -> Result {
        let mut state = self.lock();
        if graceful && state.is_in_use() {
            return Err(Code::state(INVALID_STATE_IA_IN_USE));
        }
        state.close();
        drop(state);
        // An agent may close its own IA, and a forked child has no such thread.
        let elsewhere =
            |thread: &JoinHandle<()>| thread.thread().id() != std::thread::current().id();
        let forked = self.client.check().is_err_and(|error| error.kind() == ErrorKind::Forked);
        let notifier = self.notifier.lock().take();
        if let Some(thread) = notifier.filter(|thread| elsewhere(thread) && !forked) {
            let _ = thread.join();
        }
        OPEN.lock().retain(|other| !Arc::ptr_eq(other, self));
        Ok(())
    }
}
