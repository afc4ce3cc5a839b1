//! Making sure that every message reaches the prompt.
//!
//! Templates leave out, without a word, what they do not expect: a second system message, a second call, a role.
//! So each conversation is first rendered in outline, with a numbered label in place of each text and call. A label
//! that is missing from the result shows what would be lost, and which rewrites would save it.

use serde_json::{Value, json};

use super::rewrite::{REWRITES, Rewrite, without_native_tools};

const LABEL_START: &str = "zq";
const LABEL_END: &str = "qz";

/// Where in the request a label's text is.
#[derive(Clone, Copy)]
pub enum Origin {
    Message(usize),
    Tools,
}

pub struct Outline {
    messages: Vec<Value>,
    /// One for each label.
    origins: Vec<Origin>,
}

enum Verdict {
    Whole,
    Loses(Origin),
    Refused,
}

impl Outline {
    pub fn of(messages: &[Value]) -> Self {
        let mut outline = Self { messages: Vec::new(), origins: Vec::new() };
        for (index, message) in messages.iter().enumerate() {
            let outlined = outline.outline_message(message, Origin::Message(index));
            outline.messages.push(outlined);
        }
        outline
    }

    fn outline_message(&mut self, message: &Value, origin: Origin) -> Value {
        let has_calls = message.get("tool_calls").is_some();
        let outline_field = |(key, value): (&String, &Value)| {
            let outlined = match (key.as_str(), value) {
                ("role" | "name" | "tool_call_id", _) => value.clone(),
                ("tool_calls", Value::Array(calls)) => {
                    let outline_call = |call: &Value| {
                        let label = self.label(origin);
                        let function = json!({"name": label, "arguments": {"value": label}});
                        json!({"id": call["id"], "type": "function", "function": function})
                    };
                    calls.iter().map(outline_call).collect()
                }
                ("content", Value::Array(parts)) if !has_calls => {
                    parts.iter().map(|_| json!({"type": "text", "text": self.label(origin)})).collect()
                }
                (_, Value::String(text)) if text.is_empty() => value.clone(),
                ("content", _) if !has_calls => self.label(origin).into(),
                // Models are trained without past reasoning, and some without the words beside a call.
                _ => "text".into(),
            };
            (key.clone(), outlined)
        };
        message.as_object().into_iter().flatten().map(outline_field).collect()
    }

    fn label(&mut self, origin: Origin) -> String {
        self.origins.push(origin);
        format!("{LABEL_START}{}{LABEL_END}", self.origins.len() - 1)
    }

    /// Does to the outline what [`without_native_tools`] does to the conversation.
    pub fn without_native_tools(mut self, has_guide: bool) -> Self {
        let guide = has_guide.then(|| self.label(Origin::Tools));
        Self { messages: without_native_tools(self.messages, guide.as_deref()), ..self }
    }

    /// The rewrites that the conversation needs, which are none for most. Fails with what no rewrite can save.
    ///
    /// There are also none if the template refuses the conversation however it is written, so that the real
    /// rendering then fails with the template's own words.
    pub fn plan(
        &self,
        render: impl Fn(Vec<Value>) -> Result<String, String>,
    ) -> Result<Vec<Rewrite>, Origin> {
        let judge = |messages| render(messages).map_or(Verdict::Refused, |prompt| self.check(&prompt));
        let mut verdict = judge(self.messages.clone());
        let mut lost = None;

        // Add rewrites until nothing is lost.
        let mut plan = Vec::new();
        let mut rewritten = self.messages.clone();
        let mut untried = REWRITES.into_iter();
        while !matches!(verdict, Verdict::Whole) {
            if let Verdict::Loses(origin) = verdict {
                lost = Some(origin);
            }
            let Some(rewrite) = untried.next() else {
                return lost.map_or(Ok(Vec::new()), Err);
            };
            let next = rewrite(rewritten.clone());
            if next != rewritten {
                plan.push(rewrite);
                rewritten = next;
                verdict = judge(rewritten.clone());
            }
        }
        // The last one was needed. Take out each earlier one that was not.
        for index in (0..plan.len().saturating_sub(1)).rev() {
            let mut shorter = plan.clone();
            shorter.remove(index);
            if matches!(judge(apply(&shorter, self.messages.clone())), Verdict::Whole) {
                plan = shorter;
            }
        }
        Ok(plan)
    }

    fn check(&self, prompt: &str) -> Verdict {
        let mut is_present = vec![false; self.origins.len()];
        for after_start in prompt.to_ascii_lowercase().split(LABEL_START).skip(1) {
            let number =
                after_start.split_once(LABEL_END).and_then(|(digits, _)| digits.parse::<usize>().ok());
            if let Some(seen) = number.and_then(|number| is_present.get_mut(number)) {
                *seen = true;
            }
        }
        is_present
            .iter()
            .position(|seen| !seen)
            .map_or(Verdict::Whole, |label| Verdict::Loses(self.origins[label]))
    }
}

pub fn apply(plan: &[Rewrite], messages: Vec<Value>) -> Vec<Value> {
    plan.iter().fold(messages, |messages, rewrite| rewrite(messages))
}
