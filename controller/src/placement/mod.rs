//! Placement, as a pure function of the cluster's records.
//!
//! A worker holds one model. A replica that is still wanted never moves, and one that is outdated or
//! drained serves until its replacement is ready.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use weft_core::cluster::{Assignment, Cluster, Devices, ModelSpec, WorkerId, WorkerRecord, WorkerState};

/// Why a worker can't hold a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Misfit {
    Labels,
    TooFewGpus,
    TooLittleMemory,
}

pub fn misfit(spec: &ModelSpec, worker: &WorkerRecord) -> Option<Misfit> {
    // A tenth on top of the weights leaves room for the smallest cache.
    let needed = spec.weight_bytes + spec.weight_bytes / 10;
    match worker.devices {
        _ if spec.selector.iter().any(|(key, value)| worker.labels.get(key) != Some(value)) => {
            Some(Misfit::Labels)
        }
        Devices::Gpus { count, .. } if count < spec.tensor_parallel => Some(Misfit::TooFewGpus),
        Devices::Gpus { memory_each, .. } if memory_each * (spec.tensor_parallel as u64) < needed => {
            Some(Misfit::TooLittleMemory)
        }
        Devices::Cpu { memory } if memory < needed => Some(Misfit::TooLittleMemory),
        _ => None,
    }
}

#[derive(Clone, Copy)]
struct Seat<'a> {
    id: &'a WorkerId,
    record: &'a WorkerRecord,
    /// What it was last told to hold, or else what it says that it holds.
    held: Option<&'a Assignment>,
    is_draining: bool,
}

/// One model's part of the placement.
struct Plan<'a> {
    spec: &'a ModelSpec,
    wanted: Assignment,
    replicas: Vec<Seat<'a>>,
    /// Workers that serve the model now, but not as it is wanted or not for long.
    retiring: Vec<Seat<'a>>,
}

/// What each worker should hold.
pub fn place(cluster: &Cluster) -> BTreeMap<WorkerId, Option<Assignment>> {
    let seats = cluster.workers.iter().map(|(id, record)| {
        let held = cluster.assignments.get(id).map_or(record.state.assignment(), Option::as_ref);
        Seat { id, record, held, is_draining: cluster.is_draining(id) || cluster.is_stranger(record) }
    });
    let mut free: Vec<_> = seats.collect();
    let mut plans: Vec<_> =
        cluster.models.iter().map(|(name, spec)| Plan::keeping(name, spec, &mut free)).collect();
    // Every model gets its first replica before any gets its second.
    while let Some((plan, index)) = plans
        .iter_mut()
        .filter_map(|plan| plan.best_of(&free).map(|index| (plan, index)))
        .min_by_key(|(plan, _)| plan.replicas.len())
    {
        plan.replicas.push(free.remove(index));
    }

    let mut placed: BTreeMap<_, _> = cluster.workers.keys().map(|id| (id.clone(), None)).collect();
    for plan in &mut plans {
        let failed: Vec<_> =
            free.iter().filter(|seat| plan.suits(seat) && seat.has_failed(&plan.wanted)).collect();
        if failed.is_empty() {
            plan.convert_one();
        }
        // A worker that failed tries again, at growing intervals, for as long as no other takes its place.
        let retrying = failed.into_iter().filter(|_| plan.replicas.len() < plan.spec.replicas);
        placed.extend(
            plan.replicas.iter().chain(retrying).map(|seat| (seat.id.clone(), Some(plan.wanted.clone()))),
        );
        placed.extend(plan.still_needed().map(|seat| (seat.id.clone(), seat.held.cloned())));
    }
    placed
}

impl Seat<'_> {
    fn is_ready(&self, assignment: &Assignment) -> bool {
        matches!(&self.record.state, WorkerState::Ready(held, _) if held == assignment)
    }

    fn has_failed(&self, assignment: &Assignment) -> bool {
        self.record.failures.contains(assignment)
    }
}

impl<'a> Plan<'a> {
    /// Takes the workers that hold the model out of `free`.
    fn keeping(name: &str, spec: &'a ModelSpec, free: &mut Vec<Seat<'a>>) -> Self {
        let mut plan =
            Self { spec, wanted: spec.assignment(name), replicas: Vec::new(), retiring: Vec::new() };
        let is_current = |seat: &mut Seat| {
            seat.held == Some(&plan.wanted) && plan.suits(seat) && !seat.has_failed(&plan.wanted)
        };
        let mut current: Vec<_> = free.extract_if(.., is_current).collect();
        while let Some(index) = plan.best_of(&current) {
            plan.replicas.push(current.remove(index));
        }
        let serves =
            |seat: &mut Seat| seat.held.is_some_and(|held| held.model == name && seat.is_ready(held));
        plan.retiring = free.extract_if(.., serves).collect();
        free.append(&mut current);
        plan
    }

    fn suits(&self, seat: &Seat) -> bool {
        !seat.is_draining && misfit(self.spec, seat.record).is_none()
    }

    /// The seat for the next replica: one that has it loaded, then the emptiest zone, then the smallest worker.
    fn best_of(&self, seats: &[Seat]) -> Option<usize> {
        let rank = |seat: &Seat| {
            let neighbours =
                self.replicas.iter().filter(|replica| replica.record.zone == seat.record.zone).count();
            let size = match seat.record.devices {
                Devices::Gpus { count, memory_each } => (0, count, memory_each),
                Devices::Cpu { memory } => (1, 0, memory),
            };
            let has_failed_other = matches!(seat.record.state, WorkerState::Failed(..));
            (!seat.is_ready(&self.wanted), neighbours, has_failed_other, size, seat.id.clone())
        };
        let usable = (0..seats.len())
            .filter(|&index| self.suits(&seats[index]) && !seats[index].has_failed(&self.wanted));
        usable
            .take_while(|_| self.replicas.len() < self.spec.replicas)
            .min_by_key(|&index| rank(&seats[index]))
    }

    fn loading(&self) -> usize {
        self.replicas.iter().filter(|seat| !seat.is_ready(&self.wanted)).count()
    }

    /// With no spare worker, outdated replicas are replaced in place, one at a time.
    fn convert_one(&mut self) {
        if let Some(index) = self.best_of(&self.retiring).filter(|_| self.loading() == 0) {
            self.replicas.push(self.retiring.remove(index));
        }
    }

    /// The retiring workers that stand in for replicas which are not ready. A drained one does so only
    /// for a replica that is on its way.
    fn still_needed(&self) -> impl Iterator<Item = &Seat<'a>> {
        let (drained, outdated): (Vec<&Seat>, Vec<&Seat>) =
            self.retiring.iter().partition(|seat| seat.is_draining);
        let missing = self.spec.replicas - self.replicas.len() + self.loading();
        outdated.into_iter().chain(drained.into_iter().take(self.loading())).take(missing)
    }
}
