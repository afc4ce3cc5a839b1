//! What talks to a cluster from outside: `weft chat`, `generate`, `ask`, `bench` and the operator's commands.

mod admin;
mod ask;
mod bench;
mod chat;
mod connection;
mod generate;
mod print;

pub use self::{
    admin::{Drain, ModelCommand, Status, parse_label},
    ask::Ask,
    bench::Bench,
    chat::Chat,
    generate::Generate,
};
