//! The daemon's side of the local link.
#![allow(missing_docs, unused)]
use crate::{LinkDriver, Mem};
use mio::net::UnixStream;
pub use mix_proto::ext::{Hello, Role};
use mix_proto::model::{CopyJob, Error};
use proxy_core::Settings;
use std::io;
pub struct Greeting;
impl Greeting {
    pub fn new(stream: UnixStream) -> Self {
        unimplemented!()
    }
    /// To register; deregister it before `welcome`.
    pub fn stream_mut(&mut self) -> &mut UnixStream {
        unimplemented!()
    }
    /// The user and the process (0 if in another namespace).
    pub fn credentials(&self) -> io::Result<(u32, u32)> {
        unimplemented!()
    }
    /// `None` until the Hello is whole. Reads nothing past it. On an error, drop it.
    pub fn read(&mut self) -> io::Result<Option<Hello>> {
        unimplemented!()
    }
    pub fn refuse(self, why: &Error) {
        unimplemented!()
    }
    pub fn into_admin(self) -> UnixStream {
        unimplemented!()
    }
    /// For both kinds of client. On failure the client has been told why.
    pub fn welcome(self, settings: &Settings) -> io::Result<Channel> {
        unimplemented!()
    }
}
pub struct Channel {
    pub op: UnixStream,
    pub ev: UnixStream,
    pub copier: Copier,
}
impl Channel {
    /// For `Role::Rings`.
    pub fn into_ring_link(self) -> Box<dyn LinkDriver> {
        unimplemented!()
    }
}
/// Staging, the copy rings and `tx`. Its methods are those of `Link`; copies are in order.
pub struct Copier;
impl Copier {
    pub fn register(&mut self, registry: &mio::Registry, token: mio::Token) -> io::Result<()> {
        unimplemented!()
    }
    pub fn ready(&mut self, event: &mio::event::Event) {
        unimplemented!()
    }
    pub fn staging(&self) -> &Mem {
        unimplemented!()
    }
    pub fn copy(&mut self, token: u64, job: &CopyJob) {
        unimplemented!()
    }
    pub fn copied(&mut self) -> Option<(u64, Result<(), i32>)> {
        unimplemented!()
    }
    pub fn flush(&mut self) {
        unimplemented!()
    }
    pub fn rest(&mut self) -> bool {
        unimplemented!()
    }
    pub fn resume(&mut self) {
        unimplemented!()
    }
    /// The client hung up `tx` (`Some(None)`) or broke the rings. All copies then fail.
    pub fn closed(&self) -> Option<Option<&str>> {
        unimplemented!()
    }
}
