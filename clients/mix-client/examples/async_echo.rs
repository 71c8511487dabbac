//! An echo server with a tokio task for each connection, and its client.
//! Run `async_echo` on one host and `async_echo HOST[:PORT] TEXT...` on others.

use std::time::Duration;

use mix_client::*;

const SERVICE: u16 = 5004;

fn main() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let domain = Client::open()?.domain(Landing::Staged)?;
    runtime.expect("a runtime").block_on(async {
        match std::env::args().nth(1) {
            Some(peer) => ask(&domain, &peer).await,
            None => serve(&domain).await,
        }
    })
}

async fn serve(domain: &Domain) -> Result<()> {
    let listener = domain.listen(SERVICE, &ListenOptions::default())?;
    println!("listening");
    loop {
        let (incoming, domain) = (listener.wait_async().await?, domain.clone());
        tokio::spawn(async move {
            let Err(end) = echo(&domain, incoming).await;
            println!("a client has left: {end}");
        });
    }
}

async fn echo(domain: &Domain, incoming: Incoming) -> Result<std::convert::Infallible> {
    let connection = domain.connection(&ConnectionOptions::default())?;
    incoming.accept_async(&connection, &[]).await?;
    let mut buffer = domain.buffer(65536, MemoryKind::Ordinary)?;
    loop {
        buffer.set_len(buffer.capacity());
        connection.receive(0, buffer)?;
        let message = connection.wait_async().await?.ok()?;
        buffer = message.buffer.expect("a receive returns its buffer");
        buffer.set_len(message.len);
        connection.post(Work::send(buffer))?;
        buffer = connection.wait_async().await?.ok()?.buffer.expect("so does a send");
    }
}

async fn ask(domain: &Domain, peer: &str) -> Result<()> {
    let connection = domain.connection(&ConnectionOptions::default())?;
    connection.connect_async(peer, SERVICE, &ConnectOptions::default()).await?;
    for text in std::env::args().skip(2) {
        connection.receive(0, domain.buffer(text.len(), MemoryKind::Ordinary)?)?;
        connection.post(Work::send(domain.register(text.into_bytes())?))?;
        for _ in 0..2 {
            let wait = tokio::time::timeout(Duration::from_secs(60), connection.wait_async());
            let done = wait.await.expect("an answer within a minute")?.ok()?;
            if done.opcode == Opcode::Receive {
                println!("echo: {}", String::from_utf8_lossy(done.data()));
            }
        }
    }
    connection.disconnect()
}
