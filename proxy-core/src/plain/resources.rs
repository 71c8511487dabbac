//! Protection zones, regions, completion queues and queue pairs.

use std::collections::{BTreeMap, BTreeSet};

use mcm_proto::{Kind, QpAddr};
use mix_proto::model::{
    Access, Backing, Completion, Error, ErrorCode, KeyChoice, MAX_INLINE, Opcode, Reply, Request,
};
use mix_proto::v5::{self, Header, status};

use super::{Pending, Session, Step, Transport};

/// The reply to QP_CREATE holds an error number in place of a status.
const ENOMEM: u8 = 12;
const EINVAL: u8 = 22;

struct Cq {
    /// The client's pointer.
    context: u64,
    /// Whether a queue pair was ever made with it.
    used: bool,
}

/// Where a queue pair's completions go; 0 for nowhere.
struct Queues {
    send: u32,
    receive: u32,
}

/// Ids of one kind, counted from 1 and never used twice.
#[derive(Default)]
pub(super) struct Ids(u32);

impl Ids {
    /// The next, while there is one.
    pub fn take(&mut self) -> Option<u32> {
        self.0 = self.0.checked_add(1)?;
        Some(self.0)
    }

    /// The next and the status to report it with, if `held` is below `most`; otherwise 0.
    fn within(&mut self, held: usize, most: u32) -> (u32, u8) {
        let id = self.take().filter(|_| held < most as usize);
        id.map_or((0, status::NO_MEMORY), |id| (id, status::SUCCESS))
    }
}

#[derive(Default)]
pub(super) struct Resources {
    zone_ids: Ids,
    region_ids: Ids,
    cq_ids: Ids,
    /// Only tokens: no other message names a zone.
    zones: BTreeSet<u32>,
    /// The core's region for each `mr_id`. An MSS client's have none.
    regions: BTreeMap<u32, Option<u32>>,
    cqs: BTreeMap<u32, Cq>,
    /// By the core's handle, which is the `qp_id` too.
    qps: BTreeMap<u32, Queues>,
}

impl Resources {
    pub fn has_qp(&self, qp: u32) -> bool {
        self.qps.contains_key(&qp)
    }

    /// The id and context of the completion queue that this belongs in, if it still has one.
    pub fn queue_for(&self, completion: &Completion) -> Option<(u32, u64)> {
        let queues = self.qps.get(&completion.qp)?;
        let received = matches!(completion.opcode, Opcode::Receive | Opcode::ReceiveImm);
        let id = if received { queues.receive } else { queues.send };
        Some((id, self.cqs.get(&id)?.context))
    }
}

impl<T: Transport> Session<T> {
    /// Two for each queue pair, and one for a resize.
    pub(super) fn most_queues(&self) -> u32 {
        self.settings.limits.qps_per_client.saturating_mul(2).saturating_add(1)
    }

    pub(super) fn create_zone(&mut self, pz: v5::Pz) -> Step<T::Memory> {
        let most = self.settings.limits.qps_per_client;
        let (id, status) = self.resources.zone_ids.within(self.resources.zones.len(), most);
        if id != 0 {
            self.resources.zones.insert(id);
        }
        self.outbox.reply(&v5::Pz { hdr: pz.hdr.reply(status), ib_pd: u64::from(id).into(), ..pz });
        Step::Done
    }

    pub(super) fn free_zone(&mut self, pz: v5::Pz) -> Step<T::Memory> {
        let known = u32::try_from(pz.ib_pd.get()).is_ok_and(|id| self.resources.zones.remove(&id));
        let status = if known { status::SUCCESS } else { status::INVALID };
        self.outbox.reply(&v5::Pz { hdr: pz.hdr.reply(status), ..pz });
        Step::Done
    }

    /// An MSS client's adapter guards its memory, so its regions are only tokens.
    fn token_region(&mut self) -> (u32, u8) {
        let most = self.settings.limits.regions_per_client;
        let (id, status) = self.resources.region_ids.within(self.resources.regions.len(), most);
        if id != 0 {
            self.resources.regions.insert(id, None);
        }
        (id, status)
    }

    pub(super) fn create_region(&mut self, mr: v5::Mr, kind: Kind, domain: u32) -> Step<T::Memory> {
        let (id, status) = match mr.sci_addr.get().checked_add(mr.sci_off.get().into()) {
            _ if !kind.uses_rings() => self.token_region(),
            None => (0, status::INVALID),
            Some(window) => {
                let request = Request::Register {
                    domain,
                    addr: mr.ib_addr.get(),
                    len: mr.mr_len.get().into(),
                    // The message states no rights. These are all that its peers could ever use.
                    access: Access::LOCAL_WRITE | Access::REMOTE_WRITE,
                    backing: Backing::Window(window),
                    key: match kind {
                        Kind::CrossSocket => KeyChoice::Client(mr.ib_rkey.get()),
                        _ => KeyChoice::Daemon,
                    },
                };
                return Step::Ask(request, Pending::MrCreate(mr));
            }
        };
        self.outbox.reply(&v5::Mr { hdr: mr.hdr.reply(status), mr_id: id.into(), ..mr });
        Step::Done
    }

    pub(super) fn create_old_region(&mut self, mr: v5::OldMr) -> Step<T::Memory> {
        let (id, status) = self.token_region();
        // uDAPL 2.1.10 puts the id where version 5 has it, so a client may look in either place.
        let off = u64::from(id).into();
        self.outbox.reply(&v5::OldMr { hdr: mr.hdr.reply(status), mr_id: id.into(), off, ..mr });
        Step::Done
    }

    pub(super) fn region_created(&mut self, mr: v5::Mr, reply: Result<Reply, Error>) {
        let (id, status) = match reply {
            Ok(Reply::Region { region, key }) => {
                // An MFO client gives its peers the id as the key.
                let offloaded = self.client.as_ref().is_some_and(|c| c.kind == Kind::FullOffload);
                let id = if offloaded { key } else { region };
                self.resources.regions.insert(id, Some(region));
                (id, status::SUCCESS)
            }
            Err(error) if is_shortage(&error) => (0, status::NO_MEMORY),
            _ => (0, status::INVALID),
        };
        self.outbox.reply(&v5::Mr { hdr: mr.hdr.reply(status), mr_id: id.into(), ..mr });
    }

    pub(super) fn free_region(&mut self, mr: v5::Mr) -> Step<T::Memory> {
        match self.resources.regions.get(&mr.mr_id.get()) {
            Some(&Some(region)) => Step::Ask(Request::Deregister { region }, Pending::MrFree(mr)),
            found => {
                self.region_freed(&mr, found.is_some());
                Step::Done
            }
        }
    }

    pub(super) fn region_freed(&mut self, mr: &v5::Mr, freed: bool) {
        if freed {
            self.resources.regions.remove(&mr.mr_id.get());
        }
        self.outbox.reply(&mr.hdr.reply(if freed { status::SUCCESS } else { status::INVALID }));
    }

    pub(super) fn create_cq(&mut self, cq: v5::Cq) -> Step<T::Memory> {
        let most = self.most_queues();
        let (id, status) = self.resources.cq_ids.within(self.resources.cqs.len(), most);
        if id != 0 {
            self.resources.cqs.insert(id, Cq { context: cq.cq_ctx.get(), used: false });
        }
        self.outbox.reply(&v5::Cq { hdr: cq.hdr.reply(status), cq_id: id.into(), ..cq });
        Step::Done
    }

    pub(super) fn free_cq(&mut self, header: Header) -> Step<T::Memory> {
        let (id, Resources { cqs, qps, .. }) = (header.req_id.get(), &mut self.resources);
        if cqs.remove(&id).is_none() {
            self.outbox.reply(&header.reply(status::INVALID));
            return Step::Done;
        }
        // DAT frees a queue that is in use only to resize it, just after creating the new one.
        if let Some((&heir, cq)) = cqs.iter_mut().next_back().filter(|(n, cq)| **n > id && !cq.used)
        {
            let queues = qps.values_mut().flat_map(|qp| [&mut qp.send, &mut qp.receive]);
            for queue in queues.filter(|queue| **queue == id) {
                (*queue, cq.used) = (heir, true);
            }
        }
        self.outbox.reply_after_events(header);
        Step::Done
    }

    pub(super) fn create_qp(
        &mut self,
        qp: v5::Qp,
        kind: Kind,
        domain: u32,
        adapter: QpAddr,
    ) -> Step<T::Memory> {
        let known = |id: u32| id == 0 || self.resources.cqs.contains_key(&id);
        let valid =
            known(qp.qp_t.scq_id.get()) && (!kind.uses_rings() || known(qp.qp_r.rcq_id.get()));
        let Some(client) = self.client.as_ref().filter(|_| valid) else {
            self.outbox.reply(&v5::Qp { hdr: qp.hdr.reply(EINVAL), ..qp });
            return Step::Done;
        };
        // Clients count on getting more than they ask for: the original ignores their depths.
        let (opened, settings) = (&client.opened, &self.settings);
        let send_depth = qp.qp_t.max_send_wr.get().max(settings.tx_depth);
        let receive_depth = qp.qp_r.max_recv_wr.get().max(settings.ring_slots);
        let request = Request::CreateQp {
            domain,
            send_depth: send_depth.min(opened.max_send_depth),
            receive_depth: receive_depth.min(opened.max_receive_depth),
            srq: None,
            card_qp: (!kind.uses_rings()).then(|| QpAddr { qpn: qp.qp_r.qp_num.get(), ..adapter }),
        };
        Step::Ask(request, Pending::QpCreate(qp))
    }

    pub(super) fn qp_created(&mut self, mut qp: v5::Qp, reply: Result<Reply, Error>) {
        let status = match (reply, &self.client) {
            (Ok(Reply::Numbered { handle: id, .. }), Some(client)) => {
                let queues = Queues { send: qp.qp_t.scq_id.get(), receive: qp.qp_r.rcq_id.get() };
                for id in [queues.send, queues.receive] {
                    self.resources.cqs.entry(id).and_modify(|cq| cq.used = true);
                }
                self.resources.qps.insert(id, queues);
                qp.qp_t.qp_id = id.into();
                qp.m_inline = client.opened.max_inline.min(MAX_INLINE as u32).into();
                status::SUCCESS
            }
            (Err(error), _) if is_shortage(&error) => ENOMEM,
            _ => EINVAL,
        };
        self.outbox.reply(&v5::Qp { hdr: qp.hdr.reply(status), ..qp });
    }

    pub(super) fn free_qp(&mut self, header: Header) -> Step<T::Memory> {
        let qp = header.req_id.get();
        let Some(queues) = self.resources.qps.get_mut(&qp) else {
            self.outbox.reply(&header.reply(status::INVALID));
            return Step::Done;
        };
        // The client waits for its receives, but would free the cookies of its sends under us.
        queues.send = 0;
        self.connections.forget(qp);
        Step::Ask(Request::DestroyQp { qp }, Pending::QpFree(header))
    }

    pub(super) fn qp_freed(&mut self, header: Header) {
        self.resources.qps.remove(&header.req_id.get());
        self.outbox.reply_after_events(header);
    }
}

fn is_shortage(error: &Error) -> bool {
    matches!(error.code, ErrorCode::Limit | ErrorCode::NoResources)
}
