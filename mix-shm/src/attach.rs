//! The client's end of the local link.
#![allow(missing_docs, unused)]
use mix_proto::ext::Role;
use std::{
    io,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    sync::Arc,
};
pub const SYSTEM_SOCKET: &str = "/run/mpxyd/mpxyd.sock";
/// Where this user's daemon listens by default: the system's for root, else `$XDG_RUNTIME_DIR/mpxyd/mpxyd.sock` or `/tmp/mpxyd-UID/mpxyd.sock`.
pub fn user_socket() -> PathBuf {
    unimplemented!()
}
/// Searches, connects and sends the Hello. An admin gets no Welcome. Errors name the socket.
pub fn dial(socket: Option<&Path>, role: Role, name: &str) -> io::Result<(UnixStream, PathBuf)> {
    unimplemented!()
}
#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Refused(mix_proto::model::Error),
}
/// The sockets block.
pub struct Attachment {
    pub path: PathBuf,
    pub op: UnixStream,
    pub ev: UnixStream,
    pub engine: CopyEngine,
}
impl Attachment {
    pub fn open(socket: Option<&Path>, role: Role, name: &str) -> Result<Self, AttachError> {
        unimplemented!()
    }
}
/// Owns `tx`. Its thread starts with the first window, and is joined on drop.
pub struct CopyEngine;
impl CopyEngine {
    /// Returns a page-aligned window address, never 0.
    /// # Safety
    /// The range stays mapped until `remove_window`.
    pub unsafe fn add_window(&self, addr: *mut u8, len: usize, writable: bool) -> io::Result<u64> {
        unimplemented!()
    }
    pub fn remove_window(&self, window: u64) -> bool {
        unimplemented!()
    }
    pub fn tx(&self) -> &UnixStream {
        unimplemented!()
    }
}
