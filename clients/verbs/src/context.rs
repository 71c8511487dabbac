//! An open device: its client, and the thread that sorts the daemon's events.

use std::collections::HashMap;
use std::mem::offset_of;
use std::sync::Arc;
use std::thread::JoinHandle;

use mix_client::raw::{Arm, Client, Event, Item};
use mix_client::{ErrorKind, Opened};
use parking_lot::Mutex;
use verbs_sys::*;

use crate::channel::{Channel, Unacknowledged};
use crate::exit::LiveQps;
use crate::export::{Result, minus_one, tell};
use crate::report::Traffic;

/// Is told of each event about listeners, connection ids and queue pairs, and of the daemon's end.
pub type Observer = Box<dyn Fn(&Event) + Send + Sync>;

/// The header's inline functions look for the extended table in front of the `ibv_context`.
#[repr(C)]
pub struct Context {
    pub c: verbs_context,
    pub client: Client,
    pub events: Arc<Events>,
    pub live: Arc<LiveQps>,
    pub traffic: Option<Arc<Traffic>>,
    dispatcher: Option<JoinHandle<()>>,
}

/// An asynchronous event, with the count of the object that it is about.
struct Notice {
    event: ibv_async_event,
    unacknowledged: Option<Arc<Unacknowledged>>,
}

// SAFETY: the pointer in it is only handed back to the program.
unsafe impl Send for Notice {}

/// A context's asynchronous events.
pub struct Events {
    /// Where the core puts the events of everything in the context.
    pub queue: u32,
    notices: Channel<Notice>,
    /// The queue pairs that use a shared receive queue, by handle.
    sharing: Mutex<HashMap<u32, (usize, Arc<Unacknowledged>)>>,
}

impl Events {
    fn raise(&self, event_type: u32) {
        let event = ibv_async_event { element: ibv_async_element { port_num: 1 }, event_type };
        self.notices.push(Notice { event, unacknowledged: None });
    }

    /// Notes a queue pair that uses a shared receive queue.
    pub fn add_sharer(&self, handle: u32, qp: *mut ibv_qp) {
        self.sharing.lock().insert(handle, (qp.expose_provenance(), Arc::default()));
    }

    /// Tells the program that a failed queue pair will take no more shared receives.
    pub fn qp_failed(&self, handle: u32) {
        if let Some((qp, unacknowledged)) = self.sharing.lock().get(&handle) {
            let element = ibv_async_element { qp: std::ptr::with_exposed_provenance_mut(*qp) };
            let event = ibv_async_event { element, event_type: IBV_EVENT_QP_LAST_WQE_REACHED };
            self.notices.push(Notice { event, unacknowledged: Some(unacknowledged.clone()) });
        }
    }

    /// Withdraws a queue pair's events, and waits for those that the program has taken.
    pub fn forget_qp(&self, handle: u32) {
        loop {
            let Some((_, count)) = self.sharing.lock().get(&handle).cloned() else { return };
            count.wait();
            let mut sharing = self.sharing.lock();
            self.notices.withdraw(|notice| {
                notice.unacknowledged.as_ref().is_some_and(|its| Arc::ptr_eq(its, &count))
            });
            if count.is_settled() {
                sharing.remove(&handle);
            }
        }
    }

    /// The core delivers events under its locks, where no call can be made. So a thread does this.
    fn dispatch(&self, client: &Client, observer: Option<Observer>) {
        let mut items = Vec::new();
        loop {
            let taken = client.take(self.queue, &mut items, 64, Some(std::time::Duration::ZERO));
            for item in items.drain(..) {
                let Item::Event(event) = item else { return };
                match &*event {
                    Event::Port { active: true } => self.raise(IBV_EVENT_PORT_ACTIVE),
                    Event::Port { active: false } => self.raise(IBV_EVENT_PORT_ERR),
                    Event::Disconnected { qp, error: Some(_) } | Event::Failed { qp, .. } => {
                        self.qp_failed(*qp);
                    }
                    _ => {}
                }
                if let Some(observer) = &observer {
                    observer(&event);
                }
            }
            match taken {
                Ok(0) => std::thread::park(),
                Ok(_) => {}
                Err(error) => {
                    tell(&error);
                    self.raise(IBV_EVENT_DEVICE_FATAL);
                    let code = mix_proto::model::ErrorCode::Broken;
                    let closing = Event::Closing(mix_proto::model::Error::new(code, ""));
                    return observer.map_or((), |observer| observer(&closing));
                }
            }
        }
    }
}

impl Context {
    /// Starts serving `client`, with the device and the operations that are in `c`.
    pub fn new(mut c: verbs_context, client: Client, observer: Option<Observer>) -> Result<Self> {
        let queue = client.create_queue()?;
        let events =
            Arc::new(Events { queue, notices: Channel::new()?, sharing: Mutex::default() });
        c.context.async_fd = events.notices.descriptor();
        // Programs duplicate this one, to share the device. They learn at the next step that they cannot.
        c.context.cmd_fd = c.context.async_fd;
        let dispatcher = mix_shm::spawn_helper("mpxy-verbs", {
            let (events, client) = (events.clone(), client.clone());
            move || events.dispatch(&client, observer)
        })?;
        let thread = dispatcher.thread().clone();
        let (live, traffic) = (LiveQps::new(client.clone()), Traffic::of_process());
        let context = Self { c, client, events, live, traffic, dispatcher: Some(dispatcher) };
        context.client.set_notifier(queue, Some(Box::new(move |_| thread.unpark())))?;
        context.client.arm(queue, Arm::Always)?;
        context.client.set_news_queue(Some(queue))?;
        Ok(context)
    }

    /// Hands it to the program.
    pub fn into_c(self) -> *mut ibv_context {
        Box::into_raw(Box::new(self)).wrapping_byte_add(offset_of!(verbs_context, context)).cast()
    }

    pub fn behind(context: *mut ibv_context) -> *mut Self {
        context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast()
    }

    /// # Safety
    /// It came from [`Self::into_c`], and stays open for `'a`.
    #[inline]
    pub unsafe fn of<'a>(context: *mut ibv_context) -> &'a Self {
        // SAFETY: as the caller promises.
        unsafe { &*Self::behind(context) }
    }

    #[inline]
    pub fn info(&self) -> &Opened {
        self.client.info()
    }

    /// Whether it was opened by the parent of this process.
    pub fn is_inherited(&self) -> bool {
        self.client.check().is_err_and(|error| error.kind() == ErrorKind::Forked)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.live.disconnect();
        if let Some(dispatcher) = self.dispatcher.take() {
            // Anything but an event ends the thread.
            let _ = self.client.notify(self.events.queue, 0);
            dispatcher.thread().unpark();
            let _ = dispatcher.join();
        }
    }
}

/// The outcome of freeing something. A forked child that tidies up its copies of its parent's
/// objects succeeds, and leaves them alone: that gives `false`.
pub fn freed(outcome: mix_client::Result<()>) -> Result<bool> {
    match outcome {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::Forked => Ok(false),
        Err(error) => Err(error.into()),
    }
}

export! {
    "IBVERBS_1.1" fn ibv_get_async_event(
        context: *mut ibv_context,
        event: *mut ibv_async_event,
    ) -> i32 {
        let claim = |notice: &Notice| notice.unacknowledged.iter().for_each(|count| count.add());
        let notice = Context::of(context).events.notices.take(claim);
        minus_one(|| notice.map(|notice| event.write(notice.event)))
    }

    "IBVERBS_1.1" fn ibv_ack_async_event(event: &ibv_async_event) {
        if event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED {
            let qp = &*event.element.qp;
            if let Some((_, count)) = Context::of(qp.context).events.sharing.lock().get(&qp.handle) {
                count.acknowledge(1);
            }
        }
    }
}
