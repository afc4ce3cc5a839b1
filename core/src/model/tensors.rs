//! Where a checkpoint's tensors are, from the headers of its safetensors files.

use std::{
    collections::HashMap,
    fs::File,
    io::Read,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use safetensors::{Dtype, tensor::Metadata};

use super::architecture::Architecture;

pub const EMBEDDINGS: &str = "model.embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: u64 = size_of::<u64>() as u64;

pub struct StoredTensor {
    /// An index into the paths that were read.
    pub file: usize,
    /// Its place in that file. The length is what the dtype and the shape need.
    pub bytes: Range<usize>,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

/// A checkpoint's tensors, under the names that they have in a text-only causal language model.
pub struct Tensors(HashMap<String, StoredTensor>);

impl Tensors {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut tensors = HashMap::new();
        for (file, path) in paths.iter().enumerate() {
            let (start, header) =
                read_header(path).with_context(|| format!("cannot read {}", path.display()))?;
            for (name, info) in header.tensors() {
                let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
                let tensor = StoredTensor { file, bytes, dtype: info.dtype, shape: info.shape.clone() };
                tensors.insert(canonical_name(&name), tensor);
            }
        }
        Ok(Self(tensors))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn get(&self, name: &str, shape: &[usize]) -> Result<&StoredTensor> {
        let tensor = self.0.get(name).with_context(|| format!("the weights have no tensor {name}"))?;
        ensure!(
            tensor.shape == shape,
            "tensor {name} has shape {:?}, but config.json implies {shape:?}",
            tensor.shape
        );
        Ok(tensor)
    }

    pub fn iter(&self) -> impl Iterator<Item = &StoredTensor> {
        self.0.values()
    }

    /// The name under which the embeddings are stored. Of two tied tensors, a file may keep either.
    pub fn embeddings_name(&self, model: &Architecture) -> &'static str {
        if model.tied_embeddings && !self.has(EMBEDDINGS) && self.has(HEAD) { HEAD } else { EMBEDDINGS }
    }

    /// Checks the tensors that every family has. Only a worker, as it loads them, knows all the others.
    pub fn check_outline(&self, model: &Architecture) -> Result<()> {
        let table = [model.vocab_size, model.hidden_size];
        self.get(self.embeddings_name(model), &table)?;
        if !model.tied_embeddings {
            self.get(HEAD, &table)?;
        }
        for (index, layer) in model.layers.iter().enumerate() {
            let queries = [layer.attention.heads.query_width(), model.hidden_size];
            self.get(&format!("model.layers.{index}.self_attn.q_proj.weight"), &queries)?;
        }
        Ok(())
    }
}

/// A multimodal checkpoint has its text model one level down, and a base model's tensors lack `model.`.
fn canonical_name(stored: &str) -> String {
    let name = stored.replacen("language_model.", "", 1);
    if name.starts_with("model.") || name.starts_with("lm_head.") { name } else { format!("model.{name}") }
}

/// Returns where the data begins, and the header, which `safetensors` has checked for gaps and overlaps.
fn read_header(path: &Path) -> Result<(usize, Metadata)> {
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    let damaged = || {
        format!(
            "it is truncated or damaged: its {size} bytes are not what its header says; download it again"
        )
    };
    let mut length = [0; LENGTH_BYTES as usize];
    file.read_exact(&mut length).ok().with_context(damaged)?;
    if &length == b"version " {
        bail!("it is a Git LFS pointer; run git lfs pull");
    }
    let length = u64::from_le_bytes(length);
    ensure!(length <= MAX_HEADER_BYTES, "it is not a safetensors file");
    let mut json = vec![0; length as usize];
    file.read_exact(&mut json).ok().with_context(damaged)?;
    let header: Metadata = serde_json::from_slice(&json).context("it is not a safetensors file")?;
    let start = LENGTH_BYTES + length;
    ensure!(size.checked_sub(start) == Some(header.data_len() as u64), damaged());
    Ok((start as usize, header))
}
