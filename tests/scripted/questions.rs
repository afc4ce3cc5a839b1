//! Typed questions, against a model that recites the context as its reply.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use crate::{
    constraints::with,
    protocols::{GEMMA, HARMONY, THINK},
    stage::Stage,
};

async fn ask(stage: &Stage, context: &str, questions: Value, settings: Value) -> Value {
    let body = with(json!({"context": context, "questions": questions}), settings);
    stage.post("/v1/ask", &body).await.json().await.unwrap()
}

async fn answer(stage: &Stage, context: &str, question: Value) -> Value {
    let response = ask(stage, context, json!({"a": question}), json!({})).await;
    response["answers"].get("a").unwrap_or_else(|| panic!("{response}")).clone()
}

#[tokio::test]
async fn a_value_keeps_its_type() {
    let stage = Stage::new("assistant").await;
    let item = json!({"type": "object", "properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}});
    for (question, value) in [
        (json!({"type": "string", "enum": ["1", "10", "\"}"]}), json!("\"}")),
        (json!({"type": "integer", "enum": [10, 1, 100]}), json!(1)),
        (json!({"type": "integer", "enum": [1, 10, 100]}), json!(10)),
        (json!({"type": "number", "enum": [2, 2.5]}), json!(2.5)),
        (json!({"type": "string", "enum": ["only"]}), json!("only")),
        (json!({"type": "boolean"}), json!(false)),
        (json!({"type": "boolean", "enum": [true, false], "permutations": "all"}), json!(false)),
        (json!({"type": ["boolean", "null"]}), json!(null)),
        (json!({"type": ["string", "null"], "enum": ["x"]}), json!(null)),
        (json!({"type": ["null", "string"]}), json!(null)),
        (json!({"type": "string"}), json!("é } \"")),
        (json!({"type": "integer"}), json!(-240)),
        (json!({"type": "number"}), json!(0.25)),
        (json!({"type": "array", "items": {"type": "integer"}}), json!([7])),
    ] {
        assert_eq!(answer(&stage, &format!(r#"{{"a": {value}}}"#), question).await, value);
    }
    assert_eq!(answer(&stage, r#"{"a": {"n": 3}}"#, item).await, json!({"n": 3}));
}

#[tokio::test]
async fn any_name_can_be_a_field() {
    let stage = Stage::new("assistant").await;
    let name = "%json {} \"é\\\n";
    let context = format!("{{{}: 5}}", json!(name));
    let response = ask(&stage, &context, json!({name: {"type": "integer"}}), json!({})).await;
    assert_eq!(response["answers"][name], 5, "{response}");
}

#[tokio::test]
async fn an_open_field_keeps_its_bounds_and_is_never_cut() {
    let stage = Stage::new("assistant").await;
    let context = r#"{"a": "abcdefghijklmnop"}"#;
    assert_eq!(answer(&stage, context, json!({"type": "string", "maxLength": 3})).await, "abc");
    let response = ask(&stage, context, json!({"a": {"type": "string"}}), json!({"max_tokens": 12})).await;
    assert_eq!(response["error"]["param"], "questions.a");
    assert!(response["error"]["message"].as_str().unwrap().contains("ran out of tokens"));
}

#[tokio::test]
async fn a_tie_goes_to_the_earlier_candidate_in_the_given_order() {
    let stage = Stage::new("assistant").await;
    for given in [["x", "y", "z"], ["z", "x", "y"]] {
        for permutations in [json!(1), json!("all")] {
            let question = json!({"type": "string", "enum": given, "permutations": permutations});
            assert_eq!(answer(&stage, "none of them", question).await, given[0]);
        }
    }
}

#[tokio::test]
async fn sampling_draws_candidates_and_open_fields_by_the_seed() {
    let stage = Stage::new("assistant").await;
    let questions =
        json!({"a": {"type": "string", "enum": ["x", "y"]}, "b": {"type": "string", "pattern": "^[xy]$"}});
    let mut firsts = [0, 0];
    for seed in 0..60 {
        let settings = json!({"mode": "sample", "seed": seed});
        let answers = ask(&stage, "-", questions.clone(), settings.clone()).await["answers"].take();
        assert_eq!(ask(&stage, "-", questions.clone(), settings).await["answers"], answers);
        firsts = [firsts[0] + u32::from(answers["a"] == "x"), firsts[1] + u32::from(answers["b"] == "x")];
    }
    assert!(firsts.iter().all(|count| (15..=45).contains(count)), "{firsts:?}");
}

#[tokio::test]
async fn a_reasoning_model_thinks_first_only_if_asked_to() {
    let value = r#"{"a": 27}"#;
    let harmony = "<|channel|>analysis<|message|>hmmm<|end|><|start|>assistant<|channel|>final<|message|>";
    for (template, thought) in
        [(THINK, "<think>hmmm</think>"), (GEMMA, "<|channel>thought\nhmmm<channel|>"), (HARMONY, harmony)]
    {
        let stage = Stage::new(template).await;
        for question in [json!({"type": "integer"}), json!({"type": "integer", "enum": [14, 27]})] {
            // The model gets to the value in its script only by way of the thought.
            let context = format!("{thought}{value}");
            let thinking = with(question.clone(), json!({"thinking": true}));
            assert_eq!(answer(&stage, &context, thinking.clone()).await, 27, "{template}");
            assert_ne!(answer(&stage, &context, question).await, 27, "{template}");
            let hurried =
                ask(&stage, &context, json!({"a": thinking}), json!({"thinking_token_budget": 1})).await;
            assert!(hurried["answers"]["a"].as_i64().is_some_and(|value| value != 27), "{hurried}");
        }
    }
}

#[tokio::test]
async fn without_thinking_candidates_are_scored_where_the_payload_starts() {
    for (template, lead) in
        [(GEMMA, "<|channel>thought\n<channel|>"), (HARMONY, "<|channel|>final<|message|>")]
    {
        let (stage, context) = (Stage::new(template).await, format!(r#"{lead}{{"a": 27}}"#));
        assert_eq!(answer(&stage, &context, json!({"type": "integer", "enum": [14, 27]})).await, 27);
    }
}

#[tokio::test]
async fn the_context_is_computed_once_for_all_fields_and_orders() {
    let stage = Stage::new("assistant").await;
    let question = json!({"type": "string", "enum": ["w", "x", "y", "z"], "permutations": 8});
    let questions = (0..8).map(|index| (index.to_string(), question.clone())).collect();
    let usage = &ask(&stage, &"c".repeat(20_000), questions, json!({})).await["usage"];
    let computed = stage.computed.load(Relaxed) as u64;
    assert!(computed < 20_000 + 64 * 160, "{computed}");
    assert_eq!(usage["prompt_tokens"].as_u64().unwrap() - usage["cached_tokens"].as_u64().unwrap(), computed);
}

#[tokio::test]
async fn a_large_call_lets_others_through() {
    let stage = Stage::new("assistant").await;
    let options: Vec<_> = "uvwxyz".chars().map(|letter| letter.to_string().repeat(100)).collect();
    let question = json!({"type": "string", "enum": options, "permutations": "all"});
    let large = ask(&stage, "-", json!({"a": question}), json!({}));
    let small = async {
        while stage.computed.load(Relaxed) < 2000 {
            tokio::task::yield_now().await;
        }
        assert_eq!(answer(&stage, r#"{"a": false}"#, json!({"type": "boolean"})).await, false);
    };
    tokio::select! {
        _ = large => panic!("the small call waited for the whole of the large one"),
        () = small => {}
    }
    // Each of the 720 orders ends in at least 200 tokens of its own.
    assert!(stage.computed.load(Relaxed) < 720 * 200 / 2);
}

#[tokio::test]
async fn a_schema_error_names_its_field_before_any_model_work() {
    let stage = Stage::new("assistant").await;
    let listed = |options: Value, more| with(json!({"type": "integer", "enum": options}), more);
    let range = |count| Value::from_iter(0..count);
    let cases = [
        (json!("boolean"), ""),
        (json!({}), ".type"),
        (json!({"type": "text"}), ".type"),
        (json!({"type": ["string", "integer"]}), ".type"),
        (json!({"type": "string", "instructions": 1}), ".instructions"),
        (json!({"type": "string", "instructions": "x".repeat(70_000)}), ""),
        (json!({"type": "string", "return_probabilities": true}), ".return_probabilities"),
        (json!({"type": "boolean", "return_probabilities": "yes"}), ".return_probabilities"),
        (json!({"type": "boolean", "return_probability": true}), ".return_probability"),
        (json!({"type": "boolean", "permutations": 2}), ".permutations"),
        (json!({"type": "string", "permutations": 1}), ".permutations"),
        (json!({"type": "string", "minimum": 1}), ".minimum"),
        (json!({"type": "array", "items": {"$ref": "#/nothing"}}), ""),
        (json!({"type": "string", "thinking": true}), ".thinking"),
        (json!({"type": "string", "depends_on": ["nobody"]}), ".depends_on"),
        (json!({"type": "string", "depends_on": ["bad"]}), ".depends_on"),
        (json!({"type": "string", "depends_on": ["last"]}), ".depends_on"),
        (json!({"type": "string", "depends_on": "good"}), ".depends_on"),
        (json!({"type": "number", "enum": [1, 1.0]}), ".enum"),
        (json!({"type": ["string", "null"], "enum": ["null"]}), ".enum"),
        (listed(json!([]), json!({})), ".enum"),
        (listed(json!([1, 1]), json!({})), ".enum"),
        (listed(json!([1, "2"]), json!({})), ".enum"),
        (listed(json!([1, 2.5]), json!({})), ".enum"),
        (listed(json!([1, null]), json!({})), ".enum"),
        (listed(range(513), json!({})), ".enum"),
        (listed(range(2), json!({"maximum": 1})), ".maximum"),
        (listed(range(2), json!({"permutations": 0})), ".permutations"),
        (listed(range(2), json!({"permutations": 1.5})), ".permutations"),
        (listed(range(2), json!({"permutations": true})), ".permutations"),
        (listed(range(7), json!({"permutations": "all"})), ".permutations"),
        (listed(range(512), json!({"permutations": 720})), ""),
        (json!({"type": "string", "pattern": "(unclosed"}), ""),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), ""),
    ];
    for (bad, key) in cases {
        let questions = json!({"good": {"type": "boolean"}, "bad": bad, "last": {"type": "boolean", "depends_on": ["bad"]}});
        let response = ask(&stage, "text", questions, json!({})).await;
        assert_eq!(response["error"]["param"], format!("questions.bad{key}"), "{response}");
    }

    let flag = json!({"type": "boolean"});
    let backwards = json!({"a": {"type": "boolean", "depends_on": ["b"]}, "b": flag});
    for (settings, field) in [
        (json!({"questions": {}}), "questions"),
        (
            json!({"questions": Value::from_iter((0..65).map(|index| (index.to_string(), flag.clone())))}),
            "questions",
        ),
        (json!({"questions": backwards, "execution": "sequential"}), "questions.a.depends_on"),
        (json!({"mode": "best"}), "mode"),
        (json!({"mode": "sample", "temperature": 0}), "temperature"),
        (json!({"execution": "parallel"}), "execution"),
        (json!({"max_tokens": 0}), "max_tokens"),
        (json!({"thinking_token_budget": 5}), "thinking_token_budget"),
        (json!({"top_p": 0.5}), "top_p"),
        (json!({"context": "x".repeat(1 << 20)}), "context"),
    ] {
        let response = ask(&stage, "text", json!({"a": flag}), settings).await;
        assert_eq!(response["error"]["param"], field, "{response}");
    }
    assert_eq!(stage.computed.load(Relaxed), 0);
}
