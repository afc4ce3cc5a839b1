//! Compiling a JSON Schema into a grammar that writes exactly the values that the schema allows.
//!
//! The grammar fixes the order of an object's keys and the spelling of a value. It drops no value and adds
//! none. Where a grammar can't do that, the keyword is refused with its place.
//!
//! Read the stages in this order:
//!
//! 1. `keywords` reads the schema into a `graph` of logical operators over single assertions, with the help of
//!    `references`, `pattern` and `formats`.
//! 2. `solver` turns a node of that graph into a list of `case`s, each a set of values of one type. A case
//!    describes its items and members by further nodes, so a recursive schema is unfolded only on demand.
//! 3. `writer` makes grammar `rules` of the cases, and `members` lays out an object's keys for it.
//!
//! llguidance has a schema compiler too. It has no negation, and so no exact `not`, `oneOf` or `if`.

mod case;
mod formats;
mod graph;
mod keywords;
mod language;
mod members;
mod numbers;
mod pattern;
mod references;
mod rules;
mod solver;
mod strings;
#[cfg(test)]
mod tests;
mod writer;

use std::{collections::BTreeSet, rc::Rc};

use serde_json::Value;

use self::{
    case::Form,
    graph::{Assertion, NodeId, Type},
    solver::Solver,
};

/// Completes a sentence that begins with the name of the schema's field.
pub type Problem = Rc<str>;

const UNENFORCEABLE: &str = "cannot be enforced while generating";

/// What becomes of a keyword that no grammar can enforce.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Enforcement {
    /// The schema is refused.
    Exact,
    /// The alternatives that depend on it are left out, provided that one other than null remains.
    /// Otherwise the schema is refused.
    EnforceableBranches,
    /// The keyword is skipped.
    BestEffort,
}

/// A schema that has been read.
pub struct Schema {
    solver: Solver,
    root: NodeId,
    /// The subschemas that are not just `true` or `false`, innermost first, with their JSON pointers.
    subschemas: Vec<(NodeId, String)>,
}

impl Schema {
    pub fn read(source: &Value) -> Result<Self, Problem> {
        keywords::read(source)
    }

    /// The same schema for objects alone.
    pub fn objects_only(mut self) -> Self {
        let is_object = self.solver.graph.of_type(Type::Object);
        self.root = self.solver.graph.all_of([is_object, self.root]);
        self
    }

    /// A Lark expansion that matches the schema's JSON. Keys and enum strings are added to `spellings`.
    pub fn into_lark(
        mut self,
        enforcement: Enforcement,
        spellings: &mut BTreeSet<String>,
    ) -> Result<String, Problem> {
        let rules = writer::write(&mut self.solver, self.root, spellings)?;
        match rules.into_lark(enforcement)? {
            Some(lark) => Ok(format!("%lark {{\n{lark}}}")),
            None => Err(self.explain_emptiness()),
        }
    }

    /// Whether the value fits. A keyword that can't be enforced counts as satisfied.
    pub fn allows(&mut self, value: &Value) -> bool {
        let constant = keywords::one_of_values(&mut self.solver.graph, std::slice::from_ref(value));
        let both = self.solver.graph.all_of([constant, self.root]);
        writer::write(&mut self.solver, both, &mut BTreeSet::new())
            .and_then(|rules| rules.into_lark(Enforcement::BestEffort))
            .is_ok_and(|lark| lark.is_some())
    }

    /// Whether an object that fits may have this value under the key.
    pub fn allows_member(&mut self, key: &str, value: &Value) -> bool {
        let constant = keywords::one_of_values(&mut self.solver.graph, std::slice::from_ref(value));
        self.may_have_member(key, constant)
    }

    /// Whether an object that fits may have a string under the key.
    pub fn allows_string_member(&mut self, key: &str) -> bool {
        let is_string = self.solver.graph.of_type(Type::String);
        self.may_have_member(key, is_string)
    }

    fn may_have_member(&mut self, key: &str, value: NodeId) -> bool {
        let graph = &mut self.solver.graph;
        let has_key = graph.assertion(Assertion::Required(key.into()));
        let has_value = graph.assertion(Assertion::Property(key.into(), value));
        let all = graph.all_of([has_key, has_value, self.root]);
        let cases = self.solver.cases(all);
        cases.is_ok_and(|cases| cases.iter().any(|case| matches!(case.form, Form::Object(_))))
    }

    fn explain_emptiness(&mut self) -> Problem {
        let mut subschemas = self.subschemas.iter();
        match subschemas.find(|(node, _)| self.solver.is_evidently_empty(*node) == Ok(true)) {
            Some((_, pointer)) if pointer != "#" => {
                format!("allows no value at all: the keywords at {pointer:.400} contradict each other").into()
            }
            Some(_) => "allows no value at all: its keywords contradict each other".into(),
            None => "allows no value at all".into(),
        }
    }
}
