//! Parsing flags that may hold a secret. clap's own errors quote the value that they are about.

use std::ffi::OsStr;

use anyhow::{Result, ensure};
use clap::{
    Arg, Command,
    builder::{StringValueParser, TypedValueParser},
    error::{ContextKind, ContextValue, ErrorKind},
};

/// A value parser whose errors name the flag and the problem, and never the value.
#[derive(Clone)]
pub struct Unquoted<T>(pub fn(&str) -> Result<T>);

impl<T: Clone + Send + Sync + 'static> TypedValueParser for Unquoted<T> {
    type Value = T;

    fn parse_ref(&self, command: &Command, flag: Option<&Arg>, value: &OsStr) -> Result<T, clap::Error> {
        let text = StringValueParser::new().parse_ref(command, flag, value)?;
        self.0(&text).map_err(|problem| {
            let name = flag.and_then(Arg::get_long).unwrap_or_default();
            let message = format!("invalid value for --{name}: {problem:#}\n");
            clap::Error::raw(ErrorKind::ValueValidation, message).with_cmd(command)
        })
    }
}

/// Checks the address of a gRPC server. A password in it would not be sent, and would show in error messages.
pub fn grpc_address(text: &str) -> Result<String> {
    ensure!(
        !text.contains('@'),
        "a gRPC address takes no user or password; credentials have flags of their own, which --help lists"
    );
    Ok(text.into())
}

/// Hides an unexpected word that follows a secret, as the second key of `--api-keys ONE TWO` does.
///
/// The flags that hold secrets are those whose variables `--help` hides.
pub fn hide_stray_secret(mut error: clap::Error, command: &Command, words: &[String]) -> clap::Error {
    let Some(ContextValue::String(stray)) = error.get(ContextKind::InvalidArg) else { return error };
    let mut before = words.iter().take_while(|word| *word != stray);
    let is_value = error.kind() == ErrorKind::UnknownArgument && !stray.starts_with("--");
    if is_value && before.any(|word| is_secret_flag(command, word)) {
        let placeholder = "(not shown, since it may be a secret)";
        error.insert(ContextKind::InvalidArg, ContextValue::String(placeholder.into()));
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(Vec::new()));
    }
    error
}

fn is_secret_flag(command: &Command, word: &str) -> bool {
    let name = word.split('=').next().and_then(|flag| flag.strip_prefix("--"));
    command.get_arguments().any(|flag| flag.is_hide_env_values_set() && flag.get_long() == name)
        || command.get_subcommands().any(|subcommand| is_secret_flag(subcommand, word))
}
