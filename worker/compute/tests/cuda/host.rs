//! A device for the CUDA operations that needs no GPU.
//!
//! It is as unforgiving as one: new memory holds NaN, a capture runs nothing and takes no copies, and a replay
//! repeats the recorded addresses and scalars.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};
use weft_compute::{
    Dtype,
    ops::{
        Scoring,
        cuda::{Device, Download, Launch, Spans, kernels},
        reference::causal_attention,
    },
};

use crate::process::{KernelProcess, Value};

type Work = Box<dyn Fn(&mut KernelProcess) -> Result<()>>;

/// How often each kernel was launched, and each other call made.
#[derive(Clone, Default)]
pub struct Tally(Arc<Mutex<BTreeMap<&'static str, usize>>>);

impl Tally {
    pub fn of(&self, call: &str) -> usize {
        self.0.lock().unwrap().get(call).copied().unwrap_or(0)
    }

    fn count(&self, call: &'static str) {
        *self.0.lock().unwrap().entry(call).or_default() += 1;
    }
}

pub struct Host {
    process: RefCell<KernelProcess>,
    capturing: RefCell<Option<Vec<Work>>>,
    pub tally: Tally,
}

impl Host {
    pub fn new(dtype: Dtype) -> Self {
        Self::on(KernelProcess::start(&kernels::source(dtype), "-O1"))
    }

    pub fn on(process: KernelProcess) -> Self {
        Self { process: process.into(), capturing: RefCell::default(), tally: Tally::default() }
    }

    fn queue(&self, work: Work) -> Result<()> {
        match &mut *self.capturing.borrow_mut() {
            Some(graph) => graph.push(work),
            None => work(&mut self.process.borrow_mut())?,
        }
        Ok(())
    }

    fn outside_capture(&self, call: &'static str) -> Result<()> {
        ensure!(self.capturing.borrow().is_none(), "a graph can't hold {call}");
        self.tally.count(call);
        Ok(())
    }
}

impl Device for Host {
    type Graph = Vec<Work>;

    fn location(&self) -> tch::Device {
        tch::Device::Cpu
    }

    fn empty(&self, shape: &[i64], kind: Kind) -> Tensor {
        let poison = if kind == Kind::Int { f64::from(i32::MAX) } else { f64::NAN };
        Tensor::full(shape, poison, (kind, self.location()))
    }

    fn upload(&self, words: &[i32], into: &Tensor) -> Result<()> {
        self.outside_capture("upload")?;
        Ok(into.f_narrow(0, 0, words.len() as i64)?.f_copy_(&Tensor::from_slice(words))?)
    }

    fn download(&self, words: &Tensor) -> Result<Download> {
        self.outside_capture("download")?;
        let words = Vec::try_from(words.view([-1]))?;
        Ok(Box::new(|| Ok(words)))
    }

    fn launch(&self, Launch { kernel, grid, threads, arguments }: Launch) -> Result<()> {
        self.tally.count(kernel);
        let values: Vec<Value> = arguments.iter().map(Value::from).collect();
        self.queue(Box::new(move |process| process.launch(kernel, grid, threads, &values)))
    }

    fn linear(&self, input: &Tensor, weights: &Tensor) -> Tensor {
        let output = self.empty(&[input.size()[0], weights.size()[0]], input.kind());
        let [to, input, weights] = [&output, input, weights].map(Tensor::shallow_clone);
        let product =
            move |_: &mut _| Ok(to.shallow_clone().f_copy_(&input.linear::<Tensor>(&weights, None))?);
        self.queue(Box::new(product)).unwrap();
        output
    }

    fn flash_attention(
        &self,
        [queries, keys, values]: [&Tensor; 3],
        spans: &Spans,
        window: Option<usize>,
        scale: f32,
    ) -> Result<Tensor> {
        self.outside_capture("flash attention")?;
        ensure!(queries.kind() != Kind::Float && queries.size()[2] % 8 == 0, "flash attention refuses these");
        let split = |packed: &Tensor, starts: &Tensor, most: usize| {
            let lengths = Vec::<i64>::try_from(starts.diff::<Tensor>(1, 0, None, None)).unwrap();
            assert_eq!((starts.int64_value(&[0]), lengths.iter().max()), (0, Some(&(most as i64))));
            packed.to_kind(Kind::Float).split_with_sizes(lengths, 0)
        };
        let [keys, values] = [keys, values].map(|packed| split(packed, &spans.key_starts, spans.most_keys));
        let sequences =
            split(queries, &spans.query_starts, spans.most_queries).into_iter().zip(keys).zip(values);
        let attended = sequences.map(|((queries, keys), values)| {
            causal_attention([&queries, &keys, &values], window, &Scoring { scale, sinks: None })
        });
        Ok(Tensor::cat(&Vec::from_iter(attended), 0).to_kind(queries.kind()))
    }

    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Work>> {
        self.outside_capture("capture")?;
        self.capturing.replace(Some(Vec::new()));
        let worked = work();
        worked.and(Ok(self.capturing.take().unwrap()))
    }

    fn replay(&self, graph: &Vec<Work>) -> Result<()> {
        self.outside_capture("replay")?;
        graph.iter().try_for_each(|work| work(&mut self.process.borrow_mut()))
    }
}
