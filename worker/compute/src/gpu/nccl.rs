//! The collective for ranks that have a GPU each. Its work is queued on the rank's stream, like a kernel.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cudarc::nccl::{
    result::{self as nccl, NcclError},
    sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t},
};
use parking_lot::Mutex;
use tch::{Kind, Tensor};

use super::{Card, Libraries, Stream};
use crate::parallel::{Collective, InMemory};

/// Queueing a collective takes microseconds, so a rank that is still at it after this is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const ABORT_DEADLINE: Duration = Duration::from_secs(3);

struct Communicator {
    handle: ncclComm_t,
    in_call: Mutex<()>,
    aborted: AtomicBool,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, which `in_call` sees to.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

/// A rank's place in a group, before its thread has a stream.
pub struct Member {
    communicator: Arc<Communicator>,
    host: InMemory,
}

pub struct Nccl {
    pub member: Member,
    pub stream: Stream,
}

fn explain(NcclError(code): NcclError) -> anyhow::Error {
    anyhow!("NCCL reports {code:?}; NCCL_DEBUG=WARN makes it say more")
}

impl Libraries {
    pub fn nccl_version(&self) -> Result<String> {
        let code = nccl::get_nccl_version().map_err(explain)?;
        Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
    }

    /// A member for each card, and a function that ends the group, with whatever waits in it.
    pub fn connect(&self, cards: &[Card]) -> Result<(Vec<Member>, impl Fn() + Send + Sync + use<>)> {
        let devices: Vec<_> = cards.iter().map(|card| card.index as i32).collect();
        let mut handles = vec![std::ptr::null_mut(); devices.len()];
        // SAFETY: both arrays have the length that is given.
        unsafe { nccl::comm_init_all(handles.as_mut_ptr(), devices.len() as i32, devices.as_ptr()) }
            .map_err(explain)
            .with_context(|| format!("cannot connect GPUs {devices:?}"))?;
        let communicator =
            |handle| Arc::new(Communicator { handle, in_call: Mutex::new(()), aborted: false.into() });
        let all: Vec<_> = handles.into_iter().map(communicator).collect();
        let (hosts, free_hosts) = InMemory::connect(all.len());
        let members =
            all.iter().cloned().zip(hosts).map(|(communicator, host)| Member { communicator, host });
        Ok((members.collect(), move || {
            free_hosts();
            abort(&all);
        }))
    }
}

/// Aborting one communicator can wait for the others, so each gets a thread, and the caller a deadline.
fn abort(all: &[Arc<Communicator>]) {
    let (running, all_done) = mpsc::channel::<()>();
    for communicator in all.iter().filter(|one| !one.aborted.swap(true, SeqCst)) {
        let (communicator, running) = (communicator.clone(), running.clone());
        std::thread::spawn(move || {
            let _turn = communicator.in_call.try_lock_for(STUCK_AFTER);
            // SAFETY: this happens once, and no call begins after the flag is set. One that is stuck can
            // only be freed this way: it watches the communicator's abort flag.
            let _ = unsafe { nccl::comm_abort(communicator.handle) };
            drop(running);
        });
    }
    drop(running);
    let _ = all_done.recv_timeout(ABORT_DEADLINE);
}

impl Nccl {
    /// Queues this rank's part, and waits on the host until the others have queued theirs.
    ///
    /// Otherwise this rank could go on to allocate or to load a kernel, and wait there for its stream under one
    /// of the driver's locks, which another rank needs to queue the part that the stream is waiting for.
    fn call<T>(&self, call: impl FnOnce(ncclComm_t) -> Result<T, NcclError>) -> Result<()> {
        let Member { communicator, host } = &self.member;
        let turn = communicator.in_call.lock();
        ensure!(!communicator.aborted.load(SeqCst), "the ranks' communicator was aborted");
        call(communicator.handle).map_err(explain)?;
        drop(turn);
        host.meet()
    }
}

fn data_type(tensor: &Tensor) -> Result<ncclDataType_t> {
    ensure!(tensor.is_contiguous() && tensor.device().is_cuda(), "NCCL needs a contiguous tensor on a GPU");
    Ok(match tensor.kind() {
        Kind::BFloat16 => ncclDataType_t::ncclBfloat16,
        Kind::Half => ncclDataType_t::ncclFloat16,
        Kind::Float => ncclDataType_t::ncclFloat32,
        Kind::Int => ncclDataType_t::ncclInt32,
        other => bail!("ranks do not exchange {other:?}"),
    })
}

impl Collective for Nccl {
    fn rank(&self) -> usize {
        self.member.host.rank()
    }

    fn sum(&self, tensor: &Tensor) -> Result<()> {
        let (data, count, kind) = (tensor.data_ptr(), tensor.numel(), data_type(tensor)?);
        let stream = self.stream.handle.cast();
        // SAFETY: the tensor has so many values, and libtorch reuses its memory only later on this stream.
        self.call(|link| unsafe {
            nccl::all_reduce(data, data, count, kind, ncclRedOp_t::ncclSum, link, stream)
        })
    }

    fn gather(&self, matrix: &Tensor, widths: &[usize]) -> Result<Option<Vec<Tensor>>> {
        let (kind, stream) = (data_type(matrix)?, self.stream.handle.cast());
        if self.rank() > 0 {
            // SAFETY: as in `sum`.
            self.call(|link| unsafe {
                nccl::send(matrix.data_ptr(), matrix.numel(), kind, 0, link, stream)
            })?;
            return Ok(None);
        }
        let part = |&width| Tensor::empty([matrix.size()[0], width as i64], (matrix.kind(), matrix.device()));
        let parts: Vec<_> =
            [matrix.shallow_clone()].into_iter().chain(widths[1..].iter().map(part)).collect();
        self.call(|link| {
            nccl::group_start()?;
            let received = parts.iter().zip(0..).skip(1).try_for_each(|(part, from)| {
                // SAFETY: as in `sum`.
                unsafe { nccl::recv(part.data_ptr(), part.numel(), kind, from, link, stream) }.map(drop)
            });
            received.and(nccl::group_end())
        })?;
        Ok(Some(parts))
    }
}
