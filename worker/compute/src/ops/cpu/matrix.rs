//! Weights packed into panels, and the linear layer.

use tch::Tensor;

use super::{
    Cpu,
    element::{Element, with_element},
    lanes::LANES,
    pages::Pages,
    pool::Disjoint,
    product::{Multiplier, Panels, Target},
    rows::Rows,
};
use crate::Dtype;

/// A task's input rows stay in the second-level cache while the panels pass by.
const ROW_BLOCK_BYTES: usize = 192 << 10;
/// With fewer tiles than this to a panel, reading the panel again for each block would cost more than it saves.
const FEWEST_TILES_PER_BLOCK: usize = 4;
/// Several tasks for each thread let the others make up for one that is held back.
const TASKS_PER_THREAD: usize = 12;

pub struct Matrix {
    /// One panel for each 16 outputs. Outputs and depths beyond the real ones are zero.
    pages: Pages,
    offsets: Vec<usize>,
    dtype: Dtype,
    inputs: usize,
    outputs: usize,
}

impl Matrix {
    pub fn pack(cpu: &Cpu, weights: &Tensor) -> Self {
        let weights = weights.to_kind(cpu.dtype.kind()).contiguous();
        let (outputs, inputs) = weights.size2().expect("weights have two dimensions");
        let (outputs, inputs) = (outputs as usize, inputs as usize);
        let (panels, panel_length) = (outputs.div_ceil(LANES), inputs.next_multiple_of(2) * LANES);
        let panel_bytes = panel_length * cpu.dtype.bytes();
        let mut pages = cpu.weights.borrow_mut().allocate(panels * panel_bytes);
        with_element!(cpu.dtype, E => {
            // SAFETY: the tensor is contiguous, on the CPU, of this kind, and outlives the slice.
            let source = unsafe { std::slice::from_raw_parts(weights.data_ptr().cast::<E>(), outputs * inputs) };
            let packed = Disjoint::new(bytemuck::cast_slice_mut(pages.bytes_mut()));
            cpu.pool.run(panels, |panel| {
                // SAFETY: each panel belongs to one task.
                pack_panel(&source[panel * LANES * inputs..], inputs, unsafe { packed.part(panel * panel_length, panel_length) });
            });
        });
        Self {
            pages,
            offsets: (0..panels).map(|panel| panel * panel_bytes).collect(),
            dtype: cpu.dtype,
            inputs,
            outputs,
        }
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    /// The weights of one output. For a table of tokens, that is a token's embedding.
    pub fn read_row(&self, output: usize, row: &mut [f32]) {
        with_element!(self.dtype, E => {
            let panel: &[E] = bytemuck::cast_slice(&self.pages.bytes()[self.offsets[output / LANES]..]);
            for (depth, value) in row.iter_mut().enumerate() {
                *value = panel[E::place(depth, output % LANES)].widen();
            }
        });
    }

    pub fn apply(&self, cpu: &Cpu, input: &Rows) -> Rows {
        assert_eq!(input.width(), self.inputs);
        let depth = self.inputs.next_multiple_of(2);
        let padded = (depth != self.inputs).then(|| zero_padded(input));
        let multiplier = Multiplier::new(cpu.instructions, self.dtype);
        let operand = multiplier.operand(padded.as_ref().unwrap_or(input).values(), input.stride());

        let (count, panels) = (input.count(), self.offsets.len());
        let tiles = count.div_ceil(multiplier.tile_rows);
        let fitting_tiles = ROW_BLOCK_BYTES / (multiplier.tile_rows * depth * size_of::<f32>());
        let blocks = tiles.div_ceil(fitting_tiles.max(FEWEST_TILES_PER_BLOCK));
        let block_start = |block: usize| count.min(block * tiles / blocks * multiplier.tile_rows);
        let panels_per_task =
            (panels * blocks).div_ceil(TASKS_PER_THREAD * cpu.pool.threads()).next_multiple_of(2);
        let groups = panels.div_ceil(panels_per_task);

        let mut output = Rows::new(count, self.outputs);
        let stride = output.stride();
        let results = Disjoint::new(output.values_mut());
        cpu.pool.run(blocks * groups, |task| {
            let rows = block_start(task / groups)..block_start(task / groups + 1);
            let first_panel = task % groups * panels_per_task;
            let offsets = &self.offsets[first_panel..panels.min(first_panel + panels_per_task)];
            let span = (rows.len() - 1) * stride + offsets.len() * LANES;
            let target =
                Target { start: results.pointer(rows.start * stride + first_panel * LANES, span), stride };
            let panels =
                Panels { bytes: self.pages.bytes(), offsets, segment_offsets: &[0], segment_depth: depth };
            // SAFETY: `pointer` checked the room, and these rows of these panels belong to this task alone.
            unsafe { multiplier.multiply(&operand, rows, panels, target) };
        });
        output
    }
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
