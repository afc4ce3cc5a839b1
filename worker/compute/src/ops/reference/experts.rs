//! Routed experts in plain libtorch calls.

use tch::{Kind, Tensor};

use super::Reference;
use crate::ops::{Expert, MXFP4_DOUBLED, Ops, Routing};

/// The tensors of [`Expert`], each with the experts as a first dimension.
pub struct TensorBank {
    pub weights: Tensor,
    pub scales: Option<Tensor>,
    pub biases: Option<Tensor>,
}

/// Dispatched rows are in the order of their tokens. Both tensors are [tokens, chosen].
pub struct Routes {
    experts: Tensor,
    weights: Tensor,
}

impl TensorBank {
    pub(super) fn new(ops: &Reference, experts: &[Expert]) -> Self {
        let stacked = |part: fn(&Expert) -> Option<&Tensor>, kind| {
            let parts = experts.iter().map(|expert| part(expert).map(|part| ops.copied(part, kind)));
            parts.collect::<Option<Vec<_>>>().map(|parts| Tensor::stack(&parts, 0))
        };
        let scales = stacked(|expert| expert.scales.as_ref(), Kind::Uint8);
        let kind = if scales.is_some() { Kind::Uint8 } else { crate::kind(ops.dtype) };
        Self {
            weights: stacked(|expert| Some(&expert.weights), kind).expect("every expert has weights"),
            scales,
            biases: stacked(|expert| expert.bias.as_ref(), Kind::Float),
        }
    }

    fn matrix(&self, expert: i64, kind: Kind) -> Tensor {
        let weights = self.weights.get(expert);
        let Some(scales) = &self.scales else { return weights };
        let bytes = weights.to_kind(Kind::Int64);
        let codes = Tensor::stack(&[bytes.remainder(16), bytes.floor_divide_scalar(16)], 3).flatten(2, 3);
        let doubled = Tensor::from_slice(&MXFP4_DOUBLED).to(codes.device()).take(&codes);
        let halved_scales = (scales.get(expert).to_kind(Kind::Float) - 128.0).exp2().unsqueeze(2);
        (doubled * halved_scales).flatten(1, 2).to_kind(kind)
    }
}

impl Routes {
    pub(super) fn new(logits: &Tensor, routing: Routing<Tensor>) -> Self {
        let (sorted, experts) = logits.to_kind(Kind::Float).sort_stable(true, 1, true);
        let best = |all: &Tensor| all.narrow(1, 0, routing.chosen as i64);
        let weights = if routing.renormalizes {
            best(&sorted).softmax(1, None)
        } else {
            best(&sorted.softmax(1, None))
        };
        let experts = best(&experts).contiguous();
        Self {
            weights: routing.scales.map(|scales| &weights * scales.take(&experts)).unwrap_or(weights),
            experts,
        }
    }

    pub(super) fn dispatch(&self, rows: &Tensor) -> Tensor {
        rows.repeat_interleave_self_int(self.experts.size()[1], 0, None)
    }

    pub(super) fn multiply(&self, ops: &Reference, input: &Tensor, bank: &TensorBank) -> Tensor {
        let mut output =
            input.new_empty([input.size()[0], bank.weights.size()[1]], (input.kind(), input.device()));
        for expert in 0..bank.weights.size()[0] {
            let rows = self.experts.view([-1]).eq(expert).nonzero().view([-1]);
            if rows.numel() > 0 {
                let mut product =
                    ops.linear(&input.index_select(0, &rows), &bank.matrix(expert, input.kind()));
                bank.biases.iter().for_each(|biases| product += biases.get(expert));
                let _ = output.index_copy_(0, &rows, &product);
            }
        }
        output
    }

    pub(super) fn combine(&self, rows: &Tensor) -> Tensor {
        let (tokens, chosen) = (self.experts.size()[0], self.experts.size()[1]);
        (rows.view([tokens, chosen, -1]) * self.weights.unsqueeze(2))
            .sum_dim_intlist(1, false, None)
            .to_kind(rows.kind())
    }
}
