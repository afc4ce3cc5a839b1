//! What operations take besides rows.

use tch::Tensor;

use super::Ops;

/// Each value becomes `(value + added + bias) x factor`, and is then squeezed by a tanh to within `cap`.
pub struct Adjustment<'a, O: Ops + ?Sized> {
    pub added: Option<&'a O::Rows>,
    pub bias: Option<&'a O::Vector>,
    pub factor: f32,
    pub cap: Option<f32>,
}

/// How attention turns products of queries and keys into weights.
pub struct Scoring<'a, Vector> {
    pub scale: f32,
    /// For each query head, a score that joins the softmax and has no value.
    pub sinks: Option<&'a Vector>,
}

/// Each token goes to the experts with the best logits, the lower index first on a tie. Their weights are
/// the softmax of the logits.
pub struct Routing<'a, Vector> {
    pub chosen: usize,
    /// Whether the softmax is over the chosen experts alone.
    pub renormalizes: bool,
    /// A further factor for each expert.
    pub scales: Option<&'a Vector>,
}

/// One projection of one expert.
pub struct Expert {
    /// [outputs, inputs]. With `scales` it is MXFP4: [outputs, groups, 16] bytes, the low half of each first.
    pub weights: Tensor,
    /// [outputs, groups] of powers of two, as bytes that are 127 for 1.
    pub scales: Option<Tensor>,
    pub bias: Option<Tensor>,
}

/// Twice the numbers that MXFP4's four bits stand for.
pub const MXFP4_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Twice the factor in GELU's tanh form, `sqrt(2 / pi)`, which makes the tanh a sigmoid; and that of its cube.
pub const GELU: (f32, f32) = (1.595_769_2, 0.044_715);

impl<O: Ops> Adjustment<'_, O> {
    pub fn times(factor: f32) -> Self {
        Self { added: None, bias: None, factor, cap: None }
    }
}

impl Expert {
    pub fn plain(weights: Tensor) -> Self {
        Self { weights, scales: None, bias: None }
    }
}
