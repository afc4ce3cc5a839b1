//! Reading a questions file, and a JSON Lines file of contexts.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use weft_core::{
    model::{read_json, read_text},
    request::questions_from_json,
};
use weft_proto::v1::Question;

pub struct Line {
    /// From 1, counting blank lines, as an editor does.
    pub number: usize,
    id: Option<Value>,
    pub context: Result<String, String>,
}

pub fn questions(path: &Path) -> Result<Vec<Question>> {
    let unclear = || format!("cannot understand {}", path.display());
    // YAML's tree is used for both, since it refuses a repeated name where JSON's keeps the last.
    let mut tree: serde_norway::Value =
        if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) {
            read_json(path)?
        } else {
            serde_norway::from_str(&read_text(path)?).with_context(unclear)?
        };
    tree.apply_merge().with_context(unclear)?;
    match serde_json::to_value(tree).with_context(unclear)? {
        Value::Object(questions) => Ok(questions_from_json(questions)),
        _ => bail!("{} must map each field's name to its question", path.display()),
    }
}

pub fn lines(text: &str) -> Vec<Line> {
    let filled = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    filled.map(|(line, number)| Line::parse(number, line)).collect()
}

impl Line {
    fn parse(number: usize, text: &str) -> Self {
        let record = match serde_json::from_str::<Value>(text) {
            Ok(record) => record,
            Err(error) => {
                let problem =
                    format!("not valid JSON at column {}; each line must be one whole value", error.column());
                return Self { number, id: None, context: Err(problem) };
            }
        };
        let context = record.get("context").unwrap_or(&record).as_str().map(Into::into);
        let context =
            context.ok_or_else(|| r#"neither a string nor an object whose "context" is one"#.into());
        Self { number, id: record.get("id").cloned(), context }
    }

    /// What ties a result to this line.
    pub fn identity(&self) -> Value {
        match &self.id {
            Some(id) => json!({"line": self.number, "id": id}),
            None => json!({"line": self.number}),
        }
    }

    pub fn heading(&self) -> String {
        format!(
            "\nline {}: {:.80}\n",
            self.number,
            self.context.as_deref().unwrap_or_default().replace('\n', " ")
        )
    }
}
