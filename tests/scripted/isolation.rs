//! What one request does must not reach another.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use serde_json::json;

use crate::{
    model::{BROKEN, SLOW},
    stage::Stage,
};

#[tokio::test]
async fn logits_that_are_not_numbers_end_only_their_own_request() {
    let stage = Stage::new("").await;
    let (broken, sound) = tokio::join!(stage.whole(BROKEN, json!({})), stage.chat("all is well", json!({})));
    assert!(broken["error"]["message"].as_str().unwrap().contains("not finite"));
    assert_eq!(sound.content, "all is well");
}

#[tokio::test]
async fn a_client_that_leaves_during_prefill_cancels_it() {
    let stage = Stage::new("").await;
    for (stream, first) in [(false, 2), (true, 3)] {
        let prompt = [vec![first], vec![SLOW; 500_000]].concat();
        let (before, body) = (stage.computed.load(Relaxed), json!({"prompt": prompt, "stream": stream}));
        let has_begun = async {
            while stage.computed.load(Relaxed) == before {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::select! {
            _ = stage.post("/v1/completions", &body) => panic!("the prompt was computed at once"),
            () = has_begun => {}
        }
        // This one is due later, so it would have to wait for the whole prompt.
        assert_eq!(stage.chat("next", json!({})).await.content, "next");
        assert!(stage.computed.load(Relaxed) - before < 250_000);
    }
}

#[tokio::test]
async fn clients_that_stop_reading_stall_no_other() {
    let stage = Stage::new("").await;
    let endless =
        json!({"prompt": "x", "max_tokens": 1_000_000, "ignore_eos": true, "logprobs": 20, "stream": true});
    let mut unread = Vec::new();
    for _ in 0..3 {
        unread.push(stage.post("/v1/completions", &endless).await);
    }
    let mut computed = usize::MAX;
    while std::mem::replace(&mut computed, stage.computed.load(Relaxed)) != computed {
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
    assert_eq!(stage.chat("still served", json!({})).await.content, "still served");
    assert!(unread[0].chunk().await.unwrap().is_some());
}
