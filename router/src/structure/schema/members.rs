//! Laying out the members of an object case: first those with a known key, in order, and then those with a free one.

use super::{
    Problem, UNENFORCEABLE,
    case::{Case, Form, Object},
    graph::{ANYTHING, Assertion, Key, Members, NodeId},
    solver::Solver,
    strings::{StringList, StringTest, Strings},
};

#[derive(Clone)]
pub struct Layout {
    pub named: Vec<Named>,
    /// The kinds of member that may follow, any number of times. No key belongs to two kinds.
    pub free: Vec<Members>,
    /// If the object needs a free member of a certain kind, what its last member may be.
    ///
    /// A grammar can't keep a free key from coming twice, and a parser keeps the last value under a key.
    pub last: Option<Vec<Members>>,
    pub unenforced: Option<Problem>,
}

#[derive(Clone)]
pub struct Named {
    pub key: Key,
    pub value: NodeId,
    pub is_required: bool,
}

/// The layouts whose objects together are those of the case.
pub fn layouts(object: &Object, solver: &mut Solver) -> Result<Vec<Layout>, Problem> {
    let mut layouts = vec![Layout::new(object, solver)?];
    for witness in &object.witnesses {
        let mut with_witness = Vec::new();
        for layout in layouts {
            with_witness.extend(layout.ways_to_have(*witness, solver)?);
        }
        layouts = with_witness;
    }
    Ok(layouts)
}

impl Layout {
    fn new(object: &Object, solver: &mut Solver) -> Result<Self, Problem> {
        let only_required = object.required.iter().filter(|key| !object.properties.contains_key(*key));
        let mut keys: Vec<Key> = object.properties.keys().chain(only_required).cloned().collect();
        let mut free = free_members(object, &keys, solver)?;

        // Where the free keys of a kind can be listed, naming them keeps each from coming twice.
        let known = keys.len();
        for members in &free {
            for Case { form, .. } in solver.keys(members.keys)? {
                if let Form::String(Strings::Listed(listed)) = form {
                    keys.extend(listed.iter().cloned());
                }
            }
        }
        if keys.len() > known {
            keys = StringList::new(keys).iter().cloned().collect();
            free = free_members(object, &keys, solver)?;
        }
        let name = |key: Key| {
            Ok(Named {
                value: object.value_of(&key, solver)?,
                is_required: object.required.contains(&key),
                key,
            })
        };
        let named = keys.into_iter().map(name).collect::<Result<_, Problem>>()?;
        Ok(Self { named, free, last: None, unenforced: None })
    }

    /// One layout for each named member that could be the witness, and one in which a free member is.
    fn ways_to_have(self, witness: Members, solver: &mut Solver) -> Result<Vec<Self>, Problem> {
        let mut ways = Vec::new();
        for (index, named) in self.named.iter().enumerate() {
            let Some(demanded) = solver.demand_on(&named.key, witness)? else { continue };
            let value = solver.both(named.value, demanded)?;
            if !solver.is_evidently_empty(value)? {
                solver.charge(self.named.len())?;
                let mut way = self.clone();
                way.named[index] = Named { key: named.key.clone(), value, is_required: true };
                ways.push(way);
            }
        }
        let candidates = narrowed(&self.free, witness, solver)?;
        if candidates.is_empty() {
            return Ok(ways);
        }
        let Some(last) = &self.last else {
            ways.push(Self { last: Some(candidates), ..self });
            return Ok(ways);
        };
        let other_key = Members { keys: solver.graph.not(witness.keys), value: ANYTHING };
        let other_value = Members { keys: ANYTHING, value: solver.graph.not(witness.value) };
        if narrowed(last, other_key, solver)?.is_empty() && narrowed(last, other_value, solver)?.is_empty() {
            return Ok(vec![self]);
        }
        let problem = format!(
            "has several additionalProperties, patternProperties or propertyNames that must not hold (by not, oneOf \
             or if), which {UNENFORCEABLE}"
        );
        ways.push(Self { unenforced: Some(problem.into()), ..self });
        Ok(ways)
    }
}

/// Divides the keys that are not named by the rules that hold for them.
fn free_members(object: &Object, named: &[Key], solver: &mut Solver) -> Result<Vec<Members>, Problem> {
    let is_named = Assertion::String(StringTest::Among(StringList::new(named.iter().cloned())));
    let is_named = solver.graph.assertion(is_named);
    let mut kinds = vec![Members { keys: solver.graph.not(is_named), value: ANYTHING }];
    for &rule in object.rules.iter().filter(|rule| rule.value != ANYTHING) {
        let outside = Members { keys: solver.graph.not(rule.keys), value: ANYTHING };
        kinds = [narrowed(&kinds, rule, solver)?, narrowed(&kinds, outside, solver)?].concat();
    }
    Ok(kinds)
}

/// The part of each kind that also fits the description.
fn narrowed(kinds: &[Members], description: Members, solver: &mut Solver) -> Result<Vec<Members>, Problem> {
    let mut parts = Vec::new();
    for kind in kinds {
        let value = solver.both(kind.value, description.value)?;
        let keys = solver.both(kind.keys, description.keys)?;
        if !solver.is_evidently_empty(value)? && !solver.keys(keys)?.is_empty() {
            parts.push(Members { keys, value });
        }
    }
    Ok(parts)
}
