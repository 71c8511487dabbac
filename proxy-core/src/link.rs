//! The way to one client.

use mix_proto::model::{
    Completion, CopyJob, Datagram, Error, Event, Post, Receive, Reply, Request,
};

use crate::memory::Memory;

/// Something from a client. It is a private copy, which the client can no longer change.
#[derive(Debug)]
pub enum Incoming<'a, M> {
    /// No further request comes until this one has its [`Link::reply`]; work still does.
    Request(Request<M>),
    /// Work for a send queue.
    Post(Post<'a>),
    /// Work for a receive queue.
    Receive(Receive<'a>),
    /// A message from a datagram queue pair.
    Datagram(Datagram<'a>),
    /// The client has gone (`None`), or broke the protocol in this way.
    Closed(Option<String>),
}

/// One client's link. No call blocks, and nothing given to it is dropped.
pub trait Link {
    /// The memory that it maps.
    type Memory: Memory;

    /// The next thing from the client. Work posted before a request comes before it. This is
    /// called in a spin loop: with nothing to read, it makes no system call.
    fn next(&mut self) -> Option<Incoming<'_, Self::Memory>>;
    /// Whether the client has hung up, even though `next` has not got that far.
    fn hung_up(&self) -> bool;

    /// Answers the pending request. Events and completions given before it are sent before it.
    fn reply(&mut self, reply: Result<Reply, Error>);
    /// Queues an event.
    fn event(&mut self, event: Event);
    /// Queues a completion.
    fn complete(&mut self, completion: &Completion);
    /// Queues a datagram. A link whose clients can make no datagram queue pair never gets one.
    fn datagram(&mut self, _datagram: &Datagram<'_>) {}
    /// Queues the completion of a receive, with the message, which lies `from` an offset of a
    /// memory. The client is to store that at `window` first, and before it does any copy that
    /// starts later. Only a client that has sent `TakeDeliveries` gets one.
    fn deliver(&mut self, _completion: &Completion, _window: u64, _from: (&Self::Memory, u64)) {}
    /// Whether the client keeps up well enough for that. Deliveries are long, and would congest it.
    fn can_deliver(&self) -> bool {
        true
    }
    /// Whether the client is so far behind in reading that no more should be taken from it.
    fn congested(&self) -> bool;
    /// Bytes of notices that it keeps until the client has read earlier ones.
    fn backlog(&self) -> usize;

    /// The staging area, of up to [`crate::Settings::staging_size`] bytes, which copies name by offset.
    fn staging(&self) -> &Self::Memory;
    /// Starts a copy. `token` comes back from [`Link::copied`].
    fn copy(&mut self, token: u64, job: &CopyJob);
    /// A finished copy, and the error number if it failed.
    fn copied(&mut self) -> Option<(u64, Result<(), i32>)>;
    /// Whether the client has yet to finish copies that an earlier process gave it. They are not
    /// reported, though [`Link::copied`] must be called, and one that fails closes the link.
    fn has_inherited_copies(&self) -> bool {
        false
    }

    /// Whether each copy finishes before the next one starts.
    fn copies_in_order(&self) -> bool;

    /// Publishes what was queued, and wakes the client if it sleeps. Called after each pass.
    /// Returns whether there was anything.
    fn flush(&mut self) -> bool;
    /// Asks to be woken for anything new, then looks once more. Returns false if the link must
    /// still be polled; otherwise it is left alone until its owner calls `Worker::wake`.
    fn rest(&mut self) -> bool;
    /// It is being polled again, so the client need not wake us.
    fn resume(&mut self);
}
