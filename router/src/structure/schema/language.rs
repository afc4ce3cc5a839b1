//! Regular languages over JSON text, with intersection and difference, which a single regex lacks.

use std::{
    collections::HashMap,
    fmt::Write,
    hash::{Hash, Hasher},
    sync::Arc,
};

use anyhow::Result;
use llguidance::derivre::{ExprRef, Regex, RegexAst, RegexBuilder};
use serde_json::Value;

/// How much work may go into finding out whether a language is empty.
const EMPTINESS_FUEL: u64 = 50_000;

/// Languages share their parts, and two are equal only if they are the same one.
#[derive(Clone)]
pub struct Language(Arc<Expression>);

pub enum Expression {
    /// In the syntax of the `regex` crate, with no anchors, slashes or line breaks.
    Regex(String),
    Literals(Vec<String>),
    Sequence(Vec<Language>),
    Union(Vec<Language>),
    Intersection(Vec<Language>),
    /// The first without the second.
    Difference([Language; 2]),
}

/// Languages as the terminals of a Lark grammar.
#[derive(Default)]
pub struct Terminals {
    names: HashMap<Language, String>,
    pub definitions: String,
}

impl Language {
    pub fn new(expression: Expression) -> Self {
        Self(Arc::new(expression))
    }

    pub fn regex(source: impl Into<String>) -> Self {
        Self::new(Expression::Regex(source.into()))
    }

    pub fn then(&self, next: &Self) -> Self {
        Self::new(Expression::Sequence(vec![self.clone(), next.clone()]))
    }

    pub fn or(&self, other: &Self) -> Self {
        Self::new(Expression::Union(vec![self.clone(), other.clone()]))
    }

    pub fn and(&self, other: &Self) -> Self {
        Self::new(Expression::Intersection(vec![self.clone(), other.clone()]))
    }

    pub fn without(&self, other: &Self) -> Self {
        Self::new(Expression::Difference([self.clone(), other.clone()]))
    }

    /// Fails if it takes too much work to find out whether the language is empty.
    pub fn automaton(&self) -> Result<Regex> {
        let mut builder = RegexBuilder::new();
        let expression = self.build(&mut builder, &mut HashMap::new())?;
        builder.into_regex_limited(expression, EMPTINESS_FUEL)
    }

    fn build(&self, builder: &mut RegexBuilder, built: &mut HashMap<Self, ExprRef>) -> Result<ExprRef> {
        if let Some(&known) = built.get(self) {
            return Ok(known);
        }
        let mut build_all = |parts: &[Self]| -> Result<Vec<_>> {
            parts.iter().map(|part| part.build(builder, built).map(RegexAst::ExprRef)).collect()
        };
        let tree = match &*self.0 {
            Expression::Regex(source) => RegexAst::Regex(source.clone()),
            Expression::Literals(texts) => {
                RegexAst::Or(texts.iter().cloned().map(RegexAst::Literal).collect())
            }
            Expression::Sequence(parts) => RegexAst::Concat(build_all(parts)?),
            Expression::Union(parts) => RegexAst::Or(build_all(parts)?),
            Expression::Intersection(parts) => RegexAst::And(build_all(parts)?),
            Expression::Difference(parts) => {
                let mut parts = build_all(parts)?;
                parts[1] = RegexAst::Not(Box::new(parts[1].clone()));
                RegexAst::And(parts)
            }
        };
        let expression = builder.mk(&tree)?;
        built.insert(self.clone(), expression);
        Ok(expression)
    }
}

impl PartialEq for Language {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Language {}

impl Hash for Language {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.0).hash(hasher);
    }
}

impl Terminals {
    /// The name of the language's terminal, which is defined when it is first asked for.
    pub fn name(&mut self, language: &Language) -> String {
        if let Some(name) = self.names.get(language) {
            return name.clone();
        }
        let mut join = |parts: &[Language], operator| {
            parts.iter().map(|part| self.name(part)).collect::<Vec<_>>().join(operator)
        };
        let definition = match &*language.0 {
            Expression::Regex(source) => format!("/{source}/"),
            Expression::Literals(texts) => {
                texts.iter().map(|text| lark_literal(text)).collect::<Vec<_>>().join(" | ")
            }
            Expression::Sequence(parts) => join(parts, " "),
            Expression::Union(parts) => join(parts, " | "),
            Expression::Intersection(parts) => join(parts, " & "),
            Expression::Difference(parts) => join(parts, " & ~"),
        };
        let name = format!("T{}", self.names.len());
        let _ = writeln!(self.definitions, "{name}: {definition}");
        self.names.insert(language.clone(), name.clone());
        name
    }
}

/// Lark's strings are JSON's, except that DEL must be escaped too.
pub fn lark_literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
