//! The text model's part of `config.json`, and the fields that all families spell alike.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Activation, Architecture, Dtype, Heads, Layer};

/// Of a multimodal checkpoint's outer fields, these hold for its text model too, whatever that says.
const INHERITED: [&str; 4] = ["dtype", "torch_dtype", "tie_word_embeddings", "quantization_config"];

pub struct Config(Map<String, Value>);

impl Config {
    /// `defaults` are what `transformers` takes for absent fields.
    pub fn new(file: &Value, defaults: Value) -> Self {
        let inherited = INHERITED.iter().filter_map(|&name| {
            Some((name.into(), file.get(name).filter(|value| !value.is_null())?.clone()))
        });
        let own = text_part(file).as_object().into_iter().flatten();
        let mut fields = defaults.as_object().cloned().unwrap_or_default();
        fields.extend(own.map(|(name, value)| (name.clone(), value.clone())).chain(inherited));
        Self(fields)
    }

    /// The same, with some fields replaced.
    pub fn with(&self, changes: &Value) -> Self {
        Self::new(changes, self.0.clone().into())
    }

    /// None if the field is absent or null.
    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let value = self.0.get(name).unwrap_or(&Value::Null);
        serde_path_to_error::deserialize(value).with_context(|| format!("cannot understand {name}"))
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.optional(name)?.with_context(|| format!("it has no {name}"))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.optional(name)?.unwrap_or(false))
    }

    pub fn size(&self, name: &str, limit: usize) -> Result<usize> {
        within(name, self.get(name)?, limit)
    }

    /// The width of a feed-forward block.
    pub fn width(&self, name: &str) -> Result<usize> {
        self.size(name, 1 << 20)
    }

    /// Refuses a field that would change the result, unless it is absent, null or one of `supported`.
    pub fn only(&self, name: &str, supported: &[Value]) -> Result<()> {
        match self.0.get(name).filter(|value| !value.is_null() && !supported.contains(value)) {
            Some(value) => {
                let others: String = supported.iter().map(|value| format!(" or {value}")).collect();
                bail!("{name} is {value:.100}, and Weft supports null{others}")
            }
            None => Ok(()),
        }
    }

    pub fn layer_count(&self) -> Result<usize> {
        self.size("num_hidden_layers", 1 << 10)
    }

    pub fn heads(&self) -> Result<Heads> {
        let query = self.size("num_attention_heads", 1 << 10)?;
        let key =
            within("num_key_value_heads", self.optional("num_key_value_heads")?.unwrap_or(query), query)?;
        let size = self.optional("head_dim")?.unwrap_or(self.get::<usize>("hidden_size")? / query);
        within("head_dim", size, 1 << 9)?;
        ensure!(query.is_multiple_of(key), "{query} heads cannot form {key} equal groups");
        ensure!(size.is_multiple_of(2), "head_dim is {size}, and rotary embeddings need pairs");
        Ok(Heads { query, key, size })
    }

    /// How many experts there are, and how many each token goes to.
    pub fn experts(&self, count: &str, chosen: &str) -> Result<(usize, usize)> {
        let count = self.size(count, 1 << 10)?;
        Ok((count, self.size(chosen, count)?))
    }

    /// For each layer, whether it is windowed: by `layer_types`, or else by the family's own rule.
    pub fn windowed_layers(&self, rule: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let count = self.layer_count()?;
        let Some(types) = self.optional::<Vec<String>>("layer_types")? else {
            return Ok((0..count).map(rule).collect());
        };
        ensure!(types.len() == count, "layer_types has {} entries for {count} layers", types.len());
        let is_windowed = |kind: &String| match kind.as_str() {
            "sliding_attention" => Ok(true),
            "full_attention" => Ok(false),
            _ => bail!("layer_types has {kind}, and Weft supports full_attention and sliding_attention"),
        };
        types.iter().map(is_windowed).collect()
    }

    pub fn activation(&self, name: &str) -> Result<Activation> {
        match self.get::<String>(name)?.as_str() {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::Gelu),
            other => bail!("{name} is {other}, and Weft supports silu and gelu_pytorch_tanh"),
        }
    }

    /// A model of these layers, with none of the features that only some families have.
    pub fn model(
        &self,
        layers: Vec<Layer>,
        rotaries: Vec<Vec<f32>>,
        activation: Activation,
    ) -> Result<Architecture> {
        self.only("is_causal", &[true.into()])?;
        let has_window = layers.iter().any(|layer| layer.attention.is_windowed);
        let dtype = self.optional::<String>("dtype")?.or(self.optional("torch_dtype")?);
        Ok(Architecture {
            vocab_size: self.size("vocab_size", 1 << 22)?,
            hidden_size: self.size("hidden_size", 1 << 17)?,
            max_positions: self
                .size("max_position_embeddings", MOST_POSITIONS)?
                .max(self.stretched_positions()?),
            layers,
            rotaries,
            window: has_window.then(|| self.size("sliding_window", MOST_POSITIONS)).transpose()?,
            activation,
            norm_epsilon: self.optional("rms_norm_eps")?.unwrap_or(1e-6),
            norm_offset: 0.0,
            embedding_scale: 1.0,
            layer_embedding_size: None,
            tied_embeddings: self.flag("tie_word_embeddings")?,
            logit_cap: None,
            dtype: match dtype.as_deref() {
                Some("bfloat16") => Dtype::Bf16,
                Some("float16") => Dtype::F16,
                _ => Dtype::F32,
            },
        })
    }
}

/// Positions beyond this are not exact in f32.
pub const MOST_POSITIONS: usize = 1 << 24;

/// A multimodal checkpoint describes its text model in a field of its own.
pub fn text_part(file: &Value) -> &Value {
    file.get("text_config").filter(|part| part.is_object()).unwrap_or(file)
}

fn within(name: &str, size: usize, limit: usize) -> Result<usize> {
    ensure!((1..=limit).contains(&size), "{name} is {size}, and must be 1 to {limit}");
    Ok(size)
}
