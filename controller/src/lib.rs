//! The controller: it decides which worker holds which model.

mod placement;

use weft_core::cluster::Store;

/// Keeps the assignments in step with the model specs and the workers.
pub async fn run(store: Store) {
    let mut cluster = store.watch();
    loop {
        let assignments = placement::place(&cluster.borrow_and_update());
        store.set_assignments(assignments);
        if cluster.changed().await.is_err() {
            return;
        }
    }
}
