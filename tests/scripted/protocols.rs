//! Protocols, start modes and boundaries, against a model that tries to break them.

use serde_json::{Value, json};

use crate::{
    constraints::{flag_schema, with},
    stage::{EOS, Stage},
};

const OK: &str = r#"{"ok": true}"#;
const FALLBACK: &str = r#"{"ok": false}"#;
pub const THINK: &str = "assistant{% if enable_thinking is false %}<think></think>{% endif %}";
const OPEN_THINK: &str = "assistant<think>{# </think> #}";
pub const GEMMA: &str = "{% if enable_thinking %}<|think|>{% endif %}assistant{# <|channel> #}";
pub const HARMONY: &str = "<|start|>assistant{# <|channel|> <|call|> <|return|> #}";

fn thinking(is_on: bool) -> Value {
    json!({"chat_template_kwargs": {"enable_thinking": is_on}})
}

fn starting(start: Value) -> Value {
    with(flag_schema(), json!({"structured_output_start": start}))
}

#[tokio::test]
async fn with_thinking_off_the_mask_applies_from_the_first_token() {
    let reply = Stage::new(THINK)
        .await
        .chat("<think></think>Let me think.", with(flag_schema(), thinking(false)))
        .await;
    assert_eq!(reply.raw, format!("{FALLBACK}{EOS}"));
}

#[tokio::test]
async fn reasoning_is_free_and_the_answer_is_constrained() {
    for template in [THINK, OPEN_THINK] {
        let stage = Stage::new(template).await;
        let script = format!("<think>{{\"no\": 1}} </thin </think>{OK}");
        assert_eq!(stage.chat(&script, flag_schema()).await.parts(), ["{\"no\": 1} </thin ", OK, "stop"]);
        assert_eq!(
            stage.chat("<think>hm</think>Sure!", flag_schema()).await.parts(),
            ["hm", FALLBACK, "stop"]
        );
        assert_eq!(stage.chat("<think>hm</think>Sure!", json!({})).await.parts(), ["hm", "Sure!", "stop"]);
    }
}

#[tokio::test]
async fn markup_inside_a_constrained_answer_is_text() {
    let text = r#""<think>a</think><tool_call>""#;
    let fields = json!({"structured_outputs": {"json": {"type": "string"}}});
    assert_eq!(
        Stage::new(THINK).await.chat(&format!("<think></think>{text}"), fields).await.parts(),
        ["", text, "stop"]
    );
}

#[tokio::test]
async fn reasoning_cannot_eat_the_answer() {
    let stage = Stage::new(OPEN_THINK).await;
    let rambling = json!({"logit_bias": {stage.token("z"): 100, stage.token(EOS): 99}, "max_tokens": 100});
    let reserved = stage.chat("", with(flag_schema(), rambling.clone())).await;
    assert_eq!(reserved.parts(), ["z".repeat(50 - "</think>".len()).as_str(), FALLBACK, "stop"]);

    let budget = json!({"thinking_token_budget": 5});
    assert_eq!(
        stage.chat("", with(with(flag_schema(), rambling), budget.clone())).await.parts(),
        ["zzzzz", FALLBACK, "stop"]
    );
    assert!(stage.chat("<think>on and on", budget.clone()).await.raw.starts_with("on an</think>"));
    assert!(Stage::new("").await.refusal(budget).await.contains("needs a model that reasons"));
}

#[tokio::test]
async fn the_caller_can_set_each_start_mode() {
    let stage = Stage::new(OPEN_THINK).await;
    assert_eq!(
        stage.chat("<think>hm", starting(json!({"mode": "immediate"}))).await.parts(),
        ["", FALLBACK, "stop"]
    );

    let stage = Stage::new("").await;
    let delimited = starting(json!({"mode": "after_delimiter", "delimiter": "==>"}));
    assert_eq!(
        stage.chat(&format!("so{EOS}"), with(delimited.clone(), json!({"max_tokens": 80}))).await.content,
        FALLBACK
    );
    assert_eq!(stage.chat(&format!("a=b ===>{OK}"), delimited).await.parts(), ["a=b =", OK, "stop"]);

    let envelope = json!({"mode": "after_reasoning_envelope", "opening": "[[", "closing": "]]"});
    assert_eq!(
        stage.chat(&format!("[[a]b]]{OK}"), starting(envelope.clone())).await.parts(),
        ["a]b", OK, "stop"]
    );
    let silent = starting(with(envelope.clone(), json!({"allow_reasoning": false})));
    assert_eq!(stage.chat("[[a", silent).await.raw, format!("[[]]{FALLBACK}{EOS}"));

    for (start, cause) in [
        (with(envelope, json!({"closing": ""})), "structured_output_start.closing must be a text of 1"),
        (json!({"mode": "harmony_final"}), "does not use Harmony"),
        (json!({"mode": "immediate", "delimiter": "x"}), "delimiter has no meaning in mode immediate"),
    ] {
        assert!(stage.refusal(starting(start)).await.contains(cause));
    }
}

#[tokio::test]
async fn gemma_thinks_in_its_channel_or_emits_it_empty() {
    let stage = Stage::new(GEMMA).await;
    let script = format!("<|channel>thought\nhm<channel|>{OK}");
    assert_eq!(stage.chat(&script, with(flag_schema(), thinking(true))).await.parts(), ["hm", OK, "stop"]);
    assert_eq!(stage.chat(&script, thinking(true)).await.parts(), ["hm", OK, "stop"]);
    assert_eq!(
        stage.chat(&script, flag_schema()).await.raw,
        format!("<|channel>thought\n<channel|>{FALLBACK}{EOS}")
    );
    let stray = stage.chat("a", json!({"logit_bias": {stage.token("<other>"): 100}})).await;
    assert_eq!(stray.raw, format!("a{EOS}"));
}

#[tokio::test]
async fn harmony_ends_in_a_final_message_and_return() {
    let stage = Stage::new(HARMONY).await;
    let analysis = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant";
    let last = format!("<|channel|>final<|message|>{OK}<|return|>");
    for (script, reasoning) in [(format!("{analysis}{last}"), "hm"), (last.clone(), "")] {
        let constrained = stage.chat(&script, flag_schema()).await;
        assert_eq!((constrained.parts(), &constrained.raw), ([reasoning, OK, "stop"], &script));
        assert_eq!(stage.chat(&script, json!({})).await, constrained);
    }
    let unruly = json!({"logit_bias": {stage.token("<|call|>"): 100, stage.token("<|start|>"): 100}});
    let reply = stage.chat(&format!("{analysis}<|channel|>commentary"), with(flag_schema(), unruly)).await;
    assert_eq!(reply.raw, format!("{analysis}<|channel|>final<|message|>{FALLBACK}<|return|>"));
}

#[tokio::test]
async fn a_reply_cannot_end_inside_open_reasoning_or_on_white_space() {
    let stage = Stage::new(OPEN_THINK).await;
    let hasty = json!({"logit_bias": {stage.token(EOS): 100}});
    assert_eq!(
        stage.chat("<think>hm</think> \nYes", hasty.clone()).await.raw,
        format!("hm</think> \nY{EOS}")
    );
    let anywhere = with(hasty, json!({"response_completion_boundary": {"mode": "immediate"}}));
    assert_eq!(stage.chat("<think>hm", anywhere).await.raw, EOS);
}

#[tokio::test]
async fn an_alternate_envelope_completes_a_reply_and_is_counted() {
    let stage = Stage::new("").await;
    let boundary = |opening, most| {
        let envelope = json!({"opening": opening, "closing": "))", "max_envelopes": most});
        json!({"response_completion_boundary": {"mode": "after_delimiter_and_payload", "delimiter": "=>", "alternate_envelope": envelope}})
    };
    let hasty = with(boundary("((", 2), json!({"logit_bias": {stage.token(EOS): 100}}));
    assert_eq!(stage.chat("a((b))c", hasty.clone()).await.content, "a((b))");
    assert_eq!(stage.chat("a((=>b))c", hasty).await.content, "a((=>b))");
    assert_eq!(stage.chat("((a))((b))((c))", boundary("((", 2)).await.content, "((a))((b))(");
    assert!(stage.refusal(boundary("((", 0)).await.contains("max_envelopes must be at least 1"));
    assert!(stage.refusal(boundary("", 1)).await.contains("alternate_envelope.opening must be"));
}
