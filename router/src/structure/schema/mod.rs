//! Rewriting a JSON Schema into the part of the language that llguidance enforces.
//!
//! Whatever the result allows, the original allows too. A keyword with no such rewriting is refused with
//! its place. References are resolved here, and only within the schema: nothing is ever fetched.

mod keywords;
mod logic;

use std::collections::{BTreeSet, HashMap};

use serde_json::{Map, Value, json};

const MAX_DEPTH: usize = 64;
const MAX_SUBSCHEMAS: usize = 20_000;

/// Completes a sentence that begins with the name of the schema's field.
type Problem = String;

/// A place in the schema: its JSON pointer, and how many subschemas lead to it.
#[derive(Clone)]
struct Place {
    pointer: String,
    depth: usize,
}

struct Rewriter<'a> {
    root: &'a Value,
    /// The targets of references, by address, with their index among the result's definitions.
    referenced: HashMap<*const Value, usize>,
    targets: Vec<(&'a Value, Place)>,
    strings: &'a mut BTreeSet<String>,
    subschemas: usize,
}

/// Rewrites a schema, and adds its keys and enum strings, as JSON writes them, to `strings`.
pub fn rewrite(root: &Value, strings: &mut BTreeSet<String>) -> Result<Value, Problem> {
    let mut rewriter =
        Rewriter { root, referenced: HashMap::new(), targets: Vec::new(), strings, subschemas: 0 };
    let mut schema = match rewriter.rewrite(root, &Place { pointer: "#".into(), depth: 0 })? {
        Value::Bool(true) => json!({}),
        Value::Bool(false) => return Err("allows no value at all".into()),
        schema => schema,
    };
    let mut definitions = Map::new();
    while let Some((target, place)) = rewriter.targets.get(definitions.len()).cloned() {
        definitions.insert(definitions.len().to_string(), rewriter.rewrite(target, &place)?);
    }
    schema["$defs"] = definitions.into();
    // One space after each comma and colon and no other, so a model can't spend its tokens on white space.
    schema["x-guidance"] =
        json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    Ok(schema)
}

impl Place {
    fn at(&self, key: impl std::fmt::Display) -> Self {
        Self { pointer: format!("{}/{:.60}", self.pointer, key.to_string()), depth: self.depth }
    }

    fn refuse<T>(&self, problem: &str) -> Result<T, Problem> {
        Err(format!("at {:.400} {problem}", self.pointer))
    }

    fn object<'v>(&self, value: &'v Value) -> Result<&'v Map<String, Value>, Problem> {
        value.as_object().map_or_else(|| self.refuse("must be an object"), Ok)
    }

    fn list<'v>(&self, value: &'v Value) -> Result<&'v [Value], Problem> {
        value.as_array().map_or_else(|| self.refuse("must be a list"), |list| Ok(list.as_slice()))
    }
}

impl<'a> Rewriter<'a> {
    /// Counts a subschema against the limits, and returns its place.
    fn enter(&mut self, place: &Place) -> Result<Place, Problem> {
        self.subschemas += 1;
        if self.subschemas > MAX_SUBSCHEMAS {
            return Err(format!("is too large: it needs more than {MAX_SUBSCHEMAS} subschemas"));
        }
        if place.depth >= MAX_DEPTH {
            return place.refuse(&format!("is nested more than {MAX_DEPTH} deep"));
        }
        Ok(Place { depth: place.depth + 1, ..place.clone() })
    }

    fn rewrite(&mut self, schema: &'a Value, place: &Place) -> Result<Value, Problem> {
        let place = &self.enter(place)?;
        match schema {
            Value::Bool(_) => Ok(schema.clone()),
            Value::Object(_) => self.keywords(schema, place),
            _ => place.refuse("must be a schema: an object, true or false"),
        }
    }

    fn rewrite_each(&mut self, schemas: &'a Value, place: &Place) -> Result<Vec<Value>, Problem> {
        place
            .list(schemas)?
            .iter()
            .enumerate()
            .map(|(index, schema)| self.rewrite(schema, &place.at(index)))
            .collect()
    }

    /// The reference by which the result names the same target.
    fn refer(&mut self, reference: &Value, place: &Place) -> Result<Value, Problem> {
        let target = self.resolve(reference, place)?;
        let index = *self.referenced.entry(target).or_insert_with(|| {
            self.targets
                .push((target, Place { pointer: reference.as_str().unwrap_or_default().into(), depth: 0 }));
            self.targets.len() - 1
        });
        Ok(format!("#/$defs/{index}").into())
    }

    fn resolve(&self, reference: &Value, place: &Place) -> Result<&'a Value, Problem> {
        let Some(reference) = reference.as_str() else { return place.refuse("must be a string") };
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let Some(base) =
            (if document.is_empty() { Some(self.root) } else { identified(self.root, document) })
        else {
            return place.refuse(&format!(
                "points to {reference:.200}, outside the schema, and Weft fetches nothing"
            ));
        };
        let pointer = percent_encoding::percent_decode_str(fragment).decode_utf8_lossy();
        let is_anchor = !pointer.is_empty() && !pointer.starts_with('/');
        let target =
            if is_anchor { identified(base, &format!("#{pointer}")) } else { base.pointer(&pointer) };
        target.map_or_else(
            || place.refuse(&format!("points to {reference:.200}, which the schema does not have")),
            Ok,
        )
    }

    fn note_string(&mut self, text: &str) {
        let quoted = Value::from(text).to_string();
        self.strings.insert(quoted[1..quoted.len() - 1].into());
    }
}

/// The subschema that has this `$id`, or with a leading `#`, this anchor.
fn identified<'v>(schema: &'v Value, id: &str) -> Option<&'v Value> {
    let has_id = |key| schema[key].as_str().is_some_and(|own| own.trim_end_matches('#') == id);
    if has_id("$id") || has_id("id") || id.strip_prefix('#').is_some_and(|anchor| schema["$anchor"] == anchor)
    {
        return Some(schema);
    }
    let members = schema.as_object().into_iter().flat_map(Map::values);
    members.chain(schema.as_array().into_iter().flatten()).find_map(|member| identified(member, id))
}
