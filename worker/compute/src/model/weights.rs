//! Reading slices of a checkpoint's tensors.

use std::{fs::File, ops::Range, path::PathBuf};

use anyhow::{Context, Result, bail};
use memmap2::{Mmap, UncheckedAdvice};
use tch::{Device, Kind, Tensor};
use weft_core::model::{
    Tensors,
    architecture::{Architecture, MXFP4_GROUP},
    tensors::EMBEDDINGS,
};

pub enum Checkpoint {
    Files(MappedFiles),
    /// Made-up weights, the same on every run and at every `--tp`.
    Random,
}

pub struct MappedFiles {
    files: Vec<Mmap>,
    tensors: Tensors,
}

impl Checkpoint {
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let tensors = Tensors::read(paths)?;
        let map = |path: &PathBuf| {
            // SAFETY: the mapping is only read, and only while loading. Like every reader of safetensors,
            // this relies on nobody truncating the file meanwhile.
            let mapping = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
            mapping.with_context(|| format!("cannot read {}", path.display()))
        };
        Ok(Self::Files(MappedFiles { files: paths.iter().map(map).collect::<Result<_>>()?, tensors }))
    }

    /// The name under which a tensor of this model is stored.
    pub(super) fn stored_name<'a>(&self, name: &'a str, model: &Architecture) -> &'a str {
        match self {
            Self::Files(files) if name == EMBEDDINGS => files.tensors.embeddings_name(model),
            _ => name,
        }
    }

    /// Unmaps the pages read so far, so that the weights don't count twice towards the process's memory.
    pub(super) fn release_pages(&self) {
        let Self::Files(mapped) = self else { return };
        for file in &mapped.files {
            // SAFETY: the mapping is never written, so a page that is needed again comes back as it was.
            let _ = unsafe { file.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        matches!(self, Self::Files(files) if files.tensors.has(name))
    }

    /// A tensor of which only the parts that are used will be read.
    ///
    /// It may be a view of the file, which is why it stays inside this module's callers, all of whom copy
    /// it to a device before the checkpoint is closed.
    pub(super) fn floats(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        Ok(match (self, shape) {
            (Self::Files(files), _) => files.view(name, shape, false)?,
            (Self::Random, [_]) if name.ends_with("bias") => {
                random(name, shape, |bytes| bytes / 12_750.0 - 0.01)
            }
            (Self::Random, &[length]) => Tensor::ones([length as i64], (Kind::Float, Device::Cpu)),
            (Self::Random, _) => {
                let bound = (3.0 / shape[shape.len() - 1] as f64).sqrt();
                random(name, shape, |bytes| ((bytes / 127.5 - 1.0) * bound).to_kind(Kind::BFloat16))
            }
        })
    }

    /// The blocks and the scales of MXFP4 weights, which are views as those of [`Self::floats`] are.
    pub(super) fn mxfp4(&self, name: &str, scales: [usize; 3]) -> Result<[Tensor; 2]> {
        let blocks = [scales[0], scales[1], scales[2], MXFP4_GROUP / 2];
        let Self::Files(files) = self else {
            // The four-bit numbers have a deviation of about 3.
            let power = 127.0 - (3.0 * ((scales[2] * MXFP4_GROUP) as f64).sqrt()).log2().round();
            let constant = |bytes: Tensor| bytes.full_like(power).to_kind(Kind::Uint8);
            return Ok([
                random(name, &blocks, |bytes| bytes.to_kind(Kind::Uint8)),
                random(name, &scales, constant),
            ]);
        };
        Ok([
            files.view(&format!("{name}_blocks"), &blocks, true)?,
            files.view(&format!("{name}_scales"), &scales, true)?,
        ])
    }
}

/// A view of some indices of one dimension.
pub(super) fn cut(tensor: &Tensor, dimension: i64, part: &Range<usize>) -> Tensor {
    tensor.narrow(dimension, part.start as i64, part.len() as i64)
}

impl MappedFiles {
    fn view(&self, name: &str, shape: &[usize], is_packed: bool) -> Result<Tensor> {
        let stored = self.tensors.get(name, shape)?;
        let kind = match stored.dtype {
            safetensors::Dtype::U8 if is_packed => Kind::Uint8,
            other if is_packed => bail!("tensor {name} is {other}, and mxfp4 is stored as bytes"),
            safetensors::Dtype::BF16 => Kind::BFloat16,
            safetensors::Dtype::F16 => Kind::Half,
            safetensors::Dtype::F32 => Kind::Float,
            other => bail!("tensor {name} is {other}, and Weft reads bf16, f16 and f32"),
        };
        let bytes = self.files[stored.file].get(stored.bytes.clone());
        let bytes = bytes
            .with_context(|| format!("the file with tensor {name} was truncated while it was loaded"))?;
        let shape: Vec<_> = shape.iter().map(|&size| size as i64).collect();
        if !bytes.as_ptr().addr().is_multiple_of(kind.elt_size_in_bytes()) {
            return Ok(Tensor::from_data_size(bytes, &shape, kind));
        }
        let strides: Vec<i64> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        // SAFETY: safetensors has checked that the bytes are as many as the shape needs, and they are aligned.
        Ok(unsafe { Tensor::from_blob(bytes.as_ptr(), &shape, &strides, kind, Device::Cpu) })
    }
}

/// Overlapping windows of one short random vector, so that billions of weights cost no time to make.
fn random(name: &str, shape: &[usize], from_bytes: impl Fn(Tensor) -> Tensor) -> Tensor {
    // The outer two dimensions move the window by one. The others are laid out as usual.
    let strides = (0..shape.len()).map(|axis| if axis < 2 { 1 } else { shape[axis + 1..].iter().product() });
    let mut bytes = vec![0; shape.iter().zip(strides.clone()).map(|(size, stride)| size * stride).sum()];
    blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut bytes);
    let (shape, strides) = (shape.iter().map(|&size| size as i64), strides.map(|stride| stride as i64));
    from_bytes(Tensor::from_slice(&bytes).to_kind(Kind::Float)).as_strided(
        Vec::from_iter(shape),
        Vec::from_iter(strides),
        0,
    )
}
