//! What Weft itself costs around a model: routing, streaming, memory and constraints.
//!
//! With the argument `telemetry`, it measures what that costs instead.

mod rig;
mod telemetry;

use std::{
    mem::ManuallyDrop,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use tonic::transport::Channel;
use weft_core::blocks::BlockHash;
use weft_proto::{
    internal::v1::{RunRequest, worker_client::WorkerClient},
    v1::{Ending, GenerateRequest, Structure, inference_client::InferenceClient},
};
use weft_router::{Policy, Prompt, Table};

use self::rig::{ROUTER_THREAD, Rig, cpu_time, resident_mebibytes};

/// Only its tokenizer is used.
const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const STREAMS: usize = 1000;

type Client = InferenceClient<Channel>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("telemetry") => return telemetry::compare().await,
        Some(telemetry::SERVE) => return telemetry::serve().await,
        _ => {}
    }
    decision();
    // Its runtimes may not be dropped inside this one.
    let rig = ManuallyDrop::new(Rig::start(MODEL).await?);
    let client = InferenceClient::connect(rig.grpc.clone()).await?;
    latency(&rig, &client).await?;
    throughput(&rig, &client).await?;
    memory(&client).await?;
    constraints(&client).await
}

fn request(topic: u32, tokens: u32) -> GenerateRequest {
    let ending = Ending { max_tokens: Some(tokens), ..Ending::default() };
    GenerateRequest {
        token_ids: (0..128).map(|at| topic / (at + 1) % 40_000).collect(),
        ending: Some(ending),
        ..GenerateRequest::default()
    }
}

async fn median<T>(runs: usize, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..runs {
        let began = Instant::now();
        attempt().await?;
        times.push(began.elapsed());
    }
    times.sort();
    Ok(times[runs / 2])
}

/// All workers share a system prompt, and each holds 20 conversations that go on from it.
fn decision() {
    let (mut table, random) = (Table::new(Policy::Prefix), &mut StdRng::seed_from_u64(0));
    let conversation = |number: u32| [vec![0; 2000], vec![number + 1; 6000]].concat();
    let prompt = |tokens: &[u32]| Prompt::new(BlockHash::root("", b""), tokens);
    (0..1000).for_each(|_| _ = table.add());
    for number in 0..20_000 {
        table.dispatch(&prompt(&conversation(number)), |slot| slot == number % 1000);
    }
    let prompts: Vec<_> = (0..2000).map(|_| conversation(random.random_range(0..40_000))).collect();
    let began = Instant::now();
    for tokens in &prompts {
        let ticket = table.dispatch(&prompt(tokens), |_| true).expect("there are workers");
        table.release(ticket);
    }
    println!(
        "hash, route and release 8,000 tokens at 1,000 workers: {:.0?}",
        began.elapsed() / prompts.len() as u32
    );
}

async fn latency(rig: &Rig, client: &Client) -> Result<()> {
    let GenerateRequest { token_ids, ending, .. } = request(0, 1);
    let run = RunRequest {
        revision: rig.revision.clone(),
        prompt: token_ids.clone(),
        ending,
        ..RunRequest::default()
    };
    let (mut worker, http) =
        (WorkerClient::connect(rig.worker.clone()).await?, reqwest::Client::builder().no_proxy().build()?);
    let direct =
        median(2000, async || Ok(worker.run(run.clone()).await?.into_inner().message().await?)).await?;
    let by_grpc = median(2000, async || Ok(client.clone().generate(request(0, 1)).await?)).await?;
    let post = http
        .post(format!("{}/v1/completions", rig.http))
        .json(&json!({"prompt": token_ids, "max_tokens": 1}));
    let by_http = median(2000, async || {
        Ok(post.try_clone().expect("the body is bytes").send().await?.error_for_status()?.bytes().await?)
    })
    .await?;
    println!("first token: {direct:.0?} from the worker, {by_grpc:.0?} by gRPC, {by_http:.0?} by HTTP");
    Ok(())
}

async fn throughput(rig: &Rig, client: &Client) -> Result<()> {
    const TOKENS: u32 = 500;
    let report = |api, before| {
        let seconds = (cpu_time(|name| name == ROUTER_THREAD) - before).as_secs_f64();
        println!(
            "{STREAMS} {api} streams: {:.0} tokens a second of the router's CPU time",
            STREAMS as f64 * f64::from(TOKENS) / seconds
        );
    };
    let before = cpu_time(|name| name == ROUTER_THREAD);
    let by_grpc = async |topic| {
        anyhow::Ok(client.clone().generate_stream(request(topic, TOKENS)).await?.into_inner().count().await)
    };
    try_join_all((0..STREAMS as u32).map(by_grpc)).await?;
    report("gRPC", before);

    let (before, http) =
        (cpu_time(|name| name == ROUTER_THREAD), reqwest::Client::builder().no_proxy().build()?);
    let by_http = async |topic| {
        let body = json!({"prompt": request(topic, 0).token_ids, "max_tokens": TOKENS, "stream": true});
        http.post(format!("{}/v1/completions", rig.http))
            .json(&body)
            .send()
            .await?
            .error_for_status()?
            .bytes()
            .await
    };
    try_join_all((0..STREAMS as u32).map(by_http)).await?;
    report("HTTP", before);
    Ok(())
}

async fn memory(client: &Client) -> Result<()> {
    let mut sizes = Vec::new();
    for round in 0..5 {
        let send = async |number: u32| {
            let is_cancelled = number.is_multiple_of(3);
            let pieces =
                client.clone().generate_stream(request(number, if is_cancelled { 4000 } else { 8 })).await?;
            anyhow::Ok(pieces.into_inner().take(if is_cancelled { 1 } else { usize::MAX }).count().await)
        };
        stream::iter(round * 20_000..(round + 1) * 20_000)
            .map(send)
            .buffer_unordered(32)
            .try_collect::<Vec<_>>()
            .await?;
        sizes.push(resident_mebibytes());
    }
    println!("MiB after each 20,000 requests, a third of them cancelled: {sizes:?}");
    Ok(())
}

async fn constraints(client: &Client) -> Result<()> {
    let object = |members: Value| json!({"type": "object", "required": members.as_object().map(|all| all.keys().collect::<Vec<_>>()), "properties": members, "additionalProperties": false});
    let text = json!({"type": "string", "maxLength": 24});
    let six = object(
        json!({"name": text, "age": {"type": "integer", "minimum": 0, "maximum": 120}, "city": text, "job": {"enum": ["nurse", "farmer"]}, "married": {"type": "boolean"}, "hobbies": {"type": "array", "items": text}}),
    );
    let deep = (0..20).fold(json!({"type": "boolean"}), |inner, _| object(json!({"inner": inner})));
    let schema = |schema: Value| Structure { json: Some(schema.to_string()), ..Structure::default() };
    let options = Structure {
        choice: (0..10_000).map(|number| format!("product {number} of the catalogue")).collect(),
        ..Structure::default()
    };
    let cases = [
        ("no constraint", Structure::default()),
        ("the first constraint", Structure { json_object: true, ..Structure::default() }),
        ("a six-field schema", schema(six)),
        ("a 20-deep schema", schema(deep)),
        ("a 10,000-option choice", options),
    ];
    for (name, structure) in cases {
        let send = async || {
            Ok(client
                .clone()
                .generate(GenerateRequest { structure: Some(structure.clone()), ..request(0, 1) })
                .await?)
        };
        let (first, before) = (median(1, send).await?, cpu_time(|_| true));
        median(200, send).await?;
        println!(
            "{name}: first token after {first:.1?}; once cached, {:.0?} of CPU a request",
            (cpu_time(|_| true).saturating_sub(before)) / 200
        );
    }
    Ok(())
}
