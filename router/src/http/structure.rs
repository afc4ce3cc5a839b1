//! Constraints as OpenAI's and vLLM's clients write them.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;
use weft_core::request::FieldError;
use weft_proto::v1::{CompletionBoundary, Structure, StructuredOutputStart};

use super::{body::Body, message::json_text};

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct StructureFields {
    /// Makes the reply a JSON object, or JSON that fits a schema.
    #[schema(inline)]
    response_format: Option<ResponseFormat>,
    /// Instead of response_format: exactly one constraint.
    #[schema(inline)]
    structured_outputs: Option<StructuredOutputs>,
    /// Where the constraint starts. If unset, it follows from the model's protocol and the prompt.
    #[schema(inline)]
    structured_output_start: Option<StructuredOutputStart>,
    /// Where the reply may end. If unset, not inside reasoning that the prompt has opened.
    #[schema(inline)]
    response_completion_boundary: Option<CompletionBoundary>,
    /// Reasoning is closed after so many tokens.
    thinking_token_budget: Option<u32>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ResponseFormat {
    /// text, json_object or json_schema.
    r#type: String,
    #[schema(inline)]
    json_schema: Option<JsonSchema>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct JsonSchema {
    /// If left out, any JSON object fits.
    schema: Option<Value>,
    /// Accepted. The model sees only the messages, so say there what is wanted.
    name: Option<String>,
    /// The same.
    description: Option<String>,
    /// Accepted. A schema is always enforced.
    strict: Option<bool>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct StructuredOutputs {
    /// A JSON Schema.
    json: Option<Value>,
    /// Any JSON object.
    json_object: Option<bool>,
    /// A regular expression for the whole reply.
    regex: Option<String>,
    /// One of these strings.
    choice: Option<Vec<String>>,
    /// A grammar in Lark.
    grammar: Option<String>,
}

pub fn take(body: &mut Body) -> Result<Structure, FieldError> {
    let fields: StructureFields = body.take()?;
    let format = fields.response_format.map(ResponseFormat::constraint).transpose()?.flatten();
    let constraint = match (format, fields.structured_outputs) {
        (Some(_), Some(_)) => {
            return Err(FieldError::new(
                "structured_outputs",
                "cannot be used with response_format: a reply has one constraint",
            ));
        }
        (None, Some(outputs)) => outputs.constraint()?,
        (format, None) => format.unwrap_or_default(),
    };
    Ok(Structure {
        structured_output_start: fields.structured_output_start,
        response_completion_boundary: fields.response_completion_boundary,
        thinking_token_budget: fields.thinking_token_budget,
        ..constraint
    })
}

impl ResponseFormat {
    fn constraint(self) -> Result<Option<Structure>, FieldError> {
        match (self.r#type.as_str(), self.json_schema) {
            ("text", None) => Ok(None),
            ("json_object", None) | ("json_schema", Some(JsonSchema { schema: None, .. })) => {
                Ok(Some(Structure { json_object: true, ..Structure::default() }))
            }
            ("json_schema", Some(wrapper)) => {
                Ok(Some(Structure { json: wrapper.schema.map(json_text), ..Structure::default() }))
            }
            _ => Err(FieldError::new(
                "response_format",
                "must have type text or json_object, or type json_schema and a json_schema",
            )),
        }
    }
}

impl StructuredOutputs {
    fn constraint(self) -> Result<Structure, FieldError> {
        let Self { json, json_object, regex, choice, grammar } = self;
        let (json, json_object, choice) =
            (json.map(json_text), json_object == Some(true), choice.unwrap_or_default());
        let structure = Structure { json, json_object, regex, choice, grammar, ..Structure::default() };
        if structure == Structure::default() {
            return Err(FieldError::new(
                "structured_outputs",
                "needs json, json_object, regex, grammar, or a choice that is not empty",
            ));
        }
        Ok(structure)
    }
}
