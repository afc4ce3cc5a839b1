//! Memory on huge pages. Decoding reads every weight once a step, and small pages would add a
//! translation miss to every 4 KiB of that.

use std::{slice, sync::Arc};

use memmap2::{Advice, MmapOptions, MmapRaw};

const CACHE_LINE: usize = 64;
const ARENA_BYTES: usize = 64 << 20;

/// Zeroed bytes that start on a cache line, and cost no memory until they are touched.
pub struct Pages {
    mapping: Arc<MmapRaw>,
    start: usize,
    length: usize,
}

/// Lays small allocations end to end, so that they share huge pages and are read as one stream.
#[derive(Default)]
pub struct Arena {
    unused: Option<Pages>,
}

impl Pages {
    pub fn new(length: usize) -> Self {
        let mapping = MmapOptions::new().len(length).no_reserve_swap().map_anon();
        let mapping = mapping.unwrap_or_else(|error| panic!("cannot map {length} bytes: {error}"));
        // Without huge pages everything works, only slower.
        let _ = mapping.advise(Advice::HugePage);
        Self { mapping: Arc::new(mapping.into()), start: 0, length }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range lies in the mapping, and no other `Pages` covers any of it.
        unsafe { slice::from_raw_parts(self.mapping.as_ptr().add(self.start), self.length) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.mapping.as_mut_ptr().add(self.start), self.length) }
    }
}

impl Arena {
    pub fn allocate(&mut self, length: usize) -> Pages {
        let taken = length.next_multiple_of(CACHE_LINE);
        let fitting = self.unused.take().filter(|unused| unused.length >= taken);
        let Pages { mapping, start, length: room } =
            fitting.unwrap_or_else(|| Pages::new(taken.max(ARENA_BYTES)));
        self.unused = Some(Pages { mapping: mapping.clone(), start: start + taken, length: room - taken });
        Pages { mapping, start, length }
    }
}
