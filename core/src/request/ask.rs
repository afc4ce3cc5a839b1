//! Questions and answers as JSON, which the HTTP API and the command line share.

use serde_json::{Map, Value, json};
use weft_proto::v1::{Answer, AskResponse, Question};

pub fn questions_from_json(questions: Map<String, Value>) -> Vec<Question> {
    questions.into_iter().map(|(name, schema)| Question { name, schema: schema.to_string() }).collect()
}

pub fn answers_json(response: &AskResponse) -> serde_json::Result<Value> {
    let answers = response.answers.iter().map(|answer| Ok((answer.name.clone(), answer_json(answer)?)));
    let usage = response.usage.unwrap_or_default();
    Ok(json!({
        "answers": answers.collect::<serde_json::Result<Map<_, _>>>()?,
        "seed": response.seed,
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
        },
    }))
}

fn answer_json(answer: &Answer) -> serde_json::Result<Value> {
    let value: Value = serde_json::from_str(&answer.value)?;
    if answer.probabilities.is_empty() {
        return Ok(value);
    }
    let probabilities = answer.probabilities.iter().map(|one| (one.candidate.clone(), one.probability));
    Ok(json!({"value": value, "probabilities": probabilities.collect::<Value>()}))
}
