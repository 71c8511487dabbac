//! The raw layer's one handle, and all of its calls. The work is done in the modules below it.

use std::os::fd::RawFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mix_proto::model::{
    Access, Opened, PeerInfo, Post, QpAttributes, QpState as VerbsState, Receive, Request, Segment,
};
use mix_proto::{QpAddr, Target};
use mix_shm::Mapping;

use super::choose;
use super::datagram::Destination;
use super::lifecycle::{self, private_data};
use super::memory::{self, RegionOptions, Registered, SharedPiece};
use super::objects::{Object, unknown};
use super::owner::Owner;
use super::post::Poster;
use super::qp::{Driver, QpOptions, QpState, Transport};
use super::queue::{Arm, Entry, Item, Notifier};
use super::region::{Backing, RegionInfo};
use super::session::Session;
use crate::error::{Error, Result, timed_out};
use crate::options::{ConnectOptions, Landing, ListenOptions, OpenOptions};
use crate::target::ToTarget;

/// One attachment to the daemon. Clones share it; dropping the last ends its connections, frees
/// its resources and joins its threads.
#[derive(Clone)]
pub struct Client(Arc<Owner>);

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").field("socket", &self.socket()).finish_non_exhaustive()
    }
}

/// # The attachment
impl Client {
    /// Attaches to the daemon and opens one of its ports.
    pub fn open(options: &OpenOptions) -> Result<Self> {
        Ok(Self(Arc::new(Owner::open(options)?)))
    }

    /// The daemon's address, port and limits, as they were when the client was opened.
    #[inline]
    pub fn info(&self) -> &Opened {
        &self.0.info
    }

    /// The same as they are now.
    pub fn query(&self) -> Result<Opened> {
        self.0.query()
    }

    /// The daemon's socket.
    pub fn socket(&self) -> &Path {
        &self.session().attachment.path
    }

    /// Fails once the daemon is gone, or in a forked child.
    pub fn check(&self) -> Result<()> {
        self.session().check_process()?;
        self.session().probe();
        self.session().alive()
    }

    /// Whether the two are clones of one client.
    #[inline]
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Gives an object a value of the program's own, which is 0 at first. Entries that arrive from
    /// now on carry it.
    pub fn set_context(&self, object: Object, context: u64) -> Result<()> {
        self.session().objects()?.with_context(object, |place| *place = context)
    }

    /// That value.
    pub fn context(&self, object: Object) -> Result<u64> {
        self.session().objects()?.with_context(object, |place| *place)
    }

    #[inline]
    fn session(&self) -> &Session {
        &self.0.session
    }

    /// Whether the session has ended, as far as is known without a look at the socket.
    pub(crate) fn is_lost(&self) -> bool {
        self.session().alive().is_err()
    }
}

/// # Memory
impl Client {
    /// Creates a protection domain.
    pub fn create_domain(&self, landing: Landing) -> Result<u32> {
        let (turn, request) =
            (self.session().turn()?, Request::CreateDomain { kind: landing.into() });
        Ok(turn.create(&request, |objects, handle, _| objects.domains.insert(handle, ()))?.0)
    }

    /// Destroys one. Busy while it has regions, queue pairs or shared receive queues.
    pub fn destroy_domain(&self, domain: u32) -> Result<()> {
        lifecycle::destroy_domain(self.session(), domain)
    }

    /// Registers any range as ordinary memory, which peers name by its address. In a direct domain
    /// it takes no remote rights and no receives. The first one starts the copy thread.
    ///
    /// # Safety
    /// The range stays mapped with the same rights until it is deregistered or the client is
    /// dropped. Requests that name it, and peers as far as `access` allows, read and write it from
    /// other threads: hold no Rust reference to bytes that they may change.
    pub unsafe fn register(
        &self,
        domain: u32,
        addr: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Registered> {
        let options = RegionOptions { access, ..RegionOptions::default() };
        // SAFETY: as the caller promises.
        unsafe { self.register_with(domain, addr, len, &options) }
    }

    /// The same with more choices.
    ///
    /// # Safety
    /// As for [`Self::register`], but with an accessor, that answers for the range being mapped.
    pub unsafe fn register_with(
        &self,
        domain: u32,
        addr: *mut u8,
        len: usize,
        options: &RegionOptions,
    ) -> Result<Registered> {
        // SAFETY: as the caller promises.
        unsafe { memory::register_ordinary(self.session(), domain, (addr, len), options, None) }
    }

    /// Registers shared memory: `len` bytes from `offset` into 1 to 250 `pieces` laid end to end.
    /// Peers call its first byte `addr`, which must lie as far into its page as `offset` does. The
    /// library cannot reach such a region, so datagrams cannot use it.
    pub fn register_shared(
        &self,
        domain: u32,
        addr: u64,
        len: u64,
        access: Access,
        pieces: &[SharedPiece<'_>],
        offset: u64,
    ) -> Result<Registered> {
        let info = RegionInfo { domain, iova: addr, len, access };
        memory::register_shared(self.session(), info, (pieces, offset), None, Backing::default())
    }

    /// Registers the first `len` bytes of a mapping: as shared memory if it has memfds, which are
    /// then closed. The region keeps it mapped.
    pub fn register_mapping(
        &self,
        domain: u32,
        mapping: Mapping,
        len: usize,
        access: Access,
    ) -> Result<(Registered, Arc<Mapping>)> {
        memory::register_mapping(self.session(), domain, mapping, len, access)
    }

    /// [Adopts](crate::adopt) a range and registers it as shared memory. Deregistering it, or
    /// dropping the client, turns it back.
    ///
    /// # Safety
    /// As for [`Adoption::new`](crate::adopt::Adoption::new), and the range stays mapped while
    /// requests name it.
    pub unsafe fn adopt(
        &self,
        domain: u32,
        addr: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Registered> {
        // SAFETY: as the caller promises.
        unsafe { memory::adopt(self.session(), domain, (addr, len), access) }
    }

    /// What a region was registered with.
    #[inline]
    pub fn region_info(&self, region: u32) -> Result<RegionInfo> {
        let found = self.session().objects()?.regions.read(region);
        found.map(|region| region.info).ok_or_else(|| unknown("region", region))
    }

    /// Names memory as verbs does: by a region as the local key, and an address that counts from
    /// the region's iova. A bad key or range gives a segment whose request fails with
    /// `LOCAL_PROTECTION`.
    #[inline]
    pub fn segment(&self, region: u32, addr: u64, len: u32) -> Segment {
        let iova =
            self.session().objects().ok().and_then(|it| Some(it.regions.read(region)?.info.iova));
        let offset = iova.and_then(|iova| addr.checked_sub(iova)).unwrap_or(u64::MAX);
        Segment { region, len, offset }
    }

    /// For a region whose bytes the program does not look at before a completion or a message tells
    /// of them. They may then show in any order, so that lists of blocks land faster. Overlapping
    /// writes of one connection still leave the last one's bytes.
    pub fn relax_order(&self, region: u32) -> Result<()> {
        self.session().request(&Request::RelaxOrder { region }).map(drop)
    }

    /// Once it succeeds, the memory is never touched again and its key fails. Busy while a posted
    /// request names the region.
    pub fn deregister(&self, region: u32) -> Result<()> {
        memory::deregister(self.session(), region, false)
    }

    /// The same, whatever names the region. A request that does gets 250 ms to finish, then fails
    /// with `LOCAL_PROTECTION` and ends its connection; so does a receive, once a message claims it.
    pub fn revoke(&self, region: u32) -> Result<()> {
        memory::deregister(self.session(), region, true)
    }
}

/// # Queues
impl Client {
    /// Creates a queue.
    pub fn create_queue(&self) -> Result<u32> {
        self.0.queues.create()
    }

    /// Destroys a queue and its items. Busy while something reports to it. Its waiters get `Invalid`.
    pub fn destroy_queue(&self, handle: u32) -> Result<()> {
        self.0.queues.destroy(handle)
    }

    /// Says where the [events](super::Event) `Port`, `Draining` and `Closing`
    /// go; at first, nowhere. `Closing` also comes when the daemon has died.
    pub fn set_news_queue(&self, queue: Option<u32>) -> Result<()> {
        let objects = self.session().objects()?;
        queue.map(|queue| objects.queue(queue)).transpose()?;
        objects.port_queue.store(queue.unwrap_or(0), Relaxed);
        Ok(())
    }

    /// The next item, if there is one. Once the daemon is gone come the flushes, an event that ends
    /// each connection, and then `DaemonGone`; so it is with every way to take items. A thread that
    /// keeps finding nothing yields its core now and then.
    #[inline]
    pub fn poll(&self, queue: u32) -> Result<Option<Item>> {
        self.next(queue, Some(Duration::ZERO))
    }

    /// The next item, or `TimedOut`.
    pub fn wait(&self, queue: u32, timeout: Option<Duration>) -> Result<Item> {
        self.next(queue, timeout)?.ok_or_else(timed_out)
    }

    #[inline]
    fn next(&self, queue: u32, timeout: Option<Duration>) -> Result<Option<Item>> {
        let mut next = None;
        self.take_each(queue, 1, timeout, |entry| next = Some(entry.item))?;
        Ok(next)
    }

    /// Appends up to `max` items, waiting for the first. `Ok(0)` on timeout; a zero timeout polls.
    pub fn take(
        &self,
        queue: u32,
        into: &mut Vec<Item>,
        max: usize,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        self.take_each(queue, max, timeout, |entry| into.push(entry.item))
    }

    /// The same for whole entries, which `sink` gets with no lock held.
    #[inline]
    pub fn take_each(
        &self,
        queue: u32,
        max: usize,
        timeout: Option<Duration>,
        sink: impl FnMut(Entry),
    ) -> Result<usize> {
        self.take_until_settled(queue, max, timeout, None, sink)
    }

    /// The same, but it fails once nothing more can come from the queue pair `only`.
    #[inline]
    pub(crate) fn take_until_settled(
        &self,
        queue: u32,
        max: usize,
        timeout: Option<Duration>,
        only: Option<u32>,
        sink: impl FnMut(Entry),
    ) -> Result<usize> {
        self.0.queues.take(queue, max, timeout, only, sink)
    }

    /// Takes nothing. Waits until one of `queues` holds `count` items and returns it, or `TimedOut`.
    pub fn wait_any(&self, queues: &[u32], count: usize, timeout: Option<Duration>) -> Result<u32> {
        self.0.queues.wait_any(queues, count, timeout)
    }

    /// How many items a queue holds.
    pub fn queue_len(&self, queue: u32) -> Result<usize> {
        let objects = self.session().current_objects()?;
        self.session().publish();
        Ok(objects.queue(queue)?.len())
    }

    /// Appends [`Item::User`], which wakes the queue's waiters.
    pub fn notify(&self, handle: u32, value: u64) -> Result<()> {
        self.0.queues.notify(handle, value)
    }

    /// A descriptor for `epoll`, readable while the queue holds something or the daemon is gone.
    /// Do not read or close it: it lasts as long as the queue. The first one starts a thread.
    pub fn descriptor(&self, queue: u32) -> Result<RawFd> {
        self.0.queues.descriptor(queue)
    }

    /// Makes the next item write to the descriptor even if that is readable already, for those who
    /// watch it by its edges.
    pub fn want_edge(&self, queue: u32) -> Result<()> {
        self.session().objects()?.queue(queue).map(|mut queue| queue.want_edge())
    }

    /// Sets or removes what [`Self::arm`] fires. The old one never runs once this, or destroying
    /// the queue, has returned. The first one starts a thread.
    pub fn set_notifier(&self, queue: u32, notifier: Option<Notifier>) -> Result<()> {
        self.0.queues.set_notifier(queue, notifier)
    }

    /// Has the queue's notifier called for entries that arrive from now on, with no call by the
    /// program. Those that the queue holds already do not count.
    pub fn arm(&self, queue: u32, arm: Arm) -> Result<()> {
        self.0.queues.arm(queue, arm)
    }
}

/// # Queue pairs
impl Client {
    /// Creates a shared receive queue. `queue` gets the receives that no queue pair has taken when
    /// they are flushed.
    pub fn create_srq(&self, domain: u32, depth: u32, queue: u32) -> Result<u32> {
        lifecycle::create_srq(self.session(), domain, depth, queue, false)
    }

    /// The same with the rules of verbs, in a staged domain: a bad receive fails only when a
    /// message claims it. It serves either reliable or datagram queue pairs.
    pub fn create_verbs_srq(&self, domain: u32, depth: u32, queue: u32) -> Result<u32> {
        lifecycle::create_srq(self.session(), domain, depth, queue, true)
    }

    /// Flushes its receives and destroys it. Busy while a queue pair uses it.
    pub fn destroy_srq(&self, srq: u32) -> Result<()> {
        lifecycle::destroy_srq(self.session(), srq)
    }

    /// Creates a reliable queue pair, in the state `Init`. It takes work at once, which waits until
    /// [`Self::connect`], [`Self::accept`] or [`Self::modify_qp`] has given it a peer.
    pub fn create_qp(&self, domain: u32, options: &QpOptions) -> Result<u32> {
        lifecycle::create_qp(
            self.poster(0, true),
            domain,
            options,
            Transport::Reliable,
            Driver::Handshake,
        )
    }

    /// Creates a reliable or a `datagram` queue pair that keeps the rules of verbs: it starts in
    /// `Reset`, takes receives from `Init` on and sends from `ReadyToSend` on, and up to
    /// [`SHORT_MESSAGE`](super::SHORT_MESSAGE) bytes of inline data.
    pub fn create_verbs_qp(&self, domain: u32, options: &QpOptions, datagram: bool) -> Result<u32> {
        self.session().check_process()?;
        let transport = if datagram {
            self.0.queues.start_event_thread()?;
            Transport::Datagram(Default::default())
        } else {
            Transport::Reliable
        };
        lifecycle::create_qp(self.poster(0, true), domain, options, transport, Driver::Verbs)
    }

    /// Ends its connection at once and destroys it. Its flushes are in their queues on return.
    pub fn destroy_qp(&self, qp: u32) -> Result<()> {
        lifecycle::destroy_qp(self.session(), qp)
    }

    /// Drops its completions, those in its queues and all later ones, until it is reset. For one
    /// that is about to be destroyed.
    pub fn discard_completions(&self, qp: u32) -> Result<()> {
        self.session().objects()?.discard_completions(qp)
    }

    /// The 24-bit number by which peers name it.
    pub fn qp_number(&self, qp: u32) -> Result<u32> {
        Ok(self.session().objects()?.qp(qp)?.number)
    }

    /// All that a peer needs to name it: our daemon's GID and LID, and its number.
    pub fn qp_address(&self, qp: u32) -> Result<QpAddr> {
        let port = &self.info().port;
        Ok(QpAddr { lid: port.host_lid, gid: port.host, qpn: self.qp_number(qp)? })
    }

    /// Moves a queue pair from `Reset` or `Init` to `ReadyToSend`. A reliable one then has
    /// `attributes.peer` as its peer, once that names it too.
    pub fn make_ready(&self, qp: u32, attributes: &QpAttributes) -> Result<()> {
        let states = [VerbsState::Init, VerbsState::ReadyToReceive, VerbsState::ReadyToSend];
        states.into_iter().try_for_each(|state| self.modify_qp(qp, state, attributes))
    }

    /// Moves a queue pair to a state of verbs. A state may follow itself or the one before it, and
    /// `Reset` and `Error` may follow any. `Reset` drops its work and its completions. A reliable
    /// one, of a staged domain, so connects by number; a datagram one ignores `attributes`.
    pub fn modify_qp(&self, qp: u32, state: VerbsState, attributes: &QpAttributes) -> Result<()> {
        lifecycle::modify_qp(self.session(), qp, state, *attributes)
    }

    /// Its state of verbs, which is `Error` after a failure.
    pub fn verbs_state(&self, qp: u32) -> Result<VerbsState> {
        Ok(self.session().current_objects()?.qp(qp)?.verbs_state)
    }

    /// Sets the Q_Key that a datagram queue pair expects; 0 at first.
    pub fn set_qkey(&self, qp: u32, qkey: u32) -> Result<()> {
        match &mut self.session().current_objects()?.qp(qp)?.transport {
            Transport::Datagram(datagrams) => datagrams.qkey = qkey,
            _ => return Err(Error::invalid("the queue pair is not for datagrams")),
        }
        Ok(())
    }

    /// The state of its connection, which may be ahead of the events that have been taken.
    pub fn qp_state(&self, qp: u32) -> Result<QpState> {
        Ok(self.session().current_objects()?.qp(qp)?.state.clone())
    }
}

/// # Work
impl Client {
    /// Posts to a send queue. Before the connection is established, the request waits for it; after
    /// its end, it is flushed. It blocks only while the daemon is a whole ring behind.
    ///
    /// A slot is free again once its completion is taken. Those of unsignaled requests free
    /// themselves, a quarter of the depth at a time.
    ///
    /// # Errors
    /// `QueueFull`; `TooLong`; `Unsupported` for what the peer cannot do. A bad segment or key is
    /// reported by the completion.
    #[inline]
    pub fn post(&self, post: &Post<'_>) -> Result<()> {
        self.post_tagged(post, 0, true)
    }

    /// Posts in order, and wakes the daemon once. On failure, says how many were posted.
    pub fn post_batch(&self, posts: &[Post<'_>]) -> Result<(), (usize, Error)> {
        self.batch(posts, |post, last| self.post_tagged(post, 0, last))
    }

    /// Posts a receive.
    #[inline]
    pub fn post_receive(&self, receive: &Receive<'_>) -> Result<()> {
        self.receive_tagged(receive, 0, true)
    }

    /// Posts receives in order. On failure, says how many were posted.
    pub fn post_receive_batch(&self, receives: &[Receive<'_>]) -> Result<(), (usize, Error)> {
        self.batch(receives, |receive, last| self.receive_tagged(receive, 0, last))
    }

    /// As [`Self::post`], but the daemon need not see it before [`Self::publish`].
    #[inline]
    pub fn post_deferred(&self, post: &Post<'_>) -> Result<()> {
        self.post_tagged(post, 0, false)
    }

    /// The same for a receive.
    #[inline]
    pub fn post_receive_deferred(&self, receive: &Receive<'_>) -> Result<()> {
        self.receive_tagged(receive, 0, false)
    }

    /// Shows the daemon all that has been posted.
    #[inline]
    pub fn publish(&self) {
        if self.session().check_process().is_ok() {
            self.session().publish();
        }
    }

    /// Sends up to [`MAX_DATAGRAM`](super::MAX_DATAGRAM) bytes from a datagram queue pair. The
    /// request completes at once, which says nothing of the datagram's arrival.
    pub fn post_datagram(&self, post: &Post<'_>, to: &Destination) -> Result<()> {
        self.datagram_tagged(post, to, 0)
    }

    #[inline]
    fn batch<T>(
        &self,
        work: &[T],
        post: impl Fn(&T, bool) -> Result<()>,
    ) -> Result<(), (usize, Error)> {
        let posted = work.iter().enumerate().try_for_each(|(index, one)| {
            post(one, index + 1 == work.len()).map_err(|error| (index, error))
        });
        // The last one may have failed, or never have entered the ring.
        self.publish();
        posted
    }

    #[inline]
    fn poster(&self, tag: u32, publish: bool) -> Poster<'_> {
        crate::adopt::wait_for_fork();
        mix_shm::poll_succeeded();
        Poster { session: self.session(), info: self.info(), tag, publish }
    }

    #[inline]
    pub(crate) fn post_tagged(&self, post: &Post<'_>, tag: u32, publish: bool) -> Result<()> {
        self.poster(tag, publish).post(post)
    }

    #[inline]
    pub(crate) fn receive_tagged(
        &self,
        receive: &Receive<'_>,
        tag: u32,
        publish: bool,
    ) -> Result<()> {
        self.poster(tag, publish).receive(receive)
    }

    pub(crate) fn datagram_tagged(
        &self,
        post: &Post<'_>,
        to: &Destination,
        tag: u32,
    ) -> Result<()> {
        self.poster(tag, true).datagram(post, to)
    }
}

/// # Connections
impl Client {
    /// Listens; `queue` gets an `Event::Request` for each peer. `domain`, if given, is checked
    /// against the dialect.
    pub fn listen(
        &self,
        domain: Option<u32>,
        service: u16,
        options: &ListenOptions,
        queue: u32,
    ) -> Result<u32> {
        self.listen_with(domain, service, options, queue, false)
    }

    /// The same, and with `draining`, `queue` gets `Event::Draining` too.
    pub(crate) fn listen_with(
        &self,
        domain: Option<u32>,
        service: u16,
        options: &ListenOptions,
        queue: u32,
        draining: bool,
    ) -> Result<u32> {
        let &ListenOptions { dialect, backlog } = options;
        let request = Request::Listen { dialect, service, backlog, domain };
        Ok(lifecycle::listen(self.session(), &request, queue, draining)?.0)
    }

    /// Creates a bare connection id, which carries no work and only exchanges up to
    /// [`MAX_ID_PRIVATE_DATA`](super::MAX_ID_PRIVATE_DATA) bytes of private data with another. Its
    /// handle stands for a queue pair's in the calls below and in [`Self::destroy_qp`], and its
    /// events go to `queue`.
    pub fn create_id(&self, queue: u32) -> Result<u32> {
        lifecycle::create_id(self.session(), queue)
    }

    /// Listens for bare ids, which have service numbers of their own. Returns the listener and its
    /// service number, which for 0 is a free one.
    pub fn listen_for_ids(&self, service: u16, backlog: u32, queue: u32) -> Result<(u32, u16)> {
        let request = Request::ListenForIds { service, backlog };
        lifecycle::listen(self.session(), &request, queue, false)
            .map(|(handle, port)| (handle, port as u16))
    }

    /// Stops listening. Requests not yet answered stay valid.
    pub fn unlisten(&self, listener: u32) -> Result<()> {
        lifecycle::unlisten(self.session(), listener)
    }

    /// Who made a connection request that has not been answered.
    pub fn request_peer(&self, request: u32) -> Result<PeerInfo> {
        let peer = self.session().objects()?.requests.read(request).map(|peer| peer.clone());
        peer.ok_or_else(|| Error::invalid("no such request waits for an answer"))
    }

    /// The address to connect to. Of a name that has several, it is the first at which a daemon
    /// answers, which may take 3 s to find out.
    pub fn resolve(&self, target: impl ToTarget) -> Result<Target> {
        choose::resolve(&self.0, target.to_targets()?)
    }

    /// Starts connecting, which ends in `Event::Established` or `Event::Failed`. A bare id first
    /// gets `Event::Replied`, and answers with [`Self::ready`].
    pub fn connect(
        &self,
        qp: u32,
        target: Target,
        service: u16,
        options: &ConnectOptions,
    ) -> Result<()> {
        let &ConnectOptions { dialect, timeout, .. } = options;
        let private = private_data(&options.private)?;
        let request = Request::Connect { qp, dialect, target, service, private, timeout };
        lifecycle::handshake(self.session(), qp, &request)
    }

    /// Who has accepted a bare id, between `Event::Replied` and the end of its handshake.
    pub fn replying_peer(&self, id: u32) -> Result<PeerInfo> {
        let peer = self.session().objects()?.qp(id)?.replied.clone();
        peer.map(|peer| *peer).ok_or_else(|| Error::invalid("no reply waits for an answer"))
    }

    /// Completes a bare id's handshake after `Event::Replied`.
    pub fn ready(&self, id: u32) -> Result<()> {
        self.session().request(&Request::Ready { qp: id }).map(drop)
    }

    /// Starts accepting, which ends as connecting does. If the daemon refuses, it rejects the
    /// request.
    pub fn accept(&self, request: u32, qp: u32, private: &[u8]) -> Result<()> {
        let request =
            Request::Accept { request, qp, private: private_data(private)?, card_qp: None };
        lifecycle::handshake(self.session(), qp, &request)
    }

    /// Rejects a request. Without `user` it is the provider's refusal, which carries no data.
    pub fn reject(&self, request: u32, user: bool, private: &[u8]) -> Result<()> {
        let private = private_data(private)?;
        self.session().objects()?.requests.remove(request);
        self.session().request(&Request::Reject { request, user, private }).map(drop)
    }

    /// Drains what was posted unless `abrupt`, flushes the rest, and ends in `Event::Disconnected`.
    /// Does nothing where there is no connection.
    pub fn disconnect(&self, qp: u32, abrupt: bool) -> Result<()> {
        lifecycle::disconnect(self.session(), qp, abrupt)
    }

    /// Waits for the handshake, and takes no event. It succeeds if the connection was established,
    /// even if that has ended since.
    pub fn wait_connected(&self, qp: u32, timeout: Option<Duration>) -> Result<PeerInfo> {
        lifecycle::wait_connected(self.session(), qp, timeout)
    }

    /// Waits until there is no connection or handshake, and takes no event. Fails with the cause if
    /// the last one did not end in order.
    pub fn wait_disconnected(&self, qp: u32, timeout: Option<Duration>) -> Result<()> {
        lifecycle::wait_disconnected(self.session(), qp, timeout)
    }
}
