//! Routed experts. Rows are dispatched in the order of their experts, so that each expert's weights are read once.

use std::ops::Range;

use super::{
    Cpu, lanes,
    matrix::{self, Matrix},
    rows::Rows,
};
use crate::ops::{Expert, Ops, Routing};

pub struct Bank {
    matrices: Vec<Matrix>,
    biases: Option<Vec<Vec<f32>>>,
}

pub struct Routes {
    chosen: usize,
    /// For each dispatched row, its expert, and its index among the tokens' choices.
    rows: Vec<(usize, usize)>,
    /// For each choice of each token, its dispatched row and its weight.
    choices: Vec<(usize, f32)>,
}

impl Bank {
    pub fn pack(cpu: &Cpu, experts: &[Expert]) -> Self {
        let matrix = |Expert { weights, scales, .. }: &Expert| match scales {
            Some(scales) => Matrix::pack_mxfp4(cpu, weights, scales),
            None => Matrix::pack(cpu, weights),
        };
        Self {
            matrices: experts.iter().map(matrix).collect(),
            biases: experts.iter().map(|expert| expert.bias.as_ref().map(|bias| cpu.vector(bias))).collect(),
        }
    }

    pub fn apply(&self, cpu: &Cpu, input: &Rows, routes: &Routes) -> Rows {
        let mut end = 0;
        let spans = routes.rows.chunk_by(|a, b| a.0 == b.0).map(|rows| -> (_, Range<usize>) {
            end += rows.len();
            (&self.matrices[rows[0].0], end - rows.len()..end)
        });
        let mut output = matrix::apply(cpu, input, spans);
        if let Some(biases) = &self.biases {
            output.fill(&cpu.pool, |index, row| lanes::add(row, &biases[routes.rows[index].0]));
        }
        output
    }
}

impl Routes {
    pub fn new(logits: &Rows, routing: Routing<Vec<f32>>) -> Self {
        let (mut rows, mut choices, mut experts) =
            (Vec::new(), Vec::new(), Vec::from_iter(0..logits.width()));
        for logits in (0..logits.count()).map(|token| logits.row(token)) {
            // Adding 0 makes the two zeros one.
            let better =
                |&a: &usize, &b: &usize| (logits[b] + 0.0).total_cmp(&(logits[a] + 0.0)).then(a.cmp(&b));
            experts.select_nth_unstable_by(routing.chosen - 1, better);
            let best = &mut experts[..routing.chosen];
            best.sort_unstable_by(better);
            let peak = logits[best[0]];
            let odds = |expert: usize| (logits[expert] - peak).exp();
            let total: f32 = if routing.renormalizes {
                best.iter().copied().map(odds).sum()
            } else {
                (0..logits.len()).map(odds).sum()
            };
            for &mut expert in best {
                rows.push((expert, choices.len()));
                choices.push((0, odds(expert) / total * routing.scales.map_or(1.0, |scales| scales[expert])));
            }
        }
        rows.sort_unstable();
        rows.iter().enumerate().for_each(|(row, &(_, choice))| choices[choice].0 = row);
        Self { chosen: routing.chosen, rows, choices }
    }

    pub fn dispatch(&self, cpu: &Cpu, input: &Rows) -> Rows {
        let mut dispatched = Rows::new(self.rows.len(), input.width());
        dispatched
            .fill(&cpu.pool, |index, row| row.copy_from_slice(input.row(self.rows[index].1 / self.chosen)));
        dispatched
    }

    /// A token's experts are added best first, wherever the batch has put their rows.
    pub fn combine(&self, cpu: &Cpu, results: &Rows) -> Rows {
        let mut combined = Rows::new(self.choices.len() / self.chosen, results.width());
        combined.fill(&cpu.pool, |token, sums| {
            sums.fill(0.0);
            for &(row, weight) in &self.choices[token * self.chosen..][..self.chosen] {
                sums.iter_mut().zip(results.row(row)).for_each(|(sum, value)| *sum += weight * value);
            }
        });
        combined
    }
}
