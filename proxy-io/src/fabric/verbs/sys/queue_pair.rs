//! Reliable and datagram queue pairs.

use std::ops::Range;
use std::sync::Arc;
use std::{io, ptr};

use arrayvec::ArrayVec;
use mix_proto::model::{Atomic, MAX_DIRECT_SEGMENTS, Op, PathOptions};
use rdma_mummy_sys::{
    self as ffi, ibv_access_flags as Rights, ibv_qp_attr_mask as Mask, ibv_qp_state as State,
    ibv_send_flags as Flags, ibv_wr_opcode as Opcode,
};

use super::{
    AddressHandle, CompletionQueue, Destination, Domain, Handle, Plain, Sge, SharedQueue, check,
    check_destroyed, explain,
};

/// uDAPL exchanges no sequence numbers; every side starts here.
const FIRST_PSN: u32 = 1;

/// The kind of a queue pair.
#[derive(Clone, Copy)]
pub enum Transport {
    Reliable,
    Datagram { key: u32 },
}

/// A queue pair to create.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    pub transport: Transport,
    /// Names it in asynchronous events.
    pub key: u64,
    pub port: u8,
    pub pkey_index: u16,
    /// For both queues.
    pub completions: &'a Arc<CompletionQueue>,
    pub shared: Option<&'a Arc<SharedQueue>>,
    pub send_depth: u32,
    pub send_sges: u32,
    pub receive_depth: u32,
    pub receive_sges: u32,
    pub inline_size: u32,
}

/// The far end of a reliable queue pair.
pub struct Link {
    pub to: Destination,
    pub qpn: u32,
    pub mtu: u8,
    pub reads_in: u8,
    pub reads_out: u8,
    /// Only the timers and retry counts are used.
    pub timers: PathOptions,
}

/// The local side of a request.
pub enum SendData {
    /// These of the bytes given to [`QueuePair::post`].
    Inline(Range<usize>),
    Sges(ArrayVec<Sge, MAX_DIRECT_SEGMENTS>),
}

/// A request for a reliable send queue.
pub struct SendRequest {
    pub id: u64,
    pub op: Op,
    pub data: SendData,
    pub signaled: bool,
    pub solicited: bool,
}

/// Room to build a list of requests in, kept so that posting allocates nothing.
#[derive(Default)]
pub struct Chain(Vec<(ffi::ibv_send_wr, Sge)>);

// SAFETY: its pointers are set and followed only within one call of `post`.
unsafe impl Send for Chain {}

/// A queue pair.
pub struct QueuePair {
    handle: Handle<ffi::ibv_qp>,
    _parents: (Arc<Domain>, Arc<CompletionQueue>, Option<Arc<SharedQueue>>),
    pub number: u32,
}

pub(super) fn receive_request(wr_id: u64, sges: &[Sge]) -> ffi::ibv_recv_wr {
    let (sg_list, num_sge) = (sges.as_ptr().cast_mut(), sges.len() as i32);
    ffi::ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list, num_sge }
}

fn attributes(qp_state: State::Type) -> ffi::ibv_qp_attr {
    ffi::ibv_qp_attr { qp_state, sq_psn: FIRST_PSN, rq_psn: FIRST_PSN, ..Plain::zeroed() }
}

impl QueuePair {
    /// Creates one that takes receives. A datagram queue pair is ready to send as well.
    pub fn new(domain: &Arc<Domain>, shape: &Shape<'_>) -> io::Result<Self> {
        let mut init = ffi::ibv_qp_init_attr {
            qp_context: ptr::without_provenance_mut(shape.key as usize),
            send_cq: shape.completions.handle.get(),
            recv_cq: shape.completions.handle.get(),
            srq: shape.shared.map_or(ptr::null_mut(), |shared| shared.handle.get()),
            cap: ffi::ibv_qp_cap {
                max_send_wr: shape.send_depth,
                max_recv_wr: shape.receive_depth,
                max_send_sge: shape.send_sges,
                max_recv_sge: shape.receive_sges,
                max_inline_data: shape.inline_size,
            },
            qp_type: match shape.transport {
                Transport::Reliable => ffi::ibv_qp_type::IBV_QPT_RC,
                Transport::Datagram { .. } => ffi::ibv_qp_type::IBV_QPT_UD,
            },
            sq_sig_all: 0,
        };
        // SAFETY: the domain and the queues exist, and are held below.
        let raw = unsafe { ffi::ibv_create_qp(domain.handle.get(), &mut init) };
        let handle = Handle::new(raw).map_err(|error| {
            let (sends, receives) = (u64::from(shape.send_depth), u64::from(shape.receive_depth));
            let need = sends * (128 + u64::from(shape.inline_size)) + receives * 64;
            let action = format!("create a queue pair for {sends} sends and {receives} receives");
            explain(&action, Some(need), &error)
        })?;
        let parents = (domain.clone(), shape.completions.clone(), shape.shared.cloned());
        // SAFETY: it was just created.
        let pair = Self { handle, _parents: parents, number: unsafe { (*raw).qp_num } };
        pair.initialise(shape, domain.context.limits.atomics).map_err(|error| {
            let Shape { port, pkey_index, .. } = shape;
            let action = format!("set up a queue pair on port {port}, P_Key index {pkey_index}");
            explain(&action, None, &error)
        })?;
        Ok(pair)
    }

    fn initialise(&self, shape: &Shape<'_>, atomics: bool) -> io::Result<()> {
        let mut init = attributes(State::IBV_QPS_INIT);
        (init.port_num, init.pkey_index) = (shape.port, shape.pkey_index);
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT;
        if let Transport::Datagram { key } = shape.transport {
            self.modify(ffi::ibv_qp_attr { qkey: key, ..init }, mask | Mask::IBV_QP_QKEY)?;
            self.modify(attributes(State::IBV_QPS_RTR), Mask(0))?;
            return self.modify(attributes(State::IBV_QPS_RTS), Mask::IBV_QP_SQ_PSN);
        }
        // What a peer may really do is decided by each region's rights.
        init.qp_access_flags = (Rights::IBV_ACCESS_REMOTE_WRITE | Rights::IBV_ACCESS_REMOTE_READ).0;
        init.qp_access_flags |= if atomics { Rights::IBV_ACCESS_REMOTE_ATOMIC.0 } else { 0 };
        self.modify(init, mask | Mask::IBV_QP_ACCESS_FLAGS)
    }

    fn modify(&self, mut attributes: ffi::ibv_qp_attr, mask: Mask) -> io::Result<()> {
        let mask = (mask | Mask::IBV_QP_STATE).0 as libc::c_int;
        // SAFETY: the queue pair exists, and the attributes hold no pointer.
        check(unsafe { ffi::ibv_modify_qp(self.handle.get(), &mut attributes, mask) })
    }

    /// Moves from INIT to RTR.
    pub fn ready_to_receive(&self, link: &Link) -> io::Result<()> {
        let wanted = ffi::ibv_qp_attr {
            ah_attr: link.to.attributes(),
            path_mtu: link.mtu.into(),
            dest_qp_num: link.qpn,
            max_dest_rd_atomic: link.reads_in,
            min_rnr_timer: link.timers.rnr_timer.min(31),
            ..attributes(State::IBV_QPS_RTR)
        };
        let path = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
        let responder = Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
        self.modify(wanted, path | responder | Mask::IBV_QP_RQ_PSN)
    }

    /// Moves from RTR to RTS.
    pub fn ready_to_send(&self, link: &Link) -> io::Result<()> {
        let wanted = ffi::ibv_qp_attr {
            timeout: link.timers.ack_timer,
            retry_cnt: link.timers.ack_retry.min(7),
            rnr_retry: link.timers.rnr_retry.min(7),
            max_rd_atomic: link.reads_out,
            ..attributes(State::IBV_QPS_RTS)
        };
        let retries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        self.modify(wanted, retries | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Moves to the error state, which flushes both queues.
    pub fn fail(&self) -> io::Result<()> {
        self.modify(attributes(State::IBV_QPS_ERR), Mask(0))
    }

    /// Makes a datagram queue pair send again after a failed send.
    pub fn resume(&self) -> io::Result<()> {
        self.modify(attributes(State::IBV_QPS_RTS), Mask(0))
    }

    /// Posts a receive.
    #[inline]
    pub fn post_receive(&self, id: u64, sges: &[Sge]) -> io::Result<()> {
        let mut request = receive_request(id, sges);
        // SAFETY: the queue pair exists, the request is only read, and the adapter checks the keys.
        check(unsafe { ffi::ibv_post_recv(self.handle.get(), &mut request, &mut ptr::null_mut()) })
    }

    /// Posts requests with one doorbell. After an error, only some may have been posted.
    pub fn post<'a>(
        &self,
        chain: &mut Chain,
        requests: impl ExactSizeIterator<Item = &'a SendRequest>,
        inline: &[u8],
    ) -> io::Result<()> {
        chain.0.clear();
        chain.0.reserve(requests.len());
        for request in requests {
            let mut wr = describe(request);
            let mut sge = Sge { addr: 0, length: 0, lkey: 0 };
            match &request.data {
                SendData::Sges(sges) => {
                    (wr.sg_list, wr.num_sge) = (sges.as_ptr().cast_mut(), sges.len() as i32);
                }
                SendData::Inline(range) => {
                    let bytes = &inline[range.clone()];
                    sge.addr = bytes.as_ptr().expose_provenance() as u64;
                    sge.length = bytes.len() as u32;
                    wr.send_flags |= Flags::IBV_SEND_INLINE.0;
                }
            }
            chain.0.push((wr, sge));
        }
        let mut first = ptr::null_mut();
        for (wr, sge) in chain.0.iter_mut().rev() {
            if sge.length != 0 {
                (wr.sg_list, wr.num_sge) = (sge, 1);
            }
            wr.next = first;
            first = wr;
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: the list points only into `chain`, the requests and `inline`, which are borrowed
        // until it has been copied. The adapter checks all other memory by its key.
        check(unsafe { ffi::ibv_post_send(self.handle.get(), first, &mut ptr::null_mut()) })
    }

    /// Sends a signalled datagram to the queue pair `remote_qpn` behind `to`.
    pub fn post_datagram(
        &self,
        wr_id: u64,
        mut sge: Sge,
        to: &AddressHandle,
        remote_qpn: u32,
        remote_qkey: u32,
    ) -> io::Result<()> {
        let mut wr = ffi::ibv_send_wr {
            wr_id,
            sg_list: &mut sge,
            num_sge: 1,
            opcode: Opcode::IBV_WR_SEND,
            send_flags: Flags::IBV_SEND_SIGNALED.0,
            wr: ffi::wr_t { ud: ffi::ud_t { ah: to.handle.get(), remote_qpn, remote_qkey } },
            ..Plain::zeroed()
        };
        // SAFETY: the queue pair and the handle exist, and the adapter checks the key.
        check(unsafe { ffi::ibv_post_send(self.handle.get(), &mut wr, &mut ptr::null_mut()) })
    }
}

/// A request without its data.
#[inline]
fn describe(request: &SendRequest) -> ffi::ibv_send_wr {
    let mut wr = ffi::ibv_send_wr { wr_id: request.id, ..Plain::zeroed() };
    wr.send_flags = if request.signaled { Flags::IBV_SEND_SIGNALED.0 } else { 0 };
    if request.solicited && matches!(request.op, Op::Send | Op::WriteImm(..)) {
        wr.send_flags |= Flags::IBV_SEND_SOLICITED.0;
    }
    if let Op::Write(remote) | Op::WriteImm(remote, _) | Op::Read(remote) = request.op {
        wr.wr.rdma = ffi::rdma_t { remote_addr: remote.addr, rkey: remote.key };
    }
    wr.opcode = match request.op {
        Op::Send | Op::SendImm(_) => Opcode::IBV_WR_SEND,
        Op::Write(_) => Opcode::IBV_WR_RDMA_WRITE,
        Op::Read(_) => Opcode::IBV_WR_RDMA_READ,
        Op::WriteImm(_, data) => {
            wr.imm_data_invalidated_rkey_union.imm_data = u32::from_ne_bytes(data);
            Opcode::IBV_WR_RDMA_WRITE_WITH_IMM
        }
        Op::Atomic(remote, atomic) => {
            let (opcode, compare_add, swap) = match atomic {
                Atomic::FetchAdd(add) => (Opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, add, 0),
                Atomic::CompareSwap { expected, new } => {
                    (Opcode::IBV_WR_ATOMIC_CMP_AND_SWP, expected, new)
                }
            };
            wr.wr.atomic =
                ffi::atomic_t { remote_addr: remote.addr, compare_add, swap, rkey: remote.key };
            opcode
        }
    };
    wr
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: it exists, and its events were acknowledged as they were taken.
        check_destroyed("queue pair", unsafe { ffi::ibv_destroy_qp(self.handle.get()) });
    }
}
