//! The ways in which models write tool calls. Each is data, for one parser and one grammar writer.

use serde_json::Value;

use super::{Tool, native};

pub struct Format {
    /// What a chat template of this format contains.
    signature: &'static str,
    /// The markup that may be special tokens.
    pub controls: &'static [&'static str],
    /// Begins the calls.
    pub opening: &'static str,
    /// Ends one call. If empty, the end of the reply does.
    pub closing: &'static str,
    /// Whether the opening is the start of the call's own JSON, and so counts only at the start of a reply.
    pub is_bare: bool,
    pub body: Body,
    /// Under a grammar, the opening is followed by `list.0`, calls like this one with `separator` between
    /// them, and `list.1`. The arguments are JSON in every format.
    pub call: &'static str,
    /// None if a reply has one call at most.
    pub separator: Option<&'static str>,
    pub list: (&'static str, &'static str),
}

/// What stands between the opening and the closing.
pub enum Body {
    /// A JSON object with the name and the arguments, or a list of those.
    Object,
    Named {
        name_after: &'static str,
        arguments_after: &'static str,
        suffix: &'static str,
        /// Reads arguments that are not JSON.
        native: Option<fn(&str, &Tool) -> Option<Value>>,
    },
}

pub const NAME: &str = "$name";
pub const ARGUMENTS: &str = "$arguments";

/// Also what Weft teaches a model whose template knows no tools.
const HERMES: Format = Format {
    signature: "<tool_call>",
    controls: &["<tool_call>", "</tool_call>"],
    opening: "<tool_call>",
    closing: "</tool_call>",
    is_bare: false,
    body: Body::Object,
    call: "\n{\"name\": \"$name\", \"arguments\": $arguments}\n</tool_call>",
    separator: Some("\n<tool_call>"),
    list: ("", ""),
};

const QWEN_XML: Format = Format {
    signature: "<parameter=",
    body: Body::Named {
        name_after: "<function=",
        arguments_after: ">",
        suffix: "</function>",
        native: Some(native::xml),
    },
    call: "\n<function=$name>\n$arguments\n</function>\n</tool_call>",
    ..HERMES
};

const LLAMA_3: Format = Format {
    signature: "\"parameters\": ",
    controls: &[],
    opening: "{\"name\"",
    closing: "",
    is_bare: true,
    call: ": \"$name\", \"parameters\": $arguments}",
    separator: None,
    ..HERMES
};

const MISTRAL_LIST: Format = Format {
    signature: "[TOOL_CALLS]",
    controls: &["[TOOL_CALLS]"],
    opening: "[TOOL_CALLS]",
    closing: "",
    call: "{\"name\": \"$name\", \"arguments\": $arguments}",
    separator: Some(", "),
    list: ("[", "]"),
    ..HERMES
};

const MISTRAL_NAMED: Format = Format {
    signature: "[ARGS]",
    controls: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    opening: "[TOOL_CALLS]",
    closing: "[TOOL_CALLS]",
    body: Body::Named { name_after: "", arguments_after: "[ARGS]", suffix: "", native: None },
    call: "$name[ARGS]$arguments",
    separator: Some("[TOOL_CALLS]"),
    ..HERMES
};

const GEMMA: Format = Format {
    signature: "<|tool_call>",
    controls: &["<|tool_call>", "<tool_call|>", native::GEMMA_QUOTE],
    opening: "<|tool_call>",
    closing: "<tool_call|>",
    body: Body::Named { name_after: "call:", arguments_after: "", suffix: "", native: Some(native::gemma) },
    call: "call:$name$arguments<tool_call|>",
    separator: Some("<|tool_call>"),
    ..HERMES
};

/// A call is a message whose header has a recipient, so the parser finds it by the header.
const HARMONY: Format = Format {
    signature: "<|call|>",
    controls: &[],
    opening: "commentary to=functions.",
    closing: "<|end|>",
    body: Body::Named {
        name_after: "to=functions.",
        arguments_after: "<|message|>",
        suffix: "",
        native: None,
    },
    call: "$name <|constrain|>json<|message|>$arguments",
    separator: None,
    ..HERMES
};

/// A signature that contains another comes first.
static FORMATS: [Format; 7] = [HARMONY, GEMMA, MISTRAL_NAMED, MISTRAL_LIST, QWEN_XML, HERMES, LLAMA_3];

impl Format {
    pub fn of(template: &str) -> Option<&'static Self> {
        if !knows_tools(template) {
            return Some(&HERMES);
        }
        FORMATS.iter().find(|format| template.contains(format.signature))
    }
}

pub fn knows_tools(template: &str) -> bool {
    template.contains("tools") || template.contains("tool_calls")
}
