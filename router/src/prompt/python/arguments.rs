//! Python lets a caller give any argument by position or by name.

use minijinja::{
    Error, Value,
    value::{Kwargs, Rest, ValueOrKwargs},
};

use super::invalid;

/// A filter's arguments after the filtered value.
pub type FilterArguments = Rest<ValueOrKwargs>;

/// One parameter's argument, if it was given.
pub struct Argument(pub Option<Value>);

/// Matches arguments with the parameters of these names.
pub fn bind<const N: usize>(
    arguments: impl IntoIterator<Item = impl Into<Value>>,
    names: [&str; N],
) -> Result<[Argument; N], Error> {
    let mut positional: Vec<Value> = arguments.into_iter().map(Into::into).collect();
    let named = positional.pop_if(|last| last.is_kwargs()).map(Kwargs::try_from).transpose()?;
    if positional.len() > N {
        return Err(invalid(format!("too many arguments; the parameters are {}", names.join(", "))));
    }
    let mut positional = positional.into_iter();
    let bound = names.map(|name| Argument(positional.next().or_else(|| named.as_ref()?.get(name).ok())));
    named.as_ref().map(Kwargs::assert_all_used).transpose()?;
    Ok(bound)
}

/// The same arguments, each given by name.
pub fn keywords<const N: usize>(arguments: Vec<ValueOrKwargs>, names: [&str; N]) -> Result<Kwargs, Error> {
    let bound = names.into_iter().zip(bind(arguments, names)?);
    Ok(bound.filter_map(|(name, argument)| Some((name, argument.value()?.clone()))).collect())
}

pub fn no_keywords() -> Kwargs {
    Kwargs::from_iter::<[(&str, Value); 0]>([])
}

impl Argument {
    /// Most parameters take None to mean their default.
    pub fn value(&self) -> Option<&Value> {
        self.0.as_ref().filter(|value| !value.is_none() && !value.is_undefined())
    }

    pub fn is_true(&self) -> bool {
        self.value().is_some_and(Value::is_true)
    }

    pub fn text(&self) -> Option<&str> {
        self.value()?.as_str()
    }

    /// None also for a negative number, which stands for "no limit".
    pub fn count(&self) -> Option<usize> {
        self.value()?.as_usize()
    }
}
