//! A worker fails at every point of every kind of request.

use std::sync::atomic::Ordering::Relaxed;

use futures::future::join_all;
use serde_json::{Value, json};

use crate::{
    constraints::{flag_schema, with},
    model::POISON,
    protocols::THINK,
    stage::Stage,
};

async fn outcome(path: &str, request: &Value, fail_at: usize) -> (Value, usize) {
    let stage = Stage::with_workers(THINK, 2).await;
    stage.fail_at.store(fail_at, Relaxed);
    let mut reply: Value = stage.post(path, request).await.json().await.unwrap();
    assert!(reply["error"].is_null(), "failing at {fail_at}: {reply}");
    (reply["choices"].take(), stage.computed.load(Relaxed))
}

#[tokio::test(flavor = "multi_thread")]
async fn wherever_a_worker_fails_the_reply_is_the_undisturbed_one() {
    let chat = json!({"messages": [{"role": "user", "content": "<think>hm</think>{}"}], "max_tokens": 80, "seed": 1});
    let free = json!({"prompt": "abc", "max_tokens": 14, "ignore_eos": true, "seed": 1, "temperature": 3});
    let requests = [
        (
            "/v1/chat/completions",
            with(with(chat, flag_schema()), json!({"logprobs": true, "temperature": 2})),
        ),
        ("/v1/completions", with(free.clone(), json!({"mirostat_mode": 2, "mirostat_eta": 1, "n": 2}))),
        (
            "/v1/completions",
            with(free.clone(), json!({"frequency_penalty": 1, "dry_multiplier": 2, "stop": "}}}}}"})),
        ),
        ("/v1/completions", with(free.clone(), json!({"use_beam_search": true, "n": 3, "temperature": 1}))),
        ("/v1/completions", with(free, json!({"prompt": "long ".repeat(130), "echo": true, "logprobs": 1}))),
    ];
    for (path, request) in requests {
        let (undisturbed, computed) = outcome(path, &request, usize::MAX).await;
        let points = (0..computed).rev().take(36).step_by(3).chain([0, computed / 2]);
        for (reply, _) in join_all(points.map(|fail_at| outcome(path, &request, fail_at))).await {
            assert_eq!(reply, undisturbed);
        }
    }
}

#[tokio::test]
async fn a_poisonous_request_is_stopped_before_it_takes_the_fleet() {
    // A dying worker's stream and its watch end in either order, so this takes several tries to see both.
    for _ in 0..20 {
        let stage = Stage::with_workers("", 5).await;
        let reply: Value =
            stage.post("/v1/completions", &json!({"prompt": [POISON, POISON]})).await.json().await.unwrap();
        assert_eq!(reply["error"]["message"], "3 workers failed during this request, so it is given up");
        assert_eq!(stage.chat("still served", json!({})).await.content, "still served");
    }
}
