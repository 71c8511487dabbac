//! Connection ids: what they hold, and their life.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use verbs_sys::*;

use super::header::Header;
use super::manager::{Manager, refuse};
use super::route::{CmEvent, EventChannel, Route};
use super::sockaddr;
use crate::device::{free_list, list};
use crate::export::{Errno, Result, UNSUPPORTED, minus_one, pointer, require};
use crate::query::{self, PKEY, PORT};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    Connecting,
    /// The peer has accepted, and the program is to call `rdma_establish`.
    Responded,
    /// With the daemon's name for the request, which awaits the program's answer.
    Requested(u32),
    Accepting,
    Connected,
    /// It was connected, and the program has been told of the end.
    Disconnected,
    /// It never connected.
    Failed,
}

#[derive(Default)]
pub struct State {
    pub phase: Phase,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    /// The daemon's listener for the port that it has bound.
    pub listener: Option<u32>,
    /// The daemon's id.
    pub connection: Option<u32>,
    /// The peer's request or reply.
    pub peer: Option<Header>,
    /// Reads and atomics at once, as agreed: those that it serves, and its own.
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub ack_timeout: Option<u8>,
    /// For the queue pairs that `rdma_get_request` makes.
    pub template: Option<ibv_qp_init_attr>,
}

#[repr(C)]
pub struct Id {
    pub c: rdma_cm_id,
    pub manager: &'static Manager,
    pub route: Arc<Route>,
    /// Whether its channel is its own, so that its calls wait for their events.
    pub synchronous: bool,
    path: ibv_sa_path_rec,
    state: Mutex<State>,
}

/// An id with its state locked. Only its holder writes to the fields that the program sees.
pub struct Locked<'a> {
    id: *mut Id,
    pub state: MutexGuard<'a, State>,
}

impl std::ops::Deref for Locked<'_> {
    type Target = Id;

    fn deref(&self) -> &Id {
        // SAFETY: as the caller of `Id::lock` promised.
        unsafe { &*self.id }
    }
}

impl Locked<'_> {
    pub fn as_c(&self) -> *mut rdma_cm_id {
        self.id.cast()
    }

    pub fn public(&mut self) -> &mut rdma_cm_id {
        // SAFETY: as the caller of `Id::lock` promised, and we hold the lock.
        unsafe { &mut (*self.id).c }
    }

    /// Ties it to the device.
    pub fn attach(&mut self) -> Result<()> {
        if self.c.pd.is_null() {
            self.public().pd = self.manager.domain()?;
        }

        let (verbs, gid) = (self.manager.verbs, query::gid(self.manager.context().info()));
        let c = self.public();
        (c.verbs, c.port_num) = (verbs, PORT);
        (c.route.addr.addr.sgid, c.route.addr.addr.pkey) = (gid, PKEY);
        Ok(())
    }

    pub fn set_source(&mut self, source: SocketAddr) {
        self.state.source = Some(source);
        self.public().route.addr.src_storage = sockaddr::storage(source).0;
    }

    pub fn set_destination(&mut self, destination: SocketAddr, daemon: ibv_gid) {
        self.state.destination = Some(destination);
        let addresses = &mut self.public().route.addr;
        (addresses.dst_storage, addresses.addr.dgid) = (sockaddr::storage(destination).0, daemon);
    }

    pub fn set_path(&mut self) {
        const EXACTLY: u8 = 2;
        const RATE_40_GBPS: u8 = 7;
        let rdma_ib_addr { sgid, dgid, pkey } = self.c.route.addr.addr;
        let path = ibv_sa_path_rec {
            sgid,
            dgid,
            pkey,
            hop_limit: 255,
            reversible: 1,
            numb_path: 1,
            mtu_selector: EXACTLY,
            mtu: IBV_MTU_4096 as u8,
            rate_selector: EXACTLY,
            rate: RATE_40_GBPS,
            packet_life_time_selector: EXACTLY,
            packet_life_time: 18,
            ..Default::default()
        };
        // SAFETY: as the caller of `Id::lock` promised, and we hold the lock.
        unsafe {
            (*self.id).path = path;
            (*self.id).c.route.path_rec = &raw mut (*self.id).path;
        }
        self.public().route.num_paths = 1;
    }

    pub fn unbind(&mut self) {
        if let Some(listener) = self.state.listener.take() {
            self.manager.unbind(listener, &self.route);
        }
    }

    /// Ends whatever it has in the daemon but its port.
    pub fn hang_up(&mut self) {
        if let Phase::Requested(request) = self.state.phase {
            let _ = self.manager.client().reject(request, true, &[]);
        }
        if let Some(connection) = self.state.connection.take() {
            self.manager.remove_connection(connection);
        }
    }
}

impl Id {
    /// # Safety
    /// `channel` is one of ours, or null for an id that is synchronous.
    pub unsafe fn create(
        manager: &'static Manager,
        channel: *mut EventChannel,
        context: *mut c_void,
        port_space: u32,
    ) -> Result<*mut Self> {
        let qp_type = match port_space {
            RDMA_PS_TCP => IBV_QPT_RC,
            RDMA_PS_UDP => IBV_QPT_UD,
            RDMA_PS_IB | RDMA_PS_IPOIB => return Err(UNSUPPORTED),
            _ => return Err(crate::export::INVALID),
        };
        let synchronous = channel.is_null();
        let channel = if synchronous { EventChannel::create()? } else { channel };
        let c = rdma_cm_id {
            channel: channel.cast(),
            context,
            ps: port_space,
            qp_type,
            ..Default::default()
        };
        let mut id = Box::<Self>::new_uninit();
        // SAFETY: as the caller promises.
        let route = Route::new(id.as_mut_ptr().cast(), unsafe { &*channel });
        let (path, state) = Default::default();
        Ok(Box::into_raw(Box::write(id, Self { c, manager, route, synchronous, path, state })))
    }

    /// # Safety
    /// It is one of ours, and lives for `'a`.
    pub unsafe fn lock<'a>(id: *mut Self) -> Locked<'a> {
        // SAFETY: as the caller promises.
        Locked { id, state: unsafe { (*id).state.lock() } }
    }

    pub fn is_datagram(&self) -> bool {
        self.c.ps == RDMA_PS_UDP
    }

    /// Acknowledges the event that a synchronous call has left in it.
    ///
    /// # Safety
    /// It is one of ours.
    pub unsafe fn release_event(id: *mut Self) {
        // SAFETY: as the caller promises, and only our own events are put there.
        unsafe {
            let event = std::mem::take(&mut (*id).c.event);
            if !event.is_null() {
                drop(Box::from_raw(event.cast::<CmEvent>()));
            }
        }
    }
}

export! {
    "RDMACM_1.0" fn rdma_get_devices(count: Option<&mut c_int>) -> *mut *mut ibv_context {
        let verbs = pointer(|| Ok(Manager::get()?.verbs));
        if !verbs.is_null() {
            return list(Some(verbs), count);
        }
        if let Some(count) = count {
            *count = 0;
        }
        std::ptr::null_mut()
    }

    "RDMACM_1.0" fn rdma_free_devices(list: *mut *mut ibv_context) {
        free_list(list);
    }

    "RDMACM_1.0" fn rdma_create_id(
        channel: *mut EventChannel,
        made: *mut *mut Id,
        context: *mut c_void,
        port_space: u32,
    ) -> c_int {
        minus_one(|| Id::create(Manager::get()?, channel, context, port_space).map(|id| made.write(id)))
    }

    "RDMACM_1.0" fn rdma_destroy_id(id: *mut Id) -> c_int {
        minus_one(|| {
            let manager = (*id).manager;
            if manager.context().is_inherited() {
                return Ok(());
            }
            let mut locked = Id::lock(id);
            locked.unbind();
            locked.hang_up();
            locked.state.phase = Phase::Failed;
            drop(locked);
            for request in (*id).route.close() {
                refuse(manager.client(), request);
            }
            Id::release_event(id);
            let route = (*id).route.clone();
            route.unacknowledged.wait();
            let id = Box::from_raw(id);
            if id.synchronous {
                drop(Box::from_raw(id.c.channel.cast::<EventChannel>()));
            }
            Ok(())
        })
    }

    "RDMACM_1.0" fn rdma_migrate_id(id: *mut Id, channel: *mut EventChannel) -> c_int {
        minus_one(|| {
            let (was_synchronous, synchronous) = ((*id).synchronous, channel.is_null());
            require(!(was_synchronous && synchronous))?;
            let channel = if synchronous { EventChannel::create()? } else { channel };
            (*id).route.redirect(&*channel);
            let old = std::mem::replace(&mut Id::lock(id).public().channel, channel.cast());
            (*id).synchronous = synchronous;
            if was_synchronous {
                Id::release_event(id);
                drop(Box::from_raw(old.cast::<EventChannel>()));
            }
            Ok(())
        })
    }

    "RDMACM_1.0" fn rdma_set_option(id: *mut Id, level: c_int, name: c_int, value: *mut u8, len: usize) -> c_int {
        minus_one(|| match (level, name) {
            // The daemon chooses the path, and a port is free as soon as its id has gone.
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => require(len == 1),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR | RDMA_OPTION_ID_AFONLY) => {
                require(len == size_of::<c_int>())
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
                require(len == 1 && !(*id).is_datagram())?;
                Id::lock(id).state.ack_timeout = Some(value.read().min(31));
                Ok(())
            }
            _ => Err(Errno::ENOSYS.into()),
        })
    }

    /// The connection does not wait to be told that data has come.
    "RDMACM_1.0" fn rdma_notify(_: *mut Id, event: u32) -> c_int {
        minus_one(|| require(event == IBV_EVENT_COMM_EST))
    }

    "RDMACM_1.0" fn rdma_get_src_port(id: *mut Id) -> u16 {
        Id::lock(id).state.source.map_or(0, |address| address.port().to_be())
    }

    "RDMACM_1.0" fn rdma_get_dst_port(id: *mut Id) -> u16 {
        Id::lock(id).state.destination.map_or(0, |address| address.port().to_be())
    }
}
