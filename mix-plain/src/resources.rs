//! Protection zones, regions, completion queues and queue pairs.

use std::collections::{BTreeMap, BTreeSet};

use mcm_proto::{Kind, QpAddr};
use mix_proto::model::{
    Access, Backing, Completion, Error, ErrorCode, KeyChoice, MAX_INLINE, Opcode, Reply, Request,
};
use mix_proto::v5::{self, Header, status};

use crate::call::{Call, Pending};
use crate::device::Device;
use crate::ids::Ids;
use crate::outbox::Outbox;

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

#[derive(Default)]
pub struct Resources {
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

    pub fn create_zone(&mut self, out: &mut Outbox, device: &Device, pz: v5::Pz) {
        let most = device.opened.max_qps;
        let (id, status) = self.zone_ids.within(self.zones.len(), most);
        if id != 0 {
            self.zones.insert(id);
        }
        out.reply(&v5::Pz { hdr: pz.hdr.reply(status), ib_pd: u64::from(id).into(), ..pz });
    }

    pub fn free_zone(&mut self, out: &mut Outbox, pz: v5::Pz) {
        let known = u32::try_from(pz.ib_pd.get()).is_ok_and(|id| self.zones.remove(&id));
        let status = if known { status::SUCCESS } else { status::INVALID };
        out.reply(&v5::Pz { hdr: pz.hdr.reply(status), ..pz });
    }

    /// An MSS client's adapter guards its memory, so its regions are only tokens.
    fn token_region(&mut self, device: &Device) -> (u32, u8) {
        let most = device.max_regions();
        let (id, status) = self.region_ids.within(self.regions.len(), most);
        if id != 0 {
            self.regions.insert(id, None);
        }
        (id, status)
    }

    pub fn create_region<M>(
        &mut self,
        out: &mut Outbox,
        device: &Device,
        mr: v5::Mr,
    ) -> Option<Call<M>> {
        let (id, status) = match mr.sci_addr.get().checked_add(mr.sci_off.get().into()) {
            _ if !device.kind.uses_rings() => self.token_region(device),
            None => (0, status::INVALID),
            Some(window) => {
                let request = Request::Register {
                    domain: device.domain,
                    addr: mr.ib_addr.get(),
                    len: mr.mr_len.get().into(),
                    // The message states no rights. These are all that its peers could ever use.
                    access: Access::LOCAL_WRITE | Access::REMOTE_WRITE,
                    backing: Backing::Window(window),
                    key: match device.kind {
                        Kind::CrossSocket => KeyChoice::Client(mr.ib_rkey.get()),
                        _ => KeyChoice::Daemon,
                    },
                };
                return Some(Call::new(request, Pending::MrCreate(mr)));
            }
        };
        out.reply(&v5::Mr { hdr: mr.hdr.reply(status), mr_id: id.into(), ..mr });
        None
    }

    pub fn create_old_region(&mut self, out: &mut Outbox, device: &Device, mr: v5::OldMr) {
        let (id, status) = self.token_region(device);
        // uDAPL 2.1.10 puts the id where version 5 has it, so a client may look in either place.
        let off = u64::from(id).into();
        out.reply(&v5::OldMr { hdr: mr.hdr.reply(status), mr_id: id.into(), off, ..mr });
    }

    pub fn region_created(
        &mut self,
        out: &mut Outbox,
        device: &Device,
        mr: v5::Mr,
        reply: Result<Reply, Error>,
    ) {
        let (id, status) = match reply {
            Ok(Reply::Region { region, key }) => {
                // An MFO client gives its peers the id as the key.
                let id = if device.kind == Kind::FullOffload { key } else { region };
                self.regions.insert(id, Some(region));
                (id, status::SUCCESS)
            }
            Err(error) if is_shortage(&error) => (0, status::NO_MEMORY),
            _ => (0, status::INVALID),
        };
        out.reply(&v5::Mr { hdr: mr.hdr.reply(status), mr_id: id.into(), ..mr });
    }

    pub fn free_region<M>(&mut self, out: &mut Outbox, mr: v5::Mr) -> Option<Call<M>> {
        match self.regions.get(&mr.mr_id.get()) {
            Some(&Some(region)) => {
                Some(Call::new(Request::Deregister { region, force: false }, Pending::MrFree(mr)))
            }
            found => {
                self.region_freed(out, &mr, found.is_some());
                None
            }
        }
    }

    pub fn region_freed(&mut self, out: &mut Outbox, mr: &v5::Mr, freed: bool) {
        if freed {
            self.regions.remove(&mr.mr_id.get());
        }
        out.reply(&mr.hdr.reply(if freed { status::SUCCESS } else { status::INVALID }));
    }

    pub fn create_cq(&mut self, out: &mut Outbox, device: &Device, cq: v5::Cq) {
        let most = device.max_cqs();
        let (id, status) = self.cq_ids.within(self.cqs.len(), most);
        if id != 0 {
            self.cqs.insert(id, Cq { context: cq.cq_ctx.get(), used: false });
        }
        out.reply(&v5::Cq { hdr: cq.hdr.reply(status), cq_id: id.into(), ..cq });
    }

    pub fn free_cq(&mut self, out: &mut Outbox, header: Header) {
        let (id, Resources { cqs, qps, .. }) = (header.req_id.get(), self);
        if cqs.remove(&id).is_none() {
            out.reply(&header.reply(status::INVALID));
            return;
        }
        // DAT frees a queue that is in use only to resize it, just after creating the new one.
        if let Some((&resized, cq)) =
            cqs.iter_mut().next_back().filter(|(n, cq)| **n > id && !cq.used)
        {
            let queues = qps.values_mut().flat_map(|qp| [&mut qp.send, &mut qp.receive]);
            for queue in queues.filter(|queue| **queue == id) {
                (*queue, cq.used) = (resized, true);
            }
        }
        out.reply_after_events(header);
    }

    pub fn create_qp<M>(
        &mut self,
        out: &mut Outbox,
        device: &Device,
        qp: v5::Qp,
    ) -> Option<Call<M>> {
        let known = |id: u32| id == 0 || self.cqs.contains_key(&id);
        let valid = known(qp.qp_t.scq_id.get())
            && (!device.kind.uses_rings() || known(qp.qp_r.rcq_id.get()));
        if !valid {
            out.reply(&v5::Qp { hdr: qp.hdr.reply(EINVAL), ..qp });
            return None;
        }
        // Clients count on getting more than they ask for: the original ignores tresized depths.
        let (opened, settings) = (&device.opened, &device.settings);
        let send_depth = qp.qp_t.max_send_wr.get().max(settings.tx_depth);
        let receive_depth = qp.qp_r.max_recv_wr.get().max(settings.ring_slots);
        let request = Request::CreateQp {
            domain: device.domain,
            send_depth: send_depth.min(opened.max_send_depth),
            receive_depth: receive_depth.min(opened.max_receive_depth),
            srq: None,
            card_qp: (!device.kind.uses_rings())
                .then(|| QpAddr { qpn: qp.qp_r.qp_num.get(), ..device.adapter }),
        };
        Some(Call::new(request, Pending::QpCreate(qp)))
    }

    pub fn qp_created(
        &mut self,
        out: &mut Outbox,
        device: &Device,
        mut qp: v5::Qp,
        reply: Result<Reply, Error>,
    ) {
        let status = match reply {
            Ok(Reply::Numbered { handle: id, .. }) => {
                let queues = Queues { send: qp.qp_t.scq_id.get(), receive: qp.qp_r.rcq_id.get() };
                for id in [queues.send, queues.receive] {
                    self.cqs.entry(id).and_modify(|cq| cq.used = true);
                }
                self.qps.insert(id, queues);
                qp.qp_t.qp_id = id.into();
                qp.m_inline = device.opened.max_inline.min(MAX_INLINE as u32).into();
                status::SUCCESS
            }
            Err(error) if is_shortage(&error) => ENOMEM,
            _ => EINVAL,
        };
        out.reply(&v5::Qp { hdr: qp.hdr.reply(status), ..qp });
    }

    pub fn free_qp<M>(&mut self, out: &mut Outbox, header: Header) -> Option<Call<M>> {
        let qp = header.req_id.get();
        let Some(queues) = self.qps.get_mut(&qp) else {
            out.reply(&header.reply(status::INVALID));
            return None;
        };
        // The client waits for its receives, but would free the cookies of its sends under us.
        queues.send = 0;
        Some(Call::new(Request::DestroyQp { qp }, Pending::QpFree(header)))
    }

    pub fn qp_freed(&mut self, out: &mut Outbox, header: Header) {
        self.qps.remove(&header.req_id.get());
        out.reply_after_events(header);
    }
}

fn is_shortage(error: &Error) -> bool {
    matches!(error.code, ErrorCode::Limit | ErrorCode::NoResources)
}
