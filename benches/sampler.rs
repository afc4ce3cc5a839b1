//! Times the tuned CPU sampler against the sort-based reference, and prints a Markdown table.

#[cfg(not(target_arch = "x86_64"))]
fn main() {
    eprintln!("there is no tuned sampler for this processor");
}

#[cfg(target_arch = "x86_64")]
fn main() {
    timing::print_table();
}

#[cfg(target_arch = "x86_64")]
mod timing {
    use std::time::Instant;

    use tch::{Device, Kind, Tensor};
    use weft_compute::{
        Dtype,
        ops::{
            Ops,
            cpu::{Cpu, InstructionSet},
            reference::Reference,
        },
    };
    use weft_core::request::{MirostatMode, Truncation};
    use weft_engine::executor::{Draw, Filter, Pick, SampleRow, Term};

    const THREADS: usize = 2;

    pub fn print_table() {
        tch::manual_seed(0);
        tch::set_num_threads(THREADS as i32);
        let tuned = Cpu::new(InstructionSet::available()[0], Dtype::F32, THREADS);
        let reference = Reference { device: Device::Cpu, dtype: Dtype::F32 };
        let mut table: Vec<_> = settings().into_iter().map(|(name, _)| format!("| {name} |")).collect();
        let mut header = String::from("| Tuned ms (speed-up) |");
        for (spread, shape) in [(3.0, "peaked"), (0.05, "flat")] {
            for (rows, vocab_size) in [(16, 49_152), (256, 49_152), (16, 151_936), (256, 151_936)] {
                header += &format!(" {shape} {rows} x {vocab_size} |");
                let logits = Tensor::randn([rows as i64, vocab_size], (Kind::Float, Device::Cpu)) * spread;
                for (line, (_, row)) in table.iter_mut().zip(settings()) {
                    let batch = vec![row; rows];
                    let fast = milliseconds(&tuned, &logits, &batch, 7);
                    let slow = milliseconds(&reference, &logits, &batch, if rows > 16 { 1 } else { 3 });
                    *line += &format!(" {fast:.2} ({:.1}x) |", slow / fast);
                }
            }
        }
        println!("{header}\n|---|{}\n{}", "---:|".repeat(8), table.join("\n"));
    }

    fn milliseconds(ops: &impl Ops, logits: &Tensor, batch: &[SampleRow], runs: usize) -> f64 {
        let logits = ops.rows(logits);
        let time = |_| {
            let began = Instant::now();
            let samples = ops.sample(&logits, batch).unwrap().wait().unwrap();
            assert!(samples.iter().all(Result::is_ok));
            began.elapsed().as_secs_f64() * 1e3
        };
        let mut times: Vec<_> = (0..runs).map(time).collect();
        times.sort_by(f64::total_cmp);
        times[runs / 2]
    }

    fn settings() -> Vec<(&'static str, SampleRow)> {
        let row = |pick| SampleRow { pick, ..SampleRow::UNUSED };
        let draw = |filter| row(Pick::Draw(Draw { temperature: 0.8, filter, noise_key: 1 }));
        let truncated = |truncation| draw(Filter::Truncation(truncation));
        let none = Truncation::default();
        let usual = Truncation { top_k: Some(50), top_p: Some(0.9), ..none };
        let all = Truncation { min_p: Some(0.05), tail_free: Some(0.95), typical_p: Some(0.9), ..usual };
        let terms: Vec<_> = (0..300)
            .map(|index| Term { token: index * 151, bias: 0.0, repetition: 1.1, penalty: 0.3 })
            .collect();
        vec![
            ("top_k, top_p, penalties", SampleRow { terms: terms.clone(), ..truncated(usual) }),
            ("greedy", row(Pick::Best)),
            ("temperature", truncated(none)),
            ("top_p", truncated(Truncation { top_p: Some(0.9), ..none })),
            ("min_p", truncated(Truncation { min_p: Some(0.05), ..none })),
            ("tfs", truncated(Truncation { tail_free: Some(0.95), ..none })),
            ("typical_p", truncated(Truncation { typical_p: Some(0.9), ..none })),
            ("Mirostat 1", draw(Filter::Mirostat { mode: MirostatMode::Zipf, mu: 10.0 })),
            ("Mirostat 2", draw(Filter::Mirostat { mode: MirostatMode::Surprise, mu: 10.0 })),
            ("greedy, 20 logprobs", SampleRow { logprobs: Some(20), ..row(Pick::Best) }),
            ("all truncations, penalties", SampleRow { terms, ..truncated(all) }),
        ]
    }
}
