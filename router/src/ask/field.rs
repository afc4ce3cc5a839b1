//! One question's schema, checked into a field.

use serde_json::{Map, Value};
use weft_core::{
    model::Tokenizer,
    request::{FieldError, check_count},
};
use weft_proto::v1::Question;

use super::{
    orders::{Order, Orders},
    trie::Trie,
    wording,
};

const MAX_NAME_BYTES: usize = 64;
const MAX_SCHEMA_BYTES: usize = 64 << 10;
const MAX_CANDIDATES: usize = 512;

const OWN_KEYS: &str = "type instructions enum return_probabilities permutations depends_on thinking";
/// The JSON Schema keywords that an open field of any type may have.
const GENERAL_KEYWORDS: &str = "title description $schema $defs definitions $ref const allOf anyOf oneOf";

pub struct Field {
    pub name: String,
    pub instructions: Option<String>,
    pub depends_on: Vec<String>,
    pub thinks: bool,
    pub form: Form,
}

pub enum Form {
    /// Generated under this JSON Schema.
    Open(Value),
    Listed(Candidates),
}

pub struct Candidates {
    /// Sorted by key. All arithmetic is in this order, so that not even rounding follows the given one.
    pub values: Vec<Value>,
    pub given: Order,
    pub orders: Orders,
    pub trie: Trie,
    pub reports_probabilities: bool,
}

#[derive(Clone, Copy)]
struct Type<'a> {
    name: &'a str,
    is_nullable: bool,
}

/// A schema whose keys are taken out as they are understood.
struct Schema<'a> {
    name: &'a str,
    keys: Map<String, Value>,
}

/// How a candidate is named among the probabilities.
pub fn key(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

fn path(name: &str, key: &str) -> String {
    format!("questions.{name:.64}{}{key:.64}", if key.is_empty() { "" } else { "." })
}

impl Field {
    pub fn parse(question: &Question, tokenizer: &Tokenizer) -> Result<Self, FieldError> {
        let mut schema = Schema::new(question)?;
        let given_type = schema.keys.get("type").cloned().unwrap_or_default();
        let kind = Type::parse(&given_type).ok_or_else(|| {
            let problem = r#"must be string, integer, number, boolean, object or array, alone or like ["string", "null"]"#;
            schema.refuse("type", problem)
        })?;
        let instructions: Option<String> = schema.take("instructions", "a string")?;
        let reply_key = wording::reply_key(&question.name, instructions.as_deref());
        Ok(Self {
            name: question.name.clone(),
            instructions,
            depends_on: schema.take("depends_on", "a list of names")?.unwrap_or_default(),
            thinks: schema.take("thinking", "true or false")?.unwrap_or(false),
            form: schema.into_form(kind, reply_key, tokenizer)?,
        })
    }

    pub fn reply_key(&self) -> &str {
        wording::reply_key(&self.name, self.instructions.as_deref())
    }

    /// Where one of its keys is in the request, or with an empty key, where it is itself.
    pub fn path(&self, key: &str) -> String {
        path(&self.name, key)
    }

    pub fn refuse(&self, key: &str, problem: impl Into<String>) -> FieldError {
        FieldError::new(self.path(key), problem)
    }
}

impl<'a> Type<'a> {
    fn parse(given: &'a Value) -> Option<Self> {
        let (name, is_nullable) = match given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice) {
            [name] => (name, false),
            [name, null] | [null, name] if null == "null" => (name, true),
            _ => return None,
        };
        let kind = Self { name: name.as_str()?, is_nullable };
        kind.keywords().map(|_| kind)
    }

    /// The keywords that bound a value of this type. JSON Schema would ignore those of another.
    fn keywords(self) -> Option<&'static str> {
        Some(match self.name {
            "string" => "minLength maxLength pattern format",
            "integer" | "number" => "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
            "array" => "items prefixItems minItems maxItems uniqueItems",
            "object" => {
                "properties required additionalProperties patternProperties minProperties maxProperties"
            }
            "boolean" => "",
            _ => return None,
        })
    }

    fn admits(self, value: &Value) -> bool {
        match value {
            Value::Null => self.is_nullable,
            Value::Bool(_) => self.name == "boolean",
            Value::Number(number) => self.name == "number" || self.name == "integer" && !number.is_f64(),
            Value::String(_) => self.name == "string",
            Value::Array(_) | Value::Object(_) => false,
        }
    }
}

impl<'a> Schema<'a> {
    fn new(Question { name, schema }: &'a Question) -> Result<Self, FieldError> {
        let refuse = |problem| FieldError::new(path(name, ""), problem);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return Err(refuse(format!("must have a name of 1 to {MAX_NAME_BYTES} bytes")));
        }
        if schema.len() > MAX_SCHEMA_BYTES {
            return Err(refuse(format!("has {} bytes, and the limit is {MAX_SCHEMA_BYTES}", schema.len())));
        }
        let keys = serde_json::from_str(schema)
            .map_err(|_| refuse(r#"must be an object like {"type": "boolean"}"#.into()))?;
        Ok(Self { name, keys })
    }

    fn refuse(&self, key: &str, problem: impl Into<String>) -> FieldError {
        FieldError::new(path(self.name, key), problem)
    }

    fn take<T: serde::de::DeserializeOwned>(
        &mut self,
        key: &str,
        expected: &str,
    ) -> Result<Option<T>, FieldError> {
        serde_json::from_value(self.keys.shift_remove(key).unwrap_or_default())
            .map_err(|_| self.refuse(key, format!("must be {expected}")))
    }

    fn into_form(mut self, kind: Type, reply_key: &str, tokenizer: &Tokenizer) -> Result<Form, FieldError> {
        let listed: Option<Vec<Value>> = self.take("enum", "a list")?;
        let permutations: Option<Value> = self.take("permutations", "")?;
        let reports_probabilities = self.take("return_probabilities", "true or false")?.unwrap_or(false);
        if permutations.is_some() && listed.is_none() {
            return Err(self.refuse("permutations", "needs an explicit enum"));
        }
        let Some(listed) =
            listed.or_else(|| (kind.name == "boolean").then(|| vec![true.into(), false.into()]))
        else {
            if reports_probabilities {
                return Err(self.refuse("return_probabilities", "needs an enum or a boolean"));
            }
            self.refuse_other_keys(
                &[kind.keywords().unwrap_or_default(), GENERAL_KEYWORDS],
                "an open field of this type",
            )?;
            return Ok(Form::Open(self.keys.into()));
        };
        self.refuse_other_keys(&[], "an enum or a boolean")?;

        let listed = self.checked(listed, kind)?;
        let mut values = listed.clone();
        values.sort_by_cached_key(key);
        let given =
            listed.iter().filter_map(|value| values.iter().position(|other| other == value)).collect();
        let orders = Orders::parse(permutations.as_ref(), values.len())
            .map_err(|problem| self.refuse("permutations", problem))?;
        let spell = |value| tokenizer.encode_continuation(&wording::reply(reply_key, value), false);
        let replies: Vec<_> = (values.iter().map(spell).collect::<Result<_, _>>())
            .map_err(|error| self.refuse("enum", format!("cannot be split into tokens: {error}")))?;
        let trie = Trie::new(&replies)
            .ok_or_else(|| self.refuse("enum", "has two values that the tokenizer spells alike"))?;
        Ok(Form::Listed(Candidates { values, given, orders, trie, reports_probabilities }))
    }

    /// The candidates in the given order, and after them null if it is allowed and not listed.
    fn checked(&self, mut listed: Vec<Value>, kind: Type) -> Result<Vec<Value>, FieldError> {
        if listed.is_empty() {
            return Err(self.refuse("enum", "is empty"));
        }
        check_count(&path(self.name, "enum"), listed.len(), MAX_CANDIDATES)?;
        if kind.is_nullable && !listed.contains(&Value::Null) {
            listed.push(Value::Null);
        }
        let keys: Vec<_> = listed.iter().map(key).collect();
        for (index, value) in listed.iter().enumerate() {
            // 1 and 1.0 are one number, but large integers that round to one double are not.
            let is_same_number =
                |other: &Value| (value.is_f64() || other.is_f64()) && value.as_f64() == other.as_f64();
            let problem = if !kind.admits(value) {
                format!(", which is not a candidate of type {}", kind.name)
            } else if keys[..index].contains(&keys[index]) || listed[..index].iter().any(is_same_number) {
                " twice".into()
            } else {
                continue;
            };
            return Err(self.refuse("enum", format!("has {:.100}{problem}", value.to_string())));
        }
        Ok(listed)
    }

    fn refuse_other_keys(&self, keywords: &[&str], form: &str) -> Result<(), FieldError> {
        let known: Vec<_> =
            [OWN_KEYS].iter().chain(keywords).flat_map(|keys| keys.split_whitespace()).collect();
        match self.keys.keys().find(|key| !known.contains(&key.as_str())) {
            Some(key) => {
                Err(self.refuse(key, format!("has no meaning for {form}; the keys are {}", known.join(", "))))
            }
            None => Ok(()),
        }
    }
}
