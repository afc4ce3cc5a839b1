//! A compiled schema, run by llguidance on single bytes as a worker would run it on tokens.

use std::sync::LazyLock;

use llguidance::{Matcher, ParserFactory, api::TopLevelGrammar, toktrie::ApproximateTokEnv};
use rand::{Rng, rngs::StdRng, seq::IndexedRandom};
use serde_json::Value;

use super::super::{Enforcement, Problem, Schema};

const LONGEST_SENTENCE: usize = 150;
/// Random text prefers these bytes, so that it meets the generated schemas' keys and constants, and ends.
const FAVOURITES: &[u8] = b"abcx012-.,{[\"\"\"}}]]";

static FACTORY: LazyLock<ParserFactory> = LazyLock::new(|| {
    let mut factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
    factory.quiet();
    factory
});

pub struct Grammar(Matcher);

impl Grammar {
    pub fn compile(schema: &Value, enforcement: Enforcement) -> Result<Self, Problem> {
        let expansion = Schema::read(schema)?.into_lark(enforcement, &mut Default::default())?;
        let parser = FACTORY.create_parser(TopLevelGrammar::from_lark(format!("start: {expansion}")));
        Ok(Self(Matcher::new(Ok(parser.unwrap_or_else(|error| panic!("{schema}: {error}"))))))
    }

    pub fn accepts(&self, text: &str) -> bool {
        let mut matcher = self.0.clone();
        text.bytes().all(|byte| matcher.consume_token(byte.into()).is_ok()) && matcher.is_accepting().unwrap()
    }

    /// Whether it accepts the value with its keys in some order.
    pub fn can_write(&self, value: &Value) -> bool {
        spellings(value).iter().any(|text| self.accepts(text))
    }

    /// Whether the value has few enough keys to try all orders, and no number like `2.0` or `2e30`.
    pub fn is_plainly_spelled(value: &Value) -> bool {
        fn orders(value: &Value) -> Option<usize> {
            let product = |parts: Vec<&Value>| {
                parts.into_iter().try_fold(1usize, |all, part| all.checked_mul(orders(part)?))
            };
            match value {
                Value::Number(number) => {
                    let text = number.to_string();
                    (!text.ends_with(".0") && !text.contains('e')).then_some(1)
                }
                Value::Array(items) => product(items.iter().collect()),
                Value::Object(members) => {
                    (1..=members.len()).try_fold(product(members.values().collect())?, usize::checked_mul)
                }
                _ => Some(1),
            }
        }
        orders(value).is_some_and(|orders| orders <= 200)
    }

    /// A random sentence, or None if it grew too long. An error has the text that led into a dead end.
    pub fn sentence(&self, draws: &mut StdRng) -> Result<Option<String>, String> {
        let mut matcher = self.0.clone();
        let mut text = Vec::new();
        while text.len() < LONGEST_SENTENCE {
            let may_end = matcher.is_accepting().unwrap_or(false);
            let mask = matcher.compute_mask().map(|mask| mask.to_list()).unwrap_or_default();
            let allowed: Vec<_> = mask.into_iter().filter_map(|token| u8::try_from(token).ok()).collect();
            if may_end && (allowed.is_empty() || draws.random_bool(0.4)) {
                return Ok(Some(String::from_utf8(text).unwrap()));
            }
            let favourites: Vec<_> =
                FAVOURITES.iter().copied().filter(|byte| allowed.contains(byte)).collect();
            let is_favoured = !favourites.is_empty() && draws.random_bool(0.7);
            let byte = (if is_favoured { favourites } else { allowed }).choose(draws).copied();
            let byte = byte.filter(|&byte| matcher.consume_token(byte.into()).is_ok());
            text.push(byte.ok_or_else(|| String::from_utf8_lossy(&text))?);
        }
        Ok(None)
    }
}

/// The value as JSON, with the keys of its objects in every order.
fn spellings(value: &Value) -> Vec<String> {
    let (brackets, orders): (_, Vec<Vec<Vec<String>>>) = match value {
        Value::Array(items) => (('[', ']'), vec![items.iter().map(spellings).collect()]),
        Value::Object(members) => {
            let member = |(key, value): (&String, _)| {
                spellings(value).iter().map(|text| format!("{}: {text}", Value::from(key.as_str()))).collect()
            };
            (('{', '}'), permutations(members.iter().map(member).collect()))
        }
        scalar => return vec![scalar.to_string()],
    };
    let join = |parts: Vec<Vec<String>>| {
        parts.iter().fold(vec![String::new()], |starts, endings| {
            let comma = |start: &String| if start.is_empty() { "" } else { ", " };
            starts
                .iter()
                .flat_map(|start| endings.iter().map(move |end| format!("{start}{}{end}", comma(start))))
                .collect()
        })
    };
    orders.into_iter().flat_map(join).map(|inside| format!("{}{inside}{}", brackets.0, brackets.1)).collect()
}

fn permutations<T: Clone>(mut items: Vec<T>) -> Vec<Vec<T>> {
    let Some(last) = items.pop() else { return vec![Vec::new()] };
    let mut all = Vec::new();
    for shorter in permutations(items) {
        for place in 0..=shorter.len() {
            let mut order = shorter.clone();
            order.insert(place, last.clone());
            all.push(order);
        }
    }
    all
}
