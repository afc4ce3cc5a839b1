//! Measures what bounds the CPU kernels on this machine's cores: reading memory, and AVX2 multiply-adds.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
fn main() {
    use std::{arch::x86_64::*, hint::black_box, thread, time::Instant};

    const BYTES: usize = 512 << 20;
    const ROUNDS: usize = 50_000_000;
    /// A core reads several streams faster than one.
    const STREAMS: usize = 4;
    const CHAINS: usize = 12;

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

    #[target_feature(enable = "avx2,fma")]
    fn multiply() {
        let (mut sums, factor) = black_box(([_mm256_setzero_ps(); CHAINS], _mm256_set1_ps(0.5)));
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = _mm256_fmadd_ps(factor, factor, *sum);
            }
        }
        black_box(sums);
    }

    assert!(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"), "this needs AVX2");
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let best_seconds = |work: &(dyn Fn(usize) + Sync)| {
        let time = |_| {
            let began = Instant::now();
            thread::scope(|scope| (0..cores).for_each(|core| drop(scope.spawn(move || work(core)))));
            began.elapsed().as_secs_f64()
        };
        (0..9).map(time).fold(f64::INFINITY, f64::min)
    };
    let mut memory = memmap2::MmapMut::map_anon(cores * BYTES).expect("there is room");
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.fill(1);
    // SAFETY: the processor has the instructions, as asserted.
    let (reading, multiplying) = unsafe {
        (
            best_seconds(&|core| read(bytemuck::cast_slice(&memory[core * BYTES..][..BYTES]))),
            best_seconds(&|_| multiply()),
        )
    };
    let (bytes, operations) = ((cores * BYTES) as f64, (cores * ROUNDS * CHAINS * 16) as f64);
    println!(
        "{cores} cores: {:.1} GB/s, {:.0} GFLOP/s",
        bytes / reading / 1e9,
        operations / multiplying / 1e9
    );
}

#[cfg(not(target_arch = "x86_64"))]
fn main() {
    eprintln!("the tuned CPU kernels are for x86-64");
}
