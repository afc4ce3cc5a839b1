//! The real router, controller and worker around the reciting model.

use std::{
    fs,
    sync::{Arc, atomic::AtomicUsize},
};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use weft_controller::Controller;
use weft_core::{
    cluster::{Key, ModelSpec, Store, Write},
    model::{ModelSource, Tokenizer},
    net,
};
use weft_engine::{CacheSize, LoadedModel, Loader, Worker};
use weft_router::Router;

use crate::model::{CACHE_BLOCKS, Reciter};

pub const EOS: &str = "<eos>";
const SPECIAL: &str = r#"<eos> <other> <|channel> <channel|> <|think|> <|tool_call> <tool_call|> <|"|> <|channel|> <|message|>
                         <|start|> <|end|> <|constrain|> <|return|> <|call|> [TOOL_CALLS] [ARGS]"#;

/// A typed question's script is its context, so the words before that are left out.
const SCRIPT: &str = r#"«{{ messages[-1].content | replace('Text: """', '') }}»"#;

fn special() -> Vec<&'static str> {
    SPECIAL.split_whitespace().collect()
}

pub struct Stage {
    pub url: String,
    pub tokenizer: Tokenizer,
    /// How many tokens the model has been given.
    pub computed: Arc<AtomicUsize>,
    /// The worker that is given the token of this count fails.
    pub fail_at: Arc<AtomicUsize>,
    /// While a test holds it, the model does not get past the token `HELD`.
    pub gate: Arc<Mutex<()>>,
    client: reqwest::Client,
    _folder: TempDir,
}

/// A chat reply, which was the same whole and streamed.
#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<String>,
    pub finish: String,
    /// All tokens, spelled out.
    pub raw: String,
}

impl Stage {
    /// A bytewise model whose template ends a prompt with `ending`. A Jinja comment in that can hold the
    /// words by which protocols are recognised.
    pub async fn new(ending: &str) -> Self {
        Self::with_workers(ending, 1).await
    }

    /// The same, with a template that shows the tools and writes calls with NAME and ARGUMENTS filled in.
    pub async fn with_calls(format: &str, ending: &str) -> Self {
        let call = format!(
            "{} | replace('NAME', call.function.name) | replace('ARGUMENTS', call.function.arguments | tojson)",
            json!(format)
        );
        let template = format!(
            "{{{{ tools | tojson }}}}{{% for message in messages[1:] %}}{{{{ message.content }}}}\
             {{% for call in message.tool_calls or [] %}}{{{{ {call} }}}}{{% endfor %}}{{% endfor %}}{SCRIPT}{ending}"
        );
        Self::start(&Tokenizer::bytewise_json(&special()), 256, &template, true, 1).await
    }

    pub async fn with_workers(ending: &str, workers: usize) -> Self {
        Self::with_tokenizer(&Tokenizer::bytewise_json(&special()), 256, ending, true, workers).await
    }

    pub async fn with_tokenizer(
        tokenizer_json: &str,
        eos: u32,
        ending: &str,
        overlaps: bool,
        workers: usize,
    ) -> Self {
        Self::start(tokenizer_json, eos, &format!("{SCRIPT}{ending}"), overlaps, workers).await
    }

    async fn start(tokenizer_json: &str, eos: u32, template: &str, overlaps: bool, workers: usize) -> Self {
        let (folder, tokenizer) = (TempDir::new().unwrap(), Tokenizer::from_json(tokenizer_json).unwrap());
        let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
        write("tokenizer.json", tokenizer_json);
        write(
            "config.json",
            &json!({"vocab_size": tokenizer.pieces().len(), "eos_token_id": eos}).to_string(),
        );
        write("chat_template.jinja", template);

        let computed = Arc::<AtomicUsize>::default();
        let fail_at = Arc::new(AtomicUsize::new(usize::MAX));
        let counters = (computed.clone(), fail_at.clone());
        let gate = Arc::<Mutex<()>>::default();
        let model_gate = gate.clone();
        let loader: Loader = Arc::new(move |files, _| {
            let executor = Box::new(Reciter::new(
                Tokenizer::read(files)?,
                eos,
                overlaps,
                counters.clone(),
                model_gate.clone(),
            ));
            Ok(LoadedModel {
                executor,
                cache: CacheSize::plain(CACHE_BLOCKS),
                cheap_tokens: 6,
                max_positions: 1 << 20,
                prefill_chunk: 512,
                abort: Box::new(|| ()),
            })
        });
        let source = ModelSource::pin(folder.path().to_str().unwrap(), false).await.unwrap();
        let store = Store::in_memory().await;
        let spec = ModelSpec { replicas: workers, ..ModelSpec::new(source) };
        store.commit(&[], &[Write::put(Key::Model("scripted"), &spec)]).await.unwrap();
        let listen = async || net::listen("127.0.0.1", 0, "").await.unwrap();
        for index in 0..workers {
            let worker = Worker::new(index.to_string(), store.clone(), loader.clone());
            tokio::spawn(worker.run(listen().await, CancellationToken::new()));
        }
        let controller = Controller::new(store.clone(), String::new(), &Default::default());
        tokio::spawn(async move { controller.run().await });

        let (router, http) =
            (Router::new(&store, Default::default(), Default::default(), Default::default()), listen().await);
        let url = format!("http://{}", http.local_addr().unwrap());
        router.readiness().wait_for("scripted", workers).await.unwrap();
        tokio::spawn(router.serve(http, listen().await, CancellationToken::new()));
        Self {
            url,
            tokenizer,
            computed,
            fail_at,
            gate,
            client: reqwest::Client::builder().no_proxy().build().unwrap(),
            _folder: folder,
        }
    }

    pub fn token(&self, spelling: &str) -> String {
        self.tokenizer.encode_markup(spelling).unwrap()[0].to_string()
    }

    pub async fn post(&self, path: &str, body: &Value) -> reqwest::Response {
        self.client.post(format!("{}{path}", self.url)).json(body).send().await.unwrap()
    }

    pub async fn send(&self, script: &str, mut fields: Value, stream: bool) -> reqwest::Response {
        let defaults = json!({
            "messages": [{"role": "user", "content": script}],
            "temperature": 0, "max_tokens": 400, "return_token_ids": true, "stream": stream,
        });
        for (name, value) in defaults.as_object().unwrap() {
            fields.as_object_mut().unwrap().entry(name).or_insert(value.clone());
        }
        self.post("/v1/chat/completions", &fields).await
    }

    pub async fn whole(&self, script: &str, fields: Value) -> Value {
        self.send(script, fields, false).await.json().await.unwrap()
    }

    pub async fn chat(&self, script: &str, fields: Value) -> Reply {
        let whole = self.whole(script, fields.clone()).await;
        assert!(whole["error"].is_null(), "{whole}");
        let events = self.send(script, fields, true).await.text().await.unwrap();
        let chunks =
            events.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok());
        let reply = self.join([whole], "message");
        assert_eq!(self.join(chunks, "delta"), reply);
        reply
    }

    /// The message of a 400, which must come instead of a stream.
    pub async fn refusal(&self, fields: Value) -> String {
        let response = self.send("", fields, true).await;
        assert_eq!(response.status(), 400);
        response.json::<Value>().await.unwrap()["error"]["message"].as_str().unwrap().into()
    }

    fn join(&self, chunks: impl IntoIterator<Item = Value>, key: &str) -> Reply {
        let (mut reply, mut tokens) = (Reply::default(), Vec::new());
        for chunk in chunks {
            let (choice, text) =
                (&chunk["choices"][0], |value: &Value| value.as_str().unwrap_or_default().to_owned());
            reply.reasoning += &text(&choice[key]["reasoning"]);
            reply.content += &text(&choice[key]["content"]);
            reply.finish += &text(&choice["finish_reason"]);
            let calls = choice[key]["tool_calls"].as_array().into_iter().flatten();
            reply.calls.extend(
                calls.map(|call| text(&call["function"]["name"]) + &text(&call["function"]["arguments"])),
            );
            tokens.extend(serde_json::from_value::<Vec<u32>>(choice["token_ids"].clone()).unwrap());
        }
        Reply { raw: self.tokenizer.decode(&tokens), ..reply }
    }
}

impl Reply {
    pub fn parts(&self) -> [&str; 3] {
        [&self.reasoning, &self.content, &self.finish]
    }
}
