//! Measures what bounds the CPU kernels on this machine's cores: reading memory, and multiplying with each
//! instruction that the processor has for it.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
fn main() {
    x86::main();
}

#[cfg(not(target_arch = "x86_64"))]
fn main() {
    eprintln!("the tuned CPU kernels are for x86-64");
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::{arch::x86_64::*, hint::black_box, mem::zeroed, thread, time::Instant};

    const BYTES_PER_CORE: usize = 512 << 20;
    /// A core reads several streams faster than one.
    const STREAMS: usize = 4;
    const ROUNDS: usize = 50_000_000;
    /// Independent sums hide an instruction's latency. These many fit beside the operands in AVX2's registers.
    const CHAINS: usize = 12;

    struct Instruction {
        name: &'static str,
        unit: &'static str,
        is_present: bool,
        /// The multiplications and additions of one instruction.
        operations: usize,
        run: unsafe fn(),
    }

    /// `step` is the intrinsic. Its first argument and its result are the running sum.
    macro_rules! instruction {
        ($name:literal, $unit:literal, $operations:literal, [$($feature:tt),+], $step:ident) => {{
            $(#[target_feature(enable = $feature)])+
            fn run() {
                // SAFETY: a vector of zero bits is valid.
                let (mut sums, operand) = black_box(unsafe { ([zeroed(); CHAINS], zeroed()) });
                for _ in 0..ROUNDS {
                    for sum in &mut sums {
                        *sum = $step(*sum, operand, operand);
                    }
                }
                black_box(sums);
            }
            let is_present = $(is_x86_feature_detected!($feature))&&+;
            Instruction { name: $name, unit: $unit, is_present, operations: $operations, run }
        }};
    }

    pub fn main() {
        assert!(is_x86_feature_detected!("avx2"), "this needs AVX2");
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let mut memory = memmap2::MmapMut::map_anon(cores * BYTES_PER_CORE).expect("there is room");
        let _ = memory.advise(memmap2::Advice::HugePage);
        memory.fill(1);
        let own_lines =
            |core: usize| bytemuck::cast_slice(&memory[core * BYTES_PER_CORE..][..BYTES_PER_CORE]);
        // SAFETY: the processor has AVX2, as asserted.
        let seconds = best_seconds(cores, &|core| unsafe { read(own_lines(core)) });
        println!("{cores} cores\nmemory: {:.1} GB/s", (cores * BYTES_PER_CORE) as f64 / seconds / 1e9);

        let instructions = [
            instruction!("f32, AVX2", "GFLOP/s", 16, ["avx2", "fma"], _mm256_fmadd_ps),
            instruction!("f32, AVX-512", "GFLOP/s", 32, ["avx512f"], _mm512_fmadd_ps),
            instruction!("bf16, AVX-512", "GFLOP/s", 64, ["avx512f", "avx512bf16"], _mm512_dpbf16_ps),
            instruction!("int8, AVX-VNNI", "GOP/s", 64, ["avxvnni"], _mm256_dpbusd_avx_epi32),
            instruction!("int8, AVX-512", "GOP/s", 128, ["avx512vnni"], _mm512_dpbusd_epi32),
        ];
        for Instruction { name, unit, operations, run, .. } in
            instructions.iter().filter(|one| one.is_present)
        {
            // SAFETY: the processor has the features that this function was compiled for.
            let seconds = best_seconds(cores, &|_| unsafe { run() });
            println!("{name}: {:.0} {unit}", (cores * ROUNDS * CHAINS * operations) as f64 / seconds / 1e9);
        }
    }

    /// The shortest of several times for which all cores do the work at once.
    fn best_seconds(cores: usize, work: &(dyn Fn(usize) + Sync)) -> f64 {
        let time = |_| {
            let began = Instant::now();
            thread::scope(|scope| (0..cores).for_each(|core| drop(scope.spawn(move || work(core)))));
            began.elapsed().as_secs_f64()
        };
        (0..9).map(time).fold(f64::INFINITY, f64::min)
    }

    #[target_feature(enable = "avx2")]
    fn read(lines: &[[__m256i; 2]]) {
        let mut sum = _mm256_setzero_si256();
        let length = lines.len() / STREAMS;
        for index in 0..length {
            for stream in 0..STREAMS {
                let line = &lines[stream * length + index];
                _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().wrapping_byte_add(4096).cast());
                sum = _mm256_add_epi32(sum, _mm256_add_epi32(line[0], line[1]));
            }
        }
        black_box(sum);
    }
}
