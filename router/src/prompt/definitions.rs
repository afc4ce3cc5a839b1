//! Filling in what a tool's definition may leave out, for templates that count on it being there.

use serde_json::{Value, json};

/// Each is applied to every tool, on top of those before it, for as long as the template fails.
pub const COMPLETIONS: [fn(&mut Value); 3] = [
    complete_function,
    |tool| each_schema(&mut tool["function"]["parameters"], spell_default),
    |tool| each_schema(&mut tool["function"]["parameters"], complete_schema),
];

fn complete_function(tool: &mut Value) {
    let function = &mut tool["function"];
    fill(function, "description", "".into());
    fill(function, "parameters", json!({}));
    let parameters = &mut function["parameters"];
    fill(parameters, "type", "object".into());
    fill(parameters, "properties", json!({}));
    fill(parameters, "required", json!([]));
}

/// Harmony's template joins the default of a choice to other text, which works only if it is a string.
fn spell_default(schema: &mut Value) {
    let is_choice = schema.get("enum").is_some() || schema.get("oneOf").is_some();
    if let Some(default) = schema.get_mut("default").filter(|default| is_choice && !default.is_string()) {
        *default = default.to_string().into();
    }
}

/// Gives a parameter a description, and one string as its type.
fn complete_schema(schema: &mut Value) {
    if !schema.is_object() {
        *schema = json!({});
    }
    fill(schema, "description", "".into());
    fill(schema, "type", "any".into());
    if let Some(types) = schema["type"].as_array() {
        schema["type"] = types.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" | ").into();
    }
    match schema["type"].as_str() {
        Some("array") => fill(schema, "items", json!({})),
        Some("object") => fill(schema, "properties", json!({})),
        _ => {}
    }
}

fn fill(object: &mut Value, key: &str, filler: Value) {
    if object[key].is_null() {
        object[key] = filler;
    }
}

/// Visits a schema, and then those of its properties, items and alternatives.
fn each_schema(schema: &mut Value, visit: fn(&mut Value)) {
    visit(schema);
    for (keyword, member) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), member) {
            ("properties", Value::Object(named)) => {
                named.values_mut().for_each(|inner| each_schema(inner, visit))
            }
            ("anyOf" | "oneOf", Value::Array(listed)) => {
                listed.iter_mut().for_each(|inner| each_schema(inner, visit))
            }
            ("items", inner) => each_schema(inner, visit),
            _ => {}
        }
    }
}
