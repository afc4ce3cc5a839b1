//! A real GPU under the CUDA operations.

use std::{
    cell::RefCell,
    collections::{HashMap, hash_map::Entry},
    ffi::{CString, c_void},
};

use anyhow::{Result, ensure};
use cudarc::driver::{result as driver, sys};
use tch::{Kind, Tensor};

use super::{
    CAPTURE, Card, Libraries, Stream,
    discover::explain,
    shim::{Handle, Owned, Shim},
};
use crate::{
    Dtype,
    ops::cuda::{Argument, Device, Download, Launch, Spans, kernels},
};

/// Flash attention needs this.
const OLDEST_CAPABILITY: i32 = 80;

/// One dtype's kernels, on the stream of the thread that made it.
pub struct Gpu {
    shim: &'static Shim,
    stream: Stream,
    module: sys::CUmodule,
    functions: RefCell<HashMap<&'static str, sys::CUfunction>>,
}

pub struct Graph(Owned);

impl Gpu {
    pub fn new(card: &Card, stream: Stream, dtype: Dtype) -> Result<Self> {
        ensure!(
            card.capability >= OLDEST_CAPABILITY,
            "the tuned kernels need compute 8.0, which {card} lacks; --kernels reference serves without them"
        );
        let (libraries, cache) = (Libraries::load()?, weft_core::cache_home().join("weft/kernels"));
        let cubin = libraries.cubin(&kernels::source(dtype), card.capability, &cache)?;
        // SAFETY: the image is NVRTC's, and entering the stream has made the card's context current.
        let module = unsafe { driver::module::load_data(cubin.as_ptr().cast()) }.map_err(explain)?;
        Ok(Self { shim: &libraries.shim, stream, module, functions: RefCell::default() })
    }

    fn function(&self, kernel: &'static str) -> Result<sys::CUfunction> {
        Ok(match self.functions.borrow_mut().entry(kernel) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(place) => {
                // SAFETY: the module is loaded.
                let function = unsafe { driver::module::get_function(self.module, CString::new(kernel)?) };
                *place.insert(function.map_err(explain)?)
            }
        })
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: the module is loaded, and no more of its kernels will be launched.
        let _ = unsafe { driver::module::unload(self.module) };
    }
}

fn handle(tensor: &Tensor) -> Handle {
    tensor.as_ptr().cast_mut().cast()
}

impl Device for Gpu {
    type Graph = Graph;

    fn location(&self) -> tch::Device {
        self.stream.location
    }

    fn empty(&self, shape: &[i64], kind: Kind) -> Tensor {
        Tensor::empty(shape, (kind, self.location()))
    }

    fn upload(&self, words: &[i32], into: &Tensor) -> Result<()> {
        // SAFETY: the shim reads so many words before it returns, and libtorch checks the tensor's size.
        unsafe { (self.shim.upload)(words.as_ptr(), words.len() as i64, handle(into)) }.result()
    }

    fn download(&self, words: &Tensor) -> Result<Download> {
        let (shim, count) = (self.shim, words.numel());
        // SAFETY: the tensor is alive, and the two functions belong together.
        let download =
            unsafe { Owned::new(|to| (shim.download_begin)(handle(words), to), shim.download_free) }?;
        Ok(Box::new(move || {
            // Naming the whole keeps it alive in the closure.
            let (download, mut words) = (download, vec![0; count]);
            // SAFETY: the vector has as many words as the download.
            unsafe { (shim.download_wait)(download.handle, words.as_mut_ptr()) }.result()?;
            Ok(words)
        }))
    }

    fn launch(&self, Launch { kernel, grid: [x, y, z], threads, arguments }: Launch) -> Result<()> {
        // The driver reads a 32-bit parameter from the low half, which comes first.
        let value = |argument: &Argument| match *argument {
            Argument::Read(tensor) | Argument::Write(tensor) => tensor.data_ptr().addr() as u64,
            Argument::Null => 0,
            Argument::Int(value) => value as u64,
            Argument::Float(value) => value.to_bits().into(),
        };
        let mut values: Vec<u64> = arguments.iter().map(value).collect();
        let mut parameters: Vec<*mut c_void> =
            values.iter_mut().map(|value| (&raw mut *value).cast()).collect();
        let (function, grid) = (self.function(kernel)?, (x as u32, y as u32, z as u32));
        // SAFETY: the driver copies the parameters now; the tests on the host check their number and types
        // at every launch. libtorch reuses a dropped tensor's memory only for later work on this same stream.
        unsafe {
            driver::launch_kernel(
                function,
                grid,
                (threads as u32, 1, 1),
                0,
                self.stream.handle.cast(),
                &mut parameters,
            )
        }
        .map_err(explain)
    }

    fn linear(&self, input: &Tensor, weights: &Tensor) -> Tensor {
        input.linear::<Tensor>(weights, None)
    }

    fn flash_attention(
        &self,
        queries_keys_values: [&Tensor; 3],
        spans: &Spans,
        window: Option<usize>,
        scale: f32,
    ) -> Result<Tensor> {
        let ([queries, keys, values], mut output) = (queries_keys_values.map(handle), std::ptr::null_mut());
        // SAFETY: the tensors are alive. On success `output` is a new `at::Tensor`, which is what `tch` owns.
        unsafe {
            (self.shim.flash_attention)(
                queries,
                keys,
                values,
                handle(&spans.query_starts),
                handle(&spans.key_starts),
                spans.most_queries as i64,
                spans.most_keys as i64,
                window.unwrap_or(0) as i64,
                scale.into(),
                &raw mut output,
            )
            .result()?;
            Ok(Tensor::from_ptr(output.cast()))
        }
    }

    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Graph> {
        let _alone = CAPTURE.lock();
        // SAFETY: the two functions belong together.
        let graph = unsafe { Owned::new(|to| (self.shim.capture_begin)(to), self.shim.graph_free) }?;
        let worked = work();
        // SAFETY: the graph is alive.
        let ended = unsafe { (self.shim.capture_end)(graph.handle) }.result();
        worked.and(ended).map(|()| Graph(graph))
    }

    fn replay(&self, Graph(graph): &Graph) -> Result<()> {
        // SAFETY: the graph is alive.
        unsafe { (self.shim.replay)(graph.handle) }.result()
    }
}
