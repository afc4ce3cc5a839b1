//! Constraints, against a model that tries to break them.

use serde_json::{Value, json};

use crate::stage::{EOS, Stage};

pub fn schema(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "test", "schema": schema}}})
}

pub fn with(mut fields: Value, more: Value) -> Value {
    fields.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    fields
}

pub fn flag_schema() -> Value {
    schema(
        json!({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": false}),
    )
}

#[tokio::test]
async fn white_space_cannot_eat_the_budget() {
    let stage = Stage::new("").await;
    let blank = json!({"logit_bias": {stage.token("\n"): 100, stage.token(" "): 99}, "max_tokens": 64});
    assert_eq!(
        stage.chat("", with(flag_schema(), blank.clone())).await.parts(),
        ["", r#"{"ok": false}"#, "stop"]
    );
    let embedded =
        json!({"structured_outputs": {"grammar": r#"start: "=" %json {"type": "array", "maxItems": 0}"#}});
    assert_eq!(stage.chat("", with(embedded, blank)).await.content, "=[]");
}

#[tokio::test]
async fn keywords_hold_alone_and_together() {
    let stage = Stage::new("").await;
    let pet =
        |kind| json!({"type": "object", "properties": {"kind": {"const": kind}, "n": {"type": "integer"}}});
    let either = json!({"type": "object", "properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]});
    let conditional = json!({
        "type": "object", "properties": {"unit": {"type": "string"}, "n": {"type": "integer"}}, "required": ["unit", "n"],
        "if": {"properties": {"unit": {"const": "%"}}}, "then": {"properties": {"n": {"maximum": 100}}},
    });
    let cases = [
        (json!({"type": "array", "items": {"const": 1}, "maxItems": 1}), "[1]", "[1, 1]"),
        (json!({"type": "string", "pattern": "^a+$", "maxLength": 3}), r#""aaa""#, r#""aaaa""#),
        (json!({"type": "number", "minimum": 0.25, "maximum": 0.3}), "0.27", "0.31"),
        (json!({"type": "number", "minimum": 0.25, "maximum": 0.3}), "0.25", "0.2"),
        (json!({"type": "integer", "multipleOf": 17}), "51", "52"),
        (json!({"type": "string", "pattern": r"^\d$"}), r#""7""#, r#""٧""#),
        (json!({"type": "string", "format": "date"}), r#""2024-02-29""#, r#""2024-13-01""#),
        (json!({"type": "string", "not": {"enum": ["a", "ab"]}}), r#""abc""#, r#""ab""#),
        (
            json!({"oneOf": [{"$ref": "#/$defs/c"}, pet("dog")], "$defs": {"c": pet("cat")}}),
            r#"{"kind": "cat", "n": 1}"#,
            "{}",
        ),
        (either, r#"{"b": 1}"#, r#"{"a": 1, "b": 1}"#),
        (conditional, r#"{"unit": "kg", "n": 101}"#, r#"{"unit": "%", "n": 101}"#),
        (
            json!({"properties": {"a": {}, "b": {}}, "dependentRequired": {"a": ["b"]}}),
            r#"{"a": 1, "b": 2}"#,
            r#"{"a": 1}"#,
        ),
        (json!({"type": "object", "propertyNames": {"pattern": "^x"}}), r#"{"xy": 1}"#, r#"{"y": 1}"#),
        (json!({"type": "array", "items": {"$ref": "#"}}), "[[], [[]]]", "[[], [1]]"),
    ];
    for (rules, valid, invalid) in cases {
        assert_eq!(stage.chat(valid, schema(rules.clone())).await.parts(), ["", valid, "stop"], "{rules}");
        assert_ne!(stage.chat(invalid, schema(rules.clone())).await.content, invalid, "{rules}");
    }
}

#[tokio::test]
async fn regex_choice_and_grammar_hold_against_special_tokens_and_early_endings() {
    let stage = Stage::new("").await;
    let unruly = json!({"logit_bias": {stage.token("<other>"): 100, stage.token(EOS): 90}});
    let cases = [
        (json!({"regex": r"[a-c]{2}-\d"}), "ab-7"),
        (json!({"choice": ["ab-7", "ab-8", "b"]}), "ab-7"),
        (json!({"grammar": "start: pair \"-\" /[0-9]/\npair: \"ab\" | \"ba\""}), "ab-7"),
        (json!({"json_object": true}), "{}"),
    ];
    for (constraint, expected) in cases {
        let reply =
            stage.chat("ab-77", with(json!({"structured_outputs": constraint}), unruly.clone())).await;
        assert_eq!((reply.raw, reply.content.as_str()), (format!("{expected}{EOS}"), expected));
    }
}

#[tokio::test]
async fn forced_tokens_come_together_with_real_logprobs_and_stop_at_max_tokens() {
    let stage = Stage::new("").await;
    let fields = with(flag_schema(), json!({"logprobs": true}));
    let events = stage.send(r#"{"ok": true}"#, fields.clone(), true).await.text().await.unwrap();
    assert!(
        events.contains(r#""content":"{\"ok\": ""#) && events.contains(r#""content":"true}""#),
        "{events}"
    );

    let whole = stage.whole(r#"{"no"#, fields.clone()).await;
    let logprobs = whole["choices"][0]["logprobs"]["content"].as_array().unwrap();
    let is_likely: Vec<_> = logprobs.iter().map(|token| token["logprob"].as_f64().unwrap() > -0.01).collect();
    assert_eq!(
        (is_likely.len(), &is_likely[..4]),
        (r#"{"ok": false}"#.len() + 1, &[true, true, false, false][..])
    );

    for logprobs in [true, false] {
        let cut = stage.chat("", with(flag_schema(), json!({"max_tokens": 3, "logprobs": logprobs}))).await;
        assert_eq!(cut.parts(), ["", r#"{"o"#, "length"]);
    }
}

#[tokio::test]
async fn every_beam_is_one_of_the_choices() {
    let stage = Stage::new("").await;
    let fields = json!({"structured_outputs": {"choice": ["red", "green", "grey", "blue"]}, "use_beam_search": true, "n": 3});
    let whole = stage.whole("greed", fields).await;
    let beams: Vec<_> =
        whole["choices"].as_array().unwrap().iter().map(|beam| &beam["message"]["content"]).collect();
    assert_eq!(beams, ["green", "grey", "blue"]);
}

#[tokio::test]
async fn a_bad_constraint_is_refused_before_the_stream_with_its_place() {
    let stage = Stage::new("").await;
    let within = |rules| schema(json!({"properties": {"a": rules}}));
    let outputs = |constraint| json!({"structured_outputs": constraint});
    let deep = (0..70).fold(json!({}), |inner, _| json!({"items": inner}));
    let cases = [
        (within(json!({"uniqueItems": true})), "at #/properties/a/uniqueItems cannot be enforced"),
        (
            within(json!({"$ref": "#/$defs/gone"})),
            "at #/properties/a/$ref points to #/$defs/gone, which the schema does not",
        ),
        (within(json!({"$ref": format!("{}/health", stage.url)})), "Weft fetches nothing"),
        (within(json!({"type": "strng"})), "at #/properties/a/type must be"),
        (within(json!({"pattern": "(?<!a)b"})), "at #/properties/a/pattern has a look-behind"),
        (within(json!({"pattern": "a(b"})), "at #/properties/a/pattern is not a regular expression"),
        (within(json!({"not": {"uniqueItems": true}})), "at #/properties/a/not/uniqueItems cannot be"),
        (schema(json!({"x-guidance": {"lenient": true}})), "x-guidance would override"),
        (
            schema(
                json!({"type": "array", "minItems": 1, "items": {"type": "integer", "minimum": 2, "maximum": 1}}),
            ),
            "the keywords at #/items contradict each other",
        ),
        (schema(json!({"$ref": "#"})), "json has a $ref to # that leads back to itself"),
        (outputs(json!({"grammar": "start: start"})), "grammar cannot be compiled: it allows no text at all"),
        (schema(deep), "nested more than 64 deep"),
        (schema(json!({"const": "x".repeat(1 << 20)})), "the limit is 1048576"),
        (outputs(json!({"json": "{oops"})), "json is not valid JSON"),
        (outputs(json!({"regex": "a(b"})), "unclosed group"),
        (outputs(json!({"grammar": "start: missing"})), "missing"),
        (outputs(json!({"choice": []})), "a choice that is not empty"),
        (outputs(json!({"regex": "a", "choice": ["a"]})), "choice cannot be used with regex"),
        (with(flag_schema(), outputs(json!({"regex": "a"}))), "a reply has one constraint"),
        (with(flag_schema(), json!({"ignore_eos": true})), "ignore_eos cannot be used with a constraint"),
        (with(flag_schema(), json!({"min_tokens": 1})), "min_tokens cannot be used with a constraint"),
    ];
    for (fields, cause) in cases {
        let message = stage.refusal(fields).await;
        assert!(message.contains(cause) && !message.contains("acktrace"), "{message:?} lacks {cause:?}");
    }
}

#[tokio::test]
async fn a_costly_grammar_ends_by_itself_while_plain_streams_are_served() {
    let stage = Stage::new("").await;
    let pairs =
        (0..40).map(|n| json!({"anyOf": [{"required": [format!("a{n}")]}, {"required": [format!("b{n}")]}]}));
    let chain = |name: &str| {
        let link =
            |n| format!("{name}{n}: {}{name}{}{} \"a\"\n", "(\"b\" ".repeat(12), n + 1, ")?".repeat(12));
        format!("start: {name}0\n{}{name}4900: \"a\"", (0..4900).map(link).collect::<String>())
    };
    let links =
        (0..9000).map(|n| (n.to_string(), json!({"items": {"$ref": format!("#/$defs/{}", (n + 1) % 9000)}})));
    let outputs = |kind: &str, source: String| json!({"structured_outputs": {kind: source}});
    let costly = [
        schema(json!({"allOf": pairs.collect::<Vec<_>>()})),
        schema(json!({"$ref": "#/$defs/0", "$defs": links.collect::<Value>()})),
        schema(
            json!({"type": "array", "minItems": 10_000, "maxItems": 1_000_000_000, "items": {"maxLength": 1_000_000_000}}),
        ),
        outputs("regex", "(((a{1,1000}b?){1,1000}c?){1,1000}){1,1000}&".into()),
        outputs("regex", "(".repeat(100_000)),
        outputs("grammar", "start: a{100000000}\na: \"a\" | \"b\"".into()),
        outputs("grammar", format!("start: {}", "(".repeat(100_000))),
        outputs("grammar", chain("A")),
        outputs("grammar", chain("a")),
    ];
    for fields in costly {
        let plain = futures::future::join_all((0..4).map(|_| stage.chat("plain", json!({}))));
        let (costly, plain) =
            tokio::join!(stage.send("", with(fields, json!({"max_tokens": 5})), false), plain);
        assert!([200, 400].contains(&costly.status().as_u16()), "{}", costly.text().await.unwrap());
        assert!(plain.iter().all(|reply| reply.content == "plain"));
    }
}
