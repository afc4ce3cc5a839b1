//! Stop strings and stop tokens that meet special tokens.

use serde_json::json;

use crate::{protocols::HARMONY, stage::Stage};

#[tokio::test]
async fn a_stop_string_sees_special_tokens_spelled_out() {
    let stage = Stage::new("").await;
    for (stop, content) in
        [("<other>", "a\nb"), ("b<other>c", "a\n"), ("bc", "a\nbcd"), ("<other>x", "a\nbcd")]
    {
        assert_eq!(
            stage.chat("a\nb<other>cd", json!({"stop": stop})).await.parts(),
            ["", content, "stop"],
            "{stop}"
        );
    }
}

#[tokio::test]
async fn a_protocols_mask_leaves_the_callers_stops_open() {
    let stage = Stage::new(HARMONY).await;
    let script = "<|channel|>final<|message|>Yes.<other>No.";
    let token: u32 = stage.token("<other>").parse().unwrap();
    for fields in [json!({"stop": "<other>"}), json!({"stop_token_ids": [token]})] {
        assert_eq!(stage.chat(script, fields).await.raw, script.trim_end_matches("No."));
    }
}

#[tokio::test]
async fn a_control_token_is_matched_only_as_a_whole() {
    let stage = Stage::new(HARMONY).await;
    let script =
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>The end.";
    assert_eq!(stage.chat(script, json!({"stop": ["end", "<"]})).await.parts(), ["hm", "The ", "stop"]);
    assert_eq!(stage.chat(script, json!({"stop": "<|end|>"})).await.parts(), ["hm", "", "stop"]);
}
