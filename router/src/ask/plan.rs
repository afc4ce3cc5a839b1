//! A request, checked once into its settings, its fields and which answers each of them sees.

use std::ops::Bound::{Excluded, Unbounded};

use weft_core::request::{FieldError, check_count, in_range, number};
use weft_proto::v1::AskRequest;

use super::field::{Field, Form};
use crate::{catalog::Model, protocol::Kind, request::random_seed};

const MAX_FIELDS: usize = 64;
/// The most rows of logits in a call: one for each branch of each order, and for each token that may be generated.
const MAX_ROWS: u32 = 32_768;
const DEFAULT_MAX_TOKENS: u32 = 256;
const DEFAULT_THINKING_TOKENS: u32 = 1024;

pub struct Plan {
    pub context: String,
    pub fields: Vec<Field>,
    /// For each field, those whose answers it is shown, in the request's order. There is no cycle.
    pub sees: Vec<Vec<usize>>,
    pub mode: Mode,
    pub temperature: f64,
    pub seed: i64,
    pub max_tokens: u32,
    pub thinking_tokens: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Argmax,
    Sample,
}

impl Plan {
    pub fn new(request: AskRequest, model: &Model) -> Result<Self, FieldError> {
        let settings = request.settings.unwrap_or_default();
        let mode = match settings.mode.as_deref() {
            None | Some("argmax") => Mode::Argmax,
            Some("sample") => Mode::Sample,
            Some(_) => return Err(FieldError::new("mode", "must be argmax or sample")),
        };
        let is_sequential = match settings.execution.as_deref() {
            None | Some("batch") => false,
            Some("sequential") => true,
            Some(_) => return Err(FieldError::new("execution", "must be batch or sequential")),
        };
        let tokens =
            |name, given: Option<u32>, default| in_range(name, given.unwrap_or(default), 1..=MAX_ROWS);
        let fields = fields(&request.questions, model)?;
        if settings.thinking_token_budget.is_some() && !fields.iter().any(|field| field.thinks) {
            return Err(FieldError::new("thinking_token_budget", "needs a question with thinking"));
        }
        let plan = Self {
            context: request.context,
            sees: (0..fields.len())
                .map(|index| seen_by(index, &fields, is_sequential))
                .collect::<Result<_, _>>()?,
            fields,
            mode,
            temperature: number("temperature", settings.temperature, (Excluded(0.0), Unbounded))?
                .map_or(1.0, f64::from),
            seed: settings.seed.unwrap_or_else(random_seed),
            max_tokens: tokens("max_tokens", settings.max_tokens, DEFAULT_MAX_TOKENS)?,
            thinking_tokens: tokens(
                "thinking_token_budget",
                settings.thinking_token_budget,
                DEFAULT_THINKING_TOKENS,
            )?,
        };
        plan.check_cycles()?;
        plan.check_work()?;
        Ok(plan)
    }

    fn check_cycles(&self) -> Result<(), FieldError> {
        for (start, field) in self.fields.iter().enumerate() {
            let mut is_reached = vec![false; self.fields.len()];
            let mut pending = vec![start];
            while let Some(index) = pending.pop() {
                if self.sees[index].contains(&start) {
                    let problem = format!("makes a cycle through {:?}", self.fields[index].name);
                    return Err(field.refuse("depends_on", problem));
                }
                pending.extend(
                    self.sees[index].iter().filter(|&&next| !std::mem::replace(&mut is_reached[next], true)),
                );
            }
        }
        Ok(())
    }

    fn check_work(&self) -> Result<(), FieldError> {
        let mut rows = 0;
        for field in &self.fields {
            let thought = if field.thinks { self.thinking_tokens as usize } else { 0 };
            rows += match &field.form {
                Form::Open(_) => thought + self.max_tokens as usize,
                Form::Listed(candidates) => {
                    candidates.orders.count() * (thought + candidates.trie.branches.len())
                }
            };
            if rows > MAX_ROWS as usize {
                let problem = format!(
                    "brings the call to {rows} model steps, and the limit is {MAX_ROWS}; ask for fewer \
                     permutations or tokens"
                );
                return Err(field.refuse("", problem));
            }
        }
        Ok(())
    }
}

fn fields(questions: &[weft_proto::v1::Question], model: &Model) -> Result<Vec<Field>, FieldError> {
    if questions.is_empty() {
        return Err(FieldError::new("questions", "must have at least one field"));
    }
    check_count("questions", questions.len(), MAX_FIELDS)?;
    let mut fields = Vec::<Field>::new();
    for question in questions {
        let field = Field::parse(question, &model.tokenizer)?;
        if fields.iter().any(|other| other.name == field.name) {
            return Err(field.refuse("", "is given twice"));
        }
        if field.thinks && model.protocol.kind == Kind::Plain {
            return Err(field.refuse("thinking", "needs a model that reasons, and this one does not"));
        }
        fields.push(field);
    }
    Ok(fields)
}

fn seen_by(index: usize, fields: &[Field], is_sequential: bool) -> Result<Vec<usize>, FieldError> {
    let field = &fields[index];
    for name in &field.depends_on {
        let problem = match fields.iter().position(|other| other.name == *name) {
            None => "is not among the questions",
            Some(other) if is_sequential && other >= index => "does not come earlier, as sequential needs",
            Some(_) => continue,
        };
        return Err(field.refuse("depends_on", format!("names {:?}, which {problem}", format!("{name:.64}"))));
    }
    let is_seen = |&other: &usize| {
        if is_sequential { other < index } else { field.depends_on.contains(&fields[other].name) }
    };
    Ok((0..fields.len()).filter(is_seen).collect())
}
