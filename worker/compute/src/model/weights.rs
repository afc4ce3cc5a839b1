//! Reading slices of a checkpoint's tensors.

use std::{collections::HashMap, fs::File, ops::Range, path::PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use memmap2::Mmap;
use safetensors::{SafeTensorError, SafeTensors, tensor::TensorInfo};
use tch::{Device, Kind, Tensor};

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
            tensors
                .extend(header.tensors().into_iter().map(|(name, info)| (name, (files.len(), info.clone()))));
            files.push((file, size_of::<u64>() + header_bytes));
        }
        Ok(Self::Files(MappedFiles { files, tensors }))
    }

    /// Some rows and columns of a matrix. Only their part of the file is read.
    ///
    /// The result may be a view of the file, which is why it stays inside this module's callers, all of
    /// whom copy it to a device before the checkpoint is closed.
    pub(super) fn matrix(
        &self,
        name: &str,
        shape: [usize; 2],
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Result<Tensor> {
        let whole = match self {
            Self::Files(files) => files.view(name, &shape)?,
            Self::Random => random_matrix(name, shape),
        };
        Ok(whole.narrow(0, rows.start as i64, rows.len() as i64).narrow(
            1,
            columns.start as i64,
            columns.len() as i64,
        ))
    }

    pub(super) fn vector(&self, name: &str, length: usize) -> Result<Tensor> {
        match self {
            Self::Files(files) => Ok(files.view(name, &[length])?.copy()),
            Self::Random => Ok(Tensor::ones([length as i64], (Kind::Float, Device::Cpu))),
        }
    }
}

impl MappedFiles {
    fn view(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (file, info) =
            self.tensors.get(name).with_context(|| format!("the weights have no tensor {name}"))?;
        ensure!(
            info.shape == shape,
            "tensor {name} has shape {:?}, but config.json implies {shape:?}",
            info.shape
        );
        let kind = match info.dtype {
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
fn random_matrix(name: &str, [rows, columns]: [usize; 2]) -> Tensor {
    let mut bytes = vec![0; rows + columns];
    blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut bytes);
    let bound = (3.0 / columns as f64).sqrt();
    let values = (Tensor::from_slice(&bytes).to_kind(Kind::Float) / 127.5 - 1.0) * bound;
    values.to_kind(Kind::BFloat16).as_strided([rows as i64, columns as i64], [1, 1], 0)
}
