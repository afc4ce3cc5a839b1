//! `not`, `oneOf` and `if`, in terms of `anyOf` and `allOf`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Place, Problem, Rewriter};

pub const TYPES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];

/// Each bound, the type that it acts on, its opposite, and how far that lies from it.
const BOUNDS: [(&str, &str, &str, i64); 8] = [
    ("minimum", "number", "exclusiveMaximum", 0),
    ("maximum", "number", "exclusiveMinimum", 0),
    ("exclusiveMinimum", "number", "maximum", 0),
    ("exclusiveMaximum", "number", "minimum", 0),
    ("minLength", "string", "maxLength", -1),
    ("maxLength", "string", "minLength", 1),
    ("minItems", "array", "maxItems", -1),
    ("maxItems", "array", "minItems", 1),
];

/// How deep into two schemas a difference is looked for.
const DISJOINT_DEPTH: usize = 3;
const MAX_EXCLUDED_BYTES: usize = 64;

impl<'a> Rewriter<'a> {
    pub(super) fn exactly_one(&mut self, alternatives: &'a Value, here: &Place) -> Result<Value, Problem> {
        let (originals, mut rewritten) = (here.list(alternatives)?, self.rewrite_each(alternatives, here)?);
        for (index, alternative) in rewritten.iter_mut().enumerate() {
            let mut conjuncts = vec![alternative.take()];
            for (other_index, other) in originals.iter().enumerate().filter(|&(other, _)| other != index) {
                if !self.are_disjoint(&originals[index], other, DISJOINT_DEPTH, here)? {
                    conjuncts.push(self.negate(other, &here.at(other_index))?);
                }
            }
            *alternative =
                if conjuncts.len() == 1 { conjuncts.remove(0) } else { json!({"allOf": conjuncts}) };
        }
        Ok(json!({"anyOf": rewritten}))
    }

    pub(super) fn conditional(&mut self, schema: &'a Value, place: &Place) -> Result<Value, Problem> {
        let mut part =
            |name| schema.get(name).map_or(Ok(true.into()), |part| self.rewrite(part, &place.at(name)));
        let (condition, then, otherwise) = (part("if")?, part("then")?, part("else")?);
        let opposite = self.negate(&schema["if"], &place.at("if"))?;
        Ok(json!({"anyOf": [{"allOf": [condition, then]}, {"allOf": [opposite, otherwise]}]}))
    }

    /// A schema for values that break this one. Ways of breaking it that can't be written are left out.
    pub(super) fn negate(&mut self, schema: &'a Value, place: &Place) -> Result<Value, Problem> {
        let place = &self.enter(place)?;
        if let Some(allows_all) = schema.as_bool() {
            return Ok((!allows_all).into());
        }
        if let Some(reference) = schema.get("$ref") {
            return self.negate(self.resolve(reference, place)?, place);
        }
        let mut breaches = Vec::new();
        for (keyword, value) in place.object(schema)? {
            breaches.extend(self.breaches(keyword, value, &place.at(keyword)).unwrap_or_default());
        }
        breaches.retain(|breach| breach != false);
        if !breaches.is_empty() {
            return Ok(json!({"anyOf": breaches}));
        }
        let allows_all = self.rewrite(schema, place)? == json!({});
        if allows_all {
            Ok(false.into())
        } else {
            place.refuse("must not hold (by not, oneOf or if), which cannot be enforced")
        }
    }

    fn breaches(&mut self, keyword: &str, value: &'a Value, here: &Place) -> Option<Vec<Value>> {
        let members = || value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter();
        Some(match keyword {
            "not" => vec![self.rewrite(value, here).ok()?],
            "allOf" => members().filter_map(|member| self.negate(member, here).ok()).collect(),
            "anyOf" | "oneOf" => {
                vec![
                    json!({"allOf": members().map(|member| self.negate(member, here).ok()).collect::<Option<Vec<_>>>()?}),
                ]
            }
            "type" => vec![types_other_than(&members().filter_map(Value::as_str).collect::<Vec<_>>())],
            "const" => values_other_than(std::slice::from_ref(value)),
            "enum" => values_other_than(value.as_array()?),
            "required" => members()
                .filter_map(Value::as_str)
                .map(|name| json!({"type": "object", "properties": {name: false}}))
                .collect(),
            "properties" => {
                let breach = |(name, schema): (&String, &'a Value)| {
                    let opposite =
                        self.negate(schema, &here.at(name)).ok().filter(|opposite| opposite != false)?;
                    Some(json!({"type": "object", "properties": {name: opposite}, "required": [name]}))
                };
                value.as_object()?.iter().filter_map(breach).collect()
            }
            _ => {
                let &(_, kind, opposite, step) =
                    BOUNDS.iter().find(|bound| bound.0 == keyword && value.is_number())?;
                let bound =
                    if step == 0 { value.clone() } else { value.as_u64()?.checked_add_signed(step)?.into() };
                vec![json!({"type": kind, opposite: bound})]
            }
        })
    }

    /// Whether it is plain that no value fits both, from their types, their constants or a required key.
    fn are_disjoint(
        &mut self,
        a: &'a Value,
        b: &'a Value,
        depth: usize,
        here: &Place,
    ) -> Result<bool, Problem> {
        self.enter(here)?;
        let followed = |schema: &'a Value| {
            schema.get("$ref").map_or(Ok(schema), |reference| self.resolve(reference, here))
        };
        let (a, b) = (followed(a)?, followed(b)?);
        let (types, other_types) = (types_of(a), types_of(b));
        let shared: Vec<_> = types.iter().filter(|kind| other_types.contains(kind)).collect();
        if let (Some(constants), Some(others)) = (constants_of(a), constants_of(b)) {
            let is_same = |a: &Value, b: &Value| a == b || (a.is_number() && a.as_f64() == b.as_f64());
            return Ok(!constants.iter().any(|constant| others.iter().any(|other| is_same(constant, other))));
        }
        if shared != [&"object"] || depth == 0 {
            return Ok(shared.is_empty());
        }
        for (one, other) in [(a, b), (b, a)] {
            for name in one["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
                let differs = match (one["properties"].get(name), other["properties"].get(name)) {
                    (_, None) => {
                        other["additionalProperties"] == false && other.get("patternProperties").is_none()
                    }
                    (Some(own), Some(theirs)) => self.are_disjoint(own, theirs, depth - 1, here)?,
                    (None, Some(_)) => false,
                };
                if differs {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

fn constants_of(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or_else(|| Some(schema.get("enum")?.as_array()?))
}

/// The types that a schema may allow, with integers counted as numbers.
fn types_of(schema: &Value) -> Vec<&'static str> {
    let named = |kind: &str| match &schema["type"] {
        Value::Array(names) => names.iter().any(|name| name == kind),
        name => name.is_null() || name == kind,
    };
    let listed = |kind: &str| {
        constants_of(schema).is_none_or(|constants| constants.iter().any(|value| type_of(value) == kind))
    };
    TYPES
        .into_iter()
        .filter(|&kind| (named(kind) || (kind == "number" && named("integer"))) && listed(kind))
        .collect()
}

fn types_other_than(names: &[&str]) -> Value {
    let is_named = |kind: &str| names.contains(&kind) || (kind == "number" && names.contains(&"integer"));
    let others: Vec<_> = TYPES.into_iter().filter(|kind| !is_named(kind)).collect();
    if others.is_empty() { false.into() } else { json!({"type": others}) }
}

fn values_other_than(values: &[Value]) -> Vec<Value> {
    let mut others = vec![types_other_than(&values.iter().map(type_of).collect::<Vec<_>>())];
    others.extend(
        [true, false]
            .into_iter()
            .filter(|&flag| !values.contains(&flag.into()))
            .map(|flag| json!({"const": flag})),
    );
    let strings: Vec<_> = values.iter().filter_map(Value::as_str).collect();
    if !strings.is_empty() && strings.iter().all(|text| text.len() <= MAX_EXCLUDED_BYTES) {
        others.push(json!({"type": "string", "pattern": format!("^{}$", none_of(&strings))}));
    }
    others
}

/// A pattern for all strings but these: those that leave their common prefixes, or stop short of them.
fn none_of(strings: &[&str]) -> String {
    let mut rests = BTreeMap::<String, Vec<&str>>::new();
    for (first, rest) in
        strings.iter().filter_map(|text| text.chars().next().map(|first| (first, &text[first.len_utf8()..])))
    {
        rests.entry(format!("\\x{{{:x}}}", u32::from(first))).or_default().push(rest);
    }
    let leaving = if rests.is_empty() {
        "(?s:.)".into()
    } else {
        format!("[^{}]", rests.keys().cloned().collect::<String>())
    };
    let following: String =
        rests.iter().map(|(first, rests)| format!("|{first}{}", none_of(rests))).collect();
    format!("({leaving}(?s:.*){following}){}", if strings.contains(&"") { "" } else { "?" })
}
