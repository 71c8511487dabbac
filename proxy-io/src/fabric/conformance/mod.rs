//! What every fabric must do. `cargo test` runs the cases on `tcp` and `loopback`, and
//! `mpxyd doctor --self-test` on a host's own adapter. A case fails by panicking.

pub mod control;
pub mod data;
pub mod faults;
pub mod receives;
pub mod rig;

/// Gives every case, as `module::function`, to the macro named.
#[doc(hidden)]
#[macro_export]
macro_rules! with_conformance_cases {
    ($user:ident) => {
        $user! {
            control::datagrams_arrive_unchanged_and_can_be_answered,
            control::a_listen_address_and_a_bare_lid_both_lead_to_the_daemon,
            control::a_sleeping_worker_is_woken_for_each_message,
            data::writes_and_reads_move_exactly_their_bytes,
            data::sends_fill_receives_in_order_both_ways,
            data::four_pieces_are_gathered_and_scattered,
            data::inline_data_is_copied_during_the_call,
            data::requests_without_data_need_no_key,
            data::an_immediate_follows_its_data_and_leaves_the_receive_alone,
            data::a_send_may_carry_an_immediate_and_be_solicited,
            data::a_queue_for_immediates_restocks_itself,
            data::atomics_return_the_old_value_in_order,
            data::more_reads_than_the_peer_accepts_are_queued,
            data::a_send_waits_for_a_receive_and_holds_up_only_what_follows,
            data::lazy_requests_are_sent_at_once_and_never_fill_the_queue,
            data::a_shared_receive_queue_serves_several_connections,
            data::a_region_may_start_anywhere_in_its_memory,
            data::no_completion_is_lost_when_every_queue_is_full,
            data::a_full_queue_behind_the_fabrics_own_probe_loses_nothing,
            receives::a_receive_that_outlives_its_region_fails_and_touches_nothing,
            receives::a_shared_receive_that_outlives_its_region_does_likewise,
            faults::a_wrong_key_or_range_is_refused,
            faults::each_right_is_needed,
            faults::another_domains_memory_is_out_of_reach,
            faults::a_key_dies_with_its_registration,
            faults::a_misaligned_atomic_is_invalid,
            faults::a_send_longer_than_its_receive_fails_both_ends,
            faults::a_stop_reports_what_has_succeeded_and_nothing_after,
            faults::a_queue_pair_that_never_connected_can_be_stopped,
            faults::a_destroyed_queue_pair_says_no_more,
            faults::a_vanished_peer_is_noticed_even_when_idle,
        }
    };
}

/// A case and its name.
pub type Case = (&'static str, fn(rig::Subject));

macro_rules! table {
    ($($module:ident::$case:ident,)*) => {
        &[$((stringify!($case), $module::$case),)*]
    };
}

/// Every case.
pub const CASES: &[Case] = with_conformance_cases!(table);
