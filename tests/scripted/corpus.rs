//! Real schemas with labelled instances. An instance is accepted if the model gets to recite it.

use std::{env, fs, path::Path};

use futures::StreamExt;
use serde_json::{Value, json};
use weft_core::model::{ModelSource, Weights};

use crate::{
    constraints::{schema, with},
    stage::Stage,
};

/// As many as the documentation says.
const PASSING: usize = 384;

/// JSON with the spacing that replies have.
fn written(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(written).collect::<Vec<_>>().join(", ")),
        Value::Object(members) => {
            let members = members.iter().map(|(key, member)| format!("{}: {}", json!(key), written(member)));
            format!("{{{}}}", members.collect::<Vec<_>>().join(", "))
        }
        plain => plain.to_string(),
    }
}

enum Outcome {
    Passed,
    Refused(String),
    Failed(String),
    RejectedValid(String),
    AcceptedInvalid(String),
}

async fn judge(stage: &Stage, case: &Value) -> Outcome {
    let recite = async |text: &str| {
        let limit = json!({"max_tokens": text.len() + 1});
        stage.whole(text, with(schema(case["schema"].clone()), limit)).await
    };
    if let Some(message) = recite("").await["error"]["message"].as_str() {
        return Outcome::Refused(message.into());
    }
    let mut outcome = Outcome::Passed;
    for test in case["tests"].as_array().unwrap() {
        let text = written(&test["data"]);
        let whole = recite(&text).await;
        if let Some(message) = whole["error"]["message"].as_str() {
            return Outcome::Failed(message.into());
        }
        let choice = &whole["choices"][0];
        let reply = choice["message"]["content"].as_str().unwrap_or_default();
        match (reply == text && choice["finish_reason"] == "stop", test["valid"] == true) {
            (true, false) => return Outcome::AcceptedInvalid(text),
            (false, true) => {
                let agreed = text.chars().zip(reply.chars()).take_while(|(a, b)| a == b).count();
                outcome =
                    Outcome::RejectedValid(text.chars().skip(agreed.saturating_sub(30)).take(70).collect());
            }
            _ => {}
        }
    }
    outcome
}

#[tokio::test]
#[ignore = "needs the outside test data that WEFT_CORPUS names"]
async fn no_invalid_instance_is_accepted_and_most_schemas_accept_their_valid_ones() {
    let source = ModelSource::pin("HuggingFaceTB/SmolLM2-135M-Instruct", false).await.unwrap();
    let tokenizer = source.fetch(Weights::Skipped).await.unwrap().config().with_file_name("tokenizer.json");
    let stage = Stage::with_tokenizer(&fs::read_to_string(tokenizer).unwrap(), 2, "", false, 1).await;
    let lines =
        fs::read_to_string(Path::new(&env::var("WEFT_CORPUS").unwrap()).join("schemas/maskbench.jsonl"))
            .unwrap();
    let cases: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();

    let outcomes: Vec<_> =
        futures::stream::iter(&cases).map(|case| judge(&stage, case)).buffered(4).collect().await;
    let [mut passed, mut refused, mut failed, mut unsound] = [0; 4];
    for (case, outcome) in cases.iter().zip(outcomes) {
        let (count, verdict) = match outcome {
            Outcome::Passed => (&mut passed, None),
            Outcome::Refused(message) => (&mut refused, Some(format!("refused: {message}"))),
            Outcome::Failed(message) => (&mut failed, Some(format!("FAILS while generating: {message}"))),
            Outcome::RejectedValid(text) => (&mut 0, Some(format!("rejects a valid instance near: {text}"))),
            Outcome::AcceptedInvalid(text) => {
                (&mut unsound, Some(format!("ACCEPTS an invalid instance: {text}")))
            }
        };
        *count += 1;
        verdict.into_iter().for_each(|verdict| println!("{}: {verdict:.300}", case["name"]));
    }
    println!(
        "of {} schemas, {passed} pass, {refused} are refused and {unsound} accept an invalid instance",
        cases.len()
    );
    assert!(unsound == 0 && failed == 0 && passed >= PASSING);
}
