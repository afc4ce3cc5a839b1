//! Activations on the CPU.

use std::cell::RefCell;

use tch::{Device, Kind, Tensor};

use super::{
    lanes::LANES,
    pool::{Disjoint, Pool},
};

/// Row-wise work is handed to other threads in pieces of about so many values. Less isn't worth the trip.
const VALUES_PER_TASK: usize = 8192;
/// A layer has no more buffers than this alive at once.
const MAX_SPARE_BUFFERS: usize = 16;

thread_local! {
    /// Buffers are used again, because the allocator would return large ones to the system at every step.
    static SPARE: RefCell<Vec<Vec<Line>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LANES]);

/// A matrix whose rows each start on a cache line. What lies between the rows is unspecified.
pub struct Rows {
    lines: Vec<Line>,
    count: usize,
    width: usize,
}

impl Rows {
    /// Rows of unspecified values.
    pub fn new(count: usize, width: usize) -> Self {
        let needed = count * width.div_ceil(LANES);
        let spare = SPARE.with_borrow_mut(|spare| {
            let fitting = spare.partition_point(|buffer| buffer.len() < needed);
            (fitting < spare.len()).then(|| spare.remove(fitting))
        });
        Self { lines: spare.unwrap_or_else(|| bytemuck::zeroed_vec(needed)), count, width }
    }

    pub fn from_tensor(values: &Tensor) -> Self {
        let (count, width) = values.size2().expect("rows have two dimensions");
        let mut rows = Self::new(count as usize, width as usize);
        rows.view().copy_(values);
        rows
    }

    pub fn with_tensor<T>(&mut self, borrower: impl FnOnce(&Tensor) -> T) -> T {
        let mut view = self.view();
        if view.is_contiguous() {
            return borrower(&view);
        }
        let packed = view.contiguous();
        let result = borrower(&packed);
        view.copy_(&packed);
        result
    }

    /// A tensor on this memory. It must be dropped before the rows are used again.
    fn view(&mut self) -> Tensor {
        let (shape, strides) = ([self.count as i64, self.width as i64], [self.stride() as i64, 1]);
        // SAFETY: the buffer has `count` rows of `stride` values, and both callers drop the view on return.
        unsafe {
            Tensor::from_blob(self.lines.as_mut_ptr().cast(), &shape, &strides, Kind::Float, Device::Cpu)
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// The distance between rows.
    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.width.next_multiple_of(LANES)
    }

    #[inline(always)]
    pub fn values(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.count * self.stride()]
    }

    #[inline(always)]
    pub fn values_mut(&mut self) -> &mut [f32] {
        let length = self.count * self.stride();
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..length]
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> &[f32] {
        &self.values()[index * self.stride()..][..self.width]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, index: usize) -> &mut [f32] {
        let (start, width) = (index * self.stride(), self.width);
        &mut self.values_mut()[start..][..width]
    }

    /// Calls `write` once with each row and its index, on all threads.
    pub fn fill(&mut self, pool: &Pool, write: impl Fn(usize, &mut [f32]) + Sync) {
        let (count, width, stride) = (self.count, self.width, self.stride());
        let (values, rows_per_task) = (Disjoint::new(self.values_mut()), VALUES_PER_TASK.div_ceil(stride));
        pool.run(count.div_ceil(rows_per_task), |task| {
            for index in task * rows_per_task..count.min((task + 1) * rows_per_task) {
                // SAFETY: each row belongs to one task.
                write(index, unsafe { values.part(index * stride, width) });
            }
        });
    }
}

impl Drop for Rows {
    fn drop(&mut self) {
        let lines = std::mem::take(&mut self.lines);
        SPARE.with_borrow_mut(|spare| {
            spare.insert(spare.partition_point(|buffer| buffer.len() < lines.len()), lines);
            if spare.len() > MAX_SPARE_BUFFERS {
                spare.remove(0);
            }
        });
    }
}
