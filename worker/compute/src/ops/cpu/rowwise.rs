//! The operations that treat each token by itself.

use weft_core::model::architecture::Activation;

use super::{Cpu, lanes, pool::Disjoint, rows::Rows};
use crate::ops::{Adjustment, GELU, Heads};

/// Calls `write` with each row and its index, on all threads and compiled for the processor.
#[inline(always)]
fn each_row(cpu: &Cpu, rows: &mut Rows, write: impl Fn(usize, &mut [f32]) + Sync) {
    let instructions = cpu.instructions;
    rows.fill(&cpu.pool, |index, row| {
        instructions.run(
            #[inline(always)]
            || write(index, row),
        )
    });
}

/// What brings the root of the values' mean square to 1.
#[inline(always)]
fn norm_scale(values: &[f32], epsilon: f32) -> f32 {
    let squares = lanes::sum_by(
        values,
        #[inline(always)]
        |value| value * value,
    );
    1.0 / (squares / values.len() as f32 + epsilon).sqrt()
}

pub fn add_norm(cpu: &Cpu, residual: &mut Rows, delta: Option<&Rows>, weight: &[f32], epsilon: f32) -> Rows {
    let (width, stride) = (residual.width(), residual.stride());
    let mut normed = Rows::new(residual.count(), width);
    let streams = Disjoint::new(residual.values_mut());
    each_row(
        cpu,
        &mut normed,
        #[inline(always)]
        |index, normed| {
            // SAFETY: each index is given to one task.
            let stream = unsafe { streams.part(index * stride, width) };
            if let Some(delta) = delta {
                lanes::add(stream, delta.row(index));
            }
            let scale = norm_scale(stream, epsilon);
            for ((normed, value), weight) in normed.iter_mut().zip(&*stream).zip(weight) {
                *normed = value * scale * weight;
            }
        },
    );
    normed
}

pub fn norm_heads(cpu: &Cpu, qkv: &mut Rows, weights: &[f32], size: usize, epsilon: f32) {
    each_row(
        cpu,
        qkv,
        #[inline(always)]
        |_, row| {
            for (head, weights) in row.chunks_exact_mut(size).zip(weights.chunks_exact(size)) {
                let scale = norm_scale(head, epsilon);
                for (value, weight) in head.iter_mut().zip(weights) {
                    *value = *value * scale * weight;
                }
            }
        },
    );
}

pub fn adjust(cpu: &Cpu, rows: &mut Rows, Adjustment { added, bias, factor, cap }: Adjustment<Cpu>) {
    each_row(
        cpu,
        rows,
        #[inline(always)]
        |index, row| {
            if let Some(added) = added {
                lanes::add(row, added.row(index));
            }
            if let Some(bias) = bias {
                lanes::add(row, bias);
            }
            match cap {
                Some(cap) => row.iter_mut().for_each(
                    #[inline(always)]
                    |value| *value = cap * lanes::tanh(*value * (factor / cap)),
                ),
                None => row.iter_mut().for_each(
                    #[inline(always)]
                    |value| *value *= factor,
                ),
            }
        },
    );
}

/// Rotates the queries in place, and the keys if the rows have any.
pub fn rotate(cpu: &Cpu, qkv: &mut Rows, rotation: &Rows, heads: Heads) {
    let pairs = heads.size / 2;
    each_row(
        cpu,
        qkv,
        #[inline(always)]
        |index, row| {
            let (cosines, sines) = rotation.row(index).split_at(pairs);
            for head in row.chunks_exact_mut(heads.size).take(heads.query + heads.key) {
                let (firsts, seconds) = head.split_at_mut(pairs);
                for ((first, second), (cos, sin)) in
                    firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines))
                {
                    (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
                }
            }
        },
    );
}

pub fn gated_activation(cpu: &Cpu, gates: &Rows, ups: Option<&Rows>, activation: Activation) -> Rows {
    match activation {
        Activation::Silu => gate(
            cpu,
            gates,
            ups,
            #[inline(always)]
            |gate, up| gate / (1.0 + lanes::exp(-gate)) * up,
        ),
        Activation::Gelu => gate(
            cpu,
            gates,
            ups,
            #[inline(always)]
            |gate, up| gate / (1.0 + lanes::exp(-GELU.0 * (gate + GELU.1 * gate * gate * gate))) * up,
        ),
        Activation::Clamped { slope, limit } => gate(
            cpu,
            gates,
            ups,
            #[inline(always)]
            |gate, up| {
                let gate = if gate > limit { limit } else { gate };
                gate / (1.0 + lanes::exp(-slope * gate)) * (up.clamp(-limit, limit) + 1.0)
            },
        ),
    }
}

fn gate(cpu: &Cpu, gates: &Rows, ups: Option<&Rows>, activate: impl Fn(f32, f32) -> f32 + Sync) -> Rows {
    let mut activated = Rows::new(gates.count(), ups.map_or(gates.width() / 2, Rows::width));
    each_row(
        cpu,
        &mut activated,
        #[inline(always)]
        |index, activated| {
            let (gates, rest) = gates.row(index).split_at(activated.len());
            for ((activated, &gate), &up) in
                activated.iter_mut().zip(gates).zip(ups.map_or(rest, |ups| ups.row(index)))
            {
                *activated = activate(gate, up);
            }
        },
    );
    activated
}
