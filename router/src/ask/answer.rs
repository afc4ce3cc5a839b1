//! Answering one field.

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tonic::{Code, Status};
use weft_core::{TokenId, request::FieldError};
use weft_proto::{
    internal::v1::Prelude,
    v1::{
        Answer, ChatOptions, Choice, Ending, FinishReason, GenerateRequest, Message, Probability, Sampling,
        Structure,
    },
};

use super::{
    calls::{Calls, WINDOW},
    distribution,
    draws::Draws,
    field::{Candidates, Field, Form, key},
    orders::Order,
    plan::{Mode, Plan},
    wording,
};
use crate::{catalog::Model, protocol::Kind};

/// What a model writes after thinking about candidates. It only shows where the reasoning has ended.
const AFTER_THOUGHT: &str = "{";

pub struct Answerer<'a> {
    pub plan: &'a Plan,
    pub model: &'a Model,
    pub calls: &'a Calls<'a>,
}

impl Answerer<'_> {
    /// Finds what only rendering and compiling can, so that no field is worked on if another is wrong.
    pub async fn check(&self) -> Result<(), Status> {
        let mut grammars = Vec::new();
        for field in &self.plan.fields {
            let request = match &field.form {
                Form::Open(schema) => self.open_request(field, schema, &[]),
                Form::Listed(candidates) => self.listed_request(field, candidates, &candidates.given, &[]),
            };
            self.calls.prepare(request.clone()).await.map_err(|status| located(field, status))?;
            grammars.extend(matches!(field.form, Form::Open(_)).then_some((field, request)));
        }
        for (field, request) in grammars {
            self.calls.compile(request).await.map_err(|status| located(field, status))?;
        }
        Ok(())
    }

    pub async fn answer(&self, field: &Field, seen: Vec<Answer>) -> Result<Answer, Status> {
        let answer = match &field.form {
            Form::Open(schema) => self.write(field, schema, &seen).await.map(|value| (value, Vec::new())),
            Form::Listed(candidates) => self.choose(field, candidates, &seen).await,
        };
        let (value, probabilities) = answer.map_err(|status| located(field, status))?;
        Ok(Answer { name: field.name.clone(), value, probabilities })
    }

    async fn write(&self, field: &Field, schema: &Value, seen: &[Answer]) -> Result<String, Status> {
        let reply = self.generate(field, self.open_request(field, schema, seen)).await?;
        wording::value_in(field.reply_key(), &reply.text)
            .ok_or_else(|| field.refuse("", "got a value that JSON cannot hold").into())
    }

    async fn choose(
        &self,
        field: &Field,
        candidates: &Candidates,
        seen: &[Answer],
    ) -> Result<(String, Vec<Probability>), Status> {
        let mut draws = Draws::new(self.plan.seed, &field.name, "choice");
        let orders = candidates.orders.list(&candidates.given, &mut draws);
        let weighed = stream::iter(orders).map(|order| self.weigh(field, candidates, order, seen));
        let mean = distribution::mean(&weighed.buffered(WINDOW).try_collect::<Vec<_>>().await?);
        let chosen = match self.plan.mode {
            Mode::Argmax => distribution::likeliest(&mean, &candidates.given),
            Mode::Sample => distribution::draw(&mean, draws.fraction()),
        };
        let reported = candidates.given.iter().filter(|_| candidates.reports_probabilities);
        let probabilities = reported.map(|&index| Probability {
            candidate: key(&candidates.values[index]),
            probability: mean[index],
        });
        Ok((candidates.values[chosen].to_string(), probabilities.collect()))
    }

    /// The candidates' probabilities when they are shown in one order.
    async fn weigh(
        &self,
        field: &Field,
        candidates: &Candidates,
        order: Order,
        seen: &[Answer],
    ) -> Result<Vec<f64>, Status> {
        let request = self.listed_request(field, candidates, &order, seen);
        let run = self.calls.prepare(request.clone()).await?.run;
        let reasoning = if field.thinks {
            self.reasoning(self.generate(field, request).await?.token_ids)
        } else {
            run.guidance.and_then(|guidance| guidance.prelude).map(no_reasoning).unwrap_or_default()
        };
        let prompt = [run.prompt, reasoning].concat();
        let branches = &candidates.trie.branches;
        let scores = stream::iter(0..branches.len()).map(|index| {
            let branch = &branches[index];
            self.calls.score([&prompt[..], &branch.path].concat(), branch.next_tokens())
        });
        let scores: Vec<_> = scores.buffered(WINDOW).try_collect().await?;
        Ok(distribution::tempered(&candidates.trie.logprobs(&scores), self.plan.temperature))
    }

    /// A reply's tokens up to its payload, which is [`AFTER_THOUGHT`].
    fn reasoning(&self, mut reply: Vec<TokenId>) -> Vec<TokenId> {
        let is_payload =
            |&token: &TokenId| self.model.tokenizer.text_bytes(token).ends_with(AFTER_THOUGHT.as_bytes());
        reply.truncate(reply.iter().rposition(is_payload).unwrap_or(0));
        reply
    }

    /// A reply that the model ended itself.
    async fn generate(&self, field: &Field, request: GenerateRequest) -> Result<Choice, Status> {
        let choice = self.calls.generate(request).await?.choices.pop().unwrap_or_default();
        let problem = match choice.finish_reason() {
            FinishReason::Eos => return Ok(choice),
            FinishReason::ContentFilter => "was ended by the server's content filter".into(),
            _ => format!(
                "ran out of tokens after {}; bound the value, raise max_tokens or shorten the context",
                choice.token_ids.len()
            ),
        };
        Err(field.refuse("", problem).into())
    }

    fn open_request(&self, field: &Field, schema: &Value, seen: &[Answer]) -> GenerateRequest {
        let question = wording::open_question(&self.plan.context, seen, field, schema);
        let grammar = Some(wording::grammar(field.reply_key(), schema));
        self.request(field, question, Structure { grammar, ..Structure::default() })
    }

    fn listed_request(
        &self,
        field: &Field,
        candidates: &Candidates,
        order: &[usize],
        seen: &[Answer],
    ) -> GenerateRequest {
        let shown = order.iter().map(|&index| &candidates.values[index]);
        let question = wording::listed_question(&self.plan.context, seen, field, shown);
        self.request(
            field,
            question,
            Structure { choice: vec![AFTER_THOUGHT.into()], ..Structure::default() },
        )
    }

    fn request(&self, field: &Field, content: String, structure: Structure) -> GenerateRequest {
        let plan = self.plan;
        let budget = if field.thinks { plan.thinking_tokens } else { 0 };
        let sampling = Sampling {
            temperature: Some(if plan.mode == Mode::Sample { plan.temperature } else { 0.0 }),
            seed: Some(Draws::new(plan.seed, &field.name, "generation").number() as i64),
            ..Sampling::default()
        };
        let switch = json!({"enable_thinking": field.thinks});
        let thinking_token_budget = (self.model.protocol.kind != Kind::Plain).then_some(budget);
        GenerateRequest {
            messages: vec![Message { role: "user".into(), content, ..Message::default() }],
            chat: Some(ChatOptions {
                chat_template_kwargs: Some(switch.to_string()),
                ..ChatOptions::default()
            }),
            sampling: Some(sampling),
            ending: Some(Ending { max_tokens: Some(plan.max_tokens + budget), ..Ending::default() }),
            structure: Some(Structure { thinking_token_budget, ..structure }),
            ..GenerateRequest::default()
        }
    }
}

/// What a reasoning model writes before a payload that it has not thought about.
fn no_reasoning(Prelude { lead, opening, is_optional, bypass, closing, after, .. }: Prelude) -> Vec<TokenId> {
    if is_optional { [lead, bypass].concat() } else { [lead, opening, closing, after].concat() }
}

/// Renames the field of an ordinary request's refusal to the one that the caller wrote.
fn located(field: &Field, status: Status) -> Status {
    if status.code() != Code::InvalidArgument {
        return status;
    }
    match status.message().split_once(' ') {
        Some(("grammar", problem)) => field.refuse("", problem).into(),
        _ if FieldError::code_of(&status).is_some() => FieldError::restated(&status, Some("context")),
        Some(("messages", _)) => {
            FieldError::new("model", format!("cannot be asked: {}", status.message())).into()
        }
        _ => status,
    }
}
