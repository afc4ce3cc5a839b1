//! A stream that has to wait shows signs of life.

use serde_json::json;

use crate::{model::HELD, stage::Stage};

#[tokio::test(flavor = "multi_thread")]
async fn headers_and_a_comment_come_before_a_first_token_that_takes_long() {
    let stage = Stage::new("").await;
    let hold = stage.gate.lock().await;
    let body = json!({"prompt": [HELD], "max_tokens": 1, "stream": true});
    let mut response = stage.post("/v1/completions", &body).await;
    assert_eq!(response.status(), 200);
    assert_eq!(response.chunk().await.unwrap().unwrap(), ": waiting\n\n");

    drop(hold);
    let rest = response.text().await.unwrap();
    assert!(rest.contains("finish_reason") && rest.ends_with("data: [DONE]\n\n"), "{rest}");
}
