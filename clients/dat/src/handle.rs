//! What handles point to, and the pools that own the objects behind them.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use crate::abi::Handle;
use crate::abi::constants::{INSUFFICIENT_RESOURCES, INVALID_HANDLE, INVALID_HANDLE1};
use crate::abi::structs::Pointer;
use crate::argument::Out;
use crate::error::{Code, Result};

/// The most objects of one kind in an IA.
pub const MAX_OBJECTS: usize = 1 << 20;

/// The IA, of which the objects in it know nothing.
type Owner = dyn Any + Send + Sync;

/// It lives as long as its IA, so that a handle that was freed is refused, and not followed.
#[repr(C)]
pub struct Header {
    table: Pointer,
    ia: Weak<Owner>,
    kind: u32,
    index: usize,
    context: AtomicU64,
}

impl Header {
    pub fn new(table: Pointer, ia: Weak<Owner>, kind: u32) -> Self {
        Self { table, ia, kind, index: 0, context: AtomicU64::new(0) }
    }

    pub fn handle(&self) -> Handle {
        Handle(std::ptr::from_ref(self) as usize)
    }
}

fn header(handle: &Handle) -> Result<&Header> {
    // SAFETY: the consumer passes only handles that we gave it for an IA that is still open.
    let header = unsafe { (handle.0 as *const Header).as_ref() };
    header.ok_or(Code::new(INVALID_HANDLE, INVALID_HANDLE1))
}

/// The IA that `handle` belongs to.
pub fn owner(handle: Handle) -> Result<Arc<Owner>> {
    header(&handle)?.ia.upgrade().ok_or(Code::new(INVALID_HANDLE, INVALID_HANDLE1))
}

/// All the objects of one kind. Each has a fixed address, so the consumer can be given pointers
/// into it.
pub struct Pool<T> {
    /// The pattern for new headers.
    first: Header,
    invalid: Code,
    slots: Vec<Box<(Header, Option<T>)>>,
    /// Oldest first, which keeps a stale handle invalid for as long as possible.
    free: VecDeque<usize>,
}

impl<T> Pool<T> {
    /// `subtype` goes with `DAT_INVALID_HANDLE`.
    pub fn new(ia: &Header, kind: u32, subtype: u32) -> Self {
        let first = Header::new(ia.table, ia.ia.clone(), kind);
        let invalid = Code::new(INVALID_HANDLE, subtype);
        Self { first, invalid, slots: Vec::new(), free: VecDeque::new() }
    }

    pub fn insert(&mut self, object: T) -> Result<Handle> {
        let index = match self.free.pop_front() {
            Some(index) => index,
            None if self.slots.len() == MAX_OBJECTS => {
                return Err(Code::new(INSUFFICIENT_RESOURCES, 0));
            }
            None => {
                let header = Header::new(self.first.table, self.first.ia.clone(), self.first.kind);
                self.slots.push(Box::new((Header { index: self.slots.len(), ..header }, None)));
                self.slots.len() - 1
            }
        };
        let (header, place) = &mut *self.slots[index];
        header.context.store(0, Ordering::Relaxed);
        *place = Some(object);
        Ok(header.handle())
    }

    fn index(&self, handle: Handle) -> Result<usize> {
        let index = header(&handle).map_err(|_| self.invalid)?.index;
        let ours = self.slots.get(index).is_some_and(|slot| slot.0.handle() == handle);
        if ours { Ok(index) } else { Err(self.invalid) }
    }

    pub fn get(&self, handle: Handle) -> Result<&T> {
        self.slots[self.index(handle)?].1.as_ref().ok_or(self.invalid)
    }

    pub fn get_mut(&mut self, handle: Handle) -> Result<&mut T> {
        let index = self.index(handle)?;
        self.slots[index].1.as_mut().ok_or(self.invalid)
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        let index = self.index(handle)?;
        let object = self.slots[index].1.take().ok_or(self.invalid)?;
        self.free.push_back(index);
        Ok(object)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        self.slots.iter().filter_map(|slot| Some((slot.0.handle(), slot.1.as_ref()?)))
    }

    pub fn any(&self, wanted: impl Fn(&T) -> bool) -> bool {
        self.iter().any(|(_, object)| wanted(object))
    }

    pub fn handles(&self, wanted: impl Fn(&T) -> bool) -> Vec<Handle> {
        self.iter().filter(|(_, object)| wanted(object)).map(|(handle, _)| handle).collect()
    }

    pub fn count(&self) -> usize {
        self.slots.len() - self.free.len()
    }
}

pub fn set_context(handle: Handle, context: u64) -> Result {
    header(&handle)?.context.store(context, Ordering::Release);
    Ok(())
}

pub fn context(handle: Handle, out: Out<u64>) -> Result {
    out.put(2, header(&handle)?.context.load(Ordering::Acquire))
}

pub fn kind(handle: Handle, out: Out<u32>) -> Result {
    out.put(2, header(&handle)?.kind)
}
