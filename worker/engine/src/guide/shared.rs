//! A guide whose next mask is computed on another thread while the model runs.

use std::{
    sync::{Arc, LazyLock, Weak, mpsc},
    thread,
};

use parking_lot::Mutex;
use weft_core::TokenId;

use super::Guide;

type Mask = Result<Arc<[u32]>, String>;

/// A few threads for the whole process. A mask takes a small fraction of a forward pass.
static MASK_QUEUE: LazyLock<mpsc::Sender<Weak<Mutex<State>>>> = LazyLock::new(|| {
    let (sender, queue) = mpsc::channel::<Weak<Mutex<State>>>();
    let queue = Arc::new(Mutex::new(queue));
    for _ in 0..thread::available_parallelism().map_or(1, |cores| (cores.get() / 4).clamp(1, 8)) {
        let queue = queue.clone();
        let work = move || {
            let waiting = std::iter::from_fn(|| queue.lock().recv().ok());
            waiting.filter_map(|state| state.upgrade()).for_each(|state| drop(state.lock().mask()));
        };
        // Without the thread, the engine computes each mask when it needs it.
        drop(thread::Builder::new().name("masks".into()).spawn(work));
    }
    sender
});

pub struct SharedGuide(Arc<Mutex<State>>);

#[derive(Clone)]
struct State {
    guide: Guide,
    mask: Option<Mask>,
}

impl State {
    fn mask(&mut self) -> Mask {
        let compute = || {
            self.guide
                .mask()
                .map(|mask| mask.as_slice()[..self.guide.vocab_size().div_ceil(32)].into())
                .map_err(describe)
        };
        self.mask.get_or_insert_with(compute).clone()
    }
}

impl SharedGuide {
    pub fn new(guide: Guide) -> Self {
        Self(Arc::new(Mutex::new(State { guide, mask: None })))
    }

    /// Takes a chosen token, if there is one, and then returns up to `limit` forced ones.
    ///
    /// A failure is kept, and comes out as the next mask.
    pub fn advance(&self, chosen: Option<TokenId>, limit: usize) -> Vec<TokenId> {
        let mut state = self.0.lock();
        let pushed = chosen.map_or(Ok(()), |token| state.guide.push(token));
        let forced = pushed.and_then(|()| state.guide.take_forced(limit)).map_err(describe);
        state.mask = forced.as_ref().err().cloned().map(Err);
        drop(state);
        let forced = forced.unwrap_or_default();
        let ends_the_reply = !forced.is_empty() && forced.len() == limit;
        if !ends_the_reply {
            let _ = MASK_QUEUE.send(Arc::downgrade(&self.0));
        }
        forced
    }

    /// The next mask, computed here if no other thread has begun it.
    pub fn mask(&self) -> Mask {
        self.0.lock().mask()
    }
}

/// A copy that goes its own way.
impl Clone for SharedGuide {
    fn clone(&self) -> Self {
        Self(Arc::new(Mutex::new(self.0.lock().clone())))
    }
}

fn describe(error: anyhow::Error) -> String {
    format!(
        "the constraint could not be followed further: {:.200}",
        error.to_string().lines().next().unwrap_or_default()
    )
}
