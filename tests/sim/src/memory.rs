//! Memory that costs nothing until it is written, as a daemon's mappings do.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use mix_proto::model::Atomic;
use proxy_core::Memory;

const PAGE: usize = 4096;
static ZEROS: [u8; PAGE] = [0; PAGE];

type Page = Option<Box<[u8]>>;

#[derive(Clone, Debug)]
pub struct Bytes {
    len: u64,
    /// Up to the last that has been written. One that is all zeros may be missing.
    pages: Rc<RefCell<Vec<Page>>>,
}

impl Bytes {
    pub fn new(len: u64) -> Self {
        Self { len, pages: Rc::default() }
    }

    /// Cuts `len` bytes from `offset` at page boundaries. Gives each part's page, its place in that
    /// page, and its place among the `len`.
    fn parts(
        &self,
        offset: u64,
        len: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> + use<> {
        assert!(
            offset + len as u64 <= self.len,
            "{len} bytes at {offset} are outside {} bytes",
            self.len
        );
        let mut done = 0;
        std::iter::from_fn(move || {
            let at = offset as usize + done;
            let part = (len - done).min(PAGE - at % PAGE);
            done += part;
            (part > 0).then_some((at / PAGE, at % PAGE..at % PAGE + part, done - part..done))
        })
    }

    fn with_page<T>(&self, index: usize, look: impl FnOnce(&[u8]) -> T) -> T {
        look(self.pages.borrow().get(index).and_then(Option::as_deref).unwrap_or(&ZEROS))
    }

    pub fn get(&self, offset: u64, len: u32) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len as usize);
        for (index, within, _) in self.parts(offset, len as usize) {
            self.with_page(index, |page| bytes.extend_from_slice(&page[within]));
        }
        bytes
    }

    pub fn holds(&self, offset: u64, bytes: &[u8]) -> bool {
        self.parts(offset, bytes.len())
            .all(|(index, within, part)| self.with_page(index, |page| page[within] == bytes[part]))
    }
}

pub fn apply(atomic: Atomic, old: u64) -> u64 {
    match atomic {
        Atomic::FetchAdd(add) => old.wrapping_add(add),
        Atomic::CompareSwap { expected, new } if old == expected => new,
        Atomic::CompareSwap { .. } => old,
    }
}

impl Memory for Bytes {
    fn size(&self) -> u64 {
        self.len
    }

    fn read(&self, offset: u64, into: &mut [u8]) {
        for (index, within, part) in self.parts(offset, into.len()) {
            self.with_page(index, |page| into[part].copy_from_slice(&page[within]));
        }
    }

    fn place(&self, offset: u64, bytes: &[u8]) {
        let pages = &mut *self.pages.borrow_mut();
        for (index, within, part) in self.parts(offset, bytes.len()) {
            if index >= pages.len() {
                pages.resize(index + 1, None);
            }
            match &mut pages[index] {
                page @ None if within.len() == PAGE => *page = Some(bytes[part].into()),
                page => page.get_or_insert_with(|| vec![0; PAGE].into())[within]
                    .copy_from_slice(&bytes[part]),
            }
        }
    }

    fn place_from(&self, offset: u64, source: &Self, source_offset: u64, len: usize) {
        self.place(offset, &source.get(source_offset, len as u32));
    }

    fn atomic(&self, offset: u64, atomic: Atomic) -> u64 {
        assert!(offset.is_multiple_of(8), "misaligned atomic");
        let mut old = [0; 8];
        self.read(offset, &mut old);
        self.place(offset, &apply(atomic, u64::from_ne_bytes(old)).to_ne_bytes());
        u64::from_ne_bytes(old)
    }

    fn discard(&self, offset: u64, len: u64) {
        let pages = &mut *self.pages.borrow_mut();
        for (index, within, _) in self.parts(offset, len as usize) {
            match pages.get_mut(index) {
                Some(page) if within.len() == PAGE => *page = None,
                Some(Some(page)) => page[within.clone()].copy_from_slice(&ZEROS[within]),
                _ => {}
            }
        }
    }
}
