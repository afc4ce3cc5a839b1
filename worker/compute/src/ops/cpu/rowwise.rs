//! The operations that treat each token by itself.

use super::{Cpu, lanes, pool::Disjoint, rows::Rows};
use crate::ops::Heads;

pub fn add_norm(cpu: &Cpu, residual: &mut Rows, delta: Option<&Rows>, weight: &[f32], epsilon: f32) -> Rows {
    let (instructions, width, stride) = (cpu.instructions, residual.width(), residual.stride());
    let mut normed = Rows::new(residual.count(), width);
    let streams = Disjoint::new(residual.values_mut());
    normed.fill(&cpu.pool, |index, normed| {
        // SAFETY: `fill` gives each index to one task.
        let stream = unsafe { streams.part(index * stride, width) };
        instructions.run(
            #[inline(always)]
            || {
                if let Some(delta) = delta {
                    stream.iter_mut().zip(delta.row(index)).for_each(|(value, delta)| *value += delta);
                }
                let mean_square = lanes::sum_by(
                    stream,
                    #[inline(always)]
                    |value| value * value,
                ) / width as f32;
                let scale = 1.0 / (mean_square + epsilon).sqrt();
                for ((normed, value), weight) in normed.iter_mut().zip(&*stream).zip(weight) {
                    *normed = value * scale * weight;
                }
            },
        );
    });
    normed
}

/// Rotates the queries and keys in place.
pub fn rotate(cpu: &Cpu, qkv: &mut Rows, rotation: &Rows, heads: Heads) {
    let (instructions, pairs) = (cpu.instructions, heads.size / 2);
    qkv.fill(&cpu.pool, |index, row| {
        instructions.run(
            #[inline(always)]
            || {
                let (cosines, sines) = rotation.row(index).split_at(pairs);
                for head in row[..heads.query_width() + heads.key_width()].chunks_exact_mut(heads.size) {
                    let (firsts, seconds) = head.split_at_mut(pairs);
                    for ((first, second), (cos, sin)) in
                        firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines))
                    {
                        (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
                    }
                }
            },
        );
    });
}

pub fn gated_activation(cpu: &Cpu, gate_up: &Rows) -> Rows {
    let instructions = cpu.instructions;
    let mut activated = Rows::new(gate_up.count(), gate_up.width() / 2);
    activated.fill(&cpu.pool, |index, activated| {
        instructions.run(
            #[inline(always)]
            || {
                let (gates, ups) = gate_up.row(index).split_at(activated.len());
                for ((activated, &gate), up) in activated.iter_mut().zip(gates).zip(ups) {
                    *activated = gate / (1.0 + lanes::exp(-gate)) * up;
                }
            },
        );
    });
    activated
}
