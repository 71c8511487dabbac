//! DAT's structs, with the fields named as in C.

use std::mem::offset_of;

use super::{Fact, Handle};

/// The address of something that the consumer may read.
pub type Pointer = usize;
/// Called with its instance data and an EVD.
pub type AgentFunction = extern "C" fn(Pointer, Handle);

/// Text, padded with zeros.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Name(pub [u8; 256]);

impl Default for Name {
    fn default() -> Self {
        Self([0; 256])
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        let mut name = Self::default();
        name.0[..255].iter_mut().zip(text.bytes()).for_each(|(place, byte)| *place = byte);
        name
    }
}

/// What a CNO signals besides its waiters.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Proxy {
    pub agent: Agent,
    pub fd: i32,
}

impl Default for Proxy {
    fn default() -> Self {
        Self { agent: Agent::default() }
    }
}

/// The part of an event that depends on its number.
#[derive(Clone, Copy)]
#[repr(C)]
pub union EventData {
    pub dto: DtoData,
    pub arrival: ArrivalData,
    pub connection: ConnectionData,
    pub error: AsyncData,
}

impl Default for EventData {
    fn default() -> Self {
        Self { arrival: ArrivalData::default() }
    }
}

/// Where the IB extension keeps these in `event_extension_data`, in 32-bit words.
pub const EXTENSION_TYPE: usize = 0;
pub const EXTENSION_STATUS: usize = 1;
pub const EXTENSION_IMMEDIATE: usize = 2;

fn field_facts(c_type: &str, field: &str, offset: usize, size: usize) -> [Fact; 2] {
    [
        (format!("offsetof({c_type}, {field})"), offset),
        (format!("sizeof((({c_type} *)0)->{field})"), size),
    ]
}

macro_rules! structs {
    ($($name:ident = $c_type:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[doc = concat!("`", stringify!($c_type), "`.")]
            #[derive(Clone, Copy, Default)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type,)* }
        )*

        /// The size of every struct, and the place and size of every field.
        #[allow(dead_code, reason = "for the dat-layout example")]
        pub fn facts() -> Vec<Fact> {
            let extension = "DAT_IB_EXTENSION_EVENT_DATA";
            let mut facts = [
                field_facts(extension, "type", 4 * EXTENSION_TYPE, 4),
                field_facts(extension, "status", 4 * EXTENSION_STATUS, 4),
                field_facts(extension, "val.immed.data", 4 * EXTENSION_IMMEDIATE, 4),
            ]
            .concat();
            $(
                let c_type = stringify!($c_type);
                facts.push((format!("sizeof({c_type})"), size_of::<$name>()));
                $(
                    let (offset, size) = (offset_of!($name, $field), size_of::<$type>());
                    facts.extend(field_facts(c_type, stringify!($field), offset, size));
                )*
            )*
            facts
        }
    };
}

structs! {
    ProviderInfo = DAT_PROVIDER_INFO {
        ia_name: Name,
        dapl_version_major: u32,
        dapl_version_minor: u32,
        is_thread_safe: u32,
    }
    NamedAttr = DAT_NAMED_ATTR {
        name: Pointer,
        value: Pointer,
    }
    LmrTriplet = DAT_LMR_TRIPLET {
        virtual_address: u64,
        segment_length: u32,
        lmr_context: u32,
    }
    RmrTriplet = DAT_RMR_TRIPLET {
        virtual_address: u64,
        segment_length: u32,
        rmr_context: u32,
    }
    RegionDescription = DAT_SHARED_MEMORY {
        virtual_address: Pointer,
        shared_memory_id: Pointer,
    }
    Agent = DAT_OS_WAIT_PROXY_AGENT {
        instance_data: Pointer,
        proxy_agent_func: Option<AgentFunction>,
    }
    IaAttr = DAT_IA_ATTR {
        adapter_name: Name,
        vendor_name: Name,
        hardware_version_major: u32,
        hardware_version_minor: u32,
        firmware_version_major: u32,
        firmware_version_minor: u32,
        ia_address_ptr: Pointer,
        max_eps: i32,
        max_dto_per_ep: i32,
        max_rdma_read_per_ep_in: i32,
        max_rdma_read_per_ep_out: i32,
        max_evds: i32,
        max_evd_qlen: i32,
        max_iov_segments_per_dto: i32,
        max_lmrs: i32,
        max_lmr_block_size: u32,
        max_lmr_virtual_address: u64,
        max_pzs: i32,
        max_message_size: u32,
        max_rdma_size: u32,
        max_rmrs: i32,
        max_rmr_target_address: u64,
        max_srqs: i32,
        max_ep_per_srq: i32,
        max_recv_per_srq: i32,
        max_iov_segments_per_rdma_read: i32,
        max_iov_segments_per_rdma_write: i32,
        max_rdma_read_in: i32,
        max_rdma_read_out: i32,
        max_rdma_read_per_ep_in_guaranteed: u32,
        max_rdma_read_per_ep_out_guaranteed: u32,
        zb_supported: u32,
        extension_supported: u32,
        extension_version: i32,
        num_transport_attr: i32,
        transport_attr: Pointer,
        num_vendor_attr: i32,
        vendor_attr: Pointer,
    }
    ProviderAttr = DAT_PROVIDER_ATTR {
        provider_name: Name,
        provider_version_major: u32,
        provider_version_minor: u32,
        dapl_version_major: u32,
        dapl_version_minor: u32,
        lmr_mem_types_supported: u32,
        iov_ownership_on_return: u32,
        dat_qos_supported: u32,
        completion_flags_supported: u32,
        is_thread_safe: u32,
        max_private_data_size: i32,
        supports_multipath: u32,
        ep_creator: u32,
        pz_support: u32,
        optimal_buffer_alignment: u32,
        evd_stream_merging_supported: [[u32; 6]; 6],
        srq_supported: u32,
        srq_watermarks_supported: i32,
        srq_ep_pz_difference_supported: u32,
        srq_info_supported: i32,
        ep_recv_info_supported: i32,
        lmr_sync_req: u32,
        dto_async_return_guaranteed: u32,
        rdma_write_for_rdma_read_req: u32,
        rdma_read_lmr_rmr_context_exposure: u32,
        rmr_scope_supported: u32,
        is_signal_safe: u32,
        ha_supported: u32,
        ha_loadbalancing: u32,
        num_provider_specific_attr: i32,
        provider_specific_attr: Pointer,
    }
    EpAttr = DAT_EP_ATTR {
        service_type: u32,
        max_message_size: u32,
        max_rdma_size: u32,
        qos: u32,
        recv_completion_flags: u32,
        request_completion_flags: u32,
        max_recv_dtos: i32,
        max_request_dtos: i32,
        max_recv_iov: i32,
        max_request_iov: i32,
        max_rdma_read_in: i32,
        max_rdma_read_out: i32,
        srq_soft_hw: i32,
        max_rdma_read_iov: i32,
        max_rdma_write_iov: i32,
        ep_transport_specific_count: i32,
        ep_transport_specific: Pointer,
        ep_provider_specific_count: i32,
        ep_provider_specific: Pointer,
    }
    EpParam = DAT_EP_PARAM {
        ia_handle: Handle,
        ep_state: u32,
        comm: [i32; 3],
        local_ia_address_ptr: Pointer,
        local_port_qual: u64,
        remote_ia_address_ptr: Pointer,
        remote_port_qual: u64,
        pz_handle: Handle,
        recv_evd_handle: Handle,
        request_evd_handle: Handle,
        connect_evd_handle: Handle,
        srq_handle: Handle,
        ep_attr: EpAttr,
    }
    SrqAttr = DAT_SRQ_ATTR {
        max_recv_dtos: i32,
        max_recv_iov: i32,
        low_watermark: i32,
    }
    SrqParam = DAT_SRQ_PARAM {
        ia_handle: Handle,
        srq_state: u32,
        pz_handle: Handle,
        max_recv_dtos: i32,
        max_recv_iov: i32,
        low_watermark: i32,
        available_dto_count: i32,
        outstanding_dto_count: i32,
    }
    PzParam = DAT_PZ_PARAM {
        ia_handle: Handle,
    }
    PspParam = DAT_PSP_PARAM {
        ia_handle: Handle,
        conn_qual: u64,
        evd_handle: Handle,
        psp_flags: u32,
    }
    RspParam = DAT_RSP_PARAM {
        ia_handle: Handle,
        conn_qual: u64,
        evd_handle: Handle,
        ep_handle: Handle,
    }
    CrParam = DAT_CR_PARAM {
        remote_ia_address_ptr: Pointer,
        remote_port_qual: u64,
        private_data_size: i32,
        private_data: Pointer,
        local_ep_handle: Handle,
    }
    EvdParam = DAT_EVD_PARAM {
        ia_handle: Handle,
        evd_qlen: i32,
        evd_state: u32,
        cno_handle: Handle,
        evd_flags: u32,
    }
    CnoParam = DAT_CNO_PARAM {
        ia_handle: Handle,
        proxy_type: u32,
        proxy: Proxy,
    }
    LmrParam = DAT_LMR_PARAM {
        ia_handle: Handle,
        mem_type: u32,
        region_desc: RegionDescription,
        length: u64,
        pz_handle: Handle,
        mem_priv: u32,
        va_type: u32,
        lmr_context: u32,
        rmr_context: u32,
        registered_size: u64,
        registered_address: u64,
    }
    DtoData = DAT_DTO_COMPLETION_EVENT_DATA {
        ep_handle: Handle,
        user_cookie: u64,
        status: u32,
        transfered_length: u32,
        operation: u32,
        rmr_context: u32,
    }
    ArrivalData = DAT_CR_ARRIVAL_EVENT_DATA {
        sp_handle: Handle,
        local_ia_address_ptr: Pointer,
        conn_qual: u64,
        cr_handle: Handle,
        truncate_flag: u32,
    }
    ConnectionData = DAT_CONNECTION_EVENT_DATA {
        ep_handle: Handle,
        private_data_size: i32,
        private_data: Pointer,
    }
    AsyncData = DAT_ASYNCH_ERROR_EVENT_DATA {
        dat_handle: Handle,
        reason: u32,
    }
    Event = DAT_EVENT {
        event_number: u32,
        evd_handle: Handle,
        event_data: EventData,
        event_extension_data: [u32; 16],
    }
    Table = DAT_PROVIDER {
        device_name: Pointer,
        extension: Pointer,
        ia_open_func: Pointer,
        ia_query_func: Pointer,
        ia_close_func: Pointer,
        set_consumer_context_func: Pointer,
        get_consumer_context_func: Pointer,
        get_handle_type_func: Pointer,
        cno_create_func: Pointer,
        cno_modify_agent_func: Pointer,
        cno_query_func: Pointer,
        cno_free_func: Pointer,
        cno_wait_func: Pointer,
        cr_query_func: Pointer,
        cr_accept_func: Pointer,
        cr_reject_func: Pointer,
        cr_handoff_func: Pointer,
        evd_create_func: Pointer,
        evd_query_func: Pointer,
        evd_modify_cno_func: Pointer,
        evd_enable_func: Pointer,
        evd_disable_func: Pointer,
        evd_wait_func: Pointer,
        evd_resize_func: Pointer,
        evd_post_se_func: Pointer,
        evd_dequeue_func: Pointer,
        evd_free_func: Pointer,
        ep_create_func: Pointer,
        ep_query_func: Pointer,
        ep_modify_func: Pointer,
        ep_connect_func: Pointer,
        ep_dup_connect_func: Pointer,
        ep_disconnect_func: Pointer,
        ep_post_send_func: Pointer,
        ep_post_recv_func: Pointer,
        ep_post_rdma_read_func: Pointer,
        ep_post_rdma_write_func: Pointer,
        ep_get_status_func: Pointer,
        ep_free_func: Pointer,
        lmr_create_func: Pointer,
        lmr_query_func: Pointer,
        lmr_free_func: Pointer,
        rmr_create_func: Pointer,
        rmr_query_func: Pointer,
        rmr_bind_func: Pointer,
        rmr_free_func: Pointer,
        psp_create_func: Pointer,
        psp_query_func: Pointer,
        psp_free_func: Pointer,
        rsp_create_func: Pointer,
        rsp_query_func: Pointer,
        rsp_free_func: Pointer,
        pz_create_func: Pointer,
        pz_query_func: Pointer,
        pz_free_func: Pointer,
        psp_create_any_func: Pointer,
        ep_reset_func: Pointer,
        evd_set_unwaitable_func: Pointer,
        evd_clear_unwaitable_func: Pointer,
        lmr_sync_rdma_read_func: Pointer,
        lmr_sync_rdma_write_func: Pointer,
        ep_create_with_srq_func: Pointer,
        ep_recv_query_func: Pointer,
        ep_set_watermark_func: Pointer,
        srq_create_func: Pointer,
        srq_free_func: Pointer,
        srq_post_recv_func: Pointer,
        srq_query_func: Pointer,
        srq_resize_func: Pointer,
        srq_set_lw_func: Pointer,
        csp_create_func: Pointer,
        csp_query_func: Pointer,
        csp_free_func: Pointer,
        ep_common_connect_func: Pointer,
        rmr_create_for_ep_func: Pointer,
        ep_post_send_with_invalidate_func: Pointer,
        ep_post_rdma_read_to_rmr_func: Pointer,
        cno_fd_create_func: Pointer,
        cno_trigger_func: Pointer,
        ia_ha_related_func: Pointer,
        handle_extendedop_func: Pointer,
    }
}
