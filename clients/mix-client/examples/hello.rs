//! One message. Run `hello` on one host and `hello HOST[:PORT]` on another.

use mix_client::*;

fn main() -> Result<()> {
    let domain = Client::open()?.domain(Landing::Staged)?;
    let connection = domain.connection(&ConnectionOptions::default())?;
    if let Some(peer) = std::env::args().nth(1) {
        connection.connect(peer, 5000, &ConnectOptions::default())?;
        connection.post(Work::send(b"hello through RDMA"))?;
        connection.wait(None)?.ok()?;
    } else {
        connection.receive(0, domain.buffer(4096, MemoryKind::Ordinary)?)?;
        let listener = domain.listen(5000, &ListenOptions::default())?;
        println!("listening");
        listener.wait(None)?.accept(&connection, &[])?;
        println!("{}", String::from_utf8_lossy(connection.wait(None)?.ok()?.data()));
    }
    connection.disconnect()
}
