//! Reliable and datagram queue pairs.

use std::ops::Range;
use std::sync::Arc;
use std::{io, ptr};

use arrayvec::ArrayVec;
use mix_proto::model::{Atomic, Op, PathOptions};
use proxy_core::fabric::MAX_SGES;
use verbs_sys as ffi;

use super::shared_queue::receive_request;
use super::{
    AddressHandle, CompletionQueue, Destination, Domain, Handle, Sge, SharedQueue, check,
    check_destroyed, explain, operation, verbs,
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
pub struct QpAttributes<'a> {
    pub transport: Transport,
    /// Names it in asynchronous events.
    pub key: u64,
    /// For both queues.
    pub completions: &'a Arc<CompletionQueue>,
    pub shared: Option<&'a Arc<SharedQueue>>,
    pub size: QpSize,
}

/// The size of a queue pair's queues.
#[derive(Clone, Copy, Debug)]
pub struct QpSize {
    pub sends: u32,
    pub send_sges: u32,
    pub receives: u32,
    pub receive_sges: u32,
    pub inline: u32,
}

impl QpSize {
    /// The bytes that the queues pin. Verbs cannot tell, so this is how mlx5 lays them out, whose
    /// entries are the largest: 192 bytes before the data, and each queue a power of two.
    pub fn bytes(&self) -> u64 {
        let data = (16 * self.send_sges).max(self.inline + 4);
        let send = u64::from(192 + data).next_multiple_of(64) * u64::from(self.sends);
        let receive = u64::from(16 * self.receive_sges).next_power_of_two()
            * u64::from(self.receives).next_power_of_two();
        (send.next_power_of_two() + receive).next_multiple_of(mix_shm::PAGE)
    }
}

/// The far end of a reliable queue pair.
pub struct PathAttributes {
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
    Sges(ArrayVec<Sge, MAX_SGES>),
}

/// A request for a reliable send queue.
pub struct SendRequest {
    pub id: u64,
    pub op: Op,
    pub data: SendData,
    pub signaled: bool,
    pub solicited: bool,
}

impl SendRequest {
    /// Whether it uses up one of the peer's receives, and so may have to wait for one.
    #[inline]
    pub fn needs_receive(&self) -> bool {
        matches!(self.op, Op::Send | Op::SendImm(_) | Op::WriteImm(..))
    }
}

/// Room to build a list of requests in, kept so that posting allocates nothing.
#[derive(Default)]
pub struct Chain(Vec<(ffi::ibv_send_wr, Sge)>);

// SAFETY: its pointers are set and followed only within one call of `post`.
unsafe impl Send for Chain {}

/// A queue pair.
pub struct QueuePair {
    handle: Handle<ffi::ibv_qp>,
    domain: Arc<Domain>,
    _queues: (Arc<CompletionQueue>, Option<Arc<SharedQueue>>),
    pub number: u32,
    /// What was asked for, but for what the device granted less of.
    pub size: QpSize,
    transport: Transport,
}

fn attributes(qp_state: u32) -> ffi::ibv_qp_attr {
    ffi::ibv_qp_attr { qp_state, sq_psn: FIRST_PSN, rq_psn: FIRST_PSN, ..Default::default() }
}

impl QueuePair {
    /// Creates one. Sizes that the device refuses give `InvalidInput`.
    pub fn new(domain: &Arc<Domain>, wanted: &QpAttributes<'_>) -> io::Result<Self> {
        let asked = wanted.size;
        let mut init = ffi::ibv_qp_init_attr {
            qp_context: ptr::without_provenance_mut(wanted.key as usize),
            send_cq: wanted.completions.handle.get(),
            recv_cq: wanted.completions.handle.get(),
            srq: wanted.shared.map_or(ptr::null_mut(), |shared| shared.handle.get()),
            cap: ffi::ibv_qp_cap {
                max_send_wr: asked.sends,
                max_recv_wr: asked.receives,
                max_send_sge: asked.send_sges,
                max_recv_sge: asked.receive_sges,
                max_inline_data: asked.inline,
            },
            qp_type: match wanted.transport {
                Transport::Reliable => ffi::IBV_QPT_RC,
                Transport::Datagram { .. } => ffi::IBV_QPT_UD,
            },
            sq_sig_all: 0,
        };
        // SAFETY: the domain and the queues exist, and are held below.
        let create = || unsafe { (verbs().ibv_create_qp)(domain.handle.get(), &mut init) };
        let handle = Handle::new(create).map_err(|error| {
            let QpSize { sends, receives, .. } = asked;
            let kind = match wanted.transport {
                Transport::Reliable => "reliable (RC)",
                Transport::Datagram { .. } => "datagram (UD)",
            };
            let action =
                format!("create a {kind} queue pair for {sends} sends and {receives} receives");
            explain(&action, Some(asked.bytes()), &error)
        })?;
        Ok(Self {
            // SAFETY: it was just created.
            number: unsafe { (*handle.get()).qp_num },
            handle,
            domain: domain.clone(),
            _queues: (wanted.completions.clone(), wanted.shared.cloned()),
            // hns grants less inline data than was asked for, and reports no error.
            size: QpSize {
                sends: asked.sends.min(init.cap.max_send_wr),
                send_sges: asked.send_sges.min(init.cap.max_send_sge),
                receives: asked.receives.min(init.cap.max_recv_wr),
                receive_sges: asked.receive_sges.min(init.cap.max_recv_sge),
                inline: asked.inline.min(init.cap.max_inline_data),
            },
            transport: wanted.transport,
        })
    }

    /// Puts it on a port, after which it takes receives. A datagram queue pair can then send too.
    pub fn bind(&self, port: u8, pkey_index: u16) -> io::Result<()> {
        self.initialise(port, pkey_index).map_err(|error| {
            let action = format!("set up a queue pair on port {port}, P_Key index {pkey_index}");
            explain(&action, None, &error)
        })
    }

    fn initialise(&self, port: u8, pkey_index: u16) -> io::Result<()> {
        let atomics = self.domain.context.limits.atomics;
        let mut init = attributes(ffi::IBV_QPS_INIT);
        (init.port_num, init.pkey_index) = (port, pkey_index);
        let mask = ffi::IBV_QP_PKEY_INDEX | ffi::IBV_QP_PORT;
        if let Transport::Datagram { key } = self.transport {
            self.modify(ffi::ibv_qp_attr { qkey: key, ..init }, mask | ffi::IBV_QP_QKEY)?;
            self.modify(attributes(ffi::IBV_QPS_RTR), 0)?;
            return self.modify(attributes(ffi::IBV_QPS_RTS), ffi::IBV_QP_SQ_PSN);
        }
        // What a peer may really do is decided by each region's rights.
        init.qp_access_flags = ffi::IBV_ACCESS_REMOTE_WRITE | ffi::IBV_ACCESS_REMOTE_READ;
        init.qp_access_flags |= if atomics { ffi::IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        self.modify(init, mask | ffi::IBV_QP_ACCESS_FLAGS)
    }

    fn modify(&self, mut attributes: ffi::ibv_qp_attr, mask: u32) -> io::Result<()> {
        let mask = (mask | ffi::IBV_QP_STATE) as libc::c_int;
        // SAFETY: the queue pair exists, and the attributes hold no pointer.
        check(unsafe { (verbs().ibv_modify_qp)(self.handle.get(), &mut attributes, mask) })
    }

    /// Moves from INIT to RTR.
    pub fn ready_to_receive(&self, path: &PathAttributes) -> io::Result<()> {
        let wanted = ffi::ibv_qp_attr {
            ah_attr: path.to.attributes(),
            path_mtu: path.mtu.into(),
            dest_qp_num: path.qpn,
            max_dest_rd_atomic: path.reads_in,
            min_rnr_timer: path.timers.rnr_timer.min(31),
            ..attributes(ffi::IBV_QPS_RTR)
        };
        let path = ffi::IBV_QP_AV | ffi::IBV_QP_PATH_MTU | ffi::IBV_QP_DEST_QPN;
        let responder = ffi::IBV_QP_MAX_DEST_RD_ATOMIC | ffi::IBV_QP_MIN_RNR_TIMER;
        self.modify(wanted, path | responder | ffi::IBV_QP_RQ_PSN)
    }

    /// Moves from RTR to RTS.
    pub fn ready_to_send(&self, path: &PathAttributes) -> io::Result<()> {
        let wanted = ffi::ibv_qp_attr {
            timeout: path.timers.ack_timer,
            retry_cnt: path.timers.ack_retry.min(7),
            rnr_retry: path.timers.rnr_retry.min(7),
            max_rd_atomic: path.reads_out,
            ..attributes(ffi::IBV_QPS_RTS)
        };
        let retries = ffi::IBV_QP_TIMEOUT | ffi::IBV_QP_RETRY_CNT | ffi::IBV_QP_RNR_RETRY;
        self.modify(wanted, retries | ffi::IBV_QP_SQ_PSN | ffi::IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Whether the device vouches that this queue pair, which must be ready to send, stores the
    /// bytes of each message in order.
    pub fn stores_in_order(&self) -> bool {
        let Some(query) = verbs().ibv_query_qp_data_in_order else { return false };
        let opcodes = [ffi::IBV_WR_RDMA_WRITE, ffi::IBV_WR_SEND, ffi::IBV_WR_RDMA_READ];
        // SAFETY: the queue pair exists.
        opcodes.into_iter().all(|opcode| unsafe { query(self.handle.get(), opcode, 0) } == 1)
    }

    /// Moves to the error state, which flushes both queues.
    pub fn fail(&self) -> io::Result<()> {
        self.modify(attributes(ffi::IBV_QPS_ERR), 0)
    }

    /// Makes a datagram queue pair send again after a failed send.
    pub fn resume(&self) -> io::Result<()> {
        self.modify(attributes(ffi::IBV_QPS_RTS), 0)
    }

    /// Posts a receive.
    #[inline]
    pub fn post_receive(&self, id: u64, sges: &[Sge]) -> io::Result<()> {
        let mut request = receive_request(id, sges);
        // SAFETY: the queue pair exists, the request is only read, and its addresses are ours.
        check(unsafe {
            operation!(self.handle.get(), post_recv(&mut request, &mut ptr::null_mut()))
        })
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
                    wr.send_flags |= ffi::IBV_SEND_INLINE;
                }
            }
            chain.0.push((wr, sge));
        }
        // Linked only now, as pushing may move the entries.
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
        check(unsafe { operation!(self.handle.get(), post_send(first, &mut ptr::null_mut())) })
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
            opcode: ffi::IBV_WR_SEND,
            send_flags: ffi::IBV_SEND_SIGNALED,
            wr: ffi::ibv_send_target {
                ud: ffi::ibv_send_ud { ah: to.handle.get(), remote_qpn, remote_qkey },
            },
            ..Default::default()
        };
        // SAFETY: the queue pair and the handle exist, and the adapter checks the key.
        check(unsafe { operation!(self.handle.get(), post_send(&mut wr, &mut ptr::null_mut())) })
    }
}

/// A request without its data.
#[inline]
fn describe(request: &SendRequest) -> ffi::ibv_send_wr {
    let mut wr = ffi::ibv_send_wr { wr_id: request.id, ..Default::default() };
    wr.send_flags = if request.signaled { ffi::IBV_SEND_SIGNALED } else { 0 };
    if request.solicited && request.needs_receive() {
        wr.send_flags |= ffi::IBV_SEND_SOLICITED;
    }
    if let Op::Write(remote) | Op::WriteImm(remote, _) | Op::Read(remote) = request.op {
        wr.wr.rdma = ffi::ibv_send_rdma { remote_addr: remote.addr, rkey: remote.key };
    }
    wr.opcode = match request.op {
        Op::Send => ffi::IBV_WR_SEND,
        Op::SendImm(data) => {
            wr.imm_data = u32::from_ne_bytes(data);
            ffi::IBV_WR_SEND_WITH_IMM
        }
        Op::Write(_) => ffi::IBV_WR_RDMA_WRITE,
        Op::Read(_) => ffi::IBV_WR_RDMA_READ,
        Op::WriteImm(_, data) => {
            wr.imm_data = u32::from_ne_bytes(data);
            ffi::IBV_WR_RDMA_WRITE_WITH_IMM
        }
        Op::Atomic(remote, atomic) => {
            let (opcode, compare_add, swap) = match atomic {
                Atomic::FetchAdd(add) => (ffi::IBV_WR_ATOMIC_FETCH_AND_ADD, add, 0),
                Atomic::CompareSwap { expected, new } => {
                    (ffi::IBV_WR_ATOMIC_CMP_AND_SWP, expected, new)
                }
            };
            wr.wr.atomic = ffi::ibv_send_atomic {
                remote_addr: remote.addr,
                compare_add,
                swap,
                rkey: remote.key,
            };
            opcode
        }
    };
    wr
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: it exists, and its events were acknowledged as they were taken.
        check_destroyed("queue pair", unsafe { (verbs().ibv_destroy_qp)(self.handle.get()) });
    }
}
