//! Reading a schema's keywords into the graph.
//!
//! A keyword that is malformed, or that no grammar can enforce, becomes an `Unenforceable` assertion. It refuses
//! the request only if some value that the schema allows depends on it.

use std::{
    collections::{BTreeSet, HashMap},
    rc::Rc,
};

use bigdecimal::{BigDecimal, One, Signed};
use serde_json::{Map, Value};

use super::{
    Problem, Schema, UNENFORCEABLE, formats,
    graph::{ANYTHING, Assertion, Graph, Members, NOTHING, Node, NodeId, Target, Type},
    language::Language,
    numbers::{Bound, NumberTest, beyond_64_bits, decimal},
    pattern,
    references::References,
    solver::Solver,
    strings::{StringList, StringTest},
};

const MAX_DEPTH: usize = 64;
const MAX_SUBSCHEMAS: usize = 20_000;
const MAX_MIN_SIZE: f64 = 1e6;
/// No context has room for a value of this size, so a maximum beyond it bounds nothing.
const UNREACHABLE_SIZE: f64 = 1e9;

/// The keywords that are read, in the order in which they act. That order becomes the order of an object's keys.
const KEYWORDS: &str = "type const enum $ref required properties patternProperties additionalProperties \
    unevaluatedProperties propertyNames minProperties maxProperties prefixItems items minItems maxItems uniqueItems \
    contains minLength maxLength pattern format minimum maximum exclusiveMinimum exclusiveMaximum multipleOf \
    discriminator allOf anyOf oneOf if not dependencies dependentRequired dependentSchemas unevaluatedItems \
    $dynamicRef $recursiveRef divisibleBy extends disallow x-guidance";
/// The keywords by which other schemas evaluate the same value.
const APPLICATORS: [&str; 7] = ["$ref", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas"];

/// A place in the schema: its JSON pointer, and how many subschemas lead to it.
struct Place {
    pointer: String,
    depth: usize,
}

struct Reader<'a> {
    graph: Graph,
    references: References<'a>,
    /// The index among the graph's targets of each schema that a `$ref` points to, by the schema's address.
    target_indices: HashMap<*const Value, usize>,
    target_sources: Vec<&'a Value>,
    patterns: HashMap<&'a str, Result<Language, String>>,
    subschemas: Vec<(NodeId, String)>,
    /// A limit that the schema as a whole has passed.
    passed_limit: Option<Problem>,
}

pub fn read(root: &Value) -> Result<Schema, Problem> {
    let mut reader = Reader {
        graph: Graph::new(),
        references: References::index(root),
        target_indices: HashMap::new(),
        target_sources: Vec::new(),
        patterns: HashMap::new(),
        subschemas: Vec::new(),
        passed_limit: None,
    };
    let root = reader.schema(root, &Place { pointer: "#".into(), depth: 0 });
    // Targets are read one after another, so that a long chain of references needs no deep stack.
    let mut next = 0;
    while let Some(&source) = reader.target_sources.get(next) {
        let place = Place { pointer: reader.graph.targets[next].reference.clone(), depth: 0 };
        reader.graph.targets[next].node = reader.schema(source, &place);
        next += 1;
    }
    match reader.passed_limit {
        Some(problem) => Err(problem),
        None => Ok(Schema { solver: Solver::new(reader.graph), root, subschemas: reader.subschemas }),
    }
}

impl Place {
    fn at(&self, key: impl std::fmt::Display) -> Self {
        Self { pointer: format!("{}/{:.60}", self.pointer, key.to_string()), depth: self.depth + 1 }
    }

    /// A keyword's value is no subschema of its own.
    fn within(&self, key: impl std::fmt::Display) -> Self {
        Self { depth: self.depth, ..self.at(key) }
    }

    fn problem(&self, problem: &str) -> Problem {
        format!("at {:.400} {problem}", self.pointer).into()
    }

    fn object<'v>(&self, value: &'v Value) -> Result<&'v Map<String, Value>, Problem> {
        value.as_object().ok_or_else(|| self.problem("must be an object"))
    }

    fn list<'v>(&self, value: &'v Value) -> Result<&'v [Value], Problem> {
        value.as_array().map(Vec::as_slice).ok_or_else(|| self.problem("must be a list"))
    }

    fn text<'v>(&self, value: &'v Value) -> Result<&'v str, Problem> {
        value.as_str().ok_or_else(|| self.problem("must be a string"))
    }

    fn number(&self, value: &Value) -> Result<BigDecimal, Problem> {
        value.as_number().map(decimal).ok_or_else(|| self.problem("must be a number"))
    }

    /// A bound that may have been rounded outwards is moved inwards to the next double.
    fn bound(&self, value: &Value, inwards: fn(f64) -> f64) -> Result<BigDecimal, Problem> {
        let moved = beyond_64_bits(value).map(inwards).filter(|moved| moved.is_finite());
        self.number(moved.map(Value::from).as_ref().unwrap_or(value))
    }
}

impl<'a> Reader<'a> {
    fn schema(&mut self, schema: &'a Value, place: &Place) -> NodeId {
        if self.subschemas.len() >= MAX_SUBSCHEMAS {
            self.passed_limit =
                Some(format!("is too large: it has more than {MAX_SUBSCHEMAS} subschemas").into());
            return NOTHING;
        }
        if place.depth >= MAX_DEPTH {
            self.passed_limit = Some(place.problem(&format!("is nested more than {MAX_DEPTH} deep")));
            return NOTHING;
        }
        let keywords = match schema {
            Value::Bool(allows_all) => return if *allows_all { ANYTHING } else { NOTHING },
            Value::Object(keywords) => keywords,
            _ => {
                return self.unenforceable(None, place.problem("must be a schema: an object, true or false"));
            }
        };
        let has_only_reference = keywords.contains_key("$ref") && !self.references.applies_siblings();
        let names = if has_only_reference { "$ref" } else { KEYWORDS };
        let mut conjuncts = Vec::new();
        // Annotations, definitions and unknown keywords say nothing about a value.
        for (keyword, value) in names.split(' ').filter_map(|name| keywords.get_key_value(name)) {
            let node = self.keyword(schema, keyword, value, place);
            conjuncts.push(node.unwrap_or_else(|problem| self.unenforceable(None, problem)));
        }
        let node = self.graph.all_of(conjuncts);
        self.subschemas.push((node, place.pointer.clone()));
        node
    }

    fn schemas(&mut self, schemas: &'a Value, here: &Place) -> Result<Vec<NodeId>, Problem> {
        let numbered = here.list(schemas)?.iter().enumerate();
        Ok(numbered.map(|(index, schema)| self.schema(schema, &here.within(index))).collect())
    }

    fn unenforceable(&mut self, subject: Option<Type>, problem: Problem) -> NodeId {
        self.graph.assertion(Assertion::Unenforceable(subject, problem))
    }

    fn all_assertions(&mut self, assertions: impl IntoIterator<Item = Assertion>) -> NodeId {
        let nodes: Vec<_> = assertions.into_iter().map(|assertion| self.graph.assertion(assertion)).collect();
        self.graph.all_of(nodes)
    }

    fn keyword(
        &mut self,
        schema: &'a Value,
        keyword: &str,
        value: &'a Value,
        place: &Place,
    ) -> Result<NodeId, Problem> {
        let here = &place.at(keyword);
        let has = |other: &str| schema.get(other).is_some();
        Ok(match keyword {
            "type" => self.types(value, here)?,
            "const" | "enum" if has_rounded_number(value) => {
                return Err(here.problem("has a number beyond 64 bits, which Weft cannot read exactly"));
            }
            "const" => one_of_values(&mut self.graph, std::slice::from_ref(value)),
            "enum" => one_of_values(&mut self.graph, here.list(value)?),
            "$ref" => self.reference(schema, here.text(value)?, here)?,

            "allOf" | "anyOf" | "oneOf" => {
                let members = self.schemas(value, here)?;
                match keyword {
                    "allOf" => self.graph.all_of(members),
                    "anyOf" => self.graph.any_of(members),
                    _ => self.graph.add(Node::OneOf(members.into())),
                }
            }
            "not" => {
                let negated = self.schema(value, here);
                self.graph.not(negated)
            }
            "if" => {
                let [condition, then, otherwise] = ["if", "then", "else"]
                    .map(|name| schema.get(name).map_or(ANYTHING, |part| self.schema(part, &place.at(name))));
                self.conditional(condition, then, otherwise)
            }

            "required" => self.required(value, here)?,
            "properties" => {
                let property = |(key, schema): (&String, _)| {
                    Assertion::Property(key.as_str().into(), self.schema(schema, &here.within(key)))
                };
                let properties: Vec<_> = here.object(value)?.iter().map(property).collect();
                self.all_assertions(properties)
            }
            "patternProperties" => {
                let members = |(pattern, schema): (&'a String, _)| {
                    let keys = self.pattern(pattern, here);
                    Assertion::Members(Members { keys, value: self.schema(schema, &here.within(pattern)) })
                };
                let members: Vec<_> = here.object(value)?.iter().map(members).collect();
                self.all_assertions(members)
            }
            "unevaluatedProperties" if has("additionalProperties") || value == true => ANYTHING,
            "unevaluatedProperties" if APPLICATORS.into_iter().any(has) => {
                self.unenforceable(Some(Type::Object), here.problem(UNENFORCEABLE))
            }
            "additionalProperties" | "unevaluatedProperties" => {
                let keys = self.additional_keys(schema, place);
                let value = self.schema(value, here);
                self.graph.assertion(Assertion::Members(Members { keys, value }))
            }
            "propertyNames" => {
                let allowed = self.schema(value, here);
                let keys = self.graph.not(allowed);
                self.graph.assertion(Assertion::Members(Members { keys, value: NOTHING }))
            }
            "dependencies" | "dependentRequired" | "dependentSchemas" => self.dependencies(value, here)?,
            // OpenAPI's keyword, which Pydantic writes and relies on even where the tag has a default.
            "discriminator" => match value["propertyName"].as_str() {
                Some(tag) => self.graph.assertion(Assertion::Required(tag.into())),
                None => ANYTHING,
            },

            "prefixItems" => self.tuple(value, here)?,
            // Up to draft 2019-09 a tuple is a list of `items`, and only then does `additionalItems` count.
            "items" if value.is_array() => {
                let tuple = self.tuple(value, here)?;
                let rest = schema.get("additionalItems");
                let rest = rest.map_or(ANYTHING, |rest| self.schema(rest, &place.at("additionalItems")));
                let rest = self.graph.assertion(Assertion::ItemsFrom(here.list(value)?.len(), rest));
                self.graph.all_of([tuple, rest])
            }
            "items" => {
                let first = schema["prefixItems"].as_array().map_or(0, Vec::len);
                let items = self.schema(value, here);
                self.graph.assertion(Assertion::ItemsFrom(first, items))
            }
            "contains" => self.contains(schema, here),
            "uniqueItems" if value == false || schema["maxItems"].as_u64().is_some_and(|most| most <= 1) => {
                ANYTHING
            }
            "unevaluatedItems" if value == true => ANYTHING,
            "uniqueItems" | "unevaluatedItems" => {
                self.unenforceable(Some(Type::Array), here.problem(UNENFORCEABLE))
            }

            "minLength" | "maxLength" => self.size(Type::String, keyword, value, here)?,
            "minItems" | "maxItems" => self.size(Type::Array, keyword, value, here)?,
            "minProperties" | "maxProperties" => self.size(Type::Object, keyword, value, here)?,

            "pattern" => self.pattern(here.text(value)?, here),
            "format" => match formats::language(here.text(value)?) {
                Ok(Some(language)) => self.graph.assertion(Assertion::String(StringTest::Matches(language))),
                Ok(None) => ANYTHING,
                Err(problem) => self.unenforceable(Some(Type::String), here.problem(&problem)),
            },

            // In draft 4 these two are flags on `minimum` and `maximum`.
            "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => ANYTHING,
            "minimum" | "exclusiveMinimum" => {
                let is_inclusive = keyword == "minimum" && schema["exclusiveMinimum"] != true;
                let bound = Bound { value: here.bound(value, f64::next_up)?, is_inclusive };
                self.graph.assertion(Assertion::Number(NumberTest::Above(bound)))
            }
            "maximum" | "exclusiveMaximum" => {
                let is_inclusive = keyword == "maximum" && schema["exclusiveMaximum"] != true;
                let bound = Bound { value: here.bound(value, f64::next_down)?, is_inclusive };
                self.graph.assertion(Assertion::Number(NumberTest::Below(bound)))
            }
            "multipleOf" => match here.number(value)? {
                step if step.is_positive() => {
                    self.graph.assertion(Assertion::Number(NumberTest::MultipleOf(step)))
                }
                _ => return Err(here.problem("must be above 0")),
            },

            "x-guidance" => return Err(here.problem("would override the server's settings")),
            _ => return Err(here.problem(UNENFORCEABLE)),
        })
    }

    fn types(&mut self, names: &Value, here: &Place) -> Result<NodeId, Problem> {
        let names = names.as_array().map_or(std::slice::from_ref(names), Vec::as_slice);
        let parse = |name: &Value| match name.as_str() {
            Some("null") => Ok(Type::Null),
            Some("boolean") => Ok(Type::Boolean),
            Some("integer" | "number") => Ok(Type::Number),
            Some("string") => Ok(Type::String),
            Some("array") => Ok(Type::Array),
            Some("object") => Ok(Type::Object),
            _ => Err(here.problem("must be one of null, boolean, integer, number, string, array, object")),
        };
        let types = Assertion::Types(names.iter().map(parse).collect::<Result<_, _>>()?);
        let is_named = |wanted: &str| names.iter().any(|name| name == wanted);
        let whole = (is_named("integer") && !is_named("number"))
            .then(|| Assertion::Number(NumberTest::MultipleOf(BigDecimal::one())));
        Ok(self.all_assertions([types].into_iter().chain(whole)))
    }

    fn reference(&mut self, schema: &Value, reference: &str, here: &Place) -> Result<NodeId, Problem> {
        let source = self.references.resolve(schema, reference).ok_or_else(|| {
            here.problem(&format!(
                "points to {reference:.200}, which the schema does not have, and Weft fetches nothing"
            ))
        })?;
        let index = *self.target_indices.entry(source).or_insert_with(|| {
            self.target_sources.push(source);
            self.graph.targets.push(Target { node: NOTHING, reference: format!("{reference:.200}") });
            self.target_sources.len() - 1
        });
        Ok(self.graph.add(Node::Reference(index)))
    }

    fn conditional(&mut self, condition: NodeId, then: NodeId, otherwise: NodeId) -> NodeId {
        if then == otherwise {
            return then;
        }
        let opposite = self.graph.not(condition);
        let branches = [self.graph.all_of([condition, then]), self.graph.all_of([opposite, otherwise])];
        self.graph.any_of(branches)
    }

    fn required(&mut self, keys: &Value, here: &Place) -> Result<NodeId, Problem> {
        let required = |key: &Value| key.as_str().map(|key| Assertion::Required(key.into()));
        let assertions: Option<Vec<_>> = here.list(keys)?.iter().map(required).collect();
        Ok(self.all_assertions(assertions.ok_or_else(|| here.problem("must list strings"))?))
    }

    fn dependencies(&mut self, dependencies: &'a Value, here: &Place) -> Result<NodeId, Problem> {
        let mut conjuncts = Vec::new();
        for (key, consequence) in here.object(dependencies)? {
            let consequence = if consequence.is_array() {
                self.required(consequence, &here.within(key))?
            } else {
                self.schema(consequence, &here.within(key))
            };
            let has_key = self.all_assertions([
                Assertion::Types([Type::Object].into()),
                Assertion::Required(key.as_str().into()),
            ]);
            conjuncts.push(self.conditional(has_key, consequence, ANYTHING));
        }
        Ok(self.graph.all_of(conjuncts))
    }

    /// The keys that neither `properties` nor `patternProperties` speaks of.
    fn additional_keys(&mut self, schema: &'a Value, place: &Place) -> NodeId {
        let keys_of = |keyword| schema[keyword].as_object().into_iter().flat_map(Map::keys);
        let declared = StringList::new(keys_of("properties").map(|key| key.as_str().into()));
        let mut known = vec![self.graph.assertion(Assertion::String(StringTest::Among(declared)))];
        known.extend(
            keys_of("patternProperties").map(|key| self.pattern(key, &place.at("patternProperties"))),
        );
        let known = self.graph.any_of(known);
        self.graph.not(known)
    }

    fn tuple(&mut self, items: &'a Value, here: &Place) -> Result<NodeId, Problem> {
        let items = self.schemas(items, here)?;
        Ok(self
            .all_assertions(items.into_iter().enumerate().map(|(index, item)| Assertion::Item(index, item))))
    }

    /// An array contains a fitting item unless all its items are unfit.
    fn contains(&mut self, schema: &'a Value, here: &Place) -> NodeId {
        if schema.get("maxContains").is_some() || schema.get("minContains").is_some_and(|least| least != 1) {
            let problem = here.problem(&format!("with minContains or maxContains {UNENFORCEABLE}"));
            return self.unenforceable(Some(Type::Array), problem);
        }
        let fitting = self.schema(&schema["contains"], here);
        let unfit = self.graph.not(fitting);
        let lacks_it =
            self.all_assertions([Assertion::Types([Type::Array].into()), Assertion::ItemsFrom(0, unfit)]);
        self.graph.not(lacks_it)
    }

    fn size(&mut self, subject: Type, keyword: &str, value: &Value, here: &Place) -> Result<NodeId, Problem> {
        let size = value.as_f64().filter(|size| *size >= 0.0 && size.fract() == 0.0);
        let size = size.ok_or_else(|| here.problem("must be a whole number"))?;
        match keyword.starts_with("min") {
            true if size > MAX_MIN_SIZE => Err(here.problem(&format!("must be at most {MAX_MIN_SIZE}"))),
            true => Ok(self.graph.assertion(Assertion::MinSize(subject, size as usize))),
            false if size >= UNREACHABLE_SIZE => Ok(ANYTHING),
            false => Ok(self.graph.assertion(Assertion::MaxSize(subject, size as usize))),
        }
    }

    fn pattern(&mut self, source: &'a str, here: &Place) -> NodeId {
        match self.patterns.entry(source).or_insert_with(|| pattern::language(source)).clone() {
            Ok(language) => self.graph.assertion(Assertion::String(StringTest::Matches(language))),
            Err(problem) => self.unenforceable(Some(Type::String), here.problem(&problem)),
        }
    }
}

/// A node that these values fit, and no others.
pub fn one_of_values(graph: &mut Graph, values: &[Value]) -> NodeId {
    let mut alternatives = Vec::new();
    let numbers: BTreeSet<_> = values.iter().filter_map(Value::as_number).map(decimal).collect();
    if !numbers.is_empty() {
        alternatives.push((Type::Number, vec![Assertion::Number(NumberTest::Among(Rc::new(numbers)))]));
    }
    if values.iter().any(Value::is_string) {
        let strings = StringList::new(values.iter().filter_map(Value::as_str).map(Into::into));
        alternatives.push((Type::String, vec![Assertion::String(StringTest::Among(strings))]));
    }
    for value in values {
        let mut exactly = |part| one_of_values(graph, std::slice::from_ref(part));
        alternatives.push(match value {
            Value::Number(_) | Value::String(_) => continue,
            Value::Null => (Type::Null, Vec::new()),
            Value::Bool(flag) => (Type::Boolean, vec![Assertion::Boolean(*flag)]),
            Value::Array(items) => {
                let sizes =
                    [Assertion::MinSize, Assertion::MaxSize].map(|size| size(Type::Array, items.len()));
                let items =
                    items.iter().enumerate().map(|(index, item)| Assertion::Item(index, exactly(item)));
                (Type::Array, sizes.into_iter().chain(items).collect())
            }
            Value::Object(members) => {
                let mut assertions = Vec::new();
                for (key, member) in members {
                    assertions.push(Assertion::Required(key.as_str().into()));
                    assertions.push(Assertion::Property(key.as_str().into(), exactly(member)));
                }
                let own_keys = StringList::new(members.keys().map(|key| key.as_str().into()));
                let own_keys = graph.assertion(Assertion::String(StringTest::Among(own_keys)));
                assertions.push(Assertion::Members(Members { keys: graph.not(own_keys), value: NOTHING }));
                (Type::Object, assertions)
            }
        });
    }
    let conjunction = |(subject, assertions): (Type, Vec<Assertion>)| {
        let mut nodes = vec![graph.of_type(subject)];
        nodes.extend(assertions.into_iter().map(|assertion| graph.assertion(assertion)));
        graph.all_of(nodes)
    };
    let alternatives: Vec<_> = alternatives.into_iter().map(conjunction).collect();
    graph.any_of(alternatives)
}

fn has_rounded_number(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_rounded_number),
        Value::Object(members) => members.values().any(has_rounded_number),
        _ => beyond_64_bits(value).is_some(),
    }
}
