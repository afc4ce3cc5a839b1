//! What talks to a cluster from outside: `weft chat`, `weft generate`, `weft bench` and the operator's commands.

mod admin;
mod bench;
mod chat;
mod connection;
mod generate;
mod print;

pub use self::{
    admin::{Drain, ModelCommand, Status, parse_label},
    bench::Bench,
    chat::Chat,
    generate::Generate,
};
