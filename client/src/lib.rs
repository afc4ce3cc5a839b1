//! What talks to a cluster from outside: `weft chat`, `weft generate` and `weft bench`.

mod bench;
mod chat;
mod connection;
mod generate;
mod print;

pub use self::{bench::Bench, chat::Chat, generate::Generate};
