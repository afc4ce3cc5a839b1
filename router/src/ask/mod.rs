//! Typed questions: several fields about one context, planned over a worker's general operations.
//!
//! A request is checked (`plan`, `field`) and put into words (`wording`). An open field is generated under a
//! grammar. The candidates of any other form a `trie` whose branches are scored, once for each of its
//! `orders`. Everything reaches a worker through `calls`.

mod answer;
mod calls;
mod distribution;
mod draws;
mod field;
mod orders;
mod plan;
mod trie;
mod wording;

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use prost::Message;
use tonic::Status;
use weft_core::cluster::WorkerId;
use weft_proto::v1::{Answer, AskRequest, AskResponse};

use self::{answer::Answerer, calls::Calls, plan::Plan};
use crate::{Router, caller::Caller, request::sized_work};

impl Router {
    /// The answers, and the worker that began on them.
    pub(crate) async fn ask(
        &self,
        caller: &Caller,
        request: AskRequest,
    ) -> Result<(AskResponse, WorkerId), Status> {
        let model = self.catalog.find_for(&caller.call, &request.model)?.model;
        let calls = Calls::new(self, caller, model.name.clone(), request.priority);
        let checked = model.clone();
        let plan = sized_work(request.encoded_len(), move || Plan::new(request, &checked)).await??;
        let answerer = Answerer { plan: &plan, model: &model, calls: &calls };
        answerer.check().await?;
        let answers = answer_all(&answerer).await?;
        let (id, (usage, worker)) = (caller.call.id.clone(), calls.finish());
        Ok((
            AskResponse { id, model: model.name.clone(), seed: plan.seed, answers, usage: Some(usage) },
            worker,
        ))
    }
}

/// Starts each field as soon as the answers that it sees are there. The first error cancels the rest.
async fn answer_all(answerer: &Answerer<'_>) -> Result<Vec<Answer>, Status> {
    let plan = answerer.plan;
    let mut answers: Vec<Option<Answer>> = vec![None; plan.fields.len()];
    let mut waiting: Vec<_> = (0..plan.fields.len()).collect();
    let mut running = FuturesUnordered::new();
    loop {
        waiting.retain(|&index| {
            let seen = plan.sees[index].iter().map(|&other| answers[other].clone());
            let Some(seen) = seen.collect() else { return true };
            running.push(answerer.answer(&plan.fields[index], seen).map(move |answer| (index, answer)));
            false
        });
        match running.next().await {
            Some((index, answer)) => answers[index] = Some(answer?),
            None => return Ok(answers.into_iter().flatten().collect()),
        }
    }
}
