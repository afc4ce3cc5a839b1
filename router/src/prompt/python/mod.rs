//! What templates expect of Python, jinja2 and `transformers`, where minijinja lacks it or does it otherwise.

mod arguments;
mod filters;
mod methods;
mod printing;
mod tojson;

use std::fmt::Write;

use minijinja::{Environment, Error, ErrorKind, Value, value::Rest};

pub use self::tojson::python_json;

pub fn install(environment: &mut Environment<'static>) {
    minijinja_contrib::add_to_environment(environment);
    filters::install(environment);
    environment.set_unknown_method_callback(methods::call);
    environment.set_formatter(|output, state, value| {
        minijinja::escape_formatter(output, state, &printing::to_text(value))
    });
    environment.add_filter("tojson", tojson::tojson);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));
    environment.add_function("strftime_now", strftime_now);
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("{format:?} is no date format")))?;
    Ok(text)
}
