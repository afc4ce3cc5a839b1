//! A schema as logical operators over assertions, each of which says one thing about a value.

use std::rc::Rc;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::{Problem, numbers::NumberTest, strings::StringTest};

/// An object's key.
pub type Key = Rc<str>;

/// Equal nodes have equal ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(usize);

pub const ANYTHING: NodeId = NodeId(0);
pub const NOTHING: NodeId = NodeId(1);

/// JSON's types. An integer is a number that is a multiple of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Node {
    AllOf(Rc<[NodeId]>),
    AnyOf(Rc<[NodeId]>),
    OneOf(Rc<[NodeId]>),
    Not(NodeId),
    /// An index into the graph's targets. Only this node can close a cycle.
    Reference(usize),
    Assertion(Assertion),
}

/// As in JSON Schema, an assertion about one type holds for every value of another type.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Assertion {
    Types(Rc<[Type]>),
    Boolean(bool),
    Number(NumberTest),
    String(StringTest),
    /// A string has at least so many characters, an array so many items, or an object so many members.
    MinSize(Type, usize),
    MaxSize(Type, usize),
    /// The item at this index fits the node, if the array has one there.
    Item(usize, NodeId),
    /// Every item from this index on fits the node.
    ItemsFrom(usize, NodeId),
    Required(Key),
    /// The value under this key fits the node, if the object has the key.
    Property(Key, NodeId),
    /// Every member whose key fits `keys` has a value that fits `value`.
    Members(Members),
    /// A keyword that no grammar can enforce, and the type that it is about, if it is about only one.
    Unenforceable(Option<Type>, Problem),
}

/// Members of an object, described by their keys and their values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Members {
    pub keys: NodeId,
    pub value: NodeId,
}

/// What a `$ref` points to.
pub struct Target {
    pub node: NodeId,
    /// As the first `$ref` to it has spelled it.
    pub reference: String,
}

pub struct Graph {
    nodes: IndexSet<Node>,
    pub targets: Vec<Target>,
}

impl Graph {
    pub fn new() -> Self {
        let constants = [Node::AllOf([].into()), Node::AnyOf([].into())];
        Self { nodes: constants.into(), targets: Vec::new() }
    }

    pub fn get(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }

    pub fn add(&mut self, node: Node) -> NodeId {
        NodeId(self.nodes.insert_full(node).0)
    }

    pub fn assertion(&mut self, assertion: Assertion) -> NodeId {
        self.add(Node::Assertion(assertion))
    }

    pub fn of_type(&mut self, only: Type) -> NodeId {
        self.assertion(Assertion::Types([only].into()))
    }

    /// Conjunctions are flattened and have no member twice, so a recursive schema needs only finitely many.
    /// The members keep their order, which becomes the order of an object's keys.
    pub fn all_of(&mut self, members: impl IntoIterator<Item = NodeId>) -> NodeId {
        let mut flat = IndexSet::<_, FxBuildHasher>::default();
        for member in members {
            match self.get(member) {
                Node::AllOf(inner) => flat.extend(inner.iter().copied()),
                _ => flat.extend([member]),
            }
        }
        let is_contradicted = |&member: &NodeId| match self.get(member) {
            Node::Not(negated) => match self.get(*negated) {
                Node::AllOf(inner) => inner.iter().all(|part| flat.contains(part)),
                _ => flat.contains(negated),
            },
            _ => member == NOTHING,
        };
        if flat.iter().any(is_contradicted) {
            NOTHING
        } else if flat.len() == 1 {
            flat[0]
        } else {
            self.add(Node::AllOf(flat.into_iter().collect()))
        }
    }

    pub fn any_of(&mut self, members: impl IntoIterator<Item = NodeId>) -> NodeId {
        let members: Rc<[_]> = members.into_iter().filter(|&member| member != NOTHING).collect();
        match *members {
            [only] => only,
            _ if members.contains(&ANYTHING) => ANYTHING,
            _ => self.add(Node::AnyOf(members)),
        }
    }

    pub fn not(&mut self, id: NodeId) -> NodeId {
        match self.get(id) {
            _ if id == ANYTHING => NOTHING,
            _ if id == NOTHING => ANYTHING,
            Node::Not(negated) => *negated,
            _ => self.add(Node::Not(id)),
        }
    }
}

impl Assertion {
    /// The one type that this is about. None if it is about every type.
    pub fn subject(&self) -> Option<Type> {
        match self {
            Self::Types(_) => None,
            Self::Boolean(_) => Some(Type::Boolean),
            Self::Number(_) => Some(Type::Number),
            Self::String(_) => Some(Type::String),
            Self::MinSize(subject, _) | Self::MaxSize(subject, _) => Some(*subject),
            Self::Item(..) | Self::ItemsFrom(..) => Some(Type::Array),
            Self::Required(_) | Self::Property(..) | Self::Members(_) => Some(Type::Object),
            Self::Unenforceable(subject, _) => *subject,
        }
    }
}
