//! A set of values of one type, and what is left of it when an assertion holds or fails.

use indexmap::{IndexMap, IndexSet};

use super::{
    Problem,
    graph::{ANYTHING, Assertion, Key, Members, NOTHING, NodeId, Type},
    numbers::Numbers,
    solver::Solver,
    strings::Strings,
};

#[derive(Clone, PartialEq)]
pub struct Case {
    pub form: Form,
    /// The characters of a string, the items of an array, or the members of an object.
    pub size: Size,
    /// A keyword that some of these values may break. The case is then larger than it should be.
    pub unenforced: Option<Problem>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Size {
    pub min: usize,
    pub max: Option<usize>,
}

#[derive(Clone, PartialEq)]
pub enum Form {
    Null,
    Boolean(bool),
    Number(Numbers),
    String(Strings),
    Array(Array),
    Object(Object),
}

#[derive(Clone, PartialEq)]
pub struct Array {
    /// What the first items fit, one node for each.
    pub prefix: Vec<NodeId>,
    /// What all later items fit.
    pub rest: NodeId,
    /// For each, some item from the index on fits the node. The index is within the prefix, or just after it.
    pub witnesses: Vec<(usize, NodeId)>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Object {
    /// In the order in which they are written.
    pub properties: IndexMap<Key, NodeId>,
    pub required: IndexSet<Key>,
    /// Each holds for every member with such a key, whether or not the key is among the properties.
    pub rules: Vec<Members>,
    /// For each, the object has at least one such member.
    pub witnesses: Vec<Members>,
}

impl Size {
    pub fn contains(self, size: usize) -> bool {
        size >= self.min && self.max.is_none_or(|max| size <= max)
    }

    fn at_least(&mut self, min: usize) {
        self.min = self.min.max(min);
    }

    fn at_most(&mut self, max: usize) {
        self.max = Some(self.max.map_or(max, |own| own.min(max)));
    }
}

impl Array {
    fn extend_prefix(&mut self, length: usize) {
        self.prefix.resize(self.prefix.len().max(length), self.rest);
    }
}

impl Case {
    pub fn new(form: Form) -> Self {
        Self { form, size: Size::default(), unenforced: None }
    }

    /// Together these are all JSON values.
    pub fn everything() -> Vec<Self> {
        let forms = [
            Form::Null,
            Form::Boolean(true),
            Form::Boolean(false),
            Form::Number(Numbers::all()),
            Form::String(Strings::all()),
            Form::Array(Array { prefix: Vec::new(), rest: ANYTHING, witnesses: Vec::new() }),
            Form::Object(Object::default()),
        ];
        forms.map(Self::new).into()
    }

    fn json_type(&self) -> Type {
        match self.form {
            Form::Null => Type::Null,
            Form::Boolean(_) => Type::Boolean,
            Form::Number(_) => Type::Number,
            Form::String(_) => Type::String,
            Form::Array(_) => Type::Array,
            Form::Object(_) => Type::Object,
        }
    }

    /// Roughly what it costs to copy or compare the case.
    pub fn weight(&self) -> usize {
        1 + match &self.form {
            Form::Number(numbers) => numbers.weight(),
            Form::String(strings) => strings.weight(),
            Form::Array(array) => array.prefix.len() + array.witnesses.len(),
            Form::Object(object) => object.properties.len() + object.required.len() + object.rules.len(),
            Form::Null | Form::Boolean(_) => 0,
        }
    }

    /// The values of this case for which the assertion holds, or else fails.
    pub fn assume(
        mut self,
        assertion: &Assertion,
        holds: bool,
        solver: &mut Solver,
    ) -> Result<Vec<Self>, Problem> {
        let own_type = self.json_type();
        let is_possible = match (assertion, &mut self.form) {
            _ if assertion.subject().is_some_and(|subject| subject != own_type) => holds,
            (Assertion::Types(types), _) => types.contains(&own_type) == holds,
            (Assertion::Unenforceable(_, problem), _) => {
                self.unenforced.get_or_insert_with(|| problem.clone());
                true
            }
            (Assertion::MinSize(_, 0), _) => holds,
            (&Assertion::MinSize(_, min), _) => {
                if holds {
                    self.size.at_least(min)
                } else {
                    self.size.at_most(min - 1)
                }
                true
            }
            (&Assertion::MaxSize(_, max), _) => {
                if holds {
                    self.size.at_most(max)
                } else {
                    self.size.at_least(max + 1)
                }
                true
            }
            (Assertion::Boolean(wanted), Form::Boolean(own)) => (own == wanted) == holds,
            (Assertion::Number(test), Form::Number(numbers)) => {
                solver.charge(numbers.weight())?;
                let parts = numbers.assume(test, holds)?.into_iter().map(Form::Number);
                return Ok(parts
                    .map(|form| Self { form, unenforced: self.unenforced.clone(), ..self })
                    .collect());
            }
            (Assertion::String(test), Form::String(strings)) => strings.assume(test, holds, solver)?,
            (_, Form::Array(array)) => array.assume(assertion, holds, &mut self.size, solver)?,
            (_, Form::Object(object)) => {
                let is_possible = object.assume(assertion, holds, solver)?;
                self.size.at_least(object.required.len());
                is_possible
            }
            _ => unreachable!("an assertion about one type has met a case of that type"),
        };
        Ok(if is_possible && self.size.contains(self.size.min) { vec![self] } else { Vec::new() })
    }

    /// The same values in their simplest form. None if a closer look shows that there are none.
    pub fn settled(mut self, solver: &mut Solver) -> Result<Option<Self>, Problem> {
        let has_values = match &mut self.form {
            Form::Number(numbers) => {
                let has_values = numbers.settle();
                solver.charge(numbers.weight())?;
                has_values
            }
            Form::String(strings) => strings.settle(self.size, solver)?,
            Form::Array(array) => {
                let rest = (self.size.min > array.prefix.len()).then_some(array.rest);
                let mut has_values = true;
                for item in array.prefix.iter().copied().take(self.size.min).chain(rest) {
                    has_values = has_values && !solver.is_evidently_empty(item)?;
                }
                has_values
            }
            Form::Null | Form::Boolean(_) | Form::Object(_) => true,
        };
        Ok(has_values.then_some(self))
    }
}

impl Array {
    /// False if no array is left.
    fn assume(
        &mut self,
        assertion: &Assertion,
        holds: bool,
        size: &mut Size,
        solver: &mut Solver,
    ) -> Result<bool, Problem> {
        match *assertion {
            Assertion::Item(index, node) => {
                self.extend_prefix(index + 1);
                let node = if holds { node } else { solver.graph.not(node) };
                self.prefix[index] = solver.both(self.prefix[index], node)?;
                if !holds {
                    size.at_least(index + 1);
                }
            }
            Assertion::ItemsFrom(first, node) if holds => {
                self.extend_prefix(first);
                for item in self.prefix[first..].iter_mut().chain([&mut self.rest]) {
                    *item = solver.both(*item, node)?;
                }
            }
            Assertion::ItemsFrom(first, node) => {
                self.extend_prefix(first);
                size.at_least(first + 1);
                let unfit = solver.graph.not(node);
                self.witnesses.push((first, unfit));
                return Ok(!solver.is_evidently_empty(unfit)?);
            }
            _ => unreachable!("no other assertion is about arrays"),
        }
        Ok(true)
    }
}

impl Object {
    /// False if no object is left.
    fn assume(&mut self, assertion: &Assertion, holds: bool, solver: &mut Solver) -> Result<bool, Problem> {
        let (key, value, is_required) = match assertion {
            Assertion::Required(key) if holds => (key, None, true),
            Assertion::Required(key) => (key, Some(NOTHING), false),
            Assertion::Property(key, node) if holds => (key, Some(*node), false),
            Assertion::Property(key, node) => (key, Some(solver.graph.not(*node)), true),
            Assertion::Members(members) if holds => {
                self.rules.push(*members);
                for key in &self.required {
                    if !self.may_have(key, solver)? {
                        return Ok(false);
                    }
                }
                return Ok(true);
            }
            Assertion::Members(members) => {
                let unfit = solver.graph.not(members.value);
                self.witnesses.push(Members { keys: members.keys, value: unfit });
                return Ok(!solver.is_evidently_empty(unfit)?);
            }
            _ => unreachable!("no other assertion is about objects"),
        };
        if let Some(value) = value {
            let own = self.properties.entry(key.clone()).or_insert(ANYTHING);
            *own = solver.both(*own, value)?;
        }
        if is_required {
            self.required.insert(key.clone());
        }
        Ok(!self.required.contains(key) || self.may_have(key, solver)?)
    }

    fn may_have(&self, key: &Key, solver: &mut Solver) -> Result<bool, Problem> {
        let value = self.value_of(key, solver)?;
        Ok(!solver.is_evidently_empty(value)?)
    }

    /// All that the value under a key must fit.
    pub fn value_of(&self, key: &Key, solver: &mut Solver) -> Result<NodeId, Problem> {
        let mut value = self.properties.get(key).copied().unwrap_or(ANYTHING);
        for rule in &self.rules {
            if let Some(demanded) = solver.demand_on(key, *rule)? {
                value = solver.both(value, demanded)?;
            }
        }
        Ok(value)
    }
}
