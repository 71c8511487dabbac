//! What the connection service counts.

/// Something that is counted.
#[derive(Clone, Copy, Debug)]
pub(super) enum Count {
    Retries,
    Established,
    Failures,
    RejectsSent,
    RejectsReceived,
    Duplicates,
    Unexpected,
    Malformed,
    RequestsDeferred,
}

/// The name and meaning of each [`Count`], in order.
const NAMES: [(&str, &str); 9] = [
    ("cm_retries", "Connection messages sent again, and SCM connects tried again"),
    ("cm_established", "Handshakes completed"),
    ("cm_failures", "Handshakes that failed, rejects by the consumer aside"),
    ("cm_rejects_sent", "Requests rejected here"),
    ("cm_rejects_received", "Requests rejected by the peer"),
    ("cm_duplicates", "Connection messages that had arrived before"),
    ("cm_unexpected", "Connection messages that fitted no connection, or not its state"),
    ("cm_malformed", "Datagrams that were not connection messages"),
    ("cm_requests_deferred", "Requests dropped at a full backlog, for the peer to send again"),
];

#[derive(Debug, Default)]
pub(super) struct Counters([u64; NAMES.len()]);

impl Counters {
    pub fn add(&mut self, count: Count) {
        self.0[count as usize] += 1;
    }

    pub fn list(&self) -> Vec<(&'static str, &'static str, u64)> {
        NAMES.into_iter().zip(self.0).map(|((name, help), value)| (name, help, value)).collect()
    }
}
