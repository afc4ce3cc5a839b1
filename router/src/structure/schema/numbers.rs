//! Sets of numbers, in exact decimal arithmetic, and their spellings.

use std::{collections::BTreeSet, ops::Bound::*, rc::Rc};

use bigdecimal::{BigDecimal, Signed, ToPrimitive, Zero};
use serde_json::{Number, Value, json};

use super::{
    Problem, UNENFORCEABLE,
    language::{Expression, Language},
};

/// A bounded range of multiples is listed if it has no more than these.
const MAX_LISTED: u32 = 1000;
/// Far below the precision of `BigDecimal`'s division, which is therefore exact on steps.
const MAX_STEP_DIGITS: u64 = 40;
/// llguidance's automaton for remainders has a state for each, and explores them all without a budget.
const MAX_MODULUS: f64 = 100_000.0;
/// Between two bounds, a larger one makes llguidance run out of budget in the middle of a reply.
const MAX_BOUNDED_MODULUS: f64 = 10_000.0;
const INTEGER_PART: &str = "(?:0|[1-9][0-9]*)";
const FRACTION: &str = r"(?:\.[0-9]+)?";
/// A longer exponent could overflow the doubles that clients read numbers into.
const EXPONENT: &str = "(?:[eE][+-]?[0-9]{1,2})?";

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Bound {
    pub value: BigDecimal,
    pub is_inclusive: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum NumberTest {
    Above(Bound),
    Below(Bound),
    MultipleOf(BigDecimal),
    Among(Rc<BTreeSet<BigDecimal>>),
}

#[derive(Clone, PartialEq)]
pub enum Numbers {
    Listed(Rc<BTreeSet<BigDecimal>>),
    Range(Box<Range>),
}

#[derive(Clone, Default, PartialEq)]
pub struct Range {
    low: Option<Bound>,
    high: Option<Bound>,
    /// Every number is a multiple of this.
    step: Option<BigDecimal>,
    /// No number is a multiple of any of these.
    excluded_steps: Vec<BigDecimal>,
}

/// How a grammar matches a set of numbers.
pub enum Spelling {
    Language(Language),
    /// A schema for llguidance's own compiler, which alone can reach its automaton for remainders.
    Schema(Value),
}

pub fn decimal(number: &Number) -> BigDecimal {
    number.to_string().parse::<BigDecimal>().expect("a JSON number is a decimal").normalized()
}

/// The number as a double, if it is beyond 64 bits. It may then have been an integer that parsing has rounded.
pub fn beyond_64_bits(value: &Value) -> Option<f64> {
    let is_beyond = |double: &f64| *double >= u64::MAX as f64 || *double <= i64::MIN as f64;
    value.as_f64().filter(|_| value.is_f64()).filter(is_beyond)
}

impl Bound {
    /// The bound of the numbers on the other side.
    fn complement(&self) -> Self {
        Self { value: self.value.clone(), is_inclusive: !self.is_inclusive }
    }

    fn negated(&self) -> Self {
        Self { value: -&self.value, is_inclusive: self.is_inclusive }
    }

    fn is_floor_of(&self, number: &BigDecimal) -> bool {
        *number > self.value || (self.is_inclusive && *number == self.value)
    }

    fn is_ceiling_of(&self, number: &BigDecimal) -> bool {
        !self.complement().is_floor_of(number)
    }

    /// The least multiple of the step above this lower bound.
    fn rounded_up(&self, step: &BigDecimal) -> Self {
        let towards_zero = &self.value - &self.value % step;
        let value = if self.is_floor_of(&towards_zero) { towards_zero } else { towards_zero + step };
        Self { value, is_inclusive: true }
    }

    fn as_std(bound: &Option<Self>) -> std::ops::Bound<&BigDecimal> {
        bound.as_ref().map_or(Unbounded, |own| {
            if own.is_inclusive { Included(&own.value) } else { Excluded(&own.value) }
        })
    }
}

impl NumberTest {
    fn passes(&self, number: &BigDecimal) -> bool {
        match self {
            Self::Above(bound) => bound.is_floor_of(number),
            Self::Below(bound) => bound.is_ceiling_of(number),
            Self::MultipleOf(step) => divides(step, number),
            Self::Among(numbers) => numbers.contains(number),
        }
    }
}

fn divides(step: &BigDecimal, number: &BigDecimal) -> bool {
    (number % step).is_zero()
}

impl Numbers {
    pub fn all() -> Self {
        Self::Range(Box::default())
    }

    /// Roughly what it costs to test the set.
    pub fn weight(&self) -> usize {
        match self {
            Self::Listed(numbers) => numbers.len(),
            Self::Range(range) => 4 + range.excluded_steps.len(),
        }
    }

    /// The parts of this set for which the test has this outcome.
    pub fn assume(&self, test: &NumberTest, outcome: bool) -> Result<Vec<Self>, Problem> {
        let listed = |numbers: BTreeSet<_>| {
            Vec::from_iter((!numbers.is_empty()).then(|| Self::Listed(numbers.into())))
        };
        let mut range = match self {
            Self::Listed(numbers) => {
                return Ok(listed(
                    numbers.iter().filter(|number| test.passes(number) == outcome).cloned().collect(),
                ));
            }
            Self::Range(range) => range.clone(),
        };
        match (test, outcome) {
            (NumberTest::Above(bound), true) => range.raise(bound.clone()),
            (NumberTest::Below(bound), false) => range.raise(bound.complement()),
            (NumberTest::Below(bound), true) => range.lower(bound.clone()),
            (NumberTest::Above(bound), false) => range.lower(bound.complement()),
            (NumberTest::MultipleOf(step), true) => {
                range.step = Some(common_multiple(range.step.as_ref(), step)?)
            }
            (NumberTest::MultipleOf(step), false) => range.excluded_steps.push(step.clone()),
            (NumberTest::Among(numbers), true) => {
                return Ok(listed(range.members_among(numbers).cloned().collect()));
            }
            (NumberTest::Among(numbers), false) => return Ok(range.between(numbers)),
        }
        Ok(Vec::from_iter(range.has_room().then_some(Self::Range(range))))
    }

    /// Moves a range's bounds onto its members, and lists those if that makes them easier to spell. False if
    /// there are none.
    pub fn settle(&mut self) -> bool {
        let Self::Range(range) = self else { return true };
        if let Some(step) = &range.step {
            if range.excluded_steps.iter().any(|excluded| divides(excluded, step)) {
                return false;
            }
            range.low = range.low.as_ref().map(|low| low.rounded_up(step));
            range.high = range.high.as_ref().map(|high| high.negated().rounded_up(step).negated());
        }
        if !range.has_room() {
            return false;
        }
        let Some(candidates) = range.few_candidates() else { return true };
        let members: BTreeSet<_> = range.members_among(&candidates).cloned().collect();
        let has_members = !members.is_empty();
        *self = Self::Listed(members.into());
        has_members
    }

    /// The spelling of a settled set, and what about the set that fails to enforce.
    pub fn spelling(&self) -> (Spelling, Option<Problem>) {
        match self {
            Self::Listed(numbers) => (Spelling::Language(listed_language(numbers)), None),
            Self::Range(range) => range.spelling(),
        }
    }
}

impl Range {
    fn raise(&mut self, low: Bound) {
        if self.low.as_ref().is_none_or(|own| own.is_floor_of(&low.value)) {
            self.low = Some(low);
        }
    }

    fn lower(&mut self, high: Bound) {
        if self.high.as_ref().is_none_or(|own| own.is_ceiling_of(&high.value)) {
            self.high = Some(high);
        }
    }

    fn has_room(&self) -> bool {
        let bounds = self.low.as_ref().zip(self.high.as_ref());
        bounds.is_none_or(|(low, high)| low.is_floor_of(&high.value) && high.is_ceiling_of(&low.value))
    }

    /// The range must have room.
    fn members_among<'a>(&self, numbers: &'a BTreeSet<BigDecimal>) -> impl Iterator<Item = &'a BigDecimal> {
        numbers.range((Bound::as_std(&self.low), Bound::as_std(&self.high))).filter(|number| {
            self.step.iter().all(|step| divides(step, number))
                && !self.excluded_steps.iter().any(|step| divides(step, number))
        })
    }

    /// The stretches of the range that lie between the numbers.
    fn between(&self, numbers: &BTreeSet<BigDecimal>) -> Vec<Numbers> {
        let mut rest = self.clone();
        let mut stretches = Vec::new();
        for number in self.members_among(numbers) {
            let gap = Bound { value: number.clone(), is_inclusive: false };
            stretches.push(Self { high: Some(gap.clone()), ..rest.clone() });
            rest.low = Some(gap);
        }
        stretches.push(rest);
        stretches.into_iter().filter(Self::has_room).map(|range| Numbers::Range(range.into())).collect()
    }

    /// Numbers that include all members, if they are few and a regex would not do as well.
    fn few_candidates(&self) -> Option<BTreeSet<BigDecimal>> {
        let (low, high) = (&self.low.as_ref()?.value, &self.high.as_ref()?.value);
        if low == high {
            return Some([low.clone()].into());
        }
        let step =
            self.step.as_ref().filter(|step| !self.excluded_steps.is_empty() || multiples(step).is_none())?;
        let candidates = std::iter::successors(Some(low.clone()), |last| Some(last + step));
        (high - low < step * MAX_LISTED)
            .then(|| candidates.take_while(|candidate| candidate <= high).collect())
    }

    fn spelling(&self) -> (Spelling, Option<Problem>) {
        let unenforceable = |step: &BigDecimal, role: &str| -> Problem {
            format!(
                "has a multipleOf of {step} that {role}, which {UNENFORCEABLE} beyond {MAX_LISTED} values"
            )
            .into()
        };
        let mut unenforced = None;
        let mut magnitude = Language::regex(format!("{INTEGER_PART}{FRACTION}"));
        if let Some(step) = &self.step {
            match (multiples(step), self.as_schema(step)) {
                (Some(regex), _) => magnitude = Language::regex(regex),
                (None, Some(schema)) => {
                    let excluded = self.excluded_steps.first();
                    return (
                        Spelling::Schema(schema),
                        excluded.map(|step| unenforceable(step, "must not hold")),
                    );
                }
                (None, None) => unenforced = Some(unenforceable(step, "must hold")),
            }
        }
        for step in &self.excluded_steps {
            match multiples(step) {
                Some(regex) => {
                    // Zeros that are added to a multiple's fraction must not disguise it.
                    let padded = format!(r"(?:{regex})(?:\.0+)?");
                    let with_fraction =
                        Language::regex(format!("{regex}0*")).and(&Language::regex(r"[0-9]+\.[0-9]+"));
                    magnitude = magnitude.without(&Language::regex(padded).or(&with_fraction));
                }
                None => unenforced = Some(unenforceable(step, "must not hold")),
            }
        }

        let negated = |bound: &Option<Bound>| bound.as_ref().map(Bound::negated);
        let mirrored = Self { low: negated(&self.high), high: negated(&self.low), ..self.clone() };
        let positive = self.magnitudes(&magnitude, true);
        let negative =
            mirrored.magnitudes(&magnitude, false).map(|language| Language::regex("-").then(&language));
        let halves = positive.into_iter().chain(negative).collect();
        (Spelling::Language(Language::new(Expression::Union(halves))), unenforced)
    }

    /// The part of the range from zero up, as those of the unsigned spellings. None if it has no such part.
    fn magnitudes(&self, unsigned: &Language, includes_zero: bool) -> Option<Language> {
        let is_unbounded = self.low.is_none() && self.high.is_none();
        let mut part = self.clone();
        // Where no bound can tell the difference, zero may have a minus sign too.
        part.raise(Bound { value: BigDecimal::zero(), is_inclusive: includes_zero || is_unbounded });
        let low = part.low.as_ref().filter(|_| part.has_room())?;

        let mut language = unsigned.clone();
        if !low.is_floor_of(&BigDecimal::zero()) {
            language = language.and(&above(low));
        }
        if let Some(high) = &part.high {
            return Some(language.without(&above(&high.complement())));
        }
        let takes_exponent = low.value.is_zero() && self.step.is_none() && self.excluded_steps.is_empty();
        Some(if takes_exponent { language.then(&Language::regex(EXPONENT)) } else { language })
    }

    /// None if llguidance, which reads numbers as doubles, would not get the step exactly, or if it is too long.
    fn as_schema(&self, step: &BigDecimal) -> Option<Value> {
        const LARGEST_EXACT_INTEGER: f64 = ((1u64 << 53) - 1) as f64;
        let (digits, scale) = step.normalized().into_bigint_and_scale();
        let scaled = (0..scale).fold(step.to_f64()?, |value, _| value * 10.0);
        let largest =
            if self.low.is_some() && self.high.is_some() { MAX_BOUNDED_MODULUS } else { MAX_MODULUS };
        let is_exact = scaled <= largest && (scale <= 0 || Some(scaled) == digits.to_f64());
        let mut schema =
            json!({"type": if scale <= 0 { "integer" } else { "number" }, "multipleOf": step.to_f64()});
        for (keyword, bound, sign) in [("minimum", &self.low, -1.0), ("maximum", &self.high, 1.0)] {
            if let Some(bound) = bound {
                let outwards = (sign * bound.value.to_f64()?).min(LARGEST_EXACT_INTEGER);
                if outwards < -LARGEST_EXACT_INTEGER {
                    return None;
                }
                schema[keyword] = (sign * outwards + 0.0).into();
            }
        }
        is_exact.then_some(schema)
    }
}

fn common_multiple(one: Option<&BigDecimal>, other: &BigDecimal) -> Result<BigDecimal, Problem> {
    let Some(one) = one else { return Ok(other.clone()) };
    let mut divisor = one.clone();
    let mut remainder = other.clone();
    while !remainder.is_zero() {
        (divisor, remainder) = (remainder.clone(), divisor % remainder);
    }
    let multiple = (one / divisor * other).normalized();
    if multiple.digits() > MAX_STEP_DIGITS {
        return Err("has several multipleOf keywords whose common multiple is too long".into());
    }
    Ok(multiple)
}

/// A regex for the unsigned multiples of a step, if their last few digits tell them from other numbers.
fn multiples(step: &BigDecimal) -> Option<String> {
    let (factor, scale) = step.normalized().into_bigint_and_scale();
    let factor = factor.to_usize()?;
    if scale > 0 && factor == 1 {
        return Some(format!(r"{INTEGER_PART}(?:\.[0-9]{{1,{scale}}})?"));
    }
    if scale > 0 {
        // If the step divides one, the fraction decides. It may be written without its last zeros.
        let width = Some(scale as usize)
            .filter(|&width| width <= 3 && 10usize.pow(width as u32).is_multiple_of(factor))?;
        let padded =
            (0..10usize.pow(width as u32)).step_by(factor).map(|fraction| format!("{fraction:0width$}"));
        let shortened = |fraction: String| {
            let shortest = fraction.trim_end_matches('0').len().max(1);
            format!("{}0{{0,{}}}", &fraction[..shortest], width - shortest)
        };
        return Some(format!(
            r"{INTEGER_PART}(?:\.(?:{}))?",
            padded.map(shortened).collect::<Vec<_>>().join("|")
        ));
    }
    let width = (0..=3).find(|&width| 10usize.pow(width).is_multiple_of(factor))? as usize;
    let endings = || (0..10usize.pow(width as u32)).step_by(factor);
    let padded: Vec<_> = endings().filter(|_| width > 0).map(|ending| format!("{ending:0width$}")).collect();
    let short: String = endings().skip(1).map(|ending| format!("|{ending}")).collect();
    Some(format!("(?:0|(?:[1-9][0-9]*(?:{}){short})0{{{}}})", padded.join("|"), -scale))
}

/// The digits of a number that is not negative, before and after its point, without needless zeros.
fn digits(number: &BigDecimal) -> (String, String) {
    let text = number.normalized().to_plain_string();
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    (whole.into(), fraction.into())
}

/// The unsigned spellings, without an exponent, of the numbers above a lower bound that is not negative.
fn above(low: &Bound) -> Language {
    let (whole, fraction) = digits(&low.value);
    // For each place, the digits before it and a class of the digits that are larger there.
    let larger_at = |digits: &str| -> Vec<(usize, String)> {
        let places = digits.bytes().enumerate().filter(|&(_, digit)| digit < b'9');
        places
            .map(|(place, digit)| (place, format!("{}[{}-9]", &digits[..place], char::from(digit + 1))))
            .collect()
    };
    let mut branches = vec![format!("[0-9]{{{},}}{FRACTION}", whole.len() + 1)];
    for (place, start) in larger_at(&whole) {
        branches.push(format!("{start}[0-9]{{{}}}{FRACTION}", whole.len() - place - 1));
    }
    branches.extend(larger_at(&fraction).into_iter().map(|(_, start)| format!(r"{whole}\.{start}[0-9]*")));
    branches.push(match (low.is_inclusive, fraction.is_empty()) {
        (true, true) => format!("{whole}{FRACTION}"),
        (true, false) => format!(r"{whole}\.{fraction}[0-9]*"),
        (false, _) => format!(r"{whole}\.{fraction}0*[1-9][0-9]*"),
    });
    Language::regex(branches.join("|"))
}

/// A number may be padded with zeros to the longest fraction in the list, as a model would write 1.0 beside 1.5.
fn listed_language(numbers: &BTreeSet<BigDecimal>) -> Language {
    const MAX_PADDED_PLACES: usize = 3;
    let split: Vec<_> = numbers.iter().map(|number| (number.is_negative(), digits(&number.abs()))).collect();
    let places =
        split.iter().map(|(_, (_, fraction))| fraction.len()).max().unwrap_or(0).min(MAX_PADDED_PLACES);
    let mut spellings = Vec::new();
    for (is_negative, (whole, fraction)) in split {
        let sign = if is_negative { "-" } else { "" };
        for width in fraction.len()..=places.max(fraction.len()) {
            let point = if width == 0 { "" } else { "." };
            spellings.push(format!("{sign}{whole}{point}{fraction:0<width$}"));
        }
    }
    Language::new(Expression::Literals(spellings))
}
