//! Prints which tokens the truncations keep, for comparing the sampler with other libraries and for
//! drawing it. Each line of input is `{"logits": [...], "settings": [{"top_k": 5}, ...]}`.

use std::io;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use weft_compute::ops::reference;
use weft_core::request::Sampling;
use weft_engine::executor::{Draw, Filter};

fn main() -> Result<()> {
    for line in io::stdin().lines() {
        let mut case: Value = serde_json::from_str(&line?)?;
        let logits: Vec<f32> = serde_json::from_value(case["logits"].take())?;
        for settings in serde_json::from_value::<Vec<_>>(case["settings"].take())? {
            let Sampling { temperature, truncation, .. } = Sampling::parse(&settings, logits.len())?;
            let draw = Draw { temperature, filter: Filter::Truncation(truncation), noise_key: 0 };
            let mut forms = vec![reference::survivors(&tch::Tensor::from_slice(&logits), draw)];
            #[cfg(target_arch = "x86_64")]
            for instructions in weft_compute::ops::cpu::InstructionSet::available() {
                forms.push(weft_compute::ops::cpu::survivors(instructions, &logits, draw));
            }
            let forms: Result<Vec<_>, _> = forms.into_iter().collect();
            println!("{}", json!(forms.map_err(|fault| anyhow!(fault.message()))?));
        }
    }
    Ok(())
}
