//! What every back end of the store must do.

use std::{
    net::TcpListener,
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use futures::TryStreamExt;
use weft_core::cluster::{Backend, Condition, EtcdOptions, Key, Memory, Store, Write};

fn put(key: &str, value: &str) -> Write {
    Write { key: key.into(), value: Some(value.into()), lease: None }
}

async fn keys(backend: &dyn Backend) -> Vec<String> {
    backend.snapshot().await.unwrap().entries.into_iter().map(|(key, _)| key).collect()
}

async fn transactions_are_conditional_and_watched_in_order(backend: &dyn Backend) {
    let start = backend.snapshot().await.unwrap().revision;
    let (absent, is) =
        (|| Condition("a".into(), None), |value: &str| Condition("a".into(), Some(value.into())));
    let removal = Write { value: None, ..put("b", "") };
    assert!(backend.commit(&[absent()], &[put("a", "1"), put("b", "2")]).await.unwrap());
    assert!(!backend.commit(&[absent()], &[put("a", "lost")]).await.unwrap());
    assert!(!backend.commit(&[is("0")], &[put("a", "lost")]).await.unwrap());
    assert!(backend.commit(&[is("1")], &[removal]).await.unwrap());

    let (mut changes, mut seen) = (backend.changes(start).await.unwrap(), Vec::new());
    while seen.len() < 3 {
        seen.extend(changes.try_next().await.unwrap().unwrap());
    }
    assert_eq!(seen, [("a".into(), Some("1".into())), ("b".into(), Some("2".into())), ("b".into(), None)]);
    assert_eq!(keys(backend).await, ["a"]);
}

async fn keys_last_as_long_as_their_lease(backend: &dyn Backend) {
    let mut leases = Vec::new();
    for key in ["renewed", "lapsed", "revoked"] {
        let lease = backend.grant(Duration::from_secs(3)).await.unwrap();
        backend.commit(&[], &[Write { lease: Some(lease), ..put(key, "") }]).await.unwrap();
        leases.push(lease);
    }
    backend.revoke(leases[2]).await.unwrap();
    assert_eq!(keys(backend).await, ["a", "lapsed", "renewed"]);
    while keys(backend).await.len() > 2 {
        assert!(backend.renew(leases[0]).await.unwrap());
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    assert_eq!(keys(backend).await, ["a", "renewed"]);
    assert!(!backend.renew(leases[1]).await.unwrap());
    assert!(backend.commit(&[], &[Write { lease: Some(leases[1]), ..put("late", "") }]).await.is_err());
}

async fn a_registration_shows_in_the_view_and_a_campaign_waits(backend: Arc<dyn Backend>) {
    let store = Store::open(backend).await.unwrap();
    let holder = async |expected: Option<u64>| {
        store.watch().wait_for(|cluster| cluster.drains.get("w").copied() == expected).await.unwrap();
    };
    let first = store.register(Key::Drain("w"), &1);
    holder(Some(1)).await;
    let second = store.campaign(Key::Drain("w"), &2);
    first.update(&3);
    holder(Some(3)).await;
    first.withdraw().await;
    holder(Some(2)).await;
    drop(second);
    holder(None).await;
}

async fn conforms(backend: Arc<dyn Backend>) {
    transactions_are_conditional_and_watched_in_order(&*backend).await;
    keys_last_as_long_as_their_lease(&*backend).await;
    a_registration_shows_in_the_view_and_a_campaign_waits(backend).await;
}

#[tokio::test]
async fn memory_conforms() {
    tokio::time::timeout(Duration::from_secs(60), conforms(Arc::new(Memory::default()))).await.unwrap();
}

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[tokio::test]
#[ignore = "needs etcd on PATH"]
async fn etcd_conforms_and_keeps_prefixes_apart() {
    let ports = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [client, peer] = ports.map(|port| format!("http://{}", port.local_addr().unwrap()));
    let data = tempfile::tempdir().unwrap();
    let mut etcd = Command::new("etcd");
    etcd.args([
        "--listen-client-urls",
        &client,
        "--advertise-client-urls",
        &client,
        "--listen-peer-urls",
        &peer,
    ]);
    let _etcd = Killed(etcd.arg("--data-dir").arg(data.path()).stderr(Stdio::null()).spawn().unwrap());

    let open = async |prefix: &str| {
        let (etcd_user, etcd_password, etcd_ca, etcd_cert, etcd_key) = Default::default();
        let options = EtcdOptions {
            etcd: vec![client.clone()],
            etcd_prefix: prefix.into(),
            etcd_user,
            etcd_password,
            etcd_ca,
            etcd_cert,
            etcd_key,
        };
        options.open().await.unwrap();
        options.connect().await.unwrap()
    };
    tokio::time::timeout(Duration::from_secs(60), conforms(open("weft2").await)).await.unwrap();
    assert!(keys(&*open("weft").await).await.is_empty());
}
