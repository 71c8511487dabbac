//! A client's port, domains, regions and queues.

use std::time::Duration;

use mcm_proto::{Kind, LinkLayer, QpAddr};
use mix_proto::model::{
    Access, Backing, Error, ErrorCode, KeyChoice, Opened, PathOptions, Reply, Status,
};

use super::{Client, Domain, Life, Pending, check_room, unknown};
use crate::context::{Cx, Env, World};
use crate::fabric::{Registered, Registration};
use crate::qp::{Home, Qp};
use crate::receives::{Receives, Srq};
use crate::regions::{Region, Store};
use crate::traffic::Fault;
use crate::{Fabric, Link, Memory};

/// The token of a deregistration that nobody waits for.
pub const NOBODY: u64 = u64::MAX;
/// The deepest queue of any kind.
const MAX_DEPTH: u32 = 16384;
const PAGE: u64 = 4096;
/// How long a deregistration waits for peers.
const DEREGISTER_PATIENCE: Duration = Duration::from_secs(10);

/// A shared region that the fabric is registering.
pub struct NewRegion<M> {
    domain: u32,
    access: Access,
    /// Ours, in a staged domain.
    key: Option<u32>,
    what: Registration<M>,
}

fn invalid<T>(text: impl Into<String>) -> Result<T, Error> {
    Err(Error::new(ErrorCode::Invalid, text))
}

impl<W: World> Client<W> {
    pub(super) fn open(
        &mut self,
        env: &Env<W>,
        device: &str,
        number: u8,
        mut path: PathOptions,
        plain: bool,
    ) -> Result<Reply, Error> {
        if self.opened.is_some() {
            return invalid("the client has opened a port already");
        }
        let mut named = env.ports.iter().filter(|port| {
            port.link_layer == LinkLayer::Tcp
                || ((device.is_empty() || port.device == device)
                    && (number == 0 || port.number == number))
        });
        let Some(port) = named.find(|port| port.active) else {
            let state = |active| if active { "active" } else { "down" };
            let ports = env
                .ports
                .iter()
                .map(|p| format!("{} port {} ({})", p.device, p.number, state(p.active)));
            let known = ports.reduce(|a, b| format!("{a}, {b}")).unwrap_or("none yet".into());
            let wanted =
                if device.is_empty() { String::new() } else { format!(" on device {device:?}") };
            let text = format!("the daemon has no active port{wanted}; its ports: {known}");
            return Err(Error::new(ErrorCode::NoDevice, text));
        };
        let settings = &env.settings;
        path.traffic_class = settings.traffic_class.unwrap_or(path.traffic_class);
        path.service_level = settings.service_level.unwrap_or(path.service_level);
        path.mtu_forced |= settings.mtu.is_some();
        path.mtu =
            settings.mtu.or((path.mtu > 0).then_some(path.mtu)).unwrap_or(port.mtu).min(port.mtu);
        self.opened = Some((port.id, path));
        self.holdings.plain = plain;
        self.query(env)
    }

    pub(super) fn query(&self, env: &Env<W>) -> Result<Reply, Error> {
        let (port, path) = self.opened()?;
        let port =
            env.port(port).cloned().ok_or(Error::new(ErrorCode::NoDevice, "the port is gone"))?;
        let settings = &env.settings;
        Ok(Reply::Opened(Box::new(Opened {
            listen: settings.listen,
            path,
            max_message: settings.max_message,
            max_send_depth: MAX_DEPTH,
            max_receive_depth: self.max_receive_depth(env),
            max_qps: settings.limits.qps_per_client,
            max_regions: settings.limits.regions_per_client,
            max_inline: settings.inline_threshold,
            port,
            principal: Some(self.holdings.identity.principal.clone()),
        })))
    }

    pub(super) fn opened(&self) -> Result<(mcm_proto::PortId, PathOptions), Error> {
        self.opened.ok_or(Error::new(ErrorCode::Invalid, "the client has not opened a port"))
    }

    fn max_receive_depth(&self, env: &Env<W>) -> u32 {
        let port = self.port().and_then(|port| env.port(port));
        port.map_or(0, |port| port.limits.max_qp_wr).min(MAX_DEPTH)
    }

    fn domain(&mut self, handle: u32) -> Result<&mut Domain, Error> {
        self.domains.get_mut(handle).ok_or_else(|| unknown("domain", handle))
    }

    fn leave_domain(&mut self, handle: u32) {
        self.domains.get_mut(handle).into_iter().for_each(|domain| domain.users -= 1);
    }

    pub(super) fn create_domain(&mut self, env: &mut Env<W>, kind: Kind) -> Result<u32, Error> {
        check_room(&self.domains, env.settings.limits.qps_per_client, "domains")?;
        let fabric = env.fabric.create_domain(self.opened()?.0)?;
        Ok(self.domains.insert(|_| Domain { fabric, kind, users: 0 }))
    }

    pub(super) fn destroy_domain(&mut self, env: &mut Env<W>, handle: u32) -> Result<(), Error> {
        let Domain { fabric, users, .. } = *self.domain(handle)?;
        if users > 0 {
            return Err(Error::new(
                ErrorCode::Busy,
                format!("the domain still has {users} regions and queues"),
            ));
        }
        self.domains.remove(handle);
        self.holdings.staging.forget(env, self.holdings.link.staging(), fabric);
        env.fabric.destroy_domain(fabric);
        Ok(())
    }

    pub(super) fn register(
        &mut self,
        env: &mut Env<W>,
        domain: u32,
        (addr, len): (u64, u64),
        access: Access,
        backing: Backing<W::Memory>,
        key: KeyChoice,
    ) -> Result<Reply, Error> {
        let Domain { fabric, kind, .. } = *self.domain(domain)?;
        let regions = &self.holdings.regions;
        check_room(&regions.table, env.settings.limits.regions_per_client, "regions")?;
        if len == 0 || addr.checked_add(len).is_none() {
            return invalid(format!(
                "a region of {len} bytes at {addr:#x} is empty or wraps around"
            ));
        }
        let key = match key {
            KeyChoice::Client(key) if key == 0 || regions.has_key(domain, key) => {
                return invalid(format!("key {key:#x} is 0 or in use"));
            }
            KeyChoice::Client(key) => key,
            KeyChoice::Daemon => loop {
                match env.random_key() {
                    key if regions.has_key(domain, key) => {}
                    key => break key,
                }
            },
        };
        match backing {
            Backing::Window(start) if start.checked_add(len).is_none() => {
                invalid("the window wraps around")
            }
            Backing::Window(_)
                if kind == Kind::Host && !(access - Access::LOCAL_WRITE).is_empty() =>
            {
                let text = "in a direct domain, peers reach only shared memory: allocate or adopt \
                            it as shared, or use a staged domain";
                Err(Error::new(ErrorCode::Unsupported, text))
            }
            Backing::Window(start) => {
                let store = Store::Window(start);
                Ok(self.add_region(Region::new(domain, (addr, len), access, key, store)))
            }
            Backing::Shared { memory, offset } => {
                if offset > memory.size()
                    || len > memory.size() - offset
                    || offset % PAGE != addr % PAGE
                {
                    return invalid(
                        "the region does not lie in its shared memory as its address says",
                    );
                }
                env.quotas.pin(self.holdings.identity.principal.uid, regions.shared_bytes, len)?;
                // In a staged domain the fabric's key serves only the peer's proxy-in, which reads
                // what we send. Peers' own requests go through our key.
                let exposed = match kind {
                    Kind::Host
                        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) =>
                    {
                        access | Access::LOCAL_WRITE
                    }
                    Kind::Host => access,
                    _ => Access::LOCAL_WRITE | Access::REMOTE_READ,
                };
                let what =
                    Registration { domain: fabric, memory, offset, len, addr, access: exposed };
                env.fabric.begin_register(self.holdings.slot as u64, what.clone());
                let key = (kind != Kind::Host).then_some(key);
                self.pending =
                    Some(Pending::Register(Box::new(NewRegion { domain, access, key, what })));
                Ok(Reply::Done)
            }
        }
    }

    fn add_region(&mut self, region: Region<W::Memory>) -> Reply {
        let (domain, key, regions) = (region.domain, region.key, &mut self.holdings.regions);
        let region = regions.table.insert(|_| region);
        if let Some(home) = self.domains.get_mut(domain) {
            home.users += 1;
            if home.kind != Kind::Host {
                regions.publish(domain, key, region);
            }
        }
        Reply::Region { region, key }
    }

    /// The fabric has finished a registration.
    pub fn registered(&mut self, env: &mut Env<W>, result: Result<Registered, Error>) {
        let Some(Pending::Register(new)) =
            self.pending.take_if(|p| matches!(p, Pending::Register(_)))
        else {
            return;
        };
        let NewRegion { domain, access, key, what } = *new;
        let Registration { memory, offset, len, addr, access: exposed, .. } = what;
        let reply = match result {
            Ok(fabric) if self.life != Life::Closed => {
                self.holdings.regions.shared_bytes += len;
                let (key, store) =
                    (key.unwrap_or(fabric.key), Store::Shared { memory, offset, fabric, exposed });
                Ok(self.add_region(Region::new(domain, (addr, len), access, key, store)))
            }
            _ => {
                env.quotas.unpin(self.holdings.identity.principal.uid, len);
                result
                    .map(|fabric| env.fabric.begin_deregister(NOBODY, fabric.id))
                    .map(|()| Reply::Done)
            }
        };
        self.finish_request(reply);
    }

    pub(super) fn deregister(&mut self, env: &Env<W>, handle: u32) -> Result<(), Error> {
        let regions = &mut self.holdings.regions;
        let &Region { domain, key, posted, .. } =
            regions.table.get(handle).ok_or_else(|| unknown("region", handle))?;
        if posted > 0 {
            let text = "posted requests still name the region: wait for them, or disconnect first";
            return Err(Error::new(ErrorCode::Busy, text));
        }
        regions.revoke(handle, domain, key);
        let until = env.now + DEREGISTER_PATIENCE;
        self.pending = Some(Pending::Deregister { region: handle, with_fabric: false, until });
        Ok(())
    }

    pub(super) fn forget_region(&mut self, env: &Env<W>, handle: u32) {
        let Some(region) = self.holdings.regions.table.remove(handle) else { return };
        self.leave_domain(region.domain);
        if matches!(region.store, Store::Shared { .. }) {
            self.holdings.regions.shared_bytes -= region.len;
            env.quotas.unpin(self.holdings.identity.principal.uid, region.len);
        }
    }

    /// Nothing touches the region that is being deregistered.
    pub fn deregistered(&mut self, env: &Env<W>) {
        if let Some(Pending::Deregister { region, .. }) = self.pending {
            self.forget_region(env, region);
            self.finish_request(Ok(Reply::Done));
        }
    }

    /// Takes the pending request further, if it waits for the engines.
    pub(super) fn resume_request(&mut self, env: &mut Env<W>) {
        match &mut self.pending {
            Some(Pending::Deregister { region, with_fabric: with_fabric @ false, until }) => {
                match self.holdings.regions.table.get(*region) {
                    Some(Region { visited: 1.., .. }) if env.now < *until => {
                        self.alarm.set(env, *until, self.holdings.slot, 0)
                    }
                    Some(Region { visited: 1.., .. }) => {
                        let region = *region;
                        self.evict_peers(env, region);
                    }
                    Some(Region { store: Store::Shared { fabric, .. }, .. }) => {
                        *with_fabric = true;
                        env.fabric.begin_deregister(self.holdings.slot as u64, fabric.id);
                    }
                    _ => self.deregistered(env),
                }
            }
            &mut Some(Pending::DestroyQp(handle)) => {
                if self.qps.table.get(handle).is_some_and(|qp| qp.has_connection()) {
                    return;
                }
                if let Some(qp) = self.qps.table.remove(handle) {
                    self.leave_domain(qp.home.domain);
                    if let Some(srq) =
                        qp.receives.srq.and_then(|srq| self.holdings.srqs.get_mut(srq))
                    {
                        srq.users -= 1;
                        srq.waiting.retain(|waiting| *waiting != handle);
                    }
                    qp.destroy(&mut Cx { env, client: &mut self.holdings });
                }
                self.finish_request(Ok(Reply::Done));
            }
            _ => {}
        }
    }

    /// Ends the connections whose peers leave their requests on a region unfinished.
    fn evict_peers(&mut self, env: &mut Env<W>, region: u32) {
        let visitors = self.qps.table.values().filter(|qp| qp.visits(region)).map(|qp| qp.handle);
        let fault = Fault::new(
            "deregistering a region",
            Status::RETRIES_EXCEEDED,
            "its request on it never finished",
        );
        for handle in visitors.collect::<Vec<_>>() {
            drop(self.with_qp(env, handle, |qp, cx| qp.fail(cx, &fault)));
        }
    }

    fn check_depth(depth: u32, most: u32, what: &str) -> Result<u32, Error> {
        if depth > most {
            return invalid(format!("a {what} queue of {depth} is too deep; the most is {most}"));
        }
        Ok(depth.max(1))
    }

    pub(super) fn create_srq(
        &mut self,
        env: &mut Env<W>,
        domain: u32,
        depth: u32,
    ) -> Result<u32, Error> {
        check_room(
            &self.holdings.srqs,
            env.settings.limits.qps_per_client,
            "shared receive queues",
        )?;
        let depth = Self::check_depth(depth, self.max_receive_depth(env), "shared receive")?;
        let home = self.domain(domain)?;
        let fabric = (home.kind == Kind::Host)
            .then(|| env.fabric.create_srq(home.fabric, depth))
            .transpose()?;
        home.users += 1;
        let (buffers, order, waiting) = Default::default();
        Ok(self.holdings.srqs.insert(|_| Srq {
            domain,
            depth,
            users: 0,
            fabric,
            buffers,
            order,
            waiting,
        }))
    }

    pub(super) fn destroy_srq(&mut self, env: &mut Env<W>, handle: u32) -> Result<(), Error> {
        if self.holdings.srqs.get(handle).is_some_and(|srq| srq.users > 0) {
            return Err(Error::new(
                ErrorCode::Busy,
                "queue pairs still use the shared receive queue",
            ));
        }
        let mut srq = self
            .holdings
            .srqs
            .remove(handle)
            .ok_or_else(|| unknown("shared receive queue", handle))?;
        srq.fabric.into_iter().for_each(|id| env.fabric.destroy_srq(id));
        self.leave_domain(srq.domain);
        for buffer in srq.buffers.drain() {
            buffer.flush(&mut Cx { env, client: &mut self.holdings }, 0);
        }
        Ok(())
    }

    pub(super) fn create_qp(
        &mut self,
        env: &Env<W>,
        domain: u32,
        (send_depth, receive_depth): (u32, u32),
        srq: Option<u32>,
        card_qp: Option<QpAddr>,
    ) -> Result<u32, Error> {
        check_room(&self.qps.table, env.settings.limits.qps_per_client, "queue pairs")?;
        let send_depth = Self::check_depth(send_depth, MAX_DEPTH, "send")?;
        let mut receive_depth =
            Self::check_depth(receive_depth, self.max_receive_depth(env), "receive")?;
        let ((port, path), &mut Domain { fabric, kind, .. }) =
            (self.opened()?, self.domain(domain)?);
        if self.holdings.plain {
            // The original gives its clients this much, whatever they ask for.
            receive_depth = receive_depth.max(env.settings.ring_slots);
        }
        if let Some(handle) = srq {
            let srq = self.holdings.srqs.get_mut(handle).filter(|srq| srq.domain == domain);
            srq.ok_or_else(|| unknown("shared receive queue, in this domain,", handle))?.users += 1;
        }
        self.domain(domain)?.users += 1;
        let home = Home { domain, fabric, kind, port, path };
        Ok(self.qps.table.insert(|handle| {
            Box::new(Qp::new(
                handle,
                home,
                card_qp,
                send_depth,
                Receives::new(handle, receive_depth, srq),
            ))
        }))
    }
}
