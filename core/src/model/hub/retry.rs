//! Which failures are tried again, and after how long.

use std::time::{Duration, SystemTime};

use backon::{ExponentialBuilder, Retryable};
use reqwest::header::{HeaderMap, RETRY_AFTER};

/// About 20 seconds in all.
const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_max_times(6).with_jitter();
/// How often a failure is retried that is unlikely to pass, or that costs a whole download each time.
const FEW_RETRIES: usize = 2;
/// The Hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(5 * 60);

pub struct Failure {
    pub kind: FailureKind,
    pub error: anyhow::Error,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FailureKind {
    /// Nothing answered, or something that is not a Hub.
    Unreachable,
    /// A rate limit, a server error or a broken body. The server may have said how long to wait.
    Transient(Option<Duration>),
    /// The bytes were not those that the Hub had announced.
    Corrupt,
    Permanent,
}

impl FailureKind {
    pub fn because(self, error: anyhow::Error) -> Failure {
        Failure { kind: self, error }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        FailureKind::Permanent.because(error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}

pub async fn with_retries<T, Attempt>(name: &str, attempt: impl FnMut() -> Attempt) -> Result<T, Failure>
where
    Attempt: Future<Output = Result<T, Failure>>,
{
    let mut unpromising = 0;
    let delay = move |failure: &Failure, backoff: Option<Duration>| match failure.kind {
        FailureKind::Permanent => None,
        FailureKind::Transient(None) => backoff,
        FailureKind::Transient(Some(asked)) => backoff.map(|_| asked).filter(|_| asked <= LONGEST_WAIT),
        FailureKind::Unreachable | FailureKind::Corrupt => {
            unpromising += 1;
            backoff.filter(|_| unpromising <= FEW_RETRIES)
        }
    };
    let report = |failure: &Failure, delay: Duration| {
        // An unreachable Hub is reported once, by the caller, and is no problem if the cache has the model.
        if failure.kind != FailureKind::Unreachable {
            tracing::warn!("trying {name} again in {delay:.1?}: {:#}", failure.error);
        }
    };
    attempt.retry(BACKOFF).adjust(delay).notify(report).await
}

/// The wait that `Retry-After` asks for, or the Hub's own `RateLimit: "resolvers";r=0;t=SECONDS`.
pub fn requested_wait(headers: &HeaderMap) -> Option<Duration> {
    let Some(retry_after) = headers.get(RETRY_AFTER) else {
        let limit = headers.get("ratelimit")?.to_str().ok()?;
        let (_, seconds) = limit.split_once(";r=0;t=")?;
        return seconds.parse().ok().map(Duration::from_secs);
    };
    let text = retry_after.to_str().ok()?;
    text.parse().ok().map(Duration::from_secs).or_else(|| {
        let date = httpdate::parse_http_date(text).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    })
}
