//! The ways in which models write tool calls. Each is data, for one reader and one grammar writer.

use super::literal::GEMMA_QUOTE;

pub struct Format {
    /// The markup that may be special tokens.
    pub controls: &'static [&'static str],
    pub placement: Placement,
    /// Begins the calls.
    pub opening: &'static str,
    /// Ends one call. If empty, the end of the reply does.
    pub closing: &'static str,
    pub body: Body,
    /// Under a grammar, the opening is followed by `list.0`, calls like this one with `separator` between
    /// them, and `list.1`. The arguments are JSON in every format.
    pub call: &'static str,
    /// None if a reply under a grammar has one call at most.
    pub separator: Option<&'static str>,
    pub list: (&'static str, &'static str),
}

/// Where in a reply a call stands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// Anywhere, after the opening.
    Wrapped,
    /// At the start, with no markup: the opening is the start of the call's own JSON.
    Bare,
    /// In a Harmony message whose header has a recipient.
    Header,
}

/// What stands between the opening and the closing.
#[derive(Clone, Copy)]
pub enum Body {
    /// A JSON object with the name and the arguments.
    Object,
    /// The name after one marker, and the arguments as an object after another.
    Named { name_after: &'static str, arguments_after: &'static str },
    /// A `<function=name>` element with a `<parameter=key>` element for each argument. Models often write it
    /// without the opening.
    Xml,
}

pub const NAME: &str = "$name";
pub const ARGUMENTS: &str = "$arguments";
pub const XML_FUNCTION: &str = "<function=";

/// Also what Weft teaches a model whose template knows no tools.
pub const HERMES: Format = Format {
    controls: &["<tool_call>", "</tool_call>"],
    placement: Placement::Wrapped,
    opening: "<tool_call>",
    closing: "</tool_call>",
    body: Body::Object,
    call: "\n{\"name\": \"$name\", \"arguments\": $arguments}\n</tool_call>",
    separator: Some("\n<tool_call>"),
    list: ("", ""),
};

pub const QWEN_XML: Format =
    Format { body: Body::Xml, call: "\n<function=$name>\n$arguments\n</function>\n</tool_call>", ..HERMES };

pub const LLAMA_3: Format = Format {
    controls: &[],
    placement: Placement::Bare,
    opening: "{\"name\"",
    closing: "",
    call: ": \"$name\", \"parameters\": $arguments}",
    separator: None,
    ..HERMES
};

pub const MISTRAL_LIST: Format = Format {
    controls: &["[TOOL_CALLS]"],
    opening: "[TOOL_CALLS]",
    closing: "",
    call: "{\"name\": \"$name\", \"arguments\": $arguments}",
    separator: Some(", "),
    list: ("[", "]"),
    ..HERMES
};

pub const MISTRAL_NAMED: Format = Format {
    controls: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    opening: "[TOOL_CALLS]",
    closing: "[TOOL_CALLS]",
    body: Body::Named { name_after: "", arguments_after: "[ARGS]" },
    call: "$name[ARGS]$arguments",
    separator: Some("[TOOL_CALLS]"),
    ..HERMES
};

pub const GEMMA: Format = Format {
    controls: &["<|tool_call>", "<tool_call|>", GEMMA_QUOTE],
    opening: "<|tool_call>",
    closing: "<tool_call|>",
    body: Body::Named { name_after: "call:", arguments_after: "" },
    call: "call:$name$arguments<tool_call|>",
    separator: Some("<|tool_call>"),
    ..HERMES
};

pub const HARMONY: Format = Format {
    controls: &[],
    placement: Placement::Header,
    opening: "commentary to=functions.",
    closing: "<|end|>",
    body: Body::Named { name_after: "to=functions.", arguments_after: "<|message|>" },
    call: "$name <|constrain|>json<|message|>$arguments",
    separator: None,
    ..HERMES
};

pub static FORMATS: [Format; 7] = [HERMES, QWEN_XML, LLAMA_3, MISTRAL_LIST, MISTRAL_NAMED, GEMMA, HARMONY];
