//! A context-free grammar: dropping the rules that lead nowhere, and writing the others as Lark.

use std::fmt::Write;

use serde_json::Value;

use super::{
    Enforcement, Problem,
    language::{Language, Terminals, lark_literal},
};

/// The first rule is where the grammar starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RuleId(usize);

#[derive(Clone)]
pub enum Symbol {
    Text(String),
    Terminal(Language),
    /// A schema for llguidance's own compiler.
    Schema(Value),
    Rule(RuleId),
    Repeated {
        rule: RuleId,
        min: usize,
        max: Option<usize>,
    },
}

#[derive(Clone, Default)]
pub struct Alternative {
    pub symbols: Vec<Symbol>,
    /// A keyword that text of this alternative may break.
    pub unenforced: Option<Problem>,
}

struct Rule {
    alternatives: Vec<Alternative>,
    /// Whether the alternatives are the cases of one value, and not ways to go on within an array or object.
    is_value: bool,
}

#[derive(Default)]
pub struct Rules(Vec<Rule>);

impl<const N: usize> From<[Symbol; N]> for Alternative {
    fn from(symbols: [Symbol; N]) -> Self {
        Self { symbols: symbols.into(), unenforced: None }
    }
}

impl Alternative {
    fn rules(&self) -> impl Iterator<Item = usize> {
        self.symbols.iter().filter_map(|symbol| match symbol {
            Symbol::Rule(rule) | Symbol::Repeated { rule, .. } => Some(rule.0),
            _ => None,
        })
    }

    fn is_null(&self) -> bool {
        matches!(&self.symbols[..], [Symbol::Text(text)] if text == "null")
    }

    /// A keyword that is unenforced here, or in a rule that this leads to.
    fn problem(&self, of_rules: &[Option<Problem>]) -> Option<Problem> {
        self.unenforced.clone().or_else(|| self.rules().find_map(|rule| of_rules[rule].clone()))
    }
}

impl Rules {
    pub fn add(&mut self, alternatives: Vec<Alternative>) -> RuleId {
        self.0.push(Rule { alternatives, is_value: false });
        RuleId(self.0.len() - 1)
    }

    /// Gives a rule that was added empty the cases of a value.
    pub fn define_value(&mut self, rule: RuleId, alternatives: Vec<Alternative>) {
        self.0[rule.0] = Rule { alternatives, is_value: true };
    }

    /// None if the grammar has no sentence.
    pub fn into_lark(mut self, enforcement: Enforcement) -> Result<Option<String>, Problem> {
        self.drop_dead_ends();
        if self.0[0].alternatives.is_empty() {
            return Ok(None);
        }
        if enforcement != Enforcement::BestEffort {
            self.drop_unenforced(enforcement == Enforcement::EnforceableBranches)?;
        }
        Ok(Some(self.lark()))
    }

    /// Drops each alternative that can never be completed, so that a model can't be led into one.
    fn drop_dead_ends(&mut self) {
        let can_end = |alternative: &Alternative, ends: &[Option<()>]| {
            alternative.rules().all(|rule| ends[rule].is_some())
        };
        let ends =
            self.propagate(|rule, ends| rule.alternatives.iter().any(|one| can_end(one, ends)).then_some(()));
        for rule in &mut self.0 {
            rule.alternatives.retain(|alternative| can_end(alternative, &ends));
        }
    }

    fn drop_unenforced(&mut self, may_drop_cases: bool) -> Result<(), Problem> {
        let problems = self.propagate(|rule, problems| {
            let can_do_without = may_drop_cases
                && rule.is_value
                && rule.alternatives.iter().any(|case| !case.is_null() && case.problem(problems).is_none());
            rule.alternatives
                .iter()
                .find_map(|alternative| alternative.problem(problems))
                .filter(|_| !can_do_without)
        });
        if let Some(problem) = &problems[0] {
            return Err(problem.clone());
        }
        let mut first_dropped = None;
        for rule in &mut self.0 {
            rule.alternatives.retain(|alternative| {
                let problem = alternative.problem(&problems);
                first_dropped = first_dropped.take().or(problem.clone());
                problem.is_none()
            });
        }
        // A recursion may have had its only way out through a case that is gone now.
        let Some(problem) = first_dropped else { return Ok(()) };
        self.drop_dead_ends();
        if self.0[0].alternatives.is_empty() { Err(problem) } else { Ok(()) }
    }

    /// Finds a fact about each rule that can follow from facts about the rules that it uses.
    fn propagate<T: Clone>(&self, derive: impl Fn(&Rule, &[Option<T>]) -> Option<T>) -> Vec<Option<T>> {
        let mut users = vec![Vec::new(); self.0.len()];
        for (index, rule) in self.0.iter().enumerate() {
            rule.alternatives.iter().flat_map(Alternative::rules).for_each(|used| users[used].push(index));
        }
        let mut facts = vec![None; self.0.len()];
        let mut is_pending = vec![true; self.0.len()];
        let mut pending: std::collections::VecDeque<_> = (0..self.0.len()).rev().collect();
        while let Some(index) = pending.pop_front() {
            is_pending[index] = false;
            facts[index] = derive(&self.0[index], &facts);
            for &user in users[index].iter().filter(|_| facts[index].is_some()) {
                if facts[user].is_none() && !std::mem::replace(&mut is_pending[user], true) {
                    pending.push_back(user);
                }
            }
        }
        facts
    }

    fn lark(&self) -> String {
        let mut terminals = Terminals::default();
        let mut lark = String::from("start: r0\n");
        let mut is_reached = vec![false; self.0.len()];
        is_reached[0] = true;
        let mut pending = vec![0];
        while let Some(index) = pending.pop() {
            let mut expansions = Vec::new();
            for alternative in &self.0[index].alternatives {
                pending.extend(
                    alternative.rules().filter(|&rule| !std::mem::replace(&mut is_reached[rule], true)),
                );
                let symbols: Vec<_> =
                    alternative.symbols.iter().map(|symbol| symbol.lark(&mut terminals)).collect();
                expansions.push(if symbols.is_empty() { "\"\"".into() } else { symbols.join(" ") });
            }
            let _ = writeln!(lark, "r{index}: {}", expansions.join(" | "));
        }
        lark + &terminals.definitions
    }
}

impl Symbol {
    fn lark(&self, terminals: &mut Terminals) -> String {
        match self {
            Self::Text(text) => lark_literal(text),
            Self::Terminal(language) => terminals.name(language),
            Self::Schema(schema) => format!("%json {schema}"),
            Self::Rule(rule) => format!("r{}", rule.0),
            Self::Repeated { rule, min, max } => {
                format!("r{}{{{min},{}}}", rule.0, max.map(|max| max.to_string()).unwrap_or_default())
            }
        }
    }
}
