//! Our end of `tests/suites/stock-peers.sh`. `stock-peer.c` is the other, and does the same.
//!
//! ```text
//! our-peer scm|ucm SERVICE           listens
//! our-peer scm|ucm SERVICE ADDRESS   connects
//! ```
//!
//! The caller first tries a service where nothing listens. Then come three rounds, each with
//! private data both ways. In round 0 the listener rejects. In the others each side writes, writes
//! with immediate, reads and sends; the caller disconnects in round 1, and the listener in round 2.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mix_client::{
    Access, Addr, Client, Completion, ConnectError, ConnectOptions, Connection, ConnectionOptions,
    Dialect, Domain, ErrorKind, Landing, ListenOptions, MemoryKind, Outcome, PeerInfo, Region,
    Remote, Slice, Work,
};

const PATIENCE: Duration = Duration::from_secs(60);
const IMMEDIATE: u32 = 0x1122_3344;
const PRIVATE_LEN: [usize; 3] = [68, 68, 20];

/// Memory is five parts of this size.
const PART: usize = 16384;
const SOURCE: usize = 0;
const WRITTEN: usize = 1;
const WRITTEN_IMM: usize = 2;
const READ: usize = 3;
const RECEIVED: usize = 4;

fn pattern(of_listener: bool, round: usize, len: usize) -> Vec<u8> {
    (0..len).map(|i| (i % 251 + round * 3 + if of_listener { 100 } else { 1 }) as u8).collect()
}

struct Round {
    number: usize,
    dialect: Dialect,
    listens: bool,
    memory: Region,
    connection: Connection,
}

impl Round {
    fn new(domain: &Domain, dialect: Dialect, listens: bool, number: usize) -> Result<Self> {
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let memory = domain.region(5 * PART, MemoryKind::Shared, access)?;
        memory.write(0, &pattern(listens, number, PART));
        let connection = domain.connection(&ConnectionOptions::default())?;
        let round = Self { number, dialect, listens, memory, connection };
        for id in 0..2 {
            round.connection.receive(id, round.part(RECEIVED)).map_err(|refused| refused.error)?;
        }
        Ok(round)
    }

    fn part(&self, part: usize) -> Slice<'_> {
        self.memory.slice(part * PART..(part + 1) * PART)
    }

    /// Our private data: where our memory is, then the pattern.
    fn greeting(&self) -> Vec<u8> {
        let Remote { addr, key } = self.memory.remote(0);
        let rest = pattern(self.listens, self.number, PRIVATE_LEN[self.number]).split_off(12);
        [&addr.to_ne_bytes()[..], &key.to_ne_bytes(), &rest].concat()
    }

    fn greeted(&self, bytes: &[u8]) -> Result<Remote> {
        let expected = pattern(!self.listens, self.number, PRIVATE_LEN[self.number]);
        ensure!(bytes.get(12..) == expected.get(12..), "wrong private data: {bytes:?}");
        let addr = u64::from_ne_bytes(bytes[..8].try_into()?);
        Ok(Remote { addr, key: u32::from_ne_bytes(bytes[8..12].try_into()?) })
    }

    fn dial(&self, to: &str, service: u16) -> mix_client::Result<PeerInfo> {
        let options = ConnectOptions::default().dialect(self.dialect).timeout(PATIENCE);
        self.connection.connect(to, service, &options.private(&self.greeting()))
    }

    fn refused(&self, to: &str, service: u16, outcome: Outcome) -> Result<ConnectError> {
        let error = self.dial(to, service).err().context("connected, against expectation")?;
        println!("{error}");
        let failure = error.connect_error().filter(|failure| failure.outcome == outcome);
        failure.cloned().with_context(|| format!("expected {outcome:?}"))
    }

    /// Posts `work` and waits for it. Receives that complete meanwhile go to `received`.
    fn run(&self, work: Work<'_>, received: &mut Vec<Completion>) -> Result<()> {
        const OURS: u64 = 9;
        self.connection.post(work.id(OURS)).map_err(|refused| refused.error)?;
        loop {
            match self.connection.wait(PATIENCE)?.ok()? {
                done if done.id == OURS => return Ok(()),
                receive => received.push(receive),
            }
        }
    }

    fn exchange(&self, source: Remote) -> Result<()> {
        let remote = |part| Remote { addr: source.addr + (part * PART) as u64, ..source };
        let leaves = self.listens == (self.number == 2);
        let received = &mut Vec::new();
        self.run(Work::write(self.part(SOURCE), remote(WRITTEN)), received)?;
        self.run(Work::write_imm(self.part(SOURCE), remote(WRITTEN_IMM), IMMEDIATE), received)?;
        self.run(Work::read(self.part(READ), source), received)?;
        // The side that leaves sends last, when it knows that the other needs nothing more.
        if !leaves {
            self.run(Work::send(self.part(SOURCE)), received)?;
        }
        while received.len() < 2 {
            received.push(self.connection.wait(PATIENCE)?.ok()?);
        }
        let seen = (received[0].immediate(), received[1].immediate(), received[1].len);
        ensure!(seen == (Some(IMMEDIATE), None, PART), "wrong completions: {seen:x?}");
        let mut bytes = vec![0; PART];
        for part in WRITTEN..=RECEIVED {
            self.memory.read(part * PART, &mut bytes);
            ensure!(
                bytes == pattern(!self.listens, self.number, PART),
                "wrong data in part {part}"
            );
        }
        if leaves {
            self.run(Work::send(self.part(SOURCE)), received)?;
            self.connection.disconnect()?;
        } else {
            let end = self.connection.wait(PATIENCE).err().context("a surplus completion")?;
            ensure!(end.kind() == ErrorKind::Disconnected, "expected a disconnect: {end}");
        }
        let who = if leaves { "we" } else { "the peer" };
        println!("round {}: moved data, and {who} disconnected", self.number);
        Ok(())
    }
}

fn serve(domain: &Domain, dialect: Dialect, service: u16) -> Result<()> {
    let listener = domain.listen(service, &ListenOptions::default().dialect(dialect))?;
    println!("listening at {}", Addr::published(domain.client().info().port.route(dialect), None));
    for number in 0..3 {
        let round = Round::new(domain, dialect, true, number)?;
        let request = listener.wait(PATIENCE)?;
        let remote = round.greeted(&request.peer().private)?;
        if number == 0 {
            request.reject(&round.greeting())?;
        } else {
            request.accept(&round.connection, &round.greeting())?;
            round.exchange(remote)?;
        }
    }
    Ok(())
}

fn call(domain: &Domain, dialect: Dialect, service: u16, to: &str) -> Result<()> {
    let round = |number| Round::new(domain, dialect, false, number);
    round(0)?.refused(to, service + 1, Outcome::NonPeerRejected)?;
    let rejected = round(0)?;
    rejected.greeted(&rejected.refused(to, service, Outcome::PeerRejected)?.private)?;
    for number in 1..3 {
        let round = round(number)?;
        round.exchange(round.greeted(&round.dial(to, service)?.private)?)?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (dialect, service, to) = match &arguments[..] {
        [name, service, to @ ..] if name == "scm" => (Dialect::Scm, service.parse()?, to.first()),
        [name, service, to @ ..] if name == "ucm" => (Dialect::Ucm, service.parse()?, to.first()),
        _ => bail!("usage: our-peer scm|ucm SERVICE [ADDRESS]"),
    };
    let domain = Client::open()?.domain(Landing::Direct)?;
    match to {
        None => serve(&domain, dialect, service)?,
        Some(to) => call(&domain, dialect, service, to)?,
    }
    println!("passed");
    Ok(())
}
