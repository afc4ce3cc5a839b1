//! Writing the grammar rules for cases.
//!
//! JSON gets one space after each comma and colon and no other, so a model can't spend its tokens on white space.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{
    Problem, UNENFORCEABLE,
    case::{Array, Case, Form, Size},
    graph::{Members, NodeId},
    language::{Expression, Language},
    members::{self, Layout},
    numbers::Spelling,
    rules::{Alternative, RuleId, Rules, Symbol},
    solver::Solver,
    strings::{Strings, quoted, spelled},
};

/// What a rule costs, in the solver's units.
const RULE_WORK: usize = 25;

struct Writer<'a> {
    solver: &'a mut Solver,
    spellings: &'a mut BTreeSet<String>,
    rules: Rules,
    values: HashMap<NodeId, RuleId>,
    /// The values whose rules are in use, and are still to be written.
    pending: Vec<(NodeId, RuleId)>,
}

/// The elements of an array or the members of an object: a fixed list, and then any number of one kind.
struct Sequence {
    listed: Vec<Element>,
    repeated: Option<RuleId>,
    /// What must come once, after the repeated ones.
    witness: Option<RuleId>,
    size: Size,
    is_object: bool,
}

struct Element {
    symbols: Vec<Symbol>,
    is_required: bool,
}

pub fn write(solver: &mut Solver, root: NodeId, spellings: &mut BTreeSet<String>) -> Result<Rules, Problem> {
    let mut writer =
        Writer { solver, spellings, rules: Rules::default(), values: HashMap::new(), pending: Vec::new() };
    writer.value(root);
    while let Some((node, rule)) = writer.pending.pop() {
        let cases = writer.solver.cases(node)?;
        let alternatives = writer.cases(&cases)?;
        writer.solver.charge(RULE_WORK)?;
        writer.rules.define_value(rule, alternatives);
    }
    Ok(writer.rules)
}

fn text(text: &str) -> Symbol {
    Symbol::Text(text.into())
}

/// The symbols of an element, after so many others.
fn after(count: usize, symbols: impl IntoIterator<Item = Symbol>) -> Alternative {
    let comma = (count > 0).then(|| text(", "));
    Alternative { symbols: comma.into_iter().chain(symbols).collect(), unenforced: None }
}

impl Writer<'_> {
    fn value(&mut self, node: NodeId) -> RuleId {
        *self.values.entry(node).or_insert_with(|| {
            let rule = self.rules.add(Vec::new());
            self.pending.push((node, rule));
            rule
        })
    }

    fn rule(&mut self, alternatives: Vec<Alternative>) -> Result<RuleId, Problem> {
        self.solver.charge(RULE_WORK)?;
        Ok(self.rules.add(alternatives))
    }

    fn cases(&mut self, cases: &[Case]) -> Result<Vec<Alternative>, Problem> {
        let mut alternatives = Vec::new();
        // Scalars become one terminal, so that a long list of constants is no long list of alternatives.
        let mut scalars = Vec::new();
        for case in cases {
            for mut alternative in self.case(case)? {
                alternative.unenforced = case.unenforced.clone().or(alternative.unenforced);
                match (&alternative.symbols[..], &alternative.unenforced) {
                    ([Symbol::Terminal(language)], None) => scalars.push(language.clone()),
                    _ => alternatives.push(alternative),
                }
            }
        }
        if !scalars.is_empty() {
            alternatives.push([Symbol::Terminal(Language::new(Expression::Union(scalars)))].into());
        }
        Ok(alternatives)
    }

    fn case(&mut self, case: &Case) -> Result<Vec<Alternative>, Problem> {
        self.solver.charge(RULE_WORK)?;
        Ok(match &case.form {
            Form::Null => vec![[text("null")].into()],
            Form::Boolean(flag) => vec![[Symbol::Terminal(Language::regex(flag.to_string()))].into()],
            Form::Number(numbers) => {
                let (spelling, unenforced) = numbers.spelling();
                let symbol = match spelling {
                    Spelling::Language(language) => Symbol::Terminal(language),
                    Spelling::Schema(schema) => Symbol::Schema(schema),
                };
                vec![Alternative { symbols: vec![symbol], unenforced }]
            }
            Form::String(strings) => {
                if let Strings::Listed(listed) = strings {
                    self.spellings.extend(listed.iter().map(|text| spelled(text)));
                }
                vec![[Symbol::Terminal(strings.language(case.size))].into()]
            }
            Form::Array(array) => self.arrays(array.clone(), case.size)?,
            Form::Object(object) => {
                let layouts = members::layouts(object, self.solver)?;
                layouts.into_iter().map(|layout| self.object(layout, case.size)).collect::<Result<_, _>>()?
            }
        })
    }

    /// One alternative for each way to place the array's witnesses: within the prefix, or after it.
    fn arrays(&mut self, array: Array, size: Size) -> Result<Vec<Alternative>, Problem> {
        let mut alternatives = Vec::new();
        let mut pending = vec![(array, size, Vec::new())];
        while let Some((mut array, size, mut after_prefix)) = pending.pop() {
            let Some((first, witness)) = array.witnesses.pop() else {
                alternatives.push(self.array(&array, size, &after_prefix)?);
                continue;
            };
            let reaching = |index: usize| {
                Some(Size { min: size.min.max(index + 1), ..size }).filter(|size| size.contains(size.min))
            };
            for index in first..array.prefix.len() {
                let item = self.solver.both(array.prefix[index], witness)?;
                if let Some(size) = reaching(index)
                    && !self.solver.is_evidently_empty(item)?
                {
                    self.solver.charge(array.prefix.len() + array.witnesses.len())?;
                    let mut placed = array.clone();
                    placed.prefix[index] = item;
                    pending.push((placed, size, after_prefix.clone()));
                }
            }
            let fitting = self.solver.both(array.rest, witness)?;
            let unfit = self.solver.graph.not(witness);
            let unfit = self.solver.both(array.rest, unfit)?;
            if let Some(size) = reaching(array.prefix.len())
                && !self.solver.is_evidently_empty(fitting)?
            {
                // If every later item fits, it is enough that there is one.
                after_prefix.extend((!self.solver.is_evidently_empty(unfit)?).then_some(fitting));
                pending.push((array, size, after_prefix));
            }
        }
        Ok(alternatives)
    }

    /// `witnesses` each describe an item that must come after the prefix.
    fn array(&mut self, array: &Array, size: Size, witnesses: &[NodeId]) -> Result<Alternative, Problem> {
        let item = |&node| Element { symbols: vec![Symbol::Rule(self.value(node))], is_required: true };
        let listed = array.prefix.iter().map(item).collect();
        let rest = self.value(array.rest);
        let mut sequence = Sequence { listed, repeated: Some(rest), witness: None, size, is_object: false };
        let mut unenforced = None;
        match *witnesses {
            [] => {}
            [witness] if size == (Size { min: array.prefix.len() + 1, max: None }) => {
                let later = self.repetition(rest, 1, Size::default())?;
                let from_witness = [Symbol::Rule(self.value(witness)), Symbol::Rule(later)];
                sequence.witness = Some(self.rule(vec![from_witness.into()])?);
            }
            _ => {
                let problem = format!(
                    "has a contains, or an items that must not hold, beside another or beside minItems or maxItems, \
                     which {UNENFORCEABLE}"
                );
                unenforced = Some(problem.into());
            }
        }
        Ok(Alternative {
            symbols: vec![text("["), Symbol::Rule(self.sequence(&sequence)?), text("]")],
            unenforced,
        })
    }

    fn object(&mut self, layout: Layout, size: Size) -> Result<Alternative, Problem> {
        let mut listed = Vec::new();
        for named in layout.named {
            self.spellings.insert(spelled(&named.key));
            let symbols =
                vec![Symbol::Text(quoted(&named.key)), text(": "), Symbol::Rule(self.value(named.value))];
            listed.push(Element { symbols, is_required: named.is_required });
        }
        let repeated = (!layout.free.is_empty()).then(|| self.free_member(&layout.free)).transpose()?;
        let witness = layout.last.map(|kinds| self.free_member(&kinds)).transpose()?;
        let members = self.sequence(&Sequence { listed, repeated, witness, size, is_object: true })?;
        Ok(Alternative {
            symbols: vec![text("{"), Symbol::Rule(members), text("}")],
            unenforced: layout.unenforced,
        })
    }

    fn free_member(&mut self, kinds: &[Members]) -> Result<RuleId, Problem> {
        let mut alternatives = Vec::new();
        for kind in kinds {
            let keys = self.solver.keys(kind.keys)?;
            for mut key in self.cases(&keys)? {
                key.symbols.extend([text(": "), Symbol::Rule(self.value(kind.value))]);
                alternatives.push(key);
            }
        }
        self.rule(alternatives)
    }

    /// There is a rule for each listed element and each number of elements that may come before it. An object may
    /// skip an optional element, and an array may end before any.
    fn sequence(&mut self, sequence: &Sequence) -> Result<RuleId, Problem> {
        let Sequence { listed, size, is_object, .. } = sequence;
        let could_reach_max = size.max.filter(|&max| sequence.repeated.is_some() || max < listed.len());
        let required = listed.iter().filter(|element| element.is_required).count();
        let binding_min = if *is_object && size.min <= required { 0 } else { size.min };
        // Beyond this count, no bound can tell one number of elements from another.
        let highest_count = could_reach_max.unwrap_or(binding_min).max(1);
        let size = Size { min: binding_min, max: could_reach_max };
        let one_more =
            |count: usize| size.max.is_none_or(|max| count < max).then(|| (count + 1).min(highest_count));
        let may_skip = |element: &Element| *is_object && !element.is_required;

        let mut counts_before = vec![BTreeSet::from([0])];
        for (index, element) in listed.iter().enumerate() {
            let counts = &counts_before[index];
            self.solver.charge(counts.len())?;
            let skipping = counts.iter().copied().filter(|_| may_skip(element));
            counts_before.push(counts.iter().filter_map(|&count| one_more(count)).chain(skipping).collect());
        }

        let mut onward = BTreeMap::new();
        for count in counts_before.pop().unwrap_or_default() {
            onward.insert(count, self.unlisted(sequence, count, size)?);
        }
        for (element, counts) in listed.iter().zip(counts_before).rev() {
            let mut from_here = BTreeMap::new();
            for count in counts {
                let taking = one_more(count).map(|next| {
                    after(count, element.symbols.iter().cloned().chain([Symbol::Rule(onward[&next])]))
                });
                let skipping = may_skip(element).then(|| [Symbol::Rule(onward[&count])].into());
                let ending = (!is_object && count >= size.min).then(Alternative::default);
                from_here
                    .insert(count, self.rule([taking, skipping, ending].into_iter().flatten().collect())?);
            }
            onward = from_here;
        }
        Ok(onward[&0])
    }

    /// What follows the listed elements, when so many of those have come.
    fn unlisted(&mut self, sequence: &Sequence, count: usize, size: Size) -> Result<RuleId, Problem> {
        let min = size.min.saturating_sub(count);
        let max = size.max.map(|max| max - count);
        let mut alternatives = match (sequence.repeated, sequence.witness) {
            (None, _) => Vec::from_iter((min == 0).then(Alternative::default)),
            (Some(repeated), None) => {
                vec![[Symbol::Rule(self.repetition(repeated, count, Size { min, max })?)].into()]
            }
            (Some(_), Some(_)) if max == Some(0) => Vec::new(),
            (Some(repeated), Some(witness)) => {
                let mut alternatives =
                    Vec::from_iter((min <= 1).then(|| after(count, [Symbol::Rule(witness)])));
                let others = Size { min: min.saturating_sub(1).max(1), max: max.map(|max| max - 1) };
                if others.contains(others.min) {
                    let others = self.repetition(repeated, count, others)?;
                    alternatives.push([Symbol::Rule(others), text(", "), Symbol::Rule(witness)].into());
                }
                alternatives
            }
        };
        if sequence.is_object && min > 1 {
            let problem = format!(
                "has a minProperties that needs several keys which it does not declare. That {UNENFORCEABLE}, since \
                 such a key could come twice"
            );
            alternatives
                .iter_mut()
                .for_each(|alternative| alternative.unenforced = Some(problem.as_str().into()));
        }
        self.rule(alternatives)
    }

    /// So many more elements of one kind, after `count` others.
    fn repetition(&mut self, element: RuleId, count: usize, more: Size) -> Result<RuleId, Problem> {
        let mut alternatives = Vec::from_iter((more.min == 0).then(Alternative::default));
        if more.max != Some(0) {
            let rule = self.rule(vec![after(1, [Symbol::Rule(element)])])?;
            let further =
                Symbol::Repeated { rule, min: more.min.saturating_sub(1), max: more.max.map(|max| max - 1) };
            let further = (more.max != Some(1)).then_some(further);
            alternatives.push(after(count, [Symbol::Rule(element)].into_iter().chain(further)));
        }
        self.rule(alternatives)
    }
}
