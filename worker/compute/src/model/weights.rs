//! Reading slices of a checkpoint's tensors.

use std::{collections::HashMap, fs::File, ops::Range, path::PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use memmap2::{Mmap, UncheckedAdvice};
use safetensors::{SafeTensorError, SafeTensors, tensor::TensorInfo};
use tch::{Device, Kind, Tensor};
use weft_core::model::architecture::MXFP4_GROUP;

pub enum Checkpoint {
    Files(MappedFiles),
    /// Made-up weights, the same on every run and at every `--tp`.
    Random,
}

pub struct MappedFiles {
    /// Each file, and where its tensors begin.
    files: Vec<(Mmap, usize)>,
    tensors: HashMap<String, (usize, TensorInfo)>,
}

impl Checkpoint {
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let (mut files, mut tensors) = (Vec::new(), HashMap::new());
        for path in paths {
            let unreadable = || format!("cannot read {}", path.display());
            // SAFETY: the mapping is only read, and only while loading. Like every reader of safetensors,
            // this relies on nobody truncating the file meanwhile.
            let file =
                File::open(path).and_then(|file| unsafe { Mmap::map(&file) }).with_context(unreadable)?;
            let (header_bytes, header) = SafeTensors::read_metadata(&file)
                .map_err(|error| explain(error, &file))
                .with_context(unreadable)?;
            // A multimodal checkpoint has its text model's tensors one level down.
            let text_name = |name: String| name.replacen("language_model.", "", 1);
            tensors.extend(
                header
                    .tensors()
                    .into_iter()
                    .map(|(name, info)| (text_name(name), (files.len(), info.clone()))),
            );
            files.push((file, size_of::<u64>() + header_bytes));
        }
        Ok(Self::Files(MappedFiles { files, tensors }))
    }

    /// Unmaps the pages read so far, so that the weights don't count twice towards the process's memory.
    pub(super) fn release_pages(&self) {
        let Self::Files(mapped) = self else { return };
        for (file, _) in &mapped.files {
            // SAFETY: the mapping is never written, so a page that is needed again comes back as it was.
            let _ = unsafe { file.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        matches!(self, Self::Files(files) if files.tensors.contains_key(name))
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
        let (file, info) =
            self.tensors.get(name).with_context(|| format!("the weights have no tensor {name}"))?;
        ensure!(
            info.shape == shape,
            "tensor {name} has shape {:?}, but config.json implies {shape:?}",
            info.shape
        );
        let kind = match info.dtype {
            safetensors::Dtype::U8 if is_packed => Kind::Uint8,
            other if is_packed => bail!("tensor {name} is {other}, and mxfp4 is stored as bytes"),
            safetensors::Dtype::BF16 => Kind::BFloat16,
            safetensors::Dtype::F16 => Kind::Half,
            safetensors::Dtype::F32 => Kind::Float,
            other => bail!("tensor {name} is {other}, and Weft reads bf16, f16 and f32"),
        };
        let (file, start) = &self.files[*file];
        let bytes = &file[start + info.data_offsets.0..start + info.data_offsets.1];
        let shape: Vec<_> = shape.iter().map(|&size| size as i64).collect();
        if !bytes.as_ptr().addr().is_multiple_of(kind.elt_size_in_bytes()) {
            return Ok(Tensor::from_data_size(bytes, &shape, kind));
        }
        let strides: Vec<i64> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        // SAFETY: safetensors has checked that the bytes are as many as the shape needs, and they are aligned.
        Ok(unsafe { Tensor::from_blob(bytes.as_ptr(), &shape, &strides, kind, Device::Cpu) })
    }
}

fn explain(error: SafeTensorError, file: &[u8]) -> anyhow::Error {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    match error {
        _ if file.starts_with(b"version https://git-lfs") => {
            anyhow!("it is a Git LFS pointer; run git lfs pull")
        }
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => {
            anyhow!(
                "it is truncated or damaged: its {} bytes are not what its header says; download it again",
                file.len()
            )
        }
        error => anyhow!("it is not a safetensors file: {error}"),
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
