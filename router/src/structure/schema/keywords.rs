//! What becomes of each keyword.

use serde_json::{Map, Value, json};

use super::{Place, Problem, Rewriter, logic::TYPES};

const UNENFORCEABLE: &str = "cannot be enforced while generating";
const APPLICATORS: [&str; 7] = ["$ref", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas"];
/// Each item or key that must be counted is a rule of the grammar.
const MAX_COUNT: u64 = 10_000;

impl<'a> Rewriter<'a> {
    pub(super) fn keywords(&mut self, schema: &'a Value, place: &Place) -> Result<Value, Problem> {
        let mut kept = Map::new();
        // What other keywords turn into. All of it must hold too.
        let (mut conjuncts, mut tag) = (Vec::new(), None);
        for (keyword, value) in place.object(schema)? {
            let here = &place.at(keyword);
            if let Some(rewritten) = self.kept_keyword(keyword, value, here)? {
                kept.insert(keyword.clone(), rewritten);
                continue;
            }
            match keyword.as_str() {
                "allOf" => conjuncts.extend(self.rewrite_each(value, here)?),
                "oneOf" => conjuncts.push(self.exactly_one(value, here)?),
                "not" => conjuncts.push(self.negate(value, here)?),
                "if" => conjuncts.push(self.conditional(schema, place)?),
                "dependencies" | "dependentRequired" | "dependentSchemas" => {
                    conjuncts.extend(self.dependencies(value, here)?);
                }
                // OpenAPI's keyword, which Pydantic writes and relies on even where the tag has a default.
                "discriminator" if value["propertyName"].is_string() => {
                    tag = Some(json!({"required": [value["propertyName"]]}));
                }
                "format" => conjuncts.extend(format(value, here)?),
                "propertyNames" => conjuncts.extend(self.property_names(value, here)?),
                "unevaluatedProperties" if schema.get("additionalProperties").is_some() => {}
                "unevaluatedProperties" if APPLICATORS.iter().all(|other| schema.get(other).is_none()) => {
                    kept.insert("additionalProperties".into(), self.rewrite(value, here)?);
                }
                "uniqueItems"
                    if value == false || schema["maxItems"].as_u64().is_some_and(|most| most <= 1) => {}
                "uniqueItems"
                | "contains"
                | "unevaluatedProperties"
                | "unevaluatedItems"
                | "$dynamicRef"
                | "$recursiveRef"
                | "divisibleBy"
                | "extends"
                | "disallow" => return here.refuse(UNENFORCEABLE),
                "x-guidance" => return here.refuse("would override the server's settings"),
                // Annotations, definitions and unknown keywords say nothing about a value.
                _ => {}
            }
        }
        conjuncts.extend(tag);
        if !conjuncts.is_empty() {
            kept.insert("allOf".into(), conjuncts.into());
        }
        Ok(kept.into())
    }

    /// The new value of a keyword that llguidance knows.
    fn kept_keyword(
        &mut self,
        keyword: &str,
        value: &'a Value,
        here: &Place,
    ) -> Result<Option<Value>, Problem> {
        let require =
            |holds: bool, problem: &str| if holds { Ok(value.clone()) } else { here.refuse(problem) };
        Ok(Some(match keyword {
            "$ref" => self.refer(value, here)?,
            "anyOf" | "prefixItems" => self.rewrite_each(value, here)?.into(),
            "items" if value.is_array() => self.rewrite_each(value, here)?.into(),
            "items" | "additionalItems" | "additionalProperties" => self.rewrite(value, here)?,
            "properties" | "patternProperties" => {
                let mut members = Map::new();
                for (name, schema) in here.object(value)? {
                    if keyword == "properties" {
                        self.note_string(name)
                    } else {
                        check_pattern(name, here)?
                    }
                    members.insert(name.clone(), self.rewrite(schema, &here.at(name))?);
                }
                members.into()
            }
            "enum" | "const" | "required" => {
                let values = if keyword == "const" { std::slice::from_ref(value) } else { here.list(value)? };
                values.iter().filter_map(Value::as_str).for_each(|text| self.note_string(text));
                require(keyword != "required" || values.iter().all(Value::is_string), "must list strings")?
            }
            "type" => {
                let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                let is_type = |name: &Value| name == "integer" || TYPES.iter().any(|known| name == known);
                require(names.iter().all(is_type), &format!("must be one of integer, {}", TYPES.join(", ")))?
            }
            "pattern" => {
                check_pattern(value.as_str().unwrap_or_default(), here)?;
                require(value.is_string(), "must be a string")?
            }
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
                let Some(count) = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0) else {
                    return here.refuse("must be a whole number");
                };
                let limit = if keyword.ends_with("Length") { 100 * MAX_COUNT } else { MAX_COUNT };
                if keyword.starts_with("min") && count as u64 > limit {
                    return here.refuse(&format!("must be at most {limit}"));
                }
                (count as u64).min(limit).into()
            }
            "minimum" | "maximum" | "multipleOf" => require(value.is_number(), "must be a number")?,
            "exclusiveMinimum" | "exclusiveMaximum" => {
                require(value.is_number() || value.is_boolean(), "must be a number")?
            }
            _ => return Ok(None),
        }))
    }

    fn dependencies(&mut self, dependencies: &'a Value, here: &Place) -> Result<Vec<Value>, Problem> {
        let mut conjuncts = Vec::new();
        for (name, consequence) in here.object(dependencies)? {
            let consequence = if consequence.is_array() {
                json!({"required": consequence})
            } else {
                self.rewrite(consequence, &here.at(name))?
            };
            conjuncts.push(json!({"anyOf": [{"properties": {name: false}}, consequence]}));
        }
        Ok(conjuncts)
    }

    fn property_names(&mut self, names: &'a Value, here: &Place) -> Result<Option<Value>, Problem> {
        let names = names.get("$ref").map_or(Ok(names), |reference| self.resolve(reference, here))?;
        let mut rules = match self.rewrite(names, here)? {
            Value::Object(rules) => rules,
            any_or_none => return Ok((any_or_none == false).then(|| json!({"additionalProperties": false}))),
        };
        rules.retain(|keyword, value| keyword != "type" || value != "string");
        match rules.iter().map(|(keyword, value)| (keyword.as_str(), value)).collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [("pattern", Value::String(pattern))] => {
                Ok(Some(json!({"patternProperties": {pattern: true}, "additionalProperties": false})))
            }
            [("enum", Value::Array(names))] => {
                let named: Map<_, _> =
                    names.iter().filter_map(Value::as_str).map(|name| (name.into(), true.into())).collect();
                Ok(Some(json!({"properties": named, "additionalProperties": false})))
            }
            _ => here.refuse("can only be enforced as one pattern or one enum"),
        }
    }
}

fn check_pattern(pattern: &str, here: &Place) -> Result<(), Problem> {
    if ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|look| pattern.contains(look)) {
        return here.refuse(&format!("has a look-ahead or look-behind, which {UNENFORCEABLE}"));
    }
    match regex_syntax::ast::parse::Parser::new().parse(&llguidance::regex_to_lark(pattern, "dw")) {
        Ok(_) => Ok(()),
        Err(error) => {
            here.refuse(&format!("is not a regular expression that Weft can follow: {}", error.kind()))
        }
    }
}

fn format(name: &Value, here: &Place) -> Result<Option<Value>, Problem> {
    const URI_REFERENCE: &str =
        r"^([a-zA-Z0-9._~!$&'()*+,;=-]*([/?][a-zA-Z0-9._~!$&'()*+,;=:@/?-]*)?(#[a-zA-Z0-9._~/?-]*)?)$";
    const UUID_4: &str = "^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$";
    let Some(name) = name.as_str() else { return here.refuse("must be a string") };
    Ok(Some(match name {
        "date-time" | "date" | "time" | "duration" | "email" | "hostname" | "ipv4" | "ipv6" | "uuid"
        | "uri" => {
            json!({"format": name})
        }
        // Each international format includes its ASCII one.
        "idn-email" | "idn-hostname" => json!({"format": name.trim_start_matches("idn-")}),
        "iri" | "url" => json!({"format": "uri"}),
        "uri-reference" | "iri-reference" => {
            json!({"anyOf": [{"format": "uri"}, {"pattern": URI_REFERENCE}]})
        }
        "json-pointer" => json!({"pattern": "^(/([^~/]|~[01])*)*$"}),
        "uuid4" => json!({"pattern": UUID_4}),
        "regex" | "uri-template" | "relative-json-pointer" => {
            return here.refuse(&format!("is {name}, which {UNENFORCEABLE}"));
        }
        // JSON Schema gives other names no meaning.
        _ => return Ok(None),
    }))
}
