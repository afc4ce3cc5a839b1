//! Random schemas with every supported keyword, and random values. Both draw on the same few keys and constants,
//! so that they often meet.

use rand::{Rng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Map, Value, json};

const KEYS: [&str; 5] = ["a", "b", "c", "xa", "q\"\n"];
const STRINGS: [&str; 10] = ["", "a", "b", "ab", "xa", "a1", "é\t", "q\"\n", "2024-02-29", "1.2.3.4"];
const NUMBERS: [f64; 14] = [-12.0, -1.5, -1.0, 0.0, 0.2, 0.25, 0.5, 1.0, 2.0, 3.0, 9.99, 10.0, 15.0, 120.0];
const STEPS: [f64; 9] = [0.01, 0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0];
const PATTERNS: [&str; 10] =
    ["^a", "a", "b$", "^[a-c]*$", r"\d", "^(a|xa)$", "^(?!a)", "^(?=[^x]*1)a", "(^|x)a", r#"^[^"]{1,2}$"#];
const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
const LOGIC: &str = "allOf anyOf oneOf not if $ref const enum type";

pub struct Generator(pub StdRng);

impl Generator {
    /// Its definitions are reached by a pointer, an anchor and an id. One of them refers back to the root.
    pub fn root(&mut self) -> Value {
        let mut root = self.keywords(3, true, false);
        let mut anchored = self.keywords(1, false, false);
        anchored["$anchor"] = "anchor".into();
        let inner = self.keywords(1, false, false);
        let identified = json!({"$id": "other", "$ref": "#/$defs/plain", "$defs": {"plain": inner}});
        let recursive = json!({"items": {"$ref": "#"}, "properties": {"a": {"$ref": "#/$defs/recursive"}}});
        root["$id"] = "https://example.com/root".into();
        root["$defs"] = json!({
            "plain": self.keywords(1, false, false), "anchored": anchored, "identified": identified, "recursive": recursive,
        });
        root
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        *options.choose(&mut self.0).unwrap()
    }

    fn several<T>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.0.random_range(1..=most)).map(|_| make(self)).collect()
    }

    fn by_key(&mut self, keys: &[&str], mut make: impl FnMut(&mut Self) -> Value) -> Value {
        self.several(3, |own| (own.pick(keys).to_owned(), make(own)))
            .into_iter()
            .collect::<Map<_, _>>()
            .into()
    }

    fn keys(&mut self) -> Value {
        let count = self.0.random_range(1..=2);
        KEYS.choose_multiple(&mut self.0, count).copied().collect()
    }

    fn number(&mut self, options: &[f64]) -> Value {
        let number = self.pick(options);
        if number.fract() == 0.0 { (number as i64).into() } else { number.into() }
    }

    fn schema(&mut self, depth: usize, may_refer: bool) -> Value {
        if self.0.random_bool(0.1) {
            self.0.random_bool(0.6).into()
        } else {
            self.keywords(depth, may_refer, true)
        }
    }

    fn keywords(&mut self, depth: usize, may_refer: bool, may_be_untyped: bool) -> Value {
        let kind = self.pick(&["integer", "number", "string", "array", "object", "object"]);
        let (flat, nested) = match kind {
            "string" => ("minLength maxLength pattern pattern format", ""),
            "array" => ("minItems maxItems", "items items prefixItems contains"),
            "object" => (
                "required minProperties maxProperties dependentRequired",
                "properties properties properties additionalProperties patternProperties propertyNames \
                 dependentSchemas unevaluatedProperties",
            ),
            _ => ("minimum maximum exclusiveMinimum exclusiveMaximum multipleOf", ""),
        };
        let choices =
            if depth == 0 { format!("{flat} const enum") } else { format!("{flat} {nested} {LOGIC}") };
        let choices: Vec<_> =
            choices.split_whitespace().filter(|&name| may_refer || name != "$ref").collect();
        let mut schema = if self.0.random_bool(if may_be_untyped { 0.5 } else { 0.8 }) {
            json!({"type": kind})
        } else {
            json!({})
        };
        for keyword in self.several(3, |own| own.pick(&choices)) {
            schema[keyword] = self.keyword(keyword, depth.saturating_sub(1), may_refer);
        }
        for branch in ["then", "else"] {
            if schema.get("if").is_some() && self.0.random_bool(0.7) {
                schema[branch] = self.schema(depth - 1, may_refer);
            }
        }
        schema
    }

    fn keyword(&mut self, keyword: &str, depth: usize, may_refer: bool) -> Value {
        let subschema = |own: &mut Self| own.schema(depth, may_refer);
        match keyword {
            "type" => TYPES.choose_multiple(&mut self.0, 3).copied().collect(),
            "const" => self.value(1),
            "enum" => self.several(5, |own| own.value(1)).into(),
            "$ref" => self.pick(&["#/$defs/plain", "#anchor", "other", "#/$defs/recursive"]).into(),
            "allOf" | "anyOf" | "oneOf" | "prefixItems" => self.several(3, subschema).into(),
            "properties" | "dependentSchemas" => self.by_key(&KEYS, subschema),
            "patternProperties" => self.by_key(&PATTERNS, subschema),
            "dependentRequired" => self.by_key(&KEYS, Self::keys),
            "required" => self.keys(),
            "propertyNames" => match self.0.random_range(0..3) {
                0 => json!({"enum": self.keys()}),
                1 => json!({"pattern": self.pick(&PATTERNS), "maxLength": 2}),
                _ => subschema(self),
            },
            "pattern" => self.pick(&PATTERNS).into(),
            "format" => self.pick(&["date", "ipv4"]).into(),
            "multipleOf" => self.number(&STEPS),
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => self.number(&NUMBERS),
            _ if keyword.starts_with("min") || keyword.starts_with("max") => self.0.random_range(0..4).into(),
            _ => subschema(self),
        }
    }

    pub fn value(&mut self, depth: usize) -> Value {
        let inner = |own: &mut Self| own.value(depth - 1);
        match self.0.random_range(0..if depth == 0 { 8 } else { 14 }) {
            0 => [json!(null), json!(true), json!(false)][self.0.random_range(0..3)].clone(),
            1 => [json!([]), json!({})][self.0.random_range(0..2)].clone(),
            2..5 => self.number(&NUMBERS),
            5..8 => self.pick(&STRINGS).into(),
            8..10 => self.several(3, inner).into(),
            _ => self.by_key(&KEYS, inner),
        }
    }

    /// The value with one part added, removed or replaced.
    pub fn changed(&mut self, value: Value) -> Value {
        match value {
            Value::Array(mut items) => {
                let place = self.0.random_range(0..=items.len());
                let old = (place < items.len()).then(|| items.remove(place));
                items.splice(place..place, self.replacement(old));
                items.into()
            }
            Value::Object(mut members) => {
                let key = self.pick(&KEYS);
                let old = members.remove(key);
                members.extend(self.replacement(old).map(|new| (key.into(), new)));
                members.into()
            }
            _ => self.value(0),
        }
    }

    fn replacement(&mut self, old: Option<Value>) -> Option<Value> {
        match old {
            Some(old) => self.0.random_bool(0.7).then(|| self.changed(old)),
            None => Some(self.value(1)),
        }
    }
}
