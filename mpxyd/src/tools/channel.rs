//! A connection that carries short notes beside its data, and knows why it ended.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use mix_client::{
    Completion, Connection, ConnectionOptions, Domain, Error, ErrorKind, Opcode, Refused, Status,
    Work,
};

use super::endpoint::Memory;

/// The longest note.
const NOTE_SIZE: usize = 256;
/// How long a last note may take to be read.
const LAST_NOTE_TIMEOUT: Duration = Duration::from_secs(5);

/// What the two ends tell each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    /// One more slot may be written.
    Credit,
    /// That was all.
    End {
        /// How much it was.
        bytes: u64,
        /// Its XXH3 checksum.
        checksum: u128,
    },
    /// Everything so far has arrived, and is right.
    Good,
    /// This end gives up, for this reason.
    Failed(String),
}

impl Note {
    fn encode(&self) -> Vec<u8> {
        match self {
            Self::Credit => vec![1],
            Self::End { bytes, checksum } => {
                [&[2][..], &bytes.to_le_bytes(), &checksum.to_le_bytes()].concat()
            }
            Self::Good => vec![3],
            Self::Failed(reason) => [&[4], clip(reason, NOTE_SIZE - 1)].concat(),
        }
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        Some(match bytes.split_first()? {
            (1, _) => Self::Credit,
            (2, rest) => {
                let (bytes, rest) = rest.split_first_chunk()?;
                let checksum = u128::from_le_bytes(*rest.first_chunk()?);
                Self::End { bytes: u64::from_le_bytes(*bytes), checksum }
            }
            (3, _) => Self::Good,
            (4, reason) => Self::Failed(printable(reason)),
            _ => return None,
        })
    }
}

/// As many whole characters of `text` as fit in `limit` bytes.
pub fn clip(text: &str, limit: usize) -> &[u8] {
    &text.as_bytes()[..text.floor_char_boundary(limit)]
}

/// A peer's text, made safe for a terminal.
pub fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(char::is_control, "\u{fffd}")
}

/// Adds the peer's own words to the error of a rejected connect.
pub fn explain_reject(error: Error) -> anyhow::Error {
    match error.connect_error().filter(|failure| !failure.private.is_empty()) {
        Some(failure) => anyhow!("{error}: {}", printable(&failure.private)),
        None => error.into(),
    }
}

/// What came out of a [`Channel`].
#[derive(Debug)]
pub enum Arrival {
    /// The peer's note; never `Failed`, which is an error.
    Note(Note),
    /// The peer's write with this immediate.
    Written(u32),
    /// One of our own requests has succeeded.
    Completed(Completion),
}

/// A connection with receives always posted for the peer's notes and immediates.
pub struct Channel {
    /// The connection itself.
    pub connection: Connection,
    /// What errors call the other end.
    peer: &'static str,
}

impl Channel {
    /// A connection that is yet to be made, with room for `depth` requests in each direction.
    pub fn new(domain: &Domain, depth: u32, peer: &'static str) -> Result<Self> {
        let connection = domain.connection(&ConnectionOptions::default().depths(depth, depth))?;
        Ok(Self { connection, peer })
    }

    /// Posts the receives for `count` notes or immediates at a time.
    pub fn expect_notes(&self, domain: &Domain, memory: Memory, count: usize) -> Result<()> {
        for buffer in domain.buffer(count * NOTE_SIZE, memory.into())?.into_chunks(NOTE_SIZE) {
            self.posted(self.connection.receive(0, buffer))?;
        }
        Ok(())
    }

    /// Posts a request.
    pub fn post(&self, work: Work<'_>) -> Result<()> {
        self.posted(self.connection.post(work))
    }

    /// Passes a post's result on. If the connection is over, the error says why.
    pub fn posted(&self, result: Result<(), Refused>) -> Result<()> {
        result.map_err(|refused| match refused.error.kind() {
            ErrorKind::Disconnected | ErrorKind::Broken | ErrorKind::DaemonGone => {
                self.cause_of_end(None)
            }
            _ => refused.error.into(),
        })
    }

    /// Sends a note.
    pub fn tell(&self, note: &Note) -> Result<()> {
        self.post(Work::send(&note.encode()[..]).unsignaled())
    }

    /// Sends a last note, and gives the peer a moment to read it, and to hang up or give up.
    pub fn send_last(&self, note: &Note) {
        let deadline = Instant::now() + LAST_NOTE_TIMEOUT;
        if self.connection.post(Work::send(&note.encode()[..])).is_ok() {
            let next = || self.connection.wait(deadline.saturating_duration_since(Instant::now()));
            while next().is_ok_and(|completion| self.sort(completion).is_ok()) {}
        }
    }

    /// Passes a result on, after telling the peer if it is a failure.
    pub fn reporting<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.send_last(&Note::Failed(format!("{error:#}"))))
    }

    /// Waits for the next arrival.
    pub fn wait(&self) -> Result<Arrival> {
        self.sort(self.connection.wait(None).map_err(|error| self.lost(error))?)
    }

    /// The next arrival, if there is one.
    pub fn poll(&self) -> Result<Option<Arrival>> {
        let completion = self.connection.poll().map_err(|error| self.lost(error))?;
        completion.map(|completion| self.sort(completion)).transpose()
    }

    /// Fails with the cause of the connection's end unless `completion` is a success.
    pub fn succeeded(&self, completion: &Completion) -> Result<()> {
        if completion.status.is_ok() {
            return Ok(());
        }
        Err(self.cause_of_end(Some(completion.status)))
    }

    /// Says what a completion means, and posts a note's receive again.
    pub fn sort(&self, mut completion: Completion) -> Result<Arrival> {
        self.succeeded(&completion)?;
        let arrival = match (completion.opcode, completion.immediate()) {
            (Opcode::ReceiveImm, Some(immediate)) => Arrival::Written(immediate),
            (Opcode::Receive, _) if completion.buffer.is_some() => {
                match Note::decode(completion.data()) {
                    Some(Note::Failed(reason)) => bail!("the {} failed: {reason}", self.peer),
                    Some(note) => Arrival::Note(note),
                    None => bail!("the {} sent a message that we do not know", self.peer),
                }
            }
            _ => return Ok(Arrival::Completed(completion)),
        };
        if let Some(buffer) = completion.buffer.take() {
            // A refusal means that the connection is over, which the next wait reports.
            let _ = self.connection.receive(0, buffer);
        }
        Ok(arrival)
    }

    /// Words for the library's report that the connection is over.
    pub fn lost(&self, error: Error) -> anyhow::Error {
        match error.kind() {
            ErrorKind::Disconnected | ErrorKind::Broken => {
                anyhow::Error::from(error).context(format!("lost the {}", self.peer))
            }
            _ => error.into(),
        }
    }

    /// Reads what is left of a failed connection for the best explanation: the peer's own, then
    /// a request's status, then the library's.
    fn cause_of_end(&self, mut status: Option<Status>) -> anyhow::Error {
        loop {
            status = status.filter(|status| *status != Status::FLUSHED);
            match self.connection.wait(LAST_NOTE_TIMEOUT) {
                Ok(done) if !done.status.is_ok() => status = status.or(Some(done.status)),
                Ok(done) => {
                    if let Err(theirs) = self.sort(done) {
                        return theirs;
                    }
                }
                Err(error) => {
                    return match status.filter(|_| error.kind() != ErrorKind::DaemonGone) {
                        Some(status) => anyhow!("lost the {}: {status}", self.peer),
                        None => self.lost(error),
                    };
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_survive_the_wire_and_short_ones_are_refused() {
        let end = Note::End { bytes: 1 << 40, checksum: u128::MAX - 7 };
        for note in [Note::Credit, end.clone(), Note::Good, Note::Failed("disk full".into())] {
            assert_eq!(Note::decode(&note.encode()), Some(note));
        }
        let bytes = end.encode();
        assert!((0..bytes.len()).all(|len| Note::decode(&bytes[..len]).is_none()));
    }

    #[test]
    fn a_reason_fits_one_note_and_cannot_steer_a_terminal() {
        let bytes = Note::Failed(format!("\x1b[2J{}", "é".repeat(300))).encode();
        assert!(bytes.len() <= NOTE_SIZE);
        let expected = format!("\u{fffd}[2J{}", "é".repeat(125));
        assert_eq!(Note::decode(&bytes), Some(Note::Failed(expected)));
    }
}
