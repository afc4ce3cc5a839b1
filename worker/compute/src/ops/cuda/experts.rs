//! Routed experts: kernels that need nothing of the host for decode steps, and cuBLAS for long prompts.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{
    Argument::{Int, Null, Read, Write},
    Cuda, Device, MOST_DECODES, dimensions,
    kernels::{ROW_THREADS, WARP, WIDE},
};
use crate::ops::{Adjustment, Ops, Routing, reference::TensorBank};

/// See `experts.cu` for the terms.
pub struct Routes {
    chosen: usize,
    weights: Tensor,
    starts: Tensor,
    row_of_choice: Tensor,
    pub(super) token_of_row: Tensor,
    expert_of_row: Tensor,
    /// A copy of `starts`, in a step so large that waiting for it costs less than the tensor cores save.
    known_starts: Option<Vec<i32>>,
}

impl<D: Device> Cuda<D> {
    pub(super) fn choose_experts(&self, logits: &Tensor, routing: Routing<Tensor>) -> Routes {
        let ((tokens, count), chosen) = (dimensions(logits), routing.chosen);
        let vector = |length: usize, kind| self.device.empty(&[length as i64], kind);
        let [experts, row_of_choice, token_of_row, expert_of_row] =
            [(); 4].map(|()| vector(tokens * chosen, Kind::Int));
        let (weights, starts) = (vector(tokens * chosen, Kind::Float), vector(count + 1, Kind::Int));
        let arguments = [
            Write(&experts),
            Write(&weights),
            Read(logits),
            routing.scales.map_or(Null, Read),
            Int(count),
            Int(chosen),
            Int(routing.renormalizes.into()),
        ];
        self.launch_rows("route", tokens, ROW_THREADS, &arguments);
        let arguments = [
            Write(&starts),
            Write(&row_of_choice),
            Write(&token_of_row),
            Write(&expert_of_row),
            Read(&experts),
            Int(tokens * chosen),
            Int(chosen),
        ];
        self.launch_rows("sort_choices", count, ROW_THREADS, &arguments);
        let mut known_starts = None;
        if tokens > MOST_DECODES {
            let known: Result<_> = self.device.download(&starts).and_then(|wait| wait());
            self.note(known.map(|known| known_starts = Some(known)));
        }
        Routes { chosen, weights, starts, row_of_choice, token_of_row, expert_of_row, known_starts }
    }

    pub(super) fn multiply_experts(&self, input: &Tensor, bank: &TensorBank, routes: &Routes) -> Tensor {
        let ((rows, inputs), outputs) = (dimensions(input), bank.weights.size()[1] as usize);
        let output = self.empty_rows(rows, outputs);
        if let Some(starts) = &routes.known_starts {
            for (span, expert) in starts.windows(2).zip(0..).filter(|(span, _)| span[0] < span[1]) {
                let own = |rows: &Tensor| rows.slice(0, i64::from(span[0]), i64::from(span[1]), 1);
                own(&output).copy_(&self.multiply_expert(&own(input), bank, expert));
            }
            return output;
        }
        let [weights, blocks, scales] = match &bank.scales {
            Some(scales) => [Null, Read(&bank.weights), Read(scales)],
            None => [Read(&bank.weights), Null, Null],
        };
        let arguments = [
            Write(&output),
            Read(input),
            weights,
            blocks,
            scales,
            bank.biases.as_ref().map_or(Null, Read),
            Read(&routes.starts),
            Read(&routes.expert_of_row),
            Int(inputs),
            Int(outputs),
        ];
        self.launch_rows("expert_linear", rows, outputs * WARP, &arguments);
        output
    }

    fn multiply_expert(&self, input: &Tensor, bank: &TensorBank, expert: i64) -> Tensor {
        let mut weights = bank.weights.get(expert);
        if let Some(scales) = &bank.scales {
            let (outputs, inputs) = (weights.size()[0] as usize, dimensions(input).1);
            let unpacked = self.empty_rows(outputs, inputs);
            let arguments = [Write(&unpacked), Read(&weights), Read(&scales.get(expert)), Int(inputs)];
            self.launch_rows("unpack_mxfp4", outputs, inputs / WIDE, &arguments);
            weights = unpacked;
        }
        let mut product = self.linear(input, &weights);
        if let Some(biases) = &bank.biases {
            self.adjust(
                &mut product,
                Adjustment { bias: Some(&biases.get(expert)), ..Adjustment::times(1.0) },
            );
        }
        product
    }

    pub(super) fn combine_experts(&self, results: &Tensor, routes: &Routes) -> Tensor {
        let (rows, width) = dimensions(results);
        let output = self.empty_rows(rows / routes.chosen, width);
        let arguments = [
            Write(&output),
            Read(results),
            Read(&routes.row_of_choice),
            Read(&routes.weights),
            Int(routes.chosen),
            Int(width),
        ];
        self.launch_rows("combine_experts", rows / routes.chosen, width, &arguments);
        output
    }
}
