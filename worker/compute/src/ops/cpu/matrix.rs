//! Weights packed into panels, and the linear layer.

use std::ops::Range;

use tch::Tensor;
use weft_core::model::architecture::MXFP4_GROUP;

use super::{
    Cpu,
    element::{Element, with_element},
    lanes::LANES,
    pages::Pages,
    pool::Disjoint,
    product::{Multiplier, Panels, Target, mxfp4},
    rows::Rows,
};

/// A task's input rows stay in the second-level cache while the panels pass by.
const ROW_BLOCK_BYTES: usize = 192 << 10;
/// With fewer tiles than this to a panel, reading the panel again for each block would cost more than it saves.
const FEWEST_TILES_PER_BLOCK: usize = 4;
/// Threads finish half a task apart, so tasks should be short. But one that waits for memory has to be
/// long to keep it streaming.
const TASKS_PER_THREAD: usize = 48;
const STREAMING_TASKS_PER_THREAD: usize = 6;

pub struct Matrix {
    /// One panel for each 16 outputs. Outputs and depths beyond the real ones are zero.
    pages: Pages,
    offsets: Vec<usize>,
    multiplier: Multiplier,
    inputs: usize,
    outputs: usize,
}

impl Matrix {
    pub fn pack(cpu: &Cpu, weights: &Tensor) -> Self {
        let weights = weights.to_kind(crate::kind(cpu.dtype)).contiguous();
        let (outputs, inputs) = weights.size2().expect("weights have two dimensions");
        let (outputs, inputs) = (outputs as usize, inputs as usize);
        with_element!(cpu.dtype, E => {
            let source = elements::<E>(&weights);
            Self::of_panels(cpu, Multiplier::new(cpu.instructions, cpu.dtype), [outputs, inputs], |first, panel| {
                pack_panel(&source[first * inputs..], inputs, bytemuck::cast_slice_mut(panel));
            })
        })
    }

    pub fn pack_mxfp4(cpu: &Cpu, blocks: &Tensor, scales: &Tensor) -> Self {
        let (outputs, groups) = (scales.size()[0] as usize, scales.size()[1] as usize);
        let tensors = [blocks, scales].map(Tensor::contiguous);
        let (blocks, scales) = (elements(&tensors[0]), elements(&tensors[1]));
        Self::of_panels(
            cpu,
            Multiplier::mxfp4(cpu.instructions),
            [outputs, groups * MXFP4_GROUP],
            |first, panel| {
                mxfp4::pack_panel(
                    &blocks[first * groups * MXFP4_GROUP / 2..],
                    &scales[first * groups..],
                    panel,
                );
            },
        )
    }

    /// `fill` gets each panel with its first output.
    fn of_panels(
        cpu: &Cpu,
        multiplier: Multiplier,
        [outputs, inputs]: [usize; 2],
        fill: impl Fn(usize, &mut [u8]) + Sync,
    ) -> Self {
        let (panels, panel_bytes) =
            (outputs.div_ceil(LANES), multiplier.panel_bytes(inputs.next_multiple_of(2)));
        let mut pages = cpu.weights.borrow_mut().allocate(panels * panel_bytes);
        let packed = Disjoint::new(pages.bytes_mut());
        cpu.pool.run(panels, |index| {
            // SAFETY: each panel belongs to one task.
            let panel = unsafe { packed.part(index * panel_bytes, panel_bytes) };
            fill(index * LANES, panel);
        });
        Self {
            pages,
            offsets: (0..panels).map(|panel| panel * panel_bytes).collect(),
            multiplier,
            inputs,
            outputs,
        }
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    /// The weights of one output. For a table of tokens, that is a token's embedding.
    pub fn read_row(&self, dtype: crate::Dtype, output: usize, row: &mut [f32]) {
        with_element!(dtype, E => {
            let panel: &[E] = bytemuck::cast_slice(&self.pages.bytes()[self.offsets[output / LANES]..]);
            for (depth, value) in row.iter_mut().enumerate() {
                *value = panel[E::place(depth, output % LANES)].widen();
            }
        });
    }
}

/// Multiplies each span of rows by its own matrix. The spans cover the rows, and the matrices are all alike.
pub fn apply<'a>(cpu: &Cpu, input: &Rows, spans: impl Iterator<Item = (&'a Matrix, Range<usize>)>) -> Rows {
    let depth = input.width().next_multiple_of(2);
    let mut blocks = Vec::new();
    for (matrix, rows) in spans {
        assert_eq!(input.width(), matrix.inputs);
        let tile_rows = matrix.multiplier.tile_rows;
        let (tiles, fitting_tiles) =
            (rows.len().div_ceil(tile_rows), ROW_BLOCK_BYTES / (tile_rows * depth * size_of::<f32>()));
        let count = tiles.div_ceil(fitting_tiles.max(FEWEST_TILES_PER_BLOCK));
        let start = |block: usize| rows.end.min(rows.start + block * tiles / count * tile_rows);
        blocks.extend((0..count).map(|block| (matrix, start(block)..start(block + 1))));
    }
    let &Matrix { multiplier, outputs, .. } = blocks[0].0;
    let padded = (depth != input.width()).then(|| zero_padded(input));
    let operand = multiplier.operand(padded.as_ref().unwrap_or(input).values(), input.stride());
    let panels = outputs.div_ceil(LANES);
    let is_streaming = input.count() <= blocks.len() * multiplier.tile_rows;
    let tasks = cpu.pool.threads() * if is_streaming { STREAMING_TASKS_PER_THREAD } else { TASKS_PER_THREAD };
    let panels_per_task = (panels * blocks.len()).div_ceil(tasks).min(panels).next_multiple_of(2);
    let groups = panels.div_ceil(panels_per_task);

    let mut output = Rows::new(input.count(), outputs);
    let stride = output.stride();
    let results = Disjoint::new(output.values_mut());
    cpu.pool.run(blocks.len() * groups, |task| {
        let ((matrix, rows), first_panel) = (&blocks[task / groups], task % groups * panels_per_task);
        let offsets = &matrix.offsets[first_panel..panels.min(first_panel + panels_per_task)];
        let target = Target::within(&results, stride, rows, first_panel, offsets.len());
        let panels = Panels {
            bytes: matrix.pages.bytes(),
            offsets,
            segment_offsets: &[0],
            segment_depth: depth,
            first_depth: 0,
        };
        // SAFETY: these rows of these panels belong to this task alone.
        unsafe { multiplier.multiply(&operand, rows.clone(), panels, target) };
    });
    output
}

fn elements<E: bytemuck::Pod>(tensor: &Tensor) -> &[E] {
    assert!(
        tensor.is_contiguous()
            && !tensor.device().is_cuda()
            && tensor.kind().elt_size_in_bytes() == size_of::<E>()
    );
    // SAFETY: the tensor holds so many elements of this size in the host's memory, and any bits are an `E`.
    unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast(), tensor.numel()) }
}

fn pack_panel<E: Element>(source: &[E], inputs: usize, panel: &mut [E]) {
    for (column, weights) in source.chunks_exact(inputs).take(LANES).enumerate() {
        let (pairs, last) = weights.as_chunks::<2>();
        for (places, pair) in panel.as_chunks_mut::<{ 2 * LANES }>().0.iter_mut().zip(pairs) {
            (places[E::place(0, column)], places[E::place(1, column)]) = (pair[0], pair[1]);
        }
        if let [last] = last {
            panel[E::place(inputs - 1, column)] = *last;
        }
    }
}

/// Depths are read in pairs, so an odd row needs a zero after it.
fn zero_padded(rows: &Rows) -> Rows {
    let mut padded = Rows::new(rows.count(), rows.width() + 1);
    for index in 0..rows.count() {
        let (values, padding) = padded.row_mut(index).split_at_mut(rows.width());
        values.copy_from_slice(rows.row(index));
        padding.fill(0.0);
    }
    padded
}
