//! `weft doctor`: whether this machine can serve, one row for each thing that could be wrong.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::mpsc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use comfy_table::{Table, presets};
use indicatif::HumanBytes;
use tch::{Kind, Tensor};

use crate::{
    Dtype,
    backend::DeviceChoice,
    gpu::{self, Card, Discovery, Gpu, Libraries, Nccl},
    memory,
    ops::{Ops, checks, cuda::Cuda},
    parallel::{Collective, Shard},
};

const NCCL_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct Doctor {
    /// The device to check. With cuda, a machine without a GPU fails.
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
}

struct Report {
    table: Table,
    failures: usize,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        let mut report = Report { table: Table::new(), failures: 0 };
        report.table.load_style(presets::NOTHING).set_header(["check", "result", "detail"]);
        report.add("libtorch", gpu::libtorch_folder().map(|folder| folder.display().to_string()));
        match self.device.resolve() {
            Ok(Discovery::Cards(cards)) => report.gpus(&cards),
            Ok(Discovery::None(reason)) => report.cpu(reason),
            Err(error) => report.add("device", Err(error)),
        }
        println!("{}", report.table.trim_fmt());
        ensure!(report.failures == 0, "{} of the checks failed", report.failures);
        Ok(())
    }
}

impl Report {
    fn add(&mut self, check: &str, outcome: Result<String>) {
        self.failures += usize::from(outcome.is_err());
        match outcome {
            Ok(detail) => self.table.add_row([check, "ok", &detail]),
            Err(error) => self.table.add_row([check, "FAILED", &format!("{error:#}")]),
        };
    }

    fn libraries(&mut self, libraries: &Libraries) {
        self.add("NVRTC", libraries.nvrtc_version());
        self.add("NCCL", libraries.nccl_version());
    }

    fn cpu(&mut self, reason: &str) {
        match Libraries::load() {
            Ok(libraries) => self.libraries(libraries),
            Err(error) => drop(self.table.add_row(["CUDA libraries", "unused", &error.to_string()])),
        }
        let memory = memory::available_on_host().map(HumanBytes);
        self.add("device", memory.map(|memory| format!("the CPU, because {reason}; {memory} free")));
        #[cfg(target_arch = "x86_64")]
        if let Some(&instructions) = crate::ops::cpu::InstructionSet::available().first() {
            tch::set_num_threads(1);
            self.kernels("CPU", |dtype| Ok(crate::ops::cpu::Cpu::new(instructions, dtype, 2)));
        }
    }

    fn gpus(&mut self, cards: &[Card]) {
        let libraries = match Libraries::load() {
            Ok(libraries) => libraries,
            Err(error) => return self.add("CUDA libraries", Err(error)),
        };
        self.libraries(libraries);
        for card in cards {
            self.add("device", card.free_memory().map(|free| format!("{card}; {} free", HumanBytes(free))));
            self.kernels(&format!("GPU {}", card.index), |dtype| {
                Ok(Cuda::new(Gpu::new(card, card.enter()?, dtype)?, dtype, 0))
            });
        }
        self.add("NCCL group", exercise_group(libraries, cards));
    }

    fn kernels<O: Ops>(&mut self, device: &str, make: impl Fn(Dtype) -> Result<O>) {
        for dtype in Dtype::ALL {
            // `tch` turns a device's errors into panics.
            let survey = panic::catch_unwind(AssertUnwindSafe(|| {
                checks::survey(&make(dtype)?, dtype, &checks::Shape::of_all_kinds())
            }));
            match survey.unwrap_or_else(|_| Err(anyhow!("libtorch failed, as printed above"))) {
                Ok(checks) => checks.into_iter().for_each(|check| {
                    let detail = format!("off by {:.1e}, of {:.0e} allowed", check.error, check.tolerance);
                    let outcome = if check.passed() { Ok(detail) } else { Err(anyhow!(detail)) };
                    self.add(&format!("{device}, {dtype}: {}", check.kernel), outcome);
                }),
                Err(error) => self.add(&format!("{device}, {dtype}"), Err(error)),
            }
        }
    }
}

/// Sums and gathers over all cards, with a thread for each, as a worker does.
fn exercise_group(libraries: &Libraries, cards: &[Card]) -> Result<String> {
    let (members, abort) = libraries.connect(cards)?;
    let (report, outcomes) = mpsc::channel();
    for ((shard, card), member) in Shard::all(cards.len()).zip(cards.to_vec()).zip(members) {
        let report = report.clone();
        std::thread::spawn(move || {
            let exercise = |stream: gpu::Stream| exercise(&Nccl { member, stream }, shard, stream.location);
            let _ = report.send(card.enter().and_then(exercise));
        });
    }
    drop(report);
    let outcome = cards
        .iter()
        .try_for_each(|_| outcomes.recv_timeout(NCCL_DEADLINE).context("a rank gave no answer")?);
    abort();
    outcome.map(|()| format!("ranks: {}; sum and gather are right", cards.len()))
}

/// Rank r contributes r + 1 columns of the value r + 1.
fn exercise(link: &dyn Collective, Shard { rank, ranks }: Shard, device: tch::Device) -> Result<()> {
    let filled =
        |width: usize, value: usize| Tensor::full([3, width as i64], value as i64, (Kind::Float, device));
    let sum = filled(1000, rank + 1);
    link.sum(&sum)?;
    ensure!(sum.equal(&filled(1000, (1..=ranks).sum())), "rank {rank} got a wrong sum");
    let (own, widths) = (filled(rank + 1, rank + 1), Vec::from_iter(1..=ranks));
    for (part, width) in link.gather(&own, &widths)?.into_iter().flatten().zip(widths) {
        ensure!(part.equal(&filled(width, width)), "rank {}'s columns arrived wrong", width - 1);
    }
    // Reading waits for the stream, so a rank reports only when its part has been sent.
    ensure!(own.equal(&filled(rank + 1, rank + 1)), "rank {rank}'s columns were overwritten");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parallel::InMemory;

    #[test]
    fn the_exercise_passes_on_a_sound_collective_and_fails_when_a_rank_is_left_out() {
        let run = |links: usize, ranks: usize| {
            let threads = InMemory::connect(links).0.into_iter().enumerate().map(|(rank, link)| {
                std::thread::spawn(move || (exercise(&link, Shard { rank, ranks }, tch::Device::Cpu), link))
            });
            let ended: Vec<_> =
                Vec::from_iter(threads).into_iter().map(|rank| rank.join().unwrap()).collect();
            ended.into_iter().try_for_each(|(outcome, _)| outcome)
        };
        run(3, 3).unwrap();
        assert_eq!(run(2, 3).unwrap_err().to_string(), "rank 0 got a wrong sum");
    }
}
