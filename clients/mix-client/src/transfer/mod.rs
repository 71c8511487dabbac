//! Messages of any size, and lists of any number of blocks, each with one handle to wait on.
//!
//! ```no_run
//! use mix_client::OpenOptions;
//! use mix_client::transfer::*;
//!
//! # fn main() -> Result<()> {
//! let endpoint = Endpoint::open(&OpenOptions::default())?;
//! let peer = endpoint.connect("192.0.2.7", 5000, &PeerUser::Same, None)?;
//! peer.established().wait(None)?;
//! peer.send(b"weights", Memory::shared(1 << 30)?)?.wait(None)?;
//!
//! let (answer, token) = (peer.next_message(None)?, Memory::from(vec![0; Token::LEN]));
//! peer.receive(answer.id, token.clone())?.wait(None)?;
//! let token = Token::from_bytes(&token.to_vec())?;
//!
//! let blocks = [Block { local: 0, remote: 1 << 20, len: 4096 }];
//! peer.write(Memory::shared(4096)?, &token, &blocks, Some(b"block 256"))?.wait(None)?;
//! # Ok(()) }
//! ```
//!
//! A [`Peer`] is three connections. One carries a stream of frames: short messages whole, offers of
//! long ones, notices and credits. The other two carry data, one to shared memory, which it reaches
//! directly, and one to ordinary memory, which needs a staged domain. So each kind of memory takes
//! its fastest path, and a short message never waits for bulk data.
//!
//! No call on a peer waits for the daemon. A thread that waits for a [`Pending`] moves all of its
//! endpoint's work along. When none does, the thread `mpxy-progress` takes over within 2 ms.
//! Registering and the like run on `mpxy-errands`.

mod acceptor;
mod attachment;
mod blocks;
mod causes;
mod conversation;
mod endpoint;
mod engine;
mod error;
mod frame;
mod greeting;
mod lane;
mod mailbox;
mod memory;
mod peer;
mod pending;
mod promise;
mod stream;
mod turns;

pub use blocks::{Block, Token};
pub use endpoint::{Endpoint, Exposure, Listener};
pub use error::{Error, Result};
pub use frame::{MAX_LABEL, MAX_NOTICE, MAX_SHORT};
pub use greeting::PeerUser;
pub use mailbox::Envelope;
pub use memory::Memory;
pub use peer::Peer;
pub use pending::Pending;
