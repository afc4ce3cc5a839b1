//! The parts of one layer. Tensors are named from the layer's own prefix on.

/// So many MXFP4 weights share a scale. Each is four bits, and the scale is a power of two in one byte.
pub const MXFP4_GROUP: usize = 32;

/// Attention and then the sum of the branches, each of which reads the residual stream and adds to it.
#[derive(Clone, Debug)]
pub struct Layer {
    pub attention: Attention,
    pub attention_output_norm: Option<&'static str>,
    pub branches: Vec<Branch>,
    pub branches_output_norm: Option<&'static str>,
    /// A tensor of one number, by which the stream is multiplied at the layer's end.
    pub scale: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub struct Attention {
    pub heads: Heads,
    /// An index into the model's rotaries.
    pub rotary: usize,
    /// What scores are multiplied by before the softmax.
    pub scale: f32,
    pub is_windowed: bool,
    pub has_input_bias: bool,
    pub has_output_bias: bool,
    /// Whether each query and key head goes through an RMS norm.
    pub norms_heads: bool,
    /// Whether each value head does too, through one without weights.
    pub norms_values: bool,
    /// Whether the keys' projection also makes the values.
    pub keys_are_values: bool,
    /// A sink is a learned score for each head, which takes its share of the softmax and has no value.
    pub has_sinks: bool,
    /// The earlier layer whose keys and values this one reads, having none of its own.
    pub borrows_from: Option<usize>,
}

/// The attention heads of one layer. A row of the fused projection holds its queries, keys and values,
/// in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    /// Key heads, and as many value heads.
    pub key: usize,
    pub size: usize,
}

#[derive(Clone, Debug)]
pub struct Branch {
    pub input_norm: &'static str,
    pub feed: Feed,
    pub output_norm: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub enum Feed {
    Dense { width: usize, has_bias: bool },
    Experts(Experts),
}

#[derive(Clone, Debug)]
pub struct Experts {
    pub name: &'static str,
    pub storage: Storage,
    pub count: usize,
    /// How many each token goes to.
    pub chosen: usize,
    pub width: usize,
    pub has_bias: bool,
    pub router: Router,
}

/// How a checkpoint holds the experts' matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// [outputs, inputs]: a tensor for each expert and projection, or all experts stacked with gate before up.
    ByOutput,
    /// [experts, inputs, outputs], where gate and up alternate.
    ByInput,
    /// [experts, outputs, groups] of blocks and of scales, where gate and up alternate.
    Mxfp4,
}

#[derive(Clone, Debug)]
pub struct Router {
    pub name: &'static str,
    /// Whether the softmax is over the chosen experts alone.
    pub renormalizes: bool,
    /// The weights of a norm of the router's own, which also divides by the root of the width.
    pub input_scale: Option<&'static str>,
    /// A factor on each expert's result.
    pub expert_scales: Option<&'static str>,
}

/// A feed-forward block's `gate x sigmoid(slope x gate) x up`, in its variants.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// GELU in its tanh form.
    Gelu,
    /// Gate and up are cut off at the limit, and one is added to up.
    Clamped {
        slope: f32,
        limit: f32,
    },
}

impl Heads {
    /// How many query heads share a key head.
    pub fn group_size(self) -> usize {
        self.query / self.key
    }

    pub fn query_width(self) -> usize {
        self.query * self.size
    }

    pub fn key_width(self) -> usize {
        self.key * self.size
    }

    pub fn qkv_width(self) -> usize {
        self.query_width() + 2 * self.key_width()
    }
}

impl Attention {
    /// With no norms, biases or window.
    pub(super) fn plain(heads: Heads) -> Self {
        Self {
            heads,
            rotary: 0,
            scale: (heads.size as f32).powf(-0.5),
            is_windowed: false,
            has_input_bias: false,
            has_output_bias: false,
            norms_heads: false,
            norms_values: false,
            keys_are_values: false,
            has_sinks: false,
            borrows_from: None,
        }
    }
}

impl Feed {
    /// The width is split among ranks in multiples of the second number.
    pub fn width_and_unit(&self) -> (usize, usize) {
        match self {
            Self::Dense { width, .. } => (*width, 1),
            Self::Experts(Experts { width, storage: Storage::Mxfp4, .. }) => (*width, MXFP4_GROUP),
            Self::Experts(experts) => (experts.width, 1),
        }
    }
}
