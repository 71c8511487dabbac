//! Looks keys up in a server's hash table by RDMA reads, in which the server takes no part.
//! Run `key_value KEY=VALUE...` on one host and `key_value HOST[:PORT] KEY...` on another.

use mix_client::*;

const SERVICE: u16 = 5002;
/// A slot holds `KEY=VALUE`, padded with zeros.
const SLOT: usize = 64;
const SLOTS: usize = 1024;

/// The offsets at which `key` may be, in order.
fn probes(key: &str) -> impl Iterator<Item = usize> {
    let hash = key.bytes().fold(0, |hash, byte| (hash * 31 + usize::from(byte)) % SLOTS);
    (hash..hash + SLOTS).map(|slot| slot % SLOTS * SLOT)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let domain = Client::open()?.domain(Landing::Direct)?;
    match arguments.split_first() {
        Some((peer, keys)) if !peer.contains('=') => look_up(&domain, peer, keys),
        _ => serve(&domain, &arguments),
    }
}

fn serve(domain: &Domain, entries: &[String]) -> Result<()> {
    let table = domain.region(SLOTS * SLOT, MemoryKind::Shared, Access::REMOTE_READ)?;
    for entry in entries {
        let (key, _) =
            entry.split_once('=').filter(|_| entry.len() <= SLOT).expect("a short KEY=VALUE");
        let free = probes(key).find(|offset| table.byte(*offset) == 0).expect("a free slot");
        table.write(free, entry.as_bytes());
    }
    let listener = domain.listen(SERVICE, &ListenOptions::default())?;
    println!("listening");
    loop {
        let connection = domain.connection(&ConnectionOptions::default())?;
        listener.wait(None)?.accept(&connection, &table.remote(0).to_bytes())?;
        // Nothing completes here: the wait ends when the client leaves.
        println!("a client has left: {}", connection.wait(None).expect_err("nothing was posted"));
    }
}

fn look_up(domain: &Domain, peer: &str, keys: &[String]) -> Result<()> {
    let connection = domain.connection(&ConnectionOptions::default())?;
    let server = connection.connect(peer, SERVICE, &ConnectOptions::default())?;
    let table = Remote::from_bytes(&server.private).expect("the table's address");
    let mut slot = domain.buffer(SLOT, MemoryKind::Shared)?;
    for key in keys {
        let mut answer = format!("{key} is not there");
        for offset in probes(key) {
            connection.post(Work::read(slot, table.plus(offset as u64)))?;
            slot = connection.wait(None)?.ok()?.buffer.expect("a read returns its buffer");
            let entry = String::from_utf8_lossy(&slot);
            match entry.trim_end_matches('\0').split_once('=') {
                Some((other, _)) if other != key => continue,
                Some((_, value)) => answer = format!("{key} is {value}"),
                None => {}
            }
            break;
        }
        println!("{answer}");
    }
    connection.disconnect()
}
