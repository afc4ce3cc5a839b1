//! `GET /openapi.json`, put together from the types that the endpoints read and write.

use std::sync::LazyLock;

use axum::Json;
use serde_json::{Map, Value, json};
use utoipa::PartialSchema;
use weft_proto::v1::{AskSettings, Ending, Sampling};

use super::{
    ApiError,
    ask::{self, AskFields},
    chat::{ChatContent, ChatFields},
    completions::{CompletionContent, CompletionFields},
    message::ConversationFields,
    respond::Completion,
    settings::{Bookkeeping, Common},
    structure::StructureFields,
    utility::{DetokenizeFields, Detokenized, Model, ModelList, TokenizeFields, Tokenized},
};

pub async fn handle() -> Json<&'static Value> {
    static DOCUMENT: LazyLock<Value> = LazyLock::new(document);
    Json(&DOCUMENT)
}

fn document() -> Value {
    let chat = (
        generation("messages", closed([schema::<ConversationFields>(), schema::<ChatFields>()])),
        schema::<Completion<ChatContent>>(),
    );
    let completions =
        (generation("prompt", schema::<CompletionFields>()), schema::<Completion<CompletionContent>>());
    let mut model = get("Describes one model.", json_body(schema::<Model>()));
    model["parameters"] =
        json!([{"name": "name", "in": "path", "required": true, "schema": {"type": "string"}}]);
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Weft",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "OpenAI-compatible inference. In a request, null means unset, and unknown fields are refused.",
        },
        "paths": {
            "/v1/chat/completions": post("Answers a conversation.", chat),
            "/v1/completions": post("Continues one or more prompts.", completions),
            "/v1/ask": post("Answers typed questions about a context.", (closed([schema::<AskFields>(), schema::<AskSettings>()]), ask::response_schema())),
            "/v1/models": get("Lists the models that can be served now.", json_body(schema::<ModelList>())),
            "/v1/models/{name}": model,
            "/tokenize": post("Splits text into tokens.", (closed([schema::<TokenizeFields>(), schema::<ConversationFields>()]), schema::<Tokenized>())),
            "/detokenize": post("Joins tokens into text.", (closed([schema::<DetokenizeFields>()]), schema::<Detokenized>())),
            "/health": get("Succeeds once a model can be served.", json!({"text/plain": {}})),
            "/metrics": get("This process's metrics, in Prometheus's text format.", json!({"text/plain": {}})),
        },
    })
}

fn schema<T: PartialSchema>() -> Value {
    json!(T::schema())
}

/// An object that has the fields of all the groups, and no others.
fn closed(groups: impl IntoIterator<Item = Value>) -> Value {
    let fields = groups.into_iter().filter_map(|group| group["properties"].as_object().cloned());
    json!({"type": "object", "properties": fields.flatten().collect::<Map<_, _>>(), "additionalProperties": false})
}

fn generation(input: &str, own: Value) -> Value {
    let groups = [
        own,
        schema::<Common>(),
        schema::<Sampling>(),
        schema::<Ending>(),
        schema::<StructureFields>(),
        schema::<Bookkeeping>(),
    ];
    let mut request = closed(groups);
    request["required"] = json!([input]);
    request["properties"]["stop"]["type"] = json!(["string", "array"]);
    request["properties"]["logit_bias"]["propertyNames"] = json!({"pattern": "^[0-9]+$"});
    request
}

fn json_body(schema: Value) -> Value {
    json!({"application/json": {"schema": schema}})
}

fn operation(summary: &str, success: Value) -> Value {
    json!({
        "summary": summary,
        "responses": {
            "200": {"description": "Success.", "content": success},
            "default": {"description": "An error.", "content": json_body(schema::<ApiError>())},
        },
    })
}

fn get(summary: &str, success: Value) -> Value {
    json!({"get": operation(summary, success)})
}

fn post(summary: &str, (request, response): (Value, Value)) -> Value {
    let mut success = json_body(response.clone());
    if request["properties"].get("stream").is_some() {
        success["text/event-stream"] = json!({"schema": response});
    }
    let mut operation = operation(summary, success);
    operation["requestBody"] = json!({"required": true, "content": json_body(request)});
    json!({"post": operation})
}
