//! What the router measures and traces. Nothing here sees a prompt, a reply's text or a key.

mod call;
mod metrics;
mod tally;

pub use self::{
    call::{Call, Operation},
    metrics::{Handover, ModelCounts, observe},
    tally::Tally,
};
