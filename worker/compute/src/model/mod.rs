//! Loading what an [`Architecture`](weft_core::model::architecture::Architecture) describes, and running it.

mod attention;
mod experts;
mod layer;
mod loader;
mod transformer;
mod weights;

pub use self::{transformer::Transformer, weights::Checkpoint};
