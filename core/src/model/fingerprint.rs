//! The revision of a checkpoint in a folder, which tells whether its files are still the same.
//!
//! It depends only on the contents of the files that Weft reads, so copies on several machines agree and other
//! files may come and go. Its first half stands for the weights and its second for all the rest, which lets a
//! router check its part without reading weights.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result, ensure};
use blake3::Hasher;

use super::{ModelFiles, Tensors, Weights, files::OPTIONAL_FILES};

const HALF_DIGITS: usize = 16;
/// Weight files up to this size are hashed whole. Reading larger ones would hold `model add` up for minutes, so
/// they are sampled: in the middle of every tensor, and at even steps through the file.
const WHOLE_FILE_BYTES: u64 = 64 << 20;
const SAMPLE_BYTES: u64 = 4096;
const EVEN_SAMPLES: u64 = 256;

pub fn fingerprint(files: &ModelFiles, weights: Weights) -> Result<String> {
    let text = of_text(files)?;
    let weights = if weights == Weights::Needed { of_weights(files)? } else { text.clone() };
    Ok(weights + &text)
}

/// Fails if the files that a role reads are not those that were pinned.
pub fn verify(files: &ModelFiles, revision: &str, weights: Weights) -> Result<()> {
    // Earlier releases made longer revisions, from the times of all the folder's files. Those differ between two
    // copies of one model, so nothing can be concluded from them.
    if revision.len() != 2 * HALF_DIGITS {
        return Ok(());
    }
    const ADVICE: &str =
        "since the model was added. Restore the files, or add the model again to serve the new ones";
    ensure!(
        revision.ends_with(&of_text(files)?),
        "its config, tokenizer or chat template has changed {ADVICE}"
    );
    if weights == Weights::Needed {
        ensure!(revision.starts_with(&of_weights(files)?), "its weights have changed {ADVICE}");
    }
    Ok(())
}

fn of_text(files: &ModelFiles) -> Result<String> {
    let mut hasher = Hasher::new();
    hash_whole(files.config(), &mut hasher)?;
    let vocabulary = files.vocabulary_names()?;
    let names = OPTIONAL_FILES.into_iter().chain(vocabulary.iter().map(String::as_str));
    for name in names.filter(|name| files.has(name)) {
        hasher.update(name.as_bytes());
        hash_whole(&files.path(name), &mut hasher)?;
    }
    Ok(digits(&hasher))
}

fn of_weights(files: &ModelFiles) -> Result<String> {
    let mut hasher = Hasher::new();
    // Weights that are missing or damaged are reported by whoever loads them.
    for path in files.weights().unwrap_or_default() {
        if path.metadata()?.len() <= WHOLE_FILE_BYTES {
            hash_whole(&path, &mut hasher)?;
        } else {
            hash_samples(&path, &mut hasher).with_context(|| format!("cannot read {}", path.display()))?;
        }
    }
    Ok(digits(&hasher))
}

fn hash_whole(path: &Path, hasher: &mut Hasher) -> Result<()> {
    let hashed = File::open(path).and_then(|file| hasher.update_reader(file));
    hashed.map(drop).with_context(|| format!("cannot read {}", path.display()))
}

fn hash_samples(path: &Path, hasher: &mut Hasher) -> Result<()> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    hasher.update(&size.to_le_bytes());
    let mut offsets: Vec<_> = (0..=EVEN_SAMPLES).map(|step| size / EVEN_SAMPLES * step).collect();
    if let Ok(tensors) = Tensors::read(&[path.into()]) {
        offsets.extend(tensors.iter().map(|tensor| tensor.bytes.start.midpoint(tensor.bytes.end) as u64));
    }
    offsets.sort_unstable();
    let mut sample = [0; SAMPLE_BYTES as usize];
    for offset in offsets {
        file.read_exact_at(&mut sample, offset.min(size - SAMPLE_BYTES))?;
        hasher.update(&sample);
    }
    Ok(())
}

fn digits(hasher: &Hasher) -> String {
    hasher.finalize().to_hex()[..HALF_DIGITS].into()
}
