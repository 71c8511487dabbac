//! The one table of keys. The reader, `check-config`, `mpxyd.conf(5)`, the shipped file and the
//! reference page are all made from it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use super::Environment;
use super::kinds::{
    Address, Choice, DEFAULT_PORT, File, Flag, Kind, LidTable, Log, LogTarget, Mask, Mode, Name,
    Or, Pkey, Socket, Switch, bytes, range,
};

/// The `fabric` key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum FabricChoice {
    Auto,
    Verbs,
    Tcp,
}

/// A row of the table of the settings `T`.
pub struct Key<T = Config> {
    /// The group that it is listed in.
    pub section: &'static str,
    /// Its name, which is also its field in `T`.
    pub name: &'static str,
    /// Its default, as it would be written.
    pub default: &'static str,
    /// Its effect, or why it has none.
    pub help: &'static str,
    /// Its range, in words.
    pub allowed: fn() -> String,
    /// The value in effect.
    pub show: fn(&T) -> String,
    /// A value with its relative paths and host names spelled out.
    pub(super) expand: fn(&str, &Environment) -> Result<String, String>,
    /// The usual spelling of a value if it is allowed, and whether it was adjusted.
    pub(super) check: fn(&str) -> Option<(String, bool)>,
    pub(super) spaces: fn() -> bool,
}

fn takes_spaces<K: Kind>(_: &K) -> bool {
    K::SPACES
}

macro_rules! keys {
    (
        $(#[$about:meta])* struct $settings:ident { $($(#[$more:meta])* $extra:ident: $extra_type:ty)? }
        $(#[$table_about:meta])* static $table:ident;
        $($section:literal {
            $($(#[doc = $help:literal])+ $name:ident: $type:ty = $default:literal, $kind:expr;)+
        })+
    ) => {
        $(#[$about])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $settings {
            $($($(#[doc = $help])+ pub $name: $type,)+)+
            $($(#[$more])* pub $extra: $extra_type,)?
        }

        impl $settings {
            /// Reads each key's text, or its default. Fails with the name of a key whose text is
            /// not allowed.
            pub(super) fn from_text(
                text: impl Fn(&str) -> Option<String>,
            ) -> Result<Self, &'static str> {
                Ok(Self {
                    $($($name: $kind
                        .parse(text(stringify!($name)).as_deref().unwrap_or($default))
                        .ok_or(stringify!($name))?,)+)+
                    $($extra: Default::default(),)?
                })
            }
        }

        $(#[$table_about])*
        pub static $table: &[Key<$settings>] = &[$($(Key {
            section: $section,
            name: stringify!($name),
            default: $default,
            help: concat!($($help),+).trim_ascii_start(),
            allowed: || Kind::allowed(&typed::<$type, _>($kind)),
            show: |settings| $kind.show(&settings.$name),
            expand: |text, environment| typed::<$type, _>($kind).expand(text, environment),
            check: |text| {
                let kind = typed::<$type, _>($kind);
                Some((kind.show(&kind.parse(text)?), kind.adjusts(text)))
            },
            spaces: || takes_spaces(&typed::<$type, _>($kind)),
        },)+)+];
    };
}

/// Gives the bounds in a row the type of its field.
fn typed<T, K: Kind<Value = T>>(kind: K) -> K {
    kind
}

const FABRICS: &[(&str, FabricChoice)] =
    &[("auto", FabricChoice::Auto), ("verbs", FabricChoice::Verbs), ("tcp", FabricChoice::Tcp)];
/// With their verbs codes.
const MTUS: &[(&str, u8)] = &[("256", 1), ("512", 2), ("1024", 3), ("2048", 4), ("4096", 5)];
const HOUR_MS: u32 = 3_600_000;
const MANY: u32 = 1 << 24;
const HUGE: u64 = 1 << 50;

keys! {
    /// The daemon's settings, a field for each key.
    struct Config {
        /// The `tenant.NAME.KEY` settings, by name.
        tenants: BTreeMap<String, Tenant>
    }
    /// Every key, in the order of the manual.
    static KEYS;

    "Clients" {
        /// The Unix socket that clients attach to. `auto` is `$MPXYD_SOCKET` if that is set, and
        /// `/run/mpxyd/mpxyd.sock` for root and the packaged service. For others it is `$XDG_RUNTIME_DIR/mpxyd/mpxyd.sock`, or else
        /// `/tmp/mpxyd-UID/mpxyd.sock`. A socket passed by systemd takes its place.
        socket_path: Option<PathBuf> = "auto", Or("auto", Socket);
        /// The socket's group. The daemon's user must belong to it.
        socket_group: Option<String> = "none", Or("none", Name("a group's name or number"));
        /// Who may attach: those who may write the socket. `auto` is 0660 with `socket_group`, else
        /// 0666 for `/run/mpxyd/mpxyd.sock` and 0600 for any other. It leaves the mode of a socket
        /// passed by systemd alone.
        socket_mode: Option<u32> = "auto", Or("auto", Mode);
        /// The SCIF port for coprocessor clients, where libscif is installed. 0 picks a free one.
        scif_port_id: u16 = "68", range(0, u16::MAX);
        /// The backlog of the SCIF port.
        scif_listen_qlen: u32 = "240", range(1, 65535);
        /// With 0, a card that has verbs receives on its own queue pairs (MSS) wherever it sits,
        /// never through proxy-in (MXS). Full-offload clients are not affected.
        mcm_proxy_in: bool = "1", Flag;
        /// Choose MSS for the first card when the adapter's NUMA node is not known.
        mcm_mic0_mss: bool = "1", Flag;
        /// Choose MSS for the second card when the adapter's NUMA node is not known.
        mcm_mic1_mss: bool = "0", Flag;
    }
    "Network" {
        /// Where peers reach this daemon, by UDP and, on the tcp fabric, by TCP. Port 0 picks a free
        /// one. Any address but loopback needs `key_file` or `allow_unauthenticated`.
        listen: SocketAddr = "127.0.0.1:7468", Address(Some(DEFAULT_PORT));
        /// What carries the data. `auto` is verbs if `device` names one, or if the host has an RDMA
        /// port that can be used at the start. Otherwise it is tcp, and the log says why. It never
        /// changes later.
        fabric: FabricChoice = "auto", Choice(FABRICS);
        /// The only RDMA device, or port, to serve. With `all`, clients choose by name.
        device: Option<String> = "all", Or("all", Name("NAME or NAME:PORT"));
        /// The entry of the port's GID table to use. `auto` prefers the RoCE v2 GID of `listen`.
        gid_index: Option<u8> = "auto", Or("auto", range(0, 255));
        /// The partition to use on verbs, such as 0x8001. `auto` is the first entry of the port's
        /// table.
        pkey: Option<u16> = "auto", Or("auto", Pkey);
        /// The secret that all peers share, made by `mpxyd keygen`. It may hold two keys during a
        /// rotation.
        key_file: Option<PathBuf> = "none", Or("none", File);
        /// With `key_file`, encrypt and authenticate all that leaves the host on the tcp fabric.
        /// `off` is faster, for a trusted network. Both ends need the same. Data on an adapter is
        /// never encrypted.
        encryption: bool = "on", Switch;
        /// Listen beyond loopback without a key, so that anyone on the network can connect.
        allow_unauthenticated: bool = "0", Flag;
        /// Let clients listen for SCM peers on a `listen` address beyond loopback. SCM has no
        /// authentication, and `key_file` does not cover it.
        allow_scm: bool = "0", Flag;
        /// The hosts behind the LIDs that old clients name on RoCE and tcp. A LID that is not
        /// listed is the low 16 bits of an IPv4 address in our own /16.
        lid_table: Vec<(u16, IpAddr)> = "none", LidTable;
        /// The traffic class of every connection on verbs, whatever the client asks for.
        traffic_class: Option<u8> = "auto", Or("auto", range(0, 255));
        /// The service level of every connection on verbs, whatever the client asks for.
        service_level: Option<u8> = "auto", Or("auto", range(0, 15));
        /// The path MTU to offer on verbs, whatever the client asks for.
        mtu: Option<u8> = "auto", Or("auto", Choice(MTUS));
    }
    "Connections" {
        /// The first wait for the reply to a connection request. It doubles with each try.
        mcm_req_timeout_ms: u32 = "4000", range(1, HOUR_MS);
        /// The first wait for the RTU after a reply. It doubles with each try.
        mcm_rep_timeout_ms: u32 = "2000", range(1, HOUR_MS);
        /// Tries for a request or a reply. A client's own deadline may end them sooner.
        mcm_retry_count: u32 = "10", range(1, 1000);
        /// The first wait for the reply to a UCM request.
        ucm_req_timeout_ms: u32 = "800", range(1, HOUR_MS);
        /// The first wait for the RTU after a UCM reply.
        ucm_rep_timeout_ms: u32 = "800", range(1, HOUR_MS);
        /// Tries for a UCM request or reply.
        ucm_retry_count: u32 = "10", range(1, 1000);
        /// The first wait for the reply to an MCM disconnect.
        cm_disconnect_timeout_ms: u32 = "1000", range(1, HOUR_MS);
        /// How long an SCM peer may take over one step, or a daemon over an address query, when the
        /// client has set no deadline.
        cm_step_timeout_ms: u32 = "30000", range(1, HOUR_MS);
        /// How long a client may take to answer a request, a reply or a disconnect.
        cm_answer_timeout_ms: u32 = "300000", range(1, 24 * HOUR_MS);
        /// How long an ended connection is remembered, so that late repeats are known as such.
        cm_linger_ms: u32 = "60000", range(1, HOUR_MS);
        /// The most ended connections to remember. The oldest goes first.
        cm_max_lingering: u32 = "16384", range(1, MANY);
        /// The most new requests on their way to one peer at once. Others wait their turn.
        cm_window: u32 = "64", range(1, 65536);
        /// Connection messages that a verbs port can have queued in each direction.
        mcm_depth: u32 = "500", range(16, 65536);
        /// How soon a connection fails after its peer has vanished without a word. Also how long a
        /// send that its peer does not take may keep locked memory that another waits for.
        peer_timeout_ms: u32 = "30000", range(100, HOUR_MS);
        /// How long a disconnect waits for work that makes no progress.
        drain_timeout_ms: u32 = "2000", range(1, HOUR_MS);
    }
    "Data path" {
        /// The longest message, in MiB.
        max_message_mb: u32 = "1024", range(1, 2047);
        /// Staging for each direction of one client, in MiB. It takes memory only while in use.
        buffer_pool_mb: u32 = "32", range(0, 2039);
        /// The size of the pieces in which ordinary memory moves through staging. The default grows to
        /// 512K within a stream on tcp.
        buffer_segment_size: u32 = "131072", bytes(1, 1 << 30).adjusted(
            |size: u32| size.next_power_of_two().clamp(4096, 8 << 20),
            "rounded to a power of two from 4K to 8M",
        );
        /// The largest payload that clients put into the request itself.
        buffer_inline_threshold: u32 = "256",
            bytes(0, 65536).adjusted(|size: u32| size.min(256), "lowered to 256");
        /// The inline size to ask the adapter for. 0 turns inline data off.
        mcm_ib_inline: u32 = "256", bytes(0, 4096).adjusted(
            |size: u32| if size == 0 { 0 } else { size.max(256) },
            "raised to 256 unless 0",
        );
        /// Segments outstanding on one queue pair.
        proxy_tx_depth: u32 = "512", range(2, 65536)
            .adjusted(u32::next_power_of_two, "rounded up to a power of two");
        /// Slots in the rings that carry inbound requests and their answers.
        proxy_rx_depth: u32 = "512", range(2, 65536)
            .adjusted(u32::next_power_of_two, "rounded up to a power of two");
        /// On verbs, the most requests of a batch that share one completion from the adapter.
        mcm_rw_signal_rate: u32 = "16", range(1, 65536);
        /// Reads that proxy-in has outstanding on one queue pair.
        mcm_rr_max_pending: u32 = "40", range(1, 65536);
        /// With 1, a write or send from ordinary memory completes once it is copied and posted.
        /// With 0, success means that the data is at the target.
        mcm_eager_completion: bool = "0", Flag;
    }
    "Threads" {
        /// Threads that move data. A client stays with one. `auto` is one for every 8 CPUs that
        /// the daemon may use, from 1 to 8.
        workers: Option<u16> = "auto", Or("auto", range(1, 256));
        /// 0 pins nothing. 1 gives each worker its own CPU from `mcm_affinity_base_mic` up; with a
        /// base of 0, it only keeps workers on the adapter's NUMA node. 2 pins all workers to the
        /// base. Only CPUs that the daemon inherited are used.
        mcm_affinity: u8 = "1", range(0, 2);
        /// The first CPU for workers. 0 chooses by the adapter's NUMA node.
        mcm_affinity_base_mic: u16 = "0", range(0, u16::MAX);
        /// With 1, a worker never sleeps while it has a client: a core spent for latency.
        /// `mcm_affinity 2` sets this too, unless a later line clears it.
        mcm_op_poll: bool = "0", Flag;
    }
    "Limits" {
        /// Clients in all.
        max_clients: u32 = "65536", range(1, MANY);
        /// Clients of one user.
        max_clients_per_user: u32 = "4096", range(1, MANY);
        /// Shared memory that all clients together may register. `auto` is three quarters of the
        /// memory that the daemon may use: the host's, or its cgroup's limit if that is less.
        max_pinned_total: Option<u64> = "auto", Or("auto", bytes(4096, HUGE));
        /// Shared memory that one user's clients may register. `auto` is five eighths of it.
        max_pinned_per_user: Option<u64> = "auto", Or("auto", bytes(4096, HUGE));
        /// Shared memory that one client may register. `auto` is half of it.
        max_memory_per_client: Option<u64> = "auto", Or("auto", bytes(4096, HUGE));
        /// The daemon's own memory that clients may make it hold: rings, queues and posted
        /// requests. `auto` is a quarter of the memory that it may use.
        max_daemon_memory: Option<u64> = "auto", Or("auto", bytes(1 << 20, HUGE));
        /// Registered regions of one client.
        max_regions_per_client: u32 = "16384", range(1, MANY);
        /// Queue pairs of one client. Its domains, shared queues and listeners each have this bound
        /// too.
        max_qps_per_client: u32 = "16384", range(1, MANY);
        /// Requests and receives that one client may have outstanding.
        max_requests_per_client: u32 = "1048576", range(1, 1 << 30);
        /// Inbound connections that have not finished their handshake.
        max_half_open: u32 = "16384", range(1, MANY);
        /// Bytes a second that one client may post, or serve to its peers' reads. Past it, work
        /// waits. 0 is no limit.
        max_bytes_per_second: u64 = "0", bytes(0, HUGE);
        /// Requests a second that one client may post. Past it, work waits. 0 is no limit.
        max_operations_per_second: u64 = "0", range(0, 1_000_000_000);
        /// How long a connection to the client socket may take to say what it is.
        hello_timeout_ms: u32 = "10000", range(10, HOUR_MS);
    }
    "Logs and metrics" {
        /// `auto` is the journal under systemd and stderr in the foreground. Detached, it is
        /// `/var/log/mpxyd.log` with the system's socket, else the socket's path plus `.log`. A file
        /// is appended to; one that cannot be written gives a warning, and `auto` is used.
        log_file: Option<LogTarget> = "auto", Or("auto", Log);
        /// Bits: 0x1 clients and connections, 0x2 connection management, 0x4 data path, 0x8 general
        /// detail, 0x10 performance, 0x20 wake-ups, 0x40 receive completions. Errors and warnings
        /// always show.
        log_level: u32 = "0", Mask;
        /// Holds the daemon's pid. `auto` is the socket's path plus `.pid`, which is locked in any
        /// case, and is enough if this file cannot be written.
        lock_file: Option<PathBuf> = "auto", Or("auto", File);
        /// Log a client's counters when it closes.
        mcm_counters: bool = "0", Flag;
        /// Log the length and the passes of each spell of work. The same as `log_level` bit 0x10.
        mcm_perf_profile: bool = "0", Flag;
        /// Where to serve Prometheus metrics over HTTP, at `/metrics`, beside `/healthz` and
        /// `/readyz`. They name no client or user.
        metrics_listen: Option<SocketAddr> = "off", Or("off", Address(None));
    }
    "Accepted, with no effect" {
        /// `mcm_rw_signal_rate` covers the reads of proxy-in too.
        mcm_rr_signal_rate: u32 = "1", range(1, 65536);
        /// Workers take clients in turn, in batches of their own size.
        mcm_wr_max: u32 = "10", range(1, 65536);
        /// Completions are taken in batches of the fabric's own size.
        mcm_wc_max: u32 = "10", range(1, 65536);
        /// Staging is always aligned to a cache line or better. uDAPL's daemon ignores it too.
        buffer_alignment: u32 = "64", bytes(0, 1 << 30);
        /// Staging always belongs to one client. uDAPL's daemon ignores it too.
        buffer_pool_shared: bool = "0", Flag;
        /// `mcm_affinity_base_mic` places all workers. uDAPL's daemon ignores it too.
        mcm_affinity_base_hca: u16 = "0", range(0, u16::MAX);
    }
}

keys! {
    /// One tenant's settings.
    struct Tenant {}
    /// Every key that can follow `tenant.NAME.`.
    static TENANT_KEYS;

    "Tenants" {
        /// Makes the tenant: whoever attaches at this socket belongs to it.
        socket_path: Option<PathBuf> = "none", Or("none", Socket);
        /// The group of its socket. The daemon's user must belong to it.
        socket_group: Option<String> = "none", Or("none", Name("a group's name or number"));
        /// Who may attach. `auto` is 0660 with a group, else 0600.
        socket_mode: Option<u32> = "auto", Or("auto", Mode);
        /// Its own key, so that only daemons which have it can speak for this tenant.
        key_file: Option<PathBuf> = "inherit", Or("inherit", File);
        /// All its clients together.
        max_clients: Option<u32> = "none", Or("none", range(1, MANY));
        /// Shared memory that all its clients together may register.
        max_pinned_total: Option<u64> = "none", Or("none", bytes(4096, HUGE));
        /// The daemon's own memory that all its clients together may make it hold.
        max_daemon_memory: Option<u64> = "none", Or("none", bytes(1 << 20, HUGE));
        /// Bytes a second that all its clients together may post, or serve to their peers' reads.
        /// 0 is no limit.
        max_bytes_per_second: u64 = "0", bytes(0, HUGE);
        /// Requests a second that all its clients together may post. 0 is no limit.
        max_operations_per_second: u64 = "0", range(0, 1_000_000_000);
        /// Clients of one of its users.
        max_clients_per_user: Option<u32> = "inherit", Or("inherit", range(1, MANY));
        /// Shared memory that one of its users may register.
        max_pinned_per_user: Option<u64> = "inherit", Or("inherit", bytes(4096, HUGE));
        /// Shared memory that one of its clients may register.
        max_memory_per_client: Option<u64> = "inherit", Or("inherit", bytes(4096, HUGE));
        /// Registered regions of one of its clients.
        max_regions_per_client: Option<u32> = "inherit", Or("inherit", range(1, MANY));
        /// Queue pairs of one of its clients.
        max_qps_per_client: Option<u32> = "inherit", Or("inherit", range(1, MANY));
        /// Requests and receives that one of its clients may have outstanding.
        max_requests_per_client: Option<u32> = "inherit", Or("inherit", range(1, 1 << 30));
    }
}

impl Default for Tenant {
    fn default() -> Self {
        Self::from_text(|_| None).expect("the defaults are allowed")
    }
}
