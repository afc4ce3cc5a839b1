//! Resolving `$ref` within a schema, through its `$id`s and anchors. Nothing is ever fetched.
//!
//! The `referencing` crate is no fit for a caller's schema: it recurses along chains of references without a
//! limit, and it knows only one draft's spelling of ids and anchors at a time.

use std::{collections::HashMap, rc::Rc};

use serde_json::Value;
use url::Url;

/// The keywords whose values are data, in which an `$id` means nothing.
const DATA: [&str; 5] = ["const", "enum", "default", "example", "examples"];
/// The keywords whose values map names of the caller's choice to schemas.
const MAPS: [&str; 6] =
    ["properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas"];

/// The drafts of JSON Schema, as far as they differ in what `$ref` and `id` mean.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Draft {
    /// Up to draft 4, `id` does the work of `$id`.
    Four,
    Seven,
    /// 2019-09 and later, and any schema that names no draft.
    Current,
}

pub struct References<'a> {
    root: &'a Value,
    draft: Draft,
    /// The schemas that have an id or an anchor, by their absolute URI.
    named: HashMap<Url, &'a Value>,
    /// The base URI of each schema that has a `$ref`, by the schema's address.
    bases: HashMap<*const Value, Rc<Url>>,
}

impl<'a> References<'a> {
    pub fn index(root: &'a Value) -> Self {
        let declared = root["$schema"].as_str().unwrap_or_default();
        let is_among = |names: [&str; 2]| names.iter().any(|name| declared.contains(name));
        let draft = if is_among(["draft-03", "draft-04"]) {
            Draft::Four
        } else if is_among(["draft-06", "draft-07"]) {
            Draft::Seven
        } else {
            Draft::Current
        };
        let base = Url::parse("schema:///").expect("this is a URL");
        let named = HashMap::from([(base.clone(), root)]);
        let mut references = Self { root, draft, named, bases: HashMap::new() };
        references.visit(root, &Rc::new(base));
        references
    }

    /// Whether the keywords beside a `$ref` count. Up to draft 7 they don't.
    pub fn applies_siblings(&self) -> bool {
        self.draft == Draft::Current
    }

    fn visit(&mut self, value: &'a Value, outer_base: &Rc<Url>) {
        let keywords = match value {
            Value::Array(items) => return items.iter().for_each(|item| self.visit(item, outer_base)),
            Value::Object(keywords) => keywords,
            _ => return,
        };
        let base = self.register_names(value, outer_base);
        if keywords.contains_key("$ref") {
            self.bases.insert(value, base.clone());
        }
        for (keyword, inner) in keywords.iter().filter(|(keyword, _)| !DATA.contains(&keyword.as_str())) {
            match inner.as_object().filter(|_| MAPS.contains(&keyword.as_str())) {
                Some(schemas) => schemas.values().for_each(|schema| self.visit(schema, &base)),
                None => self.visit(inner, &base),
            }
        }
    }

    /// Notes the schema's ids and anchor, and returns the base URI within it.
    fn register_names(&mut self, schema: &'a Value, outer_base: &Rc<Url>) -> Rc<Url> {
        let own_keyword = if self.draft == Draft::Four { "id" } else { "$id" };
        let may_set_base =
            self.applies_siblings() || schema.get("$ref").is_none() || std::ptr::eq(schema, self.root);
        let mut base = outer_base.clone();
        // The other draft's spelling still names the schema, since people mix the two.
        for keyword in ["$id", "id"] {
            let Some(uri) = schema[keyword].as_str().and_then(|id| absolute(outer_base, id)) else {
                continue;
            };
            if keyword == own_keyword && may_set_base && uri.fragment().is_none() {
                base = Rc::new(uri.clone());
            }
            self.named.entry(uri).or_insert(schema);
        }
        if let Some(uri) = schema["$anchor"].as_str().and_then(|name| absolute(&base, &format!("#{name}"))) {
            self.named.entry(uri).or_insert(schema);
        }
        base
    }

    /// What the `$ref` of this schema points to.
    pub fn resolve(&self, schema: &Value, reference: &str) -> Option<&'a Value> {
        let base = self.bases.get(&std::ptr::from_ref(schema))?;
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return self.named.get(&absolute(base, reference)?).copied();
        }
        let pointer = percent_encoding::percent_decode_str(fragment).decode_utf8_lossy();
        if !document.is_empty() {
            return self.named.get(&absolute(base, document)?)?.pointer(&pointer);
        }
        // Generators give every subschema an `$id`, and go on pointing into the root's definitions.
        self.named.get(&**base)?.pointer(&pointer).or_else(|| self.root.pointer(&pointer))
    }
}

/// An empty fragment names the same schema as none.
fn absolute(base: &Url, reference: &str) -> Option<Url> {
    let mut uri = base.join(reference).ok()?;
    if uri.fragment() == Some("") {
        uri.set_fragment(None);
    }
    Some(uri)
}
