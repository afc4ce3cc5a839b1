//! Giving `reasoning_effort` its effect on a template that has no variable of that name.

use serde_json::{Map, Value};
use weft_core::request::FieldError;

use super::{probe::Capabilities, template::ChatTemplate};

const VARIABLE: &str = "reasoning_effort";
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// A template that handles one of these belongs to a model that reasons.
const REASONING_ENDS: [&str; 2] = ["</think>", "[/THINK]"];

/// Sets the template's thinking switches: off for "none", and on for any other effort.
pub fn apply(
    variables: &mut Map<String, Value>,
    template: &ChatTemplate,
    capabilities: &Capabilities,
) -> Result<(), FieldError> {
    let Some(effort) = variables.get(VARIABLE) else { return Ok(()) };
    let refuse = |problem: &str| Err(FieldError::new(VARIABLE, problem));
    let thinks = effort != "none";
    if !template.reads(VARIABLE) {
        if !EFFORTS.iter().any(|known| effort == known) {
            return refuse(&format!("must be one of {}", EFFORTS.join(", ")));
        }
        let always_reasons = REASONING_ENDS.iter().any(|end| template.mentions(end));
        match (capabilities.thinking_switches.is_empty(), thinks) {
            (true, true) => return refuse("means nothing to this model; see thinking_token_budget"),
            (true, false) if always_reasons => {
                return refuse(
                    "cannot be none, since this model has no switch for thinking; see thinking_token_budget",
                );
            }
            _ => {}
        }
    }
    for &switch in &capabilities.thinking_switches {
        if *variables.entry(switch).or_insert(thinks.into()) != thinks {
            return refuse(&format!("contradicts {switch} in chat_template_kwargs"));
        }
    }
    Ok(())
}
