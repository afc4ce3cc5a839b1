//! The gRPC front end: `weft.v1.Inference`, health and reflection.

use std::sync::Arc;

use anyhow::Result;
use futures::stream::BoxStream;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::{
    Request, Response, Status,
    server::NamedService,
    service::{Routes, interceptor::InterceptedService},
};
use tonic_health::{ServingStatus, server::HealthReporter};
use tower::{layer::layer_fn, service_fn};
use weft_core::{
    net,
    request::{FieldError, alternatives, refuse_off_values},
    security,
};
use weft_proto::v1::{
    AskRequest, AskResponse, DetokenizeRequest, DetokenizeResponse, Ending, GenerateRequest,
    GenerateResponse, ListModelsRequest, ListModelsResponse, ScoreRequest, ScoreResponse, TokenizeRequest,
    TokenizeResponse,
    inference_server::{Inference, InferenceServer},
};

use crate::{
    Readiness, Router,
    caller::{Caller, new_request_id},
    deadline,
    reply::Reply,
    request::{Prepared, Purpose},
    telemetry::{Call, Operation},
};

const CANCELLATIONS_AT_ONCE: usize = 4096;

pub async fn serve(router: Arc<Router>, listener: TcpListener, stop: CancellationToken) -> Result<()> {
    let (reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(report_health(reporter, router.readiness()));
    let (server, gatekeeper) = (router.tls.grpc_server()?, router.clone());
    let admit = move |mut request: Request<()>| {
        let tenant = gatekeeper.api_keys.admit(security::presented(request.metadata()))?;
        request.extensions_mut().insert(tenant);
        Ok(request)
    };
    let inference = InferenceServer::from_arc(router).max_decoding_message_size(net::MAX_MESSAGE_BYTES);
    server
        // A gateway cancels many streams of one connection at once, and must not lose its others for it.
        .http2_max_pending_accept_reset_streams(Some(CANCELLATIONS_AT_ONCE))
        .layer(layer_fn(|routes: Routes| {
            service_fn(move |request| deadline::enforce(routes.clone(), request))
        }))
        .add_routes(net::with_reflection()?)
        .add_service(InterceptedService::new(inference, admit))
        .add_service(health)
        .serve_with_incoming_shutdown(net::incoming(listener), stop.cancelled())
        .await?;
    Ok(())
}

async fn report_health(reporter: HealthReporter, mut readiness: Readiness) {
    loop {
        let status = if readiness.is_ready() { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in ["", InferenceServer::<Router>::NAME] {
            reporter.set_service_status(service, status).await;
        }
        readiness.changed().await;
    }
}

fn opened<T>(request: Request<T>, operation: Operation) -> (Caller, T) {
    let (headers, mut extensions, message) = request.into_parts();
    let tenant = extensions.remove().expect("the interceptor has admitted the caller");
    (Caller { call: Call::begin(new_request_id(), operation, &headers.into_headers()), tenant }, message)
}

fn opened_generation(request: Request<GenerateRequest>) -> (Caller, GenerateRequest) {
    let is_chat = !request.get_ref().messages.is_empty();
    opened(request, if is_chat { Operation::Chat } else { Operation::TextCompletion })
}

/// A response with the headers that say which request and worker it is.
fn identified<T>(id: &str, worker: &str, message: T) -> Response<T> {
    let mut response = Response::new(message);
    for (name, value) in [("x-request-id", id.parse()), ("x-weft-worker", worker.parse())] {
        if let Ok(value) = value {
            response.metadata_mut().insert(name, value);
        }
    }
    response
}

impl Router {
    async fn prepare_generation(
        &self,
        caller: &Caller,
        request: GenerateRequest,
    ) -> Result<Prepared, Status> {
        request.sampling.as_ref().map_or(Ok(()), refuse_off_values)?;
        self.prepare(caller, request).await
    }

    async fn respond(&self, caller: &Caller, request: Prepared) -> Result<Response<Reply>, Status> {
        let reply = self.start(caller, request).await?;
        Ok(identified(&caller.call.id, &reply.worker.clone(), reply))
    }

    async fn respond_whole(
        &self,
        caller: &Caller,
        request: Prepared,
    ) -> Result<Response<GenerateResponse>, Status> {
        let (headers, reply, extensions) = self.respond(caller, request).await?.into_parts();
        Ok(Response::from_parts(headers, reply.whole().await?, extensions))
    }

    async fn respond_with_scores(
        &self,
        caller: &Caller,
        request: ScoreRequest,
    ) -> Result<Response<ScoreResponse>, Status> {
        let ScoreRequest { model, prompt, token_ids, messages, top_logprobs, first_token, priority } =
            request;
        alternatives("top_logprobs", Some(top_logprobs))?;
        let request = GenerateRequest {
            model,
            prompt,
            token_ids,
            messages,
            priority,
            prompt_logprobs: Some(top_logprobs),
            ending: Some(Ending { max_tokens: Some(0), ..Ending::default() }),
            ..GenerateRequest::default()
        };
        let response = self
            .respond_whole(
                caller,
                self.prepare_for(Purpose::Scores { first_token: first_token.unwrap_or(1) }, caller, request)
                    .await?,
            )
            .await?;
        if let Some(failed) = response.get_ref().choices.iter().find_map(crate::reply::failure) {
            return Err(failed);
        }
        Ok(response.map(|whole| ScoreResponse {
            total_logprob: whole.prompt_logprobs.iter().map(|token| f64::from(token.logprob)).sum(),
            logprobs: whole.prompt_logprobs,
            usage: whole.usage,
        }))
    }
}

#[tonic::async_trait]
impl Inference for Router {
    type GenerateStreamStream = BoxStream<'static, Result<GenerateResponse, Status>>;

    async fn generate(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<GenerateResponse>, Status> {
        let (caller, request) = opened_generation(request);
        let handler =
            async { self.respond_whole(&caller, self.prepare_generation(&caller, request).await?).await };
        caller.call.answer(handler).await
    }

    async fn generate_stream(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<Self::GenerateStreamStream>, Status> {
        let (caller, request) = opened_generation(request);
        let handler = async {
            let request = self.prepare_generation(&caller, request).await?;
            if request.is_beam_search {
                return Err(FieldError::new("use_beam_search", "cannot be streamed; call Generate").into());
            }
            Ok(self.respond(&caller, request).await?.map(|reply| reply.pieces))
        };
        caller.call.answer(handler).await
    }

    async fn score(&self, request: Request<ScoreRequest>) -> Result<Response<ScoreResponse>, Status> {
        let (caller, request) = opened(request, Operation::Score);
        caller.call.answer(self.respond_with_scores(&caller, request)).await
    }

    async fn ask(&self, request: Request<AskRequest>) -> Result<Response<AskResponse>, Status> {
        let (caller, request) = opened(request, Operation::Ask);
        let (answers, worker) = caller.call.answer(Router::ask(self, &caller, request)).await?;
        Ok(identified(&caller.call.id, &worker, answers))
    }

    async fn tokenize(
        &self,
        request: Request<TokenizeRequest>,
    ) -> Result<Response<TokenizeResponse>, Status> {
        Ok(Response::new(Router::tokenize(self, request.into_inner()).await?))
    }

    async fn detokenize(
        &self,
        request: Request<DetokenizeRequest>,
    ) -> Result<Response<DetokenizeResponse>, Status> {
        Ok(Response::new(DetokenizeResponse { text: Router::detokenize(self, request.into_inner()).await? }))
    }

    async fn list_models(
        &self,
        _: Request<ListModelsRequest>,
    ) -> Result<Response<ListModelsResponse>, Status> {
        Ok(Response::new(ListModelsResponse { models: self.catalog.list(&self.presets) }))
    }
}
