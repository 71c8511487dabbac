//! Registering and deregistering a client's memory, both of which may have to wait.

use std::time::{Duration, Instant};

use mix_proto::model::{Access, Backing, Error, ErrorCode, KeyChoice, Reply, Status};
use saved_state as saved;

use super::endpoints::Endpoints;
use crate::budget::{Receipt, Resource};
use crate::context::Context;
use crate::domain::{Domain, Domains, Landing};
use crate::env::Platform;
use crate::fabric::{Fabric, Registered, Registration};
use crate::handover::damaged;
use crate::memory::Memory;
use crate::regions::{Region, RegionInfo, Store};
use crate::table::{Table, unknown_handle};
use crate::traffic::{Fault, Stage};

/// The token of a deregistration that nobody waits for.
pub const NOBODY: u64 = u64::MAX;
const PAGE: u64 = 4096;
/// What a region holds of the daemon's memory, in our tables and the fabric's.
const FOOTPRINT: u64 = 512;
/// How long a deregistration waits for the client's own requests. The program may know that one
/// is over before its acknowledgement reaches us.
const OWN_PATIENCE: Duration = Duration::from_millis(250);
/// How long it waits for peers.
const PEER_PATIENCE: Duration = Duration::from_secs(10);

fn invalid<T>(text: impl Into<String>) -> Result<T, Error> {
    Err(Error::new(ErrorCode::Invalid, text))
}

/// What the fabric is to register for a shared region.
fn registration<P: Platform>(
    cx: &Context<P>,
    domain: Domain,
    (addr, len): (u64, u64),
    access: Access,
    (memory, offset): (&P::Memory, u64),
) -> Registration<P::Memory> {
    // In a staged domain the fabric only works on it for us. Peers go through our own key.
    let mut what = cx.env.registration(domain.fabric, memory, (offset, len), Access::LOCAL_WRITE);
    if domain.landing == Landing::Direct {
        let written = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        (what.addr, what.access) =
            (addr, if written { access | Access::LOCAL_WRITE } else { access });
    }
    what
}

pub fn save_region<M>(
    region: &Region<M>,
    export: impl FnOnce(&M) -> Vec<saved::Piece>,
) -> saved::Region {
    let Region { domain, addr, len, access, key, revoked, .. } = *region;
    let store = match &region.store {
        Store::Shared { memory, offset, relaxed, .. } => {
            saved::Store::Shared { pieces: export(memory), offset: *offset, relaxed: *relaxed }
        }
        Store::Ordinary(window) => saved::Store::Ordinary { window: *window },
    };
    saved::Region { domain, addr, len, access: access.bits(), key, store, revoked }
}

/// Registers a client's regions again, under their handles and keys. The shared ones take `memories`.
pub fn restore_regions<P: Platform>(
    cx: &mut Context<P>,
    domains: &Domains,
    saved: saved::Table<saved::Region>,
    memories: Vec<P::Memory>,
) -> Result<(), Error> {
    let mut memories = memories.into_iter();
    let table = Table::restore(saved, |handle, saved| {
        let saved::Region { domain, addr, len, access, key, store, revoked } = saved;
        let (owner, access) = (domains.get(domain)?, Access::from_bits_truncate(access));
        let direct = owner.landing == Landing::Direct;
        let store = match store {
            saved::Store::Ordinary { window } => Store::Ordinary(window),
            saved::Store::Shared { offset, relaxed, .. } => {
                let memory = memories.next().ok_or_else(damaged)?;
                let pinned = cx.client.identity.budget.take(Resource::Pinned, len)?;
                let what = registration(cx, owner, (addr, len), access, (&memory, offset));
                let fabric = &mut *cx.env.fabric;
                let registered =
                    if direct { fabric.register_as(what, key) } else { fabric.register(what) };
                let id = registered?.id;
                if relaxed {
                    fabric.relax_order(id);
                }
                Store::Shared { memory, offset, fabric: id, pinned, relaxed }
            }
        };
        if !direct && !revoked {
            cx.client.regions.publish(domain, key, handle);
        }
        let footprint = cx.client.identity.budget.take(Resource::Memory, FOOTPRINT)?;
        // The requests that name it are counted as they are restored.
        let mut region =
            Region::new(RegionInfo { domain, addr, len, access, key }, store, footprint);
        region.revoked = revoked;
        Ok(region)
    })?;
    cx.client.regions.table = table;
    Ok(())
}

/// A region that is checked and paid for, and lacks only its memory.
pub struct NewRegion {
    domain: Domain,
    addr: u64,
    len: u64,
    access: Access,
    key: u32,
    footprint: Receipt,
}

/// A shared region that the fabric is registering.
pub struct Registering<M> {
    region: NewRegion,
    memory: M,
    offset: u64,
    pinned: Receipt,
}

/// How far [`NewRegion::back`] got.
pub enum Backed<M> {
    Done(Reply),
    Pending(Box<Registering<M>>),
}

impl NewRegion {
    pub fn check<P: Platform>(
        cx: &mut Context<P>,
        domain: Domain,
        (addr, len): (u64, u64),
        access: Access,
        key: KeyChoice,
    ) -> Result<Self, Error> {
        let (regions, identity) = (&cx.client.regions, &cx.client.identity);
        regions.table.check_room(identity.limits.regions_per_client, "regions")?;
        if len == 0 || addr.checked_add(len).is_none() {
            return invalid(format!(
                "a region of {len} bytes at {addr:#x} is empty or wraps around"
            ));
        }
        let key = match key {
            KeyChoice::Client(key) if key == 0 || regions.has_key(domain.handle, key) => {
                return invalid(format!("key {key:#x} is 0 or in use"));
            }
            KeyChoice::Client(key) => key,
            KeyChoice::Daemon => loop {
                match cx.env.random_key() {
                    key if regions.has_key(domain.handle, key) => {}
                    key => break key,
                }
            },
        };
        let footprint = identity.budget.take(Resource::Memory, FOOTPRINT)?;
        Ok(Self { domain, addr, len, access, key, footprint })
    }

    /// Puts memory behind it.
    pub fn back<P: Platform>(
        self,
        cx: &mut Context<P>,
        domains: &mut Domains,
        backing: Backing<P::Memory>,
    ) -> Result<Backed<P::Memory>, Error> {
        let Self { domain, addr, len, access, .. } = self;
        let direct = domain.landing == Landing::Direct;
        let (memory, offset) = match backing {
            Backing::Window(start) if start.checked_add(len).is_none() => {
                return invalid("the window wraps around");
            }
            Backing::Window(_) if direct && !(access - Access::LOCAL_WRITE).is_empty() => {
                let text = "in a direct domain, peers reach only shared memory: allocate or adopt \
                            it as shared, or use a staged domain";
                return Err(Error::new(ErrorCode::Unsupported, text));
            }
            Backing::Window(start) => {
                return Ok(Backed::Done(self.add(cx, domains, Store::Ordinary(start))));
            }
            Backing::Shared { memory, offset } => (memory, offset),
        };
        if offset > memory.size() || len > memory.size() - offset || offset % PAGE != addr % PAGE {
            return invalid("the region does not lie in its shared memory as its address says");
        }
        let budget = &cx.client.identity.budget;
        let read_unseen =
            direct && access.contains(Access::REMOTE_READ) && !cx.env.fabric.paces_reads();
        if read_unseen && budget.has_byte_rate() {
            let text = "use a staged domain for memory that peers read: `max_bytes_per_second` \
                        applies, and the adapter would serve a direct one past it";
            return Err(Error::new(ErrorCode::Unsupported, text));
        }
        let pinned = budget.take(Resource::Pinned, len)?;
        let what = registration(cx, domain, (addr, len), access, (&memory, offset));
        cx.env.fabric.begin_register(cx.client.slot as u64, what);
        Ok(Backed::Pending(Box::new(Registering { region: self, memory, offset, pinned })))
    }

    fn add<P: Platform>(
        self,
        cx: &mut Context<P>,
        domains: &mut Domains,
        store: Store<P::Memory>,
    ) -> Reply {
        let Self {
            domain: Domain { handle: domain, landing, .. },
            addr,
            len,
            access,
            key,
            footprint,
        } = self;
        let regions = &mut cx.client.regions;
        let region = Region::new(RegionInfo { domain, addr, len, access, key }, store, footprint);
        let region = regions.table.insert(|_| region);
        domains.add_user(domain);
        if landing != Landing::Direct {
            regions.publish(domain, key, region);
        }
        Reply::Region { region, key }
    }
}

impl<M> Registering<M> {
    /// The fabric has done its part.
    pub fn finish<P: Platform<Memory = M>>(
        self,
        cx: &mut Context<P>,
        domains: &mut Domains,
        fabric: Registered,
    ) -> Reply {
        let Self { mut region, memory, offset, pinned } = self;
        if region.domain.landing == Landing::Direct {
            region.key = fabric.key;
        }
        let store = Store::Shared { memory, offset, fabric: fabric.id, pinned, relaxed: false };
        region.add(cx, domains, store)
    }
}

/// See [`Fabric::relax_order`]. Ordinary memory lands in staging, which is relaxed anyway.
pub fn relax_order<P: Platform>(cx: &mut Context<P>, region: u32) -> Result<(), Error> {
    let named =
        cx.client.regions.table.get_mut(region).ok_or_else(|| unknown_handle("region", region))?;
    if let Store::Shared { fabric, relaxed, .. } = &mut named.store {
        *relaxed = true;
        cx.env.fabric.relax_order(*fabric);
    }
    Ok(())
}

/// A region whose key already fails, and that is freed once nothing uses it.
pub struct Deregistering {
    region: u32,
    began: Instant,
    /// Only the fabric's part is left.
    pub with_fabric: bool,
}

/// What a deregistration waits for.
pub enum Waiting {
    Nothing,
    Fabric,
    Requests(Instant),
}

impl Deregistering {
    /// Without `force`, it is refused while a request of a send queue or a receive names the region.
    pub fn begin<P: Platform>(
        cx: &mut Context<P>,
        region: u32,
        force: bool,
    ) -> Result<Self, Error> {
        let named =
            cx.client.regions.table.get(region).ok_or_else(|| unknown_handle("region", region))?;
        if !force && (named.posted > 0 || named.receiving > 0) {
            let text = "posted requests still name the region: wait for them, or disconnect first";
            return Err(Error::new(ErrorCode::Busy, text));
        }
        cx.client.regions.revoke(region);
        Ok(Self { region, began: cx.env.now, with_fabric: false })
    }

    /// Takes it as far as it can go now.
    pub fn advance<P: Platform>(
        &mut self,
        cx: &mut Context<P>,
        endpoints: &mut Endpoints<P>,
    ) -> Waiting {
        let Some(region) = cx.client.regions.table.get(self.region) else {
            return Waiting::Nothing;
        };
        if self.with_fabric {
            return Waiting::Fabric;
        }
        if cx.client.settling {
            // A copy that an earlier process began may be for this region.
            return Waiting::Requests(cx.env.now + OWN_PATIENCE);
        }
        if region.posted > 0 || region.visited > 0 {
            // Requests that an upgrade holds up are not overdue.
            if cx.is_held()
                || (region.posted > 0
                    && endpoints.reliables().any(|reliable| {
                        reliable.awaits_transport()
                            && reliable.qp.queues.sends.first_naming(self.region).is_some()
                    }))
            {
                self.began = cx.env.now;
            }
            let (own, until) = match region.posted {
                0 => (false, self.began + PEER_PATIENCE),
                _ => (true, self.began + OWN_PATIENCE),
            };
            if until <= cx.env.now {
                self.evict(cx, endpoints, own);
            }
            return Waiting::Requests(until);
        }
        let Store::Shared { fabric, .. } = region.store else { return Waiting::Nothing };
        self.with_fabric = true;
        cx.env.fabric.begin_deregister(cx.client.slot as u64, fabric);
        Waiting::Fabric
    }

    /// Ends the connections on which our `own` requests, or else the peers', still use the region.
    fn evict<P: Platform>(&self, cx: &mut Context<P>, endpoints: &mut Endpoints<P>, own: bool) {
        let fault = match own {
            true => Fault::new(
                Stage::Deregistering,
                Status::LOCAL_PROTECTION,
                "a request still names it",
            ),
            false => Fault::new(
                Stage::Deregistering,
                Status::RETRIES_EXCEEDED,
                "its request on it never finished",
            ),
        };
        for handle in endpoints.table.handles() {
            let uses = endpoints.reliable(handle).is_some_and(|reliable| match own {
                true => {
                    reliable.qp.queues.sends.first_naming(self.region).is_some()
                        && !reliable.is_stopping()
                }
                false => reliable.visits(self.region),
            });
            if uses && let Some(reliable) = endpoints.touch_reliable(handle) {
                if own {
                    reliable.qp.queues.sends.blame_region(self.region);
                }
                reliable.fail(cx, &fault);
            }
        }
    }

    /// Nothing touches the region any more. False if its client has been closed meanwhile.
    pub fn finish<P: Platform>(self, cx: &mut Context<P>, domains: &mut Domains) -> bool {
        let region = cx.client.regions.table.remove(self.region);
        region.map(|region| domains.remove_user(region.domain)).is_some()
    }

    pub fn region(&self) -> u32 {
        self.region
    }
}
