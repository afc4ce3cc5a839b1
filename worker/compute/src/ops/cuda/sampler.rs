//! The sampler kernel's input and output. The structs mirror those of `kernels/sampler.cu`.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use tch::{Kind, Tensor};
use weft_core::request::{MirostatMode, Truncation};
use weft_engine::executor::{Filter, Pick, Ranked, Sample, SampleFault, SampleRow, Sampled, Samples};

use super::{
    Argument::{Int, Read, Write},
    Cuda, Device, dimensions,
    kernels::{SAMPLER_THREADS, WARP},
};

const UNSET: i32 = -1;
/// A small vocabulary gets a smaller block, so that a thread has at least about so many tokens.
const TOKENS_PER_THREAD: usize = 8;

enum PickCode {
    Given,
    Best,
    Candidates,
    Truncated,
    MirostatZipf,
    MirostatSurprise,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Settings {
    pick: i32,
    token_or_count: i32,
    top_logprobs: i32,
    mask_at: i32,
    terms_at: i32,
    term_count: i32,
    top_k: i32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    tail_free: f32,
    typical_p: f32,
    mu: f32,
    noise_key: [u32; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RowResult {
    /// First, where `carry_tokens` looks for it.
    token: u32,
    fault: u32,
    top_count: u32,
    candidate_count: u32,
    logprob: f32,
    surprise: f32,
}

const SETTINGS_WORDS: usize = size_of::<Settings>() / 4;
const RESULT_WORDS: usize = size_of::<RowResult>() / 4;

impl<D: Device> Cuda<D> {
    pub(super) fn start_sampling(&self, logits: &Tensor, rows: &[SampleRow]) -> Result<Samples> {
        let (count, vocab_size) = dimensions(logits);
        assert_eq!(count, rows.len(), "each row of logits needs its settings");
        let words = encode(rows, vocab_size);
        let settings = self.device.empty(&[words.len() as i64], Kind::Int);
        self.device.upload(&words, &settings)?;

        let ranked = |row: &SampleRow| {
            let candidates = if let Pick::Candidates(count) = row.pick { count } else { 0 };
            row.logprobs.unwrap_or(0).min(vocab_size) + candidates.min(vocab_size)
        };
        let result_words = RESULT_WORDS + 2 * rows.iter().map(ranked).max().unwrap_or(0);
        let threads = (vocab_size / TOKENS_PER_THREAD).next_power_of_two().clamp(WARP, SAMPLER_THREADS);
        let [results, scratch] = [result_words, 2 * vocab_size.next_multiple_of(threads)]
            .map(|words| self.device.empty(&[count as i64, words as i64], Kind::Int));
        let arguments = [
            Write(&results),
            Write(&scratch),
            Read(logits),
            Read(&settings),
            Int(vocab_size),
            Int(result_words),
        ];
        self.launch("sample", [count, 1, 1], threads, &arguments);
        self.failure()?;

        let download = self.device.download(&results)?;
        self.last_samples.replace(Some(results));
        Ok(Samples::Pending(Box::new(move || Ok(download()?.chunks(result_words).map(decode).collect()))))
    }
}

/// Every row's settings, and then their masks and terms.
fn encode(rows: &[SampleRow], vocab_size: usize) -> Vec<i32> {
    let mut words = vec![0; rows.len() * SETTINGS_WORDS];
    for (index, row) in rows.iter().enumerate() {
        let mut settings = Settings::of(row, vocab_size);
        if let Some(mask) = &row.mask {
            settings.mask_at = words.len() as i32;
            words.extend(bytemuck::cast_slice::<_, i32>(&mask[..vocab_size.div_ceil(32)]));
        }
        settings.terms_at = words.len() as i32;
        for term in &row.terms {
            words.push(term.token as i32);
            words.extend([term.bias, term.repetition, term.penalty].map(|value| value.to_bits() as i32));
        }
        words[index * SETTINGS_WORDS..][..SETTINGS_WORDS].copy_from_slice(bytemuck::cast_slice(&[settings]));
    }
    words
}

impl Settings {
    fn of(row: &SampleRow, vocab_size: usize) -> Self {
        let count = |count: Option<usize>| count.map_or(UNSET, |count| count.min(vocab_size) as i32);
        let fraction = |fraction: Option<f32>| fraction.unwrap_or(UNSET as f32);
        let (mut settings, mut truncation) = (Self::zeroed(), Truncation::default());
        let pick = match row.pick {
            Pick::Given(token) => {
                settings.token_or_count = token as i32;
                PickCode::Given
            }
            Pick::Best => PickCode::Best,
            Pick::Candidates(wanted) => {
                settings.token_or_count = count(Some(wanted));
                PickCode::Candidates
            }
            Pick::Draw(draw) => {
                settings.temperature = draw.temperature;
                settings.noise_key = [draw.noise_key as u32, (draw.noise_key >> 32) as u32];
                match draw.filter {
                    Filter::Truncation(given) => {
                        truncation = given;
                        PickCode::Truncated
                    }
                    Filter::Mirostat { mode, mu } => {
                        settings.mu = mu;
                        match mode {
                            MirostatMode::Zipf => PickCode::MirostatZipf,
                            MirostatMode::Surprise => PickCode::MirostatSurprise,
                        }
                    }
                }
            }
        };
        Self {
            pick: pick as i32,
            top_logprobs: count(row.logprobs),
            mask_at: UNSET,
            term_count: row.terms.len() as i32,
            top_k: count(truncation.top_k),
            top_p: fraction(truncation.top_p),
            min_p: fraction(truncation.min_p),
            tail_free: fraction(truncation.tail_free),
            typical_p: fraction(truncation.typical_p),
            ..settings
        }
    }
}

fn decode(words: &[i32]) -> Sampled {
    let (result, ranked) = words.split_at(RESULT_WORDS);
    let RowResult { token, fault, top_count, candidate_count, logprob, surprise } =
        bytemuck::cast_slice(result)[0];
    let mut ranked = ranked
        .chunks(2)
        .map(|pair| Ranked { token: pair[0] as u32, logprob: f32::from_bits(pair[1] as u32) });
    let mut take = |count| ranked.by_ref().take(count as usize).collect();
    match fault {
        0 => Ok(Sample { token, logprob, surprise, top: take(top_count), candidates: take(candidate_count) }),
        1 => Err(SampleFault::NotANumber),
        _ => Err(SampleFault::NothingAllowed),
    }
}
