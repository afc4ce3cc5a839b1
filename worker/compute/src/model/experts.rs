//! Routed experts. Every rank holds a share of each expert's width, so all have the same work whatever is chosen.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};
use weft_core::model::architecture::{self, Activation, MXFP4_GROUP, Storage};

use super::{
    loader::{Linear, Loader, Norm, Outputs},
    weights::cut,
};
use crate::ops::{Expert, Ops, Routing};

pub struct Experts<O: Ops> {
    router_norm: Option<Norm<O>>,
    router: Linear<O>,
    chosen: usize,
    renormalizes: bool,
    scales: Option<O::Vector>,
    gate_up: O::Bank,
    down: O::Bank,
}

impl<O: Ops> Experts<O> {
    pub fn load(load: &Loader<O>, described: &architecture::Experts, share: Range<usize>) -> Result<Self> {
        let (ops, hidden, &architecture::Experts { count, ref router, .. }) =
            (&load.rank.ops, load.model.hidden_size, described);
        let input_scale = router.input_scale.map(|name| load.tensor(name, &[hidden])).transpose()?;
        let scales = router.expert_scales.map(|name| load.tensor(name, &[count])).transpose()?;
        let stored = Stored { load: load.within(described.name), described, share };
        let bank = |expert: &dyn Fn(usize) -> Result<Expert>| {
            anyhow::Ok(ops.bank(&(0..count).map(expert).collect::<Result<Vec<_>>>()?))
        };
        Ok(Self {
            router_norm: input_scale
                .map(|scale| load.norm_of(&(scale.to_kind(Kind::Float) / (hidden as f64).sqrt()))),
            router: load.by_outputs(
                &[Outputs { name: router.name, width: count, share: 0..count }],
                described.has_bias,
            )?,
            chosen: described.chosen,
            renormalizes: router.renormalizes,
            scales: scales.map(|scales| ops.vector(&scales)),
            gate_up: bank(&|expert| stored.gate_up(expert))?,
            down: bank(&|expert| stored.down(expert))?,
        })
    }

    /// This rank's part of the result. `input` is the normed `stream`.
    pub fn forward(&self, ops: &O, stream: &mut O::Rows, input: &O::Rows, activation: Activation) -> O::Rows {
        let own_input = self.router_norm.as_ref().map(|norm| norm.forward(ops, stream, None));
        let logits = self.router.forward(ops, own_input.as_ref().unwrap_or(input));
        let routing =
            Routing { chosen: self.chosen, renormalizes: self.renormalizes, scales: self.scales.as_ref() };
        let routes = ops.route(&logits, routing);
        let gate_up = ops.expert_linear(&ops.dispatch(input, &routes), &self.gate_up, &routes);
        let activated = ops.gated_activation(&gate_up, None, activation);
        ops.combine(&ops.expert_linear(&activated, &self.down, &routes), &routes)
    }
}

/// Reads experts in the layout that a checkpoint has.
struct Stored<'a, O> {
    load: Loader<'a, O>,
    described: &'a architecture::Experts,
    share: Range<usize>,
}

impl<O: Ops> Stored<'_, O> {
    fn gate_up(&self, expert: usize) -> Result<Expert> {
        let (width, hidden) = (self.described.width, self.load.model.hidden_size);
        let join =
            |gate: &Tensor, up: &Tensor| Tensor::cat(&[gate, up].map(|part| cut(part, 0, &self.share)), 0);
        if self.is_separate() {
            let part = |name| self.load.tensor(&format!("{expert}.{name}.weight"), &[width, hidden]);
            return Ok(Expert::plain(join(&part("gate_proj")?, &part("up_proj")?)));
        }
        let gates_first = |both: Tensor| match self.described.storage {
            Storage::ByOutput => join(&both, &cut(&both, 0, &(width..2 * width))),
            Storage::ByInput | Storage::Mxfp4 => join(&both.slice(0, 0, None, 2), &both.slice(0, 1, None, 2)),
        };
        let Expert { weights, scales, bias } = self.stacked("gate_up_proj", expert, [2 * width, hidden])?;
        Ok(Expert {
            weights: gates_first(weights),
            scales: scales.map(gates_first),
            bias: bias.map(gates_first),
        })
    }

    fn down(&self, expert: usize) -> Result<Expert> {
        let shape = [self.load.model.hidden_size, self.described.width];
        let Expert { weights, scales, bias } = if self.is_separate() {
            Expert::plain(self.load.tensor(&format!("{expert}.down_proj.weight"), &shape)?)
        } else {
            self.stacked("down_proj", expert, shape)?
        };
        let unit = if scales.is_some() { MXFP4_GROUP } else { 1 };
        let columns = self.share.start / unit..self.share.end / unit;
        Ok(Expert {
            weights: cut(&weights, 1, &columns),
            scales: scales.map(|scales| cut(&scales, 1, &columns)),
            bias: bias.filter(|_| self.load.adds_bias(true)),
        })
    }

    fn is_separate(&self) -> bool {
        self.described.storage == Storage::ByOutput && !self.load.has("gate_up_proj")
    }

    /// One expert's part of the tensors that hold them all, by output.
    fn stacked(&self, name: &str, expert: usize, [outputs, inputs]: [usize; 2]) -> Result<Expert> {
        let (load, count, groups) = (&self.load, self.described.count, inputs / MXFP4_GROUP);
        let own = |all: Tensor| all.get(expert as i64);
        let (weights, scales) = match self.described.storage {
            Storage::ByOutput => (load.tensor(name, &[count, outputs, inputs])?, None),
            Storage::ByInput => (load.tensor(name, &[count, inputs, outputs])?.transpose(1, 2), None),
            Storage::Mxfp4 => {
                let [blocks, scales] =
                    load.checkpoint.mxfp4(&format!("{}{name}", load.prefix), [count, outputs, groups])?;
                (blocks, Some(scales))
            }
        };
        let bias = self
            .described
            .has_bias
            .then(|| load.tensor(&format!("{name}_bias"), &[count, outputs]))
            .transpose()?;
        Ok(Expert { weights: own(weights), scales: scales.map(own), bias: bias.map(own) })
    }
}
