//! Turning a node of the graph into cases: sets of values, each of one type, whose union fits the node.
//!
//! Two functions do it, and each is the other's negation. `restrict` keeps the values that fit a node, and
//! `exclude` keeps those that don't. Both work on the cases so far, so that what is already known, such as a
//! required tag, keeps a `oneOf` from multiplying them.

use std::{collections::HashMap, rc::Rc};

use super::{
    Problem,
    case::{Case, Form},
    graph::{ANYTHING, Assertion, Graph, Key, Members, NOTHING, Node, NodeId},
    strings::{Automata, Strings},
};

/// A unit of work is about one assertion on one case.
const MAX_WORK: usize = 3_000_000;
/// How many operators and references may lead to an assertion. It bounds the stack.
const MAX_DEPTH: usize = 400;
/// Looking into items and members only prunes cases early, so it stops well short of that limit.
const MAX_PRUNING_DEPTH: usize = 100;

pub struct Solver {
    pub graph: Graph,
    pub automata: Automata,
    /// None while a node's cases are being worked out.
    solved: HashMap<NodeId, Option<Rc<[Case]>>>,
    /// The references that have been followed for the value at hand.
    followed: Vec<usize>,
    depth: usize,
    work: usize,
}

impl Solver {
    pub fn new(graph: Graph) -> Self {
        Self {
            graph,
            automata: Automata::default(),
            solved: HashMap::new(),
            followed: Vec::new(),
            depth: 0,
            work: 0,
        }
    }

    pub fn charge(&mut self, work: usize) -> Result<(), Problem> {
        self.work += work;
        if self.work > MAX_WORK {
            return Err(
                "is too complex: its anyOf, oneOf, not, if and $ref keywords combine in too many ways".into(),
            );
        }
        Ok(())
    }

    pub fn both(&mut self, one: NodeId, other: NodeId) -> Result<NodeId, Problem> {
        let both = self.graph.all_of([one, other]);
        if let Node::AllOf(members) = self.graph.get(both) {
            self.charge(members.len())?;
        }
        Ok(both)
    }

    /// The values that fit a node.
    pub fn cases(&mut self, node: NodeId) -> Result<Rc<[Case]>, Problem> {
        if let Some(Some(cases)) = self.solved.get(&node) {
            return Ok(cases.clone());
        }
        self.solved.insert(node, None);
        let cases: Rc<[Case]> = self.select(Case::everything(), node)?.into();
        self.solved.insert(node, Some(cases.clone()));
        Ok(cases)
    }

    /// True only if no value fits. A node that is empty only through recursion is found later, among the rules.
    pub fn is_evidently_empty(&mut self, node: NodeId) -> Result<bool, Problem> {
        match self.solved.get(&node) {
            _ if node == NOTHING || node == ANYTHING => Ok(node == NOTHING),
            Some(cases) => Ok(cases.as_ref().is_some_and(|cases| cases.is_empty())),
            None => Ok(self.depth < MAX_PRUNING_DEPTH && self.cases(node)?.is_empty()),
        }
    }

    /// The strings that fit a node.
    pub fn keys(&mut self, node: NodeId) -> Result<Vec<Case>, Problem> {
        self.select(vec![Case::new(Form::String(Strings::all()))], node)
    }

    /// What a description of members demands of the value under a key. None if it is not about that key.
    pub fn demand_on(&mut self, key: &Key, members: Members) -> Result<Option<NodeId>, Problem> {
        let matching = self.select(vec![Case::new(Form::String(Strings::only(key)))], members.keys)?;
        // Where it can't be told whether the key is meant, the doubt passes on to the value.
        Ok(match matching.into_iter().map(|case| case.unenforced).min() {
            None => None,
            Some(None) => Some(members.value),
            Some(Some(problem)) => Some(self.graph.assertion(Assertion::Unenforceable(None, problem))),
        })
    }

    /// Restricts cases that stand for another value than the one at hand.
    fn select(&mut self, cases: Vec<Case>, node: NodeId) -> Result<Vec<Case>, Problem> {
        let outer = std::mem::take(&mut self.followed);
        let selected = self.restrict(cases, node).and_then(|cases| self.settle(cases));
        self.followed = outer;
        selected
    }

    fn settle(&mut self, cases: Vec<Case>) -> Result<Vec<Case>, Problem> {
        cases.into_iter().filter_map(|case| case.settled(self).transpose()).collect()
    }

    fn copy(&mut self, case: &Case) -> Result<Vec<Case>, Problem> {
        self.charge(case.weight())?;
        Ok(vec![case.clone()])
    }

    fn restrict(&mut self, cases: Vec<Case>, node: NodeId) -> Result<Vec<Case>, Problem> {
        self.descend(cases, |solver, cases| match solver.graph.get(node).clone() {
            Node::Assertion(assertion) => solver.assume(cases, &assertion, true),
            Node::Reference(index) => solver.follow(index, |solver, target| solver.restrict(cases, target)),
            Node::Not(negated) => solver.exclude(cases, negated),
            Node::AllOf(members) => {
                members.iter().try_fold(cases, |cases, &next| solver.restrict(cases, next))
            }
            Node::AnyOf(members) => solver.for_each(cases, |solver, case| solver.fitting_any(case, &members)),
            Node::OneOf(members) => solver.for_each(cases, |solver, case| solver.fitting_one(case, &members)),
        })
    }

    fn exclude(&mut self, cases: Vec<Case>, node: NodeId) -> Result<Vec<Case>, Problem> {
        self.descend(cases, |solver, cases| match solver.graph.get(node).clone() {
            Node::Assertion(assertion) => solver.assume(cases, &assertion, false),
            Node::Reference(index) => solver.follow(index, |solver, target| solver.exclude(cases, target)),
            Node::Not(negated) => solver.restrict(cases, negated),
            Node::AnyOf(members) => {
                members.iter().try_fold(cases, |cases, &next| solver.exclude(cases, next))
            }
            Node::AllOf(members) => solver.for_each(cases, |solver, case| solver.failing_any(case, &members)),
            Node::OneOf(members) => {
                solver.for_each(cases, |solver, case| solver.fitting_none_or_several(case, &members))
            }
        })
    }

    fn fitting_any(&mut self, case: Case, members: &[NodeId]) -> Result<Vec<Case>, Problem> {
        let mut union = Vec::new();
        for &member in members {
            let copy = self.copy(&case)?;
            let fitting = self.restrict(copy, member)?;
            if fitting.contains(&case) {
                return Ok(vec![case]);
            }
            union.extend(fitting);
        }
        self.settle(union)
    }

    fn fitting_one(&mut self, case: Case, members: &[NodeId]) -> Result<Vec<Case>, Problem> {
        let mut union = Vec::new();
        for (index, &member) in members.iter().enumerate() {
            let copy = self.copy(&case)?;
            let mut fitting = self.restrict(copy, member)?;
            for &other in members[..index].iter().chain(&members[index + 1..]) {
                if fitting.is_empty() {
                    break;
                }
                fitting = self.exclude(fitting, other)?;
            }
            union.extend(fitting);
        }
        self.settle(union)
    }

    fn fitting_none_or_several(&mut self, case: Case, members: &[NodeId]) -> Result<Vec<Case>, Problem> {
        let mut fitting_none = vec![case];
        let mut fitting_several = Vec::new();
        for (index, &member) in members.iter().enumerate() {
            let later = self.graph.any_of(members[index + 1..].iter().copied());
            self.charge(members.len())?;
            let fitting_first = self.restrict(fitting_none.clone(), member)?;
            fitting_several.extend(self.restrict(fitting_first, later)?);
            fitting_none = self.exclude(fitting_none, member)?;
        }
        Ok([fitting_none, fitting_several].concat())
    }

    /// Divides the case by the first member that fails, so that the parts don't overlap.
    fn failing_any(&mut self, case: Case, members: &[NodeId]) -> Result<Vec<Case>, Problem> {
        // Most often no value of the case fits them all, and then it need not be divided.
        let copy = self.copy(&case)?;
        let fitting_all = members.iter().try_fold(copy, |cases, &next| self.restrict(cases, next))?;
        if self.settle(fitting_all)?.is_empty() {
            return Ok(vec![case]);
        }
        let mut fitting_so_far = vec![case];
        let mut failing = Vec::new();
        for &member in members {
            self.charge(fitting_so_far.iter().map(Case::weight).sum())?;
            failing.extend(self.exclude(fitting_so_far.clone(), member)?);
            fitting_so_far = self.restrict(fitting_so_far, member)?;
        }
        self.settle(failing)
    }

    fn assume(&mut self, cases: Vec<Case>, assertion: &Assertion, holds: bool) -> Result<Vec<Case>, Problem> {
        self.for_each(cases, |solver, case| case.assume(assertion, holds, solver))
    }

    fn for_each(
        &mut self,
        cases: Vec<Case>,
        mut narrow: impl FnMut(&mut Self, Case) -> Result<Vec<Case>, Problem>,
    ) -> Result<Vec<Case>, Problem> {
        let mut narrowed = Vec::new();
        for case in cases {
            let parts = narrow(self, case)?;
            self.charge(parts.len().max(1))?;
            narrowed.extend(parts);
        }
        Ok(narrowed)
    }

    /// Counts one step into the graph against the limits.
    fn descend(
        &mut self,
        cases: Vec<Case>,
        step: impl FnOnce(&mut Self, Vec<Case>) -> Result<Vec<Case>, Problem>,
    ) -> Result<Vec<Case>, Problem> {
        self.charge(1)?;
        if cases.is_empty() {
            return Ok(cases);
        }
        if self.depth >= MAX_DEPTH {
            return Err("is too complex: too many $ref keywords follow each other".into());
        }
        self.depth += 1;
        let narrowed = step(self, cases);
        self.depth -= 1;
        narrowed
    }

    fn follow(
        &mut self,
        index: usize,
        step: impl FnOnce(&mut Self, NodeId) -> Result<Vec<Case>, Problem>,
    ) -> Result<Vec<Case>, Problem> {
        let target = &self.graph.targets[index];
        if self.followed.contains(&index) {
            let reference = &target.reference;
            return Err(format!(
                "has a $ref to {reference} that leads back to itself, with no object or array in between"
            )
            .into());
        }
        let node = target.node;
        self.followed.push(index);
        let narrowed = step(self, node);
        self.followed.pop();
        narrowed
    }
}
