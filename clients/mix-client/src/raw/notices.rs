//! The reading end of the notice ring. One thread at a time sorts what has arrived, for all.

use mix_proto::Gid;
use mix_proto::ext::{MAX_NOTICE_WORDS, Malformed, Notice};
use mix_proto::model::{self, Event, Reply, Status};
use mix_shm::{Consumer, Ring};
use parking_lot::Mutex;

use super::objects::Objects;
use super::wakeups::Topics;

/// What to do, in order with the notices, when a request succeeds.
pub(super) type Effect = Box<dyn FnOnce(&Objects, &Reply) + Send>;

/// The one request that may be with the daemon.
#[derive(Default)]
pub(super) enum Call {
    #[default]
    Idle,
    Pending(Effect),
    Answered(Result<Reply, model::Error>),
}

impl Call {
    pub fn take_answer(&mut self) -> Option<Result<Reply, model::Error>> {
        match std::mem::take(self) {
            Self::Answered(reply) => return Some(reply),
            other => *self = other,
        }
        None
    }

    fn answer(
        &mut self,
        reply: Result<Reply, model::Error>,
        objects: &Objects,
    ) -> Result<(), Malformed> {
        let Self::Pending(effect) = std::mem::take(self) else {
            return Err(Malformed("a reply came without a request"));
        };
        if let Ok(reply) = &reply {
            effect(objects, reply);
        }
        *self = Self::Answered(reply);
        Ok(())
    }
}

pub(super) struct Notices {
    pub ring: Consumer,
    record: Vec<u64>,
    /// What datagrams are told that they were sent to.
    pub our_gid: Gid,
    /// Why the daemon said that it would close the session.
    pub farewell: Option<String>,
}

impl Notices {
    pub fn new(ring: Ring) -> Self {
        let (ring, record) = (Consumer::new(ring), Vec::new());
        Self { ring, record, our_gid: Gid::default(), farewell: None }
    }

    /// Sorts the notices that have arrived, and returns whom they concern.
    #[inline]
    pub fn sort(&mut self, objects: &Objects, call: &Mutex<Call>) -> Result<Topics, Malformed> {
        let mut topics = Topics::NONE;
        self.ring.refresh()?;
        while let Some(record) = self.ring.pop_growing(&mut self.record, MAX_NOTICE_WORDS)? {
            topics |= match Notice::decode(record)? {
                Notice::Completion(completion) => objects.complete(completion)?,
                Notice::Datagram(datagram) => {
                    objects.land(&datagram, self.our_gid).unwrap_or_default()
                }
                Notice::Delivery { mut completion, window, bytes } => {
                    if !objects.regions.place(window, bytes) {
                        (completion.status, completion.len) = (Status::LOCAL_PROTECTION, 0);
                    }
                    objects.complete(completion)?
                }
                Notice::Reply(reply) => {
                    call.lock().answer(reply, objects)?;
                    // Its effect may have changed any object.
                    Topics::ALL
                }
                Notice::Event(event) => {
                    if let Event::Closing(why) = &*event {
                        self.farewell = Some(why.message.clone());
                    }
                    objects.route(event)
                }
                Notice::Unknown => Topics::NONE,
            };
        }
        Ok(topics)
    }
}
