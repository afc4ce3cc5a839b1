//! From timings to figures.

use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use super::{target::Timing, workload::Workload};

/// Requests that were sent at once.
pub struct Wave {
    pub timings: Vec<Timing>,
    pub elapsed: Duration,
}

#[derive(Serialize)]
pub struct Summary {
    workload: String,
    /// The median of `runs`.
    tokens_per_second: f64,
    runs: Vec<f64>,
    /// The median run's length.
    seconds: f64,
    /// For the json workload: replies that parse.
    #[serde(skip_serializing_if = "Option::is_none")]
    objects_per_second: Option<f64>,
    first_token_ms: Option<Percentiles>,
    inter_token_ms: Option<Percentiles>,
    mean_prompt_tokens: f64,
    mean_cached_tokens: f64,
    mean_output_tokens: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Percentiles {
    p50: f64,
    p90: f64,
    p99: f64,
}

impl Percentiles {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let rank = |percent: usize| values[(values.len() * percent).div_ceil(100) - 1];
        (!values.is_empty()).then(|| Self { p50: rank(50), p90: rank(90), p99: rank(99) })
    }
}

impl Summary {
    pub fn of(workload: Workload, waves: &[Wave]) -> Self {
        let timings = || waves.iter().flat_map(|wave| &wave.timings);
        let mean = |count: fn(&Timing) -> u32| {
            timings().map(|one| f64::from(count(one))).sum::<f64>() / timings().count() as f64
        };
        let rates = |count: fn(&Timing) -> u32| {
            waves.iter().map(move |wave| {
                f64::from(wave.timings.iter().map(count).sum::<u32>()) / wave.elapsed.as_secs_f64()
            })
        };
        let median = |count| Percentiles::of(rates(count)).map_or(0.0, |rates| rates.p50);
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;

        let prompt: fn(&Timing) -> u32 = |one| one.usage.prompt_tokens;
        let output: fn(&Timing) -> u32 = |one| one.usage.completion_tokens;
        let parses: fn(&Timing) -> u32 =
            |one| serde_json::from_str::<serde_json::Value>(&one.text).is_ok().into();
        let counted = if workload == Workload::Prefill { prompt } else { output };
        let gaps = timings().flat_map(|one| one.arrivals.windows(2)).map(|pair| pair[1] - pair[0]);
        Self {
            workload: workload.name(),
            tokens_per_second: median(counted),
            runs: rates(counted).collect(),
            seconds: Percentiles::of(waves.iter().map(|wave| wave.elapsed.as_secs_f64()))
                .map_or(0.0, |times| times.p50),
            objects_per_second: (workload == Workload::Json).then(|| median(parses)),
            first_token_ms: Percentiles::of(
                timings().filter_map(|one| one.arrivals.first().copied()).map(milliseconds),
            ),
            inter_token_ms: Percentiles::of(gaps.map(milliseconds)),
            mean_prompt_tokens: mean(prompt),
            mean_cached_tokens: mean(|one| one.usage.cached_tokens),
            mean_output_tokens: mean(output),
        }
    }
}

pub fn table(summaries: &[Summary]) -> Table {
    let spread = |percentiles: Option<Percentiles>| {
        percentiles
            .map_or("-".into(), |Percentiles { p50, p90, p99 }| format!("{p50:.1} / {p90:.1} / {p99:.1}"))
    };
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header([
        "workload",
        "tokens/s",
        "first token ms\np50 / p90 / p99",
        "inter-token ms\np50 / p90 / p99",
        "mean tokens\nin / cached / out",
    ]);
    for summary in summaries {
        let Summary { mean_prompt_tokens, mean_cached_tokens, mean_output_tokens, .. } = summary;
        table.add_row([
            summary.workload.clone(),
            format!("{:.1}", summary.tokens_per_second),
            spread(summary.first_token_ms),
            spread(summary.inter_token_ms),
            format!("{mean_prompt_tokens:.0} / {mean_cached_tokens:.0} / {mean_output_tokens:.0}"),
        ]);
    }
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        assert_eq!(
            Percentiles::of((1..=200).rev().map(f64::from)),
            Some(Percentiles { p50: 100.0, p90: 180.0, p99: 198.0 })
        );
        assert_eq!(
            Percentiles::of([3.0, 1.0, 2.0].into_iter()),
            Some(Percentiles { p50: 2.0, p90: 3.0, p99: 3.0 })
        );
        assert_eq!(Percentiles::of([].into_iter()), None);
    }
}
