//! From a request's constraint, tools and protocol to the worker's guidance and the parser's layout.

mod grammar;
mod reasoning;
mod schema;

use std::sync::Arc;

use serde_json::{Value, json};
use weft_core::{TokenId, request::FieldError};
use weft_proto::{
    internal::v1::{Choices, Guidance, guidance::Payload},
    v1::Structure,
};

pub use self::schema::Schema;
use self::{grammar::GrammarWriter, reasoning::Situation};
use crate::{
    catalog::Model,
    output::{Layout, Section},
    protocol::Kind,
    tools::{ToolChoice, Toolbox},
};

const MAX_CONSTRAINT_BYTES: usize = 1 << 20;

/// The caller's own constraint, and the field that it came in.
pub struct Constraint {
    field: &'static str,
    form: Form,
}

enum Form {
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    Lark(String),
}

/// Roughly how many bytes there are to work through.
pub fn size(structure: &Structure) -> usize {
    prost::Message::encoded_len(structure)
}

impl Constraint {
    pub fn take(structure: &mut Structure) -> Result<Option<Self>, FieldError> {
        let bytes = size(structure);
        let Structure { json, json_object, regex, choice, grammar, .. } = structure;
        let forms = [
            ("json", json.take().map(|text| serde_json::from_str(&text).map(Form::Json))),
            ("json_object", json_object.then(|| Ok(Form::Json(json!({"type": "object"}))))),
            ("regex", regex.take().map(|pattern| Ok(Form::Regex(pattern)))),
            ("choice", (!choice.is_empty()).then(|| Ok(Form::Choice(std::mem::take(choice))))),
            ("grammar", grammar.take().map(|source| Ok(Form::Lark(source)))),
        ];
        let mut given = forms.into_iter().filter_map(|(field, form)| Some((field, form?)));
        let Some((field, form)) = given.next() else { return Ok(None) };
        if let Some((second, _)) = given.next() {
            return Err(FieldError::new(
                second,
                format!("cannot be used with {field}: a reply has one constraint"),
            ));
        }
        if bytes > MAX_CONSTRAINT_BYTES {
            return Err(FieldError::new(
                field,
                format!("has {bytes} bytes, and the limit is {MAX_CONSTRAINT_BYTES}"),
            ));
        }
        Ok(Some(Self {
            field,
            form: form.map_err(|error| FieldError::new(field, format!("is not valid JSON: {error}")))?,
        }))
    }
}

/// All that shapes a reply beyond sampling.
pub struct Shape {
    pub constraint: Option<Constraint>,
    pub structure: Structure,
    pub toolbox: Option<Toolbox>,
    pub is_chat: bool,
}

impl Shape {
    pub fn is_constrained(&self) -> bool {
        self.constraint.is_some() || self.toolbox.as_ref().is_some_and(Toolbox::is_constraint)
    }

    pub fn plan(
        mut self,
        model: &Model,
        prompt: &[TokenId],
    ) -> Result<(Option<Guidance>, Layout), FieldError> {
        let (protocol, is_constrained) = (&model.protocol, self.is_constrained());
        let situation = Situation::new(protocol, &model.tokenizer, prompt, self.is_chat);
        let has_own_constraint = self.constraint.is_some();
        let mut guidance = self.payload(model)?;

        let Structure {
            structured_output_start: start,
            response_completion_boundary,
            thinking_token_budget,
            ..
        } = self.structure;
        if start.is_some() && !is_constrained {
            return Err(FieldError::new("structured_output_start", "needs a constraint to start"));
        }
        let writes_header = !is_constrained || self.toolbox.is_some();
        if is_constrained || thinking_token_budget.is_some() {
            guidance.prelude = situation.prelude(start.as_ref(), writes_header)?;
        }
        match (&mut guidance.prelude, thinking_token_budget) {
            (Some(prelude), Some(budget)) => {
                prelude.budget = Some(prelude.budget.map_or(budget, |own| own.min(budget)))
            }
            (None, Some(_)) if protocol.kind == Kind::Plain => {
                return Err(FieldError::new(
                    "thinking_token_budget",
                    "needs a model that reasons, and this one does not",
                ));
            }
            _ => {}
        }
        guidance.boundary = situation.boundary(response_completion_boundary.as_ref(), is_constrained)?;
        if protocol.kind == Kind::Harmony && is_constrained {
            let ending = match &self.toolbox {
                None => Some("<|return|>"),
                Some(toolbox) => (toolbox.choice != ToolChoice::Auto).then_some("<|call|>"),
            };
            guidance.end_tokens.extend(ending.and_then(|spelling| model.tokenizer.token_id(spelling)));
        }
        // Models with control tokens of their own are kept from writing any other special token.
        let has_controls = self.is_chat && matches!(protocol.kind, Kind::Harmony | Kind::GemmaThought);
        let is_needed = has_controls || guidance != Guidance::default();
        guidance.control_tokens = protocol.control_tokens();

        let first = match &self.toolbox {
            _ if !self.is_chat => Section::Verbatim,
            None if is_constrained || protocol.kind == Kind::Plain => Section::Verbatim,
            _ if protocol.kind == Kind::Harmony => Section::Header,
            _ if !is_constrained && situation.open_envelope().is_some() => Section::Reasoning,
            _ => Section::Start,
        };
        let layout = Layout {
            protocol: protocol.clone(),
            prelude: guidance.prelude.clone().filter(|_| is_constrained && self.is_chat).map(Arc::new),
            first,
            may_reason: !is_constrained,
            calls_only_first: has_own_constraint,
            toolbox: self.toolbox,
        };
        Ok((is_needed.then_some(guidance), layout))
    }

    /// Guidance with just the payload's grammar.
    fn payload(&mut self, model: &Model) -> Result<Guidance, FieldError> {
        let mut writer = GrammarWriter::default();
        let format = || {
            let unknown = || {
                FieldError::new(
                    "tools",
                    "cannot be used: this model writes calls in a form that Weft does not know",
                )
            };
            model.protocol.tool_format.ok_or_else(unknown)
        };
        let (field, payload) = match (self.constraint.take(), &self.toolbox) {
            (None, None) => return Ok(Guidance::default()),
            (None, Some(toolbox)) if !toolbox.is_constraint() => {
                return format().map(|_| Guidance::default());
            }
            (None, Some(toolbox)) => {
                ("tools", Payload::Lark(writer.calls(&model.protocol, format()?, toolbox, None)?))
            }
            (Some(Constraint { field, form: Form::Json(schema) }), Some(toolbox))
                if toolbox.choice == ToolChoice::Auto =>
            {
                let answer = writer.json(field, &schema)?;
                (field, Payload::Lark(writer.calls(&model.protocol, format()?, toolbox, Some(&answer))?))
            }
            (Some(Constraint { field, .. }), Some(_)) => {
                let problem = "cannot be used with these tools: a reply has one constraint, except that a JSON \
                               response_format goes with tools if tool_choice is auto";
                return Err(FieldError::new(field, problem));
            }
            (Some(Constraint { field, form }), None) => (
                field,
                match form {
                    Form::Json(schema) => Payload::Lark(format!("start: {}", writer.json(field, &schema)?)),
                    Form::Regex(pattern) => Payload::Lark(grammar::regex(&pattern)),
                    Form::Choice(options) => Payload::Choices(Choices { options }),
                    Form::Lark(source) => Payload::Lark(writer.lark(field, &source)?),
                },
            ),
        };
        let spellings = writer.strings.into_iter().collect();
        Ok(Guidance { payload: Some(payload), spellings, field: field.into(), ..Guidance::default() })
    }
}
