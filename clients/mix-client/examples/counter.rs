//! Hands out tickets from one atomic counter to any number of clients at once.
//! Run `counter` on one host and `counter HOST[:PORT]` on others.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use mix_client::*;

const SERVICE: u16 = 5003;
const TICKETS: usize = 100;

fn main() -> Result<()> {
    let domain = Client::open()?.domain(Landing::Staged)?;
    match std::env::args().nth(1) {
        Some(peer) => draw(&domain, &peer),
        None => serve(&domain),
    }
}

fn serve(domain: &Domain) -> Result<()> {
    let counter = domain.region(8, MemoryKind::Shared, Access::REMOTE_ATOMIC)?;
    let (queue, mut connections) = (domain.client().queue()?, HashMap::new());
    let listener = domain.listen(SERVICE, &ListenOptions::default())?;
    println!("listening");
    loop {
        match listener.wait(Duration::from_millis(100)) {
            Ok(incoming) => {
                let connection = domain.connection(&ConnectionOptions::default().queue(&queue))?;
                incoming.start_accept(&connection, &counter.remote(0).to_bytes())?;
                connections.insert(connection.id(), connection);
            }
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            Err(error) => return Err(error),
        }
        while let Some(event) = queue.poll()? {
            if let Event::Ended { connection, .. } = event {
                connections.remove(&connection);
                println!("the counter is {}", counter.word(0).load(Ordering::Acquire));
            }
        }
    }
}

fn draw(domain: &Domain, peer: &str) -> Result<()> {
    let connection = domain.connection(&ConnectionOptions::default())?;
    let server = connection.connect(peer, SERVICE, &ConnectOptions::default())?;
    let counter = Remote::from_bytes(&server.private).expect("the counter's address");
    let mut batch = connection.batch();
    for _ in 0..TICKETS {
        batch.post(Work::fetch_add(counter, 1))?;
    }
    drop(batch);
    for _ in 0..TICKETS {
        println!("ticket {}", connection.wait(None)?.ok()?.value);
    }
    connection.disconnect()
}
