//! The interface adapter: one client of the daemon, and everything made on it.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::Arc;
use std::thread::JoinHandle;

use mix_client::raw::{Client, Item};
use mix_client::{Dialect, Landing};
use parking_lot::{Mutex, MutexGuard};
use slab::Slab;

use crate::abi::Handle;
use crate::abi::constants::*;
use crate::abi::structs::{IaAttr, Pointer, ProviderAttr};
use crate::address::Address;
use crate::argument::{Out, Text};
use crate::attributes::{self, Named};
use crate::cno::{Call, Cno};
use crate::dispatch::Waiters;
use crate::ep::Ep;
use crate::error::{Code, Result, report};
use crate::evd::Evd;
use crate::handle::{Header, Pool};
use crate::listen::{Cr, ServicePoint};
use crate::memory::{Lmr, Pz};
use crate::provider::{self, Provider};
use crate::receive::Posted;
use crate::srq::Srq;

/// Every open IA. Handles refer to theirs weakly.
static OPEN: Mutex<Vec<Arc<Ia>>> = Mutex::new(Vec::new());

pub struct Ia {
    header: Header,
    pub provider: Arc<Provider>,
    pub dialect: Dialect,
    pub client: Client,
    /// The library's queue that everything reports to.
    pub queue: u32,
    pub address: Address,
    pub named: Named,
    state: Mutex<State>,
}

/// What the IA's lock guards.
pub struct State {
    pub pzs: Pool<Pz>,
    pub lmrs: Pool<Lmr>,
    pub evds: Pool<Evd>,
    pub cnos: Pool<Cno>,
    pub eps: Pool<Ep>,
    pub srqs: Pool<Srq>,
    pub psps: Pool<ServicePoint>,
    pub rsps: Pool<ServicePoint>,
    pub crs: Pool<Cr>,
    /// From the library's handles to ours.
    pub by_region: BTreeMap<u32, Handle>,
    pub by_qp: BTreeMap<u32, Handle>,
    pub by_listener: BTreeMap<u32, Handle>,
    /// Receives that have not completed, by the id that they were posted with.
    pub receives: Slab<Posted>,
    pub receives_ever: u64,
    pub async_evd: Handle,
    pub waiters: Waiters,
    /// Kept for its capacity.
    pub items: Vec<Item>,
    /// The thread that serves CNOs with an agent or a descriptor, and its work.
    pub notifier: Option<JoinHandle<()>>,
    pub calls: Vec<Call>,
    /// No more events will come: the daemon is gone, or the IA is closed.
    pub over: bool,
}

impl State {
    fn new(ia: &Header) -> Self {
        Self {
            pzs: Pool::new(ia, HANDLE_TYPE_PZ, INVALID_HANDLE_PZ),
            lmrs: Pool::new(ia, HANDLE_TYPE_LMR, INVALID_HANDLE_LMR),
            evds: Pool::new(ia, HANDLE_TYPE_EVD, INVALID_HANDLE1),
            cnos: Pool::new(ia, HANDLE_TYPE_CNO, INVALID_HANDLE_CNO),
            eps: Pool::new(ia, HANDLE_TYPE_EP, INVALID_HANDLE_EP),
            srqs: Pool::new(ia, HANDLE_TYPE_SRQ, INVALID_HANDLE_SRQ),
            psps: Pool::new(ia, HANDLE_TYPE_PSP, INVALID_HANDLE_PSP),
            rsps: Pool::new(ia, HANDLE_TYPE_RSP, INVALID_HANDLE_RSP),
            crs: Pool::new(ia, HANDLE_TYPE_CR, INVALID_HANDLE_CR),
            by_region: BTreeMap::new(),
            by_qp: BTreeMap::new(),
            by_listener: BTreeMap::new(),
            receives: Slab::new(),
            receives_ever: 0,
            async_evd: Handle::NULL,
            waiters: Waiters::default(),
            items: Vec::new(),
            notifier: None,
            calls: Vec::new(),
            over: false,
        }
    }

    /// Whether the consumer has anything left to free. The rest hangs on these.
    fn is_in_use(&self) -> bool {
        let own_evds = usize::from(self.async_evd.given().is_some());
        self.pzs.count() + self.cnos.count() + self.eps.count() > 0 || self.evds.count() > own_evds
    }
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
        let ia = Arc::new_cyclic(|ia| {
            let table = &raw const provider.table as Pointer;
            let header = Header::new(table, ia.clone(), HANDLE_TYPE_IA);
            let state = Mutex::new(State::new(&header));
            let address = Address::local(client.info(), dialect);
            let named = Named::new(client.info(), dialect);
            Self { header, provider, dialect, client, queue, address, named, state }
        });
        OPEN.lock().push(Arc::clone(&ia));
        Ok(ia)
    }

    /// The IA that `handle` is, and not just belongs to.
    pub fn named_by(handle: Handle) -> Result<Arc<Self>> {
        let ia = handle.ia().ok().filter(|ia| ia.handle() == handle);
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

    /// Frees whatever would let the daemon reach the program's memory or its services. The rest
    /// goes with the link.
    fn tear_down(&self, state: &mut State) {
        for listener in state.by_listener.keys() {
            let _ = self.client.unlisten(*listener);
        }
        for qp in state.by_qp.keys() {
            let _ = self.client.destroy_qp(*qp);
        }
        for (_, srq) in state.srqs.iter() {
            let _ = self.client.destroy_srq(srq.id);
        }
        for (region, lmr) in std::mem::take(&mut state.by_region) {
            let _ = self.client.deregister(region);
            let _ = state.lmrs.remove(lmr);
        }
    }
}

pub fn open(name: Text, qlen: i32, async_evd: Out<Handle>, out: Out<Handle>) -> Result {
    out.require(4)?;
    // Anything else says that the consumer has its own, or will create one.
    let wanted = async_evd.as_input().get(3)? == Handle::NULL;
    let evd = wanted.then(|| Evd::new(qlen.max(1), EVD_ASYNC_FLAG)).transpose()?;
    let ia = Ia::open(name.get().ok_or(Code::argument(1))?)?;
    if let Some(evd) = evd {
        let mut state = ia.lock();
        state.async_evd = state.evds.insert(evd)?;
        async_evd.set(state.async_evd);
    }
    out.put(4, ia.handle())
}

pub fn query(
    handle: Handle,
    async_evd: Out<Handle>,
    _ia_mask: u64,
    ia_attr: Out<IaAttr>,
    _provider_mask: u64,
    provider_attr: Out<ProviderAttr>,
) -> Result {
    let ia = Ia::named_by(handle)?;
    async_evd.set(ia.lock().async_evd);
    ia_attr.set(attributes::of_ia(&ia));
    provider_attr.set(attributes::of_provider(&ia));
    Ok(())
}

pub fn close(handle: Handle, flags: u32) -> Result {
    let ia = Ia::named_by(handle)?;
    let mut state = ia.lock();
    match flags {
        CLOSE_GRACEFUL_FLAG if state.is_in_use() => {
            return Err(Code::state(INVALID_STATE_IA_IN_USE));
        }
        CLOSE_GRACEFUL_FLAG | CLOSE_ABRUPT_FLAG => {}
        _ => return Err(Code::argument(2)),
    }
    state.over = true;
    state.waiters.wake_all(&ia.client);
    ia.tear_down(&mut state);
    let notifier = state.notifier.take();
    drop(state);
    // An agent may close its own IA, and a forked child has no such thread.
    let elsewhere = |thread: &JoinHandle<()>| thread.thread().id() != std::thread::current().id();
    let forked =
        ia.client.check().is_err_and(|error| error.kind() == mix_client::ErrorKind::Forked);
    if let Some(thread) = notifier.filter(|thread| elsewhere(thread) && !forked) {
        let _ = thread.join();
    }
    OPEN.lock().retain(|other| !Arc::ptr_eq(other, &ia));
    Ok(())
}

pub fn ha_related(_: Handle, _name: Text, answer: Out<u32>) -> Result {
    answer.put(3, 0)
}
