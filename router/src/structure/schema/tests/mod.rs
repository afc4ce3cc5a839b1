//! The grammar against an independent validator, in both directions: all that it writes is valid, and it can
//! write all that is valid.

mod generator;
mod grammar;

use rand::{SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use self::{generator::Generator, grammar::Grammar};
use super::Enforcement;

/// `WEFT_SCHEMA_SEEDS` asks for more.
const SEEDS: u64 = 1500;
const VALUES_PER_SCHEMA: usize = 60;
const SENTENCES_PER_SCHEMA: usize = 20;

fn validator(schema: &Value) -> jsonschema::Validator {
    jsonschema::options().should_validate_formats(true).build(schema).unwrap()
}

fn refusal(schema: Value) -> String {
    Grammar::compile(&schema, Enforcement::Exact).err().expect("it is refused").to_string()
}

#[test]
fn generated_schemas_are_neither_broken_nor_narrowed() {
    let seeds = std::env::var("WEFT_SCHEMA_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    let [mut refused, mut valid, mut written] = [0; 3];
    for seed in 0..seeds {
        let mut generator = Generator(StdRng::seed_from_u64(seed));
        let schema = generator.root();
        let validator = validator(&schema);
        let mut values: Vec<_> = (0..VALUES_PER_SCHEMA).map(|_| generator.value(2)).collect();
        let grammar = match Grammar::compile(&schema, Enforcement::Exact) {
            Ok(grammar) => grammar,
            Err(problem) if problem.starts_with("allows no value") => {
                let fitting = values.iter().find(|value| validator.is_valid(value));
                assert_eq!(fitting, None, "seed {seed}: {schema} {problem}");
                continue;
            }
            Err(problem) => {
                assert!(problem.contains("cannot be enforced"), "seed {seed}: {schema} {problem}");
                refused += 1;
                continue;
            }
        };
        for _ in 0..SENTENCES_PER_SCHEMA {
            let sentence = grammar.sentence(&mut generator.0);
            let sentence =
                sentence.unwrap_or_else(|text| panic!("seed {seed}: {schema} is stuck after {text}"));
            let Some(text) = sentence.filter(|text| !has_more_digits_than_a_double(text)) else { continue };
            let value: Value = serde_json::from_str(&text).unwrap();
            assert!(validator.is_valid(&value), "seed {seed}: {schema} writes {text}");
            // A small change to a valid value is much likelier to be valid too than a random value is.
            values.push(generator.changed(value));
            written += 1;
        }
        for value in values.iter().filter(|value| Grammar::is_plainly_spelled(value)) {
            let is_valid = validator.is_valid(value);
            assert_eq!(grammar.can_write(value), is_valid, "seed {seed}: {schema} and {value}");
            valid += u64::from(is_valid);
        }
    }
    println!(
        "{seeds} schemas: {refused} refused, {written} sentences written, {valid} valid values accepted"
    );
    assert!(refused < seeds / 10 && written > 8 * seeds && valid > 10 * seeds);
}

/// The validator would round such a number, perhaps onto a bound.
fn has_more_digits_than_a_double(text: &str) -> bool {
    text.split(|character: char| !character.is_ascii_digit() && character != '.')
        .any(|digits| digits.len() > 12)
}

#[test]
fn every_format_writes_only_what_the_validator_takes() {
    let formats = "date time date-time duration email hostname ipv4 ipv6 uuid uri uri-reference iri iri-reference \
                   json-pointer relative-json-pointer";
    let mut draws = StdRng::seed_from_u64(0);
    for format in formats.split(' ') {
        let schema = json!({"type": "string", "format": format});
        let grammar = Grammar::compile(&schema, Enforcement::Exact).unwrap();
        let validator = validator(&schema);
        let texts: Vec<_> = (0..150).filter_map(|_| grammar.sentence(&mut draws).unwrap()).collect();
        assert!(texts.len() > 50, "{format}");
        // The validator also applies IDNA's rules to labels with two dashes.
        for text in texts.into_iter().filter(|text| format != "hostname" || !text.contains("--")) {
            assert!(validator.is_valid(&serde_json::from_str(&text).unwrap()), "{format}: {text}");
        }
    }
}

#[test]
fn particular_schemas_allow_exactly_their_values() {
    let versioned = json!({
        "type": "object", "properties": {"version": {"enum": [1, 2, 3]}}, "required": ["version"],
        "if": {"properties": {"version": {"const": 1}}}, "then": {"required": ["legacy"]},
    });
    let nested_id = json!({
        "$id": "https://example.com/root", "$ref": "inner",
        "$defs": {"x": {"type": "string"}, "i": {"$id": "inner", "$ref": "#/$defs/x", "$defs": {"x": {"type": "null"}}}},
    });
    let names =
        json!({"propertyNames": {"$ref": "#/$defs/n", "maxLength": 2}, "$defs": {"n": {"pattern": "^a"}}});
    let draft_7 = json!({
        "$schema": "http://json-schema.org/draft-07/schema#", "$ref": "#short", "minLength": 2,
        "definitions": {"s": {"$id": "#short", "maxLength": 1}},
    });
    let decimal = json!({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"});
    let format = |name| json!({"format": name});
    let cases = [
        (versioned, json!([{"version": 3}, {"version": 1, "legacy": 0}]), json!([{"version": 1}])),
        (json!({"type": "integer", "not": {"const": 0}}), json!([-1, 1, 100]), json!([0, 0.5])),
        (json!({"type": "integer", "not": {"multipleOf": 2}}), json!([-1, 101]), json!([0, 12])),
        (
            json!({"prefixItems": [{"type": "integer"}], "additionalItems": false}),
            json!([[1], [1, "x"]]),
            json!([[{}]]),
        ),
        (
            json!({"items": [{"type": "integer"}], "additionalItems": false}),
            json!([[], [1]]),
            json!([[1, 2], [{}]]),
        ),
        (nested_id, json!([null]), json!(["text"])),
        (names, json!([{"ab": 1}]), json!([{"abc": 1}, {"b": 1}])),
        (draft_7, json!(["a"]), json!(["ab"])),
        (decimal, json!(["1.50", "-.5"]), json!(["", "-", "1e3"])),
        (json!({"pattern": r"^[\w-.]+[[]{x}\/[^]$"}), json!(["a-.[{x}/\n"]), json!(["é[{x}/a"])),
        (json!({"exclusiveMinimum": 0, "maximum": 0.25}), json!([0.2, 0.25, 0.001]), json!([0, 0.251])),
        (json!({"minimum": 1, "exclusiveMinimum": true}), json!([1.01]), json!([1])),
        (json!({"maximum": i64::MAX, "minimum": i64::MIN}), json!([i64::MAX, i64::MIN]), json!([1u64 << 63])),
        (json!({"const": 9_007_199_254_740_993u64}), json!([9_007_199_254_740_993u64]), json!([1u64 << 53])),
        (json!({"maximum": f64::MAX, "multipleOf": 0.01}), json!([19.99, 20]), json!([19.999])),
        (json!({"minimum": 0, "maximum": 1, "multipleOf": 0.07}), json!([0.07, 0.7]), json!([0.08, 1])),
        (
            format("date"),
            json!(["2024-02-29", "2000-02-29"]),
            json!(["2023-02-29", "1900-02-29", "2023-04-31"]),
        ),
        (format("date-time"), json!(["2024-02-29T23:59:59.5+01:00"]), json!(["2023-02-29T00:00:00Z"])),
        (format("time"), json!(["08:30:00Z"]), json!(["08:30:60Z"])),
        (format("ipv6"), json!(["::", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8"]), json!([":::", "1::2::3"])),
        (format("uri-reference"), json!(["a%20b/c?d", "//[::1]:80/", "x:y"]), json!(["a b", "%zz"])),
        (format("hostname"), json!(["a.example"]), json!([(["abcdefghi"; 26].join("."))])),
    ];
    for (schema, valid, invalid) in cases {
        let grammar = Grammar::compile(&schema, Enforcement::Exact).unwrap();
        for (values, is_valid) in [(valid, true), (invalid, false)] {
            for value in values.as_array().unwrap() {
                assert_eq!(grammar.can_write(value), is_valid, "{schema} and {value}");
            }
        }
    }
}

#[test]
fn no_key_counts_twice_towards_min_properties() {
    let over = |names, least| json!({"type": "object", "propertyNames": names, "minProperties": least});
    assert!(refusal(over(json!({"enum": ["a", "b"]}), 3)).starts_with("allows no value"));
    assert!(refusal(over(json!({"pattern": "^(a|b)$"}), 3)).contains("minProperties"));
    let grammar = Grammar::compile(&over(json!({"enum": ["a", "b", "c"]}), 2), Enforcement::Exact).unwrap();
    assert!(grammar.accepts(r#"{"a": 1, "c": 1}"#) && !grammar.accepts(r#"{"a": 1, "a": 1}"#));
}

#[test]
fn a_declared_key_cannot_return_as_an_escape() {
    let grammar =
        Grammar::compile(&json!({"properties": {"a": {"type": "null"}}}), Enforcement::Exact).unwrap();
    assert!(grammar.accepts(r#"{"b": "\u00e9\ud83e\udd80"}"#) && !grammar.accepts(r#"{"\u0061": 1}"#));
}

#[test]
fn what_cannot_be_enforced_is_refused_left_out_or_skipped_as_asked() {
    let set = json!({"type": "array", "uniqueItems": true});
    let behind = json!({"type": "string", "pattern": "(?<!a)b"});
    let within = |branches| json!({"type": "object", "properties": {"p": {"anyOf": branches}}});
    let number_or_text = within(json!([{"type": "number"}, behind]));
    assert!(
        refusal(number_or_text.clone()).starts_with("at #/properties/p/anyOf/1/pattern has a look-behind")
    );

    let strict = Grammar::compile(&number_or_text, Enforcement::EnforceableBranches).unwrap();
    assert!(strict.can_write(&json!({"p": 1})) && !strict.can_write(&json!({"p": "ab"})));
    let optional_set = within(json!([set, {"type": "null"}]));
    let only_null = Grammar::compile(&optional_set, Enforcement::EnforceableBranches).err().unwrap();
    assert!(only_null.starts_with("at #/properties/p/anyOf/0/uniqueItems"));

    let lenient = Grammar::compile(&optional_set, Enforcement::BestEffort).unwrap();
    assert!(lenient.can_write(&json!({"p": [1, 2]})) && !lenient.can_write(&json!({"p": 1})));
    assert!(Grammar::compile(&json!({"type": "string", "uniqueItems": true}), Enforcement::Exact).is_ok());
}

#[test]
fn an_integer_that_parsing_has_rounded_is_never_written() {
    let parse = |text| serde_json::from_str(text).unwrap();
    assert!(refusal(parse(r#"{"const": 18446744073709551617}"#)).contains("#/const"));
    let narrow = r#"{"type": "integer", "minimum": 99999999999999999999, "maximum": 99999999999999999999}"#;
    assert!(refusal(parse(narrow)).contains("allows no value"));
}

#[test]
fn loops_and_explosions_are_refused_with_their_cause() {
    assert!(refusal(json!({"$ref": "#"})).contains("a $ref to # that leads back to itself"));
    assert!(
        refusal(json!({"type": "integer", "multipleOf": 0.123_456_789})).contains("multipleOf of 123456789")
    );
    assert!(
        refusal(json!({"pattern": r"^(?=.{1,255}$)(.{1,63}\.){1,127}$"}))
            .contains("#/pattern has a look-ahead beside")
    );
    let endless = json!({"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]});
    assert_eq!(refusal(endless), "allows no value at all");

    let chain = |link: fn(Value) -> Value| {
        let links =
            (0..9000).map(|n| (n.to_string(), link(json!({"$ref": format!("#/$defs/{}", (n + 1) % 9000)}))));
        json!({"$ref": "#/$defs/0", "$defs": links.collect::<Value>()})
    };
    assert!(refusal(chain(|next| json!({"not": next, "minimum": 1}))).contains("too many $ref"));
    let required = chain(|next| json!({"type": "object", "properties": {"a": next}, "required": ["a"]}));
    assert!(refusal(required).starts_with("allows no value"));
    let pairs =
        (0..40).map(|n| json!({"anyOf": [{"required": [format!("a{n}")]}, {"required": [format!("b{n}")]}]}));
    assert!(refusal(json!({"allOf": pairs.collect::<Vec<_>>()})).starts_with("is too complex"));
}
