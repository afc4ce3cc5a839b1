//! What a template can take, found out by rendering sample conversations.

use serde_json::{Value, json};

use super::{rewrite::PLAIN_TOOL_TAGS, template::ChatTemplate};

const TURN_ROLES: [&str; 3] = ["system", "user", "assistant"];
/// The variables with which templates switch thinking on and off.
const THINKING_SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
/// A message's text, which no template has of its own.
const PROBE: &str = "probe4711";
const TOOL_NAME: &str = "tool4711";
const ARGUMENT: &str = "argument4711";

pub struct Capabilities {
    /// The roles whose content the template also understands as a list of parts.
    pub roles_with_parts: Vec<&'static str>,
    /// Whether it understands content only as a list of parts.
    pub needs_parts: bool,
    /// Whether `developer` is a role of its own. Many templates print any role's name, which the model never saw.
    pub knows_developer: bool,
    /// Whether it renders more than the last message.
    pub keeps_history: bool,
    /// Whether it has a way of its own with tools. If not, Weft describes them, and writes their calls, as text.
    pub knows_tools: bool,
    pub thinking_switches: Vec<&'static str>,
    /// Renderings that show its markup, including the tokens that it puts together from pieces.
    pub samples: String,
}

impl Capabilities {
    pub fn probe(template: &ChatTemplate) -> Self {
        let parts = json!([{"type": "text", "text": PROBE}]);
        let render = |roles: &[&str], probed: usize, content: &Value| {
            let other = Value::from("text");
            let turn = |(index, role)| json!({"role": role, "content": if index == probed { content } else { &other }});
            let messages: Vec<_> = roles.iter().enumerate().map(turn).collect();
            template.render(&json!({"messages": messages})).ok().filter(|text| text.contains(PROBE))
        };
        let plain = Value::from(PROBE);
        let takes_parts = |&(index, _): &(usize, &str)| {
            let as_text = render(&TURN_ROLES, index, &plain);
            as_text.is_some() && as_text == render(&TURN_ROLES, index, &parts)
        };
        let needs_parts = render(&["user"], 0, &plain).is_none() && render(&["user"], 0, &parts).is_some();

        let as_developer = render(&["developer", "user"], 0, &plain);
        let as_unknown_role = render(&["undefinedrole", "user"], 0, &plain);
        let is_printed_like_any_role =
            as_developer.as_deref().zip(as_unknown_role).is_some_and(|(own, unknown)| {
                own.to_lowercase() == unknown.to_lowercase().replace("undefinedrole", "developer")
            });

        let with_switch = |switch: &str, is_on: bool| {
            let content = if needs_parts { &parts } else { &plain };
            template.render(&json!({"messages": [{"role": "user", "content": content}], switch: is_on}))
        };
        let with_tools = |messages: Value| {
            template.render(&json!({"messages": messages, "tools": [sample_tool()]})).unwrap_or_default()
        };
        let described =
            with_tools(json!([turn("user")])) + &with_tools(json!([turn("system"), turn("user")]));
        let called = with_tools(sample_call());
        let has_own_calls = called.contains(ARGUMENT) && !called.contains(PLAIN_TOOL_TAGS[0]);
        Self {
            knows_tools: described.contains(TOOL_NAME) || has_own_calls,
            roles_with_parts: TURN_ROLES
                .into_iter()
                .enumerate()
                .filter(takes_parts)
                .map(|(_, role)| role)
                .collect(),
            needs_parts,
            knows_developer: as_developer.is_some() && !is_printed_like_any_role,
            keeps_history: needs_parts || render(&["user", "assistant", "user"], 0, &plain).is_some(),
            thinking_switches: THINKING_SWITCHES
                .into_iter()
                .filter(|switch| with_switch(switch, true) != with_switch(switch, false))
                .collect(),
            samples: described + &called + &plain_samples(template),
        }
    }
}

/// A tool with every field that a template may count on.
pub fn sample_tool() -> Value {
    let parameters = json!({
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Its name"}},
        "required": ["city"],
    });
    json!({"type": "function", "function": {"name": TOOL_NAME, "description": "Looks it up", "parameters": parameters}})
}

fn turn(role: &str) -> Value {
    json!({"role": role, "content": "text"})
}

/// A conversation in which the sample tool is called. Mistral's templates take only ids of this length.
fn sample_call() -> Value {
    let id = "abc123XYZ";
    let call = json!({"id": id, "type": "function", "function": {"name": TOOL_NAME, "arguments": {"city": ARGUMENT}}});
    json!([
        turn("user"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "text", "tool_call_id": id},
    ])
}

fn plain_samples(template: &ChatTemplate) -> String {
    let conversations = [&["user", "assistant", "user"][..], &["system", "user"], &["developer", "user"]];
    let render = |roles: &[&str]| {
        let messages: Vec<_> = roles.iter().map(|role| turn(role)).collect();
        template.render(&json!({"messages": messages})).ok()
    };
    conversations.into_iter().filter_map(render).collect()
}
