//! The engine's behaviour, on a simulated model.

mod rig;
mod simulated;

use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;
use tonic::Code;
use weft_engine::{CacheSize, Limits, Occupancy, Totals};
use weft_proto::{internal::v1::RunRequest, v1::Priority};

use self::rig::{ROOMY, Rig, alone, request};

fn random_request(random: &mut StdRng) -> RunRequest {
    let topic = random.random_range(0..3);
    let shared = (0..random.random_range(0..60)).map(|index| index * 7 + topic);
    let own: Vec<_> = (0..random.random_range(1..20)).map(|_| random.random_range(0..3)).collect();
    let seed = random.random_range(0..100);
    let (sampling, fewest_tokens) = match random.random_range(0..4) {
        0 => (json!({"temperature": 0}), 0),
        1 => (
            json!({"seed": seed, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "dry_multiplier": 1}),
            0,
        ),
        2 => (json!({"seed": seed, "mirostat_mode": 2}), 0),
        _ => (json!({"use_beam_search": true, "n": random.random_range(1..5), "presence_penalty": 1}), 1),
    };
    let mut request = request(shared.chain(own), random.random_range(fewest_tokens..45), sampling);
    request.ending.as_mut().unwrap().ignore_eos = random.random();
    request.logprobs = random.random::<bool>().then_some(0);
    request.prompt_logprobs = random.random_ratio(1, 5).then_some(0);
    // With few tokens to choose from, a reply repeats itself, and drafts are right now and then.
    if random.random() {
        request.sampling.as_mut().unwrap().logit_bias.extend([(1, 12.0), (2, 9.0)]);
    }
    request.priority = random.random_range(1..=4);
    request
}

#[test]
fn under_random_arrivals_cancels_and_pressure_outputs_hold_and_every_block_returns() {
    let (mut preemptions, mut drafted, mut accepted) = (0, 0, 0);
    for seed in 0..200 {
        let random = &mut StdRng::seed_from_u64(seed);
        let window = (seed % 4 > 1).then(|| random.random_range(1..50usize));
        let windowed_blocks = window.map_or(0, |window| window.div_ceil(16) + random.random_range(3..20));
        let limits = Limits {
            cache: CacheSize { blocks: random.random_range(8..30), window, windowed_blocks },
            cheap_tokens: random.random_range(0..24),
            max_sequences: random.random_range(1..12),
            prefill_chunk: random.random_range(1..80),
            ..ROOMY
        };
        let mut rig = Rig::new(limits, seed % 2 == 0);
        let mut clients = Vec::new();
        for _ in 0..300 {
            match random.random_range(0..20) {
                0 | 1 => {
                    let request = random_request(random);
                    clients.push((rig.submit(&request), request));
                }
                2 if !clients.is_empty() && random.random() => {
                    drop(clients.swap_remove(random.random_range(0..clients.len())))
                }
                _ => drop(rig.engine.step().unwrap()),
            }
        }
        rig.finish(clients.iter_mut().map(|(reader, _)| reader));
        while rig.engine.step().unwrap() {}

        for (reader, request) in &clients {
            assert_eq!(reader.transcript(), alone(request).transcript(), "seed {seed}: {request:?}");
        }
        assert_eq!(
            (rig.engine.available_blocks(), rig.engine.has_jobs()),
            (limits.cache.blocks + windowed_blocks, false),
            "seed {seed}"
        );
        let totals = rig.engine.activity().totals;
        preemptions += totals.preemptions;
        (drafted, accepted) = (drafted + totals.drafted_tokens, accepted + totals.accepted_tokens);
    }
    assert!(preemptions > 1000, "only {preemptions} preemptions were tested");
    assert!(accepted > 1000 && drafted - accepted > 1000, "only {accepted} of {drafted} drafts were right");
}

#[test]
fn a_sequence_holds_only_its_window_and_goes_on_from_a_cached_one() {
    let cache = CacheSize { blocks: 1000, window: Some(40), windowed_blocks: 8 };
    let mut rig = Rig::new(Limits { cache, ..ROOMY }, false);
    let long = request(0..2001, 50, json!({"temperature": 0}));
    assert_eq!(rig.run(&long).tokens(), alone(&long).tokens());
    let again = rig.run(&long);
    assert_eq!((again.events[0].cached_tokens, again.tokens()), (2000, alone(&long).tokens()));
    // The full pool still has this prefix, but its window has made way.
    assert_eq!(rig.run(&request(0..1001, 1, json!({}))).events[0].cached_tokens, 0);
}

#[test]
fn drafts_save_steps_on_a_reply_that_repeats_itself() {
    for overlaps in [false, true] {
        let steps = |cheap_tokens| {
            let mut rig = Rig::new(Limits { cheap_tokens, ..ROOMY }, overlaps);
            assert_eq!(rig.run(&request(0..9, 200, json!({"logit_bias": {"5": 100}}))).tokens(), [5; 200]);
            rig.engine.activity().steps
        };
        assert!(steps(0) == 200 && steps(6) < 45);
    }
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    for prefill_chunk in [24, 512] {
        let mut rig = Rig::new(Limits { prefill_chunk, ..ROOMY }, false);
        let mut readers: Vec<_> =
            (0..8).map(|own| rig.submit(&request((0..160).chain([own]), 1, json!({})))).collect();
        rig.finish(&mut readers);
        assert_eq!(rig.computed_tokens(), 160 + 8);
    }
}

#[test]
fn the_activity_accounts_for_every_token_and_block() {
    for overlaps in [false, true] {
        let mut rig = Rig::new(ROOMY, overlaps);
        rig.run(&request(0..40, 5, json!({})));
        let _reader = rig.submit(&request(0..50, 5, json!({})));
        let idle = Occupancy { waiting: 1, cached_blocks: 2, free_blocks: 998, ..Occupancy::default() };
        assert_eq!(rig.engine.activity().occupancy, idle);

        rig.engine.step().unwrap();
        let activity = rig.engine.activity();
        let busy = Occupancy { running: 1, used_blocks: 4, free_blocks: 996, ..Occupancy::default() };
        let totals =
            Totals { cached_tokens: 32, prefill_tokens: 40 + 18, decode_tokens: 4, ..Totals::default() };
        assert_eq!((activity.steps, activity.occupancy, activity.totals), (6, busy, totals));
    }
}

#[test]
fn blocks_of_other_weights_are_not_reused() {
    let mut rig = Rig::new(ROOMY, false);
    let mut cached = |revision| {
        rig.revision = revision;
        rig.run(&request(0..65, 1, json!({}))).events[0].cached_tokens
    };
    assert_eq!([cached("old"), cached("old"), cached("new")], [0, 64, 0]);
}

#[test]
fn beams_share_their_blocks() {
    let mut rig = Rig::new(ROOMY, false);
    let beams = rig.run(&request(0..100, 30, json!({"use_beam_search": true, "n": 4})));
    assert!(beams.events.len() == 4 && beams.events.is_sorted_by(|a, b| a.score >= b.score));
    assert_eq!(rig.computed_tokens(), 100 + 4 * 29);
}

#[test]
fn beams_take_turns_when_they_are_more_than_a_step_may_have() {
    let mut rig = Rig::new(Limits { max_sequences: 3, ..ROOMY }, false);
    let wide = request(0..20, 9, json!({"use_beam_search": true, "n": 8}));
    assert_eq!((rig.run(&wide).transcript(), rig.most_chunks.get()), (alone(&wide).transcript(), 3));
}

#[test]
fn a_stream_resumes_from_its_tokens_and_mu() {
    let sampling = json!({"seed": 5, "mirostat_mode": 1, "repetition_penalty": 1.2, "presence_penalty": 1, "dry_multiplier": 2});
    let whole_request = request(0..20, 40, sampling);
    let whole = alone(&whole_request);
    for done in 1..40 {
        let (generated, mirostat_mu) = (whole.tokens()[..done].to_vec(), whole.events[done - 1].mirostat_mu);
        assert_eq!(
            alone(&RunRequest { generated, mirostat_mu, ..whole_request.clone() }).tokens(),
            whole.tokens()[done..]
        );
    }
}

#[test]
fn a_reader_that_stops_holds_up_nobody_and_loses_nothing() {
    for overlaps in [false, true] {
        let mut rig = Rig::new(Limits { cache: CacheSize::plain(32), max_sequences: 1, ..ROOMY }, overlaps);
        let long = request(0..10, 500, json!({"seed": 1}));
        let mut stalled = rig.submit(&long);
        assert_eq!(rig.run(&request(5..15, 500, json!({}))).tokens().len(), 500);

        while rig.engine.step().unwrap() {}
        stalled.read();
        assert!(stalled.tokens().len() < 200, "the engine ran on without its reader");
        rig.finish([&mut stalled]);
        assert_eq!(stalled.tokens(), alone(&long).tokens());
    }
}

#[test]
fn a_cancelled_prompt_is_not_computed_further() {
    let mut rig = Rig::new(Limits { prefill_chunk: 50, ..ROOMY }, false);
    let reader = rig.submit(&request(0..2000, 1, json!({})));
    rig.engine.step().unwrap();
    drop(reader);
    assert!(!rig.engine.step().unwrap());
    assert_eq!((rig.computed_tokens(), rig.engine.available_blocks()), (50, ROOMY.cache.blocks));
}

fn with_priority(priority: Priority, tokens: u32) -> RunRequest {
    RunRequest { priority: priority.into(), ..request([priority as u32], tokens, json!({})) }
}

#[test]
fn a_higher_priority_overtakes_the_queue_and_the_running() {
    let mut rig = Rig::new(Limits { max_sequences: 1, ..ROOMY }, false);
    let mut running = rig.submit(&with_priority(Priority::Low, 50));
    rig.engine.step().unwrap();
    let mut queued = rig.submit(&with_priority(Priority::Normal, 50));
    assert_eq!(rig.run(&with_priority(Priority::Critical, 50)).tokens().len(), 50);

    running.read();
    queued.read();
    assert_eq!((running.tokens().len(), queued.tokens().len()), (1, 0));
    rig.finish([&mut queued]);
    running.read();
    assert_eq!(running.tokens().len(), 1);
}

#[test]
fn a_full_queue_sheds_the_lowest_priority() {
    let mut rig = Rig::new(Limits { max_waiting: 2, ..ROOMY }, false);
    let mut readers = [Priority::Normal, Priority::Low, Priority::High, Priority::Normal]
        .map(|p| rig.submit(&with_priority(p, 3)));
    rig.finish(&mut readers);
    let shed = Some(Code::ResourceExhausted);
    assert_eq!(readers.map(|reader| reader.refusal), [None, shed, None, shed]);
}

#[test]
fn a_request_that_waits_too_long_is_shed_but_a_resumed_one_is_not() {
    let mut rig = Rig::new(Limits { queue_timeout: std::time::Duration::ZERO, ..ROOMY }, false);
    let fresh = request(0..5, 4, json!({}));
    assert_eq!(rig.run(&fresh).refusal, Some(Code::ResourceExhausted));
    assert_eq!(rig.run(&RunRequest { generated: vec![1], ..fresh }).tokens().len(), 3);
}
